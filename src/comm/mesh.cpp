#include "comm/mesh.h"

#include "comm/outboxes.h"
#include "solver/memory.h"

namespace aliquot {

Mesh::Mesh(const Job& job, Communicator world, Grid grid, const std::vector<Dims>& more,
           at::Device device, bool may_share)
    : grid_(std::move(grid)),
      world_(std::move(world)),
      device_(device),
      may_share_(may_share && device.is_cpu()),
      store_(fresh_prefix_store(job.store)) {
  Group& root = *world_.group;
  std::map<Dims, bool> wanted = needed_axes();
  for (const Dims dims : more) wanted.try_emplace(dims, false);
  std::map<Dims, Group*> groups;
  for (const auto& [dims, moves_tensors] : wanted)
    groups[dims] = &root.child(store_, grid_.group(world_.rank(), dims), world_.timeout);
  if (!is_flat()) root.connect_mailbox(store_, world_.timeout);

  for (const auto& [dims, group] : groups) {
    Communicator communicator{group, world_.model, world_.timeout};
    for (const auto& [others, inner] : groups) {
      if (inner != group && lies_within(others, dims) &&
          std::ranges::count(communicator.subgroups, inner) == 0) {
        communicator.subgroups.push_back(inner);
      }
    }
    if (!is_flat() && (dims == kAllDims || dims == grid_.step_dims())) {
      communicator.after_sync_point = [this, own = dims](const std::string& call) {
        after_sync_point((*this)[own], call);
      };
    }
    if (wanted[dims] && !launchers_.contains(group)) launchers_[group] = make_launcher(job, *group);
    axes_.try_emplace(dims, std::move(communicator), wanted[dims] ? launchers_[group] : nullptr);
  }
  if (is_flat()) return;
  p2p_ = std::make_unique<P2P>(this->job(), device);
  if (!device.is_cpu()) launching_directly_ = root.launch_order().allow_direct_launches();
  this->job().barrier("prepare()");
}

std::map<Dims, bool> Mesh::needed_axes() const {
  std::map<Dims, bool> needed{{Dims::kShard, false}, {kAllDims, !is_flat()}};
  needed.try_emplace(grid_.step_dims(), splits_model());
  if (grid_.tensor > 1) needed[Dims::kTensor] = true;
  if (grid_.context > 1) needed[Dims::kContext] = true;
  if (grid_.experts > 1) needed[Dims::kExpert] = true;
  // CPU ranks sum their replicas by P2P, which keeps a slow link busy.
  if (!grid_.shard_groups.empty() && !device_.is_cpu()) needed[Dims::kReplicate] = true;
  return needed;
}

bool Mesh::lies_within(Dims inner, Dims outer) const {
  const auto regroups = [](Dims dims) { return dims == Dims::kContext || dims == Dims::kExpert; };
  if (regroups(outer) || !regroups(inner)) return (inner | outer) == outer;
  return std::ranges::includes(grid_.group(world_.rank(), outer),
                               grid_.group(world_.rank(), inner));
}

const Axis* Mesh::find(Dims dims) const {
  const auto found = axes_.find(dims);
  return found == axes_.end() ? nullptr : &found->second;
}

std::shared_ptr<Launcher> Mesh::make_launcher(const Job& job, Group& group) {
  if (group.size() == 1) return nullptr;
  // The model's own service number is its shards'.
  const Communicator communicator{&group, -world_.model, world_.timeout};
  int64_t shared_bytes = 0;
  if (!device_.is_cpu())
    return make_direct_launcher(communicator, device_,
                                connect(job, communicator, {device_}, shared_bytes));

  if (may_share_memory(communicator)) {
    const int64_t bytes = Outboxes::bytes_needed(group.size(), kChunkBytes);
    const SharedMemory::Attempt attempt = communicator.share_memory(bytes, "prepare()");
    if (attempt.memory) {
      buffers_ = {true, buffers_.buffer_bytes + bytes / group.size()};
      return make_worker_launcher(
          communicator, make_shared_memory_transport(attempt.memory, group.rank(), group.size(),
                                                     kChunkBytes, group.sequencer().alarm()));
    }
    if (group.rank() == 0)
      notice(concat("too little shared memory (", attempt.obstacle, "); using c10d"));
  }
  const TransportBuffers buffers{
      device_, kChunkBytes, {}, TensorHeader{at::kByte, {kChunkBytes}}.allocate(device_)};
  auto transport = connect(job, communicator, buffers, shared_bytes);
  buffers_ = {buffers_.shared_memory || shared_bytes > 0,
              buffers_.buffer_bytes + kChunkBytes + shared_bytes};
  return make_worker_launcher(communicator, std::move(transport));
}

void Mesh::after_sync_point(const Axis& axis, const std::string& call) {
  p2p_->flush(call);
  for (const auto& [group, launcher] : launchers_) {
    if (launcher && (group == axis.group || std::ranges::count(axis.subgroups, group) > 0))
      launcher->restart();
  }
}

bool Mesh::may_share_memory(const Communicator& communicator) const {
  return may_share_ && communicator.group->one_host();
}

std::unique_ptr<PairwiseTransport> Mesh::connect(const Job& job, const Communicator& communicator,
                                                 TransportBuffers buffers, int64_t& shared_bytes) {
  Group& group = *communicator.group;
  const int64_t capacity = buffers.capacity;
  std::unique_ptr<PairwiseTransport> transport;
  if (device_.is_cpu() || group.size() == 1) {
    transport = make_gloo_transport(
        group.size() > 1 ? group.gloo(store_, communicator.timeout) : nullptr, std::move(buffers),
        group.sequencer().alarm(), communicator.job_ranks());
  } else {
    // The engine's timeout runs out first, as that names the rank at fault.
    constexpr Seconds kLater{30};
    const BackendPtr backend = group.device_backend(
        communicator.all_gather_object("prepare()", device_.index()), device_.type(),
        [&] { return job.device_backend(communicator.job_ranks(), communicator.timeout + kLater); },
        communicator.timeout);
    transport = make_device_transport(backend, std::move(buffers));
  }
  shared_bytes = 0;
  if (group.hosts().count() == 1) return transport;
  std::unique_ptr<Transport> within = connect_host(communicator, capacity);
  if (within) shared_bytes = Outboxes::bytes_needed(within->size(), capacity) / within->size();
  transport->set_hosts(group.hosts(), std::move(within));
  return transport;
}

std::unique_ptr<Transport> Mesh::connect_host(const Communicator& communicator, int64_t capacity) {
  const std::vector<int>& local_ranks = communicator.hosts().local_ranks(communicator.rank());
  const auto count = static_cast<int>(local_ranks.size());
  if (!may_share_ || count == 1) return nullptr;
  const int place = rank_among(local_ranks, communicator.rank());
  const std::vector<int>& all = communicator.job_ranks();
  const std::vector<int> here = transformed(local_ranks, [&](int rank) { return all[rank]; });
  const std::string name = concat("transport ", intra_host_transports_[communicator.group]++,
                                  " of ", name_of_ranks(all), " at ", here.front());
  const AllGather all_gather =
      store_all_gather(prefix_store(store_, name), place, count, communicator.timeout,
                       "the other ranks in prepare()", here);
  const SharedMemory::Attempt attempt = SharedMemory::create(
      place, count, Outboxes::bytes_needed(count, capacity), all_gather, communicator.timeout);
  if (attempt.memory) {
    return make_shared_memory_transport(attempt.memory, place, count, capacity,
                                        communicator.sequencer().alarm());
  }
  if (place == 0) {
    notice(concat("no shared memory on the host of rank ", communicator.job_rank(), " (",
                  attempt.obstacle, "); using c10d there"));
  }
  return nullptr;
}

// The shard group goes first: a rank that waited for the other shard groups while its own waited
// for it would never see them.
std::vector<std::string> Mesh::try_all_gather_object(const std::string& call,
                                                     const std::string& text) const {
  const std::vector<std::string> texts = data().try_all_gather_object(call, text);
  return texts.empty() || is_flat() ? texts : world_.try_all_gather_object(call, text);
}

Mesh::Usage Mesh::usage() const {
  Usage usage = buffers_;
  if (p2p_) usage.traffic = p2p_->traffic();
  for (const auto& [group, launcher] : launchers_) {
    if (launcher) usage.traffic = usage.traffic + launcher->transport().traffic();
  }
  return usage;
}

}  // namespace aliquot
