#include "gradients/access.h"

#include <c10/util/ScopeExit.h>

#include <iomanip>

#include "internals/backward.h"
#include "internals/own_operators.h"
#include "model/agreement.h"

namespace aliquot {
namespace {

constexpr const char* kUseOfGrad = "an operator on .grad";

}  // namespace

GradientAccess::GradientAccess(ShardedModel& model, StepPolicy& policy,
                               const UnfusedOptimizer& unfused)
    : model_(model), policy_(policy), unfused_(unfused) {
  model.mesh()->on_interrupt([this] { serve(); });
}

GradientAccess::~GradientAccess() {
  model_.mesh()->on_interrupt(nullptr);
}

void GradientAccess::require_readable() const {
  if (const char* why = policy_.why_gradients_are_hidden()) fail(kUseOfGrad, why);
  if (in_backward()) {
    fail(
        "a parameter's .grad was used during backward, while the ranks are still summing it; use "
        "it after backward(), or in that parameter's own register_post_accumulate_grad_hook. If "
        "the "
        "model is in DistributedDataParallel, give aliquot.prepare the wrapper");
  }
}

void GradientAccess::require_usable(int parameter, const at::Tensor& placeholder) const {
  require_readable();
  if (model_.gradients().has_graph(parameter) && at::GradMode::is_enabled() &&
      base_of(placeholder).is_same(model_.weights().user_tensor(parameter).grad())) {
    fail("the gradient of '", model_.name(parameter),
         "' was made with create_graph=True, and its sum over the ranks has no graph; take it from "
         "torch.autograd.grad to differentiate it, or use .grad.detach()");
  }
  if (model_.gradients().is_current(parameter, placeholder)) return;
  fail("this tensor was the gradient of '", model_.name(parameter),
       "', whose shards have been cleared since; to keep a gradient, take .grad.clone()");
}

bool GradientAccess::is_at_hand(int parameter) const {
  const Communicator& group = model_.shards().communicator();
  group.sequencer().drain(group.timeout, concat("the other ranks in ", kUseOfGrad));
  const Gradients& gradients = model_.gradients();
  // After another pass, other ranks may have added to a gradient that this one has not.
  return gradients.is_reduced(parameter) && (gradients.are_reduced() || !gradients.any_taken());
}

bool GradientAccess::has_norms(double order) const {
  return norms_at_ == model_.gradients().reductions() && norms_.contains(order);
}

void GradientAccess::reduce(double order) {
  if (!unfused_.materialized().empty()) return;
  require_readable();
  request({Use::Type::kNorms, order});
}

void GradientAccess::reduce_together() {
  if (unfused_.materialized().empty()) request({.type = Use::Type::kNorms, .passes = 0});
}

double GradientAccess::norm(int parameter, double order) {
  const bool splits = model_.mesh()->splits_model();
  // What another stage does to its gradients shows here only as this stage's changes.
  const bool at_hand = is_at_hand(parameter) && (!splits || model_.gradients().are_reduced());
  if (at_hand && has_norms(order)) return norms_.at(order)[parameter];
  // From the step on, the other ranks cannot be interrupted.
  const bool steps = !model_.gradients().any_taken() || !unfused_.materialized().empty();
  if (at_hand && !splits && steps) return gather(parameter).norm(order).item<double>();
  request({Use::Type::kNorms, order});
  return norms_.at(order)[parameter];
}

at::Tensor GradientAccess::gather(int parameter) {
  if (model_.mesh()->splits_model()) {
    request({.type = Use::Type::kGather, .parameter = parameter});
    return std::exchange(gathered_, {});
  }
  if (!is_at_hand(parameter)) request({Use::Type::kNorms});
  return model_.weights().unflatten(parameter, read_gradient(model_.shards(), parameter));
}

void GradientAccess::scale(const std::vector<std::pair<int, double>>& factors) {
  // Clipping that does not bite costs nothing, and so one rank may call it for its result.
  if (std::ranges::all_of(factors, [](const auto& each) { return each.second == 1; })) return;
  std::string all;
  for (const auto& [parameter, factor] : factors)
    all += encode(parameter) + encode(std::isnan(factor) ? -1 : factor);
  const auto [first, by] = factors.front();
  request({.type = Use::Type::kEdit,
           .description = concat("multiplies the gradient of '", model_.name(first), "' by ",
                                 std::setprecision(9), by, ", of ", factors.size(), " with hash ",
                                 std::hex, std::hash<std::string>()(all))});
  for (const auto& [parameter, factor] : factors) {
    model_.shards().reducer().scale(parameter, factor);
    model_.gradients().forget_kept(parameter);
    for (auto& [order, norms] : norms_) norms[parameter] *= factor;
  }
}

void GradientAccess::edit(const std::vector<std::pair<int, GradientEdit>>& edits,
                          const std::string& description) {
  request({.type = Use::Type::kEdit, .description = description});
  Shards& shards = model_.shards();
  const auto apply = [&] {
    for (const auto& [parameter, edit] : edits) {
      if (shards.reducer().has(parameter) && shards.reducer().sparse_dims(parameter) > 0) {
        fail("the gradient of '", model_.name(parameter),
             "' is sparse, so it can be scaled but not otherwise edited; make it dense, as with "
             "sparse=False");
      }
      edit_gradient(shards, parameter, edit, model_.params().traits().loss_scaled);
      model_.gradients().forget_kept(parameter);
    }
  };
  const auto problem = first_error(shards, model_.mesh()->step_group(), kUseOfGrad, apply);
  norms_.clear();
  take_norms(2);
  if (problem) fail(*problem);
}

bool GradientAccess::serve_before(const std::string& call) const {
  if (!model_.gradients().any_taken() || !unfused_.materialized().empty() ||
      policy_.why_gradients_are_hidden() != nullptr)
    return false;
  model_.mesh()->allow_interrupts(call);
  return true;
}

void GradientAccess::request(Use use) {
  unfused_.before_sync(kUseOfGrad);
  const auto forget = c10::make_scope_exit([&] { wanted_ = {}; });
  wanted_ = std::move(use);
  // The shard group's rounds may need these before its other ranks get to a sync point.
  model_.gradients().flush();
  const Stopwatch watch(model_.shards().times().wait);
  const std::string priority = wanted_.type == Use::Type::kEdit ? "1" : "0";
  while (wanted_.type != Use::Type::kNothing) model_.mesh()->interrupt(kUseOfGrad, priority);
}

void GradientAccess::serve() {
  const OwnOperators own_operators;
  Gradients& gradients = model_.gradients();
  gradients.flush();
  Use own = wanted_;
  if (own.passes == Use::kOwnPasses) own.passes = gradients.passes();
  own.reduced = gradients.are_reduced();
  own.out_of_memory = gradients.faults().ran_out_of_memory();
  const Communicator& group = model_.mesh()->step_group();
  const auto distinct = model_.shards().all_gather_distinct(group, kUseOfGrad, own);
  const std::vector<Use> uses = transformed(distinct, &RankValue<Use>::value);
  // The first rank that has each.
  const std::vector<int> ranks =
      transformed(distinct, [&](auto& each) { return group.job_ranks()[each.ranks.front()]; });

  const auto is_read = [](const Use& use) {
    return use.type == Use::Type::kNorms || use.type == Use::Type::kGather;
  };
  const bool reads = std::ranges::any_of(uses, is_read);
  if (!reads) require_one_edit(ranks, uses);
  if (!std::ranges::all_of(uses, &Use::reduced)) {
    std::optional<int> out_of_memory;
    if (const auto first = std::ranges::find_if(uses, &Use::out_of_memory); first != uses.end())
      out_of_memory = ranks[first - uses.begin()];
    policy_.finish_gradients(kUseOfGrad, out_of_memory);
  }
  if (!has_norms(2)) take_norms(2);
  if (!reads) {
    wanted_ = {};
    return;
  }

  std::vector<Use> served = uses;
  std::erase_if(served, std::not_fn(is_read));
  const int64_t fewest = std::ranges::min(served, {}, &Use::passes).passes;
  std::erase_if(served, [&](const Use& use) { return use.passes > fewest; });
  const bool is_served = is_read(own) && own.passes == fewest;
  serve_reads(group, served);
  if (!is_served) return;
  wanted_ = {};
  const auto ahead = std::ranges::max_element(uses, {}, &Use::passes);
  if (ahead->passes == fewest) return;
  gradients.refuse_more_passes(
      concat("rank ", group.job_rank(), " read .grad between two backward passes, when rank ",
             ranks[ahead - uses.begin()],
             " had made more of them, so it saw those too; read gradients after the step's last "
             "backward pass, or on all ranks"));
}

void GradientAccess::serve_reads(const Communicator& group, const std::vector<Use>& uses) {
  std::set<int> parameters;
  for (const Use& use : uses) {
    if (use.type == Use::Type::kGather) parameters.insert(use.parameter);
    if (!has_norms(use.order)) take_norms(use.order);
  }
  for (const int parameter : parameters) {
    const at::Tensor whole = model_.full_tensor(
        parameter, [&] { return read_gradient(model_.shards(), parameter); }, kUseOfGrad);
    if (wanted_.type == Use::Type::kGather && wanted_.parameter == parameter) gathered_ = whole;
  }
  if (!parameters.empty()) model_.shards().barrier(group, kUseOfGrad);
}

void GradientAccess::require_one_edit(const std::vector<int>& ranks,
                                      const std::vector<Use>& uses) const {
  const auto other = std::ranges::find_if(
      uses, [&](const Use& use) { return use.description != uses.front().description; });
  if (other == uses.end()) return;
  const auto action = [](const Use& use) {
    return use.description.empty() ? "does not" : use.description;
  };
  fail("all ranks must edit .grad alike, as it is their mean, but rank ", ranks.front(), " ",
       action(uses.front()), ", and rank ", ranks[other - uses.begin()], " ", action(*other),
       ". Draw random numbers from one seed. If the ranks use different parameters, call "
       "aliquot.grad_norm(model) first, which gives all of them a .grad");
}

void GradientAccess::take_norms(double order) {
  Shards& shards = model_.shards();
  if (norms_at_ != model_.gradients().reductions()) norms_.clear();
  norms_at_ = model_.gradients().reductions();
  const int count = model_.table().size();
  // The partial norms; then by parameter, how many ranks have a gradient.
  std::vector<double> sums = partial_norms(shards, order);
  for (int parameter = 0; parameter < count; ++parameter) {
    const bool has = shards.reducer().has(parameter);
    if (!has || !shards.local_shard(parameter).counted) sums[parameter] = 0;
    sums.push_back(has ? 1 : 0);
  }
  const Communicator& group = model_.mesh()->step_group();
  if (std::isinf(order)) {
    for (const auto& [ranks, theirs] : shards.all_gather_distinct(group, kUseOfGrad, sums)) {
      for (size_t i = 0; i < sums.size(); ++i)
        sums[i] = add_partial_norm(sums[i], theirs[i], order);
    }
  } else {
    sums = shards.all_reduce_numbers(group, kUseOfGrad, sums);
  }
  std::vector<double>& norms = norms_[order] = std::vector<double>(count);
  for (int parameter = 0; parameter < count; ++parameter) {
    norms[parameter] = std::isinf(order) ? sums[parameter] : std::pow(sums[parameter], 1 / order);
    if (sums[count + parameter] > 0 && !shards.reducer().has(parameter))
      model_.gradients().show(parameter);
  }
}

}  // namespace aliquot
