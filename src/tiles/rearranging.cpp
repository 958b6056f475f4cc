// Operators that only move elements: rolls and shuffles.
#include <ATen/WrapDimUtils.h>

#include "tiles/joins.h"
#include "tiles/rules.h"

namespace aliquot::tiles {
namespace {

NodePtr rolled(const NodePtr& node, int64_t dim, int64_t shift) {
  const int64_t size = node->sizes[dim];
  const int64_t cut = (size - shift % size) % size;
  if (cut == 0) return node;
  return concatenate({narrow(node, dim, {cut, size}), narrow(node, dim, {0, cut})}, dim);
}

Results roll(const RuleCall& call, const NodePtr& self) {
  const Shape shifts = call.ints("shifts", 1);
  const bool flat = call.ints("dims", 1).empty();
  const Shape dims = flat ? Shape{0} : call.ints("dims", 1);
  if (shifts.size() != dims.size()) return std::nullopt;
  NodePtr node = flat ? reshape(self, {c10::multiply_integers(self->sizes)}) : self;
  // Torch lays the result out otherwise after a shift that moves nothing.
  Shape moves;
  for (size_t i = 0; i < dims.size(); ++i) {
    const NodePtr next = rolled(node, at::maybe_wrap_dim(dims[i], node->dim()), shifts[i]);
    moves.push_back(std::exchange(node, next) == next ? 0 : 1);
  }
  const at::Tensor small = miniature(call.tensor("self"), 0).roll(moves, call.ints("dims", 1));
  return call.give(reshape(node, self->sizes), strides_like(self->sizes, small));
}

}  // namespace

Results rearranging(const RuleCall& call) {
  const at::Tensor self = call.tensor("self");
  if (self.numel() == 0 || self.dim() == 0) return std::nullopt;
  if (call.name() == "roll") return roll(call, node_of(self));
  const int64_t factor = call.arguments[1].toInt();
  if (self.dim() < 3 || factor < 1) return std::nullopt;
  const int64_t channels = self.size(-3);
  const int64_t height = self.size(-2);
  const int64_t width = self.size(-1);
  const int64_t samples = self.numel() / (channels * height * width);
  const bool shuffles = call.name() == "pixel_shuffle";
  if (shuffles ? channels % (factor * factor) != 0 : height % factor != 0 || width % factor != 0)
    return std::nullopt;
  const Shape split =
      shuffles ? Shape{samples, channels / factor / factor, factor, factor, height, width}
               : Shape{samples, channels, height / factor, factor, width / factor, factor};
  const NodePtr moved = permute(reshape(node_of(self), split),
                                shuffles ? Shape{0, 1, 4, 2, 5, 3} : Shape{0, 1, 3, 5, 2, 4});
  Shape sizes(self.sizes().slice(0, self.dim() - 3));
  sizes.append(shuffles ? Shape{split[1], height * factor, width * factor}
                        : Shape{channels * factor * factor, split[2], split[4]});
  return call.give(reshape(moved, sizes), suggested_strides(sizes, self));
}

}  // namespace aliquot::tiles
