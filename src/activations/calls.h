// What can be told of one call of an operator from its schema and its arguments.
#pragma once

#include "dispatch/watcher.h"
#include "internals/tensors.h"

namespace aliquot {

/// Whether it computes by itself: it is no view, and does not hand on to autocast or to operators
/// that autograd sees in its place. The types of such a call are final, so running it again needs
/// no autocast.
bool is_primitive(const OperatorCall& call);

/// While one lives, this thread's operators are parts of a primitive, or the engine's own.
class InsideOperator {
 public:
  InsideOperator() { ++depth(); }
  InsideOperator(const InsideOperator&) = delete;
  InsideOperator& operator=(const InsideOperator&) = delete;
  ~InsideOperator() { --depth(); }

  static bool is_set() { return depth() > 0; }

 private:
  static int& depth();
};

/// Whether its storage is all there is to it.
bool is_plain(const at::Tensor& tensor);

/// The plain tensors among a primitive's arguments, in order.
struct Operands {
  enum class Use : uint8_t {
    kRead,
    /// Running statistics, which no result depends on having been updated.
    kStatistic,
    kUpdated,
    /// All of its storage is written, and none is read.
    kOverwritten,
  };
  struct Operand {
    at::Tensor tensor;
    Use use;
  };

  explicit Operands(const OperatorCall& call);

  /// Whether `result` of the call has a storage that no operand has.
  bool is_new(const at::Tensor& result) const;
  /// False for a result so small beside the operands that it is not worth running them again.
  bool is_worth_dropping(const at::Tensor& result) const;

  std::vector<Operand> tensors;
  /// Running it again on the same numbers gives the same results, and does nothing else.
  bool repeatable = true;
  /// It is random, or some operand is a weight or has a gradient. Anything else may be a blank that
  /// a kernel of the user's is about to fill unseen, unless it is made from what such a call made.
  bool of_the_model = false;
};

}  // namespace aliquot
