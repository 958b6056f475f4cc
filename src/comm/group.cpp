#include "comm/group.h"

#include <algorithm>

#include "comm/local_mailbox.h"

namespace aliquot {
namespace {

std::vector<Group*>& all_groups() {
  static auto* const kGroups = new std::vector<Group*>();
  return *kGroups;
}

}  // namespace

Group::Group(int rank, int size, bool one_host, std::unique_ptr<Mailbox> mailbox, Seconds timeout)
    : one_host_(one_host), sequencer_(rank, size, std::move(mailbox)), timeout_(timeout) {}

Group& Group::connect(const StorePtr& store, int rank, int size, bool local_allowed,
                      Seconds timeout) {
  const AllGather all_gather =
      store_all_gather(fresh_corner(store), rank, size, timeout, "the other ranks in prepare()");
  const auto votes = all_gather(local_allowed ? "local" : "gloo");
  auto links = size == 1 ? LocalLinks(1) : link_local_ranks(rank, size, all_gather);
  const bool one_host = links.has_value();
  const bool local = size == 1 || std::find(votes.begin(), votes.end(), "gloo") == votes.end();
  auto mailbox = links && local
                     ? make_local_mailbox(std::move(*links))
                     : make_gloo_mailbox(connect_gloo(fresh_corner(store), rank, size, timeout));
  return *all_groups().emplace_back(new Group(rank, size, one_host, std::move(mailbox), timeout));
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
  group.sequencer_.post({size == group.size() ? NoteKind::kForeign : NoteKind::kPartial, 0, label});
}

const BackendPtr& Group::gloo(const StorePtr& store, Seconds timeout) {
  if (!gloo_) gloo_ = connect_gloo(fresh_corner(store), rank(), size(), timeout);
  return gloo_;
}

int Group::enrol(Seconds timeout) {
  timeout_ = timeout;
  return ++models_;
}

}  // namespace aliquot
