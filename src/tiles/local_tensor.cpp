#include "tiles/local_tensor.h"

#include "internals/storage.h"
#include "internals/tensors.h"
#include "tiles/context_group.h"
#include "tiles/distributed.h"
#include "tiles/leaf.h"
#include "tiles/session.h"
#include "tiles/tiled_tensor.h"

namespace aliquot::tiles {
namespace {

constexpr const char* kTakingPart = "taking a rank's part";

}  // namespace

std::shared_ptr<ContextGroup> context_of(const at::Tensor& tensor) {
  const std::optional<TiledInfo> storage = find_info<TiledInfo>(tensor);
  if (!storage) return nullptr;
  const std::lock_guard lock(Session::mutex());
  return (*storage)->contents.node->sharding.group;
}

Split split_of(const at::Tensor& tensor) {
  return sharding_of(tensor).split;
}

at::Tensor to_local(const std::shared_ptr<Workspace>& workspace, const at::Tensor& tensor,
                    const Split& split) {
  if (split.is_whole() && !is_tiled(tensor)) return tensor.contiguous();
  const Session session(workspace, kTakingPart);
  NodePtr node = node_of(tensor);
  if (!split.is_whole()) node = local_part(with_split(node, workspace->context, split));
  workspace->make_room(node->bytes());
  at::Tensor local = at::empty(node->sizes, node->options);
  read_into(node, local);
  node = nullptr;
  keep_leaves();
  return local;
}

at::Tensor from_local(const std::shared_ptr<Workspace>& workspace, const at::Tensor& local,
                      const Split& split) {
  if (split.is_whole()) return local;
  const Session session(workspace, kTakingPart);
  return tensor_of(from_local_part(local, {workspace->context, split}));
}

at::Tensor map_local(const at::Tensor& tensor,
                     const std::function<at::Tensor(const at::Tensor&)>& change, int64_t uncut) {
  const std::shared_ptr<Workspace> workspace = workspace_of(tensor);
  if (!workspace) return change(tensor);
  Split own = split_of(tensor);
  if (own.dim == uncut) own = {};
  return from_local(workspace, change(to_local(workspace, tensor, own)), own);
}

at::Tensor storage_as_tensor(const at::Tensor& tensor) {
  const std::lock_guard lock(Session::mutex());
  const Contents& contents = find_info<TiledInfo>(tensor).value()->contents;
  Shape sizes;
  for (const int64_t dim : memory_order(contents.strides))
    sizes.push_back(contents.node->sizes[dim]);
  at::Tensor all = view_storage(tensor.storage(), contents.node->type(), tensor);
  set_geometry(all, sizes, row_major_strides(sizes), 0);
  return all;
}

void take_elements(const c10::Storage& storage, const at::Tensor& tensor) {
  const std::optional<TiledInfo> tiled = find_info<TiledInfo>(tensor);
  unlock_storage(storage);
  tiled ? make_tiled(storage, **tiled) : move_memory(tensor.storage(), storage);
}

}  // namespace aliquot::tiles
