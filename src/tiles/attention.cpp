#include "tiles/attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "tiles/rules.h"
#include "tiles/session.h"
#include "tiles/stored.h"

namespace aliquot::tiles {
namespace {

/// The tensors of a block's rows that backward holds at once, and of its scores.
constexpr int64_t kRowTensors = 6;
constexpr int64_t kScoreTensors = 3;
TileGrid grid_for(const Attention& attention, at::IntArrayRef sizes) {
  return {box_of(sizes), {attention.samples, sizes[1], attention.rows, sizes[3]}};
}

bool is_shared(const std::vector<NodePtr>& nodes) {
  return std::ranges::any_of(nodes,
                             [](const NodePtr& node) { return node && node->sharding.group; });
}

/// Calls `visit` with the blocks of `nodes` for each block of the rows in `all`.
void for_each_block(const Attention& attention, const std::vector<NodePtr>& nodes, Range samples,
                    Range all, const std::function<void(Range, const Tiles&)>& visit) {
  const Sweep sweep{{all},
                    [&](const Box& box) {
                      Regions regions;
                      for (const NodePtr& node : nodes)
                        regions.push_back({node, block_of(*node, samples, box[0])});
                      return regions;
                    },
                    [&](const Box&) { return attention.block_bytes() / 2; }};
  sweep.run(TileGrid(sweep.domain, {attention.rows}),
            [&](const Box& box, const Tiles& tiles) { visit(box[0], tiles); });
}

at::Tensor merge_blocks(const Attention& attention, const Box& box,
                        Tiles (AttentionBlock::*attend)() const) {
  AttentionBlock block{read(attention.query, block_of(*attention.query, box[0], box[2]))};
  Shape sizes = sizes_of(box);
  sizes[3] = attention.value->sizes[3];
  const OnlineSoftmax softmax(sizes, attention.options);
  const int64_t length = attention.key->sizes[2];
  const Range all{0, attention.causal ? std::min(length, box[2].end) : length};
  for_each_block(attention, {attention.key, attention.value}, box[0], all,
                 [&](Range keys, const Tiles& tiles) {
                   block.key = tiles[0];
                   block.value = tiles[1];
                   if (attention.mask_block(block, box[0], box[2], keys))
                     softmax.add((block.*attend)());
                 });
  return softmax.finish();
}

/// The output, with the log-sum-exp as one more column.
NodePtr attention_by_blocks(const Attention& attention) {
  const auto fill = [attention](const Box& box) {
    at::Tensor result = merge_blocks(attention, box, &AttentionBlock::forward);
    const bool swallowed = attention.mask && AttentionBlock::is_fused(attention.query->options) &&
                           result.select(3, -1).min().item<double>() < kSwallowingScore;
    return swallowed ? merge_blocks(attention, box, &AttentionBlock::forward_by_heads) : result;
  };
  Shape sizes = attention.query->sizes;
  sizes[3] = attention.value->sizes[3] + 1;
  StoredNode::Source source{{attention.query, attention.key, attention.value}, fill};
  if (attention.mask) source.inputs.push_back(attention.mask);
  return std::make_shared<StoredNode>(sizes, attention.options, grid_for(attention, sizes), source);
}

Results attention_forward(const RuleCall& call, const Attention& attention) {
  const at::Tensor query = call.tensor("query");
  const int64_t width = attention.value->sizes[3];
  const NodePtr both = is_shared({attention.query, attention.key, attention.value, attention.mask})
                           ? ring_attention(attention)
                           : attention_by_blocks(attention);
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
std::vector<NodePtr> gradients_by_blocks(const Attention& attention,
                                         std::vector<NodePtr> of_queries) {
  const Shape& sizes = attention.query->sizes;
  of_queries.insert(of_queries.begin(), attention.query);
  std::vector<std::shared_ptr<StoredNode>> gradients;
  for (const NodePtr& node : {attention.query, attention.key, attention.value}) {
    gradients.push_back(std::make_shared<StoredNode>(
        node->sizes, attention.options, grid_for(attention, node->sizes), StoredNode::Source()));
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
      for_each_block(attention, nodes, samples, all, [&](Range queries, const Tiles& tiles) {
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
  return {gradients.begin(), gradients.end()};
}

Results attention_backward(const RuleCall& call, const Attention& attention) {
  const Shape& sizes = attention.query->sizes;
  const at::Tensor saved = call.tensor("logsumexp");
  const NodePtr lse =
      narrow(reshape(node_of(saved), {sizes[0], sizes[1], saved.size(2), 1}), 2, {0, sizes[2]});
  const std::vector<NodePtr> of_queries{stored(node_of(call.tensor(0))), call.node("out"), lse};
  const bool shared =
      is_shared({attention.query, attention.key, attention.value, attention.mask}) ||
      is_shared(of_queries);
  torch::jit::Stack results;
  for (const NodePtr& gradient : shared ? ring_attention_backward(attention, of_queries)
                                        : gradients_by_blocks(attention, of_queries)) {
    results.emplace_back(tensor_of(cast(gradient, attention.query->type()),
                                   dense_strides(gradient->sizes, {0, 2, 1, 3})));
  }
  results.resize(call.op.schema().returns().size(), at::Tensor());
  return results;
}

}  // namespace

Attention::Attention(const RuleCall& call)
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

int64_t Attention::block_bytes() const {
  const int64_t score_heads = !AttentionBlock::is_fused(query->options) ? query->sizes[1]
                              : mask                                    ? mask->sizes[1]
                                                                        : 0;
  const int64_t width = (query->sizes[1] + key->sizes[1]) * value->sizes[3];
  return samples * rows * (kRowTensors * width + kScoreTensors * score_heads * rows) *
         static_cast<int64_t>(options.dtype().itemsize());
}

Box Attention::mask_box(Range of_samples, Range queries, Range keys) const {
  Box box{of_samples, {0, mask->sizes[1]}, queries, keys};
  for (size_t dim = 0; dim < box.size(); ++dim) {
    if (mask->sizes[dim] == 1) box[dim] = {0, 1};
  }
  return box;
}

bool Attention::mask_block(AttentionBlock& block, Range of_samples, Range queries,
                           Range keys) const {
  if (causal && keys.begin >= queries.end) return false;
  block.causal = causal && keys.begin == queries.begin;
  block.scale = scale;
  if (!mask) return true;
  block.mask = read(mask, mask_box(of_samples, queries, keys));
  // Asking an accelerator would make the host wait for it.
  return !block.mask.is_cpu() || block.mask.max().item<double>() != -HUGE_VAL;
}

// The two columns are each row's shift, and the sum of its shifted exponentials.
OnlineSoftmax::OnlineSoftmax(Shape sizes, at::TensorOptions options)
    : state(at::zeros({sizes[0], sizes[1], sizes[2], sizes[3] + 2}, options)) {
  state.select(3, -2).fill_(-HUGE_VAL);
}

void OnlineSoftmax::add(const Tiles& block) const {
  const at::Tensor shift = state.narrow(3, -2, 1);
  const at::Tensor sum = state.narrow(3, -1, 1);
  const at::Tensor most = shift.maximum(block[1]);
  const at::Tensor finite = most.masked_fill(most == -HUGE_VAL, 0);
  const at::Tensor added = (block[1] - finite).exp_().mul_(block[2]);
  sum.mul_((shift - finite).exp_()).add_(added);
  // Unless a row has seen no key, its sum is at least 1.
  state.slice(3, 0, -2).lerp_(block[0], added / sum.clamp_min(1));
  shift.copy_(most);
}

at::Tensor OnlineSoftmax::finish() const {
  const at::Tensor shift = state.narrow(3, -2, 1);
  shift.add_(state.narrow(3, -1, 1).log()).masked_fill_(shift == -HUGE_VAL, 0);
  return state.slice(3, 0, -1);
}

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
