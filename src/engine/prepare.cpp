// Runtime's construction, and what it can say of itself.
#include "checkpoint/restore.h"
#include "engine/agreement.h"
#include "engine/device.h"
#include "engine/initial_weights.h"
#include "engine/lender.h"
#include "engine/link_options.h"
#include "engine/offload.h"
#include "engine/runtime.h"
#include "engine/scope.h"
#include "init/deferred.h"
#include "internals/tensors.h"
#include "precision/half_products.h"
#include "solver/memory.h"
#include "tensor/parallel.h"

namespace aliquot {
namespace {

constexpr const char* kPrepare = "prepare()";

/// Gives whether this rank shares memory with any other of its data group.
bool connect(Shards& shards, Mesh& mesh, const Job& job) {
  const Channel& channel = shards.channel();
  if (channel.size() > 1 && mesh.may_share_memory(channel)) {
    const auto obstacle = shards.use_shared_memory();
    if (!obstacle) return true;
    if (channel.rank() == 0)
      notice(concat("too little shared memory (", *obstacle, "); using c10d"));
  }
  shards.use_c10d(channel.size() > 1 ? mesh.backend(job, channel) : nullptr);
  return shards.has_shortcut();
}

std::string name_transport(const Mesh& mesh, bool data_group_shares) {
  if (mesh.world().size() == 1) return "none";
  if (mesh.world().hosts().count() > 1) {
    return data_group_shares || mesh.usage().shared_memory ? "shared memory and c10d" : "c10d";
  }
  const bool sharing = mesh.data().size() > 1 ? data_group_shares : mesh.usage().shared_memory;
  return sharing ? "shared memory" : "c10d";
}

/// Collective. Null if activations are not to be swapped, or have nowhere to go.
std::shared_ptr<Tier> open_swap_tier(const std::shared_ptr<Shards>& shards,
                                     const Options& options) {
  if (!treatment_of(options).swap) return nullptr;
  const Store& store = shards->store();
  Tier* tier = nullptr;
  together<OptionError>(*shards, kPrepare, [&] {
    tier = store.tier(store.tiers().has(Location::kHost) ? Location::kHost : Location::kDisk);
  });
  return {shards, tier};
}

}  // namespace

Runtime::Runtime(const Job& job, const ModelSpec& model, Options options)
    : options_(std::move(options)) {
  const EngineScope scope;
  const Unpooled made_once;
  Blueprint blueprint = make_blueprint(model, options_);
  options_.precision = blueprint.precision;
  loss_scale_ = LossScale(options_.precision == "fp16" && !model.optimizers.empty());
  if (std::none_of(blueprint.tensors.begin(), blueprint.tensors.end(), is_deferred)) {
    for (const at::Tensor& tensor : blueprint.tensors) own_types_.push_back(tensor.options());
  }
  DeferredMove move(blueprint.tensors, blueprint.device);
  std::optional<InitialWeights> initial;
  if (options_.weights) {
    initial.emplace(model.hints, blueprint, options_);
    for (std::string& fact : initial->facts(blueprint)) blueprint.facts.push_back(std::move(fact));
  }
  Channel world{job.group, 0, Seconds(options_.timeout)};
  require_agreement(Assembly(world), kPrepare, world.meet(kPrepare, hash_facts(blueprint.facts)),
                    blueprint.facts);
  arranged_ = arrange(world, model, blueprint, options_);
  const Arrangement& arrangement = arranged_.arrangement;
  world.model = job.group->enrol(world.timeout);
  mesh_ = std::make_shared<Mesh>(job, world, arrangement.grid, blueprint.device,
                                 options_.transport == "auto");

  const auto layout_of = [&](int rank) {
    return layout_at(arrangement, blueprint.specs, rank, options_.unit_bytes, blueprint.cut,
                     !blueprint.device.is_cpu());
  };
  Layout layout = layout_of(world.rank());
  data_parallel_ =
      predict_data_parallel(Layout(blueprint.specs, 1, kMiB << 20, Cut::kEven), blueprint.moments);
  Policy policy = policy_of(options_, mesh_->data().hosts());
  policy.locations = locations_to_measure_in(options_, blueprint, layout);
  auto shards =
      std::make_shared<Shards>(mesh_, portions_at(arrangement, blueprint.specs, world.rank()),
                               std::move(layout), policy, blueprint.device, options_.offload_dir);
  transport_ = name_transport(*mesh_, connect(*shards, *mesh_, job));
  mesh_->end_preparing();
  set_disk_aside(*shards, policy.locations, options_.memory ? 0 : blueprint.moments, kPrepare);
  const std::shared_ptr<Tier> swap_tier = open_swap_tier(shards, options_);
  shards->store().ensure_weights();
  if (initial)
    together<OptionError>(
        *shards, kPrepare, [&] { initial->read(*shards); }, "weights: ");
  shards->channel().sequencer().add_service(world.model, shards);
  shards->meet(kPrepare);
  if (initial) {
    share_restored_weights(*shards);
    shards->meet(kPrepare);
  }

  for (const at::Tensor& tensor : blueprint.tensors) {
    indices_.emplace(tensor_id(tensor), static_cast<int>(indices_.size()));
  }
  for (const auto& [name, tensor] : model.parameters) by_name_[name] = index_of(tensor);
  names_ = std::move(blueprint.names);
  optimized_.resize(indices_.size());
  for (const OptimizerSpec& optimizer : model.optimizers) {
    for (const GroupSpec& group : optimizer.groups) {
      for (const at::Tensor& tensor : group.parameters) optimized_[index_of(tensor)] = true;
    }
  }
  stepped_.resize(indices_.size());
  kept_fp32_ = blueprint.kept_fp32;
  moments_ = blueprint.moments;
  optimizers_ = std::ssize(model.optimizers);
  foreign_ = blueprint.foreign;
  if (blueprint.mixed) speed_up_half_products();
  if (!options_.device && blueprint.device.is_cpu() && world.rank() == 0)
    mention_idle_accelerator();
  move.commit();
  binding_ = Binding::create(shards, blueprint.tensors,
                             {!model.optimizers.empty(), blueprint.mixed, loss_scale_.dynamic(),
                              options_.precision == "fp16"},
                             initial ? initial->provided() : std::vector<bool>());
  binding_->gradients().set_loss_scale(loss_scale_.value());
  native_ = std::make_shared<NativeOptimizer>(*shards);
  make_lender(model.optimizers);
  if (!mesh_->is_flat()) counterparts_ = std::make_unique<Counterparts>(*shards, layout_of);
  if (arrangement.grid.apart) {
    averaging_ = std::make_unique<Averaging>(*shards, *counterparts_, *native_);
  } else if (counterparts_) {
    copies_ = std::make_unique<Copies>(*shards, *counterparts_);
  } else if (options_.staleness) {
    server_ = ParameterServer::create(shards, native_, *options_.staleness, options_.max_grad_norm);
  } else if (options_.average_every && world.rank() == 0) {
    notice(
        "all ranks are one group, so average_every= has nothing to average; shard_within= can "
        "divide them");
  }
  for (const NamedTensor& buffer : model.buffers) make_real(buffer.tensor);
  if (initial) initial->write_buffers();
  copy_buffers_from_rank_0(*shards, model.buffers, kPrepare);
  binding_->buffer_backup().reset(model.buffers);
  binding_->gradients().end_step();
  if (options_.memory || treatment_of(options_) != Treatment{}) {
    keeper_ = Keeper::create(*binding_, blueprint.device, treatment_of(options_), swap_tier);
  }
  if (arrangement.grid.tensor > 1) {
    tensor_parallel_ = run_tensor_parallel(binding_, mesh_, arrangement.holdings,
                                           treatment_of(options_).recompute);
  }
  const bool has_kernels = device_kernels(blueprint.device) != nullptr;
  all_have_kernels_ = std::ranges::count(shards->meet_all(kPrepare, has_kernels), false) == 0;
  if (blueprint.device.is_cpu() && optimizers_ > 0) pooling_ = std::make_unique<Pooling>();
}

void Runtime::fit(const ExampleSpec& example) {
  const EngineScope scope;
  try {
    fit_ = fit_budget(executor(), options_, example, moments_, foreign_, step_bytes());
  } catch (...) {
    if (!shards().channel().sequencer().failed()) give_weights_back();
    // The error may keep this object alive, and the model must be free of its hooks.
    executor_ = nullptr;
    tensor_parallel_ = nullptr;
    keeper_ = nullptr;
    copies_ = nullptr;
    averaging_ = nullptr;
    counterparts_ = nullptr;
    native_ = nullptr;
    binding_ = nullptr;
    throw;
  }
  binding_->buffer_backup().reset();
  binding_->gradients().end_step();
  // Islands of unequal sizes have unequal plans, and the one that matters is the smallest's.
  const Grid& grid = mesh_->grid();
  const int speaker = std::ranges::min(grid.leaders(0, 0), {},
                                       [&](int leader) { return grid.data_group(leader).size(); });
  if (mesh_->world().rank() != speaker) return;
  notice((speaker == 0 ? "" : concat("on rank ", speaker, ", ")) + fit_->explanation);
}

int64_t Runtime::step_bytes() const {
  return lender_->whole_bytes() +
         (counterparts_ ? counterparts_->peak_bytes(averaging_ != nullptr) : 0);
}

void Runtime::give_weights_back() {
  Weights& weights = binding_->weights();
  for (int parameter = 0; parameter < std::ssize(own_types_); ++parameter) {
    weights.give_back(parameter, whole_weights(parameter, kPrepare).to(own_types_[parameter]));
  }
  shards().meet_all(kPrepare);
}

int Runtime::index_of(const at::Tensor& parameter) const {
  const auto found = indices_.find(tensor_id(parameter));
  if (found == indices_.end()) {
    fail("a tensor of shape ", parameter.sizes(),
         " was not a parameter of the model when it was prepared; add it before aliquot.prepare");
  }
  return found->second;
}

bool Runtime::owns(const at::Tensor& parameter) const {
  const int index = index_of(parameter);
  const int owner = shards().layout().unit_of(index).owner;
  return shards().portion(index).held && (owner < 0 || owner == shards().channel().rank());
}

void Runtime::count_foreign_state(int64_t bytes) {
  foreign_state_ = {};
  foreign_state_ = shards().store().ledger()->record(Kind::kOptimizer, bytes, true);
}

RankLayout Runtime::layout() const {
  const Grid& grid = mesh_->grid();
  const Grid::Place place = mesh_->place();
  return {.data_rank = place.data,
          .data_size = grid.data,
          .pipeline_rank = place.position,
          .pipeline_size = grid.positions(),
          .tensor_rank = place.tensor,
          .tensor_size = grid.tensor};
}

Stats Runtime::stats() {
  hear_verdict();
  const Store& store = shards().store();
  const Fetcher* fetcher = binding_->weights().fetcher();
  Stats stats = history_;
  stats.transport = transport_;
  stats.peak_bytes = store.ledger()->peak();

  Footprint predicted =
      predict_step(store.layout(), store.policy(), store.rank(), moments_, shards().setting())
          .device;
  predicted[Kind::kBuffers] += step_bytes();
  stats.predicted = predicted.by_name();
  stats.predicted_peak_bytes = predicted.total();
  stats.data_parallel = data_parallel_.by_name();
  stats.plan = arranged_.stages.explanation;

  if (fetcher != nullptr) {
    stats.gathered_bytes = fetcher->bytes();
    stats.peak_gathered_bytes = fetcher->peak_bytes();
  }
  const Traffic traffic = shards().wire().traffic() + mesh_->usage().traffic;
  stats.hosts = mesh_->world().hosts().count();
  stats.bytes_sent = traffic.sent;
  stats.bytes_within_host = traffic.sent - traffic.between_hosts;
  stats.bytes_between_hosts = traffic.between_hosts;
  stats.bytes_received = traffic.received;
  const PhaseTimes& times = shards().times();
  for (const PhaseTotal* total : {&times.gather, &times.reduce, &times.wait, &times.update})
    stats.seconds[total->name] = total->seconds;
  report_tiers(store, stats);
  stats.seconds["recompute"] = keeper_ ? keeper_->recomputing.seconds.load() : 0;
  if (keeper_) {
    stats.memory[store.tiers().has(Location::kHost) ? "device" : "host"]["activations"] =
        keeper_->account->held().total();
    stats.peak_activation_bytes = keeper_->account->peak();
  }
  if (fit_) {
    stats.plan += (stats.plan.empty() ? "" : "\n") + fit_->explanation;
    stats.predicted = fit_->predicted;
    stats.predicted_peak_bytes = 0;
    for (const auto& [kind, bytes] : stats.predicted) stats.predicted_peak_bytes += bytes;
    stats.peak_bytes =
        fit_->other + store.ledger()->peak() + keeper_->meter.peak() - fit_->counted_twice;
  }
  stats.loss_scale = loss_scale_.value();
  return stats;
}

}  // namespace aliquot
