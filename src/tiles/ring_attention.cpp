#include <ATen/ops/zeros.h>

#include <set>

#include "tiles/attention.h"
#include "tiles/context_group.h"
#include "tiles/distributed.h"
#include "tiles/exchange.h"
#include "tiles/session.h"

namespace aliquot::tiles {
namespace {

/// Which rank has which blocks of one call, and in which order they meet.
class Ring {
 public:
  /// Every rank works on one block of keys, or on none.
  struct Round {
    Range samples;
    /// From the rank that has the keys to the one that uses them.
    int distance = 0;
    /// By rank.
    std::vector<Range> keys = {};
  };

  /// `more` are other nodes of the call.
  explicit Ring(Attention& attention, std::vector<NodePtr> more = {}) : attention_(attention) {
    more.insert(more.end(), {attention.query, attention.key, attention.value, attention.mask});
    for (const NodePtr& node : more) {
      if (node && node->sharding.group) group = node->sharding.group;
    }
    queries = along_rows(*attention.query);
    keys =
        attention.key->sizes[2] == attention.query->sizes[2] ? queries : along_rows(*attention.key);
    attention.query = own(attention.query, queries);
    attention.key = own(attention.key, keys);
    attention.value = own(attention.value, keys);
    cut_blocks();
    plan_rounds();
  }

  NodePtr own(const NodePtr& node, const Split& by) const {
    return stored(redistributed(node, group, by));
  }

  /// A node to write this rank's blocks to, of `width` columns.
  std::shared_ptr<DistributedNode> blocks_like(const Node& node, int64_t width,
                                               const Split& by) const {
    Shape sizes = node.sizes;
    sizes[3] = width;
    std::vector<int64_t> cuts(cuts_.begin(), cuts_.upper_bound(sizes[2]));
    const TileGrid grid(box_of(sizes), {attention_.samples, sizes[1], sizes[2], width});
    return std::make_shared<DistributedNode>(sizes, attention_.options,
                                             grid.cut_at(2, std::move(cuts)), StoredNode::Source(),
                                             Sharding{group, by});
  }

  std::vector<Range> blocks_of(const Split& by, int rank) const {
    std::vector<Range> blocks;
    for (const Range run : by.ranges(rank)) {
      for (auto cut = cuts_.find(run.begin); *cut < run.end; ++cut)
        blocks.push_back({*cut, *std::next(cut)});
    }
    return blocks;
  }

  void for_each_own_block(const Split& by, const std::function<void(Range, Range)>& visit) const {
    const LocalReads local;
    for (const Range samples : split({0, attention_.query->sizes[0]}, attention_.samples)) {
      for (const Range rows : blocks_of(by, group->rank())) {
        Session::workspace().make_room();
        visit(samples, rows);
      }
    }
  }

  /// Collective. Calls `visit` for each pair of this rank's queries and the round's keys that the
  /// masks let meet, and `end_round` after each round. The next round's keys are on their way
  /// meanwhile.
  void run(const std::function<void(const Round&, Range queries, const AttentionBlock&)>& visit,
           const std::function<void(const Round&)>& end_round) const {
    const Loan masks = borrow_masks();
    Loan next = borrow_keys(0);
    for (size_t i = 0; i < rounds_.size(); ++i) {
      const Loan loan = std::exchange(next, borrow_keys(i + 1));
      meet(rounds_[i], visit);
      end_round(rounds_[i]);
    }
  }

  int owner_of_keys(const Round& round, int rank) const {
    return (rank + group->size() - round.distance) % group->size();
  }

  std::shared_ptr<ContextGroup> group;
  Split queries;
  Split keys;

 private:
  Split along_rows(const Node& node) const {
    if (node.sharding.is_split() && node.sharding.split.dim == 2) return node.sharding.split;
    return node.sizes[2] == 1 ? Split{2, {{1, 0}}} : zigzag_split(2, node.sizes[2], group->size());
  }

  // Queries and keys have the same cuts, so that a block is on the diagonal or clear of it.
  void cut_blocks() {
    std::set<int64_t> ends;
    for (const Split* each : {&queries, &keys}) {
      int64_t end = 0;
      for (const Split::Run& run : each->runs) ends.insert(end += run.length);
    }
    for (const int64_t end : ends) {
      const Range between{*cuts_.rbegin(), end};
      const int64_t rows = ceil_div(between.size(), ceil_div(between.size(), attention_.rows));
      for (const Range block : split(between, rows)) cuts_.insert(block.end);
    }
  }

  void plan_rounds() {
    const int ranks = group->size();
    for (const Range samples : split({0, attention_.query->sizes[0]}, attention_.samples)) {
      for (int distance = 0; distance < ranks; ++distance) {
        const size_t first = rounds_.size();
        const Round empty{samples, distance, std::vector<Range>(ranks)};
        for (int rank = 0; rank < ranks; ++rank) {
          const std::vector<Range> own = queries.ranges(rank);
          size_t round = first;
          for (const Range block : blocks_of(keys, owner_of_keys(empty, rank))) {
            if (own.empty() || (attention_.causal && block.begin >= own.back().end)) continue;
            if (round == rounds_.size()) rounds_.push_back(empty);
            rounds_[round++].keys[rank] = block;
          }
        }
      }
    }
  }

  Loan borrow_masks() const {
    const NodePtr& mask = attention_.mask;
    if (!mask || !mask->sharding.remote) return nullptr;
    return borrow(*group, [&](int rank) {
      return transformed(queries.ranges(rank), [&](Range rows) {
        return Region{mask, attention_.mask_box({0, mask->sizes[0]}, rows, {0, mask->sizes[3]})};
      });
    });
  }

  Loan borrow_keys(size_t index) const {
    if (index >= rounds_.size() || rounds_[index].distance == 0) return nullptr;
    const Round& round = rounds_[index];
    return borrow(*group, [&](int rank) {
      return transformed(std::vector{attention_.key, attention_.value}, [&](const NodePtr& node) {
        return Region{node, block_of(*node, round.samples, round.keys[rank])};
      });
    });
  }

  void meet(const Round& round,
            const std::function<void(const Round&, Range, const AttentionBlock&)>& visit) const {
    const Range of_keys = round.keys[group->rank()];
    if (of_keys.empty()) return;
    const LocalReads local;
    Workspace& workspace = Session::workspace();
    const auto read_block = [&](const NodePtr& node, Range rows) {
      return read(node, block_of(*node, round.samples, rows));
    };
    AttentionBlock block{
        {}, read_block(attention_.key, of_keys), read_block(attention_.value, of_keys)};
    for (const Range rows : blocks_of(queries, group->rank())) {
      workspace.make_room(attention_.block_bytes());
      if (!attention_.mask_block(block, round.samples, rows, of_keys)) continue;
      block.query = read_block(attention_.query, rows);
      visit(round, rows, block);
    }
  }

  const Attention& attention_;
  std::set<int64_t> cuts_{0};
  std::vector<Round> rounds_;
};

Tiles attend(const AttentionBlock& block) {
  Tiles own = block.forward();
  const bool swallowed =
      block.mask.defined() && AttentionBlock::is_fused(block.query.options()) &&
      own[1].masked_fill(own[1].isneginf(), 0).min().item<double>() < kSwallowingScore;
  return swallowed ? block.forward_by_heads() : own;
}

void add_to_block(StoredNode& total, Range samples, Range rows, const at::Tensor& term) {
  const Box box = block_of(total, samples, rows);
  total.write(box, total.compute(box, {}) + term);
}

}  // namespace

NodePtr ring_attention(Attention attention) {
  const Ring ring(attention);
  const int64_t width = attention.value->sizes[3];
  const auto merged = ring.blocks_like(*attention.query, width + 2, ring.queries);
  ring.for_each_own_block(ring.queries, [&](Range samples, Range rows) {
    const Shape sizes{samples.size(), merged->sizes[1], rows.size(), width};
    merged->write(block_of(*merged, samples, rows), OnlineSoftmax(sizes, attention.options).state);
  });
  const auto update = [&](Range samples, Range rows, const auto& change) {
    const Box box = block_of(*merged, samples, rows);
    const OnlineSoftmax softmax(merged->compute(box, {}).clone());
    change(softmax);
    merged->write(box, softmax.state);
  };
  ring.run(
      [&](const Ring::Round& round, Range rows, const AttentionBlock& block) {
        update(round.samples, rows,
               [&](const OnlineSoftmax& softmax) { softmax.add(attend(block)); });
      },
      [](const Ring::Round&) {});
  ring.for_each_own_block(ring.queries, [&](Range samples, Range rows) {
    update(samples, rows, std::mem_fn(&OnlineSoftmax::finish));
  });
  return merged;
}

std::vector<NodePtr> ring_attention_backward(Attention attention, std::vector<NodePtr> of_queries) {
  const Ring ring(attention, of_queries);
  const int me = ring.group->rank();
  for (NodePtr& node : of_queries) node = ring.own(node, ring.queries);
  std::vector<std::shared_ptr<DistributedNode>> gradients;
  for (const NodePtr& node : {attention.query, attention.key, attention.value}) {
    const Split& by = gradients.empty() ? ring.queries : ring.keys;
    const auto& gradient = gradients.emplace_back(ring.blocks_like(*node, node->sizes[3], by));
    ring.for_each_own_block(by, [&](Range samples, Range rows) {
      const Box box = block_of(*gradient, samples, rows);
      gradient->write(box, at::zeros(sizes_of(box), attention.options));
    });
  }

  // The gradients of a round's keys and values go back to their owner during the next round.
  std::array<at::Tensor, 2> totals;
  std::function<void()> take_returned = [] {};
  const auto add_pair = [&](const Ring::Round& round, Range rows, const AttentionBlock& block) {
    const Tiles in = transformed(of_queries, [&](const NodePtr& node) {
      return read(node, block_of(*node, round.samples, rows));
    });
    const Tiles own = block.backward(in[0], in[1], in[2]);
    add_to_block(*gradients[0], round.samples, rows, own[0]);
    for (size_t i = 0; i < totals.size(); ++i)
      totals.at(i) = totals.at(i).defined() ? totals.at(i).add_(own[i + 1]) : own[i + 1];
  };
  const auto send_back = [&](const Ring::Round& round) {
    const std::array<at::Tensor, 2> own = std::exchange(totals, {});
    std::vector<Parcel> parcels;
    for (int rank = 0; rank < ring.group->size(); ++rank) {
      for (size_t i = 0; i < own.size() && !round.keys[rank].empty(); ++i) {
        const int owner = ring.owner_of_keys(round, rank);
        const Box box = block_of(*gradients[i + 1], round.samples, round.keys[rank]);
        if (owner != rank) parcels.push_back({rank, owner, sizes_of(box), attention.options});
        if (owner == rank && rank == me && own.at(i).defined())
          add_to_block(*gradients[i + 1], round.samples, box[2], own.at(i));
      }
    }
    const Delivery delivery = start_delivery(*ring.group, parcels, [&](size_t parcel) {
      const at::Tensor& total = own.at(parcel % 2);
      return total.defined() ? total : at::zeros({}, attention.options);
    });
    std::exchange(take_returned, [&gradients, delivery, parcels, round] {
      delivery.await();
      for (size_t i = 0; i < parcels.size(); ++i) {
        if (delivery.tiles[i].defined())
          add_to_block(*gradients[i % 2 + 1], round.samples, round.keys[parcels[i].from],
                       delivery.tiles[i]);
      }
    })();
  };
  ring.run(add_pair, send_back);
  take_returned();
  return {gradients.begin(), gradients.end()};
}

}  // namespace aliquot::tiles
