#pragma once

#include "model/parameter_table.h"
#include "params/copy_edits.h"
#include "params/sharded_params.h"
#include "shard/replicas.h"

namespace aliquot {

/// The user's calls, as errors and sync points name them.
inline constexpr const char* kPrepare = "prepare()";
inline constexpr const char* kStep = "optimizer.step()";
inline constexpr const char* kTrainStep = "aliquot.train_step()";
inline constexpr const char* kSave = "aliquot.save()";
inline constexpr const char* kLoad = "aliquot.load()";

/// Takes part in each `ShardedModel::synchronize`, which calls the members in their order here.
class SyncListener {
 public:
  SyncListener() = default;
  SyncListener(const SyncListener&) = delete;
  SyncListener& operator=(const SyncListener&) = delete;
  virtual ~SyncListener() = default;

  /// Throws if this rank is in no state for the user's `call`. Nothing has changed yet.
  virtual void before_sync(const std::string& /*call*/) const {}
  /// Whether these ranks' copies of the weights must be equal now, so that they can be compared.
  virtual bool copies_are_equal(const Communicator& /*ranks*/) const { return true; }
  /// All ranks have arrived, and so have queued all their earlier work on the device.
  virtual void on_arrival() {}
  /// The ranks agree on the call. `edits` has the in-place writes that any has made, not yet
  /// merged.
  virtual void on_edits(const std::vector<RankEdits>& /*edits*/) {}
  /// The edits are merged. What this throws, it throws on all the ranks.
  virtual void after_sync() {}
};

/// What a sync point learns of the step in progress: the first rank of each kind, if there is one.
struct SyncReport {
  std::optional<int> with_gradients;
  std::optional<int> with_bad_loss;
  std::optional<int> out_of_memory;
};

/// A model whose state is in shards on a mesh. Ranks run freely between sync points, and after one
/// they see the same weights. For the training thread.
class ShardedModel {
 public:
  /// `replicas` is null if the mesh is flat.
  ShardedModel(ParameterTable table, std::shared_ptr<Mesh> mesh, std::shared_ptr<Shards> shards,
               std::shared_ptr<ShardedParams> params, std::unique_ptr<Replicas> replicas)
      : table_(std::move(table)),
        mesh_(std::move(mesh)),
        shards_(std::move(shards)),
        params_(std::move(params)),
        replicas_(std::move(replicas)) {}

  ParameterTable& table() { return table_; }
  const ParameterTable& table() const { return table_; }
  const std::shared_ptr<Mesh>& mesh() const { return mesh_; }
  ShardedParams& params() const { return *params_; }
  const std::shared_ptr<ShardedParams>& shared_params() const { return params_; }
  Shards& shards() const { return *shards_; }
  const std::shared_ptr<Shards>& shared_shards() const { return shards_; }
  Weights& weights() const { return params_->weights(); }
  Gradients& gradients() const { return params_->gradients(); }
  Replicas* replicas() const { return replicas_.get(); }
  /// This rank's number in the job.
  int rank() const { return mesh_->world().rank(); }
  const std::string& name(int parameter) const { return table_.names[parameter].front(); }

  /// The listener must last until the model's last sync point.
  void listen(SyncListener& listener) { listeners_.push_back(&listener); }
  /// Collective over `ranks`. Ends the running pass, throws unless the ranks have the same
  /// `fingerprint`, and merges their in-place writes to the weights.
  SyncReport synchronize(const Communicator& ranks, const std::string& call,
                         const std::vector<std::string>& fingerprint = {});
  /// Collective over the job.
  void synchronize(const std::string& call, const std::vector<std::string>& fingerprint = {}) {
    synchronize(mesh_->job(), call, fingerprint);
  }
  /// Collective over `ranks`. As `synchronize`, after this rank has sent all of its gradients.
  SyncReport flush_and_synchronize(const Communicator& ranks, const std::string& call,
                                   const std::vector<std::string>& fingerprint);
  /// Collective, after such a sync point. Finishes the shard group's gradient reduction.
  void finish_gradients(const std::string& call) const;
  /// Tells the other ranks which gradients were cleared, and fences the next ones off from theirs.
  void announce_cleared_gradients() const;

  /// Whether this rank is among those that give the parameter to an unfused optimizer.
  bool owns(int parameter) const;
  /// Collective, before an update. An optimizer that is not sharded needs whole gradients. Gives
  /// their all-gathers, by unit.
  std::map<int, Sequencer::WorkHandle> all_gather_gradients(
      const std::vector<int>& parameters) const;
  /// Collective, once this rank has updated its shard of a unit. May start to all-gather it.
  void start_publishing(int unit);
  /// Collective, after this rank has updated its shards. All ranks then see the new weights.
  void publish_weights(const std::vector<int>& parameters, const std::string& call);

  /// A tensor of the parameter's full shape, from the flat local shards that `local` gives on the
  /// ranks where it is called. If the mesh splits the model it is collective over the step group,
  /// after a sync point.
  at::Tensor full_tensor(int parameter, const std::function<at::Tensor()>& local,
                         const std::string& call) const;
  /// The master weights, as `full_tensor` gives them.
  at::Tensor full_weights(int parameter, const std::string& call) const;

 private:
  /// All of `synchronize` that follows the listeners' `before_sync`.
  SyncReport agree_and_merge(const Communicator& ranks, const std::string& call,
                             const std::vector<std::string>& fingerprint);
  /// `edits` are by rank.
  void merge_and_spread(const Communicator& ranks, const std::vector<RankEdits>& edits,
                        const std::string& call) const;

  ParameterTable table_;
  std::shared_ptr<Mesh> mesh_;
  std::shared_ptr<Shards> shards_;
  std::shared_ptr<ShardedParams> params_;
  std::unique_ptr<Replicas> replicas_;
  std::vector<SyncListener*> listeners_;
  /// The units that `start_publishing` is all-gathering.
  std::set<int> published_;
};

}  // namespace aliquot
