#include "comm/group.h"

#include <algorithm>

#include "comm/chunked_transport.h"
#include "comm/private_sockets.h"

namespace aliquot {
namespace {

std::vector<Group*>& all_groups() {
  static auto* const kGroups = new std::vector<Group*>();
  return *kGroups;
}

/// Two groups share at most one rank, unless one contains the other. So three numbers name one.
std::string name_of(const char* use, const std::vector<int>& ranks) {
  return concat(use, "/", ranks.front(), "/", ranks.back(), "/", ranks.size());
}

StorePtr group_store(const StorePtr& store, const char* use, const std::vector<int>& ranks) {
  return prefix_store(store, name_of(use, ranks));
}

/// Called before a rank leaves, as the others may then abort transfers that it still needs.
void finish_queued_work(at::Device device, const Alarm& alarm) try {
  await(StreamPoint(device), alarm);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job or the device has failed
}

}  // namespace

Group::Group(int rank, const std::vector<int>& job_ranks, Links links, Seconds timeout,
             Sequencer* job, Sequencer::Worker worker)
    : links_(std::move(links)),
      sequencer_(rank, job_ranks, std::move(links_.control), job, worker),
      timeout_(timeout) {}

Group::Links Group::link(const StorePtr& store, int rank, const std::vector<int>& job_ranks,
                         bool local_allowed, Seconds timeout) {
  const int size = static_cast<int>(job_ranks.size());
  const AllGather all_gather = store_all_gather(group_store(store, "links", job_ranks), rank, size,
                                                timeout, "the other ranks in prepare()", job_ranks);
  std::vector<std::string> names = all_gather((local_allowed ? "+" : "-") + host_name());
  const bool local =
      size == 1 || std::ranges::all_of(names, [](auto& vote) { return vote.starts_with('+'); });
  for (std::string& name : names) name.erase(0, 1);
  Hosts hosts(names);
  std::optional<LocalLinks> links;
  if (hosts.count() == 1)
    links = size == 1 ? LocalLinks(1) : link_local_ranks(rank, size, all_gather);
  if (links && local) {
    for (const Descriptor& link : *links) keep_from_children(link.get());
  }
  return {std::move(hosts), links.has_value(), local,
          links && local ? make_local_control_channel(std::move(*links))
                         : make_gloo_control_channel(group_store(store, "control", job_ranks), rank,
                                                     size, timeout)};
}

Group& Group::connect(const StorePtr& store, int rank, int size, bool local_allowed,
                      Seconds timeout) {
  Links links = link(fresh_prefix_store(store), rank, first_ranks(size), local_allowed, timeout);
  return *all_groups().emplace_back(new Group(rank, first_ranks(size), std::move(links), timeout));
}

Group& Group::child(const StorePtr& store, const std::vector<int>& ranks, Sequencer::Worker worker,
                    Seconds timeout) {
  if (std::ssize(ranks) == size()) return *this;
  // One rank has no communicator.
  if (ranks.size() == 1) worker = Sequencer::Worker::kOwn;
  if (const auto found = children_.find({ranks, worker}); found != children_.end())
    return *found->second;
  const int own = rank_among(ranks, rank());
  Links links = link(store, own, ranks, links_.local, timeout);
  auto* made = new Group(own, ranks, std::move(links), timeout_, &sequencer_, worker);
  const std::lock_guard lock(mutex_);
  return *(children_[{ranks, worker}] = made);
}

void Group::leave_all(const std::optional<std::string>& cause) {
  for (Group* group : all_groups()) {
    if (cause) group->sequencer_.abandon(concat("rank ", group->rank(), " ", *cause));
  }
  // Several exit handlers may call this, and a back end is aborted once.
  static std::atomic<bool> left = false;
  const bool again = left.exchange(true);
  std::vector<DeviceBackend> backends;
  for (Group* group : all_groups()) {
    if (again || group->process_.forked()) continue;
    for (const DeviceBackend& each : group->device_backends()) {
      backends.push_back(each);
      finish_queued_work(each.device, group->sequencer_.alarm());
    }
  }
  // Newest first: that is where another rank may be waiting for this one.
  std::for_each(all_groups().rbegin(), all_groups().rend(),
                [](Group* group) { group->sequencer_.leave(group->timeout_); });
  abort_backends(backends);
}

void Group::announce_user_collective(int size, const std::string& label) {
  if (all_groups().empty() || size == 1) return;
  Group& group = *all_groups().back();
  const Request request{
      size == group.size() ? RequestKind::kUserCollective : RequestKind::kUserSubgroupCollective, 0,
      label};
  group.sequencer_.enqueue(request);
  const std::lock_guard lock(group.mutex_);
  for (const auto& [key, child] : group.children_) {
    if (child->size() > 1) child->sequencer_.enqueue(request);
  }
}

void Group::launch_user_collective(const UserCommunicator& communicator, const std::string& label,
                                   const std::function<void()>& launch) {
  Group* group = all_groups().empty() ? nullptr : all_groups().back();
  if (group == nullptr || communicator.size > group->size() || group->device_backends().empty()) {
    return launch();
  }
  group->sequencer_.launch_in_order(communicator.name, communicator.size,
                                    std::max(communicator.timeout, group->timeout_),
                                    "the other ranks in " + label, launch);
}

BackendPtr Group::device_backend(const std::vector<c10::DeviceIndex>& devices, at::DeviceType type,
                                 const std::function<BackendPtr()>& make, Seconds timeout) {
  if (const auto found = device_backends_.find(devices); found != device_backends_.end()) {
    return found->second.backend;
  }
  DeviceBackend made{nullptr, at::Device(type, devices[rank()])};
  sequencer_.launch_in_order(name_of("a back end", sequencer_.job_ranks()), size(), timeout,
                             "the other ranks in prepare()", [&] {
                               made.backend = make();
                               connect_backend(made);
                             });
  const std::lock_guard lock(mutex_);
  return device_backends_.emplace(devices, made).first->second.backend;
}

std::vector<DeviceBackend> Group::device_backends() {
  const std::lock_guard lock(mutex_);
  auto all = transformed(device_backends_, [](auto& each) { return each.second; });
  for (const auto& [key, child] : children_) {
    std::ranges::copy(child->device_backends(), std::back_inserter(all));
  }
  return all;
}

const BackendPtr& Group::gloo(const StorePtr& store, Seconds timeout) {
  if (!gloo_) {
    gloo_ = connect_gloo(group_store(store, "tensors", sequencer_.job_ranks()), rank(), size(),
                         timeout);
  }
  return gloo_;
}

std::vector<std::string> Communicator::pass_fence(const Request& fence,
                                                  std::span<const Communicator> beside) const {
  const std::string what = "the other ranks in " + fence.label;
  const auto enqueue_to = [&](const Communicator& other) {
    return other.sequencer().enqueue({fence.kind, other.model, fence.label});
  };
  while (true) {
    std::vector<std::pair<const Communicator*, Sequencer::WorkHandle>> others;
    for (const Communicator& other : beside) {
      if (other.group != group) others.emplace_back(&other, enqueue_to(other));
    }
    const Sequencer::WorkHandle handle = sequencer().enqueue(fence);
    wait(handle, what);
    for (auto& [other, its] : others) {
      // An interrupt that is over may have been left in that group's queues.
      for (other->wait(its, what); its->interrupted_for && !handle->interrupted_for;)
        other->wait(its = enqueue_to(*other), what);
    }
    if (handle->interrupted_for) sequencer().handle_interrupt(*handle->interrupted_for);
    if (!handle->interrupted_for || fence.kind == RequestKind::kInterrupt)
      return std::move(handle->payloads);
  }
}

int Group::register_model(Seconds timeout) {
  timeout_ = timeout;
  return ++models_;
}

}  // namespace aliquot
