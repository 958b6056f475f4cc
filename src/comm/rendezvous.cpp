#include <thread>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/codec.h"
#include "base/interface.h"
#include "base/transformed.h"
#include "comm/c10d.h"
#include "comm/sequencer.h"

namespace aliquot {
namespace {

[[noreturn]] void fail_without_store(const std::string& waiting, const c10::Error& error) {
  fail("rank 0, or the launcher that serves the store, has gone", waiting, ": ",
       error.what_without_backtrace());
}

/// Waits for `key`, which is set once all of `arrivals` are. The store's own wait neither says who
/// is missing nor lets Ctrl-C through.
void await_key(
    c10d::Store& store, const std::string& key, const std::vector<std::string>& arrivals,
    Seconds timeout, const std::string& waiting, const std::vector<int>& job_ranks,
    const std::function<void()>& meanwhile = [] {}) {
  const auto start = Clock::now();
  for (Seconds pause{1e-3}; !store.check({key}); pause = std::min(pause * 1.5, Seconds(0.05))) {
    check_interrupt();
    meanwhile();
    if (Clock::now() - start > timeout) {
      std::vector<int> missing;
      for (int rank = 0; rank < std::ssize(arrivals); ++rank) {
        if (!store.check({arrivals[rank]})) missing.push_back(job_ranks[rank]);
      }
      if (store.check({key})) return;
      fail(missing.empty() ? "the last rank" : name_ranks(missing),
           " had not arrived after timeout=", timeout.count(), " seconds", waiting);
    }
    std::this_thread::sleep_for(pause);
  }
}

/// An all-gather under `name`. The last rank to arrive joins the texts, so that each other asks the
/// store for one key, in a job of any size.
std::vector<std::string> gather_at(
    c10d::Store& store, const std::string& name, const std::string& text, int rank, Seconds timeout,
    const std::string& waiting, const std::vector<int>& job_ranks,
    const std::function<void()>& meanwhile = [] {}) {
  const auto keys = transformed(first_ranks(static_cast<int>(job_ranks.size())),
                                [&](int peer) { return concat(name, "/", peer); });
  store.set(keys[rank], encode(text));
  if (store.add(name + "/count", 1) == std::ssize(keys)) {
    const auto text_of = [](auto& value) {
      return decode<std::string>(std::string(value.begin(), value.end()));
    };
    store.set(name + "/all", encode(transformed(store.multiGet(keys), text_of)));
  }
  await_key(store, name + "/all", keys, timeout, waiting, job_ranks, meanwhile);
  return decode<std::vector<std::string>>(store.get_to_str(name + "/all"));
}

/// A PrefixStore that no earlier start of the job has used. torchrun's store outlives a restart,
/// and its agents do not agree on how many there have been. So each rank draws a number that was
/// never drawn before, and is told rank 0's under that number.
StorePtr store_of_this_start(const StorePtr& store, const Launch& launch, Seconds timeout) {
  const StorePtr rendezvous = prefix_store(store, "aliquot/rendezvous");
  const std::string waiting = concat(" (rank ", launch.rank, " was waiting for the job to start)");
  try {
    std::string name = concat(rendezvous->add("drawn", 1));
    if (launch.rank != 0) {
      await_key(*rendezvous, name, {name}, timeout, waiting, {0});
      name = rendezvous->get_to_str(name);
    }
    int64_t told = 0;
    gather_at(*rendezvous, name, "", launch.rank, timeout, waiting, first_ranks(launch.size), [&] {
      if (launch.rank != 0) return;
      for (const int64_t drawn = rendezvous->add("drawn", 0); told < drawn;)
        rendezvous->set(concat(++told), name);
    });
    return prefix_store(store, "start " + name);
  } catch (const c10::Error& error) {
    fail_without_store(waiting, error);
  }
}

}  // namespace

StorePtr open_store(const Launch& launch, Seconds timeout) {
  if (launch.size == 1) return to_shared(c10::make_intrusive<c10d::HashStore>());
  c10d::TCPStoreOptions options;
  options.port = static_cast<uint16_t>(launch.master_port);
  options.isServer = launch.rank == 0 && !launch.agent_serves_store;
  options.waitWorkers = false;
  options.multiTenant = true;
  options.timeout = std::chrono::duration_cast<std::chrono::milliseconds>(timeout);
  StorePtr store;
  try {
    store = to_shared(c10::make_intrusive<c10d::TCPStore>(launch.master_address, options));
  } catch (const std::exception& error) {
    fail("rank ", launch.rank, " could not reach rank 0 at ", launch.master_address, ":",
         launch.master_port, " (MASTER_ADDR, MASTER_PORT): ", error.what());
  }
  store = store_of_this_start(store, launch, timeout);
  choose_gloo_interface(launch.master_address,
                        store_all_gather(fresh_prefix_store(store), launch.rank, launch.size,
                                         timeout, "the job to start"));
  return store;
}

StorePtr fresh_prefix_store(const StorePtr& store) {
  static std::atomic<int> prefixes = 0;
  return prefix_store(store, concat("aliquot/", prefixes++));
}

StorePtr prefix_store(const StorePtr& store, const std::string& prefix) {
  auto inner = c10::intrusive_ptr<c10d::Store>::reclaim_copy(store.get());
  return to_shared(c10::make_intrusive<c10d::PrefixStore>(prefix, std::move(inner)));
}

AllGather store_all_gather(StorePtr store, int rank, int size, Seconds timeout, std::string what,
                           std::vector<int> job_ranks) {
  if (job_ranks.empty()) job_ranks = first_ranks(size);
  return [=, store = std::move(store), what = std::move(what),
          calls = std::make_shared<int>(0)](const std::string& text) {
    const std::string waiting = concat(" (rank ", job_ranks[rank], " was waiting for ", what, ")");
    try {
      return gather_at(*store, concat((*calls)++), text, rank, timeout, waiting, job_ranks);
    } catch (const c10::Error& error) {
      fail_without_store(waiting, error);
    }
  };
}

}  // namespace aliquot
