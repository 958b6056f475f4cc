#include "optim/settings.h"

namespace aliquot {

std::vector<std::string> moment_names(Algorithm algorithm) {
  if (algorithm == Algorithm::kSgd) return {"momentum_buffer"};
  return {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
}

Rule ParameterGroup::rule() const {
  if (algorithm == Algorithm::kSgd) return momentum == 0 ? Rule::kSgd : Rule::kMomentum;
  if (algorithm == Algorithm::kLamb) return Rule::kLambMeasure;
  return amsgrad ? Rule::kAmsgrad : Rule::kAdam;
}

Update ParameterGroup::update(int64_t step) const {
  const auto stored = [](double value) { return static_cast<float>(value); };
  Update u{.rule = rule(), .gradient_factor = maximize ? -1.0F : 1.0F, .rate = stored(lr)};
  if (decoupled_weight_decay) {
    u.shrink = stored(1 - lr * weight_decay);
  } else {
    u.decay = stored(weight_decay);
  }
  if (algorithm == Algorithm::kSgd) {
    u.momentum = stored(momentum);
    // Torch starts the buffer at the first gradient, undamped.
    u.intake = step == 1 ? 1 : stored(1 - dampening);
    u.of_gradient = nesterov ? 1 : 0;
    u.of_buffer = nesterov ? u.momentum : 1;
    return u;
  }
  u.one_minus_beta1 = stored(1 - beta1);
  u.beta2 = stored(beta2);
  u.one_minus_beta2 = stored(1 - beta2);
  u.epsilon = stored(eps);
  u.correction1 = stored(1 / (1 - std::pow(beta1, step)));
  u.correction2 = stored(1 / std::sqrt(1 - std::pow(beta2, step)));
  return u;
}

}  // namespace aliquot
