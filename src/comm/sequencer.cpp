#include "comm/sequencer.h"

#include <unistd.h>

#include <algorithm>

#include "base/codec.h"

namespace aliquot {
namespace {

constexpr auto kInterruptPeriod = std::chrono::milliseconds(100);
/// How long to let news that is already on its way arrive.
constexpr auto kGrace = std::chrono::milliseconds(500);
constexpr Seconds kLongestInquiry{2};

std::atomic<void (*)()> interrupt_check = nullptr;

Clock::time_point after(Clock::time_point start, Seconds span) {
  constexpr Seconds kForever{1e9};
  return start + std::chrono::duration_cast<Clock::duration>(std::min(span, kForever));
}

}  // namespace

void set_interrupt_check(void (*check)()) {
  interrupt_check = check;
}

void check_interrupt() {
  if (const auto check = interrupt_check.load()) check();
}

struct Sequencer::Message {
  enum class Type : uint8_t {
    // To rank 0.
    kPost,
    kRequest,
    kRetire,
    kInquire,
    kPong,
    // From rank 0.
    kOrder,
    kPing,
    kSuspects,
    // Either way.
    kFailure,
  };

  Type type = Type::kPost;
  Note note = {};
  Order order = {};

  auto fields() { return std::tie(type, note, order); }
};

Sequencer::Sequencer(int rank, int size, std::unique_ptr<Mailbox> mailbox)
    : rank_(rank),
      size_(size),
      process_(::getpid()),
      mailbox_(std::move(mailbox)),
      coordinator_(rank == 0 ? size : 0) {
  mailbox_->start(*this);
  worker_ = std::thread([this] { work(); });
}

Sequencer::~Sequencer() {
  stop();
}

void Sequencer::add_service(int id, std::shared_ptr<Service> service) {
  const Lock lock(mutex_);
  services_[id] = std::move(service);
}

void Sequencer::retire_service(int id) {
  if (::getpid() != process_) return;
  const Lock lock(mutex_);
  if (!failure_) send(0, {Message::Type::kRetire, Note{.service = id}});
}

Sequencer::Ticket Sequencer::post(Note note, std::any attachment) {
  return submit({Message::Type::kPost, std::move(note)}, std::move(attachment), posted_);
}

Sequencer::Ticket Sequencer::request(Note note, std::any attachment) {
  return submit({Message::Type::kRequest, std::move(note)}, std::move(attachment), requested_);
}

Sequencer::Ticket Sequencer::submit(const Message& message, std::any attachment,
                                    std::deque<Ticket>& queue) {
  auto ticket = std::make_shared<Receipt>(Receipt{std::move(attachment)});
  if (::getpid() != process_) return ticket;
  const Lock lock(mutex_);
  if (failure_) return ticket;
  queue.push_back(ticket);
  send(0, message);
  return ticket;
}

bool Sequencer::done(const Ticket& ticket) {
  const Lock lock(mutex_);
  return ticket->done;
}

void Sequencer::await(const Ticket& ticket, Clock::time_point deadline, Lock& lock) {
  const auto over = [&] { return ticket->done || failure_.has_value(); };
  while (!progress_.wait_until(lock, std::min(deadline, Clock::now() + kInterruptPeriod), over) &&
         Clock::now() < deadline) {
    lock.unlock();
    try {
      check_interrupt();
    } catch (...) {
      abandon(concat("rank ", rank_, " was interrupted"));
      throw;
    }
    lock.lock();
  }
}

void Sequencer::wait(const Ticket& ticket, Seconds timeout, std::string_view what) {
  if (::getpid() != process_) {
    fail("a forked process, such as a DataLoader's worker, cannot wait for ", what,
         "; give it a copy of the model made with aliquot.full_state_dict");
  }
  const auto start = Clock::now();
  Lock lock(mutex_);
  // Ask who is at fault a little early, so that the error comes within the timeout.
  const Seconds inquiry = std::min(timeout / 4, kLongestInquiry);
  await(ticket, after(start, timeout - inquiry), lock);
  if (!ticket->done && !failure_) {
    suspects_.reset();
    send(0, {Message::Type::kInquire});
    await(ticket, after(start, timeout - inquiry / 10), lock);
  }
  if (!ticket->done && !failure_) {
    record_failure(concat(suspects_.value_or("rank 0 has stopped responding"),
                          " after timeout=", timeout.count(), " seconds"));
  }
  // An order that came before the failure may still be carried out.
  progress_.wait_for(lock, kGrace, [&] { return ticket->done || !working_; });
  if (!ticket->done) fail(failure_.value_or(""), " (rank ", rank_, " was waiting for ", what, ")");
}

void Sequencer::abandon(const std::string& cause) {
  if (::getpid() != process_) return;
  const Lock lock(mutex_);
  record_failure(cause);
}

bool Sequencer::failed() {
  const Lock lock(mutex_);
  return failure_.has_value();
}

void Sequencer::leave(Seconds timeout) {
  if (::getpid() != process_) return;
  const Ticket ticket = post({NoteKind::kLeave});
  {
    Lock lock(mutex_);
    for (int64_t seen = -1; seen != orders_done_ && !ticket->done && !failure_;) {
      seen = orders_done_;
      await(ticket, after(Clock::now(), timeout), lock);
    }
  }
  stop();
}

void Sequencer::stop() {
  if (!worker_.joinable()) return;
  abandon(concat("rank ", rank_, " exited"));
  worker_.join();
  mailbox_->stop();
}

void Sequencer::record_failure(const std::string& cause) {
  if (failure_) return;
  failure_ = cause;
  const Message message{Message::Type::kFailure, Note{.label = cause}};
  if (rank_ != 0) send(0, message);
  for (int peer = 1; rank_ == 0 && peer < size_; ++peer) send(peer, message);
  alarm_.raise();
  work_ready_.notify_all();
  progress_.notify_all();
}

void Sequencer::send(int to, const Message& message) {
  if (to == rank_) {
    handle(rank_, message);
  } else {
    mailbox_->send(to, encode(message));
  }
}

void Sequencer::on_message(int from, const std::string& message) {
  const Lock lock(mutex_);
  try {
    handle(from, decode<Message>(message));
  } catch (const Error& error) {
    record_failure(concat("rank ", from, ": ", error.what()));
  }
}

void Sequencer::on_closed(int from) {
  const Lock lock(mutex_);
  record_failure(concat("rank ", from, " died, or the link to it broke"));
}

void Sequencer::handle(int from, Message message) {
  message.note.rank = from;
  switch (message.type) {
    case Message::Type::kPost:
      coordinator_.enqueue(std::move(message.note));
      if (coordinator_.absent().empty()) work_ready_.notify_one();
      return;
    case Message::Type::kRequest:
      coordinator_.request(std::move(message.note));
      return work_ready_.notify_one();
    case Message::Type::kRetire:
      coordinator_.retire(message.note.service);
      return work_ready_.notify_one();
    case Message::Type::kOrder:
      orders_.push_back(std::move(message.order));
      return work_ready_.notify_one();
    case Message::Type::kInquire:
      inquirers_.insert(from);
      for (int peer = 1; peer < size_; ++peer) {
        if (silent_.insert(peer).second) send(peer, {Message::Type::kPing});
      }
      return report_suspects();
    case Message::Type::kPing:
      return send(0, {Message::Type::kPong});
    case Message::Type::kPong:
      silent_.erase(from);
      return report_suspects();
    case Message::Type::kSuspects:
      suspects_ = message.note.label;
      return;
    case Message::Type::kFailure:
      return record_failure(message.note.label);
  }
}

void Sequencer::report_suspects() {
  std::string text = "an exchange between the ranks has not finished";
  if (!silent_.empty()) {
    text = concat(name_ranks({silent_.begin(), silent_.end()}), " stopped responding");
  } else if (const std::vector<int> absent = coordinator_.absent(); !absent.empty()) {
    const std::string& foreign = coordinator_.last_foreign(absent.front());
    text =
        concat(name_ranks(absent), foreign.empty() ? "" : concat(", last seen in ", foreign, ","),
               " had not arrived");
  }
  for (const int rank : inquirers_) send(rank, {Message::Type::kSuspects, Note{.label = text}});
  if (silent_.empty()) inquirers_.clear();
}

// Rank 0 decides only when its worker is free, so that requests made meanwhile share an order.
std::optional<Order> Sequencer::next_order() {
  std::optional<Order> order;
  if (rank_ == 0 && !failure_ && (order = coordinator_.next())) {
    for (int peer = 1; peer < size_; ++peer) send(peer, {Message::Type::kOrder, {}, *order});
  } else if (!orders_.empty()) {
    order = std::move(orders_.front());
    orders_.pop_front();
  }
  return order;
}

void Sequencer::work() {
  Lock lock(mutex_);
  try {
    while (true) {
      std::optional<Order> order;
      work_ready_.wait(lock, [&] { return (order = next_order()) || failure_; });
      if (!order) break;
      carry_out(*order, lock);
    }
  } catch (const std::exception& error) {
    if (!lock) lock.lock();
    // A rank that broke off may only have been leaving a job that had already failed.
    const bool link = dynamic_cast<const LinkError*>(&error) != nullptr;
    if (link) work_ready_.wait_for(lock, kGrace, [&] { return failure_.has_value(); });
    record_failure(link ? error.what() : concat("rank ", rank_, " failed: ", error.what()));
  }
  working_ = false;
  progress_.notify_all();
}

void Sequencer::carry_out(const Order& order, Lock& lock) {
  const Note& first = order.notes.front();
  if (order.type == Order::Type::kConflict) return record_failure(first.label);
  if (order.type == Order::Type::kDrop) {
    auto dropped = services_.extract(first.service);
    lock.unlock();
    dropped = {};
    return lock.lock();
  }

  std::deque<Ticket>& queue = order.type == Order::Type::kRequests ? requested_ : posted_;
  const auto mine = [&](const Note& note) { return note.rank == rank_; };
  const bool included = std::any_of(order.notes.begin(), order.notes.end(), mine);
  // The ticket stays in its queue meanwhile, so a failure leaves the attachment alive for good.
  Receipt* receipt = included ? queue.front().get() : nullptr;

  if (order.type != Order::Type::kMarks) {
    std::map<int, std::vector<Note>> by_service;
    for (const Note& note : order.notes) by_service[note.service].push_back(note);
    for (const auto& [id, notes] : by_service) {
      const auto found = services_.find(id);
      if (found == services_.end()) continue;
      Service& service = *found->second;
      const std::any none;
      lock.unlock();
      service.serve(notes,
                    std::any_of(notes.begin(), notes.end(), mine) ? receipt->attachment : none);
      lock.lock();
    }
  } else if (std::ssize(order.notes) == size_ &&
             std::all_of(order.notes.begin(), order.notes.end(),
                         [&](const Note& note) { return same_mark(note, first); })) {
    for (const Note& note : order.notes) receipt->payloads.push_back(note.payload);
  }

  ++orders_done_;
  if (!included) return;
  receipt->done = true;
  queue.pop_front();
  progress_.notify_all();
}

}  // namespace aliquot
