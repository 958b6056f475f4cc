#include "plan/stages.h"

#include <numeric>
#include <set>

namespace aliquot {
namespace {

/// By value: whether one stage makes it for all, as it depends on a weight or a random number.
std::vector<bool> staged_values(const ModelTrace& model) {
  std::vector<bool> staged(model.trace.values.size());
  for (int op = 0; op < model.forward_calls; ++op) {
    const Trace::Operator& traced = model.trace.operators[op];
    const bool is = traced.random || !traced.parameters.empty() ||
                    std::ranges::any_of(traced.reads, [&](int value) { return staged[value]; });
    for (const int value : traced.makes) staged[value] = is;
  }
  return staged;
}

/// The plan counts the program's operators and the trace has primitives, so each cut is found
/// again: between the same two weights, where the least crosses.
std::vector<StageWork> find_stages(const ModelTrace& model, const StagePlan& plan,
                                   const std::vector<bool>& staged) {
  const std::vector<int64_t> crossing = bytes_across_cuts(model.trace, model.forward_calls, staged);
  std::vector<StageWork> stages{{{0, model.forward_calls}}};
  int last_with_weights = -1;
  int uses = 0;
  for (int op = 0; op < model.forward_calls && std::ssize(stages) < plan.stages(); ++op) {
    const std::vector<int>& parameters = model.trace.operators[op].parameters;
    if (parameters.empty()) continue;
    const int stage = static_cast<int>(stages.size()) - 1;
    const StagePlan::End& end = plan.ends[stage];
    const bool anchors = std::ranges::count(parameters, end.parameter) > 0;
    const bool later = std::ranges::count(plan.users[parameters.front()], stage) == 0;
    if (last_with_weights >= 0 && (later || (uses >= end.use && !anchors))) {
      const auto narrowest =
          std::min_element(crossing.begin() + last_with_weights + 1, crossing.begin() + op + 1);
      stages.back().calls.end = narrowest - crossing.begin();
      stages.push_back({{narrowest - crossing.begin(), model.forward_calls}});
      uses = 0;
      last_with_weights = -1;
      --op;
      continue;
    }
    uses += anchors ? 1 : 0;
    last_with_weights = op;
  }
  stages.resize(plan.stages(), {{model.forward_calls, model.forward_calls}});
  return stages;
}

int64_t scaled_bytes(int64_t bytes, double share) {
  return std::llround(static_cast<double>(bytes) * share);
}

/// A stage that outputs a sharded value all-gathers every sharded value that is still alive.
int64_t gathered_at_end(const ModelTrace& model, const TensorShares& shares,
                        const StageWork& stage) {
  const auto is_split = [&](int value) { return shares.values[value] < 1; };
  if (std::ranges::none_of(stage.outputs, is_split)) return 0;
  int64_t bytes = 0;
  for (int64_t call = stage.calls.begin; call < stage.calls.end; ++call) {
    for (const int value : model.trace.operators[call].makes) {
      const Trace::Value& made = model.trace.values[value];
      bytes += is_split(value) && made.freed > stage.calls.end ? made.bytes : 0;
    }
  }
  return bytes;
}

/// What tensor-parallel ranks exchange for the gradient of `value`, which `call` is its stage's
/// first to read, beyond what they would with no cut.
int64_t summed_for_received(const ModelTrace& model, const TensorShares& shares, int call,
                            int value) {
  const int64_t bytes = model.trace.values[value].bytes;
  if (shares.values[value] < 1) return bytes / 2;
  const bool shared_a_sum = shares.calls[call] < 1 && shares.summed_forward[call] == 0 &&
                            shares.summed_backward[call] == 0;
  return shared_a_sum ? bytes : 0;
}

bool makes_weights_gradient(const ModelTrace& model, int call) {
  return std::ranges::any_of(model.trace.operators[call].makes,
                             [&](int value) { return model.gradient_of[value] >= 0; });
}

int64_t held_in_split_backward(const ModelTrace& model, const TensorShares& shares,
                               const StageWork& stage) {
  std::set<int> values;
  for (const int call : stage.backward_calls) {
    const bool of_matmul = model.calls[model.calls[call].origin].summed_parameter >= 0;
    if (!of_matmul || !makes_weights_gradient(model, call)) continue;
    const std::vector<int>& reads = model.trace.operators[call].reads;
    values.insert(reads.begin(), reads.end());
  }
  int64_t bytes = 0;
  for (const int value : values) {
    if (model.trace.values[value].maker >= 0 && model.gradient_of[value] < 0)
      bytes += scaled_bytes(model.trace.values[value].bytes, shares.values[value]);
  }
  return bytes;
}

class PassWriter {
 public:
  PassWriter(const ModelTrace& model, const TensorShares& shares)
      : model_(model), shares_(shares) {}

  void add_forward(const StageWork& stage, int tensor, bool recomputing) {
    first_ = count();
    stage_ = &stage;
    numbers_.clear();
    for (int call = static_cast<int>(stage.calls.begin); call < stage.calls.end; ++call) {
      const Trace::Operator& whole = model_.trace.operators[call];
      Trace::Operator own{whole.name,         whole.parameters,
                          local(whole.reads), local(whole.makes),
                          local(whole.saves), whole.seconds * shares_.calls[call]};
      for (const int value : own.makes) {
        const Trace::Value& made = pass_.trace.values[value];
        own.result_bytes += made.previous < 0 ? made.bytes : 0;
      }
      // Each rank's term is as large as the sum.
      own.forward_peak = scratch_of(call) + shares_.summed_forward[call];
      own.working_bytes = own.result_bytes + own.forward_peak;
      if (recomputing && shares_.summed_forward[call] > 0) {
        own.reads = {static_cast<int>(pass_.trace.values.size())};
        own.saves.push_back(own.reads.front());
        own.seconds = 0;
        pass_.trace.values.push_back({shares_.summed_forward[call] / tensor, count()});
      }
      pass_.trace.operators.push_back(std::move(own));
      pass_.calls.push_back(call);
    }
    for (const int value : stage.outputs) {
      pass_.trace.values[numbers_.at(value)].droppable = false;
      pass_.trace.operators.back().saves.push_back(numbers_.at(value));
    }
    add_backward(stage);
  }

  RankPass finish() {
    if (count() == 0) {
      pass_.trace.operators.emplace_back();
      pass_.calls.push_back(model_.forward_calls - 1);
    }
    pass_.backward_seconds.resize(count());
    changes_.resize(count() + 1);
    std::partial_sum(changes_.begin(), changes_.end(), changes_.begin());
    for (int op = 0; op < count(); ++op) {
      Trace::Operator& own = pass_.trace.operators[op];
      own.forward_peak += changes_[op];
      own.backward_start += changes_.back();
      own.backward_peak += changes_.back();
    }
    return std::move(pass_);
  }

 private:
  int count() const { return static_cast<int>(pass_.trace.operators.size()); }
  int64_t bytes_of(int value) const {
    return scaled_bytes(model_.trace.values[value].bytes, shares_.values[value]);
  }
  int64_t scratch_of(int call) const {
    return scaled_bytes(model_.calls[call].scratch_bytes, shares_.calls[call]);
  }

  /// A value is there from its first use in the stage, until it is freed or the stage ends.
  int local(int value) {
    const auto [entry, fresh] = numbers_.try_emplace(value, std::ssize(pass_.trace.values));
    if (!fresh) return entry->second;
    Trace::Value own = model_.trace.values[value];
    const int maker = own.maker;
    const auto begin = static_cast<int>(stage_->calls.begin);
    own.maker = maker < begin ? -1 : first_ + maker - begin;
    const bool stays =
        own.freed > model_.forward_calls && stage_->calls.end == model_.forward_calls;
    const int64_t freed = std::min<int64_t>(own.freed, stage_->calls.end) - stage_->calls.begin;
    own.bytes = maker < 0 ? 0 : bytes_of(value);
    own.freed = stays || maker < 0 ? Trace::kNever : first_ + static_cast<int>(freed);
    own.droppable = own.droppable && own.maker >= 0;
    const auto previous = numbers_.find(own.previous);
    own.previous = previous == numbers_.end() ? -1 : previous->second;
    changes_.resize(first_ + stage_->calls.size() + 1);
    if (own.freed > count()) {
      changes_[count()] += own.bytes;
      if (own.freed != Trace::kNever) changes_[own.freed] -= own.bytes;
    }
    pass_.trace.values.push_back(own);
    return entry->second;
  }

  std::vector<int> local(std::vector<int> values) {
    for (int& value : values) value = local(value);
    return values;
  }

  void add_backward(const StageWork& stage) {
    pass_.backward_seconds.resize(count());
    // The live gradients, by the call before which they are freed.
    std::multimap<int, int> live;
    std::set<int> seen;
    int64_t bytes = 0;
    std::vector<bool> begun(stage.calls.size());
    for (const int call : stage.backward_calls) {
      const Trace::Operator& whole = model_.trace.operators[call];
      for (; !live.empty() && live.begin()->first <= call; live.erase(live.begin()))
        bytes -= bytes_of(live.begin()->second);
      const auto add = [&](int value, int freed) {
        if (model_.trace.values[value].maker < model_.forward_calls) return;
        if (!seen.insert(value).second || freed <= call) return;
        live.emplace(freed, value);
        bytes += bytes_of(value);
      };
      // Stages that share a parameter each take their own term of its gradient.
      for (const int value : whole.reads) {
        if (model_.gradient_of[value] < 0) add(value, model_.trace.values[value].freed);
      }
      const int64_t index = model_.calls[call].origin - stage.calls.begin;
      Trace::Operator& own = pass_.trace.operators[first_ + index];
      if (!begun[index]) own.backward_start = bytes;
      begun[index] = true;
      for (const int value : whole.makes) {
        const int freed = model_.trace.values[value].freed;
        const bool taken =
            model_.gradient_of[value] >= 0 && freed > stage.backward_calls.back() + 1;
        add(value, taken ? call + 1 : freed);
      }
      own.backward_peak = std::max(own.backward_peak, bytes + scratch_of(call));
      pass_.backward_seconds[first_ + index] += whole.seconds * shares_.calls[call];
    }
    // An operator with no backward of its own has what the next one starts with.
    for (int64_t index = 1; index < stage.calls.size(); ++index) {
      const auto own = pass_.trace.operators.begin() + first_ + index;
      if (!begun[index]) own->backward_start = own->backward_peak = std::prev(own)->backward_start;
    }
  }

  const ModelTrace& model_;
  const TensorShares& shares_;
  RankPass pass_;
  const StageWork* stage_ = nullptr;
  /// The first operator of the stage that is being added.
  int first_ = 0;
  /// The number in `pass_` of each of that stage's values.
  std::unordered_map<int, int> numbers_;
  /// By operator: what it adds to the bytes that the program holds.
  std::vector<int64_t> changes_;
};

}  // namespace

std::vector<StageWork> divide_into_stages(const ModelTrace& model, const TensorShares& shares,
                                          const StagePlan& plan) {
  const std::vector<bool> staged = staged_values(model);
  std::vector<StageWork> stages = find_stages(model, plan, staged);
  const auto stage_of = [&](int call) {
    const auto end = [](const StageWork& stage) { return stage.calls.end; };
    return static_cast<int>(std::ranges::upper_bound(stages, call, {}, end) - stages.begin());
  };
  // By value: the last stage that it has gone to.
  std::map<int, int> gone;
  for (int call = 0; call < std::ssize(model.calls); ++call) {
    const Trace::Operator& traced = model.trace.operators[call];
    const int stage = stage_of(model.calls[call].origin);
    StageWork& own = stages[stage];
    const double seconds = traced.seconds * shares.calls[call];
    own.sent_in_context.at(call < model.forward_calls ? 0 : 1) +=
        scaled_bytes(model.calls[call].sent_in_context, shares.calls[call]);
    own.sent_to_experts += model.calls[call].sent_to_experts;
    own.expert_layers += model.calls[call].sent_to_experts > 0 ? 1 : 0;
    if (call >= model.forward_calls) {
      (makes_weights_gradient(model, call) ? own.seconds.backward_weight
                                           : own.seconds.backward_input) += seconds;
      own.backward_calls.push_back(call);
      continue;
    }
    own.seconds.forward += seconds;
    own.summed_forward += shares.summed_forward[call];
    own.summed_backward += shares.summed_backward[call];
    own.sums += shares.summed_forward[call] > 0 ? 1 : 0;
    for (const int value : traced.reads) {
      const Trace::Value& read = model.trace.values[value];
      if (!staged[value] || read.maker >= own.calls.begin) continue;
      const int from = stage_of(read.maker);
      const int before = std::exchange(gone[value], stage);
      if (before == stage) continue;
      if (before == 0) stages[from].outputs.push_back(value);
      stages[from].sent[stage] += model.trace.values[value].bytes;
      if (!read.requires_grad) continue;
      own.sent[from] += model.trace.values[value].bytes;
      stages[from].returning_bytes += model.trace.values[value].bytes;
      own.summed_backward += summed_for_received(model, shares, call, value);
    }
  }
  for (StageWork& stage : stages) {
    stage.summed_forward += gathered_at_end(model, shares, stage) / 2;
    stage.split_backward_bytes = held_in_split_backward(model, shares, stage);
  }
  return stages;
}

RankPass pass_through(const ModelTrace& model, const TensorShares& shares,
                      const std::vector<const StageWork*>& stages, int tensor, bool recomputing) {
  PassWriter writer(model, shares);
  for (const StageWork* stage : stages) writer.add_forward(*stage, tensor, recomputing);
  return writer.finish();
}

}  // namespace aliquot
