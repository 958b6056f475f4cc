#pragma once

#include "base/codec.h"
#include "base/transformed.h"
#include "comm/group.h"

namespace aliquot {

/// One model's handle on a Group, and its sync points; see [Note: groups]. A sync point waits until
/// all ranks have made `call`, and all work enqueued before it is done.
struct Communicator {
  Group* group = nullptr;
  int model = 0;
  Seconds timeout{};
  /// Groups within this one. Its fences go to them too, so that their work goes on without this
  /// rank, and is waited for.
  std::vector<Group*> subgroups = {};
  /// Runs at the end of each sync point that all ranks must reach.
  std::function<void(const std::string& call)> after_sync_point = nullptr;

  int rank() const { return group->rank(); }
  int size() const { return group->size(); }
  Sequencer& sequencer() const { return group->sequencer(); }
  /// In ascending order.
  const std::vector<int>& job_ranks() const { return sequencer().job_ranks(); }
  int job_rank() const { return job_ranks()[rank()]; }
  /// The rank here of a job rank, or `size()` if it has none.
  int rank_of(int job_rank) const;
  const Hosts& hosts() const { return group->hosts(); }

  void wait(const Sequencer::WorkHandle& handle, std::string_view what) const {
    sequencer().wait(handle, timeout, what);
  }

  /// Waits at a fence. It handles interrupts meanwhile; a fence that is one ends with its handler.
  Sequencer::WorkHandle pass_fence(const Request& fence) const;

  /// A sync point. Gives the distinct values that the ranks have, in the order of their first
  /// ranks; where they are few, its cost does not grow with the group. Replaces `terms` with their
  /// sums over the ranks, as `sum_in_tree_order` has them.
  template <class T>
  std::vector<RankValue<T>> all_gather_and_sum(const std::string& call, const T& value,
                                               std::vector<double>& terms,
                                               RequestKind kind = RequestKind::kSyncPoint) const {
    const Sequencer::WorkHandle passed = pass_fence({kind, model, call, encode(value), {}, terms});
    terms = passed->sums;
    return transformed(passed->payloads, [](const RankValue<std::string>& each) {
      return RankValue<T>{each.ranks, decode<T>(each.value)};
    });
  }
  /// `all_gather_and_sum` with nothing to sum.
  template <class T>
  std::vector<RankValue<T>> all_gather_distinct(const std::string& call, const T& value,
                                                RequestKind kind = RequestKind::kSyncPoint) const {
    std::vector<double> none;
    return all_gather_and_sum(call, value, none, kind);
  }
  /// A sync point. Gives every rank's `value`.
  template <class T>
  std::vector<T> all_gather_object(const std::string& call, const T& value) const {
    return by_rank(all_gather_distinct(call, value));
  }
  /// An optional `all_gather_object`: gives nothing if the other ranks are doing something else.
  template <class T>
  std::vector<T> try_all_gather_object(const std::string& call, const T& value) const {
    return by_rank(all_gather_distinct(call, value, RequestKind::kOptionalSyncPoint));
  }
  /// `all_gather_and_sum` with nothing to gather.
  std::vector<double> all_reduce_numbers(const std::string& call, std::vector<double> terms) const {
    all_gather_and_sum(call, false, terms);
    return terms;
  }
  void barrier(const std::string& call) const {
    pass_fence({RequestKind::kSyncPoint, model, call});
  }

  /// Collective; see SharedMemory::create.
  SharedMemory::Attempt share_memory(int64_t bytes, const std::string& call) const {
    return SharedMemory::create(
        rank(), size(), bytes,
        [&](const std::string& text) { return all_gather_object(call, text); }, timeout);
  }
};

/// Registers `service` under the communicator's model number, for as long as the result lives. The
/// ranks must pass a sync point before they use it.
template <class Kind>
std::shared_ptr<Kind> register_service(const Communicator& communicator,
                                       const std::shared_ptr<Kind>& service) {
  Sequencer& sequencer = communicator.sequencer();
  sequencer.add_service(communicator.model, service);
  return {service.get(),
          [service, &sequencer, id = communicator.model](Kind*) { sequencer.retire_service(id); }};
}

}  // namespace aliquot
