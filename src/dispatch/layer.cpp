#include "dispatch/layer.h"

#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <bit>

#include "dispatch/out_of_memory.h"
#include "dispatch/pass_context.h"
#include "internals/keys.h"

namespace aliquot {
namespace {

constexpr size_t kPlaces = static_cast<size_t>(Place::kCount);
constexpr c10::DispatchKeySet kBelowTheStack(c10::DispatchKeySet::FULL_AFTER, kInterceptKey);

/// By place: the installed layer, and how many InstalledLayers hold it.
std::array<std::atomic<Layer*>, kPlaces> installed_layers;
std::array<std::atomic<int>, kPlaces> installations;

thread_local Places hidden_places = 0;

}  // namespace

/// The stack as one call found it.
struct Next::Frame {
  Frame() {
    const PassContext& pass = current_pass();
    layers = pass.layers;
    for (size_t place = 0; place < kPlaces; ++place) {
      if (layers[place] == nullptr && (pass.installed >> place & 1U) != 0 &&
          installations[place].load(std::memory_order_acquire) > 0) {
        layers[place] = installed_layers[place].load(std::memory_order_relaxed);
      }
      occupied |= static_cast<Places>(layers[place] != nullptr) << place;
    }
  }

  /// Hands the call to the highest layer among `places`, or else to torch.
  void run(Call& call, Places places) const {
    const Places watching = occupied & ~hidden;
    if ((watching & places) != 0) {
      const int place = std::countr_zero(watching & places);
      return layers[place]->run(call, Next(*this, static_cast<Place>(place)));
    }
    std::optional<WithoutInterceptKey> unboxed;
    if (watching == 0 && call.is_self_contained()) unboxed.emplace();
    call.op.redispatchBoxed(call.keys, &call.stack);
  }

  std::array<Layer*, kPlaces> layers{};
  Places occupied = 0;
  Places& hidden = hidden_places;
};

namespace {

void fallback(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  Call call(op, keys & kBelowTheStack, *stack);
  try {
    Next::Frame().run(call, ~Places{0});
  } catch (const c10::OutOfMemoryError&) {
    note_out_of_memory();
    throw;
  }
}

SavedHooks highest_saved_tensor_hooks() {
  for (Layer* layer : Next::Frame().layers) {
    if (SavedHooks hooks = layer != nullptr ? layer->saved_tensor_hooks() : nullptr) return hooks;
  }
  return nullptr;
}

}  // namespace

void Next::operator()(Call& call) const {
  frame_.run(call, ~(2 * only(place_) - 1));
}

void Next::opaque(Call& call) const {
  const auto show = c10::make_scope_exit([this, outer = frame_.hidden] { frame_.hidden = outer; });
  frame_.hidden |= only(place_);
  (*this)(call);
}

InstalledLayer::InstalledLayer(Layer& layer) : place_(layer.place()) {
  Layer* before = installed_layers.at(static_cast<size_t>(place_)).exchange(&layer);
  TORCH_INTERNAL_ASSERT(before == nullptr || before == &layer, "two layers share a Place");
  ++installations.at(static_cast<size_t>(place_));
}

InstalledLayer::~InstalledLayer() {
  --installations.at(static_cast<size_t>(place_));
}

HiddenFrom::HiddenFrom(Place place) : outer_(hidden_places) {
  hidden_places |= only(place);
}

HiddenFrom::~HiddenFrom() {
  hidden_places = outer_;
}

void intercept_this_thread() {
  [[maybe_unused]] static const torch::Library* const kLibrary = [] {
    auto* library =
        new torch::Library(torch::Library::IMPL, "_", kInterceptKey, __FILE__, __LINE__);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
    return library;
  }();
  include_intercept_key();
}

void intercept_saved_tensors() {
  set_default_saved_hooks(&highest_saved_tensor_hooks);
}

void announce_unseen_write(const at::Tensor& tensor) {
  for (Layer* layer : Next::Frame().layers) {
    if (layer != nullptr) layer->before_unseen_write(tensor);
  }
}

bool is_installed(Place place) {
  return installations.at(static_cast<size_t>(place)) > 0;
}

}  // namespace aliquot
