#include "tensor/replica_sync.h"

#include "base/error.h"
#include "internals/backward.h"
#include "internals/generators.h"
#include "internals/keys.h"
#include "io/checksum.h"
#include "tensor/parallel.h"

namespace aliquot {
namespace {

constexpr size_t kMostReplacements = 64;

/// Matmuls, norms and embeddings. Code that only inspects weights may run on one rank alone.
bool is_layer(const Call& call) {
  return call.info.cast == CastRule::kFollowWeight || call.info.cast == CastRule::kNorm ||
         call.info.sharding == ShardingRule::kEmbedding;
}

}  // namespace

void ReplicaSync::before(const Call& call, int parameter, std::vector<at::Tensor> inputs) {
  const bool again = first_operator_ == &call.op.operator_name() && first_parameter_ == parameter;
  if (!(due_ || again) || !is_layer(call)) return;
  at::Device device = at::kCPU;
  for (const auto& [tensor, position, usage, tag] : call.operands()) {
    if (tag) {
      device = tensor.device();
    } else if (is_plain(tensor) && !is_split(tensor)) {
      inputs.push_back(tensor);
    }
  }
  if (inputs.empty()) return;
  const Unintercepted plain;
  if (in_backward()) return repeat_replacement(device);
  // Later inputs may be running statistics, which a checkpoint or the user may have made differ.
  if (call.info.cast == CastRule::kNorm) inputs.resize(1);
  first_operator_ = &call.op.operator_name();
  first_parameter_ = parameter;
  due_ = false;
  begin_pass(inputs, device);
}

void ReplicaSync::begin_pass(const std::vector<at::Tensor>& inputs, at::Device device) {
  const std::string call = concat("the start of a ", replicas_.kind(), " pass");
  const std::string own = random_states(device);
  if (replicas_.is_put_off()) replicas_.add_inputs(inputs);
  const uint64_t given = replicas_.is_put_off() ? 0 : digest_of_all(inputs);
  const std::vector<std::string> digests =
      group_.all_gather_object(call, to_hex(given) + to_hex(checksum(own)));
  for (const std::string& digest : digests) {
    if (digest.compare(0, kHexDigits, digests.front(), 0, kHexDigits) == 0) continue;
    fail("the ", group_.size(), " ", replicas_.kind(),
         " ranks compute one pass together, but were given different inputs; "
         "choose and shuffle data by aliquot.layout(model).data_rank and .data_size, not by "
         "the rank in the job, and seed random inputs alike. To run the model on one rank, or on "
         "other inputs on each, do that inside aliquot.gathered(model)");
  }
  replicas_.compare();
  if (std::ranges::count(digests, digests.front()) == std::ssize(digests)) return;
  const std::string common = group_.all_gather_object(call, group_.rank() == 0 ? own : "").front();
  set_random_states(device, common);
  if (replacements_.size() == kMostReplacements) replacements_.pop_front();
  replacements_.emplace_back(own, common);
}

/// torch.utils.checkpoint runs a pass again from the state that it saw before the first layer.
void ReplicaSync::repeat_replacement(at::Device device) const {
  if (replacements_.empty()) return;
  const std::string now = random_states(device);
  const auto found = std::find_if(replacements_.rbegin(), replacements_.rend(),
                                  [&](const auto& each) { return each.first == now; });
  if (found != replacements_.rend()) set_random_states(device, found->second);
}

}  // namespace aliquot
