#include "engine/agreement.h"

#include <ATen/ops/empty.h>

#include "graph/storage.h"

namespace aliquot {

uint64_t hash_facts(const std::vector<std::string>& facts) {
  return std::hash<std::string>()(encode(facts));
}

void require_agreement(const Channel& channel, const std::string& call,
                       const std::vector<uint64_t>& hashes, const std::vector<std::string>& facts) {
  const int other = static_cast<int>(
      std::find_if(hashes.begin(), hashes.end(), [&](uint64_t hash) { return hash != hashes[0]; }) -
      hashes.begin());
  if (other == std::ssize(hashes)) return;
  const bool asked = channel.rank() == 0 || channel.rank() == other;
  const auto all = channel.meet(call, asked ? facts : std::vector<std::string>());
  const auto [first, second] =
      std::mismatch(all[0].begin(), all[0].end(), all[other].begin(), all[other].end());
  const std::string nothing = "there is nothing more";
  fail("the ranks differ in ", call, ": on rank 0 ", first == all[0].end() ? nothing : *first,
       ", but on rank ", other, " ", second == all[other].end() ? nothing : *second,
       "; all ranks must have the same model, options and optimizer settings");
}

void copy_buffers_from_rank_0(Shards& shards, const NamedTensors& buffers) {
  constexpr int64_t kAlignment = 16;
  if (shards.channel().size() == 1) return;
  std::vector<std::pair<at::Tensor, Range>> places;
  int64_t bytes = 0;
  for (const auto& [name, tensor] : buffers) {
    if (tensor.layout() != at::kStrided || tensor.is_meta() || tensor.numel() == 0) continue;
    if (find_tag(tensor)) continue;  // a view of a weight
    // With a version counter of its own: a graph that has saved the buffer stays usable.
    at::Tensor target = tensor.variable_data();
    for (int64_t dim = 0; dim < target.dim(); ++dim) {
      if (target.stride(dim) == 0) target = target.narrow(dim, 0, 1);
    }
    const Range range{bytes, bytes + static_cast<int64_t>(target.nbytes())};
    places.emplace_back(std::move(target), range);
    bytes = round_up(range.end, kAlignment);
  }
  const at::Tensor packed =
      at::empty({bytes}, at::TensorOptions(at::kByte).device(shards.store().device()));
  const auto place = [&](const at::Tensor& target, Range range) {
    return part(packed, range).view(target.scalar_type()).view(target.sizes());
  };
  const bool source = shards.channel().rank() == 0;
  for (const auto& [target, range] : places) {
    if (source) place(target, range).copy_(target);
  }
  shards.broadcast(packed, 0);
  // A buffer may have been made under inference_mode, and could not be written outside it.
  const c10::InferenceMode any_tensor;
  for (const auto& [target, range] : places) {
    if (!source) target.copy_(place(target, range));
  }
}

}  // namespace aliquot
