#pragma once

#include <mutex>
#include <set>

#include "base/fair_mutex.h"
#include "internals/backward.h"
#include "internals/storage.h"
#include "params/fetcher.h"
#include "params/left_memory.h"
#include "params/stale_aliases.h"
#include "shard/master_backup.h"

namespace aliquot {

/// A tensor without memory that has the sizes and strides that `parameter` has once it is prepared.
/// Dense strides stay, so a channels-last model remains one.
at::Tensor form_of(const at::Tensor& parameter, at::ScalarType type);

/// Decides what each parameter's storage shows: the whole weights, a gathered unit, or a draft.
///
/// Sharded or offloaded weights are locked except while pinned, on either transport, so that code
/// which bypasses the dispatcher fails loudly. No write goes straight to the weights: it goes to a
/// draft, a private copy that the rank uses until the ranks next merge their edits (see edits.h).
///
/// A parameter that this rank's data group does not hold whole is hollow: the user's object has its
/// shape and no data, and the shards back a private tensor in its place.
///
/// `pin` and `unpin` are thread-safe; the rest is for the training thread.
class Weights {
 public:
  /// How a draft came to differ from the shards. Later values take precedence.
  enum class Edit : uint8_t {
    kNone,
    /// Only by an embedding's max_norm, which rightly changes other rows on each rank.
    kRows,
    kAny,
  };

  /// What a draft's last write was given, which says whether it may be putting old weights back.
  enum class Source : uint8_t {
    kExact,
    /// An fp32 tensor, after the parameter was copied: it may hold that copy's roundings.
    kWidened,
    kRounded,
  };

  struct Draft {
    Buffer shown;
    /// The master weight's remainder, once an operator has written at full precision.
    Buffer rest = {};
    Edit edit = Edit::kNone;
    /// Of the write that made `rest`.
    Source rest_source = Source::kRounded;

    Source source() const { return rest.tensor.defined() ? rest_source : Source::kRounded; }
    Values values() const { return {shown.tensor, rest.tensor}; }
  };

  Weights(Shards& shards, const std::vector<at::Tensor>& parameters, bool trained);
  Weights(const Weights&) = delete;
  Weights& operator=(const Weights&) = delete;
  ~Weights();

  /// Frees a parameter's own memory, once the shards hold its value.
  void take_over(int parameter, const std::weak_ptr<Binding>& owner);

  /// The reverse, with `value` as that memory, whole and in the type that it had.
  void give_back(int parameter, const at::Tensor& value);

  int count() const { return static_cast<int>(slots_.size()); }
  /// The tensor that the shards back: the user's object, unless that is hollow.
  const at::Tensor& tensor(int parameter) const { return slots_[parameter].tensor; }
  /// The user's object.
  const at::Tensor& shown(int parameter) const { return slots_[parameter].shown; }
  bool is_hollow(int parameter) const { return !shards_.portion(parameter).is_whole(); }
  /// What to tell someone who reads the user's object while it has no data.
  std::string refusal(int parameter) const;
  /// A tensor's elements in the order that the shards keep this parameter's, and the reverse.
  at::Tensor flatten(int parameter, const at::Tensor& shaped) const;
  at::Tensor unflatten(int parameter, const at::Tensor& flat) const;
  /// Has the parameter's type, sizes and strides, whatever is done to the parameter.
  const at::Tensor& form(int parameter) const { return slots_[parameter].form; }
  /// The same for the user's object.
  const at::Tensor& shown_form(int parameter) const { return slots_[parameter].shown_form; }
  /// This rank's part of a whole tensor, flattened. The parameter must be held here.
  at::Tensor own_part(int parameter, const at::Tensor& whole) const;
  /// As in PyTorch after a change: a graph that has saved it then refuses to run backward.
  void bump_version(int parameter);

  void pin(int parameter);
  void unpin(int parameter);
  /// While it is withheld, another thread may be updating it, and every use throws.
  void withhold(int parameter, bool withheld);
  bool any_pinned() const { return pinned_ > 0; }

  /// Makes the draft if there is none.
  Draft& draft(int parameter, Edit edit);
  Draft* find_draft(int parameter) { return slots_[parameter].draft.get(); }
  /// Gives the draft a rest, if the parameter has a master weight.
  void widen_draft(int parameter);
  /// Pins the parameter for as long as its draft lasts.
  void hold_draft(int parameter);
  void drop_draft(int parameter);
  int64_t draft_bytes() const { return draft_bytes_; }

  /// While open, `parameters` are whole, unlocked and private. Nests, and the last to close closes
  /// all.
  void open(const std::vector<int>& parameters);
  void close();
  bool is_open() const { return open_ > 0; }

  /// Makes a hollow parameter an ordinary tensor with the values of `whole`, and the reverse, which
  /// gives the values that it has by then.
  void fill_hollow(int parameter, const at::Tensor& whole);
  at::Tensor empty_hollow(int parameter);
  /// Drafts this rank's part of `whole`, if it holds one.
  void write_part(int parameter, const at::Tensor& whole);

  /// Throws, once, if a NumPy array was written to that no longer shows its parameter.
  void refuse_lost_writes();
  /// The same, and finds the edits that no operator made: raw writes while open, and
  /// `parameter.data = ...`.
  void notice_raw_edits();
  /// The parameters whose shards a NumPy array has shown, as far as `notice_raw_edits` has found,
  /// since they were last taken; see raw_writes.h.
  std::set<int> take_exposed() { return std::exchange(exposed_, {}); }
  void note_exposed(const std::set<int>& parameters) {
    exposed_.insert(parameters.begin(), parameters.end());
  }
  /// Throws what `notice_raw_edits` would for a parameter of another form, and changes nothing.
  void require_forms() const;
  /// Forgets all edits, as the weights are about to be overwritten.
  void discard_edits();
  /// Whether a NumPy array may still show its memory.
  bool has_array(int parameter);
  /// Whether the parameter has been read since the last step or merge.
  bool used(int parameter) const { return slots_[parameter].used; }
  void forget_uses();
  /// Thread-safe. An operator has copied the parameter's values; an update forgets that.
  void note_copied(int parameter);
  bool was_copied(int parameter) const { return slots_[parameter].copied; }
  /// The engine, not the program, has changed what arrays of it may show.
  void note_written(int parameter) { slots_[parameter].left.accept_changes(); }
  /// The shards have changed, or are the truth again: `parameters` lose their drafts' contents.
  void refresh(const std::vector<int>& parameters);
  /// As `refresh`, for a change that is an edit, and so keeps the backup of the master weights.
  void refresh_after_edits(const std::vector<int>& parameters);
  MasterBackup& master_backup() { return master_backup_; }

  /// Parameters whose edits the data group has merged between meetings, until they are taken.
  void note_merged(int parameter) { merged_.insert(parameter); }
  std::set<int> take_merged() { return std::exchange(merged_, {}); }

  /// Collective; see Binding::relocate.
  void relocate(Locations locations, const std::string& call);

  /// Null where weights are never fetched.
  const Fetcher* fetcher() const { return fetcher_.get(); }

 private:
  struct Slot {
    at::Tensor tensor;
    at::Tensor form = {};
    at::Tensor shown = {};
    at::Tensor shown_form = {};
    c10::Storage storage = {};
    /// The user's object's, while that is hollow.
    c10::Storage hollow = {};
    std::string refusal = {};
    std::unique_ptr<Draft> draft = nullptr;
    /// The shards while there is a draft. Otherwise the last draft, which is kept current and
    /// which the next one reuses, so that arrays cost one copy at most.
    LeftMemory left = {};
    int pins = 0;
    bool held = false;
    bool opened = false;
    bool fetched = false;
    bool used = false;
    bool copied = false;
    bool withheld = false;
  };

  at::Tensor read_shards(int parameter);
  Buffer draft_buffer(int parameter);
  /// Decides whether weights are locked and fetched.
  void follow_store();
  /// "parameter 'x' is sharded".
  std::string absence(int parameter) const;
  std::string refuse_raw_read(int parameter) const;
  void make_hollow(int parameter, const c10::Storage& storage);
  /// Whether the user's object has left its storage, or shows it otherwise.
  bool is_replaced(int parameter) const;
  void require_form(int parameter) const;
  void refuse_lost_write(int parameter);
  std::string refuse_early_use(int parameter) const;
  void show_shards(int parameter);
  void adopt_replacement(int parameter);

  Shards& shards_;
  const Layout& layout_;
  bool locked_ = false;
  bool offloaded_ = false;
  std::unique_ptr<Fetcher> fetcher_;
  std::weak_ptr<Binding> owner_;
  FairMutex mutex_;
  std::vector<Slot> slots_;
  std::set<int> merged_;
  std::set<int> exposed_;
  StaleAliases aliases_;
  MasterBackup master_backup_;
  BackwardEnd backward_end_;
  int pinned_ = 0;
  int open_ = 0;
  int64_t draft_bytes_ = 0;
};

}  // namespace aliquot
