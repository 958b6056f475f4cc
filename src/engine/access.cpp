// Runtime's ways to see whole weights, gradients and optimizer state.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "engine/agreement.h"
#include "engine/runtime.h"
#include "engine/scope.h"
#include "graph/edits.h"
#include "optim/norm.h"

namespace aliquot {

double Runtime::grad_norm() {
  const EngineScope scope;
  const std::string call = "aliquot.grad_norm()";
  settle(call);
  return gradient_norm(shards(), call).value;
}

at::Tensor Runtime::full_grad(const std::string& name) {
  const EngineScope scope;
  const std::string call = "aliquot.full_grad()";
  if (!by_name_.contains(name)) {
    std::vector<std::string> names{""};
    for (const auto& entry : by_name_) names.push_back(entry.first);
    fail("the model has no parameter '", name, "'; the nearest is '", nearest(name, names), "'");
  }
  const int index = by_name_.at(name);
  const Layout::Parameter& entry = shards().layout().parameters()[index];
  settle(call, {concat("the parameter is '", entry.name, "'")});
  if (!shards().reducer().has(index)) return {};
  shards().meet(call);
  const at::Tensor& form = binding_->weights().form(index);
  const at::Tensor flat =
      at::empty({entry.numel()}, form.options().dtype(exact_type(form.scalar_type())));
  for (const int span : entry.spans) {
    const Range range = shards().layout().spans()[span].range;
    const Reducer::Sum& state = shards().reducer().sum_of(span);
    Values values{shards().read(Plane::kGradients, entry.unit, range)};
    if (state.state == Reducer::State::kWide) {
      values.rest = shards().read(Plane::kGradientsRest, entry.unit, range);
    }
    sum({part(flat, range.shifted(-entry.range.begin))}, {{values, state.factor}});
  }
  shards().meet(call);
  return binding_->weights().unflatten(index, flat);
}

std::vector<at::Tensor> Runtime::full_state_dict(const NamedTensors& entries) {
  const EngineScope scope;
  NamedTensors buffers;
  for (const NamedTensor& entry : entries) {
    if (!indices_.contains(entry.tensor.unsafeGetTensorImpl()) && !find_tag(entry.tensor)) {
      refuse_late_parameter(entry.name, entry.tensor);
      buffers.push_back(entry);
    }
  }
  const std::string call = "aliquot.full_state_dict()";
  meet(call, describe_buffers(buffers));
  copy_buffers_from_rank_0(shards(), buffers);

  std::vector<at::Tensor> copies;
  std::map<int, at::Tensor> by_parameter;
  for (const auto& [name, tensor] : entries) {
    const auto found = indices_.find(tensor.unsafeGetTensorImpl());
    if (found == indices_.end()) {
      const Intercepted may_be_a_view_of_a_weight;
      copies.push_back(tensor.detach().to(at::Device(at::kCPU), tensor.scalar_type(), false, true));
      continue;
    }
    at::Tensor& copy = by_parameter[found->second];
    if (!copy.defined()) {
      const at::Tensor flat = exact_weights(shards(), binding_->weights(), found->second).cpu();
      copy = binding_->weights().unflatten(found->second, flat).contiguous().detach();
    }
    copies.push_back(copy);
  }
  // This is often a program's last call, and not every way of ending waits for the others.
  shards().meet(call);
  return copies;
}

void Runtime::open() {
  const EngineScope scope;
  binding_->weights().open();
}

void Runtime::close(bool share) {
  const EngineScope scope;
  Weights& weights = binding_->weights();
  weights.close();
  if (weights.is_open() || !share) return;
  weights.notice_raw_edits();
  const std::string call = "the end of aliquot.gathered()";
  // A rank that only looked needs nothing from the others, who may have gone.
  const EditReports own = report_edits(weights);
  if (own.empty() && shards().channel().sequencer().failed()) return;
  merge_edits(shards(), weights, shards().channel().offer(call, own),
              binding_->gradients().any_taken(), call);
}

void Runtime::offer_to_share_buffers(const NamedTensors& buffers) {
  const EngineScope scope;
  const std::string call = "the first evaluation after training";
  const std::vector<std::string> facts = describe_buffers(buffers);
  const auto hashes = shards().channel().offer(call, hash_facts(facts));
  if (hashes.empty()) return;
  require_agreement(shards().channel(), call, hashes, facts);
  copy_buffers_from_rank_0(shards(), buffers);
}

NativeOptimizer::State Runtime::read_optimizer_state(const at::Tensor& parameter) {
  const EngineScope scope;
  const int index = index_of(parameter);
  NativeOptimizer::State state = native_->read_state(index);
  for (at::Tensor& moment : state.moments)
    moment = binding_->weights().unflatten(index, moment.cpu());
  return state;
}

void Runtime::write_optimizer_state(const std::vector<at::Tensor>& parameters,
                                    std::vector<NativeOptimizer::State> states) {
  const EngineScope scope;
  const std::string call = "optimizer.load_state_dict()";
  std::vector<std::string> facts;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const std::string& name = shards().layout().parameters()[index_of(parameters[i])].name;
    for (const at::Tensor& moment : states[i].moments) {
      if (moment.sizes() == parameters[i].sizes()) continue;
      fail("the optimizer state for '", name, "' has shape ", moment.sizes(),
           ", but the parameter has ", parameters[i].sizes());
    }
    facts.push_back(
        concat("'", name, "' has ", states[i].moments.size(), " moments at step ", states[i].step));
  }
  meet(call, facts);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const int index = index_of(parameters[i]);
    for (at::Tensor& moment : states[i].moments)
      moment = binding_->weights().flatten(index, moment);
    native_->write_state(index, states[i]);
    states[i] = {};
  }
  shards().meet(call);
}

}  // namespace aliquot
