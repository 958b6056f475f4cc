// Runtime's part in running the code of an optimizer that the engine has no kernel for.
#include "engine/lender.h"
#include "engine/runtime.h"
#include "engine/scope.h"
#include "params/weight_locks.h"

namespace aliquot {

std::vector<int> Runtime::parameters_of(const OptimizerSpec& optimizer) const {
  std::vector<int> parameters;
  for (const GroupSpec& group : optimizer.groups) {
    for (const at::Tensor& tensor : group.parameters) parameters.push_back(index_of(tensor));
  }
  return parameters;
}

void Runtime::make_lender(const std::vector<OptimizerSpec>& optimizers) {
  lender_ = std::make_shared<Lender>(*binding_);
  for (const OptimizerSpec& optimizer : optimizers) {
    if (optimizer.lending != Lending::kWhole) continue;
    const bool divided =
        mesh_->splits_model() ||
        (mesh_->world().size() > 1 && shards().store().policy().optimizer != Placement::kWhole);
    lender_->expect_whole(optimizer.name, divided ? optimizer.why_whole : "",
                          parameters_of(optimizer));
  }
}

void Runtime::run_own_step(const Assembly& assembly, const OptimizerSpec& optimizer) {
  {
    const Stopwatch watch(shards().times().update);
    lender_->lend(parameters_of(optimizer), optimizer.lending, assembly, kStep);
    try {
      const Intercepted users_code;
      optimizer.foreign_step();
    } catch (...) {
      lender_->cancel();
      throw;
    }
  }
  lender_->take_back(Lender::Purpose::kStep);
}

void Runtime::lend(const OptimizerSpec& optimizer, const std::string& call) {
  const EngineScope scope;
  const Assembly assembly = sum_gradients(call, {});
  lender_->lend(parameters_of(optimizer), optimizer.lending, assembly, call);
}

void Runtime::take_back() {
  const EngineScope scope;
  const WeightWriteLock alone;
  for (const int parameter : lender_->take_back(Lender::Purpose::kMethod)) {
    stepped_[parameter] = true;
    if (averaging_) averaging_->note(parameter);
    binding_->weights().bump_version(parameter);
  }
}

at::Tensor Runtime::broadcast_from_owner(const at::Tensor& parameter, const at::Tensor& bytes,
                                         const std::string& call) {
  const EngineScope scope;
  return lender_->broadcast(index_of(parameter), bytes, lender_->ranks().value_or(steppers()),
                            call);
}

}  // namespace aliquot
