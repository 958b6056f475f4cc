#include "engine/device.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>

#include <atomic>

#include "base/error.h"
#include "base/launch.h"
#include "init/deferred.h"
#include "internals/keys.h"

namespace aliquot {
namespace {

at::Device parse_device(const std::string& option) {
  try {
    return {option};
  } catch (const c10::Error&) {
    fail<OptionError>("device=\"", option,
                      R"(" names no device; use "auto", "cpu", "cuda" or one such as "cuda:1")");
  }
}

/// A launcher may show each rank its own device alone, and a script may have chosen one.
c10::DeviceIndex index_for_this_rank(const std::string& option, int rank, int count) {
  const c10::DeviceIndex current = at::accelerator::getDeviceIndex();
  if (count == 1 || current != 0) return current;
  const int local_rank = read_local_rank().value_or(rank % count);
  if (local_rank >= count) {
    fail<OptionError>("device=\"", option, "\" needs a device for local rank ", local_rank,
                      ", but this host has ", count, "; start at most ", count, " ranks on it");
  }
  return static_cast<c10::DeviceIndex>(local_rank);
}

}  // namespace

int count_devices(at::Device device) {
  return device.is_cpu() ? 1 : static_cast<unsigned char>(at::accelerator::deviceCount());
}

std::optional<c10::DeviceType> present_accelerator() {
  const std::optional<c10::DeviceType> type = at::accelerator::getAccelerator();
  // Tracing with fake tensors leaves a CUDA device behind that is counted and does not exist.
  if (type == at::kCUDA && !at::hasCUDA()) return std::nullopt;
  return type && at::accelerator::deviceCount() > 0 ? type : std::nullopt;
}

at::Device select_device(const std::optional<std::string>& option, at::Device own, int rank) {
  if (!option) return own;
  const std::optional<c10::DeviceType> accelerator = present_accelerator();
  at::Device device = *option == "auto" ? accelerator.value_or(at::kCPU) : parse_device(*option);
  if (device.is_cpu()) return at::kCPU;
  if (device.type() != accelerator) {
    fail<OptionError>("device=\"", *option, "\" is not available to torch here; \"auto\" takes a ",
                      "GPU if there is one, and otherwise the CPU");
  }
  const int count = count_devices(device);
  if (device.index() >= count) {
    fail<OptionError>("device=\"", *option, "\" is past this host's ", counted(count, "device"),
                      "; leave the number out to take this rank's");
  }
  if (!device.has_index()) {
    // A bare `model.cuda()` puts every rank's model on the first.
    device.set_index(own.type() == device.type() && own.index() != 0
                         ? own.index()
                         : index_for_this_rank(*option, rank, count));
  }
  at::accelerator::setDeviceIndex(device.index());
  return device;
}

void mention_idle_accelerator() {
  static std::atomic<bool> mentioned = false;
  const std::optional<c10::DeviceType> type = present_accelerator();
  if (!type || mentioned.exchange(true)) return;
  notice(concat("the model is on the CPU and trains there, though this host has a GPU; pass ",
                "device=\"", c10::DeviceTypeName(*type, true),
                R"(" to use that, or device="cpu" if the CPU is meant)"));
}

DeferredMove::DeferredMove(const std::vector<at::Tensor>& parameters, at::Device device) {
  const Unintercepted plain;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.device() == device) continue;
    const Moved& moved =
        moved_.emplace_back(Moved{parameter, parameter.variable_data(), parameter.grad()});
    parameter.set_data(defer_copy(moved.data, device));
    if (moved.gradient.defined()) parameter.mutable_grad() = moved.gradient.to(device);
  }
}

DeferredMove::~DeferredMove() {
  const Unintercepted plain;
  for (const Moved& moved : moved_) {
    moved.parameter.set_data(moved.data);
    moved.parameter.mutable_grad() = moved.gradient;
  }
  if (!moved_.empty()) finish_deferred(Tape::Fidelity::kQuick);
}

}  // namespace aliquot
