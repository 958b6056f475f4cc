// The executor's calls, and its forward passes.
#include "pipeline/executor.h"

#include "dispatch/out_of_memory.h"

#include <ATen/ops/zeros.h>

#include "internals/nodes.h"
#include "internals/tensors.h"
#include "io/checksum.h"
#include "pipeline/shared_state.h"
#include "schedule/hasten.h"
#include "tensor/parallel.h"

namespace aliquot {
namespace {

using Deed = Action::Kind;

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
             setting.plan.stages() / setting.arrangement.grid.positions()},
      place_(setting.mesh.place()) {
  if (is_asynchronous(setting.schedule))
    stream_.emplace(setting.schedule, shape_, setting.vertical_sync);
}

int Executor::rank_of(int stage, int64_t micro_batch) const {
  return setting_.arrangement.grid.rank({place_.data, shape_.position_of(stage),
                                         shape_.replica_of(stage, micro_batch), place_.tensor});
}

std::string Executor::key_of(int64_t micro_batch, const std::string& what, int stage) const {
  return what.empty() ? concat(round_, "/", micro_batch)
                      : concat(round_, "/", micro_batch, "/", what, stage);
}

StageRun::Setting Executor::setting_for(int stage, int64_t micro_batch) {
  std::vector<int> ranks(shape_.stages());
  for (int each = 0; each < shape_.stages(); ++each) ranks[each] = rank_of(each, micro_batch);
  ranks[stage] = setting_.mesh.world().rank();
  return {setting_.binding, setting_.mesh.courier(), marks_,
          setting_.plan,    setting_.arrangement,    stage,
          std::move(ranks), key_of(micro_batch)};
}

int64_t Executor::passes_in_flight(int64_t micro_batches) const {
  return whole_passes_in_flight(setting_.schedule, shape_, micro_batches)[place_.position];
}

int64_t Executor::stash_bytes() const {
  if (!stream_) return 0;
  int64_t bytes = 0;
  for (const Layout::Unit& unit : setting_.binding.shards().layout().units())
    bytes += unit.trainable ? unit.bytes() : 0;
  if (setting_.schedule == Schedule::kPipeDream2BW) return 2 * bytes;
  const std::vector<int64_t> passes = aliquot::passes_in_flight(setting_.schedule, shape_, 1);
  return bytes * passes[setting_.vertical_sync ? 0 : place_.position];
}

int64_t Executor::bytes_between_stages(int64_t micro_batches) const {
  const int64_t passes = passes_in_flight(micro_batches);
  int64_t bytes = 0;
  for (const auto& [stage, offered] : offered_bytes_)
    bytes += (passes - 1) * offered + passes * setting_.plan.gradient_bytes.at(stage);
  return bytes;
}

void Executor::abandon_stages(const std::string& cause) const {
  const Channel& world = setting_.mesh.world();
  if (shape_.stages() > 1) world.sequencer().abandon(concat("on rank ", world.rank(), ", ", cause));
}

int64_t Executor::open(Turn& turn) {
  if (!is_streaming()) ++round_;
  missing_.erase(missing_.lower_bound(turn.first), missing_.end());
  const auto own = static_cast<int64_t>(turn.work.count);
  // Ranks that only accumulate gradients need no sync point.
  if (!setting_.mesh.splits_model() && !stream_) return own;
  const Opening opening = open_call(setting_.mesh, turn.work.count, turn.work.data,
                                    turn.training ? tied_hook_refusal(turn.work) : "", turn.call);
  turn.seed = opening.seed;
  if (shape_.stages() > 1) {
    mark_buffers(marks_, turn.work.buffers());
  } else if (setting_.mesh.grid().tensor > 1) {
    align_generators(setting_.mesh.tensor(), setting_.binding.shards().store().device(), turn.call);
  }
  if (shape_.stages() == 1 && !stream_) return own;
  // All pipelines run the same programs, so that their gradient reductions pair up.
  for (int64_t index = own; index < opening.micro_batches; ++index)
    missing_.insert(turn.first + index);
  return opening.micro_batches;
}

std::string Executor::tied_hook_refusal(const Work& work) const {
  const Weights& weights = setting_.binding.weights();
  for (int parameter = 0; parameter < std::ssize(setting_.plan.users); ++parameter) {
    const std::vector<int>& users = setting_.plan.users[parameter];
    if (users.size() < 2) continue;
    const at::Tensor& weight = weights.shown(parameter);
    if (!weight.requires_grad() || !has_gradient_hooks(weight) || !work.is_hooked(weight)) continue;
    return concat("parameter '", setting_.binding.shards().layout().parameters()[parameter].name,
                  "' has a gradient hook, but pipeline stages ", users[0], " and ", users[1],
                  " both use it, so the hook would see only each one's share. Remove the hook, "
                  "untie the weight, or choose cuts= that leave its uses in one stage; "
                  "max_grad_norm= clips without a hook");
  }
  return "";
}

void Executor::close(Turn& turn) {
  if (shape_.stages() == 1) return;
  share_buffers(setting_.mesh, marks_, turn.work.buffers(),
                setting_.binding.shards().store().device(), turn.call);
  turn.given.compare(setting_.mesh, turn.call);
}

/// 2BW's calls end in the middle of a batch's backward passes.
void Executor::require_gradients_kept() {
  Gradients& gradients = setting_.binding.gradients();
  if (!stream_ || terms_since_update_ == 0) return;
  gradients.announce_clears();
  if (gradients.changes() == changes_when_left_) return;
  fail(
      "gradients were cleared or changed between two calls of train_step, and under this schedule "
      "they belong to a step that is under way; leave zero_grad() and step() to train_step");
}

Tally Executor::train(const Work& work, const std::string& call) {
  Turn turn{work, call, stream_ ? stream_->fed() : 0};

  const int64_t count = open(turn);
  std::optional<WholeBatchStatistics> statistics;
  if (setting_.schedule == Schedule::kGPipe) turn.statistics = &statistics.emplace(work.buffers());
  const int64_t errors_before = out_of_memory_count();
  try {
    run(stream_ ? stream_->feed(count) : make_programs(setting_.schedule, shape_, count), turn);
  } catch (const std::exception&) {
    if (!work.on_out_of_memory || out_of_memory_count() == errors_before) throw;
    work.on_out_of_memory();
  }
  if (place_.position + 1 == shape_.positions()) agree_on_divisor(0, turn);
  if (statistics) statistics->commit();
  close(turn);
  return turn.tally;
}

Tally Executor::evaluate(const Work& work, const std::string& call) {
  Turn turn{.work = work, .call = call, .training = false};
  run(make_evaluation(shape_, open(turn)), turn);
  close(turn);
  return turn.tally;
}

void Executor::drain(const Work& work, const std::string& call) {
  if (!is_streaming()) return;
  setting_.mesh.meet(call);
  Turn turn{work, call};
  run(stream_->drain(), turn);
  stashes_.clear();
  version_ = 0;
}

void Executor::run(const std::vector<Program>& programs, Turn& turn) try {
  require_gradients_kept();
  Program program = programs[shape_.worker(place_.position, place_.replica)];
  // A memory budget has no headroom for what is kept between dI and dW, unless the schedule itself
  // splits backward.
  if (!stream_ && !(setting_.keeper != nullptr && setting_.keeper->follower))
    program = hasten_last_gradients(std::move(program));
  for (size_t i = 0; i < program.size(); ++i) {
    perform(program[i], std::span(program).subspan(i + 1), turn);
    // Forward passes alone would run ahead without bound. An interleaved stage waits for this rank.
    release(turn.training || shape_.chunks > 1 ? SIZE_MAX : shape_.stages());
  }
  if (!turn.training) {
    release(0);
    flights_.clear();
  }
  changes_when_left_ = setting_.binding.gradients().changes();
  if (turn.total.defined()) turn.tally.loss = turn.total.item<double>();
} catch (const std::exception& error) {
  abandon_stages(concat(turn.call, " raised ", first_line_of(error)));
  for (auto& [key, flight] : flights_)
    std::ranges::move(flight.result.offers, std::back_inserter(standing_offers_));
  flights_.clear();
  if (stream_) stream_.emplace(setting_.schedule, shape_, setting_.vertical_sync);
  stashes_.clear();
  version_ = 0;
  terms_since_update_ = 0;
  throw;
}

void Executor::perform(const Action& action, std::span<const Action> later, Turn& turn) {
  if (action.kind == Deed::kUpdate) return update(later, turn);
  const bool missing = action.kind == Deed::kSitOut || missing_.contains(action.micro_batch);
  const FlightKey key{action.micro_batch, action.stage};
  if (missing) {
    if (is_last(action.stage) && (action.is_joint() || action.kind == Deed::kBackwardInput))
      agree_on_divisor(0, turn);
  } else if (action.kind == Deed::kForward) {
    const Phase phase(Lane::kPasses, Activity::kForward, "forward", describe_pass(action));
    forward(action, turn);
  } else if (action.kind == Deed::kSendActivations) {
    setting_.mesh.courier().send(rank_of(action.stage + 1, action.micro_batch),
                                 key_of(action.micro_batch, "log", action.stage),
                                 {encode(std::exchange(flights_.at(key).result.transcript, {}))});
  } else if (action.kind == Deed::kSendGradients) {
    send_gradients(action, flights_.at(key));
  } else if (action.is_joint() || action.kind == Deed::kBackwardInput) {
    const Phase phase(Lane::kPasses, Activity::kBackward, "backward", describe_pass(action));
    backward(action, turn);
  }
  // P2P messages are buffered as they arrive, so receiving is part of the pass that needs them.
  if (action.is_joint()) end_joint_turn();
}

void Executor::forward(const Action& action, Turn& turn) {
  const auto [kind, stage, micro_batch, version] = action;
  const LossProgram program{[&] { return turn.work.loss_of(action.micro_batch - turn.first); },
                            turn.work.leave};
  Flight flight{.result = {}, .stash = turn.training ? stash_of(version) : nullptr};

  const PassScope with_statistics(turn.statistics != nullptr ? unowned(*turn.statistics) : nullptr);
  const PassScope stashed(flight.stash);
  if (shape_.stages() == 1) {
    flight.result.loss = program.run();
  } else {
    Transcript transcript;
    if (stage > 0) {
      const Stopwatch watch(setting_.binding.shards().times().wait);
      transcript = decode<Transcript>(setting_.mesh.courier()
                                          .receive(key_of(micro_batch, "log", stage - 1),
                                                   concat("the forward pass of stage ", stage - 1))
                                          .text);
    }
    const HiddenFrom in_step(Place::kReplicaSync);
    const OwnRandomNumbers numbers(checksum(concat(turn.seed, " ", micro_batch - turn.first)),
                                   setting_.binding.shards().store().device());
    StageRun::Setting setting = setting_for(stage, micro_batch);
    setting.data = turn.work.data;
    setting.given = &turn.given;
    flight.result = StageRun::run(setting, std::move(transcript), program);
    // loss_fn itself may have added a hook.
    if (const std::string refusal = tied_hook_refusal(turn.work); turn.training && !refusal.empty())
      fail(refusal);
  }
  if (shape_.stages() > 1 || stream_) flight.suspended = suspend_pass();

  // Otherwise little is exposed but what autograd keeps anyway, and it may stay until backward.
  const bool releasing = setting_.keeper != nullptr || !turn.training;
  flight.awaits_release = releasing && !is_last(stage);
  for (int earlier = 0; releasing && is_last(stage) && earlier < stage; ++earlier) {
    setting_.mesh.courier().send(rank_of(earlier, micro_batch),
                                 key_of(micro_batch, "release", earlier), {});
  }
  if (is_last(stage)) count_loss(flight, turn);
  if (turn.training || !is_last(stage))
    flights_.emplace(FlightKey(micro_batch, stage), std::move(flight));
}

void Executor::count_loss(Flight& flight, Turn& turn) {
  const Loss& loss = *flight.result.loss;
  check_loss(loss.value);
  flight.count = loss.count.value_or(1);
  if (!(flight.count >= 0 && std::isfinite(flight.count))) {
    fail("loss_fn returned a count of ", flight.count, "; it must be 0 or more");
  }
  ++(loss.count ? turn.tally.sums : turn.tally.means);
  // A mean over nothing, multiplied back into a sum, is NaN.
  if (flight.count == 0 && !(loss.value.requires_grad() && loss.value.isfinite().item<bool>())) {
    return flight.result.loss.reset();
  }
  turn.tally.count += flight.count;
  const at::Tensor value = loss.value.detach().to(at::kDouble).reshape({});
  turn.total = turn.total.defined() ? turn.total.add(value) : value;
}

void Executor::release(size_t most) {
  auto held = static_cast<size_t>(
      std::ranges::count_if(flights_, [](auto& each) { return each.second.awaits_release; }));
  for (auto& [key, flight] : flights_) {
    if (!flight.awaits_release) continue;
    const std::string name = key_of(key.first, "release", key.second);
    if (held > most) {
      setting_.mesh.courier().receive(name, "the last stage's forward pass");
    } else if (!setting_.mesh.courier().poll(name)) {
      continue;
    }
    flight.awaits_release = false;
    flight.result.offers.clear();
    --held;
  }
}

std::shared_ptr<Stash> Executor::stash_of(int64_t version) {
  // PipeDream's last stage runs backward before it next updates.
  const bool immediate = setting_.schedule == Schedule::kPipeDream &&
                         place_.position + 1 == shape_.positions() && version == version_ &&
                         shape_.replicas.back() == 1;
  if (!stream_ || immediate) return nullptr;
  if (version == version_ && !stashes_.contains(version))
    stashes_[version] = std::make_shared<Stash>(setting_.binding);
  return stashes_.at(version);
}

void Executor::update(std::span<const Action> later, Turn& turn) {
  int64_t oldest = is_streaming() ? stream_->oldest_version(place_.position) : INT64_MAX;
  for (const Action& action : later) {
    if (action.kind == Deed::kForward) oldest = std::min(oldest, action.version);
  }
  stashes_.erase(stashes_.begin(), stashes_.lower_bound(oldest));
  if (oldest <= version_ && !stashes_.contains(version_))
    stashes_[version_] = std::make_shared<Stash>(setting_.binding);
  // A custom Function that has saved a parameter reads it from the stash, so the update must not
  // show in the version counter.
  std::vector<std::pair<c10::VariableVersion, uint32_t>> versions;
  versions.reserve(setting_.binding.weights().count());
  for (int i = 0; i < setting_.binding.weights().count(); ++i) {
    const c10::VariableVersion& counter = version_counter(setting_.binding.weights().shown(i));
    versions.emplace_back(counter, counter.current_version());
  }
  turn.work.update(std::exchange(terms_since_update_, 0));
  for (auto& [counter, version] : versions) counter.set_version(version);
  ++version_;
}

at::Tensor Executor::rehearse(const LossProgram& program, const NamedTensors& buffers) {
  if (shape_.stages() == 1) return program.run().value;
  mark_buffers(marks_, buffers);
  const HiddenFrom in_step(Place::kReplicaSync);
  const OwnRandomNumbers numbers(0, setting_.binding.shards().store().device());
  Courier& courier = setting_.mesh.courier();
  at::Tensor total;
  const auto add = [&](const at::Tensor& part) { total = total.defined() ? total + part : part; };
  for (int stage = place_.position; stage < shape_.stages(); stage += shape_.positions()) {
    const bool again = rehearsed_.contains(stage);
    if (!again) {
      rehearsed_[stage] =
          stage == 0 ? Transcript()
                     : decode<Transcript>(
                           courier.receive(key_of(0, "log", stage - 1), "the example").text);
    }
    StageRun::Setting setting = setting_for(stage, 0);
    const bool offering = !again && place_.replica == 0;
    setting.purpose =
        offering ? StageRun::Purpose::kRehearsing : StageRun::Purpose::kRehearsingAgain;
    StageResult result = StageRun::run(setting, rehearsed_.at(stage), program);
    offered_bytes_[stage] = result.offered_bytes;
    if (result.loss) add(result.loss->value.to(at::kFloat).sum());
    for (const at::Tensor& output : result.outputs) add(output.sum(at::kFloat));
    if (!offering || is_last(stage)) continue;
    const int position = shape_.position_of(stage + 1);
    for (int replica = 0; replica < shape_.replicas[position]; ++replica) {
      courier.send(rank_of(stage + 1, replica), key_of(0, "log", stage),
                   {encode(result.transcript)});
    }
    flights_[{0, stage}].result.offers = std::move(result.offers);
  }
  return total.defined() ? total : at::zeros({});
}

}  // namespace aliquot
