#include "comm/group.h"

#include <algorithm>

#include "base/codec.h"
#include "base/transformed.h"
#include "comm/private_sockets.h"
#include "io/checksum.h"

namespace aliquot {
namespace {

std::vector<Group*>& all_groups() {
  static auto* const kGroups = new std::vector<Group*>();
  return *kGroups;
}

StorePtr group_store(const StorePtr& store, const char* use, const std::vector<int>& ranks) {
  return prefix_store(store, concat(use, "/", name_of_ranks(ranks)));
}

AllGather preparing_all_gather(const StorePtr& store, const char* use, int rank,
                               const std::vector<int>& ranks, Seconds timeout) {
  return store_all_gather(group_store(store, use, ranks), rank, static_cast<int>(ranks.size()),
                          timeout, "the other ranks in prepare()", ranks);
}

std::unique_ptr<Channel> private_local_channel(LocalLinks links) {
  for (const Descriptor& link : links) keep_from_children(link.get());
  return make_local_channel(std::move(links));
}

/// Called before a rank leaves, as the others may then abort transfers that it still needs.
void finish_queued_work(at::Device device, const Alarm& alarm) try {
  await(StreamPoint(device), alarm);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job or the device has failed
}

}  // namespace

std::string name_of_ranks(const std::vector<int>& ranks) {
  return to_hex(checksum(encode(ranks)));
}

Group::Group(int rank, const std::vector<int>& job_ranks, Links links, Seconds timeout, Group* root)
    : root_(root != nullptr ? *root : *this),
      links_(std::move(links)),
      sequencer_(rank, job_ranks, std::move(links_.control),
                 root != nullptr ? &root->sequencer_ : nullptr),
      timeout_(timeout) {}

Group::Links Group::link(Links links, const StorePtr& store, int rank,
                         const std::vector<int>& job_ranks, Seconds timeout) {
  const int size = static_cast<int>(job_ranks.size());
  const std::vector<int> neighbours = RankTree(rank, size).neighbours();
  std::optional<LocalLinks> sockets;
  if (size == 1) {
    sockets.emplace(1);
  } else if (links.hosts.count() == 1) {
    sockets = link_local_ranks(rank, size, neighbours,
                               preparing_all_gather(store, "links", rank, job_ranks, timeout));
  }
  links.one_host = sockets.has_value();
  links.control = sockets && (links.local || size == 1)
                      ? private_local_channel(std::move(*sockets))
                      : make_gloo_channel(group_store(store, "control", job_ranks), rank, size,
                                          neighbours, Closures::kReported, timeout);
  return links;
}

Group& Group::connect(const StorePtr& store, int rank, int size, bool local_allowed,
                      Seconds timeout) {
  const StorePtr own = fresh_prefix_store(store);
  const std::vector<int> ranks = first_ranks(size);
  std::vector<std::string> names = preparing_all_gather(
      own, "hosts", rank, ranks, timeout)((local_allowed ? "+" : "-") + host_name());
  const bool local = std::ranges::all_of(names, [](auto& vote) { return vote.starts_with('+'); });
  for (std::string& name : names) name.erase(0, 1);
  Links links = link({Hosts(names), local}, own, rank, ranks, timeout);
  return *all_groups().emplace_back(new Group(rank, ranks, std::move(links), timeout));
}

Group& Group::child(const StorePtr& store, const std::vector<int>& ranks, Seconds timeout) {
  if (std::ssize(ranks) == size()) return *this;
  if (const auto found = children_.find(ranks); found != children_.end()) return *found->second;
  const int own = rank_among(ranks, rank());
  auto* made =
      new Group(own, ranks, link({hosts().among(ranks), links_.local}, store, own, ranks, timeout),
                timeout_, this);
  const std::lock_guard lock(mutex_);
  return *(children_[ranks] = made);
}

void Group::connect_mailbox(const StorePtr& store, Seconds timeout) {
  if (mailbox_) return;
  const std::vector<int>& ranks = sequencer_.job_ranks();
  std::optional<LocalLinks> sockets;
  if (links_.local && one_host()) {
    sockets =
        link_local_ranks(rank(), size(), ranks,
                         preparing_all_gather(store, "mailbox links", rank(), ranks, timeout));
  }
  mailbox_ = std::make_unique<Mailbox>(
      sequencer_, sockets ? private_local_channel(std::move(*sockets))
                          : make_gloo_channel(group_store(store, "mailbox", ranks), rank(), size(),
                                              ranks, Closures::kIgnored, timeout));
}

void Group::leave_all(const std::optional<std::string>& cause) {
  std::vector<Group*> groups = all_groups();
  std::erase_if(groups, [](const Group* group) { return group->process_.forked(); });
  for (Group* group : groups) {
    if (!cause) continue;
    group->watchdog_.explain(*cause);
    group->sequencer_.abandon(concat("rank ", group->rank(), " ", *cause));
  }
  // Several exit handlers may call this.
  std::vector<DeviceBackend> backends;
  for (Group* group : groups) {
    for (const DeviceBackend& each : group->backends_to_abort()) {
      backends.push_back(each);
      finish_queued_work(each.device, group->sequencer_.alarm());
    }
    group->watchdog_.disarm();
  }
  // Newest first: that is where another rank may be waiting for this one.
  std::for_each(groups.rbegin(), groups.rend(), [](Group* group) {
    group->sequencer_.leave(group->timeout_);
    if (group->mailbox_) group->mailbox_->stop();
    group->watchdog_.join();
  });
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
  group->launch_order_.launch_directly([&] {
    group->sequencer_.launch_in_order(communicator.name, communicator.size,
                                      std::max(communicator.timeout, group->timeout_),
                                      "the other ranks in " + label, launch);
  });
}

BackendPtr Group::device_backend(const std::vector<c10::DeviceIndex>& devices, at::DeviceType type,
                                 const std::function<BackendPtr()>& make, Seconds timeout) {
  if (const auto found = device_backends_.find(devices); found != device_backends_.end()) {
    return found->second.backend;
  }
  DeviceBackend made{nullptr, at::Device(type, devices[rank()])};
  sequencer_.launch_in_order(name_of_ranks(sequencer_.job_ranks()), size(), timeout,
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

std::vector<DeviceBackend> Group::backends_to_abort() {
  return aborted_.exchange(true) ? std::vector<DeviceBackend>() : device_backends();
}

const BackendPtr& Group::gloo(const StorePtr& store, Seconds timeout) {
  if (!gloo_) {
    gloo_ = connect_gloo(group_store(store, "tensors", sequencer_.job_ranks()), rank(), size(),
                         timeout);
  }
  return gloo_;
}

int Group::register_model(Seconds timeout) {
  timeout_ = timeout;
  return ++models_;
}

}  // namespace aliquot
