// include/aliquot/experts.h.
#include <ATen/ops/zeros_like.h>

#include "aliquot/experts.h"
#include "base/error.h"
#include "experts/parallel.h"

namespace aliquot {
namespace {

using NumberedExpert = std::function<at::Tensor(int64_t, const at::Tensor&)>;

void check_routing(const Routing& routing) {
  const auto& [tokens, experts, weights] = routing;
  if (tokens.dim() == 2 && experts.dim() == 2 && experts.size(0) == tokens.size(0) &&
      experts.sizes() == weights.sizes())
    return;
  fail("run_experts was given tokens of shape ", tokens.sizes(), ", experts of ", experts.sizes(),
       " and weights of ", weights.sizes(), "; they must be [T, width], [T, K] and [T, K]");
}

/// Runs those of `count` experts that have tokens, one by one.
at::Tensor weighted_sum(int64_t count, const Routing& routing, const NumberedExpert& expert) {
  const at::Tensor numbers = routing.experts.reshape({-1}).to(at::kLong);
  const at::Tensor weights = routing.weights.reshape({-1, 1});
  at::Tensor total = at::zeros_like(routing.tokens);
  int64_t routed = 0;
  for (int64_t number = 0; number < count; ++number) {
    const at::Tensor places = numbers.eq(number).nonzero().view({-1});
    if (places.numel() == 0) continue;
    routed += places.numel();
    const at::Tensor rows = places.floor_divide(routing.experts.size(1));
    const at::Tensor result =
        expert(number, routing.tokens.index_select(0, rows)) * weights.index_select(0, places);
    total.index_add_(0, rows, result.to(total.scalar_type()));
  }
  if (routed < numbers.numel())
    fail("run_experts was given a number that is no expert's; they go from 0 to ", count - 1);
  return total;
}

}  // namespace

at::Tensor run_experts(
    const TensorList& parameters, const Routing& routing,
    const std::function<at::Tensor(const TensorList&, const at::Tensor&)>& expert) {
  check_routing(routing);
  if (parameters.empty()) fail("run_experts was given no parameters; give the experts' stacks");
  const auto run = [&](const TensorList& stacks, const Routing& rows) {
    // One node for all slices, as each of `select`'s would make the whole stack's gradient.
    const auto slices = transformed(stacks, [](const at::Tensor& each) { return each.unbind(); });
    return weighted_sum(stacks.front().size(0), rows, [&](int64_t number, const at::Tensor& some) {
      return expert(transformed(slices, [&](const TensorList& of) { return of[number]; }), some);
    });
  };
  const auto [owner, module] = ExpertParallel::of(parameters.front());
  if (!owner) return run(parameters, routing);
  const std::vector<int>& stacked = owner->modules()[module].parameters;
  const auto places =
      transformed(parameters, [&, &name = owner->modules()[module].name](const at::Tensor& each) {
        const std::optional<Tag> tag = find_tag(each);
        const auto found = std::ranges::find(stacked, tag ? tag->parameter : -1);
        if (found == stacked.end() || !each.is_leaf())
          fail("run_experts needs the parameters of '", name, "' themselves, and no other tensor");
        return found - stacked.begin();
      });
  return owner->run_stacked(
      module, {routing.tokens, routing.experts, routing.weights},
      [&](Range, const TensorList& slices, const ExpertParallel::Routed& rows) {
        const auto own = [&](int64_t place) { return slices[place]; };
        return run(slices.empty() ? parameters : transformed(places, own),
                   {rows.tokens, rows.experts, rows.weights});
      });
}

at::Tensor run_experts(const torch::nn::Module& list, const Routing& routing,
                       const NumberedExpert& expert) {
  check_routing(routing);
  const int64_t count = std::ssize(list.children());
  const TensorList parameters = list.parameters();
  const auto [owner, module] =
      ExpertParallel::of(parameters.empty() ? at::Tensor() : parameters[0]);
  if (!owner) return weighted_sum(count, routing, expert);
  if (std::ssize(owner->modules()[module].children) != count) {
    fail("run_experts needs the list '", owner->modules()[module].name,
         "' itself, and parameters in each of its children");
  }
  ExpertParallel::ListedPass pass(
      owner, module, {expert, [&](int number, const at::Tensor& tokens, const std::string&) {
                        return std::optional(expert(number, tokens));
                      }});
  const at::Tensor total =
      weighted_sum(count, routing, [&](int64_t number, const at::Tensor& some) {
        return pass.call(static_cast<int>(number), some);
      });
  return pass.finish({total}).front();
}

}  // namespace aliquot
