#include "dispatch/effects.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "base/error.h"
#include "io/checksum.h"
#include "memory/buffer.h"

namespace aliquot {

std::optional<at::Generator> generator_of(const c10::OperatorHandle& op, ConstArguments arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return std::nullopt;
  std::optional<at::Device> device;
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) return argument.toGenerator();
    if (argument.isDevice()) device = argument.toDevice();
    if (argument.isTensor() && !device && argument.toTensor().defined()) {
      device = argument.toTensor().device();
    }
  }
  if (device && device->is_meta()) return std::nullopt;
  return at::globalContext().defaultGenerator(device.value_or(at::kCPU));
}

void move_aside(at::Generator generator, const std::string& signature) {
  const at::Tensor state = generator.get_state();
  const uint64_t seed = checksum(concat(checksum_of(state), signature));
  if (!generator.device().is_cpu()) return generator.set_offset(seed << 8 >> 4);
  at::mt19937 engine(seed);
  at::mt19937_data_pod data = engine.data();
  data.seed_ = generator.current_seed();
  engine.set_data(data);
  generator.get<at::CPUGeneratorImpl>()->set_engine(engine);
}

}  // namespace aliquot
