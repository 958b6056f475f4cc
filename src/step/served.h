#pragma once

#include "activations/manager.h"
#include "optim/server.h"
#include "step/policy.h"

namespace aliquot {

/// The parameter server's client: a step pushes this rank's gradients, and waits only for ranks
/// that are more than `staleness` steps behind.
class Served final : public StepPolicy {
 public:
  Served(ShardedModel& model, ShardedOptimizer& optimizer, int staleness)
      : StepPolicy(model, optimizer), staleness_(staleness) {
    const auto server = std::make_shared<ParameterServer>(
        model.shared_shards(), optimizer.fused, staleness, optimizer.clipper.settings().max_norm);
    server_ = register_service(server->communicator(), server);
  }

  bool updates_in_background() const override { return true; }
  bool copies_are_equal(const Communicator& /*ranks*/) const override { return false; }

  void on_edits(const std::vector<RankEdits>& edits) override {
    follow_server();
    if (!std::exchange(pushed_, false) || staleness_ == 0) return;
    std::vector<int> edited;
    for (const RankEdits& of_rank : edits) {
      for (const EditReport& report : of_rank.buffered) edited.push_back(report.parameter);
    }
    if (edited.empty()) return;
    model().weights().refresh(edited);
    fail("parameter '", model().name(edited.front()),
         "' was changed in place while staleness= let other ranks update it, so the change was "
         "dropped; make it inside `with aliquot.gathered(model):`");
  }

  const char* why_gradients_are_hidden() const override {
    return " needs the sum of all ranks' gradients, which staleness= takes only as it updates; "
           "clip with "
           "max_grad_norm=, and aliquot.stats(model).grad_norm is that of the last update";
  }

  bool begin_batch(const StepInput& /*input*/) const override { return true; }

  LossTotals end_batch(const LossTotals& own, const StepOnMean& step) override {
    step(own.count);
    return own;
  }

  /// The server divides, by the counts of all the pushes that make up an update.
  bool divide_gradients(double count) override {
    count_ = count;
    return true;
  }

  const char* why_gradients_cannot_be_saved() const override {
    return "staleness= has no one sum to save";
  }

 private:
  void update(const StepCall& step) override {
    Weights& weights = model().weights();
    if (weights.edits().is_open()) {
      fail(kStep,
           " was called inside aliquot.gathered(), where staleness= cannot reach the weights; call "
           "it after the block");
    }
    end_pass();
    Gradients& gradients = model().gradients();
    gradients.flush();
    weights.notice_raw_edits();
    // An edit must take effect once, which needs a sync point.
    if (!report_edits(weights).empty())
      model().synchronize(concat(kStep, " after changing weights in place"));
    pushed_ = true;
    const bool abandoned = gradients.faults().was_abandoned();
    server_->step({step.groups, gradients.local_sums(), std::exchange(count_, 1), abandoned},
                  kStep);
    const bool skipped = follow_server();
    // With staleness, the update that was skipped may be of other steps than this one.
    if (abandoned || (staleness_ == 0 && skipped))
      model().params().buffer_backup().restore(step.buffers);
  }

  /// Does the training thread's part of the updates that the server has made since the last call.
  /// Gives whether it has skipped one.
  bool follow_server() {
    const ParameterServer::Report report = server_->take_report();
    for (const int parameter : report.changed) mark_updated(parameter);
    model().weights().refresh(report.changed);
    GradientClipper& clipper = optimizer().clipper;
    bool skipped = false;
    for (const auto& [norm, factor, out_of_memory] : report.updates) {
      skipped = skipped || out_of_memory || norm.first_not_finite >= 0;
      if (norm.first_not_finite >= 0) clipper.clear_unoptimized_gradients();
      if (out_of_memory) {
        clipper.count_out_of_memory(*out_of_memory, model().rank() == 0);
      } else {
        clipper.count_step(norm, factor, model().rank() == 0);
      }
    }
    return skipped;
  }

  std::shared_ptr<ParameterServer> server_;
  int staleness_;
  /// How many items the next push's loss is summed over.
  double count_ = 1;
  /// This rank has pushed since the last sync point, so the server may be updating at any time.
  bool pushed_ = false;
};

}  // namespace aliquot
