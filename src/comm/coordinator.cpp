#include "comm/coordinator.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace aliquot {
namespace {

Order take_heads(std::vector<std::deque<Note>>& queues, NoteKind kind, Order::Type type) {
  Order order{type};
  for (auto& queue : queues) {
    if (queue.empty() || queue.front().kind != kind) continue;
    order.notes.push_back(std::move(queue.front()));
    queue.pop_front();
  }
  return order;
}

}  // namespace

std::vector<int> first_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

bool same_mark(const Note& a, const Note& b) {
  return a.kind == b.kind && a.service == b.service && a.label == b.label;
}

void Coordinator::enqueue(Note note) {
  const bool foreign = note.kind == NoteKind::kForeign || note.kind == NoteKind::kPartial;
  last_marks_[note.rank] = foreign ? note.label : "";
  queues_[note.rank].push_back(std::move(note));
}

void Coordinator::request(Note note) {
  requests_[note.rank].push_back(std::move(note));
}

void Coordinator::retire(int service) {
  ++retired_[service];
}

std::optional<Order> Coordinator::next() {
  if (Order order = take_heads(requests_, NoteKind::kWork, Order::Type::kRequests);
      !order.notes.empty()) {
    return order;
  }
  for (auto entry = retired_.begin(); entry != retired_.end(); ++entry) {
    if (entry->second < queues_.size()) continue;
    return Order{Order::Type::kDrop, {Note{.service = retired_.extract(entry).key(), .rank = -1}}};
  }
  if (!absent().empty()) return std::nullopt;

  NoteKind weakest = NoteKind::kLeave;
  bool leaving = false;
  bool unanimous = true;
  for (const auto& queue : queues_) {
    weakest = std::min(weakest, queue.front().kind);
    leaving = leaving || queue.front().kind == NoteKind::kLeave;
    unanimous = unanimous && same_mark(queue.front(), queues_[0].front());
  }
  if (!unanimous && (weakest >= NoteKind::kCall || (weakest == NoteKind::kForeign && leaving))) {
    return Order{Order::Type::kConflict, {Note{.label = describe_conflict(), .rank = -1}}};
  }
  const bool work = weakest == NoteKind::kWork || weakest == NoteKind::kJoint;
  return take_heads(queues_, weakest, work ? Order::Type::kRound : Order::Type::kMarks);
}

std::vector<int> Coordinator::absent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(queues_); ++rank) {
    if (queues_[rank].empty()) ranks.push_back(rank);
  }
  return ranks;
}

std::string Coordinator::describe_conflict() const {
  std::map<std::string, std::vector<int>> ranks_by_deed;
  for (const auto& queue : queues_) {
    const Note& note = queue.front();
    std::string deed = note.kind == NoteKind::kLeave ? "exited" : concat("called ", note.label);
    const bool several_models = std::any_of(queues_.begin(), queues_.end(), [&](const auto& other) {
      return other.front().label == note.label && other.front().service != note.service;
    });
    if (several_models) deed += concat(" for prepared model number ", note.service);
    ranks_by_deed[deed].push_back(job_ranks_[note.rank]);
  }
  std::vector<std::string> parts;
  parts.reserve(ranks_by_deed.size());
  for (const auto& [deed, ranks] : ranks_by_deed) {
    parts.push_back(concat(name_ranks(ranks), " ", deed));
  }
  return concat(join_words(parts, "while"),
                "; all ranks must make the same collective calls, in the same order");
}

}  // namespace aliquot
