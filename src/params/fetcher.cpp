#include "params/fetcher.h"

#include "report/recorder.h"
#include "solver/memory.h"

namespace aliquot {

// Eviction need not wait for a unit's read: reads are served in the order they were asked for, so
// it ends before the block's next one begins. A copy from a tier waits when it is destroyed.
Fetcher::Fetcher(Shards& shards, bool keeps_all)
    : shards_(shards),
      layout_(shards.layout()),
      block_bytes_(gather_block_bytes(layout_)),
      pool_(shards.store().ledger(), shards.store().device()),
      order_(
          layout_, keeps_all ? INT64_MAX : gather_budget(layout_),
          [this](int unit) { start(unit); }, [this](int unit) { units_.erase(unit); }),
      acquired_(layout_.parameters().size()) {}

void Fetcher::start(int unit) {
  // Any stream may still be reading the block, and the all-gather waits only for the current one.
  for (size_t i = 0; streams_.size() > 1 && i < streams_.size(); ++i) {
    StreamPoint(streams_[i]).order_before_current();
  }
  const c10::InferenceMode ordinary(false);
  const Layout::Unit& entry = layout_.units()[unit];
  const bool exact = order_.keeps_all();
  Gathered gathered{pool_.take(exact ? entry.bytes() : block_bytes_[unit], exact)};
  gathered.values = gathered.block->narrow(0, 0, entry.bytes())
                        .view(shards_.store().type(StateKind::kWeights, unit));
  const Range all{0, entry.size};
  if (shards_.store().is_whole(StateKind::kWeights, unit)) {
    gathered.copy = shards_.store().start_copy(StateKind::kWeights, unit, all, gathered.values);
  } else {
    gathered.handle = shards_.start_fetch(unit, gathered.values);
  }
  for (size_t i = 0; Recorder::current() && i < entry.parameters.size(); ++i)
    gathered.recorded.push_back(Recorder::hold(&shards_, "gathered", entry.parameters[i]));
  units_.emplace(unit, std::move(gathered));
}

const at::Tensor& Fetcher::acquire(int parameter, bool backward) {
  const Layout::Parameter& entry = layout_.parameters()[parameter];
  const at::Device device = shards_.store().device();
  if (!device.is_cpu() && std::ranges::count(streams_, current_stream(device)) == 0)
    streams_.push_back(current_stream(device));
  order_.approach(parameter, backward);
  Gathered& gathered = units_.at(entry.unit);
  if (gathered.handle || gathered.copy) {
    const Stopwatch watch(shards_.times().gather);
    if (gathered.handle)
      shards_.wait(gathered.handle, concat("the other ranks' shards of '", entry.name, "'"));
    if (gathered.copy) gathered.copy->wait();
    gathered.handle = nullptr;
    gathered.copy = nullptr;
    gathered.filled = StreamPoint(device);
  } else if (streams_.size() > 1) {
    gathered.filled.order_before_current();
  }
  order_.acquire(parameter);
  acquired_[parameter] = true;
  return gathered.values;
}

void Fetcher::release(int parameter) {
  if (acquired_[parameter]) order_.release(parameter);
  acquired_[parameter] = false;
}

}  // namespace aliquot
