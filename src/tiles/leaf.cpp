#include "tiles/leaf.h"

#include <map>

#include "base/error.h"
#include "graph/digest.h"
#include "internals/raw_access.h"
#include "params/sharded_params.h"
#include "tiles/session.h"
#include "tiles/stored.h"
#include "tiles/views.h"

namespace aliquot::tiles {
namespace {

/// Tensors up to this size are cloned at once, which is cheaper than keeping track of them.
constexpr int64_t kMostClonedBytes = 16 * kKiB;

std::atomic<int64_t> borrowing_leaves = 0;

class FixedLeaf final : public Node {
 public:
  explicit FixedLeaf(at::Tensor tensor)
      : Node(tensor.sizes(), tensor.options()), tensor_(std::move(tensor)) {}

  at::Tensor compute(const Box& box, const Tiles& /*tiles*/) override {
    return crop(tensor_, box_of(sizes), box);
  }
  Cost cost(const Box& /*box*/) const override { return {}; }

 private:
  at::Tensor tensor_;
};

/// A weight that is never whole. It is read from its shards, some rows at a time.
class ShardsLeaf final : public Node {
 public:
  ShardsLeaf(const at::Tensor& weight, Tag tag)
      : Node(weight.sizes(), weight.options()), strides_(weight.strides()), tag_(std::move(tag)) {
    for (const int64_t dim : memory_order(strides_)) {
      if (sizes[outer_] == 1 || (sizes[dim] > 1 && strides_[dim] > strides_[outer_])) outer_ = dim;
    }
  }

  Box widen(const Box& box) const override {
    Box rows = box_of(sizes);
    rows[outer_] = box[outer_];
    return rows;
  }
  at::Tensor compute(const Box& box, const Tiles& /*tiles*/) override {
    const std::shared_ptr<ShardedParams> params = tag_.owner.lock();
    if (!params) fail("a tiled tensor is computed from a weight whose model has been freed");
    const Range rows = box[outer_];
    return params->weights()
        .residency()
        .read_tile(tag_.parameter, {rows.begin * strides_[outer_], rows.end * strides_[outer_]})
        .as_strided(sizes_of(box), strides_);
  }

 private:
  Shape strides_;
  Tag tag_;
  int64_t outer_ = 0;
};

/// Reads a tensor of the program's, until `preserve` has copied it.
class BorrowingLeaf final : public Node {
 public:
  /// `source` reads it from the shards; null if its own memory does.
  BorrowingLeaf(const at::Tensor& tensor, const NodePtr& source)
      : Node(tensor.sizes(), tensor.options()),
        workspace(Session::workspace().shared_from_this()),
        tensor_(tensor.tensor_data()),
        tag_(find_tag(tensor)),
        in_shards_(source != nullptr),
        source_(in_shards_ ? source : fixed(tensor_)) {
    ++borrowing_leaves;
  }
  ~BorrowingLeaf() override { borrowing_leaves -= copy_ ? 0 : 1; }

  Box widen(const Box& box) const override { return copy_ ? box : source_->widen(box); }
  at::Tensor compute(const Box& box, const Tiles& tiles) override {
    if (!copy_ && std::exchange(session_, Session::number()) != session_) open();
    return (copy_ ? copy_ : source_)->compute(box, tiles);
  }
  Cost cost(const Box& box) const override { return (copy_ ? copy_ : source_)->cost(box); }
  void prefetch(const Box& box) override {
    if (copy_) copy_->prefetch(box);
  }

  /// Undefined once it has been copied.
  const at::Tensor& tensor() const { return tensor_; }
  bool is_weight() const { return tag_.has_value(); }

  /// Gives the copy. `copy` is one that was made of the same elements, or null.
  NodePtr preserve(NodePtr copy = nullptr) {
    if (!copy) open();
    copy_ = copy ? std::move(copy) : snapshot(source_);
    source_ = nullptr;
    tensor_ = at::Tensor();
    --borrowing_leaves;
    return copy_;
  }

  /// A node to stand for it where there is no room for a copy. Only reading that is an error.
  NodePtr lost() const {
    return lazy(
        sizes, options, {.kernel = [origin = origin](const Box&, const Tiles&) -> at::Tensor {
          fail("this tiled tensor is computed from a weight or an input of ", *origin,
               " that has changed since, and the budget had no room for a copy. Use it before the "
               "change, which may be optimizer.step(), or give offload_dir=");
        }});
  }

  /// Its operator is about to return.
  void outlast_operator() {
    // NumPy cannot reach a weight that is in shards, or on an accelerator.
    if (tag_ && (in_shards_ || !tensor_.is_cpu())) return;
    if (!tag_ && bytes() <= workspace->tile_bytes) {
      preserve();
      return;
    }
    if (tag_) open();
    const Sweep sweep = Sweep::over(in_memory_order());
    digest_grid_.emplace(sweep.domain, sweep.choose_extents());
    digest_ = digest();
  }

  const std::shared_ptr<Workspace> workspace;

 private:
  NodePtr in_memory_order() const {
    return fixed(tensor_.permute(memory_order(tensor_.strides())));
  }

  uint64_t digest() const {
    DigestSum sum;
    uint64_t place = 0;
    Sweep::over(in_memory_order()).run(digest_grid_.value(), [&](const Box&, const Tiles& tiles) {
      sum.add(digest_of(tiles[0]), ++place);
    });
    return sum.take();
  }

  /// Makes the tensor readable for the rest of the session.
  void open() {
    if (in_shards_) return;
    if (const std::shared_ptr<ShardedParams> params = tag_ ? tag_->owner.lock() : nullptr) {
      const int parameter = tag_->parameter;
      params->weights().residency().unshard(parameter, false, tensor_);
      Session::hold({nullptr, [params, parameter](void*) {
                       params->weights().residency().reshard(parameter);
                     }});
    }
    const c10::IValue read = tensor_;
    Session::hold(std::make_shared<TrustedAccess>(ConstArguments(&read, 1)));
    if (!digest_ || *digest_ == digest()) return;
    fail(tag_ ? "a weight" : "a tensor", " of shape ", at::IntArrayRef(sizes), " that ", *origin,
         " was given has changed since, through NumPy, a pointer or another thread, and a tiled "
         "result still has to read it; ",
         tag_ ? "" : "give the model a clone, or ",
         "leave it as it is until backward has run and the outputs are dropped");
  }

  at::Tensor tensor_;
  std::optional<Tag> tag_;
  bool in_shards_;
  NodePtr source_;
  NodePtr copy_;
  std::optional<TileGrid> digest_grid_;
  std::optional<uint64_t> digest_;
  int64_t session_ = -1;
};

/// Guarded by the sessions' mutex.
struct Leaves {
  std::vector<std::weak_ptr<BorrowingLeaf>> recent;
  std::vector<std::weak_ptr<BorrowingLeaf>> lasting;
};
Leaves& leaves = *new Leaves();

void forget_unneeded_leaves() {
  std::erase_if(leaves.lasting, [](const auto& weak) {
    const std::shared_ptr<BorrowingLeaf> each = weak.lock();
    return !each || !each->tensor().defined();
  });
}

}  // namespace

NodePtr fixed(const at::Tensor& tensor) {
  return std::make_shared<FixedLeaf>(tensor);
}

std::shared_ptr<ShardedParams> owner_if_tiled(const at::Tensor& tensor) {
  const std::optional<Tag> tag = find_tag(tensor);
  std::shared_ptr<ShardedParams> params = tag && !tag->gradient ? tag->owner.lock() : nullptr;
  return params && params->weights().residency().is_tiled(tag->parameter) ? params : nullptr;
}

NodePtr leaf(const at::Tensor& tensor) {
  if (const std::shared_ptr<ShardedParams> params = owner_if_tiled(tensor)) {
    const Tag tag = find_tag(tensor).value();
    const at::Tensor& weight = params->weights().tensor(tag.parameter);
    if (weight.dtype() != tensor.dtype())
      fail(*Session::origin(), " views a tiled weight as another dtype");
    const auto node =
        std::make_shared<BorrowingLeaf>(weight, std::make_shared<ShardsLeaf>(weight, tag));
    leaves.recent.push_back(node);
    return strided({node, Shape(weight.strides())}, Geometry::of(tensor));
  }
  Shape distinct(tensor.sizes());
  for (size_t dim = 0; dim < distinct.size(); ++dim) {
    if (tensor.strides()[dim] == 0) distinct[dim] = std::min<int64_t>(distinct[dim], 1);
  }
  if (distinct != tensor.sizes())
    return expand(leaf(tensor.as_strided(distinct, tensor.strides())), tensor.sizes());
  if (std::cmp_less_equal(tensor.nbytes(), kMostClonedBytes)) return fixed(tensor.clone());
  const auto node = std::make_shared<BorrowingLeaf>(tensor, nullptr);
  leaves.recent.push_back(node);
  return node;
}

bool is_in_memory(const NodePtr& node) {
  return Evaluation({{node, box_of(node->sizes)}}).working_bytes() == 0;
}

bool is_weight(const Node& node) {
  const auto* borrowing = dynamic_cast<const BorrowingLeaf*>(&node);
  return borrowing != nullptr && borrowing->is_weight();
}

void keep_leaves() {
  for (const auto& weak : std::exchange(leaves.recent, {})) {
    const std::shared_ptr<BorrowingLeaf> each = weak.lock();
    if (!each) continue;
    leaves.lasting.push_back(each);
    each->outlast_operator();
  }
  forget_unneeded_leaves();
}

bool any_leaves() {
  return borrowing_leaves > 0;
}

void preserve_leaves(const std::function<bool(const at::Tensor&)>& will_change) {
  const WeightReadLock as_a_session_does;
  const std::lock_guard lock(Session::mutex());
  forget_unneeded_leaves();
  // A weight may have been used many times.
  std::map<
      std::tuple<StorageId, int64_t, at::ScalarType, std::vector<int64_t>, std::vector<int64_t>>,
      NodePtr>
      copies;
  for (const auto& weak : std::vector(leaves.lasting)) {
    const std::shared_ptr<BorrowingLeaf> each = weak.lock();
    if (!each || !will_change(each->tensor())) continue;
    const Session session(each->workspace, "keeping the values that a tiled tensor reads");
    const at::Tensor tensor = each->tensor();
    NodePtr& copy = copies[{storage_id(tensor), tensor.storage_offset(), tensor.scalar_type(),
                            tensor.sizes().vec(), tensor.strides().vec()}];
    if (!copy && !each->workspace->can_keep(each->bytes())) copy = each->lost();
    copy = each->preserve(copy);
  }
}

}  // namespace aliquot::tiles
