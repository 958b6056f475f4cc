// The only file that sees ProcessGroupGloo. Torch does not ship Gloo's headers, so where they are
// missing the build supplies cmake/gloo_declarations: the class only points to Gloo's types.
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/interface.h"
#include "comm/c10d.h"

namespace aliquot {
namespace {

std::string host_of(c10d::Store* store) {
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store)) {
    store = prefixed->getUnderlyingNonPrefixStore().get();
  }
  if (const auto* tcp = dynamic_cast<c10d::TCPStore*>(store)) return tcp->getHost();
  return process_environment("MASTER_ADDR").value_or("");
}

}  // namespace

BackendPtr connect_gloo(const StorePtr& store, int rank, int size, Seconds timeout) {
  // A program that makes its own process group does not go through `open_store`.
  choose_gloo_interface(host_of(store.get()),
                        store_all_gather(prefix_store(store, "addresses"), rank, size, timeout,
                                         "a Gloo group, which numbers its ranks from 0"));
  auto options = c10d::ProcessGroupGloo::Options::create_default(
      std::chrono::duration_cast<std::chrono::milliseconds>(timeout));
  // Sending and receiving use none of its threads.
  options->threads = 1;
  return to_shared(c10::make_intrusive<c10d::ProcessGroupGloo>(
      c10::intrusive_ptr<c10d::Store>::reclaim_copy(store.get()), rank, size, options));
}

}  // namespace aliquot
