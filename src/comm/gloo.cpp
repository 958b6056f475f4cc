// The only file that sees ProcessGroupGloo. Torch does not ship Gloo's headers, so where they are
// missing the build supplies cmake/gloo_declarations: this class holds Gloo's types by pointer
// only.
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "comm/c10d.h"

namespace aliquot {

BackendPtr connect_gloo(const StorePtr& store, int rank, int size, Seconds timeout) {
  auto options = c10d::ProcessGroupGloo::Options::create_default(
      std::chrono::duration_cast<std::chrono::milliseconds>(timeout));
  // Sending and receiving use none of its threads.
  options->threads = 1;
  return to_shared<c10d::Backend>(c10::make_intrusive<c10d::ProcessGroupGloo>(
      c10::intrusive_ptr<c10d::Store>::reclaim_copy(store.get()), rank, size, options));
}

}  // namespace aliquot
