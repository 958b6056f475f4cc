#include "pipeline/shared_state.h"

#include <ATen/ops/randint.h>

#include "activations/digest.h"
#include "internals/generators.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "internals/tensors.h"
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

uint64_t fingerprint(std::vector<at::Tensor> data) {
  std::erase_if(data, [](const at::Tensor& each) { return !is_plain(each) || find_tag(each); });
  return digest_of_all(data);
}

/// By buffer name: the pipeline rank that wrote it, in the pipeline of data rank `data`.
std::map<std::string, int> find_writers(const Grid& grid,
                                        const std::vector<std::vector<BufferUse>>& uses, int data) {
  std::map<std::string, int> writers;
  const auto for_each_use = [&](const auto& visit) {
    for (int rank = 0; rank < grid.size(); ++rank) {
      if (grid.place(rank).data != data) continue;
      for (const BufferUse& use : uses[rank]) visit(use, grid.place(rank).pipeline_rank);
    }
  };
  for_each_use([&](const BufferUse& use, int user) {
    if (use.written) writers.emplace(use.name, user);
  });
  for_each_use([&](const BufferUse& use, int user) {
    const auto writer = writers.find(use.name);
    if (writer == writers.end() || writer->second == user) return;
    refuse_to_split("pipeline rank ", writer->second, " writes the buffer '", use.name, "', and ",
                    user, " uses it too; choose cuts= that leave both in one stage");
  });
  return writers;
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

Opening open_call(const Mesh& mesh, size_t micro_batches, const std::vector<at::Tensor>& data,
                  const std::string& refusal, const std::string& call) {
  const Unintercepted plain;
  const bool staged = mesh.grid().pipeline_ranks() > 1;
  const Declaration own{static_cast<int64_t>(micro_batches), fingerprint(data),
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

ForkedRng::ForkedRng(uint64_t seed, at::Device device) : device_(device) {
  const Unintercepted plain;
  states_ = random_states(device);
  for (at::Generator& generator : generators_for(device)) {
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed);
  }
}

ForkedRng::~ForkedRng() {
  const Unintercepted plain;
  set_random_states(device_, states_);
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
  const auto uses = mesh.all_gather_object(call, own);
  std::map<std::string, int> writers;
  for (int data = 0; data < grid.data; ++data) {
    auto found = find_writers(grid, uses, data);
    if (data == place.data) writers = std::move(found);
  }

  std::map<int, std::vector<std::string>> by_writer;
  for (const auto& [name, pipeline_rank] : writers) by_writer[pipeline_rank].push_back(name);
  for (const auto& [pipeline_rank, names] : by_writer) {
    const std::string key = concat("buffers/", pipeline_rank);
    const int source = grid.rank({place.data, pipeline_rank, 0, place.tensor});
    if (source != mesh.world().rank()) {
      const P2PMessage message = mesh.p2p().receive(key, "the other stages' buffers");
      for (size_t i = 0; i < names.size(); ++i) {
        if (!by_name.contains(names[i]))
          refuse_to_split("it adds the buffer '", names[i],
                          "' while it runs; run it once before prepare");
        overwrite(storage_records, by_name.at(names[i]), message.tensors[i]);
      }
      continue;
    }
    P2PMessage message;
    message.tensors.reserve(names.size());
    for (const std::string& name : names)
      message.tensors.push_back(
          by_name.at(name).detach().to(device, by_name.at(name).scalar_type(), false, true));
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
