// The executor's calls, and its forward passes.
#include "pipeline/executor.h"

#include <ATen/ops/zeros.h>

#include "dispatch/out_of_memory.h"
#include "dispatch/pass_context.h"
#include "internals/nodes.h"
#include "internals/tensors.h"
#include "io/checksum.h"
#include "schedule/hasten.h"

namespace aliquot {
namespace {

std::string first_line_of(const std::exception& error) {
  const std::string text = error.what();
  // Python's traceback follows its message.
  return text.substr(0, std::min(text.find("\n\n"), text.find("\nException raised")));
}

}  // namespace

void check_loss(const at::Tensor& loss) {
  if (loss.defined() && loss.numel() == 1) return;
  fail("loss_fn must return one number, or (sum, count); it returned ",
       loss.defined() ? concat("a tensor of shape ", loss.sizes()) : "no tensor");
}

Executor::Executor(const Setting& setting)
    : setting_(setting),
      shape_{setting.arrangement.grid.replicas,
             setting.plan.stages() / setting.arrangement.grid.pipeline_ranks()},
      place_(setting.mesh.place()) {
  if (is_asynchronous(setting.schedule))
    async_.emplace(setting.schedule, shape_, setting.vertical_sync);
}

int Executor::rank_of(int stage, int64_t micro_batch) const {
  return setting_.arrangement.grid.rank({place_.data, shape_.pipeline_rank_of(stage),
                                         shape_.replica_of(stage, micro_batch), place_.tensor});
}

std::string Executor::key_of(int64_t micro_batch, const std::string& what, int stage) const {
  return concat(round_, "/", micro_batch, "/", what, stage);
}

StageRun::Setting Executor::setting_for(int stage, int64_t micro_batch) {
  std::vector<int> ranks(shape_.stages());
  for (int each = 0; each < shape_.stages(); ++each) ranks[each] = rank_of(each, micro_batch);
  ranks[stage] = setting_.mesh.world().rank();
  StageRun::Setting setting{
      setting_.params, setting_.mesh.p2p(),  storage_records_,
      setting_.plan,   setting_.arrangement, runs_++,
      stage,           std::move(ranks),     concat(round_, "/", micro_batch)};
  setting.workspace = workspace();
  return setting;
}

std::shared_ptr<tiles::Workspace> Executor::workspace() const {
  const ActivationManager* manager = setting_.manager;
  return manager != nullptr && manager->tiler ? manager->tiler->workspace() : nullptr;
}

int64_t Executor::passes_in_flight(int64_t micro_batches) const {
  return whole_passes_in_flight(setting_.schedule, shape_, micro_batches)[place_.pipeline_rank];
}

int64_t Executor::stash_bytes() const {
  if (!async_) return 0;
  int64_t bytes = 0;
  for (const Layout::Unit& unit : setting_.params.shards().layout().units())
    bytes += unit.trainable ? unit.bytes() : 0;
  if (setting_.schedule == Schedule::kPipeDream2BW) return 2 * bytes;
  const std::vector<int64_t> passes = aliquot::passes_in_flight(setting_.schedule, shape_, 1);
  return bytes * passes[setting_.vertical_sync ? 0 : place_.pipeline_rank];
}

int64_t Executor::bytes_between_stages(int64_t micro_batches) const {
  const int64_t passes = passes_in_flight(micro_batches);
  int64_t bytes = 0;
  for (const auto& [stage, exposed] : exposed_bytes_)
    bytes += (passes - 1) * exposed + passes * setting_.plan.gradient_bytes.at(stage);
  return bytes;
}

void Executor::abandon_stages(const std::string& cause) const {
  const Communicator& world = setting_.mesh.world();
  if (shape_.stages() > 1) world.sequencer().abandon(concat("on rank ", world.rank(), ", ", cause));
}

int64_t Executor::open(CallState& state) {
  if (!is_streaming()) ++round_;
  missing_.erase(missing_.lower_bound(state.first), missing_.end());
  const auto own = static_cast<int64_t>(state.input.count);
  // Ranks that only accumulate gradients need no sync point.
  if (!setting_.mesh.splits_model() && setting_.mesh.grid().context == 1 && !async_) return own;
  // The batches can be compared afterwards, unless weights are updated before the call ends.
  const bool updates = async_ || setting_.params.shards().store().policy().optimizer_in_backward;
  if (!setting_.params.device().is_cpu() && !updates) state.batch.emplace();
  const Opening opening =
      open_call(setting_.mesh, state.input.count, state.input.data, tied_hook_refusal(state),
                state.call, state.batch ? &*state.batch : nullptr);
  if (state.batch && setting_.replica_check != nullptr) setting_.replica_check->put_off();
  state.seed = opening.seed;
  if (shape_.stages() > 1) {
    register_buffers(storage_records_, state.input.buffers());
    if (setting_.experts != nullptr) setting_.experts->set_in_lockstep(opening.even);
  } else {
    for (const Dims dims : {Dims::kTensor, Dims::kContext}) {
      if (const Axis* axis = setting_.mesh.find(dims))
        align_generators(*axis, setting_.params.device(), state.call);
    }
  }
  if (shape_.stages() == 1 && !async_) return own;
  // All pipelines run the same programs, so that their gradient reductions pair up.
  for (int64_t index = own; index < opening.micro_batches; ++index)
    missing_.insert(state.first + index);
  return opening.micro_batches;
}

std::string Executor::tied_hook_refusal(const CallState& state) const {
  const Weights& weights = setting_.params.weights();
  for (int parameter = 0; parameter < std::ssize(setting_.plan.users); ++parameter) {
    const std::vector<int>& users = setting_.plan.users[parameter];
    if (users.size() < 2 || !state.training) continue;
    const at::Tensor& weight = weights.user_tensor(parameter);
    if (!weight.requires_grad() || !has_gradient_hooks(weight) || !state.input.is_hooked(weight))
      continue;
    return concat("parameter '", weights.name(parameter),
                  "' has a gradient hook, but pipeline stages ", users[0], " and ", users[1],
                  " both use it, so the hook would see only each one's share. Remove the hook, "
                  "untie the weight, or choose cuts= that leave its uses in one stage; "
                  "max_grad_norm= clips without a hook");
  }
  return "";
}

void Executor::read_results(CallState& state) const {
  std::optional<AsyncRead> loss;
  if (state.total.defined()) loss.emplace(state.total);
  if (state.batch) {
    state.batch->start_reading();
    for (auto& [key, sum] : state.given) sum.start_reading();
    if (setting_.replica_check != nullptr) setting_.replica_check->resume();
    const Stopwatch watch(setting_.params.shards().times().wait);
    synchronize(setting_.params.device());
  }
  if (loss) state.totals.loss = loss->get().item<double>();
}

void Executor::close(CallState& state) {
  read_results(state);
  try {
    if (state.batch) compare_batches(setting_.mesh, state.batch->take(), state.call);
  } catch (const Error&) {
    if (setting_.replica_check != nullptr) setting_.replica_check->discard();
    throw;
  }
  try {
    if (state.batch && setting_.replica_check != nullptr) setting_.replica_check->compare();
  } catch (const Error& error) {
    abandon_stages(concat(state.call, " raised ", error.what()));
    throw;
  }
  if (shape_.stages() == 1) return;
  learn_pushes(state);
  broadcast_buffers(setting_.mesh, storage_records_, state.input.buffers(),
                    setting_.params.device(), state.call);
  compare_inputs(setting_.mesh, shape_.stages(), state.given, state.call);
}

/// 2BW's calls end in the middle of a batch's backward passes.
void Executor::require_gradients_kept() {
  Gradients& gradients = setting_.params.gradients();
  if (!async_ || terms_since_update_ == 0) return;
  gradients.announce_clears();
  if (gradients.changes() == changes_when_left_) return;
  fail(
      "gradients were cleared or changed between two calls of train_step, and under this schedule "
      "they belong to a step that is under way; leave zero_grad() and step() to train_step");
}

LossTotals Executor::train(const StepInput& input, const std::string& call) {
  CallState state{input, call, async_ ? async_->fed() : 0};

  const int64_t count = open(state);
  if (setting_.schedule == Schedule::kGPipe)
    state.statistics = std::make_shared<WholeBatchStatistics>(input.buffers());
  const int64_t errors_before = out_of_memory_count;
  try {
    run(async_ ? async_->feed(count) : make_programs(setting_.schedule, shape_, count), state);
  } catch (const std::exception&) {
    if (!input.on_out_of_memory || out_of_memory_count == errors_before) throw;
    input.on_out_of_memory();
  }
  if (place_.pipeline_rank + 1 == shape_.pipeline_ranks()) agree_on_divisor(0, state);
  if (state.statistics) state.statistics->commit();
  close(state);
  return state.totals;
}

LossTotals Executor::evaluate(const StepInput& input, const std::string& call) {
  CallState state{.input = input, .call = call, .training = false};
  run(make_evaluation(shape_, open(state)), state);
  close(state);
  return state.totals;
}

void Executor::drain(const StepInput& input, const std::string& call) {
  if (!is_streaming()) return;
  setting_.mesh.job().barrier(call);
  CallState state{input, call};
  run(async_->drain(), state);
  stashes_.clear();
  version_ = 0;
}

void Executor::run(const std::vector<Program>& programs, CallState& state) try {
  require_gradients_kept();
  Program program = programs[shape_.worker(place_.pipeline_rank, place_.replica)];
  // A memory budget has headroom for what is kept between dI and dW only if the schedule has those.
  if (!async_ && !(setting_.manager != nullptr && setting_.manager->follower))
    program = hasten_last_gradients(std::move(program));
  for (size_t i = 0; i < program.size(); ++i) {
    perform(program[i], std::span(program).subspan(i + 1), state);
    // Forward passes alone would run ahead without bound. An interleaved stage waits for this rank.
    release(state.training || shape_.chunks > 1 ? SIZE_MAX : shape_.stages());
  }
  if (!state.training) {
    release(0);
    in_flight_.clear();
  }
  changes_when_left_ = setting_.params.gradients().changes();
} catch (const std::exception& error) {
  abandon_stages(concat(state.call, " raised ", first_line_of(error)));
  if (setting_.replica_check != nullptr) setting_.replica_check->resume();
  for (auto& [key, pass] : in_flight_)
    std::ranges::move(pass.result.exposed, std::back_inserter(still_exposed_));
  in_flight_.clear();
  if (async_) async_.emplace(setting_.schedule, shape_, setting_.vertical_sync);
  stashes_.clear();
  version_ = 0;
  terms_since_update_ = 0;
  throw;
}

void Executor::perform(const Action& action, std::span<const Action> later, CallState& state) {
  if (action.kind == Action::Kind::kUpdate) return update(later, state);
  const bool missing =
      action.kind == Action::Kind::kSitOut || missing_.contains(action.micro_batch);
  const bool is_backward = action.is_joint() || action.kind == Action::Kind::kBackwardInput;
  const PassKey key{action.micro_batch, action.stage};
  if (missing) {
    if (is_backward && is_last(action.stage)) agree_on_divisor(0, state);
  } else if (action.kind == Action::Kind::kForward) {
    const Phase phase(Lane::kPasses, Activity::kForward, "forward", describe_pass(action));
    forward(action, state);
  } else if (action.kind == Action::Kind::kSendActivations) {
    send_activations(action, in_flight_.at(key).result);
  } else if (action.kind == Action::Kind::kReceiveActivations ||
             action.kind == Action::Kind::kReceiveGradients) {
    start_receive(action);
  } else if (action.kind == Action::Kind::kSendGradients) {
    send_gradients(action, in_flight_.at(key));
  } else if (is_backward) {
    const Phase phase(Lane::kPasses, Activity::kBackward, "backward", describe_pass(action));
    backward(action, state);
    // A rank that waits to gather a partitioned activation must learn that this one is past that.
    if (setting_.replica_check != nullptr && !setting_.params.device().is_cpu())
      setting_.mesh.tensor().sequencer().enqueue(
          {RequestKind::kOptionalSyncPoint, 0, "a backward pass"});
  }
  // Each backward pass's gradients get reduction rounds of their own, so that a rank never waits
  // for a peer to reach a later pass, which might be waiting for this rank.
  const Communicator& peers = setting_.mesh.data();
  if (action.is_joint() && shape_.stages() > 1 && peers.size() > 1)
    peers.sequencer().enqueue({RequestKind::kFence, 0, "a backward pass"});
}

void Executor::forward(const Action& action, CallState& state) {
  const auto [kind, stage, micro_batch, version] = action;
  const LossProgram program{[&] { return state.input.loss_of(action.micro_batch - state.first); },
                            state.input.leave};
  InFlightPass pass{.result = {}, .stash = state.training ? stash_of(version) : nullptr};

  const PassScope with_statistics(state.statistics);
  const PassScope stashed(pass.stash);
  if (shape_.stages() == 1) {
    pass.result.loss = program.run();
  } else {
    OperatorLog operator_log;
    std::map<int, at::Tensor> pushed;
    if (stage > 0) {
      const Stopwatch watch(setting_.params.shards().times().wait);
      operator_log = receive_activations(stage, micro_batch,
                                         concat("the forward pass of stage ", stage - 1), pushed);
    }
    const HiddenFrom replica_sync(Place::kReplicaSync);
    const auto rng = fork_rng(checksum(concat(state.seed, " ", micro_batch - state.first)),
                              setting_.params.device());
    StageRun::Setting setting = setting_for(stage, micro_batch);
    setting.data = state.input.data;
    setting.given = &state.given;
    setting.to_push = pushes_[{state.training, stage}];
    setting.pushed = &pushed;
    pass.result = StageRun::run(setting, std::move(operator_log), program);
    state.fetched[stage - 1].merge(pass.result.fetched);
    // loss_fn itself may have added a hook.
    if (const std::string refusal = tied_hook_refusal(state); !refusal.empty()) fail(refusal);
  }
  if (shape_.stages() > 1 || async_) pass.suspended = end_pass();

  // Otherwise little is exposed but what autograd keeps anyway, and it may stay until backward.
  const bool releasing = setting_.manager != nullptr || !state.training;
  pass.awaits_release = releasing && !is_last(stage);
  for (int to = 0; releasing && is_last(stage) && to < stage; ++to)
    setting_.mesh.p2p().send(rank_of(to, micro_batch), key_of(micro_batch, "release", to), {});
  if (is_last(stage)) count_loss(pass, state);
  if (state.training || !is_last(stage))
    in_flight_.emplace(PassKey(micro_batch, stage), std::move(pass));
}

void Executor::count_loss(InFlightPass& pass, CallState& state) {
  const Loss& loss = *pass.result.loss;
  check_loss(loss.value);
  const double count = pass.header.count = loss.count.value_or(1);
  if (!(count >= 0 && std::isfinite(count)))
    fail("loss_fn returned a count of ", count, "; it must be 0 or more");
  ++(loss.count ? state.totals.sums : state.totals.means);
  // A mean over nothing, multiplied back into a sum, is NaN.
  if (count == 0 && !(loss.value.requires_grad() && loss.value.isfinite().item<bool>()))
    return pass.result.loss.reset();
  state.totals.count += count;
  const at::Tensor value = loss.value.detach().to(at::kDouble).reshape({});
  state.total = state.total.defined() ? state.total.add(value) : value;
}

void Executor::release(size_t most) {
  auto held = static_cast<size_t>(
      std::ranges::count_if(in_flight_, [](auto& each) { return each.second.awaits_release; }));
  for (auto& [key, pass] : in_flight_) {
    if (!pass.awaits_release) continue;
    const std::string name = key_of(key.first, "release", key.second);
    if (held > most) {
      setting_.mesh.p2p().receive(name, "the last stage's forward pass");
    } else if (!setting_.mesh.p2p().poll(name)) {
      continue;
    }
    pass.awaits_release = false;
    pass.result.exposed.clear();
    --held;
  }
}

std::shared_ptr<Stash> Executor::stash_of(int64_t version) {
  // PipeDream's last stage runs backward before it next updates.
  const bool immediate = setting_.schedule == Schedule::kPipeDream &&
                         place_.pipeline_rank + 1 == shape_.pipeline_ranks() &&
                         version == version_ && shape_.replicas.back() == 1;
  if (!async_ || immediate) return nullptr;
  if (version == version_ && !stashes_.contains(version))
    stashes_[version] = std::make_shared<Stash>(setting_.params);
  return stashes_.at(version);
}

void Executor::update(std::span<const Action> later, CallState& state) {
  int64_t oldest = is_streaming() ? async_->oldest_version(place_.pipeline_rank) : INT64_MAX;
  for (const Action& action : later) {
    if (action.kind == Action::Kind::kForward) oldest = std::min(oldest, action.version);
  }
  stashes_.erase(stashes_.begin(), stashes_.lower_bound(oldest));
  if (oldest <= version_ && !stashes_.contains(version_))
    stashes_[version_] = std::make_shared<Stash>(setting_.params);
  // A custom Function that has saved a parameter reads it from the stash, so the update must not
  // show in the version counter.
  const Weights& weights = setting_.params.weights();
  std::vector<Stamp> stamps(weights.count());
  for (int i = 0; i < weights.count(); ++i) stamps[i] = {version_counter(weights.user_tensor(i))};
  state.input.update(std::exchange(terms_since_update_, 0));
  for (Stamp& stamp : stamps) stamp.counter.set_version(stamp.then);
  ++version_;
}

at::Tensor Executor::dry_run(const LossProgram& program, const NamedTensors& buffers) {
  if (shape_.stages() == 1) return program.run().value;
  register_buffers(storage_records_, buffers);
  const HiddenFrom replica_sync(Place::kReplicaSync);
  const auto rng = fork_rng(0, setting_.params.device());
  P2P& p2p = setting_.mesh.p2p();
  at::Tensor total;
  const auto add = [&](const at::Tensor& part) { total = total.defined() ? total + part : part; };
  for (int stage = place_.pipeline_rank; stage < shape_.stages();
       stage += shape_.pipeline_ranks()) {
    const bool again = dry_run_logs_.contains(stage);
    OperatorLog& earlier = dry_run_logs_[stage];
    std::map<int, at::Tensor> none;
    if (!again && stage > 0) earlier = receive_activations(stage, 0, "the example", none);
    StageRun::Setting setting = setting_for(stage, 0);
    setting.exposes = !again && place_.replica == 0;
    StageResult result = StageRun::run(setting, earlier, program);
    exposed_bytes_[stage] = result.exposed_bytes;
    if (result.loss) add(result.loss->value.to(at::kFloat).sum());
    for (const at::Tensor& output : result.outputs) add(output.sum(at::kFloat));
    if (!setting.exposes || is_last(stage)) continue;
    for (int replica = 0; replica < shape_.replicas[shape_.pipeline_rank_of(stage + 1)]; ++replica)
      p2p.send(rank_of(stage + 1, replica), key_of(0, "log", stage),
               {encode(ActivationHeader{result.operator_log})});
    in_flight_[{0, stage}].result.exposed = std::move(result.exposed);
  }
  return total.defined() ? total : at::zeros({});
}

}  // namespace aliquot
