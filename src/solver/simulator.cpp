#include "solver/simulator.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace aliquot {
namespace {

// Copies run beside the operators, where there is memory for that, and hide about this much.
constexpr double kExposedShare = 0.5;
constexpr double kSecondsToStartAnything = 2e-5;

}  // namespace

std::pair<int64_t, bool> Simulator::Outcome::peak_moment() const {
  const bool in_backward = std::ranges::count(forward, peak) == 0;
  const std::vector<int64_t>& peaks = in_backward ? backward : forward;
  return {std::ranges::find(peaks, peak) - peaks.begin(), in_backward};
}

Simulator::Simulator(const Trace& trace, double bandwidth)
    : trace_(trace),
      bandwidth_(bandwidth),
      frees_(trace.operators.size() + 1),
      savers_(trace.values.size()),
      last_read_(trace.values.size(), -1),
      states_(trace.values.size()),
      is_touched_(trace.values.size()),
      dependents_(trace.operators.size()) {
  for (int value = 0; value < std::ssize(trace.values); ++value) {
    if (trace.values[value].freed != Trace::kNever)
      frees_[trace.values[value].freed].push_back(value);
  }
  for (int op = 0; op < std::ssize(trace.operators); ++op) {
    for (const int value : trace.operators[op].reads) last_read_[value] = op;
    for (const int value : trace.operators[op].saves) savers_[value].push_back(op);
  }
}

Simulator::State& Simulator::state(int value) {
  if (!is_touched_[value]) touched_.push_back(value);
  is_touched_[value] = true;
  return states_[value];
}

/// Also brings `extra_` up to date for a value that the program has just freed.
void Simulator::hold(int value, bool held) {
  State& own = state(value);
  const Trace::Value& traced = trace_.values[value];
  const bool freed = traced.freed <= now_;
  if (held && freed && own.swap && !own.in_tier && traced.bytes > 0) {
    own.in_tier = true;
    held = false;
    outcome_.swapped += traced.bytes;
    outcome_.largest_swapped = std::max(outcome_.largest_swapped, traced.bytes);
    outcome_.seconds += kSecondsToStartAnything + kExposedShare * traced.bytes / bandwidth_;
  }
  if (own.held != held) held_ += held ? traced.bytes : -traced.bytes;
  own.held = held;
  if (own.counted == (held && freed)) return;
  own.counted = !own.counted;
  extra_ += own.counted ? traced.bytes : -traced.bytes;
}

void Simulator::forget_maker(int value) {
  const int maker = std::exchange(state(value).maker, -1);
  if (maker < 0 || --dependents_[maker] > 0) return;
  for (const int input : trace_.operators[maker].reads) release(input);
}

void Simulator::release(int value) {
  if (--state(value).holders > 0) return;
  hold(value, false);
  forget_maker(value);
  states_[value] = {};
}

void Simulator::claim(int value, int segment, ActivationPolicy activation_policy, bool saving) {
  State& own = state(value);
  ++own.holders;
  const bool dropped = own.maker >= 0 && own.segment == segment;
  if (!own.claimed && (saving || !dropped)) {
    own.claimed = true;
    own.swap = activation_policy.swap;
  }
  if (dropped || own.held || own.in_tier) return;
  hold(value, true);
  forget_maker(value);
}

void Simulator::forward(int op, int segment, ActivationPolicy activation_policy) {
  const Trace::Operator& traced = trace_.operators[op];
  now_ = op;
  for (const int value : frees_[op]) {
    if (states_[value].held) hold(value, true);
  }
  outcome_.forward.push_back(traced.forward_peak + extra_);
  for (const int value : traced.makes) {
    const Trace::Value& made = trace_.values[value];
    if (!activation_policy.recompute || !made.droppable || states_[value].holders > 0) continue;
    if (made.previous >= 0 &&
        (states_[made.previous].maker < 0 || states_[made.previous].segment != segment)) {
      continue;
    }
    state(value) = {.holders = 1, .maker = op, .segment = segment};
    born_.push_back(value);
    if (dependents_[op]++ > 0) continue;
    for (const int input : traced.reads) claim(input, segment, activation_policy, false);
  }
  for (const int value : traced.saves) {
    ++state(value).saves;
    claim(value, segment, activation_policy, true);
  }
}

/// What is saved here and used from `end_of_part` on, a later segment would have us keep.
void Simulator::end_segment(int end_of_part, bool readers_keep) {
  for (const int value : born_) {
    if (states_[value].saves == 0) continue;
    if (std::max(savers_[value].back(), readers_keep ? last_read_[value] : 0) < end_of_part)
      continue;
    hold(value, true);
    forget_maker(value);
  }
  for (const int value : std::exchange(born_, {})) release(value);
}

void Simulator::fetch(int value) {
  if (states_[value].held || !states_[value].in_tier) return;
  hold(value, true);
  fetched_.push_back(value);
  outcome_.seconds +=
      kSecondsToStartAnything + kExposedShare * trace_.values[value].bytes / bandwidth_;
}

void Simulator::replay(int value, int op) {
  const auto is_missing = [&](int each) {
    return states_[each].maker >= 0 && trace_.values[each].freed != Trace::kNever;
  };
  if (!is_missing(value)) return;
  std::set<int> makers{states_[value].maker};
  std::map<int, int> readers;
  for (auto at = makers.end(); at != makers.begin();) {
    for (const int input : trace_.operators[*--at].reads) {
      if (!is_missing(input)) continue;
      ++readers[input];
      makers.insert(states_[input].maker);
    }
  }
  int64_t passing = 0;
  for (const int maker : makers) {
    const Trace::Operator& traced = trace_.operators[maker];
    for (const int input : traced.reads) fetch(input);
    int64_t& peak = outcome_.backward[op - begin_];
    peak = std::max(peak,
                    trace_.operators[op].backward_start + extra_ + passing + traced.working_bytes);
    outcome_.seconds += kSecondsToStartAnything + traced.seconds;
    outcome_.replayed.push_back({maker, op});
    for (const int input : traced.reads) {
      const auto found = readers.find(input);
      if (found != readers.end() && --found->second == 0) passing -= trace_.values[input].bytes;
    }
    for (const int made : traced.makes) {
      if (states_[made].maker != maker || !is_missing(made)) continue;
      if (states_[made].saves > 0) {
        readers.erase(made);
        states_[made].swap = false;
        outcome_.recomputed += trace_.values[made].bytes;
        hold(made, true);
        forget_maker(made);
      } else if (readers.contains(made)) {
        passing += trace_.values[made].bytes;
      }
    }
  }
}

void Simulator::drop_far(int op) {
  std::erase_if(fetched_, [&](int value) {
    const auto is_near = [&](int saver) { return saver <= op && saver > op - kNearOperators; };
    if (std::any_of(savers_[value].begin(), savers_[value].end(), is_near)) return false;
    hold(value, false);
    return true;
  });
}

void Simulator::backward(int op) {
  const Trace::Operator& traced = trace_.operators[op];
  for (const int value : traced.saves) {
    fetch(value);
    replay(value, op);
    drop_far(op);
  }
  int64_t& peak = outcome_.backward[op - begin_];
  peak = std::max(peak, traced.backward_peak + extra_);
  for (const int value : traced.saves) {
    --states_[value].saves;
    release(value);
  }
}

Simulator::Outcome Simulator::run(std::span<const PassSegment> segments, int end,
                                  bool readers_keep) {
  const int all = static_cast<int>(trace_.operators.size());
  begin_ = segments.front().begin;
  for (int segment = 0; segment < std::ssize(segments); ++segment) {
    const bool last = segment + 1 == std::ssize(segments);
    for (int op = segments[segment].begin; op < (last ? end : segments[segment + 1].begin); ++op) {
      forward(op, segment, segments[segment].activation_policy);
    }
    end_segment(last ? end : all, readers_keep);
  }
  return run_backward(end);
}

bool Simulator::is_time_to_cut(int op, int64_t held_elsewhere) const {
  int64_t dropped = 0;
  int64_t crossing = 0;
  for (const int value : born_) {
    const Trace::Value& traced = trace_.values[value];
    if (traced.freed > op) {
      crossing += traced.bytes;
    } else if (states_[value].saves > 0) {
      dropped += traced.bytes;
    }
  }
  return ends_segment(born_.size(), dropped, held_ + held_elsewhere, crossing);
}

Simulator::Outcome Simulator::run_unplanned(ActivationPolicy policy, int64_t held_elsewhere) {
  const int all = static_cast<int>(trace_.operators.size());
  begin_ = 0;
  for (int op = 0, segment = 0; op < all; ++op) {
    if (policy.recompute && is_time_to_cut(op, held_elsewhere)) {
      end_segment(all, true);
      ++segment;
    }
    forward(op, segment, policy);
  }
  end_segment(all, true);
  return run_backward(all);
}

Simulator::Outcome Simulator::run_backward(int end) {
  now_ = static_cast<int>(trace_.operators.size());
  for (const int value : touched_) {
    if (!states_[value].held) continue;
    hold(value, true);
    const bool inherited = !savers_[value].empty() && savers_[value].front() < begin_;
    if (states_[value].counted && !inherited) outcome_.carried += trace_.values[value].bytes;
  }
  outcome_.backward.resize(end - begin_);
  for (int op = end - 1; op >= begin_; --op) backward(op);

  for (const auto* peaks : {&outcome_.forward, &outcome_.backward}) {
    for (const int64_t bytes : *peaks) outcome_.peak = std::max(outcome_.peak, bytes);
  }
  for (const int value : std::exchange(touched_, {})) {
    states_[value] = {};
    is_touched_[value] = false;
  }
  std::fill(dependents_.begin() + begin_, dependents_.begin() + end, 0);
  fetched_.clear();
  extra_ = held_ = 0;
  return std::exchange(outcome_, {});
}

}  // namespace aliquot
