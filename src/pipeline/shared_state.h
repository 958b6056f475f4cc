// What the ranks of one pipeline must have alike: micro-batches, inputs, RNG states and buffers.
#pragma once

#include <array>

#include "comm/mesh.h"
#include "graph/digest.h"
#include "memory/named_tensors.h"
#include "pipeline/storage_records.h"

namespace aliquot {

/// What the ranks agree on at the start of a call.
struct Opening {
  /// The most micro-batches that any pipeline was given.
  int64_t micro_batches = 0;
  /// The RNG seed that this pipeline's stages share.
  uint64_t seed = 0;
  /// Whether all were given as many.
  bool even = true;
};

/// Collective. With several stages, takes one number from torch's generator. Throws on all ranks if
/// those of some pipeline were given different batches, or any has a `refusal`. Given `later`, it
/// leaves the values on an accelerator to that sum, for `compare_batches`.
Opening open_call(const Mesh& mesh, size_t micro_batches, std::vector<at::Tensor> data,
                  const std::string& refusal, const std::string& call, DigestSum* later);
/// Collective. Throws on all ranks unless those of each pipeline have one `digest`.
void compare_batches(const Mesh& mesh, uint64_t digest, const std::string& call);

/// Every stage makes labels, masks and the like for itself. Later stages skip the operators that
/// read those, so only digests show that they had other values than the stage that ran them. The
/// key is the stage that made the tensors, the one whose operators read them, and 1 for floats.
using InputDigests = std::map<std::array<int, 3>, DigestSum>;

/// Collective. Throws on all ranks if the `stages` of some pipeline disagree.
void compare_inputs(const Mesh& mesh, int stages, InputDigests& digests, const std::string& call);

/// Like `torch.random.fork_rng`: seeds torch's generators while the result lasts. They are restored
/// as stages draw unequal amounts, and ranks that shuffle their data alike must go on doing so.
std::shared_ptr<void> fork_rng(uint64_t seed, at::Device device);

/// Collective over `group`. Broadcasts its first rank's state of torch's generators.
void align_generators(const Communicator& group, at::Device device, const std::string& call);

void register_buffers(StorageRecords& storage_records, const NamedTensors& buffers);

/// Collective, with no forward pass running. Broadcasts each written buffer from its writer.
void broadcast_buffers(const Mesh& mesh, StorageRecords& storage_records,
                       const NamedTensors& buffers, at::Device device, const std::string& call);

}  // namespace aliquot
