#include "model/agreement.h"

#include <ATen/ops/empty.h>
#include "dispatch/layer.h"

#include "internals/storage.h"
#include "model/state.h"

namespace aliquot {
namespace {

/// `broadcast` is given the buffers' bytes, and gives those of the `source`.
void copy_buffers(const NamedTensors& buffers, at::Device device, bool source,
                  const std::function<at::Tensor(const at::Tensor&)>& broadcast) {
  constexpr int64_t kAlignment = 16;
  std::vector<std::pair<at::Tensor, Range>> places;
  int64_t bytes = 0;
  for (const auto& [name, tensor] : buffers) {
    if (tensor.layout() != at::kStrided || tensor.is_meta() || tensor.numel() == 0) continue;
    if (find_tag(tensor)) continue;  // a view of a weight
    announce_unseen_read(tensor);
    at::Tensor target = distinct_elements(tensor, tensor);
    const Range range{bytes, bytes + static_cast<int64_t>(target.nbytes())};
    places.emplace_back(std::move(target), range);
    bytes = round_up(range.end, kAlignment);
  }
  if (bytes == 0) return;
  at::Tensor packed = at::empty({bytes}, at::TensorOptions(at::kByte).device(device));
  const auto place = [&](const at::Tensor& target, Range range) {
    return part(packed, range).view(target.scalar_type()).view(target.sizes());
  };
  for (const auto& [target, range] : places) {
    if (source) place(target, range).copy_(target);
  }
  packed = broadcast(packed);
  for (const auto& [target, range] : places) {
    if (!source) write_buffer(target, place(target, range));
  }
}

void copy_buffers_from_first(Shards& shards, const Axis& ranks, const NamedTensors& buffers,
                             const std::string& call) {
  copy_buffers(buffers, shards.store().device(), ranks.rank() == 0,
               [&](const at::Tensor& packed) { return ranks.broadcast(packed, 0, call); });
}

/// The ranks of a tensor-parallel group must take their buffers from one pipeline.
int first_by_coordinate(const Grid& grid, const std::vector<int>& ranks) {
  return std::ranges::min(ranks, {}, [&](int rank) {
    return std::pair(grid.place(rank).data, grid.place(rank).replica);
  });
}

}  // namespace

uint64_t hash_fingerprint(const std::vector<std::string>& fingerprint) {
  return std::hash<std::string>()(encode(fingerprint));
}

void require_agreement(const Communicator& subgroup, const std::string& call,
                       const std::vector<uint64_t>& hashes,
                       const std::vector<std::string>& fingerprint) {
  const auto differs = [&](uint64_t hash) { return hash != hashes.front(); };
  const auto other = std::ranges::find_if(hashes, differs) - hashes.begin();
  if (other == std::ssize(hashes)) return;
  const std::vector<int>& ranks = subgroup.job_ranks();
  const bool asked = subgroup.job_rank() == ranks[0] || subgroup.job_rank() == ranks[other];
  const auto all =
      subgroup.all_gather_object(call, asked ? fingerprint : std::vector<std::string>());
  const auto [first, second] = std::ranges::mismatch(all[0], all[other]);
  const std::string nothing = "there is nothing more";
  fail("the ranks differ in ", call, ": on rank ", ranks[0], " ",
       first == all[0].end() ? nothing : *first, ", but on rank ", ranks[other], " ",
       second == all[other].end() ? nothing : *second,
       "; all ranks must have the same model, options and optimizer settings");
}

void require_agreement(Shards& shards, const std::string& call,
                       const std::vector<std::string>& fingerprint) {
  const auto hashes = shards.world_all_gather_object(call, hash_fingerprint(fingerprint));
  require_agreement(shards.mesh().job(), call, hashes, fingerprint);
}

std::optional<std::string> first_error(Shards& shards, const Communicator& ranks,
                                       const std::string& call, const std::function<void()>& body) {
  std::string own;
  try {
    body();
  } catch (const c10::Error& error) {
    own = error.what_without_backtrace();
  } catch (const std::exception& error) {
    own = error.what();
  }
  for (const auto& [of, error] : shards.all_gather_distinct(ranks, call, own)) {
    if (error.empty()) continue;
    return of.front() == 0 ? error : concat("on rank ", ranks.job_ranks()[of.front()], ", ", error);
  }
  return std::nullopt;
}

void copy_buffers_from_leader(Shards& shards, const NamedTensors& buffers, bool all_replicas) {
  const Mesh& mesh = shards.mesh();
  const int me = mesh.world().rank();
  const std::vector<int>& group = shards.communicator().job_ranks();
  if (buffers.empty()) return;
  if (all_replicas && !mesh.is_flat() && !mesh.splits_model())
    return copy_buffers_from_first(shards, mesh.job(), buffers, "the sharing of buffers");
  const int root = first_by_coordinate(mesh.grid(), group);
  std::vector<int> roots{root};
  if (all_replicas && !mesh.grid().shard_groups.empty()) {
    roots = mesh.grid().leaders(mesh.place().pipeline_rank, mesh.place().tensor);
    for (int& each : roots) each = first_by_coordinate(mesh.grid(), mesh.grid().data_group(each));
  }
  if (group.size() == 1 && roots.size() == 1) return;
  copy_buffers(buffers, shards.store().device(), me == roots.front(), [&](at::Tensor packed) {
    const std::string key = "the first shard group's buffers";
    for (const int other : std::span(roots).subspan(1)) {
      if (me == roots.front()) mesh.p2p().send_in_order(other, key, {{}, {packed}});
      if (me == other) packed = mesh.p2p().receive(key, key).tensors.at(0);
    }
    // Only some of the group's ranks have launched anything; see [Note: launch order].
    if (roots.size() > 1) shards.barrier(key);
    shards.broadcast(packed, rank_among(group, root));
    return packed;
  });
}

void copy_buffers_from_rank_0(Shards& shards, const NamedTensors& buffers, const std::string& call,
                              bool in_step_group) {
  const Mesh& mesh = shards.mesh();
  const bool all = !in_step_group || !mesh.grid().local_sgd;
  if (!mesh.splits_model()) return copy_buffers_from_leader(shards, buffers, all);
  copy_buffers_from_first(shards, all ? mesh.job() : mesh.step_group(), buffers, call);
}

}  // namespace aliquot
