// Merges the ranks' write buffers into the shards. An edit that every rank makes takes effect once.
// So does one that only some make, unless another rank has meanwhile trained on the old value.
#pragma once

#include "params/weights.h"

namespace aliquot {

/// What a rank tells the others of one buffer.
struct EditReport {
  int parameter = 0;
  Edit edit = Edit::kNone;
  uint64_t hash = 0;
  EditSource source = EditSource::kExact;

  auto fields() { return std::tie(parameter, edit, hash, source); }
};
using EditReports = std::vector<EditReport>;

/// A hash of a contiguous tensor's bytes; 0 if it is undefined.
uint64_t hash_of(const at::Tensor& flat);

EditReports report_edits(Weights& weights);

/// Collective, straight after the sync point that gave every rank's `reports`. Throws on all ranks
/// if the edits conflict. `trained` says that this rank has made gradients since the last step.
void merge_edits(Shards& shards, Weights& weights, const std::vector<EditReports>& reports,
                 bool trained, const std::string& call);

/// An optional sync point: merges the edits that all ranks have made alike, if all ranks call this.
/// False if nothing was merged.
bool try_merge_edits(Shards& shards, Weights& weights);

/// Whether two values of a parameter differ by no more than the narrower one's rounding.
bool are_same_edit(const at::Tensor& one, const at::Tensor& other);
/// The error for training on a weight that `editors` had changed. Ranks are global.
std::string stale_weights(const std::vector<int>& editors, int rank, const std::string& name);
/// The error for two global ranks that wrote different values.
std::string different_edits(int rank, int other_rank, const std::string& name);

/// The local tensor's value as this rank sees it, flat and at master precision.
at::Tensor exact_weights(Shards& shards, Weights& weights, int parameter);

}  // namespace aliquot
