#include "comm/negotiator.h"

#include "base/codec.h"

namespace aliquot {

Negotiator::Negotiator(int rank, const std::vector<int>& job_ranks, Send send)
    : tree_(rank, static_cast<int>(job_ranks.size())),
      size_(static_cast<int>(job_ranks.size())),
      parent_job_rank_(job_ranks[std::max(tree_.parent, 0)]),
      send_(std::move(send)) {
  if (rank == 0) root_.emplace(job_ranks);
}

void Negotiator::submit(Request request, bool unordered) {
  if (!unordered) {
    const bool is_users = request.kind == RequestKind::kUserCollective ||
                          request.kind == RequestKind::kUserSubgroupCollective;
    user_collective_ = is_users ? request.label : "";
  }
  request.ranks = RankSet::of(tree_.rank());
  Proposal proposal{{}, unordered};
  proposal.requests.push_back(std::move(request));
  propose(aggregator_.add(tree_.rank(), std::move(proposal)));
}

void Negotiator::urge() {
  send_up({kUrge});
}

void Negotiator::retire(int service) {
  from_below(tree_.rank(), {kRetire, RankSet::of(tree_.rank()), {}, service});
}

void Negotiator::ask_for_launch_slot(const std::string& key, int count) {
  from_below(tree_.rank(), {kLaunchSlot, RankSet::of(tree_.rank()), key, count});
}

void Negotiator::count_idle(int change) {
  idle_threads_ += change;
  report_idleness(tree_.rank(), idle_threads_ > 0);
}

void Negotiator::inquire() {
  suspects_ = blame_parent();
  send_up({kInquire, RankSet::of(tree_.rank())});
}

void Negotiator::fail(const std::string& cause) {
  record_failure(cause, tree_.rank());
}

void Negotiator::receive(int from, const std::string& message) {
  const auto decoded = decode<Message>(message);
  if (decoded.type == kFailure) return record_failure(decoded.text, from);
  from == tree_.parent ? send_down(decoded) : from_below(from, decoded);
}

void Negotiator::from_below(int from, const Message& message) {
  const auto gather = [&](auto& by_key, const auto& key) {
    if ((by_key[key] |= message.ranks) != subtree()) return;
    by_key.erase(key);
    send_up({message.type, subtree(), message.text, message.number});
  };
  switch (message.type) {
    case kProposal:
      return propose(aggregator_.add(from, decode<Proposal>(message.text)));
    case kRetire:
      return gather(retired_, message.number);
    case kLaunchSlot:
      return message.number == size_ ? gather(launching_, message.text) : send_up(message);
    case kIdle:
    case kBusy:
      return report_idleness(from, message.type == kIdle);
    case kInquire:
      // If this is the last that the inquirer hears, the inquiry got no farther.
      if (!root_) send_down({kSuspects, message.ranks, blame_parent()});
      return send_up(message);
    default:
      return send_up(message);
  }
}

void Negotiator::send_up(const Message& message) {
  if (failure_) return;
  root_ ? at_root(message) : send_(tree_.parent, encode(message));
}

void Negotiator::at_root(const Message& message) {
  Root& root = root_.value();
  switch (message.type) {
    case kUrge:
      return start_negotiating();
    case kRetire:
      return respond({Response::Type::kDrop, {Request{.service = message.number}}}, subtree());
    case kLaunchSlot:
      if ((root.launch_slots[message.text] |= message.ranks).size() < message.number) return;
      return respond({Response::Type::kLaunchSlot, {Request{.label = message.text}}},
                     root.launch_slots.extract(message.text).mapped());
    case kIdle:
      return send_down({kStandstill, subtree()});
    case kInquire:
      // A rank's pong then comes after all the requests that it held.
      start_negotiating();
      if (root.stall_inspector.inquire(message.ranks)) return send_down({kPing, subtree()});
      return report_suspects();
    case kPong:
      root.stall_inspector.pong(message.ranks.front(),
                                decode<StallInspector::Status>(message.text));
      return report_suspects();
    default:
      return;
  }
}

void Negotiator::send_down(const Message& message) {
  for (const Range child : tree_.children) {
    const RankSet theirs = message.ranks & RankSet(child);
    if (theirs.empty() || failure_) continue;
    send_(static_cast<int>(child.begin),
          encode(Message{message.type, theirs, message.text, message.number}));
  }
  if (!message.ranks.contains(tree_.rank())) return;
  switch (message.type) {
    case kAgreement:
      aggregator_.resume();
      [[fallthrough]];
    case kResponse:
      return responses_.push_back(decode<Response>(message.text));
    case kStopMerging:
      return propose(aggregator_.stop_merging());
    case kPing:
      return send_up(
          {kPong, RankSet::of(tree_.rank()),
           encode(StallInspector::Status{reports_idle_ && idle_threads_ == 0, user_collective_})});
    case kSuspects:
      suspects_ = message.text;
      return;
    case kStandstill:
      ++standstills_;
      return;
    default:
      return;
  }
}

void Negotiator::propose(std::vector<Proposal> proposals) {
  for (Proposal& proposal : proposals) {
    if (!root_) {
      send_up({kProposal, {}, encode(proposal)});
    } else if (root_->negotiating || count_ranks(proposal.requests) < size_) {
      root_->coordinator.add(proposal);
    } else if (proposal.unordered) {
      respond({Response::Type::kUnordered, std::move(proposal.requests)}, subtree());
    } else {
      respond(respond_to_heads(std::move(proposal.requests)), subtree());
    }
  }
  if (!aggregator_.is_merging()) start_negotiating();
}

void Negotiator::start_negotiating() {
  if (!root_ || root_->negotiating || size_ == 1) return;
  root_->negotiating = true;
  send_down({kStopMerging, subtree()});
}

void Negotiator::respond(const Response& response, const RankSet& to, Message::Type type) {
  if (!failure_) send_down({type, to, encode(response)});
}

bool Negotiator::may_respond() const {
  return !responses_.empty() || (root_ && !failure_ && root_->coordinator.may_respond());
}

std::optional<Clock::time_point> Negotiator::deadline() const {
  return root_ ? root_->coordinator.deadline() : std::nullopt;
}

std::optional<Response> Negotiator::next(Clock::time_point now) {
  if (!may_respond()) return std::nullopt;
  if (responses_.empty()) {
    Root& root = root_.value();
    const std::optional<Response> decided = root.coordinator.next(now);
    if (!decided) return std::nullopt;
    // Anywhere else, requests that are on their way would soon end the agreement again.
    root.negotiating =
        decided->requests.front().kind != RequestKind::kSyncPoint || !root.coordinator.is_idle();
    respond(*decided, subtree(), root.negotiating ? kResponse : kAgreement);
  }
  Response response = std::move(responses_.front());
  responses_.pop_front();
  return response;
}

void Negotiator::report_idleness(int from, bool idle) {
  const auto all_idle = [&] { return idle_.size() > tree_.children.size(); };
  const bool before = all_idle();
  if (idle) {
    idle_.insert(from);
  } else {
    idle_.erase(from);
  }
  if (all_idle() != before) send_up({before ? kBusy : kIdle});
}

void Negotiator::report_suspects() {
  Root& root = root_.value();
  const std::string text = root.stall_inspector.diagnose(root.coordinator);
  send_down({kSuspects, root.stall_inspector.ranks_to_answer(), text});
}

void Negotiator::record_failure(const std::string& cause, int from) {
  if (failure_) return;
  failure_ = cause;
  for (const int neighbour : tree_.neighbours()) {
    if (neighbour != from) send_(neighbour, encode(Message{kFailure, {}, cause}));
  }
}

std::string Negotiator::blame_parent() const {
  return concat("rank ", parent_job_rank_, " has stopped responding");
}

}  // namespace aliquot
