#include "tiles/evaluation.h"

#include <ATen/ops/empty.h>

#include <map>

#include "base/error.h"
#include "base/transformed.h"
#include "tiles/session.h"

namespace aliquot::tiles {

Evaluation::Evaluation(const Regions& wanted) : wanted_(wanted) {
  find_items(wanted);
  std::vector<bool> scheduled(items_.size());
  for (size_t use = 0; use < wanted_.size(); ++use) schedule(uses_[use].item, scheduled);
  add_up_costs();
}

// From the last node to the first, so that all boxes of a node are known when it is reached.
void Evaluation::find_items(const Regions& wanted) {
  std::map<int64_t, std::pair<NodePtr, std::vector<size_t>>, std::greater<>> waiting;
  const auto want = [&](const Regions& regions) {
    for (const auto& [node, box] : regions) {
      auto& [known, uses] = waiting[node->number];
      known = node;
      uses.push_back(uses_.size());
      uses_.push_back({.box = box});
    }
  };
  want(wanted);
  while (!waiting.empty()) {
    const auto [node, uses] = std::move(waiting.extract(waiting.begin()).mapped());
    const size_t first = items_.size();
    for (const size_t use : uses) {
      const Box box = node->widen(uses_[use].box);
      size_t item = first;
      for (; item < items_.size(); ++item) {
        Box& other = items_[item].region.box;
        if (volume(box) == 0 || volume(other) == 0) continue;
        if (volume(hull(box, other)) > volume(box) + volume(other)) continue;
        other = hull(box, other);
        break;
      }
      if (item == items_.size()) items_.push_back({{node, box}});
      ++items_[item].users;
      uses_[use].item = item;
    }
    for (size_t item = first; item < items_.size(); ++item) {
      items_[item].sources.begin = std::ssize(uses_);
      if (volume(items_[item].region.box) > 0) want(node->regions(items_[item].region.box));
      items_[item].sources.end = std::ssize(uses_);
    }
  }
}

void Evaluation::schedule(size_t item, std::vector<bool>& scheduled) {
  if (scheduled[item]) return;
  scheduled[item] = true;
  for (int64_t use = items_[item].sources.begin; use < items_[item].sources.end; ++use)
    schedule(uses_[use].item, scheduled);
  order_.push_back(item);
}

void Evaluation::add_up_costs() {
  std::vector<int64_t> bytes(items_.size());
  std::vector<int> used(items_.size());
  int64_t live = 0;
  int64_t largest = 0;
  for (const size_t item : order_) {
    const auto& [region, sources, users] = items_[item];
    if (volume(region.box) == 0) continue;
    Cost cost = region.node->cost(region.box);
    if (cost.is_view && sources.size() > 1) cost = region.node->Node::cost(region.box);
    if (sources.empty() && !cost.is_view) read_bytes_ += region.node->bytes(region.box);
    work_ += cost.work;
    working_bytes_ = std::max(working_bytes_, live + cost.bytes + cost.scratch);
    if (cost.bytes + cost.scratch > largest) {
      largest = cost.bytes + cost.scratch;
      largest_ = item;
    }
    live += bytes[item] = cost.bytes;
    for (int64_t use = sources.begin; use < sources.end; ++use) {
      const size_t source = uses_[use].item;
      if (++used[source] < items_[source].users) continue;
      if (cost.is_view) bytes[item] += bytes[source];
      if (!cost.is_view) live -= bytes[source];
    }
  }
}

Regions Evaluation::regions() const {
  return transformed(items_, &Item::region);
}

void Evaluation::prefetch() const {
  for (const size_t item : order_) {
    const auto& [node, box] = items_[item].region;
    if (volume(box) > 0) node->prefetch(box);
  }
}

void Evaluation::require_room(int64_t more) const {
  Session::workspace().require(working_bytes_ + more, [&] {
    if (more > working_bytes_) return *Session::origin() + " cannot be divided any further";
    const Node& node = *items_[largest_].region.node;
    return concat(*node.origin, ", with a tensor of shape ", at::IntArrayRef(node.sizes),
                  ", cannot be divided any further");
  });
}

Tiles Evaluation::run() const {
  Tiles results(items_.size());
  std::vector<int> used(items_.size());
  const auto take = [&](Range uses) {
    Tiles tiles;
    for (int64_t use = uses.begin; use < uses.end; ++use) {
      const auto& [item, box] = uses_[use];
      tiles.push_back(crop(results[item], items_[item].region.box, box));
      if (++used[item] == items_[item].users) results[item] = at::Tensor();
    }
    return tiles;
  };
  for (const size_t item : order_) {
    const auto& [node, box] = items_[item].region;
    results[item] = volume(box) == 0 ? at::empty(sizes_of(box), node->options)
                                     : node->compute(box, take(items_[item].sources));
  }
  return take({0, std::ssize(wanted_)});
}

}  // namespace aliquot::tiles
