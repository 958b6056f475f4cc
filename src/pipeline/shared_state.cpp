#include "pipeline/shared_state.h"

#include <ATen/Version.h>
#include <ATen/ops/randint.h>

#include <set>

#include "base/transformed.h"
#include "internals/generators.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "io/checksum.h"
#include "pipeline/operator_log.h"

namespace aliquot {
namespace {

/// Shows whether ranks' digests match, at a cost that does not grow with the job: they are given
/// weights that cancel out if so, and are summed modulo 2^64, in halves that doubles hold exactly.
struct Balance {
  static std::vector<double> terms(std::initializer_list<uint64_t> weighted) {
    std::vector<double> halves;
    for (const uint64_t each : weighted)
      halves.insert(halves.end(),
                    {static_cast<double>(each >> 32), static_cast<double>(each & UINT32_MAX)});
    return halves;
  }
  static bool holds(const std::vector<double>& sums, size_t index = 0) {
    return (static_cast<uint64_t>(sums[2 * index]) << 32) +
               static_cast<uint64_t>(sums[2 * index + 1]) ==
           0;
  }
};

/// What all ranks of a pipeline must have been given alike.
struct GivenBatch {
  int64_t micro_batches = 0;
  uint64_t digest = 0;
};

/// The ranks of the pipelines from `first` to before `end`, starting with the first of them.
std::vector<int> ranks_of_pipelines(const Grid& grid, int first, int end) {
  std::vector<int> ranks;
  for (Grid::Place at{first}; at.data < end; ++at.data) {
    for (at.pipeline_rank = 0; at.pipeline_rank < grid.pipeline_ranks(); ++at.pipeline_rank) {
      for (at.replica = 0; at.replica < grid.replicas[at.pipeline_rank]; ++at.replica) {
        for (at.tensor = 0; at.tensor < grid.tensor; ++at.tensor) ranks.push_back(grid.rank(at));
      }
    }
  }
  return ranks;
}

int data_rank_of(const Mesh& mesh) {
  return mesh.grid().data_rank(mesh.place());
}

/// The ranks that have this rank's `data_rank`.
std::vector<int> ranks_with_batch(const Mesh& mesh) {
  const int first = data_rank_of(mesh) * mesh.grid().context;
  return ranks_of_pipelines(mesh.grid(), first, first + mesh.grid().context);
}

/// Collective. Gives the numbers of micro-batches that the pipelines have.
std::set<int64_t> agree_on_batches(const Mesh& mesh, GivenBatch own, const std::string& refusal,
                                   const std::string& call) {
  struct Declaration {
    int64_t micro_batches = 0;
    std::string refusal = {};

    auto fields() { return std::tie(micro_batches, refusal); }
  };
  const std::vector<int> pipeline = ranks_with_batch(mesh);
  const uint64_t weight = mesh.world().rank() == pipeline.front() ? 1 - pipeline.size() : 1;
  std::vector<double> sums =
      Balance::terms({weight * checksum(concat(data_rank_of(mesh), " ", encode(own)))});
  std::set<int64_t> counts;
  for (const auto& [ranks, declared] :
       mesh.job().all_gather_and_sum(call, Declaration{own.micro_batches, refusal}, sums)) {
    if (!declared.refusal.empty()) fail(declared.refusal);
    counts.insert(declared.micro_batches);
  }
  if (Balance::holds(sums)) return counts;
  const std::vector<GivenBatch> all = mesh.job().all_gather_object(call, own);
  const Grid& grid = mesh.grid();
  for (int rank = 0; rank < grid.size(); ++rank) {
    const int first = grid.rank({.data = grid.data_rank(grid.place(rank)) * grid.context});
    const bool as_many = all[rank].micro_batches == all[first].micro_batches;
    if (as_many && all[rank].digest == all[first].digest) continue;
    fail(name_ranks({first, rank}), " have one data_rank, but ", call, " was given ",
         as_many ? "different data" : "different numbers of micro-batches",
         " on them; divide the data by aliquot.layout(model).data_rank, shuffle it alike, and do "
         "not change it in loss_fn");
  }
  return counts;
}

/// Collective. A number that the pipeline's first rank has drawn; all draw one.
std::string share_draw(const Mesh& mesh, const std::string& call) {
  std::string draw = concat(at::randint(INT64_MAX, {}, at::kLong).item<int64_t>());
  const std::vector<int> pipeline = ranks_with_batch(mesh);
  if (mesh.world().rank() != pipeline.front())
    return mesh.p2p().receive("seed", "the other ranks in " + call).text;
  for (const int rank : std::span(pipeline).subspan(1)) mesh.p2p().send(rank, "seed", {draw});
  return draw;
}

struct BufferUse {
  std::string name;
  bool written = false;

  auto fields() { return std::tie(name, written); }
};

struct InputReport {
  std::vector<InputDigests::key_type> keys = {};
  std::vector<uint64_t> digests = {};

  auto fields() { return std::tie(keys, digests); }
};

/// By pipeline rank: the buffers that it wrote in this rank's pipeline. Checks all pipelines.
std::map<int, std::set<std::string>> find_writers(const Mesh& mesh,
                                                  const std::vector<std::vector<BufferUse>>& uses) {
  std::map<std::pair<int, std::string>, int> writers;
  std::map<int, std::set<std::string>> own;
  for (int rank = 0; rank < std::ssize(uses); ++rank) {
    const Grid::Place place = mesh.grid().place(rank);
    for (const auto& [name, written] : uses[rank]) {
      if (written) writers.try_emplace({place.data, name}, place.pipeline_rank);
      if (written && place.data == mesh.place().data) own[place.pipeline_rank].insert(name);
    }
  }
  for (int rank = 0; rank < std::ssize(uses); ++rank) {
    const Grid::Place place = mesh.grid().place(rank);
    for (const auto& [name, written] : uses[rank]) {
      const auto writer = writers.find({place.data, name});
      if (writer == writers.end() || writer->second == place.pipeline_rank) continue;
      refuse_to_split("pipeline rank ", writer->second, " writes the buffer '", name, "', and ",
                      place.pipeline_rank,
                      " uses it too; choose cuts= that leave both in one stage");
    }
  }
  return own;
}

void overwrite(StorageRecords& storage_records, const at::Tensor& buffer, const at::Tensor& value) {
  const StorageRecord* stored = storage_records.lookup(buffer);
  const c10::InferenceMode any_tensor(buffer.is_inference());
  // A module that assigned the buffer anew has left a placeholder there.
  if ((stored != nullptr && stored->made_in >= 0) || buffer.sizes() != value.sizes() ||
      buffer.dtype() != value.dtype() || !buffer.is_non_overlapping_and_dense()) {
    buffer.set_data(value.to(buffer.device()));
  } else {
    buffer.variable_data().copy_(value);
  }
}

}  // namespace

Opening open_call(const Mesh& mesh, size_t micro_batches, std::vector<at::Tensor> data,
                  const std::string& refusal, const std::string& call, DigestSum* later) {
  const Unintercepted plain;
  std::erase_if(data, [](const at::Tensor& each) { return !is_plain(each) || find_tag(each); });
  std::string shapes;
  std::vector<at::Tensor> now;
  std::vector<at::Tensor> on_device;
  for (const at::Tensor& each : data) {
    shapes += concat(each.sizes());
    (later != nullptr && !each.is_cpu() ? on_device : now).push_back(each);
  }
  const GivenBatch own{static_cast<int64_t>(micro_batches), digest_of_all(now) + checksum(shapes)};
  const std::set<int64_t> counts = agree_on_batches(mesh, own, refusal, call);
  if (later != nullptr) later->add_all(on_device);
  const std::string draw = mesh.grid().pipeline_ranks() > 1 ? share_draw(mesh, call) : "0";
  return {*counts.rbegin(), checksum(concat(draw, " ", data_rank_of(mesh))), counts.size() == 1};
}

void compare_batches(const Mesh& mesh, uint64_t digest, const std::string& call) {
  agree_on_batches(mesh, {0, digest}, "", call);
}

void compare_inputs(const Mesh& mesh, int stages, InputDigests& digests, const std::string& call) {
  InputReport own;
  // Of the integers, and of all.
  std::array<uint64_t, 2> weighted{};
  for (auto& [key, sum] : digests) {
    const auto [stage, reader, floating] = key;
    own.keys.push_back(key);
    const uint64_t digest = own.digests.emplace_back(sum.take());
    const auto weight_at = [&, which = reader](int later) {
      return checksum(encode(std::array{mesh.place().data, mesh.place().tensor, which, later})) | 1;
    };
    uint64_t weight = stage == reader ? 0 : weight_at(stage);
    for (int later = reader + 1; stage == reader && later < stages; ++later)
      weight -= weight_at(later);
    weighted = {weighted[0] + (floating == 0 ? weight * digest : 0), weighted[1] + weight * digest};
  }
  std::vector<double> sums = Balance::terms({weighted[0], weighted[1]});
  // Processors of two kinds may round a table of sines differently.
  const bool alike =
      mesh.job().all_gather_and_sum(call, at::get_cpu_capability(), sums).size() == 1;
  if (Balance::holds(sums, alike ? 1 : 0)) return;
  const std::vector<InputReport> all = mesh.job().all_gather_object(call, own);

  // A stage's replicas take its micro-batches round-robin, so their digests add up.
  std::map<std::tuple<int, int, int, int>, uint64_t> totals;
  for (int rank = 0; rank < std::ssize(all); ++rank) {
    const Grid::Place place = mesh.grid().place(rank);
    for (size_t i = 0; i < all[rank].keys.size(); ++i) {
      const auto [stage, reader, floating] = all[rank].keys[i];
      totals[{place.data, place.tensor, reader, stage}] +=
          alike || floating == 0 ? all[rank].digests[i] : 0;
    }
  }
  for (const auto& [key, total] : totals) {
    const auto [data, tensor, reader, stage] = key;
    const auto of_reader = totals.find({data, tensor, reader, reader});
    if (of_reader != totals.end() && of_reader->second == total) continue;
    fail("in ", call, ", loss_fn gave stage ", reader,
         " other data than it made on the rank of stage ", stage,
         ". Every stage runs loss_fn from its start, so that must do the same each time for one "
         "micro-batch: pass all data in the micro-batches, and draw Python's and NumPy's random "
         "numbers from one seed on all ranks, or draw torch's");
  }
}

std::shared_ptr<void> fork_rng(uint64_t seed, at::Device device) {
  const Unintercepted plain;
  std::shared_ptr<void> restore(nullptr, [device, states = random_states(device)](void*) {
    const Unintercepted unseen;
    set_random_states(device, states);
  });
  for (at::Generator& generator : generators_for(device)) {
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed);
  }
  return restore;
}

void align_generators(const Communicator& group, at::Device device, const std::string& call) {
  const Unintercepted plain;
  const std::string own = group.rank() == 0 ? random_states(device) : "";
  set_random_states(device, group.all_gather_object(call, own).front());
}

void register_buffers(StorageRecords& storage_records, const NamedTensors& buffers) {
  for (const auto& [name, buffer] : buffers) {
    if (is_plain(buffer) && !find_tag(buffer)) storage_records.add(buffer.storage()).buffer = true;
  }
}

void broadcast_buffers(const Mesh& mesh, StorageRecords& storage_records,
                       const NamedTensors& buffers, at::Device device, const std::string& call) {
  const Unintercepted plain;
  const at::NoGradGuard no_grad;
  std::vector<BufferUse> own;
  std::map<std::string, at::Tensor> by_name;
  for (const auto& [name, buffer] : buffers) {
    by_name[name] = buffer;
    StorageRecord* stored = storage_records.lookup(buffer);
    if (stored != nullptr && (stored->read_here || stored->written_here))
      own.push_back({name, stored->written_here});
  }
  const Grid& grid = mesh.grid();
  const Grid::Place place = mesh.place();
  auto uses = mesh.job().all_gather_distinct(call, own);
  const auto writes = [](auto& each) {
    return std::ranges::any_of(each.value, &BufferUse::written);
  };
  if (std::ranges::none_of(uses, writes)) uses.clear();
  for (const auto& [pipeline_rank, names] : find_writers(mesh, by_rank(uses))) {
    const std::string key = concat("buffers/", pipeline_rank);
    const int source = grid.rank({place.data, pipeline_rank, 0, place.tensor});
    if (source != mesh.world().rank()) {
      const P2PMessage message = mesh.p2p().receive(key, "the other stages' buffers");
      auto value = message.tensors.begin();
      for (const std::string& name : names) {
        if (!by_name.contains(name))
          refuse_to_split("it adds the buffer '", name,
                          "' while it runs; run it once before prepare");
        overwrite(storage_records, by_name.at(name), *value++);
      }
      continue;
    }
    P2PMessage message;
    message.tensors = transformed(names, [&](const std::string& name) {
      return by_name.at(name).detach().to(device, by_name.at(name).scalar_type(), false, true);
    });
    for (const int rank : ranks_of_pipelines(grid, place.data, place.data + 1)) {
      if (rank != source && grid.place(rank).tensor == place.tensor)
        mesh.p2p().send_in_order(rank, key, message);
    }
  }
  for (const auto& [name, buffer] : buffers) {
    if (StorageRecord* stored = storage_records.lookup(buffer)) *stored = {.buffer = true};
  }
}

}  // namespace aliquot
