#include "tiles/exchange.h"

#include <ATen/ops/empty.h>

#include "base/error.h"
#include "io/checksum.h"
#include "tiles/context_group.h"
#include "tiles/distributed.h"
#include "tiles/evaluation.h"
#include "tiles/leaf.h"
#include "tiles/partial_sum.h"
#include "tiles/session.h"

namespace aliquot::tiles {
namespace {

constexpr int64_t kParcelAlignment = 64;

/// A tile that is waited for when it is first read.
class ArrivingLeaf final : public Node {
 public:
  ArrivingLeaf(at::Tensor tile, Await await)
      : Node(tile.sizes(), tile.options()), tile_(std::move(tile)), await_(std::move(await)) {}

  at::Tensor compute(const Box& box, const Tiles& /*tiles*/) override {
    if (await_) await_();
    await_ = nullptr;
    return crop(tile_, box_of(sizes), box);
  }

 private:
  at::Tensor tile_;
  Await await_;
};

/// The parcels of one `borrow`, and which box of which node each is.
struct Plan {
  void add(const Region& region, int to, int64_t most_bytes) {
    const Sharding& sharding = region.node->sharding;
    const int64_t most = std::max<int64_t>(most_bytes / region.node->options.dtype().itemsize(), 1);
    for (int from = 0; from < sharding.group->size(); ++from) {
      if (from == to) continue;
      for (const Box& part : parts_of(region.box, sharding.split, from)) {
        const TileGrid grid(part, row_major_extents(sizes_of(part), most));
        for (int64_t tile = 0; tile < grid.count(); ++tile) {
          regions.push_back({region.node, grid.tile(tile)});
          parcels.push_back({from, to, sizes_of(regions.back().box), region.node->options});
        }
      }
    }
  }

  /// The parcels of each all-to-all, in which no pair of ranks passes more than `most_bytes`.
  std::vector<std::vector<size_t>> rounds(int64_t most_bytes) const {
    std::vector<std::vector<size_t>> all;
    std::map<std::pair<int, int>, std::pair<size_t, int64_t>> open;
    for (size_t i = 0; i < parcels.size(); ++i) {
      auto& [round, filled] = open[{parcels[i].from, parcels[i].to}];
      const int64_t bytes = regions[i].node->bytes(regions[i].box);
      if (filled > 0 && filled + bytes > most_bytes) {
        ++round;
        filled = 0;
      }
      filled += bytes;
      all.resize(std::max(all.size(), round + 1));
      all[round].push_back(i);
    }
    return all;
  }

  std::vector<Parcel> parcels;
  Regions regions;
};

Plan plan_borrowing(const ContextGroup& group, const std::function<Regions(int)>& wanted,
                    int64_t most_bytes) {
  Plan plan;
  for (int rank = 0; rank < group.size(); ++rank) {
    for (const Region& region : Evaluation(wanted(rank)).regions()) {
      Node* node = region.node.get();
      if (!node->sharding.remote || volume(region.box) == 0) continue;
      if (node->sharding.group->ranks().group != group.ranks().group) {
        fail(*Session::origin(), " is given tensors of two models that have different context= ",
             "groups; prepare them with the same context=, or call aliquot.untile on one tensor");
      }
      if (auto* sum = dynamic_cast<PartialSum*>(node)) sum->all_reduce();
      if (dynamic_cast<DistributedNode*>(node) != nullptr) plan.add(region, rank, most_bytes);
    }
  }
  return plan;
}

}  // namespace

int& LocalReads::depth() {
  thread_local int open = 0;
  return open;
}

std::string collective_name() {
  return concat(Session::what(), " (of a tensor that the context= ranks share, and must all read)");
}

Delivery start_delivery(const ContextGroup& group, std::span<const Parcel> parcels,
                        const std::function<at::Tensor(size_t)>& contents) {
  if (parcels.empty()) return {};
  std::map<std::pair<int, int>, int64_t> totals;
  std::vector<Range> places;
  std::string text;
  AllToAll parts;
  for (const auto& [from, to, sizes, options] : parcels) {
    int64_t& total = totals[{from, to}];
    const auto bytes =
        c10::multiply_integers(sizes) * static_cast<int64_t>(options.dtype().itemsize());
    places.push_back({total, total + bytes});
    total = round_up(total + bytes, kParcelAlignment);
    parts.longest = std::max(parts.longest, total);
    text += concat(from, ">", to, options.dtype(), at::IntArrayRef(sizes));
  }
  const at::Device device = parcels.front().options.device();
  for (int peer = 0; peer < group.size(); ++peer) {
    parts.send.push_back(
        at::empty({totals[{group.rank(), peer}]}, at::device(device).dtype(at::kByte)));
    parts.receive.push_back(parts.send.back().new_empty({totals[{peer, group.rank()}]}));
  }
  Delivery delivery{Tiles(parcels.size())};
  for (size_t i = 0; i < parcels.size(); ++i) {
    const auto& [from, to, sizes, options] = parcels[i];
    if (from != group.rank() && to != group.rank()) continue;
    const at::Tensor place = (to == group.rank() ? parts.receive[from] : parts.send[to])
                                 .slice(0, places[i].begin, places[i].end)
                                 .view(c10::typeMetaToScalarType(options.dtype()))
                                 .view(sizes);
    to == group.rank() ? delivery.tiles[i] = place : place.copy_(contents(i));
  }
  delivery.await = group.ranks().start_all_to_all(
      parts, collective_name(),
      concat("exchanges ", counted(parcels.size(), "tile"), " (", to_hex(checksum(text)), ")"));
  return delivery;
}

Loan borrow(ContextGroup& group, const std::function<Regions(int)>& wanted) {
  TORCH_INTERNAL_ASSERT(!LocalReads::are_on());
  Workspace& workspace = Session::workspace();
  const int64_t most_bytes = workspace.tile_bytes / (group.size() - 1);
  const Plan plan = plan_borrowing(group, wanted, most_bytes);
  const std::vector<std::vector<size_t>> rounds = plan.rounds(most_bytes);
  auto loan = std::make_shared<std::vector<std::shared_ptr<const Borrowed>>>();
  const LocalReads local;
  for (const std::vector<size_t>& round : rounds) {
    workspace.make_room(2 * workspace.tile_bytes);
    const Delivery delivery = start_delivery(
        group, transformed(round, [&](size_t i) { return plan.parcels[i]; }), [&](size_t i) {
          const auto& [node, box] = plan.regions[round[i]];
          return node->compute(box, {});
        });
    // Much goes into pages, which can leave memory.
    if (rounds.size() > 1) delivery.await();
    for (size_t i = 0; i < round.size(); ++i) {
      if (!delivery.tiles[i].defined()) continue;
      const auto& [node, box] = plan.regions[round[i]];
      NodePtr values = std::make_shared<ArrivingLeaf>(delivery.tiles[i], delivery.await);
      if (rounds.size() > 1) values = snapshot(values);
      loan->push_back(std::make_shared<Borrowed>(Borrowed{box, std::move(values)}));
      dynamic_cast<DistributedNode&>(*node).add(loan->back());
    }
  }
  return loan;
}

Loan borrow_for_parts(const Sweep& sweep, const Sharding& sharding) {
  if (sharding.aligned) return nullptr;
  if (!sharding.is_split()) return borrow_on_all(sweep.regions(sweep.domain));
  return borrow(*sharding.group, [&](int rank) {
    Regions all;
    for (const Box& part : parts_of(sweep.domain, sharding.split, rank))
      std::ranges::move(sweep.regions(part), std::back_inserter(all));
    return all;
  });
}

Loan borrow_on_all(const Regions& regions) {
  const auto remote =
      std::ranges::find_if(regions, [](auto& each) { return each.node->sharding.remote; });
  if (remote == regions.end() || LocalReads::are_on()) return nullptr;
  ContextGroup& group = *remote->node->sharding.group;
  for (const Region& region : Evaluation(regions).regions()) {
    if (dynamic_cast<DistributedNode*>(region.node.get()) != nullptr) group.note_gather();
  }
  return borrow(group, [&](int) { return regions; });
}

}  // namespace aliquot::tiles
