#include "plan/rank_forecast.h"

#include "engine/offload.h"
#include "plan/latency.h"
#include "solver/budget.h"
#include "solver/fetch_order.h"
#include "tiles/workspace.h"

namespace aliquot {
namespace {

/// The sync points of a plain step.
constexpr int kSyncPointsInAStep = 3;
/// How many all-gathers are asked for at once, as the gather budget allows.
constexpr int kPrefetched = 2;
/// The time that a stage takes to skip one operator of an earlier stage.
constexpr double kSkippingSeconds = 1e-5;

/// Sends `bytes` in equal parts to each of `peers` but `rank` itself.
BytesMoved spread_over(const Hosts& hosts, int rank, const std::vector<int>& peers, double bytes) {
  BytesMoved moved;
  for (const int peer : peers) {
    if (peer == rank) continue;
    (hosts.together(rank, peer) ? moved.within_host : moved.between_hosts) +=
        bytes / static_cast<double>(peers.size() - 1);
  }
  return moved;
}

BytesMoved all_reducing(const Hosts& hosts, int rank, const std::vector<int>& peers, double bytes) {
  const auto count = static_cast<double>(peers.size());
  return spread_over(hosts, rank, peers, 2 * bytes * (count - 1) / count);
}

/// One call's use of its weights.
void use_weights(FetchOrder& order, const std::vector<int>& parameters, bool backward) {
  for (const int parameter : parameters) {
    order.approach(parameter, backward);
    order.acquire(parameter);
  }
  for (const int parameter : parameters) order.release(parameter);
}

}  // namespace

Options reference_options(const Options& options) {
  Options own{.stage = options.stage, .precision = options.precision};
  own.offload = options.offload;
  own.context = options.context;
  if (own.offload == "disk") own.offload_dir = options.offload_dir;
  return own;
}

int64_t Parallelism::overhead_bytes() const {
  // Tiling runs under `memory`, which keeps a margin.
  const int64_t margin = tiles != nullptr ? Budget::margin_of(hardware.cluster.device_memory) : 0;
  return hardware.overhead_bytes() + model.lasting_bytes + margin;
}

RankForecaster::RankForecaster(const Parallelism& parallelism, int pipeline_rank)
    : parallelism_(parallelism),
      pipeline_rank_(pipeline_rank),
      rank_(grid_.data_group(grid_.rank({.pipeline_rank = pipeline_rank})).front()),
      hosts_(parallelism.hosts.among(grid_.data_group(rank_))),
      layout_(layout_at(parallelism.arrangement, parallelism.specs, rank_, std::nullopt, Cut::kEven,
                        interconnect())) {
  for (size_t stage = pipeline_rank; stage < parallelism.stages.size();
       stage += grid_.pipeline_ranks())
    stages_.push_back(&parallelism.stages[stage]);
  for (const Layout::Unit& unit : layout_.units()) {
    weight_bytes_ += static_cast<double>(unit.bytes());
    if (unit.of_experts) {
      expert_bytes_ += static_cast<double>(unit.bytes());
      trained_expert_bytes_ += unit.trainable ? static_cast<double>(unit.bytes()) : 0;
    }
    if (!unit.trainable || unit.of_experts) continue;
    trainable_.add(unit);
    wide_gradient_bytes_ +=
        static_cast<double>(unit.size * std::max<int64_t>(4, unit.element_bytes));
  }
  const auto shards = local_shards_at(parallelism.arrangement, parallelism.specs, rank_);
  for (size_t i = 0; i < shards.size(); ++i) {
    const Layout::Parameter& entry = layout_.parameters()[i];
    if (!shards[i].is_shared() || !entry.trainable) continue;
    const auto bytes =
        static_cast<double>(entry.numel() * std::max<int64_t>(4, entry.element_bytes));
    replica_sums_ += all_reducing(parallelism.hosts, rank_, shards[i].replica_leaders, bytes);
    replica_sums_.memory += 4 * bytes;
  }
  replica_sums_ = replica_sums_ * (1.0 / hosts_.ranks());
}

Interconnect RankForecaster::interconnect() const {
  if (!on_cpu_) return Interconnect::kAccelerator;
  return hosts_.count() == 1 || parallelism_.tiles != nullptr ? Interconnect::kSharedMemory
                                                              : Interconnect::kGloo;
}

std::optional<RankForecaster::Reference> RankForecaster::shard_reference() const {
  if (!model_.reference) return std::nullopt;
  const std::vector<ParameterSpec>& specs = model_.reference->blueprint.specs;
  const Arrangement whole{grid_, std::vector(specs.size(), ParameterPlacement{{0}, {}})};
  Reference own{layout_at(whole, specs, rank_, std::nullopt, Cut::kEven, interconnect())};
  FetchOrder order(
      own.layout, gather_budget(own.layout),
      [&](int unit) { own.fetched.add(own.layout.units()[unit]); }, [](int) {});
  // No step drops what is left, so a pass prefetches for the next. The third is like all after it.
  for (int round = 0; round < 3; ++round) {
    own.fetched = {};
    for (const std::vector<int>& parameters : model_.reference->uses)
      use_weights(order, parameters, false);
  }
  return own;
}

int64_t RankForecaster::state_bytes(const Policy& policy) const {
  return predict_state(layout_, policy, 0, model_.blueprint.moments).total() +
         (reference_ ? predict_state(reference_->layout, policy, 0, 0).total() : 0);
}

Policy RankForecaster::policy_of(const Config& config) const {
  Policy policy = config.policy_on(hosts_);
  policy.locations = locations_of(config, hardware_.device);
  return policy;
}

BytesMoved RankForecaster::add_reference(Cost& cost, const Config& config) const {
  if (!reference_) return {};
  const auto& [layout, fetched] = *reference_;
  const Policy policy = policy_of(resolve(reference_options(config.given)));
  const auto whole = static_cast<double>(predict_state(layout, zero_preset(0), 0, 0).total());
  const StepPrediction step = predict_step(layout, policy, 0, 0, setting(layout, policy),
                                           {1, fetched.bytes / std::max(1.0, whole)});
  for (const Kind kind : {Kind::kWeights, Kind::kBuffers}) cost.lasting[kind] += step.device[kind];
  cost.host_bytes += step.host.total();
  cost.disk_bytes += step.disk.total();
  return fetching(fetched, policy) +
         BytesMoved{.host = static_cast<double>(step.host_traffic.read),
                    .disk = static_cast<double>(step.disk_traffic.read)};
}

const RankForecaster::Fetched& RankForecaster::fetched(const Config& config) {
  const bool recomputing = activation_policy_of(config).recompute;
  const auto [entry, fresh] = fetched_.try_emplace(recomputing);
  Fetched& bytes = entry->second;
  if (!fresh) return bytes;
  // The recomputed calls, by the forward call whose backward needs them. The result of an
  // all-reduce is gathered again, and not recomputed.
  std::map<int, std::vector<int>> all_replays;
  const std::vector<int>& calls = pass(recomputing).calls;
  for (const auto [op, wanted_by] : outcome(config).replayed) {
    if (parallelism_.shares.summed_forward[calls[op]] == 0)
      all_replays[calls[wanted_by]].push_back(calls[op]);
  }
  bool backward = false;
  FetchOrder order(
      layout_, gather_budget(layout_),
      [&](int unit) { bytes.at(backward ? 1 : 0).add(layout_.units()[unit]); }, [](int) {});
  const auto use = [&](int64_t call) {
    std::vector<int> gathered = model_.trace.operators[call].parameters;
    std::erase_if(gathered, [&](int each) { return parallelism_.specs[each].expert.count > 0; });
    use_weights(order, gathered, backward);
  };
  // The first round records the order that the second prefetches by.
  for (int round = 0; round < 2; ++round) {
    bytes = {};
    auto replays = all_replays;
    backward = false;
    for (const StageWork* stage : stages_) {
      for (int64_t call = stage->calls.begin; call < stage->calls.end; ++call) use(call);
    }
    backward = true;
    for (size_t stage = stages_.size(); stage-- > 0;) {
      for (const int call : stages_[stage]->backward_calls) {
        if (const auto again = replays.extract(model_.calls[call].origin))
          std::ranges::for_each(again.mapped(), use);
        use(call);
      }
      order.clear();
    }
  }
  return bytes;
}

// Each byte crosses to each other host once, and reaches each other rank there once.
BytesMoved RankForecaster::among_data_ranks(double bytes) const {
  const double ranks = hosts_.ranks();
  return {bytes * (ranks - hosts_.count()) / ranks, bytes * (hosts_.count() - 1) / ranks};
}

BytesMoved RankForecaster::gathering(Volume volume) const {
  // A CPU copies what it has received once more.
  return among_data_ranks(volume.bytes) +
         one_collective(hardware_, hosts_, CollectiveKind::kAllGather) * volume.buckets +
         BytesMoved{.memory = hosts_.ranks() > 1 ? (on_cpu_ ? 2 : 1) * volume.bytes : 0};
}

BytesMoved RankForecaster::reducing() const {
  // An accelerator first copies its gradients to a bucket in fp32.
  const double sent = on_cpu_ || hosts_.ranks() == 1 ? trainable_.bytes : wide_gradient_bytes_;
  const double copied = on_cpu_ || hosts_.ranks() == 1 ? 0 : trainable_.bytes + sent;
  return among_data_ranks(sent) +
         one_collective(hardware_, hosts_, CollectiveKind::kReduceScatter) * trainable_.buckets +
         BytesMoved{.memory = copied + sent * (1 + 2.0 / hosts_.ranks())};
}

BytesMoved RankForecaster::among_homes(double bytes) const {
  const std::vector<int> all = grid_.data_group(rank_);
  std::vector<int> peers;
  for (size_t i = 0; i < all.size(); i += grid_.experts) peers.push_back(all[i]);
  const double own = bytes / grid_.experts;
  return all_reducing(parallelism_.hosts, rank_, peers, own / 2) + BytesMoved{.memory = own};
}

BytesMoved RankForecaster::dispatching(const StageWork& work) const {
  // Tokens and their weights go, and results come back. The ranks first exchange their counts.
  constexpr double kAllToAlls = 3;
  const std::vector<int> peers = grid_.group(rank_, Dims::kExpert);
  const BytesMoved each =
      one_collective(hardware_, parallelism_.hosts.among(peers), CollectiveKind::kReduceScatter);
  return spread_over(parallelism_.hosts, rank_, peers, static_cast<double>(work.sent_to_experts)) +
         (each * kAllToAlls + BytesMoved{.latency = negotiation_seconds(grid_.experts)}) *
             work.expert_layers;
}

BytesMoved RankForecaster::fetching(Volume weights, const Policy& policy) const {
  const bool in_place =
      setting(layout_, policy).shared_memory && policy.locations.weights == Location::kDevice;
  return policy.weights == Placement::kSharded && !in_place ? gathering(weights) : BytesMoved{};
}

BytesMoved RankForecaster::to_pipeline_rank(double bytes, int pipeline_rank) const {
  BytesMoved moved;
  moved.latency = kMessageSeconds;
  for (int data = 0; data < grid_.data; ++data) {
    const std::vector<int> pair{grid_.rank({data, pipeline_rank_}),
                                grid_.rank({data, pipeline_rank})};
    moved += spread_over(parallelism_.hosts, pair.front(), pair, bytes / grid_.data);
  }
  return moved;
}

const RankPass& RankForecaster::pass(bool recomputing) {
  recomputing = recomputing && grid_.tensor > 1;
  const auto [entry, fresh] = passes_.try_emplace(recomputing);
  if (fresh)
    entry->second = pass_through(model_, parallelism_.shares, stages_, grid_.tensor, recomputing);
  return entry->second;
}

const Simulator::Outcome& RankForecaster::outcome(const Config& config) {
  const ActivationPolicy activations = activation_policy_of(config);
  const auto [entry, fresh] = outcomes_.try_emplace({activations.recompute, activations.swap});
  if (!fresh) return entry->second;
  const Trace& trace = pass(activations.recompute).trace;
  const Cluster& cluster = hardware_.cluster;
  Simulator simulator(trace, on_cpu_ ? cluster.to_disk / hardware_.local_ranks() : cluster.to_host);
  if (parallelism_.schedule == Schedule::kGPipe && grid_.pipeline_ranks() > 1) {
    const std::array<PassSegment, 1> whole{{{0, activations}}};
    return entry->second = simulator.run(whole, static_cast<int>(trace.operators.size()));
  }
  entry->second = simulator.run_unplanned(activations, 0);
  // Segments grow with all that is held, by other passes too.
  const int64_t others =
      std::min<int64_t>(grid_.pipeline_ranks() - pipeline_rank_, micro_batches_) - 1;
  if (activations.recompute && others > 0)
    entry->second = simulator.run_unplanned(activations, others * entry->second.carried);
  return entry->second;
}

RankSetting RankForecaster::setting(const Layout& layout, const Policy& policy) const {
  const bool shared = on_cpu_ && hosts_.count() == 1 && hosts_.ranks() > 1;
  const auto [capacity, send, receive, bucket] = transport_sizes(layout, hosts_, policy, !on_cpu_);
  // Shared memory has two outboxes. A proxy has a buffer, and on a CPU outboxes too.
  int64_t bytes = shared ? 2 * capacity : send + receive + bucket;
  if (hosts_.count() > 1 && hosts_.local_ranks(0).size() > 1) bytes += (on_cpu_ ? 3 : 1) * send;
  if (!on_cpu_) return {true, false, bytes};
  // An axis has two outboxes, or a buffer and, where ranks share a host, outboxes too.
  const auto buffers_of = [&](Dims dims) {
    const Hosts hosts = parallelism_.hosts.among(grid_.group(rank_, dims));
    if (hosts.ranks() == 1) return int64_t{0};
    return kChunkBytes * ((hosts.count() > 1 ? 1 : 0) + (hosts.local_ranks(0).size() > 1 ? 2 : 0));
  };
  if (grid_.pipeline_ranks() > 1 || grid_.tensor > 1) bytes += buffers_of(kAllDims);
  if (grid_.tensor < grid_.size()) bytes += buffers_of(Dims::kTensor);
  bytes += buffers_of(Dims::kContext) + buffers_of(Dims::kExpert);
  return {false, shared, bytes};
}

int64_t RankForecaster::add_tiles(Cost& cost, int64_t peak) const {
  using tiles::Workspace;
  const TiledPass& pass = *parallelism_.tiles;
  const int64_t reserved = Workspace::kReservedTiles * pass.tile_bytes;
  const int64_t room =
      hardware_.cluster.device_memory - parallelism_.overhead_bytes() - peak - reserved;
  // Pages take all the room that there is.
  cost.cached_tiles = pass.stored_bytes;
  if (hardware_.has_tier_for_activations()) {
    cost.cached_tiles =
        std::min(pass.stored_bytes, std::max(room, Workspace::kCachedTiles * pass.tile_bytes));
  }
  if (cost.cached_tiles < pass.stored_bytes) {
    // A page that has come back keeps its place in the tier.
    (on_cpu_ ? cost.disk_bytes : cost.host_bytes) += pass.stored_bytes;
    (on_cpu_ ? cost.paging.disk : cost.paging.host) =
        static_cast<double>(pass.traffic(cost.cached_tiles));
  }
  return reserved + cost.cached_tiles;
}

StepPrediction RankForecaster::add_memory(Cost& cost, const Config& config, const Policy& policy) {
  const ActivationPolicy activations = activation_policy_of(config);
  const auto [in_forward, in_backward] = fetched(config);
  const StepShape shape{micro_batches_, (in_forward.bytes + in_backward.bytes + 2 * expert_bytes_) /
                                            std::max(1.0, weight_bytes_)};
  const StepPrediction step =
      predict_step(layout_, policy, 0, model_.blueprint.moments, setting(layout_, policy), shape);
  cost.lasting = state_option(layout_, policy, 0, step, activations.swap && on_cpu_, false).bytes;
  cost.of_reference = add_reference(cost, config);
  cost.pass = &pass(activations.recompute);
  cost.outcome = &outcome(config);
  const Simulator::Outcome& one = *cost.outcome;

  // Zero-bubble has 1F1B's passes in flight, and more that are between dI and dW.
  const int chunks = parallelism_.shape.chunks;
  const auto passes_under = [&](Schedule schedule) {
    return passes_in_flight(schedule, parallelism_.shape, micro_batches_)[pipeline_rank_];
  };
  const auto micro_batches_in = [&](int64_t passes) {
    return std::min((passes + chunks - 1) / chunks, micro_batches_);
  };
  const int64_t all_passes = passes_under(parallelism_.schedule);
  const int64_t before_di =
      parallelism_.schedule == Schedule::kZeroBubble ? passes_under(Schedule::k1F1B) : all_passes;
  const int64_t in_flight = micro_batches_in(before_di);
  const int64_t awaiting_dw = micro_batches_in(all_passes) - in_flight;
  Footprint peak = cost.lasting;
  // An interleaved rank holds some micro-batches at only a part of its stages.
  const int64_t at_stages = std::clamp<int64_t>(before_di, chunks, in_flight * chunks);
  peak[Kind::kActivations] = one.peak + (at_stages - chunks) * one.carried / chunks +
                             awaiting_dw * stages_.front()->split_backward_bytes;
  // A quicker stage may have sent the gradients of all of them.
  for (const StageWork* work : stages_)
    peak[Kind::kActivations] += in_flight * work->returning_bytes;
  // Swaps in flight hold at most what is swapped, and keeping all would take no more.
  peak[Kind::kActivations] +=
      std::min(one.swapped, unplanned_headroom(one.largest_swapped, !on_cpu_)) / 2;
  cost.host_bytes += step.host.total() + (on_cpu_ ? 0 : in_flight * one.swapped);
  cost.disk_bytes += step.disk.total() + (on_cpu_ ? in_flight * one.swapped : 0);
  if (parallelism_.tiles != nullptr) peak[Kind::kActivations] += add_tiles(cost, peak.total());
  const auto [op, backward] = one.peak_moment();
  cost.peak = {peak.total(), peak.by_name(),
               describe_moment(model_.layers[cost.pass->calls[op]], backward)};
  return step;
}

RankForecaster::Cost RankForecaster::cost(const Config& config) {
  const auto passes = static_cast<double>(micro_batches_);
  const Policy policy = policy_of(config);
  Cost cost;
  const StepPrediction step = add_memory(cost, config, policy);

  // What each forward pass and each backward pass moves beside its operators.
  std::array<BytesMoved, 2> beside{cost.of_reference};
  for (size_t way = 0; way < 2; ++way) beside.at(way) += fetching(fetched(config).at(way), policy);
  if (expert_bytes_ > 0) {
    if (grid_.experts < hosts_.ranks()) {
      for (BytesMoved& way : beside) way += among_homes(expert_bytes_);
    }
    beside[1] += among_homes(trained_expert_bytes_);
  }
  const auto in_passes = [&](const TierTraffic& traffic) {
    return static_cast<double>(traffic.read + traffic.written - traffic.in_update) / passes;
  };
  const BytesMoved tiers{.host = in_passes(step.host_traffic),
                         .disk = in_passes(step.disk_traffic)};
  const double forward_part = policy.locations.weights == Location::kDevice ? 0 : 1.0 / 3;
  beside[0] += tiers * forward_part;
  beside[1] += tiers * (1 - forward_part);
  beside[0] += cost.paging * (1.0 / 3);
  beside[1] += cost.paging * (2.0 / 3);

  const BytesMoved summing = reducing();
  const bool local = policy.gradients == Placement::kWhole;
  beside[1] += local ? BytesMoved{.memory = 3 * trainable_.bytes} : summing;

  double refetched = 0;
  for (const Simulator::Replay& replay : cost.outcome->replayed)
    refetched += parallelism_.shares.summed_forward[cost.pass->calls[replay.op]];
  const BytesMoved swapping = BytesMoved{.host = on_cpu_ ? 0.0 : 2, .disk = on_cpu_ ? 2.0 : 0} *
                              static_cast<double>(cost.outcome->swapped);
  cost.moved = (beside[0] + beside[1] + swapping) * passes;

  const std::vector<int> peers = grid_.tensor_group(rank_);
  const BytesMoved all_reduce =
      one_collective(hardware_, parallelism_.hosts.among(peers), CollectiveKind::kAllReduce);
  const double chunk = 1.0 / static_cast<double>(stages_.size());
  for (const StageWork* work : stages_) {
    Pass& own = cost.passes.emplace_back(
        Pass{static_cast<int>(work - parallelism_.stages.data()), work->seconds});
    // Tensor-parallel collectives, tokens and pipeline messages do not overlap with compute.
    std::array<BytesMoved, 2> between{
        all_reducing(parallelism_.hosts, rank_, peers, work->summed_forward),
        all_reducing(parallelism_.hosts, rank_, peers,
                     work->summed_backward + refetched * chunk / 2)};
    for (BytesMoved& each : between) each += all_reduce * work->sums + dispatching(*work);
    for (const auto& [stage, bytes] : work->sent) {
      BytesMoved& way = between.at(stage > own.stage ? 0 : 1);
      way += to_pipeline_rank(bytes, stage % grid_.pipeline_ranks());
      // Only neighbours' transfers have a place in the order of launches.
      if (!on_cpu_ && std::abs(stage - own.stage) > 1) way.host += 2 * static_cast<double>(bytes);
    }
    cost.moved += (between[0] + between[1]) * passes;

    own.recomputing = cost.outcome->seconds * chunk;
    own.seconds.forward += on_cpu_ ? kSkippingSeconds * static_cast<double>(work->calls.begin) : 0;
    own.seconds.backward_input += own.recomputing;
    const std::array computing{own.seconds.forward,
                               own.seconds.backward_input + own.seconds.backward_weight};
    for (size_t way = 0; way < 2; ++way) {
      const BytesMoved in_context =
          spread_over(parallelism_.hosts, rank_, grid_.group(rank_, Dims::kContext),
                      static_cast<double>(work->sent_in_context.at(way)));
      cost.moved += in_context * passes;
      const BytesMoved moved = beside.at(way) * chunk + in_context;
      const double blocked = between.at(way).seconds(hardware_);
      const double working = moved.working_seconds(hardware_);
      const double crossing =
          std::max(moved.link_seconds(hardware_),
                   moved.collectives * negotiation_seconds(hosts_.ranks()) / kPrefetched);
      own.moving.at(way) = blocked + std::max(working, crossing);
      own.waiting.at(way) = blocked + std::max(working, crossing - computing.at(way));
    }
    own.seconds.forward += own.waiting[0];
    own.seconds.backward_weight += own.waiting[1];
  }

  BytesMoved closing = replica_sums_;
  if (policy.weights == Placement::kWhole) closing += gathering(trainable_);
  cost.closing_seconds =
      closing.seconds(hardware_) + kSyncPointsInAStep * negotiation_seconds(grid_.size());
  if (local && hosts_.ranks() > 1) {
    // Between hosts the reduction overlaps with the last backward pass.
    const PassTimes& last = cost.passes.front().seconds;
    const double hidden = policy.separate_sums ? last.backward_input + last.backward_weight : 0;
    cost.closing_seconds += summing.working_seconds(hardware_) +
                            std::max(0.0, summing.link_seconds(hardware_) - hidden);
    closing += summing;
  }

  const int moments = model_.blueprint.moments;
  const bool on_host = !on_cpu_ && policy.locations.optimizer != Location::kDevice;
  const BytesMoved updating{.host = static_cast<double>(step.host_traffic.in_update),
                            .disk = static_cast<double>(step.disk_traffic.in_update)};
  const double stepping =
      on_host ? predict_host_update_seconds(layout_, policy, moments, micro_batches_)
              : predict_updated_bytes(layout_, policy, moments, micro_batches_) /
                    hardware_.cluster.memory_bandwidth;
  cost.update_seconds = std::max(stepping, updating.link_seconds(hardware_));
  // The all-gather overlaps with the update; see FusedOptimizer::step.
  if (policy.weights == Placement::kWhole && policy.locations.farthest() == Location::kDevice)
    cost.closing_seconds -= std::min(stepping, gathering(trainable_).link_seconds(hardware_));
  cost.moved += closing + updating;
  return cost;
}

}  // namespace aliquot
