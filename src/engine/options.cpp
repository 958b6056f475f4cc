#include "engine/options.h"

#include "config/config.h"

namespace aliquot {

void check_options(const Options& options) {
  resolve(options);
}

int chunks_of(const Options& options) {
  if (options.schedule != "interleaved" || options.pipeline == 1) return 1;
  return options.cuts.empty() ? 2 : static_cast<int>(options.cuts.size() + 1) / options.pipeline;
}

int64_t usual_micro_batches(const Options& options) {
  // GPipe's paper finds the bubble small enough from here on.
  return int64_t{4} * options.pipeline;
}

Policy policy_of(const Options& options, const Hosts& hosts) {
  return resolve(options).policy_on(hosts);
}

}  // namespace aliquot
