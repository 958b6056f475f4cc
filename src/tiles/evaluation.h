#pragma once

#include "tiles/node.h"

namespace aliquot::tiles {

/// A plan to compute some regions together. Boxes that several nodes want of one input are computed
/// once, and a tile is freed after its last use.
class Evaluation {
 public:
  explicit Evaluation(const Regions& wanted);

  /// The most that its tiles take at once.
  int64_t working_bytes() const { return working_bytes_; }
  /// The size of all that it reads from leaves and stored nodes.
  int64_t read_bytes() const { return read_bytes_; }
  /// See Cost::work.
  double work() const { return work_; }

  const Regions& wanted() const { return wanted_; }
  /// All that it computes or reads, each box once.
  Regions regions() const;
  void prefetch() const;
  /// Throws, naming the operator, unless the budget has room for `working_bytes` and `more`.
  void require_room(int64_t more) const;
  /// A tile for each region that is wanted.
  Tiles run() const;

 private:
  /// A box of an item's result.
  struct Use {
    size_t item = 0;
    Box box;
  };
  struct Item {
    Region region;
    /// Indices into `uses_`.
    Range sources = {};
    int users = 0;
  };

  void find_items(const Regions& wanted);
  void schedule(size_t item, std::vector<bool>& scheduled);
  void add_up_costs();

  std::vector<Item> items_;
  /// The first are for `wanted_`.
  std::vector<Use> uses_;
  Regions wanted_;
  std::vector<size_t> order_;
  int64_t working_bytes_ = 0;
  int64_t read_bytes_ = 0;
  double work_ = 0;
  size_t largest_ = 0;
};

}  // namespace aliquot::tiles
