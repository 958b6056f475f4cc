// Picking and putting rows along the dimension by which context-parallel ranks share a tensor.
// Every rank learns the whole index, and so who has what. Where it ascends, as a mask's positions
// do, rows stay on their ranks.

#include <ATen/ops/bucketize.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/unique_consecutive.h>

#include "tiles/context_group.h"
#include "tiles/distributed.h"
#include "tiles/leaf.h"
#include "tiles/partial_sum.h"
#include "tiles/rows.h"

namespace aliquot::tiles {
namespace {

at::Tensor index_on_host(const NodePtr& index) {
  return read(replicated(index)).to(at::kCPU, at::kLong, false, /*copy=*/true).contiguous();
}

/// `fallback` along `dim`, for rows that are scattered among the ranks.
Split scattered(ContextGroup& group, int64_t dim, int64_t size) {
  group.note_gather();
  return even_split(dim, size, group.size());
}

/// Gives each picked row to the rank that has it.
Split split_of_picked(const Sharding& source, const at::Tensor& index) {
  std::vector<int64_t> ends;
  for (const Split::Run& run : source.split.runs)
    ends.push_back((ends.empty() ? 0 : ends.back()) + run.length);
  const auto [runs, inverse, counts] = at::unique_consecutive(
      at::bucketize(index, at::tensor(ends, at::kLong), false, /*right=*/true), false, true);
  if (std::cmp_greater(runs.numel(), most_runs(source.group->size())))
    return scattered(*source.group, source.split.dim, index.numel());
  Split picked{source.split.dim};
  for (int64_t i = 0; index.numel() > 1 && i < runs.numel(); ++i) {
    append_run(picked, {counts.const_data_ptr<int64_t>()[i],
                        source.split.runs[runs.const_data_ptr<int64_t>()[i]].rank});
  }
  return picked;
}

/// Gives each of `size` rows to the rank that has the value for it, by an ascending `index`.
Split split_of_put(const Split& values, std::span<const int64_t> index, int64_t size) {
  Split rows{values.dim};
  int64_t begin = 0;
  size_t done = 0;
  for (const Split::Run& run : values.runs) {
    done += run.length;
    const int64_t end = done < index.size() ? index[done] : size;
    if (end > begin) append_run(rows, {end - std::exchange(begin, end), run.rank});
  }
  return rows;
}

}  // namespace

NodePtr take_shared_rows(const NodePtr& source, int64_t dim, const NodePtr& index) {
  Shape sizes = source->sizes;
  sizes[dim] = index->sizes[0];
  if (sizes[dim] == 0) return constant(sizes, source->options, 0);
  const at::Tensor known = index_on_host(index);
  const auto wanted = [=](const Box& box) { return known.slice(0, box[dim].begin, box[dim].end); };
  Recipe recipe{{source}, [=](Box box) {
                  box[dim] = span_of(wanted(box));
                  return Regions{{source, box}};
                }};
  recipe.kernel = [=](const Box& box, const Tiles& in) {
    const at::Tensor rows = wanted(box);
    return in[0].index(along(dim, (rows - rows.min()).to(in[0].device())));
  };
  const Sharding& own = source->sharding;
  recipe.sharding = {own.group, split_of_picked(own, known), own.remote, !own.remote};
  return lazy(sizes, source->options, std::move(recipe));
}

NodePtr put_shared_rows(const NodePtr& base, const Put& put) {
  const int64_t dim = put.dim;
  const at::Tensor known = index_on_host(put.index);
  const std::span all(known.const_data_ptr<int64_t>(), known.numel());
  const bool ascends = std::ranges::is_sorted(all);
  // The values that may be for the rows of a box.
  const auto wanted = [known, all, ascends, dim](const Box& box) {
    if (!ascends) return Range{0, known.numel()};
    return Range{std::ranges::lower_bound(all, box[dim].begin) - all.begin(),
                 std::ranges::lower_bound(all, box[dim].end) - all.begin()};
  };
  const NodePtr values = ascends ? put.values : stored(put.values);
  Recipe recipe{{base, values}, [=](const Box& box) {
                  Box part = box;
                  part[dim] = wanted(box);
                  return Regions{{base, box}, {values, part}};
                }};
  recipe.scratch = 1;
  recipe.kernel = [=, how = Put{dim, nullptr, nullptr, put.accumulate, put.skipped}](
                      const Box& box, const Tiles& in) {
    at::Tensor result = rows_to_put_in(in[0]);
    const at::Tensor indices =
        known.slice(0, wanted(box).begin, wanted(box).end).to(result.device());
    put_in_tile(result, box[dim], how, indices,
                [&](Range rows) { return in[1].slice(dim, rows.begin, rows.end); });
    return result;
  };

  Sharding sharding = infer_sharding(base->sizes, recipe);
  const Split& given = values->sharding.split;
  if (!given.is_whole() && given.dim == dim && base->sizes[dim] > 1) {
    sharding.split = ascends ? split_of_put(given, all, base->sizes[dim])
                             : scattered(*sharding.group, dim, base->sizes[dim]);
    if (base->sharding.is_split()) sharding.split = base->sharding.split;
  }
  recipe.sharding = std::move(sharding);
  return lazy(base->sizes, base->options, std::move(recipe));
}

NodePtr sum_shared_rows(at::IntArrayRef sizes, Put put) {
  const Sharding sharding = put.values->sharding;
  put.index = local_part(with_split(put.index, sharding.group, stretched(sharding.split, 0)));
  put.values = local_part(put.values);
  return std::make_shared<PartialSum>(sharding.group,
                                      put_rows(constant(sizes, put.values->options, 0), put));
}

}  // namespace aliquot::tiles
