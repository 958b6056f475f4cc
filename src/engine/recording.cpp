#include "engine/recording.h"

#include "dispatch/timeline_layer.h"
#include "engine/scope.h"
#include "model/agreement.h"
#include "report/files.h"

namespace aliquot {
namespace {

constexpr const char* kRecord = "aliquot.record()";
/// Every rank is sent all ranks' timelines.
constexpr size_t kMostEventsInAll = 1'600'000;

/// The ledger's figures, and as activations all other tensors that have been made since this call.
std::function<Footprint()> memory_gauge(const ShardStore& store) {
  const auto beside_ledger = [ledger = store.ledger(), device = store.device()] {
    return Meter::take_overall_peak(device) -
           (device.is_cpu() ? ledger->in_tensors() : ledger->held().total());
  };
  beside_ledger();
  return [beside_ledger, ledger = store.ledger(), before = beside_ledger()] {
    Footprint bytes = ledger->held();
    bytes[Kind::kActivations] = std::max<int64_t>(0, beside_ledger() - before);
    return bytes;
  };
}

/// Model state stays where it is, so this rank's part of each layer is there all the time. A part
/// is in many pieces, and is drawn as one, in the order of the ranks.
std::vector<Residence> lasting_residences(const ShardStore& store,
                                          const std::vector<std::string>& layers, double end) {
  const Layout& layout = store.layout();
  std::map<std::string, int64_t> sizes;
  for (size_t i = 0; i < layers.size(); ++i) sizes[layers[i]] += layout.parameters()[i].numel();

  std::vector<Residence> residences;
  const Policy& policy = store.policy();
  for (const auto& [kind, placement] :
       {std::pair(Kind::kWeights, policy.weights), std::pair(Kind::kGradients, policy.gradients),
        std::pair(Kind::kOptimizer, policy.optimizer)}) {
    if (policy.locations.of(kind) != Location::kDevice) continue;
    std::map<std::string, int64_t> held;
    for (int span = 0; span < std::ssize(layout.spans()); ++span) {
      const int parameter = layout.spans()[span].parameter;
      if (kind == Kind::kWeights || layout.parameters()[parameter].trainable)
        held[layers[parameter]] += store.held(placement, span).size();
    }
    for (const std::string& layer : layers) {
      const auto elements = static_cast<double>(std::exchange(held[layer], 0));
      if (elements == 0) continue;
      const double part = elements / static_cast<double>(sizes[layer]);
      const double from = (1 - part) * store.rank() / std::max(1, layout.ranks() - 1);
      residences.push_back(
          {Footprint::kNames.at(static_cast<size_t>(kind)), layer, 0, end, from, from + part});
    }
  }
  return residences;
}

std::vector<std::string> layers_of(const ShardedModel& model) {
  return c10::fmap(model.table().names, [](const auto& names) { return layer_named(names, true); });
}

/// Lines on what rank 0, which writes the report, has done with tiles and its disk.
std::string describe_tiles_and_disk(const Stats& before, const Stats& after) {
  std::vector<std::string> parts;
  const auto since = [&](int64_t Stats::*count) { return after.*count - before.*count; };
  if (since(&Stats::divided_operators) + since(&Stats::undivided_operators) > 0) {
    parts.push_back(concat("divided ", counted(since(&Stats::divided_operators), "operator"),
                           " into tiles, and ran ", since(&Stats::undivided_operators),
                           " whole on tiled tensors. Its stored tiles have taken up to ",
                           format_bytes(after.peak_tiled_bytes),
                           " since prepare; those in memory are drawn as activations."));
  }
  if (since(&Stats::disk_bytes_written) + since(&Stats::disk_bytes_read) > 0) {
    parts.push_back(concat("wrote ", format_bytes(since(&Stats::disk_bytes_written)),
                           " to the disk, and read ", format_bytes(since(&Stats::disk_bytes_read)),
                           "."));
  }
  std::string text;
  for (const std::string& part : parts) text += "\nRank 0 " + part;
  return text;
}

std::string describe_run(Runtime& runtime, const Stats& before, double seconds) {
  const Options& options = runtime.config().given;
  const RankLayout at = runtime.layout();
  const Stats stats = runtime.stats();
  return concat(
      "stage=", options.stage, ", precision=", options.precision, "; ", at.data_size,
      " data-parallel x ", at.pipeline_size, " pipeline x ", at.tensor_size, " tensor-parallel",
      at.context_size > 1 ? concat(" x ", at.context_size, " context-parallel") : "", " ranks",
      at.expert_size > 1 ? concat(", with experts over ", at.expert_size) : "",
      "; transport: ", stats.transport, "\n", seconds, " s were recorded.",
      describe_tiles_and_disk(before, stats),
      stats.gathering_operators.empty() ? ""
                                        : "\nThese operators gathered a sample that ranks share: " +
                                              join_words(stats.gathering_operators, "and") + ".",
      stats.plan.empty() ? "" : "\n", stats.plan);
}

}  // namespace

Recording::Recording(Runtime& runtime, ReportFiles files)
    : runtime_(runtime), files_(std::move(files)) {
  const EngineScope scope;
  const ShardedModel& model = runtime.model();
  Shards& shards = model.shards();
  run_collectively<OptionError>(shards, kRecord, [&] {
    if (Recorder::current()) fail("a run is being recorded already; end that recording first");
    if (model.rank() == 0) check_report_files(files_);
  });
  before_ = runtime.stats();
  meter_.emplace(shards.store().device());
  // Only a meter that counts keeps freed pages for the next tensor.
  if (runtime.passes().manager() == nullptr) meter_->start();
  const auto ranks = static_cast<size_t>(model.mesh()->world().size());
  recorder_ = Recorder::start({&shards, layers_of(model), memory_gauge(shards.store()),
                               std::min(Recorder::kMostEvents, kMostEventsInAll / ranks)});
  timing_ = time_operators(model.params(), model.table().names, recorder_);
}

void Recording::abandon() {
  if (!recorder_) return;
  timing_.reset();
  std::exchange(recorder_, nullptr)->finish();
  meter_.reset();
}

std::vector<Peak> Recording::finish() {
  const EngineScope scope;
  Shards& shards = runtime_.model().shards();
  const bool full = recorder_->is_full();
  RankTimeline own = recorder_->finish();
  abandon();
  own.rank = runtime_.model().rank();
  const double seconds = own.end();
  const std::vector<Residence> lasting =
      lasting_residences(shards.store(), layers_of(runtime_.model()), seconds);
  own.residences.insert(own.residences.begin(), lasting.begin(), lasting.end());

  const std::string call = concat("the end of ", kRecord);
  Timeline timeline{"A run with Aliquot", describe_run(runtime_, before_, seconds)};
  if (full) timeline.text += "\nThe timeline is cut short; record fewer steps to see all of it.";
  // Every rank is sent all, so nothing is sent that no file needs.
  if (!shards.world_all_gather_object(call, files_.report || files_.trace).front())
    own = {.rank = own.rank, .peak = own.peak, .peak_cause = own.peak_cause};
  timeline.ranks = shards.world_all_gather_object(call, own);
  run_collectively(shards, call, [&] {
    if (own.rank == 0) write_report_files(timeline, files_);
  });

  return c10::fmap(timeline.ranks, [](const RankTimeline& rank) {
    return Peak{rank.peak.bytes.total(), rank.peak.bytes.by_name(), rank.peak_cause};
  });
}

}  // namespace aliquot
