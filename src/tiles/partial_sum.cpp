#include "tiles/partial_sum.h"

#include "tiles/context_group.h"
#include "tiles/exchange.h"
#include "tiles/session.h"
#include "tiles/stored.h"

namespace aliquot::tiles {

PartialSum::PartialSum(std::shared_ptr<ContextGroup> group, NodePtr own)
    : Node(own->sizes, own->options), own_(std::move(own)) {
  const int ranks = group->size();
  sharding = {std::move(group),
              {},
              /*remote=*/true,
              /*aligned=*/false,
              elementwise({own_}, type(), [ranks](const Tiles& in) { return in[0] * ranks; })};
}

void PartialSum::all_reduce() {
  if (total_) return;
  const int64_t most = Session::workspace().tile_bytes / bytes({});
  const TileGrid grid(box_of(sizes), row_major_extents(sizes, most));
  const auto total = std::make_shared<StoredNode>(sizes, options, grid, StoredNode::Source());
  const LocalReads local;
  for (int64_t tile = 0; tile < grid.count(); ++tile) {
    const Box box = grid.tile(tile);
    total->write(box, sharding.group->ranks().all_reduce(read(own_, box), collective_name()));
  }
  total_ = total;
  own_ = nullptr;
}

at::Tensor PartialSum::compute(const Box& box, const Tiles& tiles) {
  TORCH_INTERNAL_ASSERT(total_ != nullptr);
  return total_->compute(box, tiles);
}

}  // namespace aliquot::tiles
