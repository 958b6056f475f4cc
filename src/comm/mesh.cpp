#include "comm/mesh.h"

#include "comm/outboxes.h"
#include "comm/services.h"

namespace aliquot {
namespace {

/// `by_group` gives the encoded texts of each group's ranks.
Subgroup join_groups(const std::vector<std::vector<int>>& groups, int rank,
                     Subgroup::Gather by_group) {
  std::vector<int> ranks;
  for (const auto& group : groups) ranks.insert(ranks.end(), group.begin(), group.end());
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

Subgroup::Subgroup(const Communicator& communicator)
    : ranks_(communicator.job_ranks()),
      rank_(ranks_[communicator.rank()]),
      gather_([communicator](const std::string& call, const std::string& text) {
        return communicator.all_gather_object(call, text);
      }) {}

Mesh::Mesh(const Job& job, const Communicator& world, Grid grid, at::Device device, bool may_share)
    : grid_(std::move(grid)),
      world_(world),
      data_(world),
      step_(world),
      device_(device),
      may_share_(may_share && device.is_cpu()),
      store_(fresh_prefix_store(job.store)) {
  if (is_flat()) return;
  const auto worker = device.is_cpu() ? Sequencer::Worker::kOwn : Sequencer::Worker::kJobs;
  const auto child = [&](const std::vector<int>& ranks) {
    Communicator made = world;
    made.group = &world.group->child(store_, ranks, worker, world.timeout);
    if (made.group != world.group &&
        std::ranges::count(children_, made.group, &Communicator::group) == 0)
      children_.push_back(made);
    return made;
  };
  data_ = child(grid_.data_group(world.rank()));
  const Communicator tensor = grid_.tensor > 1 ? child(grid_.tensor_group(world.rank())) : world;
  step_ = child(grid_.step_group(world.rank()));

  const auto chunked_transport_of = [&](const Communicator& communicator) {
    return chunked_transports_.emplace_back(
        std::make_shared<ChunkedTransport>(*this, job, communicator, device));
  };
  const std::shared_ptr<ChunkedTransport> across_job = chunked_transport_of(world_);
  world_collectives_ = make_tensor_group(world_, across_job);
  // The model's own service number is taken by the world's tensor collectives.
  p2p_ = make_p2p({world.group, -world.model, world.timeout}, across_job);
  const auto collectives_of = [&](const Communicator& communicator) {
    if (communicator.group == world.group) return world_collectives_;
    return make_tensor_group(communicator, chunked_transport_of(communicator));
  };
  if (grid_.tensor > 1) tensor_ = collectives_of(tensor);
  if (splits_model())
    step_collectives_ = tensor_ && step_.group == tensor.group ? tensor_ : collectives_of(step_);
  barrier("prepare()");
}

bool Mesh::may_share_memory(const Communicator& communicator) const {
  return may_share_ && communicator.group->one_host();
}

BackendPtr Mesh::backend(const Job& job, const Communicator& communicator) {
  if (device_.is_cpu()) return communicator.group->gloo(store_, communicator.timeout);
  return communicator.group->device_backend(
      communicator.all_gather_object("prepare()", device_.index()), device_.type(),
      [&] { return job.device_backend(communicator.job_ranks()); }, communicator.timeout);
}

int64_t Mesh::set_hosts(const Communicator& communicator, Transport& transport, int64_t capacity) {
  if (communicator.hosts().count() == 1) return 0;
  const std::vector<int>& local_ranks = communicator.hosts().local_ranks(communicator.rank());
  const auto count = static_cast<int>(local_ranks.size());
  const int place = rank_among(local_ranks, communicator.rank());
  const int64_t bytes = Outboxes::bytes_needed(count, capacity);
  SharedMemory::Attempt attempt;
  if (may_share_ && count > 1) {
    const std::vector<int>& all = communicator.job_ranks();
    const std::vector<int> here = transformed(local_ranks, [&](int rank) { return all[rank]; });
    const std::string name =
        concat("transport ", intra_host_transports_[communicator.group]++, " of ", all.front(), "/",
               all.back(), "/", all.size(), " at ", here.front());
    const AllGather all_gather =
        store_all_gather(prefix_store(store_, name), place, count, communicator.timeout,
                         "the other ranks in prepare()", here);
    attempt = SharedMemory::create(place, count, bytes, all_gather, communicator.timeout);
  }
  if (!attempt.obstacle.empty() && place == 0) {
    notice(concat("no shared memory on the host of rank ", communicator.job_rank(), " (",
                  attempt.obstacle, "); using c10d there"));
  }
  transport.set_hosts(communicator.hosts(), communicator.rank(),
                      attempt.memory
                          ? make_shared_memory_transport(attempt.memory, place, count, capacity,
                                                         communicator.sequencer().alarm())
                          : nullptr);
  return attempt.memory ? bytes / count : 0;
}

Subgroup Mesh::with_children(const Communicator& parent) const {
  const auto gather = [this, &parent](const std::string& call, const std::string& text) {
    // A rank's peers in the child groups must know that it has no more work for them.
    std::vector<std::string> texts =
        parent.pass_fence({RequestKind::kSyncPoint, parent.model, call, text}, children_);
    if (p2p_) p2p_->flush(call);
    return texts;
  };
  return {parent.job_ranks(), world_.rank(), gather};
}

// The shard group goes first: a rank that waited for the other shard groups while its own waited
// for it would never see them.
std::vector<std::string> Mesh::try_all_gather_object(const std::string& call,
                                                     const std::string& text) const {
  const std::vector<std::string> texts = data_.try_all_gather_object(call, text);
  return texts.empty() || is_flat() ? texts : world_.try_all_gather_object(call, text);
}

void Mesh::interrupt(const std::string& call, const std::string& priority) const {
  step_.pass_fence({RequestKind::kInterrupt, step_.model, call, priority}, children_);
}

void Mesh::allow_interrupts(const std::string& call) const {
  step_.pass_fence({RequestKind::kOptionalSyncPoint, step_.model, call}, children_);
}

Subgroup Mesh::stage_group() const {
  if (grid_.tensor == 1) return replicate_group();
  std::vector<std::vector<int>> groups(grid_.tensor);
  for (int rank = 0; rank < grid_.size(); ++rank) {
    const Grid::Place at = grid_.place(rank);
    if (at.pipeline_rank == place().pipeline_rank) groups[at.tensor].push_back(rank);
  }
  return join_groups(groups, world_.rank(), [this](const auto& call, const auto& text) {
    return tensor_->all_gather(encode(replicate_group().all_gather_object(call, text)), call);
  });
}

Subgroup Mesh::replicate_group() const {
  if (grid_.shard_groups.empty()) return Subgroup(data_);
  const std::vector<int> leaders = grid_.leaders(place().pipeline_rank, place().tensor);
  const auto groups = transformed(leaders, [&](int leader) { return grid_.data_group(leader); });
  return join_groups(groups, world_.rank(), [=, this](const auto& call, const auto& text) {
    const std::string own = encode(data_.all_gather_object(call, text));
    std::vector<std::string> all;
    if (data_.rank() == 0) {
      for (const int leader : leaders) p2p_->send(leader, concat(call, world_.rank()), {own});
      all = transformed(leaders, [&](int leader) {
        return p2p_->receive(concat(call, leader), "the other ranks in " + call).text;
      });
    }
    return data_.all_gather_object(call, all).front();
  });
}

Mesh::Usage Mesh::usage() const {
  Usage usage;
  for (const std::shared_ptr<ChunkedTransport>& chunked : chunked_transports_) {
    usage.shared_memory = usage.shared_memory || chunked->shares_memory();
    usage.buffer_bytes += chunked->buffer_bytes();
    usage.traffic = usage.traffic + chunked->transport().traffic();
  }
  return usage;
}

}  // namespace aliquot
