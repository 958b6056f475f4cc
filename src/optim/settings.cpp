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
  const auto narrow = [](double value) { return static_cast<float>(value); };
  Update u{.rule = rule(), .gradient_factor = maximize ? -1.0F : 1.0F, .rate = narrow(lr)};
  if (decoupled_weight_decay) {
    u.shrink = narrow(1 - lr * weight_decay);
  } else {
    u.decay = narrow(weight_decay);
  }
  if (algorithm == Algorithm::kSgd) {
    u.momentum = narrow(momentum);
    // Torch starts the buffer at the first gradient, undamped.
    u.intake = step == 1 ? 1 : narrow(1 - dampening);
    u.of_gradient = nesterov ? 1 : 0;
    u.of_buffer = nesterov ? u.momentum : 1;
    return u;
  }
  u.one_minus_beta1 = narrow(1 - beta1);
  u.beta2 = narrow(beta2);
  u.one_minus_beta2 = narrow(1 - beta2);
  u.epsilon = narrow(eps);
  u.correction1 = narrow(1 / (1 - std::pow(beta1, step)));
  u.correction2 = narrow(1 / std::sqrt(1 - std::pow(beta2, step)));
  return u;
}

}  // namespace aliquot
