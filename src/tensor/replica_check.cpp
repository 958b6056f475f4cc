#include "tensor/replica_check.h"

#include <ATen/Context.h>

#include "base/error.h"
#include "dispatch/region.h"
#include "graph/operands.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "io/checksum.h"
#include "tensor/parallel.h"

namespace aliquot {
namespace {

std::atomic<int64_t> nondeterministic_kernels = 0;
/// A nondeterministic kernel was part of a forward pass, whose backward pass may come at any time.
std::atomic<bool> nondeterministic_model = false;

bool has_any_of(const std::string& name, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](auto word) { return name.find(word) != name.npos; });
}

/// The families that torch.use_deterministic_algorithms changes or refuses.
bool may_round_differently(const Call& call) {
  const std::string& name = call.name();
  const at::Context& context = at::globalContext();
  // A library's own kernel may be tuned by timing, on each rank for itself.
  if (!call.info.is_aten || (in_custom_function() && !in_backward())) return true;
  if (context.benchmarkCuDNN() && has_any_of(name, {"conv"})) return true;
  if (context.deterministicAlgorithms()) return false;
  if (has_any_of(name, {"backward"})) {
    return has_any_of(name, {"conv", "attention", "pool", "upsample", "pad", "grid_sampler", "ctc",
                             "embedding_bag", "rnn", "lstm", "gather", "index"});
  }
  return call.op.hasTag(at::Tag::nondeterministic_bitwise) ||
         has_any_of(name, {"index_add", "index_reduce", "scatter_add", "scatter_reduce", "::put",
                           "cumsum", "bincount", "conv_transpose"});
}

/// With beta=0 a matmul does not read its first argument, which is often uninitialised.
bool ignores_self(const Call& call) {
  if (call.name() != "aten::addmm" && call.name() != "aten::baddbmm") return false;
  return named_argument(call, "beta").toScalar().equal(0);
}

struct ReplicaHashes {
  uint64_t exact = 0;
  uint64_t floats = 0;
  uint64_t float_count = 0;
};

}  // namespace

void ReplicaCheck::note_kernel(const Call& call) {
  const auto any = [&](auto holds) {
    return std::ranges::any_of(call.operands(), holds, &Operand::tensor);
  };
  const auto on_accelerator = [](const auto& each) { return !each.is_cpu() && !each.is_meta(); };
  if (!any(on_accelerator) || !any(&at::Tensor::is_floating_point)) return;
  if (call.info.communicates() || !may_round_differently(call)) return;
  ++nondeterministic_kernels;
  if (any(&at::Tensor::requires_grad) && !in_backward()) nondeterministic_model = true;
}

/// The caller holds `mutex_`.
void ReplicaCheck::add(const at::Tensor& whole) {
  if (!is_plain(whole) || find_tag(whole) || is_split(whole)) return;
  if (is_wrapped_number(whole) || c10::isIntegralType(whole.scalar_type(), true)) {
    exact_.add(digest_of(whole), ++exact_count_);
  } else if (!nondeterministic_model && nondeterministic_kernels == kernels_before_) {
    floats_.add(digest_of(whole), ++float_count_);
  }
}

void ReplicaCheck::add_arguments(const Call& call) {
  const std::lock_guard lock(mutex_);
  std::string text = name_and_scalars(call);
  for (const auto& [tensor, position, usage, tag] : call.operands()) {
    // Which elements of a sharded tensor a view shows may depend on a scalar too.
    if (is_split(tensor)) text += concat(tensor.sizes(), tensor.strides(), tensor.storage_offset());
    if (usage < Usage::kUpdate && !(position == 0 && ignores_self(call))) add(tensor);
  }
  exact_.add(checksum(text), ++exact_count_);
}

void ReplicaCheck::add_gradient(const at::Tensor& whole) {
  if (!whole.defined()) return;
  compare_after_backward();
  const std::lock_guard lock(mutex_);
  const Unintercepted plain;
  add(whole.is_sparse() ? whole._values() : whole);
}

void ReplicaCheck::compare_after_backward() {
  const std::lock_guard lock(mutex_);
  backward_end_.arm([self = shared_from_this()] {
    self->kernels_before_ = nondeterministic_kernels;
    self->compare();
  });
}

void ReplicaCheck::add_inputs(const std::vector<at::Tensor>& inputs) {
  const std::lock_guard lock(mutex_);
  for (const at::Tensor& input : inputs) exact_.add(digest_of(input), ++exact_count_);
}

void ReplicaCheck::resume() {
  const std::lock_guard lock(mutex_);
  put_off_ = false;
  exact_.start_reading();
  floats_.start_reading();
}

void ReplicaCheck::discard() {
  const std::lock_guard lock(mutex_);
  exact_.take();
  floats_.take();
  exact_count_ = float_count_ = 0;
}

void ReplicaCheck::compare() {
  if (put_off_) return;
  resume();
  std::unique_lock lock(mutex_);
  const ReplicaHashes own{exact_.take(), floats_.take(), std::exchange(float_count_, 0)};
  exact_count_ = 0;
  lock.unlock();
  const std::vector<ReplicaHashes> all =
      ranks().all_gather_object(concat("a comparison of the ", kind(), " ranks' data"), own);
  const ReplicaHashes& first = all.front();
  for (size_t rank = 1; rank < all.size(); ++rank) {
    const ReplicaHashes& other = all[rank];
    // Code that only one rank runs, as for a metric, may have made it leave tensors out.
    const bool same_floats = other.float_count != first.float_count || other.floats == first.floats;
    if (other.exact == first.exact && same_floats) continue;
    fail(kind(), " ranks 0 and ", rank,
         " compute one pass together, but a tensor or number in it differs between them, such as "
         "labels, a mask, a loss's weight or a random number. Choose and shuffle data by "
         "aliquot.layout(model).data_rank, give those ranks the same seeds for Python and NumPy, "
         "and run them on like processors with equally many threads. Call zero_grad() before "
         "going on");
  }
}

}  // namespace aliquot
