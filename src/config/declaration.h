// Declares each field of Options once. The check of its value, the comparison between ranks, the
// Python binding and Python's check of its type all read this list.
#pragma once

#include <limits>

#include "aliquot/options.h"

namespace aliquot {

/// Which Python values an option takes. Each kind has a reader in the package's `_options.py`.
enum class OptionKind : uint8_t {
  kFlag,
  kCount,
  kNumber,
  kSeconds,
  kSize,
  kChoice,
  kPrecision,
  kDevice,
  /// Ranks must agree only on whether it is set.
  kPath,
  kNames,
  kReplicas,
  kShardGroup,
  kTensorPlan,
};

struct OptionSpec {
  template <class... Types>
  using MemberOf = std::variant<Types Options::*...>;
  using Member = MemberOf<bool, int, double, std::string, std::vector<std::string>,
                          std::optional<int>, std::optional<int64_t>, std::optional<double>,
                          std::optional<std::string>, decltype(Options::replicas),
                          decltype(Options::tensor_plan), decltype(Options::shard_within)>;

  /// The valid values: a string among `choices`, if there are any, or a number in (above, most].
  struct Domain {
    std::vector<std::string> choices = {};
    double above = std::numeric_limits<double>::lowest();
    double most = std::numeric_limits<double>::infinity();
    /// Completes "name=value is not ...". Without it, the error lists the choices.
    std::string description = {};
  };

  std::string name;
  Member member;
  OptionKind kind;
  Domain domain = {};
  bool may_differ_by_rank = false;
};

/// The values of the `activations` option, from the quickest.
std::vector<std::string> activations_names();

/// One for each field of Options, in the order of the fields.
const std::vector<OptionSpec>& option_specs();

/// Throws OptionError for the first value that is outside its option's domain.
void check_domains(const Options& options);

/// The option called `name` as a Python keyword argument, such as `offload="disk"`.
std::string spell_option(const Options& options, std::string_view name);

/// What all ranks must agree on, one line for each option.
std::vector<std::string> fingerprint_of(const Options& options);

}  // namespace aliquot
