#include "comm/rank_tree.h"
#include "comm/tensors.h"
#include "comm/transport.h"

namespace aliquot {

void PairwiseTransport::transfer_counted(std::vector<PeerTensor> sends,
                                         std::vector<PeerTensor> receives) {
  const auto is_empty = [](const PeerTensor& each) { return each.tensor.numel() == 0; };
  std::erase_if(sends, is_empty);
  std::erase_if(receives, is_empty);
  Traffic traffic;
  for (const auto& [peer, tensor] : sends)
    traffic = traffic + sending(peer, static_cast<int64_t>(tensor.nbytes()));
  for (const auto& [peer, tensor] : receives)
    traffic.received += static_cast<int64_t>(tensor.nbytes());
  count(traffic);
  if (!sends.empty() || !receives.empty()) transfer(sends, receives);
}

void PairwiseTransport::send_and_receive(const std::vector<PeerTensor>& sends,
                                         const std::vector<PeerTensor>& receives) {
  count({.collectives = 1});
  transfer_counted(sends, receives);
}

void PairwiseTransport::all_to_all(const AllToAll& parts) {
  if (has_two_levels() && buffers_.device.is_cpu()) return Transport::all_to_all(parts);
  std::vector<PeerTensor> sends;
  std::vector<PeerTensor> receives;
  for (int peer = 0; peer < size(); ++peer) {
    if (peer == rank()) continue;
    sends.push_back({peer, parts.send[peer]});
    receives.push_back({peer, parts.receive[peer]});
  }
  send_and_receive(sends, receives);
}

// Before each step a rank has the slices of the `distance` ranks from itself on, around the ring.
void PairwiseTransport::all_gather(const at::Tensor& whole, const at::Tensor& own) {
  if (has_two_levels()) return Transport::all_gather(whole, own);
  count({.collectives = 1});
  if (const at::Tensor place = slices(whole, rank()); own.data_ptr() != place.data_ptr())
    place.copy_(own);
  for (int distance = 1; distance < size(); distance *= 2) {
    const int number = std::min(distance, size() - distance);
    const auto from = [&](int first, int peer) -> std::vector<PeerTensor> {
      const int before_end = std::min(number, size() - first);
      return {{peer, slices(whole, first, before_end)},
              {peer, slices(whole, 0, number - before_end)}};
    };
    const int ahead = (rank() + distance) % size();
    transfer_counted(from(rank(), (rank() + size() - distance) % size()), from(ahead, ahead));
  }
}

void PairwiseTransport::broadcast(const at::Tensor& tensor, int root) {
  count({.collectives = 1});
  const RankTree tree((rank() + size() - root) % size(), size());
  if (tree.parent >= 0) transfer_counted({}, {{(tree.parent + root) % size(), tensor}});
  std::vector<PeerTensor> sends;
  sends.reserve(tree.children.size());
  for (const Range child : tree.children)
    sends.push_back({(static_cast<int>(child.begin) + root) % size(), tensor});
  transfer_counted(sends, {});
}

at::Tensor PairwiseTransport::with_room(const at::Tensor& buffer, int64_t bytes) const {
  if (buffer.defined() && buffer.numel() >= bytes) return buffer;
  return TensorHeader{at::kByte, {bytes}}.allocate(buffers_.device);
}

std::vector<at::Tensor> PairwiseTransport::move(const Transfer& transfer) {
  const auto width = static_cast<int64_t>(c10::elementSize(transfer.type));
  int64_t packed = 0;
  int64_t placed = 0;
  for (int peer = 0; peer < size(); ++peer) {
    for (const at::Tensor& piece : transfer.send[peer])
      packed += transfer.send[peer].size() > 1 ? piece.numel() * width : 0;
    placed += transfer.into[peer].defined() ? 0 : transfer.counts[peer] * width;
  }
  const at::Tensor outbox = with_room(buffers_.send, std::exchange(packed, 0));
  const at::Tensor inbox = with_room(buffers_.receive, std::exchange(placed, 0));

  std::vector<at::Tensor> incoming = transfer.into;
  std::vector<PeerTensor> sends;
  std::vector<PeerTensor> receives;
  for (int peer = 0; peer < size(); ++peer) {
    const std::vector<at::Tensor>& pieces = transfer.send[peer];
    if (pieces.size() > 1) sends.push_back({peer, pack(pieces, outbox, packed)});
    if (pieces.size() == 1 && pieces[0].numel() > 0) sends.push_back({peer, pieces[0]});
    if (transfer.counts[peer] == 0) continue;
    if (const int64_t bytes = transfer.counts[peer] * width; !incoming[peer].defined())
      incoming[peer] =
          inbox.narrow(0, std::exchange(placed, placed + bytes), bytes).view(transfer.type);
    receives.push_back({peer, incoming[peer]});
  }
  if (!sends.empty() || !receives.empty()) this->transfer(sends, receives);
  return incoming;
}

}  // namespace aliquot
