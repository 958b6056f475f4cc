#include "comm/mesh.h"

#include "comm/outboxes.h"
#include "comm/services.h"

namespace aliquot {
namespace {

/// `by_group` gives the encoded texts of each group's ranks.
Assembly join_groups(const std::vector<std::vector<int>>& groups, int rank,
                     Assembly::Gather by_group) {
  std::vector<int> ranks;
  for (const std::vector<int>& group : groups)
    ranks.insert(ranks.end(), group.begin(), group.end());
  std::vector<int> sorted = ranks;
  std::ranges::sort(sorted);
  return {sorted, rank,
          [=, by_group = std::move(by_group)](const std::string& call, const std::string& text) {
            std::vector<std::string> texts(ranks.size());
            auto next = ranks.begin();
            for (const std::string& group : by_group(call, text)) {
              for (std::string& each : decode<std::vector<std::string>>(group)) {
                texts[std::ranges::lower_bound(sorted, *next++) - sorted.begin()] = std::move(each);
              }
            }
            return texts;
          }};
}

}  // namespace

Assembly::Assembly(const Channel& channel)
    : ranks_(channel.job_ranks()),
      rank_(ranks_[channel.rank()]),
      gather_([channel](const std::string& call, const std::string& text) {
        return channel.meet(call, text);
      }) {}

Mesh::Mesh(const Job& job, const Channel& world, Grid grid, at::Device device, bool may_share)
    : grid_(std::move(grid)),
      world_(world),
      data_(world),
      tensor_channel_(world),
      tensor_(make_tensor_group(world, nullptr)),
      device_(device),
      may_share_(may_share && device.is_cpu()),
      store_(fresh_prefix_store(job.store)) {
  if (is_flat()) return;
  const std::vector<int> data_ranks = grid_.data_group(world.rank());
  const std::vector<int> tensor_ranks = grid_.tensor_group(world.rank());
  const auto worker = device.is_cpu() ? Sequencer::Worker::kOwn : Sequencer::Worker::kJobs;
  data_.group = &world.group->child(store_, data_ranks, worker, world.timeout);
  if (grid_.tensor > 1) {
    tensor_channel_.group = &world.group->child(store_, tensor_ranks, worker, world.timeout);
  }

  const auto chunked_transport_of = [&](const Channel& channel) {
    return chunked_transports_.emplace_back(std::make_shared<ChunkedTransport>(
        channel, device, may_share_memory(channel), [&] { return backend(job, channel); },
        [&](Transport& wire, int64_t capacity) { return set_hosts(channel, wire, capacity); }));
  };
  const std::shared_ptr<ChunkedTransport> across_job = chunked_transport_of(world_);
  everyone_ = make_tensor_group(world_, across_job);
  // The model's own service number is taken by the world's tensor collectives.
  p2p_ = make_p2p({world.group, -world.model, world.timeout}, across_job);
  if (grid_.tensor > 1) {
    tensor_ = tensor_channel_.group == world.group
                  ? everyone_
                  : make_tensor_group(tensor_channel_, chunked_transport_of(tensor_channel_));
  }
  barrier("prepare()");
}

bool Mesh::may_share_memory(const Channel& channel) const {
  return may_share_ && channel.group->one_host();
}

BackendPtr Mesh::backend(const Job& job, const Channel& channel) {
  if (device_.is_cpu()) return channel.group->gloo(store_, channel.timeout);
  return channel.group->device_backend(
      channel.meet("prepare()", device_.index()), device_.type(),
      [&] { return job.device_backend(channel.job_ranks()); }, channel.timeout);
}

int64_t Mesh::set_hosts(const Channel& channel, Transport& wire, int64_t capacity) {
  if (channel.hosts().count() == 1) return 0;
  const std::vector<int>& mates = channel.hosts().mates(channel.rank());
  const auto count = static_cast<int>(mates.size());
  const int place = rank_among(mates, channel.rank());
  const int64_t bytes = Outboxes::bytes_needed(count, capacity);
  Segment::Attempt attempt;
  if (may_share_ && count > 1) {
    const std::vector<int>& all = channel.job_ranks();
    const std::string name = concat("transport ", intra_host_transports_[channel.group]++, " of ",
                                    all.front(), "/", all.back(), "/", all.size());
    attempt = channel.group->share_within_host(prefix_store(store_, name), bytes, channel.timeout);
  }
  if (!attempt.obstacle.empty() && place == 0) {
    notice(concat("no shared memory on the host of rank ", channel.job_rank(), " (",
                  attempt.obstacle, "); using c10d there"));
  }
  wire.set_hosts(channel.hosts(), channel.rank(),
                 attempt.segment
                     ? make_shared_memory_transport(attempt.segment, place, count, capacity,
                                                    channel.sequencer().alarm())
                     : nullptr);
  return attempt.segment ? bytes / count : 0;
}

std::vector<std::string> Mesh::gather(const std::string& call, const std::string& text) const {
  // A rank's peers in the child groups must know that it has no more work for them.
  std::vector<std::pair<const Channel*, Sequencer::Ticket>> fences;
  for (const Channel* child : {&data_, &tensor_channel_}) {
    if (child->group == world_.group) continue;
    fences.emplace_back(child, child->sequencer().post({NoteKind::kCall, child->model, call}));
  }
  std::vector<std::string> texts = world_.meet(call, text);
  for (const auto& [child, handle] : fences) child->wait(handle, "the other ranks in " + call);
  if (p2p_) p2p_->flush(call);
  return texts;
}

// The shard group goes first: a rank that waited for the other shard groups while its own waited
// for it would never see them.
std::vector<std::string> Mesh::offer(const std::string& call, const std::string& text) const {
  const std::vector<std::string> texts = data_.offer(call, text);
  return texts.empty() || is_flat() ? texts : world_.offer(call, text);
}

Assembly Mesh::job() const {
  return {world_.job_ranks(), world_.rank(),
          [this](const std::string& call, const std::string& text) { return gather(call, text); }};
}

Assembly Mesh::position() const {
  std::vector<std::vector<int>> groups;
  groups.reserve(grid_.tensor);
  for (const int rank : grid_.tensor_group(world_.rank())) groups.push_back(grid_.data_group(rank));
  return join_groups(groups, world_.rank(),
                     [this](const std::string& call, const std::string& text) {
                       return tensor_->all_gather(encode(data_.meet(call, text)), call);
                     });
}

Assembly Mesh::archipelago() const {
  if (grid_.islands.empty()) return Assembly(data_);
  const std::vector<int> leaders = grid_.leaders(place().position, place().tensor);
  std::vector<std::vector<int>> groups;
  groups.reserve(leaders.size());
  for (const int leader : leaders) groups.push_back(grid_.data_group(leader));
  return join_groups(
      groups, world_.rank(), [=, this](const std::string& call, const std::string& text) {
        const std::string own = encode(data_.meet(call, text));
        std::vector<std::string> all;
        if (data_.rank() == 0) {
          for (const int leader : leaders) p2p_->send(leader, concat(call, world_.rank()), {own});
          all.reserve(leaders.size());
          for (const int leader : leaders) {
            all.push_back(p2p_->receive(concat(call, leader), "the other ranks in " + call).text);
          }
        }
        return data_.meet(call, all).front();
      });
}

Mesh::Usage Mesh::usage() const {
  Usage usage;
  for (const std::shared_ptr<ChunkedTransport>& chunked : chunked_transports_) {
    usage.shared_memory = usage.shared_memory || chunked->shares_memory();
    usage.buffer_bytes += chunked->buffer_bytes();
    usage.traffic = usage.traffic + chunked->wire().traffic();
  }
  return usage;
}

}  // namespace aliquot
