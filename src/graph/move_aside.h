#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "base/error.h"
#include "io/checksum.h"
#include "memory/buffer.h"

namespace aliquot {

/// Moves `generator` to a stream of its own, one that another `signature` would not lead to.
/// `initial_seed()` stays what it was.
inline void move_aside(at::Generator generator, const std::string& signature) {
  const uint64_t seed = checksum(concat(checksum_of(generator.get_state()), signature));
  if (!generator.device().is_cpu()) return generator.set_offset(seed << 8 >> 4);
  at::mt19937 engine(seed);
  at::mt19937_data_pod data = engine.data();
  data.seed_ = generator.current_seed();
  engine.set_data(data);
  generator.get<at::CPUGeneratorImpl>()->set_engine(engine);
}

}  // namespace aliquot
