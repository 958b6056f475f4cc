#include "tiles/separable.h"

#include <ATen/ops/tensor.h>

#include "tiles/stored.h"

namespace aliquot::tiles {
namespace {

/// An axis that shrinks more than this is stored, or the next one's tiles would need long rows.
constexpr int64_t kMostLazyShrinking = 8;

/// The first number from 0 to `end` for which `holds`, which then holds for all after it.
int64_t first_where(int64_t end, const std::function<bool(int64_t)>& holds) {
  int64_t begin = 0;
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    holds(middle) ? end = middle : begin = middle + 1;
  }
  return begin;
}

at::Tensor apply_taps(const at::Tensor& tile, int64_t dim, int64_t first_input,
                      const std::vector<Taps>& table) {
  Shape by_output(tile.dim() - dim, 1);
  by_output[0] = -1;
  const size_t width = std::ranges::max(table, {}, &Taps::size).size();
  at::Tensor result;
  for (size_t column = 0; column < std::max<size_t>(width, 1); ++column) {
    std::vector<int64_t> inputs;
    std::vector<double> weights;
    std::vector<int64_t> without_tap;
    for (const Taps& taps : table) {
      if (column >= taps.size()) without_tap.push_back(std::ssize(inputs));
      inputs.push_back(taps.empty() ? 0
                                    : taps[std::min(column, taps.size() - 1)].input - first_input);
      weights.push_back(column < taps.size() ? taps[column].weight : 1);
    }
    c10::List<std::optional<at::Tensor>> index;
    index.resize(dim);
    index.push_back(at::tensor(inputs, at::kLong).to(tile.device()));
    at::Tensor term = tile.index(index);
    if (std::ranges::count(weights, 1.0) < std::ssize(weights))
      term.mul_(at::tensor(weights, at::kDouble).to(tile.options()).view(by_output));
    // A weight of 0 would make NaN of an infinity.
    if (!without_tap.empty())
      term.index_fill_(dim, at::tensor(without_tap, at::kLong).to(tile.device()), 0);
    result = result.defined() ? result.add_(term) : term;
  }
  return result;
}

NodePtr resample_along(const NodePtr& node, const Axis& axis) {
  Shape sizes = node->sizes;
  sizes[axis.dim] = axis.outputs;
  Recipe recipe{{node}, [=](Box box) {
                  box[axis.dim] = axis.inputs_of(box[axis.dim]);
                  return Regions{{node, box}};
                }};
  recipe.kernel = [=](const Box& box, const Tiles& in) {
    if (in[0].numel() == 0) return in[0].new_zeros(sizes_of(box));
    const Range outputs = box[axis.dim];
    return apply_taps(in[0], axis.dim, axis.inputs_of(outputs).begin, axis.table(outputs));
  };
  recipe.scratch = 1;
  // The table of taps matters where an output is little more than one element.
  recipe.unfolding =
      static_cast<double>(2 * sizeof(Taps) * axis.inputs) / static_cast<double>(node->bytes());
  const NodePtr result = lazy(sizes, node->options, std::move(recipe));
  return axis.inputs > kMostLazyShrinking * axis.outputs ? stored(result) : result;
}

}  // namespace

Axis axis_of(int64_t dim, int64_t inputs, int64_t outputs,
             const std::function<Taps(int64_t)>& taps) {
  Axis axis{dim, inputs, outputs};
  axis.table = [taps](Range range) {
    std::vector<Taps> table;
    for (int64_t output = range.begin; output < range.end; ++output) table.push_back(taps(output));
    return table;
  };
  axis.inputs_of = [taps](Range range) {
    return Range{taps(range.begin).front().input, taps(range.end - 1).back().input + 1};
  };
  axis.outputs_of = [taps, outputs](Range range) {
    return Range{
        first_where(outputs, [&](int64_t at) { return taps(at).back().input >= range.begin; }),
        first_where(outputs, [&](int64_t at) { return taps(at).front().input >= range.end; })};
  };
  return axis;
}

Axis transpose_of(const Axis& axis) {
  const auto table = [axis](Range inputs) {
    std::vector<Taps> turned(inputs.size());
    const Range outputs = axis.outputs_of(inputs);
    int64_t output = outputs.begin;
    for (const Taps& taps : axis.table(outputs)) {
      for (const auto& [input, weight] : taps) {
        if (input >= inputs.begin && input < inputs.end)
          turned[input - inputs.begin].push_back({output, weight});
      }
      ++output;
    }
    return turned;
  };
  return {axis.dim, axis.outputs, axis.inputs, table, axis.outputs_of, axis.inputs_of};
}

NodePtr resample(NodePtr node, std::vector<Axis> axes) {
  // Picking along the last dimension is slowest, so that is done while the tile is smallest.
  std::ranges::sort(axes, {}, [](const Axis& axis) {
    return axis.outputs <= axis.inputs ? std::pair(0, axis.dim) : std::pair(1, -axis.dim);
  });
  const at::ScalarType type = node->type();
  node = cast(node, math_type(type));
  for (const Axis& axis : axes) node = resample_along(node, axis);
  return cast(node, type);
}

}  // namespace aliquot::tiles
