// What the options alone decide, before there is a model.
#pragma once

#include "aliquot/options.h"
#include "base/hosts.h"
#include "base/policy.h"

namespace aliquot {

/// Throws OptionError.
void check_options(const Options& options);

/// How many stages each position of the pipeline runs.
int chunks_of(const Options& options);
/// What memory is planned for under GPipe, which keeps something of every micro-batch.
int64_t usual_micro_batches(const Options& options);

/// For a data group on `hosts`. Everything is on the device.
Policy policy_of(const Options& options, const Hosts& hosts);

}  // namespace aliquot
