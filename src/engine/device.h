// The `device` option: which device a rank takes, and how a model gets there.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <vector>

namespace aliquot {

/// How many devices of that type this host has; 1 for a CPU.
int count_devices(at::Device device);
/// Nothing unless the machine really has one.
std::optional<c10::DeviceType> present_accelerator();

/// Where a model that is on `own` is to train. If `option` names an accelerator, that becomes the
/// current device. `rank` stands in for the local rank if no launcher gave one. Throws OptionError.
at::Device select_device(const std::optional<std::string>& option, at::Device own, int rank);

/// Prints a line, once in a process, if the machine has an accelerator.
void mention_idle_accelerator();

/// Makes parameters deferred tensors on `device`, so that they take none of its memory until each
/// is copied into its shards. Unless `commit` is called, it ends by putting them back.
class DeferredMove {
 public:
  DeferredMove(const std::vector<at::Tensor>& parameters, at::Device device);
  DeferredMove(const DeferredMove&) = delete;
  DeferredMove& operator=(const DeferredMove&) = delete;
  ~DeferredMove();

  void commit() { moved_.clear(); }

 private:
  struct Moved {
    at::Tensor parameter;
    at::Tensor data;
    at::Tensor gradient;
  };

  std::vector<Moved> moved_;
};

}  // namespace aliquot
