#include "dispatch/effects.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>

#include "base/error.h"
#include "io/checksum.h"
#include "memory/buffer.h"

namespace aliquot {

bool gives_view(const c10::FunctionSchema& schema) {
  const c10::AliasInfo* alias =
      schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  return alias != nullptr && !alias->isWrite();
}

bool writes_argument(const c10::FunctionSchema& schema, size_t position) {
  const c10::AliasInfo* alias = schema.arguments()[position].alias_info();
  return alias != nullptr && alias->isWrite();
}

bool is_updated_statistic(const c10::FunctionSchema& schema, Arguments arguments, size_t position) {
  if (!schema.arguments()[position].name().starts_with("running_")) return false;
  const auto flag = schema.argumentIndexWithName("training");
  const auto other = flag ? flag : schema.argumentIndexWithName("use_input_stats");
  if (!other) return schema.name().find("_stats") != std::string::npos;
  return arguments[*other].isBool() && arguments[*other].toBool();
}

std::optional<at::Generator> generator_of(const c10::OperatorHandle& op, Arguments arguments) {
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
