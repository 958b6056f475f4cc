#include "comm/group.h"

#include <algorithm>

#include "comm/local_mailbox.h"

namespace aliquot {
namespace {

std::vector<Group*>& all_groups() {
  static auto* const kGroups = new std::vector<Group*>();
  return *kGroups;
}

/// Two groups share at most one rank, unless one is a part of the other. So three numbers name one.
StorePtr corner_of(const StorePtr& corner, const char* use, const std::vector<int>& ranks) {
  return named_corner(corner,
                      concat(use, "/", ranks.front(), "/", ranks.back(), "/", ranks.size()));
}

}  // namespace

struct Group::Links {
  Hosts hosts;
  bool one_host = false;
  bool local = false;
  std::unique_ptr<Mailbox> mailbox;
};

Group::Group(int rank, int size, Links links, Seconds timeout)
    : hosts_(std::move(links.hosts)),
      one_host_(links.one_host),
      local_(links.local),
      sequencer_(rank, size, std::move(links.mailbox)),
      timeout_(timeout) {}

Group::Group(Group& job, const std::vector<int>& ranks, Links links)
    : hosts_(std::move(links.hosts)),
      one_host_(links.one_host),
      local_(links.local),
      sequencer_(job.sequencer_, ranks, std::move(links.mailbox)),
      timeout_(job.timeout_) {}

Group::Links Group::link(const StorePtr& corner, int rank, const std::vector<int>& job_ranks,
                         bool local_allowed, Seconds timeout) {
  const int size = static_cast<int>(job_ranks.size());
  const AllGather all_gather = store_all_gather(corner_of(corner, "meeting", job_ranks), rank, size,
                                                timeout, "the other ranks in prepare()", job_ranks);
  std::vector<std::string> names = all_gather((local_allowed ? "+" : "-") + host_name());
  const bool local =
      size == 1 || std::ranges::all_of(names, [](auto& vote) { return vote.starts_with('+'); });
  for (std::string& name : names) name.erase(0, 1);
  Hosts hosts(names);
  std::optional<LocalLinks> links;
  if (hosts.count() == 1)
    links = size == 1 ? LocalLinks(1) : link_local_ranks(rank, size, all_gather);
  return {std::move(hosts), links.has_value(), local,
          links && local ? make_local_mailbox(std::move(*links))
                         : make_gloo_mailbox(connect_gloo(corner_of(corner, "notes", job_ranks),
                                                          rank, size, timeout))};
}

Group& Group::connect(const StorePtr& store, int rank, int size, bool local_allowed,
                      Seconds timeout) {
  Links links = link(fresh_corner(store), rank, first_ranks(size), local_allowed, timeout);
  return *all_groups().emplace_back(new Group(rank, size, std::move(links), timeout));
}

Group& Group::part(const StorePtr& corner, const std::vector<int>& ranks, Seconds timeout) {
  if (std::ssize(ranks) == size()) return *this;
  // Only this thread adds any.
  if (parts_.contains(ranks)) return *parts_.at(ranks);
  const auto place = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin());
  auto* made = new Group(*this, ranks, link(corner, place, ranks, local_, timeout));
  const std::lock_guard lock(parts_mutex_);
  return *(parts_[ranks] = made);
}

void Group::leave_all(const std::optional<std::string>& cause) {
  for (Group* group : all_groups()) {
    if (cause) group->sequencer_.abandon(concat("rank ", group->rank(), " ", *cause));
  }
  // Newest first: that is where another rank may be waiting for this one.
  std::for_each(all_groups().rbegin(), all_groups().rend(),
                [](Group* group) { group->sequencer_.leave(group->timeout_); });
}

void Group::announce_foreign(int size, const std::string& label) {
  if (all_groups().empty() || size == 1) return;
  Group& group = *all_groups().back();
  const Note note{size == group.size() ? NoteKind::kForeign : NoteKind::kPartial, 0, label};
  group.sequencer_.post(note);
  const std::lock_guard lock(group.parts_mutex_);
  for (const auto& [ranks, part] : group.parts_) {
    if (ranks.size() > 1) part->sequencer_.post(note);
  }
}

const BackendPtr& Group::gloo(const StorePtr& corner, Seconds timeout) {
  if (!gloo_) {
    gloo_ =
        connect_gloo(corner_of(corner, "tensors", sequencer_.job_ranks()), rank(), size(), timeout);
  }
  return gloo_;
}

Segment::Attempt Group::share_with_mates(const StorePtr& corner, int64_t bytes, Seconds timeout) {
  std::vector<int> mates = hosts_.mates(rank());
  const auto place = static_cast<int>(std::ranges::find(mates, rank()) - mates.begin());
  const auto count = static_cast<int>(mates.size());
  for (int& mate : mates) mate = sequencer_.job_ranks()[mate];
  return Segment::create(place, count, bytes,
                         store_all_gather(corner_of(corner, "memory", mates), place, count, timeout,
                                          "the other ranks in prepare()", mates),
                         timeout);
}

int Group::enrol(Seconds timeout) {
  timeout_ = timeout;
  return ++models_;
}

}  // namespace aliquot
