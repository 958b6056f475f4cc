#include "dispatch/pass_context.h"

#include <thread>

#include "internals/backward.h"
#include "internals/debug_info.h"

namespace aliquot {
namespace {

struct CarriedContext final : c10::DebugInfoBase {
  explicit CarriedContext(PassContext context) : context(std::move(context)) {}

  const PassContext context;
  const std::thread::id thread = std::this_thread::get_id();
};

const PassContext& no_pass = *new PassContext();

}  // namespace

const PassContext& current_pass() {
  const auto* carried =
      static_cast<const CarriedContext*>(c10::ThreadLocalDebugInfo::get(debug_info_kind()));
  // Torch also copies its state to asynchronous work, such as Gloo's, which may outlast the layers.
  const bool applies =
      carried != nullptr && (carried->thread == std::this_thread::get_id() || in_backward());
  return applies ? carried->context : no_pass;
}

PassContext PassContext::with(std::shared_ptr<Layer> layer) const {
  PassContext context = *this;
  const Place place = layer->place();
  context.own |= only(place);
  context.layers.at(static_cast<size_t>(place)) = std::move(layer);
  return context;
}

PassContext PassContext::without(Place place) const {
  PassContext context = *this;
  context.own &= ~only(place);
  context.layers.at(static_cast<size_t>(place)) = nullptr;
  return context;
}

PassScope::PassScope(std::shared_ptr<Layer> layer) {
  if (layer) enter(current_pass().with(std::move(layer)));
}

void PassScope::enter(const PassContext& context) {
  auto carried = std::make_shared<CarriedContext>(context);
  beneath_profiler([&] { guard_.emplace(debug_info_kind(), std::move(carried)); });
}

PassScope::~PassScope() {
  if (guard_) beneath_profiler([&] { guard_.reset(); });
}

}  // namespace aliquot
