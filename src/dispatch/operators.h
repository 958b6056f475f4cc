// What the interceptor must know of an operator beyond its schema.
#pragma once

#include <cstdint>
#include <string>

namespace aliquot {

enum class Role : uint8_t {
  kOrdinary,
  /// Reads no data itself. Operators that it calls are intercepted in their turn.
  kNoData,
  /// ones_like, with which autograd seeds a backward pass.
  kSeed,
  kZero,
  /// An embedding's max_norm.
  kRenormRows,
  /// torch.distributed's, for a whole group and for two ranks.
  kCollective,
  kTransfer,
};

inline bool communicates(Role role) {
  return role == Role::kCollective || role == Role::kTransfer;
}

/// What to do when an operator that wants one floating-point type is given several.
enum class Mixing : uint8_t {
  kLeave,
  /// Products: compute in the type of the weight, or else in half precision.
  kFollowWeight,
  /// The same, but on a CPU a mask may be fp32.
  kAttention,
  /// Losses and the like: compute in fp32.
  kWiden,
  /// Normalisation, whose running statistics are written and so cannot be cast.
  kNorm,
  /// Scatters: the first argument decides.
  kFollowSelf,
};

struct OperatorTraits {
  Role role = Role::kOrdinary;
  Mixing mixing = Mixing::kLeave;
  /// Its result or a sum inside it may pass fp16's range, so it runs in fp32, as under autocast.
  bool overflows_fp16 = false;
  /// Its result holds its arguments' values, as a backup of the weights does.
  bool copies = false;
};

/// `name` is like "aten::addmm".
OperatorTraits traits_of(const std::string& name);

}  // namespace aliquot
