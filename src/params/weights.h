#pragma once

#include "internals/storage.h"
#include "params/materialized.h"
#include "shard/master_backup.h"

namespace aliquot {

/// A prepared model's weights. Keeps each user tensor on a storage that the engine has tagged, and
/// does what takes several of its parts at once. For the training thread.
class Weights : public WeightTensors {
 public:
  Weights(Shards& shards, const std::vector<at::Tensor>& parameters, bool trained);

  Residency& residency() { return residency_; }
  NumpyWatch& numpy() { return numpy_; }
  EditBuffer& edits() { return edits_; }
  MasterBackup& master_backup() { return master_backup_; }

  /// Frees a parameter's own memory, once the shards hold its value.
  void take_over(int parameter, const std::weak_ptr<ShardedParams>& owner);
  /// Makes a parameter an ordinary tensor for good, with a copy of `value` in that one's dtype.
  void give_back(int parameter, const at::Tensor& value);
  /// What to tell code that reads the user tensor while it has no data.
  std::string refusal(int parameter) const;

  /// For `aliquot.gathered()`: gives a non-local parameter's user tensor the values of `whole`,
  /// which is in fp32 if there is a master weight.
  void materialize(int parameter, const at::Tensor& whole);
  /// Undoes every `materialize`, and gives the changes, by parameter.
  std::map<int, WholeEdit> dematerialize();

  /// Throws, once, if a NumPy array was written to that no longer points to its parameter.
  void refuse_lost_writes();
  /// Refuses lost writes, and finds the edits that no operator made: writes to raw memory inside
  /// `aliquot.gathered()`, and `parameter.data = ...`.
  void notice_raw_edits();
  /// Throws if a parameter was cast, moved, resized or tied since it was prepared.
  void require_geometries() const;
  /// Throws if one `is_reshaped`, which `notice_raw_edits` lets pass.
  void require_shapes() const;
  /// Forgets all edits, as the weights are about to be overwritten.
  void discard_edits();
  /// After an update or a load: `parameters` lose their edits and their master weights' backup.
  void refresh(const std::vector<int>& parameters);
  /// After edits were written to the shards: `parameters` have the shards' values again.
  void refresh_after_edits(const std::vector<int>& parameters);
  /// Whether it may no longer have the values that the program built it with.
  bool has_changed(int parameter) const { return changed_[parameter]; }
  void set_changed(int parameter, bool changed) { changed_[parameter] = changed; }

 private:
  /// Whether the user tensor has left its storage, or views it in another way.
  bool is_replaced(int parameter) const;
  /// Nothing if the parameter was replaced, as PyTorch would not see a write to its old memory.
  std::optional<std::string> name_unless_replaced(int parameter) const;
  void require_geometry(int parameter) const;
  void adopt_replacement(int parameter);
  void set_placeholder(int parameter, const c10::Storage& storage);

  Residency residency_;
  NumpyWatch numpy_;
  EditBuffer edits_;
  StaleAliases aliases_;
  MasterBackup master_backup_;
  std::weak_ptr<ShardedParams> owner_;
  /// By parameter: the storage, locked and without data, of a non-local one's user tensor.
  std::vector<c10::Storage> placeholders_;
  std::vector<std::shared_ptr<MaterializedWeight>> materialized_;
  std::vector<bool> changed_ = std::vector<bool>(count());
};

}  // namespace aliquot
