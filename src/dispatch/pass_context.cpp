#include "dispatch/pass_context.h"

#include <thread>

#include "internals/backward.h"

namespace aliquot {
namespace {

struct CarriedContext final : c10::DebugInfoBase {
  explicit CarriedContext(const PassContext& context) : context(context) {}

  const PassContext context;
  const std::thread::id thread = std::this_thread::get_id();
};

constexpr std::string_view kContextName = "aliquot's pass";
constexpr PassContext kNoPass;

/// Older releases of torch have only a fixed list of kinds.
template <class Kind = c10::DebugInfoKind>
Kind context_kind() {
  if constexpr (std::is_enum_v<Kind>) {
    return Kind::TEST_INFO_2;
  } else {
    return Kind(&kContextName);
  }
}

PassContext with_layer(Layer* layer) {
  PassContext context = current_pass();
  if (layer != nullptr) context.at(layer->place()) = layer;
  return context;
}

}  // namespace

const PassContext& current_pass() {
  const auto* carried =
      static_cast<const CarriedContext*>(c10::ThreadLocalDebugInfo::get(context_kind()));
  // Torch also copies its state to asynchronous work, such as Gloo's, which may outlast the layers.
  const bool applies =
      carried != nullptr && (carried->thread == std::this_thread::get_id() || in_backward());
  return applies ? carried->context : kNoPass;
}

PassScope::PassScope(const PassContext& context)
    : guard_(context_kind(), std::make_shared<CarriedContext>(context)) {}

PassScope::PassScope(Layer* layer) : PassScope(with_layer(layer)) {}

}  // namespace aliquot
