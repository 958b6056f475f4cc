#include "dispatch/pass_context.h"

#include <thread>

#include "internals/backward.h"

namespace aliquot {
namespace {

struct CarriedContext final : c10::DebugInfoBase {
  explicit CarriedContext(PassContext context) : context(std::move(context)) {}

  const PassContext context;
  const std::thread::id thread = std::this_thread::get_id();
};

constexpr std::string_view kContextName = "aliquot's pass";
const PassContext& no_pass = *new PassContext();

/// Older releases of torch have only a fixed list of kinds.
template <class Kind = c10::DebugInfoKind>
Kind context_kind() {
  if constexpr (std::is_enum_v<Kind>) {
    return Kind::TEST_INFO_2;
  } else {
    return Kind(&kContextName);
  }
}

}  // namespace

const PassContext& current_pass() {
  const auto* carried =
      static_cast<const CarriedContext*>(c10::ThreadLocalDebugInfo::get(context_kind()));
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

PassScope::PassScope(const PassContext& context)
    : guard_(std::in_place, context_kind(), std::make_shared<CarriedContext>(context)) {}

PassScope::PassScope(std::shared_ptr<Layer> layer) {
  if (layer)
    guard_.emplace(context_kind(),
                   std::make_shared<CarriedContext>(current_pass().with(std::move(layer))));
}

}  // namespace aliquot
