// Fused attention, as square blocks of queries and keys whose results are merged as in
// an online softmax.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "tiles/attention_blocks.h"
#include "tiles/rules.h"
#include "tiles/session.h"
#include "tiles/stored.h"

namespace aliquot::tiles {
namespace {

/// The tensors of a block's rows that backward holds at once, and of its scores.
constexpr int64_t kRowTensors = 6;
constexpr int64_t kScoreTensors = 3;
/// Below this, the log-sum-exp of a row that is all masked is too coarse to merge blocks by.
constexpr double kSwallowingScore = -1e3;

/// A block of one of the operands: some samples, and some of its rows.
Box block_of(const Node& node, Range samples, Range rows) {
  return {samples, {0, node.sizes[1]}, rows, {0, node.sizes[3]}};
}

struct Attention {
  explicit Attention(const RuleCall& call)
      : query(stored(call.node("query"))),
        key(stored(call.node("key"))),
        value(stored(call.node("value"))),
        causal(call["is_causal"].toBool()),
        scale(call["scale"].toOptional<double>().value_or(
            1 / std::sqrt(static_cast<double>(query->sizes[3])))),
        options(query->options.dtype(math_type(query->type()))) {
    at::Tensor given = call.tensor(call["attn_mask"].isNone() ? "attn_bias" : "attn_mask");
    while (given.defined() && given.dim() < 4) given = given.unsqueeze(0);
    if (given.defined() && given.stride(1) == 0) given = given.narrow(1, 0, 1);
    if (given.defined()) mask = node_of(given);
    const int64_t most = Session::workspace().working_bytes();
    while (samples > 1 && block_bytes() > most) samples = ceil_div(samples, 2);
    while (rows > 1 && block_bytes() > most) rows = ceil_div(rows, 2);
  }

  int64_t block_bytes() const {
    const int64_t score_heads = !AttentionBlock::is_fused(query->options) ? query->sizes[1]
                                : mask                                    ? mask->sizes[1]
                                                                          : 0;
    const int64_t width = (query->sizes[1] + key->sizes[1]) * value->sizes[3];
    return samples * rows * (kRowTensors * width + kScoreTensors * score_heads * rows) *
           static_cast<int64_t>(options.dtype().itemsize());
  }

  TileGrid grid_for(at::IntArrayRef sizes) const {
    return {box_of(sizes), {samples, sizes[1], rows, sizes[3]}};
  }

  /// Sets a block's mask. False if none of its queries sees any of its keys.
  bool mask_block(AttentionBlock& block, Range of_samples, Range queries, Range keys) const {
    if (causal && keys.begin >= queries.end) return false;
    block.causal = causal && keys.begin == queries.begin;
    block.scale = scale;
    if (!mask) return true;
    Box box{of_samples, {0, mask->sizes[1]}, queries, keys};
    for (size_t dim = 0; dim < box.size(); ++dim) {
      if (mask->sizes[dim] == 1) box[dim] = {0, 1};
    }
    block.mask = read(mask, box);
    // Asking an accelerator would make the host wait for it.
    return !block.mask.is_cpu() || block.mask.max().item<double>() != -HUGE_VAL;
  }

  /// Calls `visit` with the blocks of `nodes` for each block of rows from `first` to before `end`.
  void for_each_block(const std::vector<NodePtr>& nodes, Range of_samples, Range all,
                      const std::function<void(Range, const Tiles&)>& visit) const {
    const Sweep sweep{{all},
                      [&](const Box& box) {
                        Regions regions;
                        for (const NodePtr& node : nodes)
                          regions.push_back({node, block_of(*node, of_samples, box[0])});
                        return regions;
                      },
                      [&](const Box&) { return block_bytes() / 2; }};
    sweep.run(TileGrid(sweep.domain, {rows}),
              [&](const Box& box, const Tiles& tiles) { visit(box[0], tiles); });
  }

  /// A block of the output, with the log-sum-exp as one more column.
  at::Tensor forward(const Box& box) const {
    at::Tensor result = merge(box, &AttentionBlock::forward);
    const bool swallowed = mask && AttentionBlock::is_fused(query->options) &&
                           result.select(3, -1).min().item<double>() < kSwallowingScore;
    return swallowed ? merge(box, &AttentionBlock::forward_by_heads) : result;
  }

  at::Tensor merge(const Box& box, Tiles (AttentionBlock::*attend)() const) const {
    AttentionBlock block{read(query, block_of(*query, box[0], box[2]))};
    Shape sizes = sizes_of(box);
    at::Tensor result = at::zeros(sizes, options);
    const at::Tensor output = result.narrow(3, 0, sizes[3] - 1);
    const at::Tensor shift = result.narrow(3, sizes[3] - 1, 1).fill_(-HUGE_VAL);
    at::Tensor sum = at::zeros(shift.sizes(), options);
    const Range all{0, causal ? std::min(key->sizes[2], box[2].end) : key->sizes[2]};
    for_each_block({key, value}, box[0], all, [&](Range keys, const Tiles& tiles) {
      block.key = tiles[0];
      block.value = tiles[1];
      if (!mask_block(block, box[0], box[2], keys)) return;
      const Tiles own = (block.*attend)();
      const at::Tensor most = shift.maximum(own[1]);
      const at::Tensor finite = most.masked_fill(most == -HUGE_VAL, 0);
      const at::Tensor added = (own[1] - finite).exp_().mul_(own[2]);
      sum.mul_((shift - finite).exp_()).add_(added);
      // Unless a row has seen no key, its sum is at least 1.
      output.lerp_(own[0], added / sum.clamp_min(1));
      shift.copy_(most);
    });
    shift.add_(sum.log_()).masked_fill_(shift == -HUGE_VAL, 0);
    return result;
  }

  NodePtr query;
  NodePtr key;
  NodePtr value;
  NodePtr mask;
  bool causal;
  double scale;
  at::TensorOptions options;
  /// Of a block.
  int64_t samples = query->sizes[0];
  int64_t rows = std::max(query->sizes[2], key->sizes[2]);
};

Results attention_forward(const RuleCall& call, const Attention& attention) {
  const at::Tensor query = call.tensor("query");
  const int64_t width = attention.value->sizes[3];
  Shape sizes(query.sizes());
  sizes[3] = width + 1;
  StoredNode::Source source{{attention.query, attention.key, attention.value},
                            [attention](const Box& box) { return attention.forward(box); }};
  if (attention.mask) source.inputs.push_back(attention.mask);
  const NodePtr both =
      std::make_shared<StoredNode>(sizes, attention.options, attention.grid_for(sizes), source);
  const NodePtr output = cast(narrow(both, 3, {0, width}), query.scalar_type());
  torch::jit::Stack results{
      tensor_of(output, call.name().find("efficient") == std::string_view::npos
                            ? strides_like(output->sizes, query)
                            : dense_strides(output->sizes, {0, 2, 1, 3})),
      tensor_of(reshape(narrow(both, 3, {width, width + 1}), query.sizes().slice(0, 3)))};
  // An accelerator's kernels give more, for their own backward, which a tiled output never reaches.
  for (const c10::Argument& more : std::span(call.op.schema().returns()).subspan(2)) {
    if (more.type()->kind() == c10::TypeKind::TensorType) {
      results.emplace_back(at::empty({0}, query.options()));
    } else {
      results.emplace_back(more.name() == "max_q" ? query.size(2) : attention.key->sizes[2]);
    }
  }
  return results;
}

// One pass over the pairs of blocks gives all three gradients: those of a block of keys are added
// up in memory, and those of the queries in their pages.
Results attention_backward(const RuleCall& call, const Attention& attention) {
  const Shape& sizes = attention.query->sizes;
  const at::Tensor saved = call.tensor("logsumexp");
  const NodePtr lse =
      narrow(reshape(node_of(saved), {sizes[0], sizes[1], saved.size(2), 1}), 2, {0, sizes[2]});
  const std::vector<NodePtr> of_queries{attention.query, stored(node_of(call.tensor(0))),
                                        call.node("out"), lse};
  std::vector<std::shared_ptr<StoredNode>> gradients;
  for (const NodePtr& node : {attention.query, attention.key, attention.value}) {
    gradients.push_back(std::make_shared<StoredNode>(
        node->sizes, attention.options, attention.grid_for(node->sizes), StoredNode::Source()));
  }
  for (const Range samples : split({0, sizes[0]}, attention.samples)) {
    const auto zeros_for = [&](size_t which, Range rows) {
      return at::zeros(sizes_of(block_of(*gradients[which], samples, rows)), attention.options);
    };
    const auto write = [&](size_t which, Range rows, const at::Tensor& values) {
      gradients[which]->write(block_of(*gradients[which], samples, rows), values);
    };
    for (const Range keys : split({0, attention.key->sizes[2]}, attention.rows)) {
      AttentionBlock block{{},
                           read(attention.key, block_of(*attention.key, samples, keys)),
                           read(attention.value, block_of(*attention.value, samples, keys))};
      const Tiles totals{zeros_for(1, keys), zeros_for(2, keys)};
      std::vector<NodePtr> nodes = of_queries;
      if (keys.begin > 0) nodes.push_back(gradients[0]);
      const Range all{attention.causal ? std::min(keys.begin, sizes[2]) : 0, sizes[2]};
      attention.for_each_block(nodes, samples, all, [&](Range queries, const Tiles& tiles) {
        block.query = tiles[0];
        if (!attention.mask_block(block, samples, queries, keys)) {
          if (keys.begin == 0) write(0, queries, zeros_for(0, queries));
          return;
        }
        const Tiles own = block.backward(tiles[1], tiles[2], tiles[3]);
        write(0, queries, keys.begin == 0 ? own[0] : own[0].add_(tiles[4]));
        totals[0].add_(own[1]);
        totals[1].add_(own[2]);
      });
      write(1, keys, totals[0]);
      write(2, keys, totals[1]);
    }
  }
  torch::jit::Stack results;
  for (const std::shared_ptr<StoredNode>& gradient : gradients) {
    results.emplace_back(tensor_of(cast(gradient, attention.query->type()),
                                   dense_strides(gradient->sizes, {0, 2, 1, 3})));
  }
  results.resize(call.op.schema().returns().size(), at::Tensor());
  return results;
}

}  // namespace

Results attention(const RuleCall& call) {
  const at::Tensor query = call.tensor("query");
  const at::Tensor bias = call.tensor("attn_bias");
  // CUDA's flash kernel aligns a causal mask with the last key, and the others with the first.
  const bool from_the_end =
      !query.is_cpu() && call.name().find("flash") != std::string_view::npos &&
      call["is_causal"].toBool() && query.size(-2) != call.tensor("key").size(-2);
  if (call["dropout_p"].toDouble() != 0 || (bias.defined() && bias.requires_grad()) ||
      from_the_end || query.dim() != 4 || query.numel() == 0 || call.tensor("key").numel() == 0 ||
      call.tensor("key").size(0) != query.size(0) || !call.op.schema().overload_name().empty()) {
    return std::nullopt;
  }
  return (call.is_backward() ? attention_backward : attention_forward)(call, Attention(call));
}

}  // namespace aliquot::tiles
