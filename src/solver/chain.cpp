#include "solver/chain.h"

#include <algorithm>
#include <cmath>

namespace aliquot {
namespace {

struct Way {
  int64_t carried = INT64_MAX;
  double seconds = HUGE_VAL;
  const Link* last = nullptr;
  const Way* before = nullptr;
};

/// `ways` are in the order of their bytes. Leaves those that no lighter one is as quick as.
void keep_unbeaten(std::vector<Way>& ways) {
  std::vector<Way> unbeaten;
  for (const Way& way : ways) {
    if (way.seconds < (unbeaten.empty() ? HUGE_VAL : unbeaten.back().seconds))
      unbeaten.push_back(way);
  }
  ways = std::move(unbeaten);
}

}  // namespace

std::optional<std::vector<Link>> quickest_chain(const std::vector<Link>& links, int pieces,
                                                int64_t limit, int levels) {
  if (limit < 0) return std::nullopt;
  const int64_t band = limit / levels + 1;
  // By piece: the lightest way, then one for each band.
  std::vector<std::vector<Way>> ways(pieces + 1);
  ways[0] = {{0, 0}};
  int settled = 0;
  for (const Link& link : links) {
    while (settled < link.from) keep_unbeaten(ways[++settled]);
    std::vector<Way>& next = ways[link.to];
    next.resize(levels + 1);
    for (const Way& way : ways[link.from]) {
      if (way.carried + std::max(link.peak, link.carried) > limit) break;
      const Way longer{way.carried + link.carried, way.seconds + link.seconds, &link, &way};
      if (longer.carried < next[0].carried) next[0] = longer;
      Way& rival = next[1 + longer.carried / band];
      if (longer.seconds < rival.seconds) rival = longer;
    }
  }
  keep_unbeaten(ways[pieces]);
  if (ways[pieces].empty()) return std::nullopt;
  std::vector<Link> chain;
  for (const Way* way = &ways[pieces].back(); way->last != nullptr; way = way->before)
    chain.insert(chain.begin(), *way->last);
  return chain;
}

}  // namespace aliquot
