// The only file that sees ProcessGroupGloo. Torch does not ship Gloo's headers, so where they are
// missing the build supplies cmake/gloo_declarations: the class only points to Gloo's types.
#include <sched.h>
#include <sys/resource.h>

#include <future>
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

/// Gloo's event loop spins for as long as another thread holds a connection's lock, and so must not
/// preempt that thread on waking. It inherits SCHED_BATCH, which says just that, from this one.
c10::intrusive_ptr<c10d::ProcessGroupGloo::Options> start_event_loop(Seconds timeout,
                                                                     Connections connections) {
  using Gloo = c10d::ProcessGroupGloo;
  const sched_param priority{};
  sched_setscheduler(0, SCHED_BATCH, &priority);
  const auto milliseconds = std::chrono::duration_cast<std::chrono::milliseconds>(timeout);
  if (connections == Connections::kAll) return Gloo::Options::create_default(milliseconds);
  auto options = Gloo::Options::create(milliseconds);
  const std::string names = process_environment("GLOO_SOCKET_IFNAME").value_or("");
  options->devices = {names.empty() ? Gloo::createDefaultDevice(/*lazyInit=*/true)
                                    : Gloo::createDeviceForInterface(
                                          names.substr(0, names.find(',')), /*lazyInit=*/true)};
  return options;
}

/// The usual soft limit is 1,024 files, which a large job's connections would pass.
void allow_sockets(int count) {
  rlimit files{};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = std::min<rlim_t>(files.rlim_cur + count, files.rlim_max);
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace

BackendPtr connect_gloo(const StorePtr& store, int rank, int size, Seconds timeout,
                        Connections connections) {
  allow_sockets(size);
  // A program that makes its own process group does not go through `open_store`.
  choose_gloo_interface(host_of(store.get()),
                        store_all_gather(prefix_store(store, "addresses"), rank, size, timeout,
                                         "a Gloo group, which numbers its ranks from 0"));
  const auto options = std::async(std::launch::async, start_event_loop, timeout, connections).get();
  // Sending and receiving use none of its threads.
  options->threads = 1;
  return to_shared(c10::make_intrusive<c10d::ProcessGroupGloo>(
      c10::intrusive_ptr<c10d::Store>::reclaim_copy(store.get()), rank, size, options));
}

}  // namespace aliquot
