#include "comm/mesh.h"

#include <set>

#include "comm/services.h"

namespace aliquot {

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
      corner_(fresh_corner(job.store)) {
  if (is_flat()) return;
  const std::vector<int> data_ranks = grid_.data_group(world.rank());
  const std::vector<int> tensor_ranks = grid_.tensor_group(world.rank());
  data_.group = &world.group->part(corner_, data_ranks, world.timeout);
  if (grid_.tensor > 1) {
    tensor_channel_.group = &world.group->part(corner_, tensor_ranks, world.timeout);
  }
  if (!device.is_cpu()) {
    std::set<std::vector<int>> groups{world.job_ranks()};
    for (int rank = 0; rank < world.size(); ++rank) {
      groups.insert({grid_.data_group(rank), grid_.tensor_group(rank)});
    }
    for (const std::vector<int>& ranks : groups) {
      if (ranks.size() > 1) device_backends_[ranks] = job.device_backend(ranks);
    }
  }

  const auto carrier_of = [&](const Channel& channel) {
    return carriers_.emplace_back(std::make_shared<Carrier>(
        channel, device, may_share_memory(channel), [&] { return backend(job, channel); }));
  };
  const std::shared_ptr<Carrier> across_job = carrier_of(world_);
  everyone_ = make_tensor_group(world_, across_job);
  // The model's own number is taken by `everyone_`.
  courier_ = make_courier({world.group, -world.model, world.timeout}, across_job);
  if (grid_.tensor > 1) {
    tensor_ = tensor_channel_.group == world.group
                  ? everyone_
                  : make_tensor_group(tensor_channel_, carrier_of(tensor_channel_));
  }
  meet("prepare()");
}

bool Mesh::may_share_memory(const Channel& channel) const {
  return may_share_ && channel.group->one_host();
}

BackendPtr Mesh::backend(const Job& job, const Channel& channel) {
  const std::vector<int>& ranks = channel.job_ranks();
  if (device_.is_cpu()) return channel.group->gloo(corner_, channel.timeout);
  return is_flat() ? job.device_backend(ranks) : device_backends_.at(ranks);
}

void Mesh::end_preparing() {
  corner_ = nullptr;
}

std::vector<std::string> Mesh::gather(const std::string& call, const std::string& text) const {
  // A rank's partners in the smaller groups must know that it has no more work for them.
  std::vector<std::pair<const Channel*, Sequencer::Ticket>> marks;
  for (const Channel* part : {&data_, &tensor_channel_}) {
    if (part->group == world_.group) continue;
    marks.emplace_back(part, part->sequencer().post({NoteKind::kCall, part->model, call}));
  }
  std::vector<std::string> texts = world_.meet(call, text);
  for (const auto& [part, ticket] : marks) part->wait(ticket, "the other ranks in " + call);
  if (courier_) courier_->flush(call);
  return texts;
}

Assembly Mesh::job() const {
  return {world_.job_ranks(), world_.rank(),
          [this](const std::string& call, const std::string& text) { return gather(call, text); }};
}

Assembly Mesh::position() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (grid_.place(rank).position == place().position) ranks.push_back(rank);
  }
  const auto gather_twice = [this](const std::string& call, const std::string& text) {
    std::vector<std::string> texts(static_cast<size_t>(data_.size()) * grid_.tensor);
    size_t tensor = 0;
    for (const std::string& group : tensor_->all_gather(encode(data_.meet(call, text)), call)) {
      size_t place = tensor++;
      for (std::string& each : decode<std::vector<std::string>>(group)) {
        texts[std::exchange(place, place + grid_.tensor)] = std::move(each);
      }
    }
    return texts;
  };
  return {std::move(ranks), world_.rank(), gather_twice};
}

Mesh::Usage Mesh::usage() const {
  Usage usage;
  for (const std::shared_ptr<Carrier>& carrier : carriers_) {
    usage.shared_memory = usage.shared_memory || carrier->shares_memory();
    usage.buffer_bytes += carrier->buffer_bytes();
    usage.bytes_sent += carrier->wire().bytes_sent();
    usage.bytes_received += carrier->wire().bytes_received();
  }
  return usage;
}

}  // namespace aliquot
