#pragma once

#include "step/synchronous.h"

namespace aliquot {

/// PipeDream: the schedule has each stage step on its own, as soon as that stage has its gradients.
class Delayed final : public Synchronous {
 public:
  using Synchronous::Synchronous;

  Assembly ranks() const override {
    const Mesh& mesh = *model().mesh();
    return mesh.grid().positions() > 1 ? mesh.position() : mesh.job();
  }

  bool begin_batch(const Work& /*work*/) const override { return false; }

  Tally end_batch(const Tally& own, const StepOnTerms& /*step*/) override {
    return all_reduce_tally(model(), own, kTrainStep);
  }
};

}  // namespace aliquot
