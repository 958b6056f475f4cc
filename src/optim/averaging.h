// Local SGD: HSDP shard groups step apart, and now and then all take the mean of their weights.
#pragma once

#include <set>

#include "optim/fused.h"
#include "shard/replicas.h"

namespace aliquot {

/// Collective over the job. Averages the parameters that any group has `changed`, and gives them.
std::vector<int> average_weights(Shards& shards, Replicas& replicas, const std::set<int>& changed,
                                 const std::string& call);
/// Collective over the job. All groups also take the highest step counts.
void average_moments(Shards& shards, Replicas& replicas, FusedOptimizer& optimizer,
                     const std::string& call);

}  // namespace aliquot
