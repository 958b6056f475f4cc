#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "kernels/rules.h"

namespace aliquot {

enum class Algorithm : uint8_t { kSgd, kAdam, kLamb };

/// What torch calls the moments, in the order of their state buffers.
std::vector<std::string> moment_names(Algorithm algorithm);

/// One of an optimizer's parameter groups, as it stands at this step. Names are torch's.
struct ParameterGroup {
  std::vector<int> parameters = {};
  Algorithm algorithm = Algorithm::kSgd;
  double lr = 0;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;
  bool maximize = false;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  bool amsgrad = false;

  auto fields() {
    return std::tie(parameters, algorithm, lr, weight_decay, decoupled_weight_decay, maximize,
                    momentum, dampening, nesterov, beta1, beta2, eps, amsgrad);
  }

  /// LAMB takes two rules, and this gives the first.
  Rule rule() const;
  /// The coefficients of update number `step`, from 1. The gradient factor is `maximize`'s sign.
  Update update(int64_t step) const;
};

}  // namespace aliquot
