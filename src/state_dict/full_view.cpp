#include "state_dict/full_view.h"

#include <ATen/TensorOperators.h>

#include "gradients/layer.h"
#include "internals/keys.h"
#include "model/agreement.h"
#include "model/state.h"
#include "optim/norm.h"
#include "params/edits.h"
#include "tiles/tiled_tensor.h"

namespace aliquot {

FullView::FullView(ShardedModel& model, ShardedOptimizer& optimizer, StepPolicy& policy,
                   const std::vector<ParameterPlacement>& placements)
    : model_(model),
      optimizer_(optimizer),
      policy_(policy),
      placements_(placements),
      gradient_layer_(process_layer<GradientLayer>()) {
  if (!model.params().traits().trained) return;
  model.params().gradient_access = gradients_ =
      std::make_shared<GradientAccess>(model, policy, optimizer.unfused);
}

double FullView::grad_norm() {
  const std::string call = "aliquot.grad_norm()";
  const double norm =
      gradient_norm(model_.shards(),
                    all_reduce_among(model_.shards(), policy_.reduce_gradients(call, {}), call))
          .value;
  if (model_.mesh()->splits_model()) show_gradients();
  return norm;
}

void FullView::show_gradients() {
  if (gradients_ && policy_.why_gradients_are_hidden() == nullptr) gradients_->reduce_together();
}

at::Tensor FullView::full_grad(const std::string& name) {
  const std::string call = "aliquot.full_grad()";
  const int index = model_.table().index_of(name);
  const Communicator& ranks =
      policy_.reduce_gradients(call, {concat("the parameter is '", model_.name(index), "'")});
  const std::vector<bool> has =
      model_.shards().all_gather_object(ranks, call, model_.shards().reducer().has(index));
  if (!has[ranks.rank_of(model_.shards().local_shard(index).sources.front())]) return {};
  at::Tensor whole = model_.full_tensor(
      index, [&] { return read_gradient(model_.shards(), index); }, call);
  model_.shards().barrier(ranks, call);
  return whole;
}

std::vector<at::Tensor> FullView::full_state_dict(const NamedTensors& entries) {
  model_.weights().require_shapes();
  NamedTensors buffers;
  for (const NamedTensor& entry : entries) {
    if (!model_.table().find(entry.tensor) && !find_tag(entry.tensor)) {
      refuse_late_parameter(entry.name, entry.tensor);
      announce_unseen_read(entry.tensor);
      buffers.push_back(entry);
    }
  }
  const std::string call = "aliquot.full_state_dict()";
  std::vector<std::string> fingerprint = describe_buffers(buffers);
  // Only where reading is one-sided may ranks ask for different parts of the model.
  for (const auto& [name, tensor] : entries) {
    if (model_.mesh()->splits_model())
      fingerprint.push_back(concat("there is an entry '", name, "'"));
  }
  model_.synchronize(call, fingerprint);
  policy_.before_reading_weights(call);
  copy_buffers_from_rank_0(model_.shards(), buffers, call);

  std::vector<at::Tensor> copies;
  std::map<int, at::Tensor> by_parameter;
  for (const auto& [name, tensor] : entries) {
    const std::optional<int> index = model_.table().find(tensor);
    if (!index) {
      const Intercepted may_be_a_view_of_a_weight;
      copies.push_back(tensor.detach().to(at::Device(at::kCPU), tensor.scalar_type(), false, true));
      tiles::untile(copies.back());
      continue;
    }
    at::Tensor& copy = by_parameter[*index];
    if (!copy.defined()) copy = model_.full_weights(*index, call).cpu().contiguous().detach();
    copies.push_back(copy);
  }
  // This is often a program's last call, and not every way of ending waits for the others.
  model_.shards().world_barrier(call);
  return copies;
}

void FullView::try_to_share_buffers(const NamedTensors& buffers) {
  const std::string call = "the first evaluation after training";
  const std::vector<std::string> fingerprint = describe_buffers(buffers);
  const bool all = !model_.mesh()->splits_model() && !model_.mesh()->grid().local_sgd;
  const std::string own = encode(hash_fingerprint(fingerprint));
  const std::vector<std::string> hashes = all ? model_.mesh()->try_all_gather_object(call, own)
                                              : model_.shards().try_all_gather_object(call, own);
  if (hashes.empty()) return;
  require_agreement(all ? model_.mesh()->job() : model_.shards().communicator(), call,
                    c10::fmap(hashes, decode<uint64_t>), fingerprint);
  copy_buffers_from_leader(model_.shards(), buffers, all);
}

FusedOptimizer::State FullView::read_optimizer_state(const at::Tensor& parameter) {
  const int index = model_.table().index_of(parameter);
  const std::string call = "optimizer.state_dict()";
  policy_.before_sync(call);
  optimizer_.clipper.wait_for_norm();
  if (policy_.updates_in_background()) model_.shards().barrier(call);
  FusedOptimizer::Progress progress = optimizer_.fused->progress(index);
  if (model_.mesh()->splits_model()) {
    const Communicator& group = model_.mesh()->step_group();
    const auto all = model_.shards().all_gather_object(
        group, concat(call, " for '", model_.name(index), "'"), progress);
    progress = all[group.rank_of(model_.shards().local_shard(index).sources.front())];
  }
  FusedOptimizer::State state{progress.step};
  state.moments.reserve(progress.moments);
  for (int i = 0; i < progress.moments; ++i) {
    const auto own = [&] { return optimizer_.fused->read_moment(index, i); };
    state.moments.push_back(model_.full_tensor(index, own, call).cpu());
  }
  return state;
}

void FullView::write_optimizer_state(const std::vector<at::Tensor>& parameters,
                                     std::vector<FusedOptimizer::State> states) {
  const std::string call = "optimizer.load_state_dict()";
  std::vector<std::string> fingerprint;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const std::string& name = model_.name(model_.table().index_of(parameters[i]));
    for (const at::Tensor& moment : states[i].moments) {
      if (moment.sizes() == parameters[i].sizes()) continue;
      fail("the optimizer state for '", name, "' has shape ", moment.sizes(),
           ", but the parameter has ", parameters[i].sizes());
    }
    fingerprint.push_back(
        concat("'", name, "' has ", states[i].moments.size(), " moments at step ", states[i].step));
  }
  model_.synchronize(call, fingerprint);
  for (size_t i = 0; i < parameters.size(); ++i) {
    const int index = model_.table().index_of(parameters[i]);
    FusedOptimizer::State state = std::exchange(states[i], {});
    if (!model_.shards().local_shard(index).held) continue;
    for (at::Tensor& moment : state.moments)
      moment = model_.weights().local_elements(index, moment);
    optimizer_.fused->write_state(index, state);
  }
  model_.shards().barrier(call);
}

}  // namespace aliquot
