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

struct Declaration {
  int64_t micro_batches = 0;
  uint64_t data = 0;
  int64_t draw = 0;
  std::string refusal = {};

  auto fields() { return std::tie(micro_batches, data, draw, refusal); }
};

struct BufferUse {
  std::string name;
  bool written = false;

  auto fields() { return std::tie(name, written); }
};

struct InputReport {
  std::string processor;
  std::vector<InputDigests::key_type> keys = {};
  std::vector<uint64_t> digests = {};

  auto fields() { return std::tie(processor, keys, digests); }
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
                  const std::string& refusal, const std::string& call) {
  const Unintercepted plain;
  std::erase_if(data, [](const at::Tensor& each) { return !is_plain(each) || find_tag(each); });
  const bool staged = mesh.grid().pipeline_ranks() > 1;
  const Declaration own{static_cast<int64_t>(micro_batches), digest_of_all(data),
                        staged ? at::randint(INT64_MAX, {}, at::kLong).item<int64_t>() : 0,
                        refusal};
  const std::vector<Declaration> all = mesh.all_gather_object(call, own);
  const Grid& grid = mesh.grid();
  Opening opening;
  for (int rank = 0; rank < grid.size(); ++rank) {
    if (!all[rank].refusal.empty()) fail(all[rank].refusal);
    const int first = grid.rank({.data = grid.place(rank).data});
    const bool as_many = all[rank].micro_batches == all[first].micro_batches;
    if (!as_many || all[rank].data != all[first].data) {
      fail(name_ranks({first, rank}), " have one data_rank, but ", call, " was given ",
           as_many ? "different data" : "different numbers of micro-batches",
           " on them; divide the data by aliquot.layout(model).data_rank, shuffle it alike, and do "
           "not change it in loss_fn");
    }
    opening.micro_batches = std::max(opening.micro_batches, all[rank].micro_batches);
  }
  const int data_rank = mesh.place().data;
  opening.seed = checksum(concat(all[grid.rank({.data = data_rank})].draw, " ", data_rank));
  return opening;
}

void compare_inputs(const Mesh& mesh, InputDigests digests, const std::string& call) {
  InputReport own{at::get_cpu_capability()};
  for (auto& entry : digests) {
    own.keys.push_back(entry.first);
    own.digests.push_back(entry.second.take());
  }
  const std::vector<InputReport> all = mesh.all_gather_object(call, own);
  // Processors of two kinds may round a table of sines differently.
  const bool alike =
      std::ranges::all_of(all, [&](auto& each) { return each.processor == own.processor; });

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

void align_generators(TensorGroup& group, at::Device device, const std::string& call) {
  const Unintercepted plain;
  const std::string own = group.rank() == 0 ? random_states(device) : "";
  set_random_states(device, group.all_gather(own, call).front());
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
  for (const auto& [pipeline_rank, names] : find_writers(mesh, mesh.all_gather_object(call, own))) {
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
    for (int rank = 0; rank < grid.size(); ++rank) {
      const Grid::Place other = grid.place(rank);
      if (rank != source && other.data == place.data && other.tensor == place.tensor)
        mesh.p2p().send(rank, key, message);
    }
  }
  for (const auto& [name, buffer] : buffers) {
    if (StorageRecord* stored = storage_records.lookup(buffer)) *stored = {.buffer = true};
  }
}

}  // namespace aliquot
