#pragma once

#include "model/agreement.h"
#include "optim/averaging.h"
#include "step/synchronous.h"

namespace aliquot {

/// Local SGD: each step group (see Mesh) steps on its own, and every `period` steps the groups
/// average their weights. `Step` is the policy within a group: Synchronous, or one derived from it.
template <class Step>
class LocalSgd final : public Step {
 public:
  LocalSgd(ShardedModel& model, ShardedOptimizer& optimizer, int64_t period)
      : Step(model, optimizer), period_(period) {}

  bool copies_are_equal(const Communicator& group) const override {
    return group.group == this->ranks().group;
  }

  void on_edits(const std::vector<RankEdits>& edits) override {
    for (const RankEdits& of_rank : edits) {
      for (const EditReport& report : of_rank.buffered) changed_.insert(report.parameter);
      changed_.insert(of_rank.merged.begin(), of_rank.merged.end());
    }
  }

  void mark_updated(int parameter) override {
    Step::mark_updated(parameter);
    changed_.insert(parameter);
  }

  void before_reading_weights(const std::string& call) override {
    const std::vector<int> averaged =
        average_weights(model().shards(), *model().replicas(), std::exchange(changed_, {}), call);
    for (const int parameter : averaged) model().weights().bump_version(parameter);
    model().weights().refresh(averaged);
  }

  void before_save() override {
    GradientClipper& clipper = optimizer().clipper;
    model().synchronize(kSave, {concat(clipper.stats().steps, " steps have been taken")});
    before_reading_weights(kSave);
    average_moments(model().shards(), *model().replicas(), *optimizer().fused, kSave);
    if (!model().params().traits().loss_scaled) return;
    // Gradients that are waiting on a rank carry the old scale, which only the shards remember.
    this->finish_reduction(this->ranks(), kSave);
    clipper.share_loss_scale(kSave);
  }

  const char* why_gradients_cannot_be_saved() const override {
    return "average_every= has no one sum to save";
  }

 private:
  using Step::model;
  using Step::optimizer;

  void update(const StepCall& step) override {
    Step::update(step);
    const GradientClipper& clipper = optimizer().clipper;
    if (clipper.optimizer_steps() % (period_ * clipper.settings().optimizers) != 0) return;
    model().synchronize(concat(kStep, ", which averages the weights"), step.fingerprint);
    before_reading_weights(kStep);
    copy_buffers_from_leader(model().shards(), step.buffers, true);
  }

  /// The parameters that this group has changed since the last average.
  std::set<int> changed_;
  int64_t period_;
};

}  // namespace aliquot
