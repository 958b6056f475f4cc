#include "experts/shared_tokens.h"

#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/tensors.h"
#include "tensor/tp_group.h"
#include "tiles/context_group.h"
#include "tiles/tiled_tensor.h"

namespace aliquot {
namespace {

at::Tensor with_backward(const at::Tensor& result, const at::Tensor& input, const char* name,
                         std::function<at::Tensor(const at::Tensor&)> backward) {
  if (!is_recorded(input)) return result;
  at::Tensor alias = new_alias(result);
  give_history(alias, make_node(name, {gradient_edge(input)},
                                [backward = std::move(backward)](TensorList given) {
                                  if (given[0].defined()) given[0] = backward(given[0]);
                                  return given;
                                }));
  return alias;
}

}  // namespace

SharedTokens::SharedTokens(const at::Tensor& rows)
    : workspace_(tiles::workspace_of(rows)), split_(tiles::split_of(rows)) {
  if (split_.dim != 0) split_ = {};
}

at::Tensor SharedTokens::take(const at::Tensor& rows) const {
  if (!is_split() && !tiles::context_of(rows)) return rows;
  const auto workspace = is_split() ? workspace_ : tiles::workspace_of(rows);
  const at::Tensor own = tiles::to_local(workspace, without_history(rows), split_);
  return with_backward(
      own, rows, "OwnTokensBackward", [workspace, split = split_](const at::Tensor& gradient) {
        if (split.is_whole()) return gradient;
        return tiles::from_local(workspace, ordinary(gradient / workspace->context->size()), split);
      });
}

at::Tensor SharedTokens::give_back(const at::Tensor& own) const {
  if (!is_split()) return own;
  const at::Tensor shared = tiles::from_local(workspace_, ordinary(without_history(own)), split_);
  return with_backward(shared, own, "SharedTokensBackward",
                       [workspace = workspace_, split = split_](const at::Tensor& gradient) {
                         return tiles::to_local(workspace, gradient, split) *
                                workspace->context->size();
                       });
}

at::Tensor ordinary(const at::Tensor& tensor) {
  return tiles::to_local(tiles::workspace_of(tensor), tensor, {});
}

}  // namespace aliquot
