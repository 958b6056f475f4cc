#include "tiles/tiled_tensor.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include "base/error.h"
#include "internals/backward.h"
#include "internals/storage.h"
#include "tiles/context_group.h"
#include "tiles/distributed.h"
#include "tiles/leaf.h"
#include "tiles/session.h"
#include "tiles/stored.h"
#include "tiles/storing.h"

namespace aliquot::tiles {
namespace {

constexpr const char* kRawAccessRefusal =
    "this tensor is too large for the budget, or one of too many, or is shared by context= ranks, "
    "and exists only as tiles, but "
    "this code reads its memory directly, as a C++ extension does, or runs in a thread or process "
    "that has not called the model. Call aliquot.untile(tensor) first, which makes it whole, or "
    "give prepare tile_bytes=0";

bool is_worth_storing(const TiledStorage& storage) {
  const NodePtr& node = storage.contents.node;
  int lazy_nodes = 0;
  int64_t read = 0;
  for_each_upstream(node, [&](const NodePtr& each) {
    const auto* lazy_node = dynamic_cast<const LazyNode*>(each.get());
    if (lazy_node != nullptr) lazy_nodes += lazy_node->recipe.is_view ? 0 : 1;
    if (lazy_node == nullptr && !is_weight(*each)) read += each->bytes();
  });
  return stores_operand(lazy_nodes, static_cast<double>(read) / static_cast<double>(node->bytes()),
                        storage.readers > 0);
}

void bound_pending_work(const NodePtr& node) {
  for_each_upstream(node, [](const NodePtr& each) {
    if (auto* pending = dynamic_cast<StoredNode*>(each.get())) pending->complete_inputs();
  });
}

at::Tensor whole_copy(const NodePtr& node, at::IntArrayRef strides) {
  at::Tensor tensor = at::empty_strided(node->sizes, strides, node->options);
  read_into(node, tensor);
  return tensor;
}

void require_room_for_storage(const at::Tensor& tensor, const std::string& use) {
  Session::workspace().require(static_cast<int64_t>(tensor.storage().nbytes()), [&] {
    return concat(*Session::origin(), use, " a tiled tensor of shape ", tensor.sizes(),
                  " in a way that cannot be divided");
  });
}

}  // namespace

std::shared_ptr<Workspace> workspace_of(const at::Tensor& tensor) {
  const std::optional<TiledInfo> storage = find_info<TiledInfo>(tensor);
  return storage ? (*storage)->workspace : nullptr;
}

NodePtr node_of(const at::Tensor& tensor) {
  const std::optional<TiledInfo> found = find_info<TiledInfo>(tensor);
  if (!found) return leaf(tensor);
  TiledStorage& storage = **found;
  if (is_worth_storing(storage)) {
    storage.contents.node = stored(storage.contents.node);
    bound_pending_work(storage.contents.node);
  }
  ++storage.readers;
  const at::ScalarType type = tensor.scalar_type();
  const std::optional<Contents> contents = reinterpreted(storage.contents, type);
  if (!contents) {
    require_room_for_storage(tensor, " reinterprets");
    untile(tensor);
    return leaf(tensor);
  }
  NodePtr node = strided(*contents, Geometry::of(tensor));
  if (!tensor.is_conj() && !tensor.is_neg()) return node;
  return elementwise({node}, type,
                     [conj = tensor.is_conj(), neg = tensor.is_neg()](const Tiles& in) {
                       const at::Tensor tile = conj ? in[0].conj_physical() : in[0];
                       return neg ? tile.neg() : tile;
                     });
}

Sharding sharding_of(const at::Tensor& tensor) {
  const std::optional<TiledInfo> storage = find_info<TiledInfo>(tensor);
  if (!storage) return {};
  const std::lock_guard lock(Session::mutex());
  const auto& [node, strides] = (*storage)->contents;
  return node->type() == tensor.scalar_type()
             ? sharding_of_view(*node, strides, Geometry::of(tensor))
             : Sharding();
}

void make_tiled(const c10::Storage& storage, TiledStorage tiled) {
  describe_storage(storage, std::make_shared<TiledStorage>(std::move(tiled)));
  lock_storage(storage, kRawAccessRefusal);
}

at::Tensor tensor_of(NodePtr node, at::IntArrayRef strides) {
  Workspace& workspace = Session::workspace();
  const Shape layout = strides.empty() ? row_major_strides(node->sizes) : Shape(strides);
  const Sharding own = node->sharding;
  const bool is_shared = node->bytes() > 0 && (own.is_split() || (own.term && in_backward()));
  if ((node->bytes() <= Session::largest_whole() && !is_shared) ||
      node->options.device() != workspace.device)
    return whole_copy(node, layout);
  if (own.remote && !is_shared && node->dim() > 0) {
    const int64_t dim = longest_dim(node->sizes, Dims().set());
    node = with_split(node, own.group, even_split(dim, node->sizes[dim], own.group->size()));
  }
  bound_pending_work(node);
  const c10::Storage storage = new_storage(node->bytes(), workspace.device);
  at::Tensor tensor = at::empty({0}, node->options);
  set_storage(tensor, storage);
  set_geometry(tensor, node->sizes, layout, 0);
  make_tiled(storage, {workspace.shared_from_this(), {node, layout}});
  return tensor;
}

void assign(const at::Tensor& tensor, const NodePtr& node) {
  if (tensor.numel() == 0) return;
  const std::optional<TiledInfo> found = find_info<TiledInfo>(tensor);
  const NodePtr values = cast(node, tensor.scalar_type());
  if (found && !tensor.is_conj() && !tensor.is_neg() &&
      tensor.scalar_type() == (*found)->contents.node->type()) {
    TiledStorage& storage = **found;
    if (is_worth_storing(storage) && tensor.nbytes() < tensor.storage().nbytes())
      storage.contents.node = stored(storage.contents.node);
    if (auto contents = overwritten(storage.contents, Geometry::of(tensor), values)) {
      bound_pending_work(contents->node);
      storage.contents = *std::move(contents);
      storage.readers = 0;
      return;
    }
  }
  if (found) require_room_for_storage(tensor, " writes to");
  untile(tensor);
  read_into(values, tensor);
}

NodePtr settled(const NodePtr& node) {
  if (node->bytes() > Session::largest_whole() / 4 || node->sharding.is_split()) return node;
  return fixed(whole_copy(node, row_major_strides(node->sizes)));
}

void untile(const at::Tensor& tensor) {
  const std::shared_ptr<Workspace> workspace = workspace_of(tensor);
  if (!workspace) return;
  const Session session(workspace, "making a tiled tensor whole");
  const std::optional<TiledInfo> storage = find_info<TiledInfo>(tensor);
  if (!storage) return;
  const auto [node, strides] = (*storage)->contents;
  workspace->make_room(node->bytes());
  const at::Tensor whole = whole_copy(node, strides);
  unlock_storage(tensor.storage());
  move_memory(whole.storage(), tensor.storage());
}

}  // namespace aliquot::tiles
