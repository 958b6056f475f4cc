#pragma once

#include "step/synchronous.h"

namespace aliquot {

/// PipeDream: the schedule has each stage step on its own, as soon as that stage has its gradients.
class Delayed final : public Synchronous {
 public:
  using Synchronous::Synchronous;

  const Communicator& ranks() const override {
    const Mesh& mesh = *model().mesh();
    return mesh.grid().pipeline_ranks() > 1 ? mesh[kStageDims] : mesh.job();
  }

  const char* why_gradients_are_hidden() const override {
    if (model().mesh()->grid().pipeline_ranks() == 1) return nullptr;
    return " needs all stages' gradients of one batch, and under PipeDream's schedules each stage "
           "steps by itself; use schedule=\"1f1b\"";
  }

  bool begin_batch(const StepInput& /*input*/) const override { return false; }

  LossTotals end_batch(const LossTotals& own, const StepOnMean& /*step*/) override {
    return all_reduce_losses(model(), own, kTrainStep);
  }
};

}  // namespace aliquot
