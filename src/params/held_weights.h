#pragma once

#include "internals/nodes.h"
#include "params/sharded_params.h"
#include "params/weight_locks.h"

namespace aliquot {

/// Keeps the weights of a region unsharded, so that its kernels can take pointers to them; see
/// [Note: regions]. For the thread that runs the region.
class HeldWeights {
 public:
  enum class Use : uint8_t {
    /// The region is known only to read it.
    kRead,
    /// The region should only read it. A write would be lost, so some uses are checked for one.
    kUnknown,
    /// It goes to a write buffer.
    kWrite,
  };

  /// Begins a region, which is this thread's innermost until it is released or freed.
  static std::shared_ptr<HeldWeights> begin();
  HeldWeights() = default;
  HeldWeights(const HeldWeights&) = delete;
  HeldWeights& operator=(const HeldWeights&) = delete;
  ~HeldWeights() { reshard(); }

  /// Does nothing unless `tensor` is a view of a local weight that needs it. A weight that is too
  /// large for the budget to be whole is not held for an unknown use, which may be by operators.
  void hold(const at::Tensor& tensor, Use use);
  /// As `hold`, for code that is about to take a pointer, which it must take from the result.
  at::Tensor for_pointer(const at::Tensor& tensor);
  /// Ends the region. Throws if that, called `name`, was seen to write to a weight.
  void release(const std::string& name);

 private:
  struct Held {
    std::shared_ptr<ShardedParams> params;
    int parameter = 0;
    at::Tensor tensor;
    std::optional<uint64_t> checksum = std::nullopt;
  };

  void reshard();

  std::optional<WeightReadLock> lock_;
  std::vector<Held> held_;
  std::vector<at::Tensor> copies_;
};

/// Holds `weights` while `node`, a custom Function's, runs its backward.
void hold_in_backward(const NodePtr& node, std::vector<at::Tensor> weights);

/// Gives the tensor to take a pointer or an array from, in place of a view of a weight that may be
/// sharded or offloaded. A pointer lasts until the end of the region. Outside one, and for an
/// array, the weight gets a write buffer, which lasts until the next sync point.
at::Tensor expose_weight(const at::Tensor& tensor, EditBuffer::Exposure exposure);

/// Whether `tensor` is a view of a local weight whose memory cannot be read just now.
bool is_locked_weight(const at::Tensor& tensor);

}  // namespace aliquot
