#include "verify_programs.h"

#include <algorithm>
#include <array>
#include <bitset>

#include "base/error.h"

namespace aliquot {
namespace {

/// In the order of Action::Kind.
constexpr std::array kActionNames = {"the forward pass",        "the backward pass",
                                     "the input half",          "the weight half",
                                     "the send of activations", "the receive of activations",
                                     "the send of gradients",   "the receive of gradients",
                                     "the sitting out",         "the update"};

std::string describe_action(const Action& action) {
  return concat(kActionNames[static_cast<size_t>(action.kind)], " of micro-batch ",
                action.micro_batch, " at stage ", action.stage);
}

/// The other end of a send or a receive; any other action itself.
Action other_end(const Action& action) {
  switch (action.kind) {
    case kSendActivations:
      return {kReceiveActivations, action.stage + 1, action.micro_batch};
    case kReceiveActivations:
      return {kSendActivations, action.stage - 1, action.micro_batch};
    case kSendGradients:
      return {kReceiveGradients, action.stage - 1, action.micro_batch};
    case kReceiveGradients:
      return {kSendGradients, action.stage + 1, action.micro_batch};
    default:
      return action;
  }
}

class StrictRun {
 public:
  StrictRun(const PipelineShape& shape, int64_t micro_batches)
      : shape_(shape),
        micro_batches_(micro_batches),
        done_(shape.stages() * micro_batches),
        updates_(shape.workers()) {}

  void run(const std::vector<Program>& programs) {
    if (std::ssize(programs) != shape_.workers()) {
      fail("there are ", programs.size(), " programs for ", shape_.workers(), " workers");
    }
    programs_ = &programs;
    next_.assign(programs.size(), 0);
    for (bool moved = true; moved;) {
      moved = false;
      for (int worker = 0; worker < shape_.workers(); ++worker) {
        while (step(worker)) moved = true;
      }
    }
    std::vector<std::string> waits;
    for (int worker = 0; worker < shape_.workers(); ++worker) {
      if (const Action* action = head(worker)) {
        waits.push_back(concat("worker ", worker, " waits at ", describe_action(*action)));
      }
    }
    if (!waits.empty()) fail("deadlock: ", list_some(waits));
  }

  /// A pass that was run had its transfers, so those need no check.
  void check_complete(Directions directions) const {
    for (int stage = 0; stage < shape_.stages(); ++stage) {
      for (int64_t batch = 0; batch < micro_batches_; ++batch) {
        const Action pass{kForward, stage, batch};
        const auto require = [&](Action::Kind kind) {
          if (!did(kind, pass)) fail("no one does ", describe_action({kind, stage, batch}));
        };
        require(kForward);
        if (directions == Directions::kBoth) {
          require(did(kBackwardInput, pass) ? kBackwardWeight : kBackward);
        }
      }
    }
  }

 private:
  const Action* head(int worker) const {
    const Program& program = (*programs_)[worker];
    return next_[worker] < program.size() ? &program[next_[worker]] : nullptr;
  }

  size_t index(const Action& pass) const { return pass.stage * micro_batches_ + pass.micro_batch; }

  bool did(Action::Kind kind, const Action& pass) const {
    return done_[index(pass)][static_cast<size_t>(kind)];
  }

  void check_place(int worker, const Action& action) const {
    const int peer = other_end(action).stage;
    if (std::min(action.stage, peer) < 0 || std::max(action.stage, peer) >= shape_.stages() ||
        action.micro_batch < 0 || action.micro_batch >= micro_batches_) {
      fail("there is no such thing as ", describe_action(action));
    }
    const int pipeline_rank = shape_.pipeline_rank_of(action.stage);
    const bool own = action.kind == kSitOut || action.kind == kUpdate
                         ? worker >= shape_.worker(pipeline_rank, 0) &&
                               worker < shape_.worker(pipeline_rank + 1, 0)
                         : worker == shape_.worker_of(action.stage, action.micro_batch);
    if (!own) fail(describe_action(action), " is not for worker ", worker);
  }

  /// Does the worker's next action, together with its peers', unless it has to wait.
  bool step(int worker) {
    const Action* action = head(worker);
    if (action == nullptr) return false;
    check_place(worker, *action);
    if (action->is_joint()) return step_jointly(*action);
    const Action other = other_end(*action);
    const int peer = shape_.worker_of(other.stage, other.micro_batch);
    if (peer == worker) {
      finish(worker);
      return true;
    }
    if (head(peer) == nullptr || *head(peer) != other) return false;
    const bool sends = action->kind == kSendActivations || action->kind == kSendGradients;
    finish(sends ? worker : peer);
    finish(sends ? peer : worker);
    return true;
  }

  bool step_jointly(const Action& action) {
    const int pipeline_rank = shape_.pipeline_rank_of(action.stage);
    const int first = shape_.worker(pipeline_rank, 0);
    const int end = shape_.worker(pipeline_rank + 1, 0);
    for (int worker = first; worker < end; ++worker) {
      if (head(worker) == nullptr || !head(worker)->is_joint()) return false;
    }
    for (int worker = first; worker < end; ++worker) {
      const Action& other = *head(worker);
      check_place(worker, other);
      if (other.stage != action.stage || (other.kind == kUpdate) != (action.kind == kUpdate)) {
        fail(describe_action(action), " is in one turn with ", describe_action(other));
      }
      finish(worker);
    }
    return true;
  }

  void finish(int worker) {
    const Action& action = *head(worker);
    ++next_[worker];
    if (action.kind == kUpdate) ++updates_[worker];
    if (action.kind == kUpdate || action.kind == kSitOut) return;
    const bool began_backward = did(kBackward, action) || did(kBackwardInput, action);
    const bool begins_backward = action.kind == kBackward || action.kind == kBackwardInput;
    if (did(action.kind, action) || (begins_backward && began_backward)) {
      fail(describe_action(action), " is done twice");
    }
    if (action.version > updates_[worker]) {
      fail(describe_action(action), " uses version ", action.version, " after ", updates_[worker],
           " updates");
    }
    check_order(action);
    done_[index(action)].set(static_cast<size_t>(action.kind));
  }

  void check_order(const Action& action) const {
    const auto require = [&](Action::Kind kind, const Action& pass) {
      if (did(kind, pass)) return;
      fail(describe_action(action), " comes before ",
           describe_action({kind, pass.stage, pass.micro_batch}));
    };
    switch (action.kind) {
      case kForward:
        if (action.stage > 0) require(kReceiveActivations, action);
        break;
      case kBackward:
      case kBackwardInput:
        require(kForward, action);
        if (action.stage < shape_.stages() - 1) require(kReceiveGradients, action);
        break;
      case kBackwardWeight:
        require(kBackwardInput, action);
        break;
      case kSendActivations:
        require(kForward, action);
        break;
      case kSendGradients:
        if (!did(kBackwardInput, action)) require(kBackward, action);
        break;
      default:
        require(other_end(action).kind, other_end(action));
    }
  }

  const PipelineShape& shape_;
  int64_t micro_batches_;
  /// By stage and micro-batch: the kinds of action that have been done.
  std::vector<std::bitset<kActionNames.size()>> done_;
  /// By worker.
  std::vector<int64_t> updates_;
  const std::vector<Program>* programs_ = nullptr;
  std::vector<size_t> next_;
};

}  // namespace

void verify_programs(const PipelineShape& shape, const std::vector<std::vector<Program>>& pieces,
                     int64_t micro_batches, Directions directions) {
  StrictRun run(shape, micro_batches);
  for (const std::vector<Program>& programs : pieces) run.run(programs);
  run.check_complete(directions);
}

}  // namespace aliquot
