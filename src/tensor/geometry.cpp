#include "tensor/geometry.h"

#include <numeric>
#include <span>

namespace aliquot {
namespace {

/// A view that changes ranks more often is cheaper to all-gather than to describe.
constexpr size_t kMostRuns = 1 << 14;

/// The ranks of a storage's elements, which repeat with a period.
struct Ownership {
  struct Span {
    Range range;
    int rank;
    /// Where `range` begins in one period's share of `rank`.
    int64_t local;
  };

  Ownership(const Geometry& whole, const Split& split, int ranks) : shares(ranks) {
    const std::vector<Split::Run>& runs = split.runs;
    size_t count = 1;
    while (runs.size() % count != 0 ||
           !std::equal(runs.begin() + static_cast<int64_t>(count), runs.end(), runs.begin())) {
      ++count;
    }
    spans.reserve(count);
    for (const Split::Run& run : std::span(runs).first(count)) {
      const int64_t length = run.length * whole.strides[split.dim];
      spans.push_back({{period, period + length}, run.rank, shares[run.rank]});
      period += length;
      shares[run.rank] += length;
    }
  }

  struct Place {
    int rank;
    /// The element's offset in the local shard of `rank`.
    int64_t offset;
    /// How many elements from `offset` on belong to `rank`.
    int64_t remaining;
  };

  Place find(int64_t offset) const {
    const int64_t within = offset % period;
    const Span& span = *std::ranges::partition_point(
        spans, [&](const Span& each) { return each.range.end <= within; });
    return {span.rank, offset / period * shares[span.rank] + span.local + within - span.range.begin,
            span.range.end - within};
  }

  int64_t period = 0;
  /// The runs of one period, and by rank how many of its elements each has.
  std::vector<Span> spans;
  std::vector<int64_t> shares;
};

}  // namespace

DimOrder contiguous_order(int64_t dims) {
  DimOrder order(dims);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

DimOrder order_of(c10::IntArrayRef strides) {
  DimOrder order = contiguous_order(std::ssize(strides));
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
  return order;
}

DimOrder pointwise_order(c10::IntArrayRef sizes, const std::vector<at::Tensor>& operands) {
  const int64_t dims = std::ssize(sizes);
  // The first operand that moves along both dimensions says which is outside.
  const auto compare = [&](int64_t a, int64_t b) -> int64_t {
    for (const at::Tensor& operand : operands) {
      const auto stride = [&](int64_t dim) {
        dim -= dims - operand.dim();
        return dim < 0 || operand.size(dim) == 1 ? 0 : operand.stride(dim);
      };
      if (stride(a) != 0 && stride(b) != 0 && stride(a) != stride(b)) return stride(a) - stride(b);
    }
    return 0;
  };
  DimOrder order = contiguous_order(dims);
  for (int64_t next = dims - 2; next >= 0; --next) {
    for (int64_t moving = next, inner = next + 1; inner < dims; ++inner) {
      const int64_t sign = compare(order[moving], order[inner]);
      if (sign > 0) break;
      if (sign < 0) std::swap(order[std::exchange(moving, inner)], order[inner]);
    }
  }
  return order;
}

Geometry geometry_of(const at::Tensor& tensor) {
  return {c10::DimVector(tensor.sizes()), c10::DimVector(tensor.strides()),
          tensor.storage_offset()};
}

Geometry Geometry::dense(c10::IntArrayRef sizes, const DimOrder& order) {
  Geometry dense{c10::DimVector(sizes), c10::DimVector(sizes.size())};
  int64_t stride = 1;
  for (size_t place = order.size(); place-- > 0;) {
    dense.strides[order[place]] = std::exchange(stride, stride * sizes[order[place]]);
  }
  return dense;
}

std::optional<Window> locate(const Geometry& whole, const Split& split, const Geometry& view,
                             int rank, int ranks) {
  const Ownership owners(whole, split, ranks);
  Window window{{-1}, view};
  // A step of whole periods stays on a rank. Of the other dimensions only the outermost may leave.
  int64_t extent = 1;
  for (const int64_t dim : order_of(view.strides)) {
    if (view.sizes[dim] == 0) return std::nullopt;
    if (view.sizes[dim] == 1) continue;
    if (view.strides[dim] % owners.period == 0) {
      window.local.strides[dim] = view.strides[dim] / owners.period * owners.shares[rank];
    } else if (window.split.dim < 0) {
      window.split.dim = static_cast<int>(dim);
    } else {
      extent += (view.sizes[dim] - 1) * view.strides[dim];
    }
  }
  if (window.split.dim < 0) return std::nullopt;

  const int64_t size = view.sizes[window.split.dim];
  const int64_t stride = view.strides[window.split.dim];
  std::vector<int64_t> next(ranks, -1);
  for (int64_t index = 0; index < size;) {
    const Ownership::Place place = owners.find(view.offset + index * stride);
    const bool first = next[place.rank] < 0;
    if (place.remaining < extent || (!first && next[place.rank] != place.offset) ||
        window.split.runs.size() > kMostRuns) {
      return std::nullopt;
    }
    const int64_t count = std::min(size - index, (place.remaining - extent) / stride + 1);
    if (first && place.rank == rank) window.local.offset = place.offset;
    next[place.rank] = place.offset + count * stride;
    append_run(window.split, {count, place.rank});
    index += count;
  }
  if (std::ranges::count(next, -1) > 0) return std::nullopt;
  window.local.sizes[window.split.dim] = window.split.length(rank);
  return window;
}

at::Tensor restride(const at::Tensor& contiguous, const Geometry& view) {
  const auto& [sizes, strides, offset] = view;
  DimOrder moving;
  c10::DimVector nested;
  c10::DimVector unexpanded = sizes;
  int64_t span = contiguous.numel();
  for (const int64_t dim : order_of(strides)) {
    if (strides[dim] == 0) unexpanded[dim] = 1;
    if (unexpanded[dim] == 1) continue;
    if (span % strides[dim] != 0 ||
        offset % span / strides[dim] + sizes[dim] > span / strides[dim] || sizes[dim] == 0) {
      return contiguous.as_strided(sizes, strides, contiguous.storage_offset() + offset);
    }
    moving.push_back(dim);
    nested.push_back(std::exchange(span, strides[dim]) / strides[dim]);
  }
  if (span > 1) nested.push_back(span);
  at::Tensor tensor = contiguous;
  if (tensor.sizes() != c10::IntArrayRef(nested)) tensor = tensor.view(nested);
  if (span > 1) tensor = tensor.select(-1, offset % span);
  for (int64_t i = 0; i < std::ssize(moving); ++i) {
    if (sizes[moving[i]] == nested[i]) continue;
    tensor = tensor.narrow(i, offset / strides[moving[i]] % nested[i], sizes[moving[i]]);
  }
  if (!std::is_sorted(moving.begin(), moving.end())) {
    DimOrder back = order_of(moving);
    std::reverse(back.begin(), back.end());
    tensor = tensor.permute(back);
  }
  if (tensor.dim() != std::ssize(sizes)) tensor = tensor.view(unexpanded);
  return unexpanded == sizes ? tensor : tensor.expand(sizes);
}

}  // namespace aliquot
