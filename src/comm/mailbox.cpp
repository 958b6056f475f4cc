#include "comm/mailbox.h"

#include "base/codec.h"
#include "base/transformed.h"
#include "memory/phase.h"

namespace aliquot {
namespace {

std::span<std::byte> memory_of(const at::Tensor& contiguous) {
  return {static_cast<std::byte*>(contiguous.data_ptr()), contiguous.nbytes()};
}

class MailboxTransport final : public PairwiseTransport {
 public:
  MailboxTransport(Mailbox& mailbox, Mailbox::Wait wait, std::string name, int rank,
                   std::vector<int> job_ranks, TransportBuffers buffers)
      : PairwiseTransport(rank, static_cast<int>(job_ranks.size()), std::move(buffers)),
        mailbox_(mailbox),
        wait_(std::move(wait)),
        name_(std::move(name)),
        job_ranks_(std::move(job_ranks)) {}

 private:
  void transfer(const std::vector<PeerTensor>& sends,
                const std::vector<PeerTensor>& receives) override {
    for (const auto& [peer, tensor] : sends)
      mailbox_.send(job_ranks_[peer], concat(name_, rank()), {{}, {tensor.cpu()}});
    for (const auto& [peer, tensor] : receives)
      flat_bytes(tensor).copy_(flat_bytes(mailbox_.receive(concat(name_, peer), wait_).tensors[0]));
  }

  Mailbox& mailbox_;
  Mailbox::Wait wait_;
  std::string name_;
  std::vector<int> job_ranks_;
};

}  // namespace

Mailbox::Mailbox(Sequencer& job, std::unique_ptr<Channel> channel)
    : job_(job), channel_(std::move(channel)) {
  channel_->start(*this);
}

void Mailbox::post(int to, const Header& header, const std::vector<at::Tensor>& tensors,
                   std::function<void()> on_done) {
  Channel::Body body{transformed(tensors, memory_of), std::move(on_done)};
  if (to != job_.rank()) return channel_->send(to, encode(header), std::move(body));
  const Channel::Body into = on_message(to, encode(header));
  for (size_t i = 0; i < into.parts.size(); ++i)
    std::ranges::copy(body.parts[i], into.parts[i].begin());
  if (into.on_done) into.on_done();
  if (body.on_done) body.on_done();
}

void Mailbox::send(int to, const std::string& key, P2PMessage message) {
  release_sent();
  const Header header{key, std::move(message.text), transformed(message.tensors, header_of)};
  const std::vector<at::Tensor> bytes = transformed(message.tensors, flat_bytes);
  const auto handle = std::make_shared<Sequencer::Work>(Sequencer::Work{bytes});
  std::unique_lock lock(mutex_);
  sent_.push_back(handle);
  lock.unlock();
  post(to, header, bytes, [this, work = handle.get()] { job_.complete(*work); });
}

Channel::Body Mailbox::on_message(int from, const std::string& message) try {
  auto header = decode<Header>(message);
  if (!header.reply_key.empty()) {
    answer_get(from, header);
    return {};
  }
  P2PMessage received{std::move(header.text)};
  std::unique_lock lock(mutex_);
  const auto destination = destinations_.extract(header.key);
  lock.unlock();
  for (const TensorHeader& each : header.tensors)
    received.tensors.push_back(destination ? destination.mapped() : each.allocate(at::kCPU));
  Channel::Body body{transformed(received.tensors, memory_of)};
  const auto phase =
      received.tensors.empty()
          ? nullptr
          : std::make_shared<Phase>(Lane::kTransfers, Activity::kTransfer, "receive");
  job_.count_transfers(1);
  body.on_done = [this, phase, key = std::move(header.key),
                  pending = std::make_shared<P2PMessage>(std::move(received))] {
    job_.count_transfers(-1);
    deliver(key, std::move(*pending));
  };
  return body;
} catch (const std::exception& error) {
  job_.abandon(concat("rank ", job_.rank(), " failed: ", error.what()));
  throw;
}

void Mailbox::deliver(const std::string& key, P2PMessage message) {
  const std::lock_guard lock(mutex_);
  arrived_.emplace(key, std::move(message));
  while (const auto waiting = awaited_.extract(key)) job_.complete(*waiting.mapped());
}

std::optional<P2PMessage> Mailbox::poll(const std::string& key) {
  release_sent();
  const std::lock_guard lock(mutex_);
  const auto found = arrived_.lower_bound(key);
  if (found == arrived_.end() || found->first != key) return std::nullopt;
  return std::move(arrived_.extract(found).mapped());
}

P2PMessage Mailbox::receive(const std::string& key, const Wait& wait) {
  while (true) {
    if (std::optional<P2PMessage> message = poll(key)) return std::move(*message);
    const auto handle = std::make_shared<Sequencer::Work>();
    std::unique_lock lock(mutex_);
    if (arrived_.contains(key)) continue;
    awaited_.emplace(key, handle);
    lock.unlock();
    wait(handle);
  }
}

void Mailbox::flush(const Wait& wait) {
  std::unique_lock lock(mutex_);
  std::deque<Sequencer::WorkHandle> unsent = sent_;
  lock.unlock();
  for (; !unsent.empty(); unsent.pop_front()) wait(unsent.front());
  release_sent();
}

// Tensors are freed on the caller's thread and outside any lock, as that may need Python.
void Mailbox::release_sent() {
  std::vector<Sequencer::WorkHandle> over;
  const std::lock_guard lock(mutex_);
  for (; !sent_.empty() && job_.done(sent_.front()); sent_.pop_front())
    over.push_back(std::move(sent_.front()));
}

std::shared_ptr<void> Mailbox::expose(const std::string& key, at::Tensor bytes,
                                      std::function<void(int reader)> on_get) {
  const auto withdraw = [this, key](Exposure* exposure) {
    const std::unique_ptr<Exposure> freed_last(exposure);
    const std::lock_guard lock(mutex_);
    const auto found = exposures_.find(key);
    if (found != exposures_.end() && found->second.expired()) exposures_.erase(found);
  };
  const std::shared_ptr<Exposure> exposure(
      new Exposure{StreamPoint(bytes.device()), std::move(bytes), std::move(on_get)}, withdraw);
  const std::lock_guard lock(mutex_);
  exposures_[key] = exposure;
  return exposure;
}

Mailbox::Availability Mailbox::get(int from, const std::string& key, const at::Tensor& into,
                                   const Wait& wait) {
  std::unique_lock lock(mutex_);
  const std::string reply_key = concat("get ", ++gets_);
  destinations_[reply_key] = into;
  lock.unlock();
  post(from, {{}, key, {}, reply_key, static_cast<int64_t>(into.nbytes())}, {}, nullptr);
  return decode<Availability>(receive(reply_key, wait).text);
}

void Mailbox::answer_get(int reader, const Header& request) {
  std::unique_lock lock(mutex_);
  const auto place = exposures_.find(request.text);
  const std::shared_ptr<Exposure> found =
      place != exposures_.end() ? place->second.lock() : nullptr;
  lock.unlock();
  if (!found || std::cmp_not_equal(found->bytes.nbytes(), request.wanted_bytes)) {
    const auto why = found ? Availability::kOtherSize : Availability::kMissing;
    return post(reader, {request.reply_key, encode(why)}, {}, nullptr);
  }
  found->on_get(reader);
  const auto reply = [this, reader, key = request.reply_key](const at::Tensor& bytes) {
    post(reader, {key, encode(Availability::kThere), {header_of(bytes)}}, {bytes}, [bytes] {});
  };
  const at::Device device = found->bytes.device();
  if (device.is_cpu()) return reply(found->bytes);
  copier_.run([=, this] {
    try {
      make_current(device);
      if (!copy_streams_.contains(device.index()))
        copy_streams_.emplace(device.index(), new_stream(device, Priority::kNormal));
      run_on_worker(device, copy_streams_.at(device.index()), [&] {
        found->ready.order_before_current();
        reply(found->bytes.cpu());
      });
    } catch (const std::exception& error) {
      job_.abandon(concat("rank ", job_.rank(), " failed: ", error.what()));
    }
  });
}

std::unique_ptr<PairwiseTransport> make_mailbox_transport(Mailbox& mailbox, Mailbox::Wait wait,
                                                          std::string name, int rank,
                                                          std::vector<int> job_ranks,
                                                          TransportBuffers buffers) {
  return std::make_unique<MailboxTransport>(mailbox, std::move(wait), std::move(name), rank,
                                            std::move(job_ranks), std::move(buffers));
}

}  // namespace aliquot
