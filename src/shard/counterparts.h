#pragma once

#include "shard/shards.h"

namespace aliquot {

/// Where several data groups hold a parameter, each element has an owner in every one of them,
/// whatever their sizes. This sums numbers over those owners.
class Counterparts {
 public:
  /// Elements of one parameter, which one rank of each group owns.
  struct Run {
    int parameter = 0;
    int span = 0;
    Range range;

    Lease lease(const Store& store, Plane plane, bool wide, Access access) const {
      return store.lease(plane, wide, store.layout().spans()[span].bucket, range, access);
    }
  };

  struct Terms {
    /// For errors.
    const char* what;
    /// The same in all groups.
    std::function<bool(int parameter)> wanted;
    std::function<void(const Run&, const at::Tensor& term)> read;
    /// All owners are given the same.
    std::function<void(const Run&, const std::vector<Addend>&)> write;
    /// At least one owner sees each one's term, in the order of Portion::copies. May be empty.
    std::function<void(const std::vector<int>& ranks, const std::vector<at::Tensor>&)> inspect =
        nullptr;
    /// Otherwise they travel in the parameter's own type.
    bool exact = true;
  };

  /// `layout_of` gives the layout of the data group that has that leader.
  Counterparts(Shards& shards, const std::function<Layout(int leader)>& layout_of);

  /// Whether any rank has one.
  bool any() const { return any_; }
  /// What this group weighs in a mean over its position's islands.
  double share() const;

  /// The most that a `sum` between islands holds; 0 where there are none.
  int64_t peak_bytes(bool exact) const;

  /// For all ranks that have any to call together.
  void sum(const Terms& terms);

 private:
  /// Runs that the same ranks own. All ranks order batches alike, by their first runs.
  struct Batch {
    std::string key;
    std::vector<int> ranks;
    /// More than two send their terms to this one of them, who sends back the sum. Else -1.
    int root = -1;
    std::vector<Run> runs = {};
    int64_t size = 0;
  };
  /// A batch that is on its way.
  struct Flight {
    const Batch* batch;
    std::vector<Run> runs;
    at::Tensor own = {};
    /// What `write` is to be given, whole.
    std::vector<at::Tensor> addends = {};
    Ledger::Entry counted = {};
  };

  at::ScalarType type_of(const Batch& batch, bool exact) const;
  /// With the terms that come for it.
  int64_t bytes_of(const Batch& batch, bool exact) const;
  void send(Flight& flight, const Terms& terms);
  void collect(Flight& flight, const Terms& terms);
  void finish(Flight flight, const Terms& terms);
  at::Tensor receive(const Flight& flight, const Terms& terms, int from);

  Shards& shards_;
  Courier& courier_;
  const int me_;
  bool any_ = false;
  std::vector<Batch> batches_;
};

}  // namespace aliquot
