#include "step/owners.h"

#include <ATen/ops/full.h>

namespace aliquot {
namespace {

std::string part_key(const char* what, int parameter, int sender) {
  return concat("optimizer/", what, "/", parameter, "/", sender);
}

}  // namespace

Owners::Owners(ShardedModel& model, bool is_needed) : model_(model) {
  const Grid& grid = model.mesh()->grid();
  if (!is_needed || grid.tensor == 1) return;
  // Uneven parts give the tensor ranks different layouts, and so different holders.
  std::vector<int> own(model.table().size());
  for (int parameter = 0; parameter < std::ssize(own); ++parameter)
    own[parameter] = shards_.layout().unit_of(parameter).owner;
  const std::vector<std::vector<int>> places = shards_.world_all_gather_object(kPrepare, own);
  std::vector<int64_t> loads(grid.tensor);
  for (int parameter = 0; parameter < std::ssize(own); ++parameter) {
    const LocalShard& shard = shards_.local_shard(parameter);
    if (!shard.held || shard.split.is_whole()) continue;
    Holders& holders = splits_[parameter];
    for (const int beside : grid.tensor_group(model.rank())) {
      const int place = places[beside][parameter];
      holders.ranks.push_back(place < 0 ? beside : grid.data_group(beside)[place]);
    }
    const auto least = std::ranges::min_element(loads);
    holders.owner = holders.ranks[least - loads.begin()];
    if (shards_.layout().parameters()[parameter].trainable)
      *least += model.weights().user_meta(parameter).numel();
  }
}

bool Owners::owns(int parameter) const {
  return is_split(parameter) ? splits_.at(parameter).owner == model_.rank()
                             : model_.owns(parameter);
}

bool Owners::is_source(int parameter) const {
  return owns(parameter) && shards_.local_shard(parameter).counted &&
         shards_.communicator().rank() == std::max(shards_.layout().unit_of(parameter).owner, 0);
}

void Owners::read_part(StateKind what, int parameter, const at::Tensor& flat) const {
  const ShardStore& store = shards_.store();
  const bool masters = what == StateKind::kWeights;
  for (const ShardStore::Piece& piece : store.pieces(parameter, store.policy().optimizer)) {
    Lease lease = masters ? store.lease_masters(piece, Access::kRead)
                          : shards_.lease_gradients(piece, store.device());
    const double factor = masters ? 1 : shards_.reducer().sum_of(piece.span).factor;
    sum({part(flat, piece.in_parameter)}, {{lease.values(), factor}});
  }
}

void Owners::read(StateKind what, int parameter, const at::Tensor& flat) const {
  if (!is_split(parameter)) return read_part(what, parameter, flat);
  if (!model_.owns(parameter)) return;
  const Holders& holders = splits_.at(parameter);
  const at::Tensor& meta = model_.weights().user_meta(parameter);
  // -0 is what a gradient has where there is none.
  const at::Tensor own = at::full({model_.weights().local_meta(parameter).numel()}, -0.0,
                                  meta.options().dtype(exact_type(meta.scalar_type())));
  if (what == StateKind::kWeights || shards_.reducer().has(parameter))
    read_part(what, parameter, own);
  if (!owns(parameter)) return send_part(parameter, holders.owner, own);
  const auto parts = transformed(holders.ranks, [&](int holder) {
    return holder == model_.rank() ? own : receive_part(parameter, holder);
  });
  flat.as_strided(meta.sizes(), meta.strides()).copy_(shards_.local_shard(parameter).join(parts));
}

void Owners::write(int parameter, const at::Tensor& whole, bool everywhere) const {
  if (!model_.owns(parameter)) return;
  ShardStore& store = shards_.store();
  if (is_split(parameter) && !everywhere) {
    const Holders& holders = splits_.at(parameter);
    if (!owns(parameter))
      return store.write_weights(parameter, receive_part(parameter, holders.owner));
    LocalShard theirs = shards_.local_shard(parameter);
    for (theirs.tensor_rank = 0; theirs.tensor_rank < std::ssize(holders.ranks);
         ++theirs.tensor_rank) {
      const int holder = holders.ranks[theirs.tensor_rank];
      if (holder == model_.rank()) continue;
      send_part(parameter, holder, theirs.take(whole).to(store.device()).contiguous().view({-1}));
    }
  }
  store.write_weights(parameter, model_.weights().local_elements(parameter, whole));
}

void Owners::send_part(int parameter, int to, const at::Tensor& flat) const {
  P2P& p2p = model_.mesh()->p2p();
  const std::string what = concat("rank ", to, " to take a part of '", model_.name(parameter), "'");
  p2p.receive(part_key("ready", parameter, to), what);
  p2p.send_in_order(to, part_key("part", parameter, model_.rank()), {{}, {flat}});
  p2p.flush(what);
}

at::Tensor Owners::receive_part(int parameter, int from) const {
  P2P& p2p = model_.mesh()->p2p();
  p2p.send(from, part_key("ready", parameter, model_.rank()), {});
  const std::string what = concat("a part of '", model_.name(parameter), "' from rank ", from);
  return p2p.receive(part_key("part", parameter, from), what).tensors.front();
}

}  // namespace aliquot
