// Torch's default generators that a model on `device` draws from.
#pragma once

#include <ATen/Context.h>

namespace aliquot {

inline std::vector<at::Generator> generators_for(at::Device device) {
  std::vector<at::Generator> generators{at::globalContext().defaultGenerator(at::kCPU)};
  if (!device.is_cpu()) generators.push_back(at::globalContext().defaultGenerator(device));
  return generators;
}

inline std::string random_states(at::Device device) {
  std::string states;
  for (at::Generator& generator : generators_for(device)) {
    const std::lock_guard lock(generator.mutex());
    const at::Tensor state = generator.get_state();
    states.append(static_cast<const char*>(state.const_data_ptr()), state.nbytes());
  }
  return states;
}

inline void set_random_states(at::Device device, std::string_view states) {
  for (at::Generator& generator : generators_for(device)) {
    const std::lock_guard lock(generator.mutex());
    const at::Tensor state = generator.get_state();
    states.remove_prefix(states.copy(static_cast<char*>(state.data_ptr()), state.nbytes()));
    generator.set_state(state);
  }
}

}  // namespace aliquot
