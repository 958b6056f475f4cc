#include "tiles/views.h"

#include <ATen/ops/empty_strided.h>

#include <numeric>

#include "tiles/session.h"

namespace aliquot::tiles {
namespace {

/// Finds a view's elements in the node that its storage holds. A position in the storage is a
/// number whose digits are the node's indices, and a step along the view adds to those digits.
class ViewMap {
 public:
  ViewMap(const Contents& contents, Geometry view, int64_t tile_bytes)
      : sizes_(contents.node->sizes),
        strides_(contents.strides),
        view_(std::move(view)),
        most_wasted_(tile_bytes / 4 /
                     static_cast<int64_t>(contents.node->options.dtype().itemsize())) {
    for (const int64_t dim : memory_order(strides_)) {
      if (sizes_[dim] > 1) order_.push_back(dim);
    }
    for (const int64_t stride : view_.strides) steps_.push_back(digits(stride));
  }

  /// A box of the view, and the box of the node that holds its elements.
  struct Piece {
    Box box;
    Box source;
    /// The node's indices of the piece's first element.
    Shape first;
    /// The node's dimensions from which the piece carries into the next outer one.
    Dims carries;
  };

  /// Cuts `box` until no piece's source is much larger than the piece.
  void find_pieces(const Box& box, std::vector<Piece>& pieces) const {
    Piece piece = locate(box);
    int64_t distinct = 1;
    std::optional<size_t> outer;
    for (size_t dim = 0; dim < box.size(); ++dim) {
      if (view_.strides[dim] == 0 || box[dim].size() == 1) continue;
      distinct *= box[dim].size();
      if (!outer || view_.strides[dim] > view_.strides[*outer]) outer = dim;
    }
    if (!outer || volume(piece.source) <= 2 * distinct + most_wasted_)
      return pieces.push_back(std::move(piece));
    const auto [dim, cut] = choose_cut(piece, *outer);
    for (const Range half : {Range{box[dim].begin, cut}, Range{cut, box[dim].end}}) {
      piece.box[dim] = half;
      find_pieces(piece.box, pieces);
    }
  }

  /// The piece's elements, from a `tile` that holds its source.
  at::Tensor extract(const Piece& piece, at::Tensor tile) const {
    for (size_t i = 1; i < order_.size(); ++i) {
      const int64_t dim = order_[i];
      if (!piece.carries[dim] || tile.stride(order_[i - 1]) == tile.stride(dim) * sizes_[dim])
        continue;
      const Shape dense = dense_strides(tile.sizes(), memory_order(strides_));
      tile = at::empty_strided(tile.sizes(), dense, tile.options()).copy_(tile);
    }
    const auto distance = [&](const Shape& indices) {
      return std::inner_product(indices.begin(), indices.end(), tile.strides().begin(), int64_t{0});
    };
    Shape strides;
    for (const Shape& step : steps_) strides.push_back(distance(step));
    Shape first = piece.first;
    for (size_t dim = 0; dim < first.size(); ++dim) first[dim] -= piece.source[dim].begin;
    return tile.as_strided(sizes_of(piece.box), strides, tile.storage_offset() + distance(first));
  }

  Shape digits(int64_t position) const {
    Shape indices(sizes_.size());
    for (const int64_t dim : order_) {
      indices[dim] = position / strides_[dim];
      position %= strides_[dim];
    }
    return indices;
  }

 private:
  int64_t position_of(const Box& box) const {
    int64_t position = view_.offset;
    for (size_t dim = 0; dim < box.size(); ++dim) position += box[dim].begin * view_.strides[dim];
    return position;
  }

  Piece locate(const Box& box) const {
    Piece piece{box, box_of(sizes_), digits(position_of(box)), {}};
    int64_t carry = 0;
    for (size_t place = order_.size(); place-- > 0;) {
      const int64_t dim = order_[place];
      int64_t last = piece.first[dim] + carry;
      for (size_t own = 0; own < box.size(); ++own)
        last += (box[own].size() - 1) * steps_[own][dim];
      carry = last / sizes_[dim];
      piece.carries[dim] = carry > 0;
      if (carry == 0) piece.source[dim] = {piece.first[dim], last + 1};
    }
    return piece;
  }

  /// A dimension of the view and an index in it. It is that with the largest stride among those
  /// that leave gaps, and where the piece carries, the index at which it does.
  std::pair<size_t, int64_t> choose_cut(const Piece& piece, size_t outer) const {
    const Range range = piece.box[outer];
    const int64_t middle = range.begin + range.size() / 2;
    for (const int64_t dim : order_) {
      if (!piece.carries[dim]) continue;
      const int64_t period = strides_[dim] * sizes_[dim];
      const int64_t steps =
          ceil_div(period - position_of(piece.box) % period, view_.strides[outer]);
      if (view_.strides[outer] < period && steps < range.size())
        return {outer, range.begin + steps};
      break;
    }
    return {outer, middle};
  }

  Shape sizes_;
  Shape strides_;
  Geometry view_;
  int64_t most_wasted_;
  /// The node's dimensions of more than one element, from the outermost.
  Shape order_;
  /// By dimension of the view: the digits of its stride.
  std::vector<Shape> steps_;
};

/// A view as evenly spaced indices along each dimension of some contents.
struct Lattice {
  Shape start;
  Shape step;
  Shape count;
  /// By dimension of the contents: the view's stride along it.
  Shape view_dim;
};

std::optional<Lattice> lattice_in(const Contents& contents, const Geometry& view) {
  const ViewMap map(contents, view, 0);
  const size_t dims = contents.strides.size();
  Lattice lattice{map.digits(view.offset), Shape(dims, 1), Shape(dims, 1), Shape(dims, -1)};
  for (size_t own = 0; own < view.sizes.size(); ++own) {
    if (view.sizes[own] == 1) continue;
    const Shape digits = map.digits(view.strides[own]);
    if (std::ranges::count(digits, 0) + 1 != std::ssize(digits)) return std::nullopt;
    const size_t dim = std::ranges::max_element(digits) - digits.begin();
    const int64_t last = lattice.start[dim] + (view.sizes[own] - 1) * digits[dim];
    if (lattice.view_dim[dim] >= 0 || last >= contents.node->sizes[dim]) return std::nullopt;
    lattice.view_dim[dim] = static_cast<int64_t>(own);
    lattice.step[dim] = digits[dim];
    lattice.count[dim] = view.sizes[own];
  }
  return lattice;
}

/// The contents with one dimension for each stride of `view`, where the strides allow that.
Contents reshaped_for(const Contents& contents, const Geometry& view) {
  Shape sizes;
  int64_t outer = c10::multiply_integers(contents.node->sizes);
  for (const int64_t dim : memory_order(view.strides)) {
    if (view.sizes[dim] == 1) continue;
    const int64_t inner = std::gcd(outer, view.strides[dim]);
    sizes.push_back(std::exchange(outer, inner) / inner);
  }
  sizes.push_back(outer);
  const Shape strides = row_major_strides(sizes);
  return {strided(contents, {sizes, strides}), strides};
}

NodePtr overlay(const NodePtr& base, const Lattice& lattice, const NodePtr& values) {
  const Shape dense = row_major_strides(values->sizes);
  Shape strides;
  for (const int64_t dim : lattice.view_dim) strides.push_back(dim < 0 ? 0 : dense[dim]);
  const NodePtr aligned = strided({values, dense}, {lattice.count, strides});
  const auto inside = [lattice](const Box& box) {
    Box found;
    for (size_t dim = 0; dim < box.size(); ++dim) {
      const Range from_start = box[dim].shifted(-lattice.start[dim]);
      found.push_back(
          intersect({0, lattice.count[dim]}, {ceil_div(from_start.begin, lattice.step[dim]),
                                              ceil_div(from_start.end, lattice.step[dim])}));
    }
    return found;
  };
  const auto regions = [=](const Box& box) {
    const Box part = inside(box);
    if (volume(part) == 0) return Regions{{base, box}};
    if (volume(part) == volume(box)) return Regions{{aligned, part}};
    return Regions{{base, box}, {aligned, part}};
  };
  const auto kernel = [=](const Box& box, const Tiles& tiles) {
    if (tiles.size() == 1) return tiles[0];
    const Shape sizes = sizes_of(box);
    at::Tensor result = at::empty_strided(sizes, strides_like(sizes, tiles[1]), base->options);
    at::Tensor target = result.copy_(tiles[0]);
    const Box part = inside(box);
    for (int64_t dim = 0; dim < std::ssize(box); ++dim) {
      const int64_t step = lattice.step[dim];
      const int64_t first = lattice.start[dim] + part[dim].begin * step - box[dim].begin;
      target = target.slice(dim, first, first + (part[dim].size() - 1) * step + 1, step);
    }
    target.copy_(tiles[1]);
    return result;
  };
  return lazy(base->sizes, base->options, {{base, aligned}, regions, kernel});
}

NodePtr row_major_view(const NodePtr& node, const Geometry& view) {
  return strided({node, row_major_strides(node->sizes)}, view);
}

}  // namespace

NodePtr strided(const Contents& contents, const Geometry& view) {
  NodePtr node = contents.node;
  bool same = view.sizes == node->sizes && view.offset == 0;
  for (size_t dim = 0; same && dim < view.sizes.size(); ++dim)
    same = view.sizes[dim] == 1 || view.strides[dim] == contents.strides[dim];
  if (same) return node;
  // What is read in vain of another rank's part would have to be sent.
  const auto map = std::make_shared<ViewMap>(
      contents, view, node->sharding.remote ? 0 : Session::workspace().tile_bytes);
  Sharding sharding = sharding_of_view(*node, contents.strides, view);
  if (node->sharding.term) sharding.term = strided({node->sharding.term, contents.strides}, view);
  const auto regions = [map, node](const Box& box) {
    std::vector<ViewMap::Piece> pieces;
    map->find_pieces(box, pieces);
    Regions found;
    for (const ViewMap::Piece& piece : pieces) found.push_back({node, piece.source});
    return found;
  };
  const auto kernel = [map](const Box& box, const Tiles& tiles) {
    std::vector<ViewMap::Piece> pieces;
    map->find_pieces(box, pieces);
    if (pieces.size() == 1) return map->extract(pieces[0], tiles[0]);
    at::Tensor result = tiles[0].new_empty(sizes_of(box));
    for (size_t i = 0; i < pieces.size(); ++i)
      crop(result, box, pieces[i].box).copy_(map->extract(pieces[i], tiles[i]));
    return result;
  };
  return lazy(view.sizes, node->options,
              {.inputs = {node},
               .regions = regions,
               .kernel = kernel,
               .is_view = true,
               .sharding = std::move(sharding)});
}

std::optional<Contents> overwritten(const Contents& contents, const Geometry& view,
                                    const NodePtr& values) {
  if (c10::multiply_integers(view.sizes) == c10::multiply_integers(contents.node->sizes)) {
    const Shape dense = dense_strides(view.sizes, memory_order(view.strides));
    bool covers = view.offset == 0;
    for (size_t dim = 0; dim < dense.size(); ++dim)
      covers = covers && (view.sizes[dim] == 1 || view.strides[dim] == dense[dim]);
    if (covers) return Contents{values, dense};
  }
  for (const Contents& base : {contents, reshaped_for(contents, view)}) {
    if (const std::optional<Lattice> lattice = lattice_in(base, view))
      return Contents{overlay(base.node, *lattice, values), base.strides};
  }
  return std::nullopt;
}

std::optional<Contents> reinterpreted(const Contents& contents, at::ScalarType type) {
  if (type == contents.node->type()) return contents;
  const auto had = static_cast<int64_t>(contents.node->options.dtype().itemsize());
  const auto has = static_cast<int64_t>(c10::elementSize(type));
  // In the order of memory, with a last dimension of the elements that make one of the larger type.
  Shape sizes;
  for (const int64_t dim : memory_order(contents.strides)) {
    if (contents.node->sizes[dim] > 1) sizes.push_back(contents.node->sizes[dim]);
  }
  const int64_t joined = std::max<int64_t>(has / had, 1);
  if (sizes.empty() || sizes.back() % joined != 0) return std::nullopt;
  sizes.back() /= joined;
  sizes.push_back(joined);
  const NodePtr source = strided(contents, {sizes, row_major_strides(sizes)});
  sizes.back() = std::max<int64_t>(had / has, 1);
  const Dims last = Dims().set(sizes.size() - 1);
  Recipe recipe = reading({broadcast(source, sizes, last)});
  recipe.whole = last;
  recipe.kernel = [type](const Box& box, const Tiles& in) {
    return in[0].new_empty(in[0].sizes()).copy_(in[0]).flatten().view(type).view(sizes_of(box));
  };
  return Contents{lazy(sizes, source->options.dtype(type), std::move(recipe)),
                  row_major_strides(sizes)};
}

NodePtr reshape(const NodePtr& node, at::IntArrayRef sizes) {
  return row_major_view(node, {Shape(sizes), row_major_strides(sizes)});
}

NodePtr permute(const NodePtr& node, at::IntArrayRef dims) {
  const Shape dense = row_major_strides(node->sizes);
  Geometry view;
  for (const int64_t dim : dims) {
    view.sizes.push_back(node->sizes[dim]);
    view.strides.push_back(dense[dim]);
  }
  return row_major_view(node, view);
}

NodePtr expand(const NodePtr& node, at::IntArrayRef sizes) {
  Shape strides = row_major_strides(node->sizes);
  for (size_t dim = 0; dim < strides.size(); ++dim) strides[dim] *= node->sizes[dim] == 1 ? 0 : 1;
  strides.insert(strides.begin(), sizes.size() - strides.size(), 0);
  return row_major_view(node, {Shape(sizes), strides});
}

NodePtr narrow(const NodePtr& node, int64_t dim, Range range) {
  Geometry view{node->sizes, row_major_strides(node->sizes)};
  view.sizes[dim] = range.size();
  view.offset = range.begin * view.strides[dim];
  return row_major_view(node, view);
}

Shape inverse(at::IntArrayRef dims) {
  Shape undone(dims.size());
  for (int64_t dim = 0; dim < std::ssize(dims); ++dim) undone[dims[dim]] = dim;
  return undone;
}

}  // namespace aliquot::tiles
