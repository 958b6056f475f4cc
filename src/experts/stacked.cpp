// Experts that are slices of their module's parameters, as in Transformers.

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "base/error.h"
#include "dispatch/pass_context.h"
#include "experts/parallel.h"
#include "experts/shared_tokens.h"
#include "experts/weighted_sum.h"
#include "internals/keys.h"
#include "internals/tensors.h"
#include "tensor/tp_group.h"

namespace aliquot {
namespace {

/// By expert, or nothing if some number is no expert's, as a masked token's may be.
std::optional<std::vector<int64_t>> count_tokens(const at::Tensor& numbers, int experts) {
  std::vector<int64_t> counts(experts);
  for (const int64_t number : std::span(numbers.const_data_ptr<int64_t>(), numbers.numel())) {
    if (number < 0 || number >= experts) return std::nullopt;
    ++counts[number];
  }
  return counts;
}

/// Whether the running backward pass is to add to the leaf's `.grad`.
bool is_accumulated(const at::Tensor& leaf) {
  const auto& chosen = *torch::autograd::get_current_graph_task_exec_info();
  const auto found = chosen.find(try_get_grad_accumulator(leaf).get());
  if (found != chosen.end() && found->second.captures_)
    fail(
        "torch.autograd.grad cannot give the gradient of stacked experts; call backward() and read "
        ".grad, or leave experts= out");
  return chosen.empty() || (found != chosen.end() && found->second.needed_);
}

at::Tensor inverse_of(const at::Tensor& order) {
  return order.argsort();
}

}  // namespace

at::Tensor ExpertParallel::run_stacked(int module, const Routed& routed, const RunStacked& run,
                                       const std::string& state) {
  const auto& [tokens, experts, weights] = routed;
  const auto body = [&]() -> TensorList {
    const std::string terms =
        concat(state, routed.tokens.dtype(), routed.weights.dtype(), routed.tokens.size(-1));
    if (!is_weighted_sum(module, routed, run, terms)) return {run({}, {}, routed)};
    const auto as_rows = [](const at::Tensor& each) { return each.flatten(0, -2); };
    SharedTokens shared(as_rows(routed.tokens));
    if (!shared.is_split()) shared = SharedTokens(as_rows(routed.weights));
    // A home would round each rank's copy of one token differently.
    if (shares_samples_ && !shared.is_split()) return {run({}, {}, routed)};
    const Routed rows{shared.take(as_rows(routed.tokens)), shared.take(as_rows(routed.experts)),
                      shared.take(as_rows(routed.weights))};
    at::Tensor result = dispatch_and_combine(module, rows, run, terms);
    if (!result.defined() && !shared.is_split()) return {run({}, {}, routed)};
    if (!result.defined()) result = run({}, {}, rows);
    return {shared.give_back(result).view(routed.tokens.sizes())};
  };
  if (tokens.dim() < 2 || experts.sizes() != weights.sizes() || experts.dim() != tokens.dim() ||
      experts.sizes().slice(0, tokens.dim() - 1) != tokens.sizes().slice(0, tokens.dim() - 1)) {
    fail("'", modules_[module].name, "' was given tokens of shape ", tokens.sizes(),
         ", experts' numbers of ", experts.sizes(), " and weights of ", weights.sizes(),
         "; all must have one row for each token, and the last two one column for each of its "
         "experts");
  }
  return as_one_operator(module, {tokens, experts, weights}, body).front();
}

bool ExpertParallel::is_weighted_sum(int module, const Routed& routed, const RunStacked& run,
                                     const std::string& terms) {
  std::string key;
  {
    const at::NoGradGuard as_in_the_trial;
    key = terms + modes();
  }
  if (const auto known = tried_.find(module); known != tried_.end() && known->second.first == key)
    return known->second.second;
  const ExpertModule& stack = modules_[module];
  const int64_t first =
      std::min<int64_t>(experts_at(rank(), stack.count, size()).begin, stack.count - 1);
  const Range expert{first, first + 1};
  const auto run_one = [&](const at::Tensor& tokens, const at::Tensor& weights) {
    return run(expert,
               transformed(stack.parameters, [&](int each) { return slice_of(each, expert); }),
               {tokens, weights.new_zeros(weights.sizes(), at::kLong), weights});
  };
  const std::optional<bool> scales = scales_by_weights(run_one, routed.tokens, routed.weights);
  if (scales == false && !tried_.contains(module) && rank() == 0) {
    notice(concat("the weights of '", stack.name,
                  "' travel in place of its tokens, as it draws random numbers, or does not give "
                  "each token's weighted sum in the tokens' dtype"));
  }
  if (scales) tried_[module] = {key, *scales};
  return scales.value_or(true);
}

at::Tensor ExpertParallel::dispatch_and_combine(int module, const Routed& rows,
                                                const RunStacked& run,
                                                const std::string& terms) const {
  const int count = modules_[module].count;
  const int64_t width = rows.tokens.size(1);
  const int64_t choices = rows.experts.size(1);
  const at::Tensor numbers = ordinary(rows.experts.to(at::kCPU, at::kLong).contiguous()).view({-1});
  const std::optional<std::vector<int64_t>> counts = count_tokens(numbers, count);
  const std::vector<Arrival> all =
      meet(module, {counts ? terms : "", counts.value_or(std::vector<int64_t>()),
                    is_recorded(rows.tokens), is_recorded(rows.weights)});
  if (all.empty()) return {};

  TokenDispatcher::Counts sent(size(), std::vector<int64_t>(size()));
  std::vector<int64_t> arriving;
  for (int from = 0; from < size(); ++from) {
    for (int expert = 0; expert < count; ++expert) {
      const int home = home_of_expert(expert, count, size());
      sent[from][home] += all[from].counts[expert];
      if (home == rank()) arriving.insert(arriving.end(), all[from].counts[expert], expert);
    }
  }
  TokenDispatcher::Counts elements = sent;
  for (std::vector<int64_t>& row : elements) {
    for (int64_t& each : row) each *= width;
  }
  const bool of_tokens = std::ranges::any_of(all, &Arrival::tokens_need_gradients);
  const bool of_weights = std::ranges::any_of(all, &Arrival::weights_need_gradients);

  TokenDispatcher dispatcher = dispatcher_for(module);
  const at::Tensor order = numbers.argsort(/*stable=*/true).to(device_);
  const at::Tensor tokens = rows.tokens.unsqueeze(1).expand({-1, choices, -1}).reshape({-1, width});
  const Routed own{
      dispatcher.all_to_all(tokens.index_select(0, order), elements, of_tokens).view({-1, width}),
      at::tensor(arriving, at::kLong),
      dispatcher.all_to_all(rows.weights.reshape({-1}).index_select(0, order), sent, of_weights)
          .view({-1, 1})};
  const at::Tensor results =
      dispatcher.all_to_all(run_own(module, own, run), TokenDispatcher::reversed(elements),
                            of_tokens || of_weights || trains(module));
  const at::Tensor total = results.view({-1, width})
                               .index_select(0, inverse_of(order))
                               .view({rows.tokens.size(0), choices, width})
                               .sum(1, false, results.scalar_type());
  return finish(module, dispatcher, {total}).front();
}

at::Tensor ExpertParallel::run_own(int module, const Routed& rows, const RunStacked& run) const {
  const ExpertModule& stack = modules_[module];
  if (rows.tokens.size(0) == 0) return rows.tokens;

  const auto run_some = [&](Range experts, const at::Tensor& places) {
    const auto picked = [&](const at::Tensor& all) {
      return places.defined() ? all.index_select(0, places.to(all.device())) : all;
    };
    const Routed some{picked(rows.tokens),
                      (picked(rows.experts) - experts.begin).to(device_).unsqueeze(1),
                      picked(rows.weights)};
    const at::Tensor result =
        run(experts,
            transformed(stack.parameters, [&](int each) { return slice_of(each, experts); }), some);
    if (result.sizes() != some.tokens.sizes()) {
      fail("'", stack.name, "' gave a result of shape ", result.sizes(), " for tokens of ",
           some.tokens.sizes(), "; experts= needs stacked experts to keep that shape");
    }
    return result.to(rows.tokens.scalar_type());
  };
  const Range own = experts_at(rank(), stack.count, size());
  Shards& shards = params()->shards();
  const Layout::Parameter& first = shards.layout().parameters()[stack.parameters.front()];
  const int64_t each = first.numel() / stack.count;
  if (shards.store().is_at_hand(first.unit,
                                Range{own.begin * each, own.end * each}.shifted(first.range.begin)))
    return run_some(own, {});

  // Only the experts that have tokens are fetched, about a unit at a time.
  const int64_t most =
      std::max<int64_t>(shards.layout().unit_bytes() / (each * first.element_bytes), 1);
  const std::vector<int64_t> counts = count_tokens(rows.experts, stack.count).value();
  const at::Tensor order = rows.experts.argsort(/*stable=*/true);
  TensorList results;
  int64_t done = 0;
  for (Range next{own.begin, own.begin}; next.end < own.end;) {
    next.begin = next.end;
    int64_t tokens = 0;
    while (next.end < own.end && next.size() < most && counts[next.end] > 0)
      tokens += counts[next.end++];
    if (tokens == 0) ++next.end;
    if (tokens > 0) results.push_back(run_some(next, order.narrow(0, done, tokens)));
    done += tokens;
  }
  return at::cat(results).index_select(0, inverse_of(order).to(device_));
}

at::Tensor ExpertParallel::slice_of(int parameter, Range experts) const {
  const at::Tensor& whole = params()->weights().user_tensor(parameter);
  if (!is_recorded(whole)) return whole.narrow(0, experts.begin, experts.size());
  at::Tensor slice = new_alias(without_history(whole).narrow(0, experts.begin, experts.size()));
  const Range elements{experts.begin * whole.stride(0), experts.end * whole.stride(0)};
  const auto backward = [self = shared_from_this(), parameter, elements](const TensorList& given) {
    if (given[0].defined() && !current_pass().dry_run &&
        is_accumulated(self->params()->weights().user_tensor(parameter)))
      self->params()->gradients().add_slice(parameter, elements, given[0]);
    return TensorList(1);
  };
  give_history(slice, make_node("ExpertSliceBackward", {gradient_edge(whole)}, backward));
  return slice;
}

}  // namespace aliquot
