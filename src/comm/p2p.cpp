#include "comm/p2p.h"

namespace aliquot {
namespace {

Traffic traffic_to(const Hosts& hosts, int from, int to, size_t size) {
  const int64_t bytes = from == to ? 0 : static_cast<int64_t>(size);
  return {bytes, hosts.together(from, to) ? 0 : bytes};
}

}  // namespace

Mailbox::Wait P2P::waiting_for(std::string_view what) const {
  return [this, what](const Sequencer::WorkHandle& handle) { job_.wait(handle, what); };
}

void P2P::send(int to, const std::string& key, P2PMessage message) {
  const AsOnNewThread plain;
  for (at::Tensor& tensor : message.tensors) {
    traffic_->add(traffic_to(job_.hosts(), job_.rank(), to, tensor.nbytes()));
    tensor = tensor.cpu();
  }
  message.text = encode(Envelope{job_.rank(), std::move(message.text)});
  mailbox_.send(to, full_key(key), std::move(message));
}

void P2P::send_in_order(int to, const std::string& key, P2PMessage message) {
  if (device_.is_cpu() || to == job_.rank()) return send(to, key, std::move(message));
  const Envelope envelope{job_.rank(), std::move(message.text), true,
                          transformed(message.tensors, header_of)};
  // First, since the launch that connects two ranks waits for the receiver's.
  mailbox_.send(to, full_key(key), {encode(envelope)});
  job_.send_and_receive(transformed(message.tensors,
                                    [&](const at::Tensor& each) {
                                      return PeerTensor{to, each};
                                    }),
                        {});
}

P2P::Arriving P2P::take(const std::string& key, std::string_view what) {
  Arriving arriving{mailbox_.receive(full_key(key), waiting_for(what))};
  const AsOnNewThread plain;
  auto envelope = decode<Envelope>(arriving.message.text);
  arriving.message.text = std::move(envelope.text);
  for (at::Tensor& tensor : arriving.message.tensors) {
    if (envelope.from != job_.rank())
      traffic_->add({.received = static_cast<int64_t>(tensor.nbytes())});
    if (!device_.is_cpu()) tensor = header_of(tensor).allocate(device_).copy_(tensor);
  }
  if (!envelope.in_order) return arriving;
  const auto receives = transformed(envelope.launched, [&](const TensorHeader& header) {
    return PeerTensor{envelope.from,
                      arriving.message.tensors.emplace_back(header.allocate(device_))};
  });
  arriving.end = job_.send_and_receive({}, receives);
  return arriving;
}

void P2P::start_receive(const std::string& key, std::string_view what) {
  if (device_.is_cpu()) return;
  Arriving arriving = take(key, what);
  const std::lock_guard lock(mutex_);
  started_.emplace(key, std::move(arriving));
}

P2PMessage P2P::receive(const std::string& key, std::string_view what) {
  std::unique_lock lock(mutex_);
  auto started = started_.extract(key);
  lock.unlock();
  Arriving arriving = started ? std::move(started.mapped()) : take(key, what);
  arriving.end.order_before_current();
  return std::move(arriving.message);
}

std::shared_ptr<void> P2P::expose(const std::string& key, at::Tensor bytes) {
  const auto count = [traffic = traffic_, group = job_.group, size = bytes.nbytes()](int reader) {
    traffic->add(traffic_to(group->hosts(), group->rank(), reader, size));
  };
  return mailbox_.expose(full_key(key), std::move(bytes), count);
}

bool P2P::get(int from, const std::string& key, const at::Tensor& into, std::string_view what) {
  const AsOnNewThread plain;
  TORCH_INTERNAL_ASSERT(into.is_contiguous());
  const at::Tensor bytes = flat_bytes(into);
  const at::Tensor here = bytes.is_cpu() ? bytes : header_of(bytes).allocate(at::kCPU);
  const Mailbox::Availability found = mailbox_.get(from, full_key(key), here, waiting_for(what));
  if (found == Mailbox::Availability::kOtherSize) {
    fail("rank ", from, " exposes '", key, "' in another size than the ", into.nbytes(),
         " bytes that rank ", job_.rank(), " expects (it was waiting for ", what, ")");
  }
  if (found == Mailbox::Availability::kMissing) return false;
  if (from != job_.rank()) traffic_->add({.received = bytes.numel()});
  if (!bytes.is_cpu()) bytes.copy_(here);
  return true;
}

}  // namespace aliquot
