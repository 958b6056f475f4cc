#include "dispatch/layer.h"

#include <bit>

#include "base/process_wide.h"
#include "dispatch/out_of_memory.h"
#include "dispatch/pass_context.h"
#include "internals/keys.h"

namespace aliquot {
namespace {

constexpr size_t kPlaces = static_cast<size_t>(Place::kCount);

struct Installations final : ProcessState {
  /// By place: how many InstalledLayers hold it.
  std::array<int, kPlaces> counts{};
};

/// By place, and the places that are held. Written under the Installations' mutex.
std::array<std::atomic<Layer*>, kPlaces> installed_layers;
std::atomic<Places> installed_places = 0;

thread_local Places hidden_places = 0;

}  // namespace

/// The stack as one call found it.
struct Next::Frame {
  /// The layer at an occupied place.
  Layer& at(int place) const {
    Layer* own = pass.layers[place].get();
    return own != nullptr ? *own : *installed_layers[place].load(std::memory_order_relaxed);
  }

  void for_each(const auto& visit) const {
    for (Places left = occupied; left != 0; left &= left - 1) visit(at(std::countr_zero(left)));
  }

  /// Hands the call to the highest layer among `places`, or else to torch.
  void run(Call& call, Places places) const {
    const Places watching = occupied & ~hidden;
    if ((watching & places) != 0) {
      const int place = std::countr_zero(watching & places);
      return at(place).run(call, Next(*this, static_cast<Place>(place)));
    }
    std::optional<WithoutInterceptKey> unboxed;
    if (watching == 0 && call.is_self_contained()) unboxed.emplace();
    call.op.redispatchBoxed(call.keys, &call.stack);
  }

  const PassContext& pass = current_pass();
  Places occupied = pass.own | (pass.installed & installed_places.load(std::memory_order_acquire));
  const Places& hidden = hidden_places;
};

void run_layers(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  Call call(op, keys & kBelowInterceptKey, *stack);
  counting_out_of_memory([&] { Next::Frame().run(call, ~Places{0}); });
}

bool all_layers_below(Interest interest) {
  const Next::Frame frame;
  for (Places left = frame.occupied & ~frame.hidden; left != 0; left &= left - 1) {
    if (frame.at(std::countr_zero(left)).interest() >= interest) return false;
  }
  return true;
}

void Next::operator()(Call& call) const {
  frame_.run(call, ~(2 * only(place_) - 1));
}

void Next::opaque(Call& call) const {
  const HiddenFrom inner_calls(place_);
  (*this)(call);
}

InstalledLayer::InstalledLayer(Layer& layer) : place_(layer.place()) {
  Layer* before = installed_layers.at(static_cast<size_t>(place_)).exchange(&layer);
  TORCH_INTERNAL_ASSERT(before == nullptr || before == &layer, "two layers share a Place");
  auto& installations = process_wide<Installations>();
  const std::lock_guard lock(installations.mutex);
  if (++installations.counts.at(static_cast<size_t>(place_)) == 1) installed_places |= only(place_);
}

InstalledLayer::~InstalledLayer() {
  auto& installations = process_wide<Installations>();
  const std::lock_guard lock(installations.mutex);
  if (--installations.counts.at(static_cast<size_t>(place_)) == 0)
    installed_places &= ~only(place_);
}

HiddenFrom::HiddenFrom(Place place) : hidden_(hidden_places), outer_(hidden_) {
  hidden_ |= only(place);
}

void intercept_saved_tensors() {
  set_default_saved_hooks([]() -> SavedHooks {
    const Next::Frame frame;
    for (Places left = frame.occupied; left != 0; left &= left - 1) {
      if (SavedHooks hooks = frame.at(std::countr_zero(left)).saved_tensor_hooks()) return hooks;
    }
    return nullptr;
  });
}

void announce_unseen_write(const at::Tensor& tensor) {
  Next::Frame().for_each([&](Layer& layer) { layer.before_unseen_write(tensor); });
}

void announce_unseen_read(const at::Tensor& tensor) {
  Next::Frame().for_each([&](Layer& layer) { layer.before_unseen_read(tensor); });
}

void announce_weights_change() {
  Next::Frame().for_each([](Layer& layer) { layer.before_weights_change(); });
}

at::Tensor own_term_of(at::Tensor gradient) {
  Next::Frame().for_each([&](Layer& layer) { gradient = layer.own_term_of(gradient); });
  return gradient;
}

bool is_installed(Place place) {
  return (installed_places & only(place)) != 0;
}

}  // namespace aliquot
