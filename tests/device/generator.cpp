#include "generator.h"

#include <ATen/EmptyTensor.h>
#include <c10/util/hash.h>

#include <cstring>

#include "queues.h"

namespace late {
namespace {

constexpr uint64_t kOffsetStep = 4;

class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  struct State {
    uint64_t seed = c10::default_rng_seed_val;
    uint64_t offset = 0;
  };

  explicit DeviceGenerator(State state)
      : GeneratorImpl(late::device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state_(state) {}

  void set_current_seed(uint64_t seed) override { state_ = {seed, 0}; }
  uint64_t current_seed() const override { return state_.seed; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetStep == 0, "offset must be a multiple of 4");
    state_.offset = offset;
  }
  uint64_t get_offset() const override { return state_.offset; }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(State), "RNG state is wrong size");
    std::memcpy(&state_, state.data(), sizeof(State));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase state = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(state.data_ptr(), &state_, sizeof(State));
    return state.getIntrusivePtr();
  }

 private:
  DeviceGenerator* clone_impl() const override { return new DeviceGenerator(state_); }

  State state_;
};

}  // namespace

at::Generator make_generator() {
  return at::make_generator<DeviceGenerator>(DeviceGenerator::State{});
}

const at::Generator& default_generator() {
  static const auto* const kGenerator = new at::Generator(make_generator());
  return *kGenerator;
}

uint64_t draw_seed(at::Generator generator) {
  TORCH_CHECK(generator.device().type() == kType,
              "Expected a 'late' device type for generator but found '", generator.device(), "'");
  const std::lock_guard lock(generator.mutex());
  generator.set_offset(generator.get_offset() + kOffsetStep);
  // The CPU's engine takes only the low half of a seed.
  return c10::twang_mix64(c10::twang_mix64(generator.current_seed()) + generator.get_offset());
}

}  // namespace late
