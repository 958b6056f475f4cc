// What the ranks of one pipeline must have alike: micro-batches, RNG states and buffers.
#pragma once

#include <ATen/core/Generator.h>

#include "comm/mesh.h"
#include "memory/named_tensors.h"
#include "pipeline/storage_records.h"

namespace aliquot {

/// What the ranks agree on at the start of a call.
struct Opening {
  /// The most micro-batches that any pipeline was given.
  int64_t micro_batches = 0;
  /// The RNG seed that this pipeline's stages share.
  uint64_t seed = 0;
};

/// Collective. With several stages, takes one number from torch's generator. Throws on all ranks if
/// those of some pipeline were given different batches, or any has a `refusal`.
Opening open_call(const Mesh& mesh, size_t micro_batches, const std::vector<at::Tensor>& data,
                  const std::string& refusal, const std::string& call);

/// Like `torch.random.fork_rng`, with torch's generators seeded by `seed`. They are restored as
/// stages draw unequal amounts, and ranks that shuffle their data alike must go on doing so.
class ForkedRng {
 public:
  ForkedRng(uint64_t seed, at::Device device);
  ForkedRng(const ForkedRng&) = delete;
  ForkedRng& operator=(const ForkedRng&) = delete;
  ~ForkedRng();

 private:
  at::Device device_;
  std::string states_;
};

/// Collective over `group`. Broadcasts its first rank's state of torch's generators.
void align_generators(TensorGroup& group, at::Device device, const std::string& call);

void register_buffers(StorageRecords& storage_records, const NamedTensors& buffers);

/// Collective, with no forward pass running. Broadcasts each written buffer from its writer.
void broadcast_buffers(const Mesh& mesh, StorageRecords& storage_records,
                       const NamedTensors& buffers, at::Device device, const std::string& call);

}  // namespace aliquot
