// Runtime's ways to see whole weights, gradients and optimizer state.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "engine/agreement.h"
#include "engine/runtime.h"
#include "engine/scope.h"
#include "internals/tensors.h"
#include "optim/norm.h"
#include "params/edits.h"

namespace aliquot {

Assembly Runtime::sum_gradients(const std::string& call, const std::vector<std::string>& facts) {
  if (server_) {
    fail(call,
         " needs the sum of all ranks' gradients, which staleness= takes only as it updates; "
         "aliquot.stats(model).grad_norm is that of the last update");
  }
  if (options_.update_in_backward) {
    fail(call,
         " needs the gradients, which update_in_backward does not keep; "
         "aliquot.stats(model).grad_norm is that of the last step");
  }
  Assembly assembly = averaging_ ? steppers() : mesh_->job();
  settle(assembly, call, facts);
  combine_copies(assembly, call);
  return assembly;
}

double Runtime::grad_norm() {
  const EngineScope scope;
  const std::string call = "aliquot.grad_norm()";
  return gradient_norm(shards(), sum_gradients(call, {}), call).value;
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
  const Assembly assembly = sum_gradients(call, {concat("the parameter is '", entry.name, "'")});
  const std::vector<bool> has = shards().meet(assembly, call, shards().reducer().has(index));
  if (!has[mesh_->splits_model() ? shards().portion(index).sources.front() : 0]) return {};
  at::Tensor whole = gather_whole(
      index, [&] { return own_gradient(index); }, call);
  shards().meet(assembly, call);
  return whole;
}

at::Tensor Runtime::own_gradient(int parameter) {
  const Layout::Parameter& entry = shards().layout().parameters()[parameter];
  const at::Tensor& form = binding_->weights().form(parameter);
  at::Tensor flat =
      at::empty({entry.numel()}, form.options().dtype(exact_type(form.scalar_type())));
  if (!shards().reducer().has(parameter)) return flat.zero_();
  for (const int span : entry.spans) {
    const Range range = shards().layout().spans()[span].range;
    const Reducer::Sum& state = shards().reducer().sum_of(span);
    Values values{shards().read(Plane::kGradients, entry.unit, range)};
    if (state.state == Reducer::State::kWide) {
      values.rest = shards().read(Plane::kGradientsRest, entry.unit, range);
    }
    sum({part(flat, range.shifted(-entry.range.begin))}, {{values, state.factor}});
  }
  return flat;
}

at::Tensor Runtime::whole_weights(int parameter, const std::string& call) {
  const auto own = [&] { return exact_weights(shards(), binding_->weights(), parameter); };
  return gather_whole(parameter, own, call);
}

std::vector<at::Tensor> Runtime::full_state_dict(const NamedTensors& entries) {
  const EngineScope scope;
  NamedTensors buffers;
  for (const NamedTensor& entry : entries) {
    if (!indices_.contains(tensor_id(entry.tensor)) && !find_tag(entry.tensor)) {
      refuse_late_parameter(entry.name, entry.tensor);
      buffers.push_back(entry);
    }
  }
  const std::string call = "aliquot.full_state_dict()";
  std::vector<std::string> facts = describe_buffers(buffers);
  // Only where reading is one-sided may ranks ask for different parts of the model.
  for (const auto& [name, tensor] : entries) {
    if (mesh_->splits_model()) facts.push_back(concat("there is an entry '", name, "'"));
  }
  meet(call, facts);
  average_weights(call);
  copy_buffers_from_rank_0(shards(), buffers, call);

  std::vector<at::Tensor> copies;
  std::map<int, at::Tensor> by_parameter;
  for (const auto& [name, tensor] : entries) {
    const auto found = indices_.find(tensor_id(tensor));
    if (found == indices_.end()) {
      const Intercepted may_be_a_view_of_a_weight;
      copies.push_back(tensor.detach().to(at::Device(at::kCPU), tensor.scalar_type(), false, true));
      continue;
    }
    at::Tensor& copy = by_parameter[found->second];
    if (!copy.defined()) copy = whole_weights(found->second, call).cpu().contiguous().detach();
    copies.push_back(copy);
  }
  // This is often a program's last call, and not every way of ending waits for the others.
  shards().meet_all(call);
  return copies;
}

void Runtime::offer_to_share_buffers(const NamedTensors& buffers) {
  const EngineScope scope;
  const std::string call = "the first evaluation after training";
  const std::vector<std::string> facts = describe_buffers(buffers);
  const bool all = !mesh_->splits_model() && !averaging_;
  const std::string own = encode(hash_facts(facts));
  std::vector<uint64_t> hashes;
  for (const std::string& text : all ? mesh_->offer(call, own) : shards().offer(call, own)) {
    hashes.push_back(decode<uint64_t>(text));
  }
  if (hashes.empty()) return;
  require_agreement(all ? mesh_->job() : Assembly(shards().channel()), call, hashes, facts);
  copy_buffers_from_leader(shards(), buffers, all);
}

NativeOptimizer::State Runtime::read_optimizer_state(const at::Tensor& parameter) {
  const EngineScope scope;
  const int index = index_of(parameter);
  const std::string call = "optimizer.state_dict()";
  const Layout::Parameter& entry = shards().layout().parameters()[index];
  require_whole_step(call);
  hear_verdict();
  if (server_) shards().meet(call);
  NativeOptimizer::Progress progress = native_->progress(index);
  if (mesh_->splits_model()) {
    progress = shards().meet_all(concat(call, " for '", entry.name, "'"),
                                 progress)[shards().portion(index).sources.front()];
  }
  NativeOptimizer::State state{progress.step};
  state.moments.reserve(progress.moments);
  for (int i = 0; i < progress.moments; ++i) {
    const auto own = [&] { return native_->read_moment(index, i); };
    state.moments.push_back(gather_whole(index, own, call).cpu());
  }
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
    NativeOptimizer::State state = std::exchange(states[i], {});
    if (!shards().portion(index).held) continue;
    for (at::Tensor& moment : state.moments) moment = binding_->weights().own_part(index, moment);
    native_->write_state(index, state);
  }
  shards().meet(call);
}

}  // namespace aliquot
