#pragma once

#include <mutex>

#include "params/numpy_watch.h"

namespace aliquot {

/// How a write buffer came to differ from the shards. Later values take precedence.
enum class Edit : uint8_t {
  kNone,
  /// Only by an embedding's max_norm, which rightly changes other rows on each rank.
  kRows,
  kAny,
};

/// What an edit's values came from, which says whether it may be putting old weights back.
enum class EditSource : uint8_t {
  kExact,
  /// Arithmetic on a 16-bit tensor, or an fp32 tensor after the parameter was copied. Either may
  /// give a weight's rounding.
  kWidened,
  /// A copy of a 16-bit tensor, or a write that no operator made.
  kRounded,
};

/// A rank's private copy of one local tensor, flat.
struct WriteBuffer {
  Buffer weights;
  /// The master weight's low bits, once an operator has written in fp32.
  Buffer low_bits = {};
  Edit edit = Edit::kNone;
  /// Of the write that made `low_bits`.
  EditSource low_bits_source = EditSource::kRounded;

  EditSource source() const {
    return low_bits.tensor.defined() ? low_bits_source : EditSource::kRounded;
  }
  Values values() const { return {weights.tensor, low_bits.tensor}; }
};

/// New values for all of a parameter, in the user shape: its master weight if they are in fp32.
struct WholeEdit {
  at::Tensor values;
  EditSource source = EditSource::kRounded;
};

/// Keeps the program's writes away from the shards, which other ranks read. A weight is copied on
/// write to a write buffer, which this rank uses until the ranks merge their edits (see edits.h).
///
/// `start` and `note_copied` are thread-safe; the rest is for the training thread.
class EditBuffer {
 public:
  EditBuffer(const WeightTensors& tensors, Residency& residency, NumpyWatch& numpy)
      : tensors_(tensors), residency_(residency), numpy_(numpy), slots_(tensors.count()) {}

  /// Before a write of the kind `edit`. Makes the parameter's write buffer if it has none.
  WriteBuffer& start(int parameter, Edit edit);
  WriteBuffer* find(int parameter) { return slots_[parameter].buffer.get(); }
  /// Gives a write buffer its low bits, if the parameter has a master weight.
  void add_low_bits(int parameter);
  /// Keeps the weight unsharded for as long as its write buffer lasts.
  void hold(int parameter) {
    if (!std::exchange(slots_[parameter].held, true)) residency_.unshard(parameter);
  }
  enum class Exposure : uint8_t { kNone, kArray, kPointer };
  /// Holds the weight in a write buffer, for the program to take a NumPy array or a pointer. Drops
  /// the buffers that were made for arrays which are gone and wrote nothing.
  void expose(int parameter, Exposure exposure);
  /// Writes the local part, if there is one.
  void write_whole(int parameter, const WholeEdit& edit);
  /// After `parameter.data = ...`: moves the parameter to a new storage, with its value as an edit.
  void adopt(int parameter, const std::weak_ptr<ShardedParams>& owner);
  /// Marks a write buffer as edited if a write that no operator made has changed it, and otherwise
  /// drops it if nothing needs it.
  void notice_raw_write(int parameter);
  /// Makes an edit of an fp16 weight that a NumPy array has changed in the shards, so that it is no
  /// longer the rounding of its master weight.
  void notice_array_write(int parameter);
  /// Forgets the parameter's edit, so that the weight has the shards' value.
  void drop(int parameter);
  int64_t bytes() const { return bytes_; }

  /// For `aliquot.gathered()`: until the matching `close`, `parameters` are unsharded into write
  /// buffers. Calls nest, and the outermost `close` ends them all.
  void open(const std::vector<int>& parameters);
  void close();
  bool is_open() const { return depth_ > 0; }

  /// Records whether an operator has copied the weight since its last update; see EditSource.
  void note_copied(int parameter, bool copied = true) { slots_[parameter].copied = copied; }
  bool was_copied(int parameter) const { return slots_[parameter].copied; }
  /// Records an edit that the data-parallel group has merged between sync points.
  void note_merged(int parameter) { merged_.insert(parameter); }
  std::set<int> take_merged() { return std::exchange(merged_, {}); }
  /// Records that the program may have written the weight, even if no edit shows.
  void note_touched(int parameter) { touched_.insert(parameter); }
  std::set<int> take_touched() { return std::exchange(touched_, {}); }

 private:
  struct Slot {
    std::unique_ptr<WriteBuffer> buffer;
    /// Whether `hold` and `open` have each unsharded the weight.
    bool held = false;
    bool opened = false;
    Exposure exposure = Exposure::kNone;
    std::atomic<bool> copied = false;
  };

  Buffer allocate_weights(int parameter) const;

  const WeightTensors& tensors_;
  Residency& residency_;
  NumpyWatch& numpy_;
  std::mutex mutex_;
  std::vector<Slot> slots_;
  std::set<int> merged_;
  std::set<int> touched_;
  int depth_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace aliquot
