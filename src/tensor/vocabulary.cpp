// Vocabulary-parallel embedding and cross-entropy. The loss never all-gathers the logits.
#include <ATen/core/Reduction.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>

#include "tensor/rules.h"
#include "tensor/split_weights.h"

namespace aliquot {
namespace {

/// This rank's ids, if every rank's are one range.
std::optional<Range> own_ids(const Split& split, const TensorParallelGroup& tp_group) {
  if (std::ssize(split.runs) != tp_group.size()) return std::nullopt;
  return split.ranges(tp_group.rank()).front();
}

at::Tensor is_among(const at::Tensor& ids, Range range) {
  return (ids >= range.begin).logical_and(ids < range.end);
}

/// Other ranks' ids become 0. An invalid one stays out of range, so torch refuses it on every rank.
at::Tensor local_ids(const at::Tensor& ids, Range own, const at::Tensor& mine, int64_t total) {
  return (ids - own.begin)
      .masked_fill(mine.logical_not(), 0)
      .masked_fill(is_among(ids, {0, total}).logical_not(), total);
}

bool holds_ids(const at::Tensor& tensor) {
  return tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt;
}

/// Each row's cross-entropy. One all-gather of a few values a row, and no collective in backward.
at::Tensor row_losses(TensorParallelGroup& tp_group, const at::Tensor& logits,
                      const at::Tensor& targets, Range own, int64_t classes, double smoothing) {
  const at::Tensor mine = is_among(targets, own);
  const at::Tensor rows = at::arange(logits.size(0), targets.options());
  const at::Tensor picked = logits.index({rows, local_ids(targets, own, mine, classes)});
  // All of a rank's logits may be masked with minus infinity.
  const at::Tensor most = logits.detach().amax(1).clamp_min(std::numeric_limits<float>::lowest());
  std::vector<at::Tensor> values{most, (logits - most.unsqueeze(1)).exp_().sum(1),
                                 picked.masked_fill(mine.logical_not(), 0)};
  if (smoothing > 0) values.push_back(logits.sum(1));

  Split by_rank;
  for (int rank = 0; rank < tp_group.size(); ++rank) append_run(by_rank, {1, rank});
  const std::vector<at::Tensor> all =
      tp_group.join(at::stack(values).unsqueeze(0), by_rank).unbind(1);
  const at::Tensor each_most = all[0].detach();
  const at::Tensor top = each_most.amax(0);
  const at::Tensor log_sum = (all[1] * (each_most - top).exp()).sum(0).log();
  at::Tensor loss = log_sum + (top - all[2].sum(0));
  if (smoothing > 0) {
    const at::Tensor of_all_classes = log_sum + (top - all[3].sum(0) / classes);
    loss = loss * (1 - smoothing) + of_all_classes * smoothing;
  }
  return loss;
}

}  // namespace

bool split_embedding(SplitCall& call) {
  const at::Tensor weight = call.tensor(0);
  const std::optional<Split> split = call.split_of(weight);
  if (!split || weight.dim() != 2 || !holds_ids(call.tensor(1))) return false;
  if (call.given("sparse").toBool()) return false;
  const at::Tensor ids = whole_of(call.tensor(1));
  call.set(1, ids);
  if (split->dim == 1) {
    return call.fit(0, *split) &&
           call.finish({call.from_local(call.run(), stretched(*split, ids.dim()))});
  }
  const std::optional<Range> own = own_ids(*split, call.tp_group());
  if (!own || call.given("scale_grad_by_freq").toBool() || !call.fit(0, *split)) return false;
  if (const auto found = SplitWeight::find(weight)) call.tp_group().mark_head(found->parameter);
  const at::Tensor mine = is_among(ids, *own);
  const int64_t padding = call.given("padding_idx").toInt();
  call.set(1, local_ids(ids, *own, mine, weight.size(0)));
  call.set(2, padding >= own->begin && padding < own->end ? padding - own->begin : -1);
  const at::Tensor rows = call.run();
  return call.finish({call.tp_group().sum(rows.masked_fill(mine.logical_not().unsqueeze(-1), 0))});
}

bool split_renorm(SplitCall& call) {
  const at::Tensor weight = call.tensor(0);
  const std::optional<Split> split = call.split_of(weight);
  const std::optional<SplitWeight> found = SplitWeight::find(weight);
  if (!split || split->dim != 0 || !found || !holds_ids(call.tensor(1))) return false;
  const std::optional<Range> own = own_ids(*split, call.tp_group());
  if (!own || !call.fit(0, *split)) return false;
  const at::Tensor ids = whole_of(call.tensor(1));
  call.set(1, ids.masked_select(is_among(ids, *own)) - own->begin);
  call.run();
  found->note_write();
  return call.finish({weight});
}

bool split_cross_entropy(SplitCall& call) {
  const at::Tensor input = call.tensor(0);
  const std::optional<Split> split = call.split_of(input);
  if (!split || split->dim != 1 || !input.is_floating_point()) return false;
  const std::optional<Range> own = own_ids(*split, call.tp_group());
  const int64_t classes = input.size(1);
  const double smoothing = call.given("label_smoothing").toDouble();
  c10::DimVector shape(input.sizes());
  shape.erase(shape.begin() + 1);
  const at::Tensor weights = whole_of(call.tensor(2));
  if (!own || call.tensor(1).scalar_type() != at::kLong ||
      call.tensor(1).sizes() != c10::IntArrayRef(shape) || smoothing < 0 || smoothing > 1 ||
      (weights.defined() && (smoothing > 0 || weights.requires_grad() ||
                             weights.sizes() != c10::IntArrayRef(classes)))) {
    return false;
  }
  const at::ScalarType exact = at::promote_types(input.scalar_type(), at::kFloat);
  const bool stays_exact = call.original().keys.has_any(c10::autocast_dispatch_keyset) ||
                           (weights.defined() && weights.dtype() != input.dtype());
  const at::Tensor logits = call.fit(input, *split).movedim(1, -1).reshape({-1, own->size()});
  at::Tensor targets = whole_of(call.tensor(1)).reshape(-1);
  const at::Tensor ignored = targets == call.given("ignore_index").toInt();
  targets = targets.masked_fill(ignored, 0);

  at::Tensor loss =
      row_losses(call.tp_group(), logits.to(exact), targets, *own, classes, smoothing);
  at::Tensor shares = ignored.logical_not().to(exact);
  if (weights.defined()) {
    shares = shares * weights.index_select(0, targets).to(exact);
    loss = loss * shares;
  }
  const int64_t reduction = call.given("reduction").toInt();
  loss = loss.masked_fill(ignored, 0);
  loss = reduction == at::Reduction::None ? loss.view(shape) : loss.sum();
  if (reduction == at::Reduction::Mean) loss = loss / shares.sum();
  return call.finish({stays_exact ? loss : loss.to(input.scalar_type())});
}

}  // namespace aliquot
