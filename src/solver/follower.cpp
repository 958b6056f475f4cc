#include "solver/follower.h"

#include <algorithm>
#include <cmath>

namespace aliquot {
namespace {

constexpr double kGrowth = 1.1;
constexpr int kLookahead = 8;

}  // namespace

Follower::Follower(std::shared_ptr<Planner> planner, int64_t limit, ActivationPlan plan)
    : planner_(std::move(planner)), limit_(limit), plans_{{0, std::move(plan)}} {
  const auto& operators = planner_->trace().operators;
  for (int op = 0; op < std::ssize(operators); ++op) {
    if (operators[op].first_parameter() >= 0) uses_[operators[op].first_parameter()].push_back(op);
  }
}

void Follower::restart() {
  growths_ = place_ = next_ = 0;
  ratio_ = 1;
  operators_ = seen_bytes_ = traced_bytes_ = 0;
}

void Follower::advance(std::string_view name, int parameter) {
  const auto& operators = planner_->trace().operators;
  ++operators_;
  int found = -1;
  if (const auto uses = uses_.find(parameter); uses != uses_.end()) {
    // Past its last use, this is another forward pass.
    const auto later =
        std::lower_bound(uses->second.begin(), uses->second.end(), next_ - kLookahead);
    const auto exact = std::lower_bound(later, uses->second.end(), next_);
    found = exact != uses->second.end() ? *exact : later != exact ? *later : uses->second.front();
  }
  const int end = std::min(next_ + kLookahead, static_cast<int>(operators.size()));
  for (int op = next_; found < 0 && op < end && operators[op].first_parameter() < 0; ++op) {
    if (operators[op].name == name) found = op;
  }
  matched_ = found >= 0 && operators[found].name == name;
  if (found < 0) return;
  place_ = found;
  next_ = found + 1;
}

void Follower::count_results(int64_t bytes) {
  if (!matched_) return;
  seen_bytes_ += bytes;
  traced_bytes_ += planner_->trace().operators[place_].result_bytes;
  if (traced_bytes_ == 0 || seen_bytes_ <= scaled(traced_bytes_) * 101 / 100) return;
  ratio_ = static_cast<double>(seen_bytes_) / traced_bytes_;
  growths_ = static_cast<int>(std::ceil(std::log(ratio_) / std::log(kGrowth)));
  if (plans_.contains(growths_)) return;
  plans_[growths_] = planner_->within(std::llround(limit_ / std::pow(kGrowth, growths_)));
}

bool Follower::has_outgrown() const {
  return growths_ > 0 ||
         operators_ > std::ssize(planner_->trace().operators) * 11 / 10 + kLookahead;
}

bool Follower::cannot_fit(int64_t bytes) const {
  return growths_ > 0 && ratio_ * planner_->smallest().outcome.peak > bytes;
}

int64_t Follower::scaled(int64_t bytes) const {
  return growths_ == 0 ? bytes : std::llround(bytes * std::pow(kGrowth, growths_));
}

const PassSegment& Follower::segment() const {
  const std::vector<PassSegment>& segments = plans_.at(growths_).segments;
  return *std::prev(std::ranges::upper_bound(segments, place_, {}, &PassSegment::begin));
}

int64_t Follower::forward_headroom(int place) const {
  const Simulator::Outcome& outcome = plans_.at(growths_).outcome;
  return outcome.forward.empty() ? 0 : scaled(outcome.peak - outcome.forward[place]);
}

int64_t Follower::backward_headroom(int from, int to) const {
  const Simulator::Outcome& outcome = plans_.at(growths_).outcome;
  if (outcome.backward.empty()) return 0;
  const auto first = outcome.backward.begin();
  return scaled(outcome.peak - *std::max_element(first + std::min(to + 1, from), first + from + 1));
}

}  // namespace aliquot
