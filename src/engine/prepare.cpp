// `prepare_runtime`: from a model and options to a Runtime.
#include "base/transformed.h"
#include "checkpoint/restore.h"
#include "engine/device.h"
#include "engine/handover.h"
#include "engine/offload.h"
#include "engine/runtime.h"
#include "engine/state_options.h"
#include "init/deferred.h"
#include "kernels/device.h"
#include "model/agreement.h"
#include "precision/half_matmuls.h"
#include "solver/memory.h"
#include "state_dict/deferred_reads.h"
#include "state_dict/initial_weights.h"

namespace aliquot {
namespace {

/// Gives whether this rank shares memory with any other of its shard group.
bool connect(Shards& shards, const Mesh& mesh, const Job& job) {
  const Communicator& communicator = shards.communicator();
  if (communicator.size() > 1 && mesh.may_share_memory(communicator)) {
    const auto obstacle = shards.use_shared_memory();
    if (!obstacle) return true;
    if (communicator.rank() == 0)
      notice(concat("too little shared memory (", *obstacle, "); using c10d"));
  }
  shards.use_c10d(job);
  return shards.has_intra_host_transport();
}

/// The axes that only some options have sync points on.
std::vector<Dims> axes_for_options(const Config& config) {
  if (config.steps<config::Delayed>()) return {kDataDims, kStageDims};
  return config.precision == Format::kF16 ? std::vector{kDataDims} : std::vector<Dims>();
}

Cut cut_for(const Blueprint& blueprint) {
  const Policy& policy = blueprint.config.policy;
  if (!blueprint.unfused || policy.optimizer != Placement::kSharded) return Cut::kEven;
  const bool natively = !blueprint.device.is_cpu() && !policy.compress_gradients;
  return natively ? Cut::kWholeTensors : Cut::kWholeTensorsSummedByOwner;
}

std::string name_transport(const Mesh& mesh, bool shard_group_shares) {
  if (mesh.world().size() == 1) return "none";
  if (mesh.world().hosts().count() > 1) {
    return shard_group_shares || mesh.usage().shared_memory ? "shared memory and c10d" : "c10d";
  }
  const bool sharing = mesh.data().size() > 1 ? shard_group_shares : mesh.usage().shared_memory;
  return sharing ? "shared memory" : "c10d";
}

/// Collective. Null if activations are neither swapped nor tiled, or have nowhere to go.
std::shared_ptr<Tier> open_swap_tier(const std::shared_ptr<Shards>& shards, const Config& config) {
  if (!activation_policy_of(config).swap && !config.tiling) return nullptr;
  const ShardStore& store = shards->store();
  Tier* tier = nullptr;
  run_collectively<OptionError>(*shards, kPrepare, [&] {
    tier = store.tier(store.tiers().has(Location::kHost) ? Location::kHost : Location::kDisk);
  });
  return {shards, tier};
}

/// The parameters among `names` that are cast from fp32 to bf16.
std::set<int> cast_to_bf16(const std::set<std::string>& names, const ParameterTable& table,
                           const Layout& layout) {
  std::set<int> found;
  for (int parameter = 0; parameter < table.size(); ++parameter) {
    if (names.contains(table.names[parameter].front()) &&
        table.tensors[parameter].scalar_type() == at::kFloat &&
        layout.parameters()[parameter].format == Format::kBf16) {
      found.insert(parameter);
    }
  }
  return found;
}

/// Collective. Fills in the shards of the parameters that files provide, and lets the other ranks
/// read this one's shards.
ShardedParams::Start start_shards(const std::shared_ptr<Shards>& shards, const ModelSpec& spec,
                                  const ParameterTable& table, Communicator& world,
                                  std::optional<InitialWeights>& initial) {
  ShardedParams::Start start{initial ? initial->provided : std::vector<bool>(table.size())};
  // A new head on a model from a file must not wait for the whole model's random numbers.
  if (initial) start.fidelity = Tape::Fidelity::kQuick;
  start.as_trained = cast_to_bf16(spec.hints.as_trained, table, shards->layout());
  const DeferredReads deferred(table, start.written, world);
  for (int i = 0; i < table.size(); ++i) start.written[i] = start.written[i] || deferred.has(i);
  const bool reads = std::ranges::count(start.written, true) > 0;

  shards->store().ensure_weights();
  if (initial)
    run_collectively<OptionError>(
        *shards, kPrepare, [&] { initial->read(*shards); }, "weights: ");
  if (reads) run_collectively(*shards, kPrepare, [&] { deferred.read(*shards, start.as_trained); });
  shards->communicator().sequencer().add_service(shards->mesh().world().model, shards);
  shards->barrier(kPrepare);
  if (!reads) return start;
  share_restored_weights(*shards);
  shards->barrier(kPrepare);
  return start;
}

/// Collective. Does all of preparing but for the budget. `handover` may be null.
std::shared_ptr<Runtime> shard_model(const Job& job, const ModelSpec& spec, Blueprint& blueprint,
                                     Handover* handover) {
  const Config& config = blueprint.config;
  DeferredMove move(blueprint.table.tensors, blueprint.device);
  std::optional<InitialWeights> initial;
  if (config.weights) {
    initial.emplace(spec.hints, blueprint.table, *config.weights, config.weights_ignore);
    std::ranges::copy(initial->fingerprint, std::back_inserter(blueprint.fingerprint));
  }
  Communicator world{job.group, 0, Seconds(config.timeout)};
  require_agreement(world, kPrepare,
                    world.all_gather_object(kPrepare, hash_fingerprint(blueprint.fingerprint)),
                    blueprint.fingerprint);
  Arranged arranged = arrange(world, spec, blueprint);
  arranged.experts = blueprint.experts;
  const Arrangement& arrangement = arranged.arrangement;
  world.model = job.group->register_model(world.timeout);
  const auto mesh = std::make_shared<Mesh>(job, world, arrangement.grid, axes_for_options(config),
                                           blueprint.device, config.shared_memory);

  const auto layout_of = [&](int rank) {
    const auto is_near = [&](int other) { return world.hosts().together(rank, other); };
    const bool near =
        config.shared_memory && std::ranges::all_of(arrangement.grid.data_group(rank), is_near);
    const Interconnect on_cpu =
        near || config.memory ? Interconnect::kSharedMemory : Interconnect::kGloo;
    return layout_at(arrangement, blueprint.specs, rank, config.unit_bytes, cut_for(blueprint),
                     blueprint.device.is_cpu() ? on_cpu : Interconnect::kAccelerator);
  };
  Layout layout = layout_of(world.rank());
  Policy policy = config.policy_on(mesh->data().hosts());
  policy.locations = locations_to_measure_in(blueprint, layout);
  const auto shards = std::make_shared<Shards>(
      mesh, Dims::kShard, local_shards_at(arrangement, blueprint.specs, world.rank()),
      std::move(layout), policy, blueprint.device, config.offload_dir);
  Preparation preparation{
      arranged, name_transport(*mesh, connect(*shards, *mesh, job)),
      predict_data_parallel(Layout(blueprint.specs, 1, kMiB << 20, Cut::kEven), blueprint.moments),
      blueprint.moments};
  mesh->end_preparing();
  reserve_disk_space(*shards, policy.locations, config.memory ? 0 : blueprint.moments, kPrepare);
  const std::shared_ptr<Tier> swap_tier = open_swap_tier(shards, config);
  ShardedParams::Start start = start_shards(shards, spec, blueprint.table, world, initial);

  if (blueprint.mixed) speed_up_half_matmuls();
  if (!config.moves_model && blueprint.device.is_cpu() && world.rank() == 0)
    mention_idle_accelerator();
  move.commit();
  if (handover != nullptr) handover->write_weights(*shards, start.written);
  const bool trained = !spec.optimizers.empty() || (handover != nullptr && handover->was_trained());
  const bool fp16 = config.precision == Format::kF16;
  const auto params = ShardedParams::create(
      shards, blueprint.table.tensors, {trained, blueprint.mixed, trained && fp16, fp16}, start);
  ShardedModel model(blueprint.table, mesh, shards, params,
                     mesh->is_flat() ? nullptr : std::make_unique<Replicas>(*shards, layout_of));
  for (const NamedTensor& buffer : spec.buffers) make_real(buffer.tensor);
  if (initial) initial->write_buffers();
  copy_buffers_from_rank_0(*shards, spec.buffers, kPrepare);
  params->buffer_backup().reset(spec.buffers);
  params->gradients().end_step();

  const bool has_kernels = device_kernels(blueprint.device) != nullptr;
  const bool all_have =
      std::ranges::count(shards->world_all_gather_object(kPrepare, has_kernels), false) == 0;
  auto runtime = std::make_shared<Runtime>(config, std::move(preparation), std::move(model),
                                           spec.optimizers, all_have, swap_tier);
  shards->world_barrier(kPrepare);
  if (handover != nullptr) handover->finish(*runtime, spec.without_moments);
  return runtime;
}

/// Collective. Makes the parameters plain tensors again.
void unshard_model(ShardedModel& model, const std::vector<at::TensorOptions>& originals) {
  for (int parameter = 0; parameter < std::ssize(originals); ++parameter) {
    model.weights().give_back(parameter,
                              model.full_weights(parameter, kPrepare).to(originals[parameter]));
  }
  model.shards().world_barrier(kPrepare);
}

/// HSDP shard groups of unequal sizes have unequal plans, and the smallest group's is printed.
void print_plan(const Mesh& mesh, const Fit& fit) {
  const Grid& grid = mesh.grid();
  const int speaker = std::ranges::min(grid.leaders(0, 0), {},
                                       [&](int leader) { return grid.data_group(leader).size(); });
  if (mesh.world().rank() != speaker) return;
  notice((speaker == 0 ? "" : concat("on rank ", speaker, ", ")) + fit.explanation);
}

}  // namespace

std::shared_ptr<Runtime> prepare_runtime(const Job& job, const ModelSpec& spec,
                                         const Options& options, const OnSharded& on_sharded,
                                         Runtime* previous) {
  if (previous != nullptr) refuse_nested_call(kShardAgain);
  Blueprint blueprint;
  std::vector<at::TensorOptions> originals;
  std::shared_ptr<Runtime> runtime;
  {
    const EngineScope scope;
    const Unpooled made_once;
    // They may have been made while another model's tiled results were alive.
    for (const NamedTensors* tensors : {&spec.parameters, &spec.buffers}) {
      for (const NamedTensor& each : *tensors) tiles::untile(each.tensor);
    }
    blueprint =
        make_blueprint(spec, options, previous ? previous->model().table() : ParameterTable());
    std::optional<Handover> handover;
    if (previous != nullptr && handover.emplace(*previous, blueprint.table).was_trained())
      blueprint.locations = handover->locations();
    // Gives autograd's fields to a tensor that never wanted a gradient; its hooks are looked up.
    for (const at::Tensor& tensor : blueprint.table.tensors) tensor.mutable_grad();
    // Parameters that have no memory have no values to go back to.
    if (!handover && std::ranges::none_of(blueprint.table.tensors, is_deferred))
      originals = transformed(blueprint.table.tensors, &at::Tensor::options);
    runtime = shard_model(job, spec, blueprint, handover ? &*handover : nullptr);
  }
  const std::optional<ExampleSpec> example = on_sharded(runtime);
  if (!example) return runtime;

  const EngineScope scope;
  ShardedModel& model = runtime->model();
  try {
    runtime->preparation().fit =
        fit_budget(runtime->passes().executor(), spec, blueprint, *example, runtime->step_bytes());
  } catch (...) {
    if (!model.shards().communicator().sequencer().failed()) unshard_model(model, originals);
    throw;
  }
  if (previous != nullptr) return runtime;
  model.params().buffer_backup().reset();
  model.gradients().end_step();
  print_plan(*model.mesh(), *runtime->preparation().fit);
  return runtime;
}

}  // namespace aliquot
