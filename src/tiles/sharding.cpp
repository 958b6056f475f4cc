#include "tiles/sharding.h"

#include "tiles/context_group.h"
#include "tiles/views.h"

namespace aliquot::tiles {
namespace {

Split dealt_out(int64_t dim, int64_t size, int pieces, const std::function<int(int)>& rank_of) {
  Split dealt{static_cast<int>(dim)};
  for (int piece = 0; size > 1 && piece < pieces; ++piece) {
    const int64_t length = size * (piece + 1) / pieces - size * piece / pieces;
    if (length > 0) append_run(dealt, {length, rank_of(piece)});
  }
  return dealt;
}

/// The dimension of the result that an input's split follows, or Input::kAll.
int64_t dim_followed(at::IntArrayRef sizes, const Recipe& recipe, size_t index) {
  const Node& input = *recipe.inputs[index];
  const int own = input.sharding.split.dim;
  int64_t dim = input.dim() == std::ssize(sizes) ? own : Input::kAll;
  if (index < recipe.follows.size()) dim = recipe.follows[index][own];
  return dim == Input::kAll || recipe.whole[dim] ? Input::kAll : dim;
}

/// After how many indices the ranks' turns repeat, as they do where a batch has been flattened.
int64_t shortest_period(const Split& split) {
  std::vector<Split::Run> cycle = split.runs;
  if (cycle.size() > 1 && cycle.front().rank == cycle.back().rank) {
    cycle.front().length += cycle.back().length;
    cycle.pop_back();
  }
  const int64_t runs = std::ssize(cycle);
  for (int64_t shift = 1; shift < runs; ++shift) {
    if (runs % shift == 0 && std::equal(cycle.begin() + shift, cycle.end(), cycle.begin()))
      return total_length(split) / (runs / shift);
  }
  return total_length(split);
}

}  // namespace

Split even_split(int64_t dim, int64_t size, int ranks) {
  return dealt_out(dim, size, ranks, std::identity());
}

Split zigzag_split(int64_t dim, int64_t size, int ranks) {
  return dealt_out(dim, size, 2 * ranks,
                   [ranks](int piece) { return std::min(piece, 2 * ranks - 1 - piece); });
}

Split resized(const Split& split, int64_t size, int ranks) {
  if (split.is_whole() || total_length(split) == size) return split;
  const bool ascends = std::ranges::is_sorted(split.runs, {}, &Split::Run::rank);
  return (ascends ? even_split : zigzag_split)(split.dim, size, ranks);
}

int64_t longest_dim(at::IntArrayRef sizes, Dims dims) {
  int64_t longest = -1;
  for (int64_t dim = 0; dim < std::ssize(sizes); ++dim) {
    if (dims[dim] && (longest < 0 || sizes[dim] > sizes[longest])) longest = dim;
  }
  return longest;
}

size_t most_runs(int ranks) {
  constexpr size_t kMostRunsARank = 64;
  return kMostRunsARank * ranks;
}

std::vector<Box> parts_of(const Box& box, const Split& split, int rank) {
  if (split.is_whole()) return {box};
  std::vector<Box> parts;
  for (const Range run : split.ranges(rank)) {
    Box part = box;
    part[split.dim] = intersect(run, box[split.dim]);
    if (!part[split.dim].empty()) parts.push_back(std::move(part));
  }
  return parts;
}

Sharding infer_sharding(at::IntArrayRef sizes, const Recipe& recipe) {
  Sharding found;
  // The input that would cost most to move keeps its split.
  std::pair<bool, int64_t> dearest{false, -1};
  for (size_t i = 0; i < recipe.inputs.size(); ++i) {
    const Sharding& own = recipe.inputs[i]->sharding;
    if (!own.group) continue;
    found.group = own.group;
    found.remote = found.remote || own.remote;
    if (!own.is_split()) continue;
    const int64_t dim = dim_followed(sizes, recipe, i);
    if (dim == Input::kAll && own.remote) own.group->note_gather();
    const std::pair cost(own.remote, recipe.inputs[i]->bytes());
    if (dim == Input::kAll || cost <= dearest) continue;
    dearest = cost;
    found.split = resized(stretched(own.split, dim), sizes[dim], own.group->size());
  }
  for (size_t i = 0; found.remote && found.aligned && i < recipe.inputs.size(); ++i) {
    const Sharding& own = recipe.inputs[i]->sharding;
    if (!own.remote) continue;
    found.aligned = own.aligned && own.is_split() && i < recipe.follows.size() &&
                    stretched(own.split, dim_followed(sizes, recipe, i)) == found.split;
  }
  return found;
}

Sharding sharding_of_view(const Node& node, at::IntArrayRef strides, const Geometry& view) {
  const Sharding& own = node.sharding;
  Sharding found{own.group, {}, own.remote, !own.remote};
  if (!own.is_split() || c10::multiply_integers(view.sizes) == 0) return found;
  const int64_t step = strides[own.split.dim];
  const int64_t period = step * shortest_period(own.split);

  // A step of whole periods stays on a rank. Of the other dimensions, the outermost is split.
  int64_t outer = -1;
  int64_t inner = -1;
  int64_t inner_extent = 0;
  for (const int64_t dim : memory_order(view.strides)) {
    if (view.sizes[dim] == 1 || view.strides[dim] % period == 0) continue;
    if (outer >= 0) inner_extent += (view.sizes[dim] - 1) * view.strides[dim];
    if (outer >= 0 && inner < 0) inner = dim;
    if (outer < 0) outer = dim;
  }
  if (outer < 0) return found;
  const int64_t size = view.sizes[outer];
  const int64_t stride = view.strides[outer];
  if (view.offset % step + (size - 1) * stride + inner_extent < step) return found;

  std::vector<int64_t> ends;
  for (const Split::Run& run : own.split.runs)
    ends.push_back((ends.empty() ? 0 : ends.back()) + run.length * step);
  found.split.dim = static_cast<int>(outer);
  bool within_runs = true;
  size_t runs = 0;
  for (int64_t index = 0; index < size; ++runs) {
    if (runs > most_runs(own.group->size())) {
      found.split = even_split(outer, size, own.group->size());
      return found;
    }
    const int64_t position = (view.offset + index * stride) % period;
    const auto end = std::ranges::upper_bound(ends, position);
    const int64_t count = std::min(size - index, ceil_div(*end - position, stride));
    within_runs = within_runs && position + (count - 1) * stride + inner_extent < *end;
    append_run(found.split, {count, own.split.runs[end - ends.begin()].rank});
    index += count;
  }
  // A few whole samples would not divide evenly.
  const int ranks = own.group->size();
  if (!within_runs && inner >= 0 && size < 2 * int64_t{ranks} && view.sizes[inner] > size)
    found.split = even_split(inner, view.sizes[inner], ranks);
  found.aligned = !own.remote || (own.aligned && within_runs);
  return found;
}

}  // namespace aliquot::tiles
