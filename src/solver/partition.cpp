#include "solver/partition.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <tuple>

#include "base/error.h"
#include "schedule/warm_up.h"
#include "solver/spans.h"

namespace aliquot {
namespace {

constexpr double kNoBound = std::numeric_limits<double>::infinity();
constexpr int64_t kAnyBytes = std::numeric_limits<int64_t>::max();

/// What a span of layers costs as one stage with given replicas.
class StagePrices {
 public:
  StagePrices(const PartitionRequest& request, int stage, Lead lead)
      : share_(1.0 / lead.replicas),
        per_sent_byte_(2 / request.bandwidth),
        per_gradient_byte_(4 * (1 - share_) / request.bandwidth),
        shards_(request.sharded ? lead.replicas : 1),
        chunks_(request.chunks),
        passes_(passes_held(request.schedule, request.pipeline_ranks, request.chunks,
                            stage % request.pipeline_ranks, lead, request.micro_batches)) {}

  /// The part of `seconds` that never shrinks as the span grows at its end.
  double least_seconds(const LayerSpan& span) const {
    return (span.seconds + span.received_bytes * per_sent_byte_ +
            span.gradient_bytes * per_gradient_byte_) *
           share_;
  }

  double seconds(const LayerSpan& span) const {
    return least_seconds(span) + span.sent_bytes * per_sent_byte_ * share_;
  }

  /// A stage's memory, which never shrinks as the span grows at its end.
  int64_t bytes(const LayerSpan& span) const {
    return share_of(span.state_bytes, shards_) +
           share_of(passes_ * (span.saved_bytes + span.received_bytes), chunks_);
  }

 private:
  static int64_t share_of(int64_t bytes, int parts) {
    return parts == 1 ? bytes : (bytes + parts - 1) / parts;
  }

  double share_;
  double per_sent_byte_;
  double per_gradient_byte_;
  int shards_;
  int chunks_;
  int64_t passes_;
};

/// What a search makes least, and what no stage may exceed.
struct CutGoal {
  enum class Measure : uint8_t { kSlowest, kSquares, kLargest };

  Measure measure = Measure::kSlowest;
  int64_t bytes = kAnyBytes;
  double seconds = kNoBound;
};

/// The dynamic programme. It goes from the last layer to the first, as the passes that a stage
/// holds depend on the replicas of the stages after it.
class CutSearch {
  using enum CutGoal::Measure;

 public:
  CutSearch(const LayerChain& chain, const PartitionRequest& request, CutGoal goal)
      : request_(request), goal_(goal), spans_(chain) {
    for (const LayerChain::Layer& layer : chain.layers)
      seconds_before_.push_back(seconds_before_.back() + layer.seconds);
  }

  /// Only `cuts` and `replicas` are filled in.
  std::optional<Partition> run() {
    // A search under a ceiling is exact if it finds anything, and is the quicker the lower that is.
    const double ideal = at_best(0, layers(), request_.workers * request_.chunks);
    for (int slack = 1; ideal > 0 && slack <= 256; slack *= 4) {
      if (std::optional<Partition> found = run_under(ideal * (1 + slack / 64.0))) return found;
    }
    return run_under(kNoBound);
  }

 private:
  struct Slot;

  /// The best way to run the layers from `first` on, with the stages from that of `slot` on.
  struct Tail {
    int first = 0;
    /// Which of the slot's tails comes next.
    int next = 0;
    double cost = kNoBound;
    const Slot* slot = nullptr;
  };

  /// A stage, with all that its cost and the choices before it depend on.
  struct Slot {
    int stage = 0;
    /// For the stages before it.
    int workers_left = 0;
    Lead lead;
    /// What may follow it, by falling first layer.
    std::vector<Tail> tails = {};
    std::vector<Slot*> earlier = {};
  };

  int layers() const { return static_cast<int>(seconds_before_.size()) - 1; }
  bool counts_bytes() const { return goal_.measure == kLargest || goal_.bytes != kAnyBytes; }

  /// The least that a partition can cost, if `workers` must yet run the layers before `first`.
  double at_best(double cost, int first, int workers) const {
    if (first == 0 || goal_.measure == kLargest) return cost;
    const double each = seconds_before_[first] / workers;
    if (each > goal_.seconds) return kNoBound;
    return goal_.measure == kSlowest ? std::max(cost, each) : cost + workers * each * each;
  }

  bool may_begin(int stage, int layer) const {
    if (stage == 0) return layer == 0;
    return request_.cuts.empty() ? layer >= stage : layer == request_.cuts[stage - 1];
  }

  /// The slots for `stage`, which shares `workers` with the stages before it.
  std::vector<Slot*> slots_for(int stage, int workers, const Lead* next) {
    int least = stage == 0 ? workers : 1;
    int most = workers - stage;
    if (!request_.replicas.empty())
      least = most = request_.replicas[stage % request_.pipeline_ranks];
    std::vector<Slot*> slots;
    for (int replicas = least; replicas <= most; ++replicas) {
      const Lead lead = next != nullptr && counts_bytes() ? next->before(replicas) : Lead{replicas};
      const Slot fresh{stage, workers - replicas, lead};
      const std::tuple key{stage, fresh.workers_left, replicas, lead.warm_up};
      slots.push_back(&slots_.try_emplace(key, fresh).first->second);
    }
    return slots;
  }

  Tail best_tail(const Slot& slot, int first, const std::vector<LayerSpan>& spans,
                 double ceiling) const {
    const StagePrices prices(request_, slot.stage, slot.lead);
    const int replicas = slot.lead.replicas;
    const bool with_bytes = counts_bytes();
    const auto own_cost = [&](double seconds, int64_t bytes) {
      if (goal_.measure == kLargest) return static_cast<double>(bytes);
      return goal_.measure == kSlowest ? seconds : replicas * seconds * seconds;
    };
    Tail best{first, 0, kNoBound, &slot};
    for (int next = static_cast<int>(slot.tails.size()); next-- > 0;) {
      const Tail& tail = slot.tails[next];
      const LayerSpan& span = spans[tail.first];
      const int64_t bytes = with_bytes ? prices.bytes(span) : 0;
      const double least = prices.least_seconds(span);
      if (bytes > goal_.bytes || least > goal_.seconds) break;
      if (own_cost(least, bytes) > std::min(ceiling, best.cost)) break;
      const double seconds = prices.seconds(span);
      const double own = own_cost(seconds, bytes);
      const double cost = goal_.measure == kSquares ? own + tail.cost : std::max(own, tail.cost);
      if (seconds <= goal_.seconds && cost < best.cost) best = {first, next, cost, &slot};
    }
    return best;
  }

  /// Lets the stage before that of `slot` end where `tail` begins.
  void propose(Slot& slot, const Tail& tail) {
    if (slot.earlier.empty())
      slot.earlier = slots_for(slot.stage - 1, slot.workers_left, &slot.lead);
    for (Slot* earlier : slot.earlier) {
      if (earlier->tails.empty() || earlier->tails.back().first != tail.first) {
        earlier->tails.push_back(tail);
      } else if (tail.cost < earlier->tails.back().cost) {
        earlier->tails.back() = tail;
      }
    }
  }

  std::optional<Partition> run_under(double ceiling) {
    slots_.clear();
    for (Slot* last : slots_for(stages_ - 1, request_.workers * request_.chunks, nullptr)) {
      last->tails.push_back({layers(), 0, 0, nullptr});
    }
    Tail whole;
    for (int first = layers(); first-- > 0;) {
      const std::vector<LayerSpan>& spans = spans_.from(first);
      Tail rival;
      // Earlier stages come first, so none sees a tail that begins at its own first layer.
      for (auto& [key, slot] : slots_) {
        const auto hopeless = [&, workers = slot.workers_left](double cost) {
          const double least = at_best(cost, first, workers);
          return least == kNoBound || least > ceiling;
        };
        if (!may_begin(slot.stage, first) || hopeless(0)) continue;
        const Tail tail = best_tail(slot, first, spans, ceiling);
        if (hopeless(tail.cost) || outdoes(rival, tail)) continue;
        rival = tail;
        if (slot.stage > 0) {
          propose(slot, tail);
        } else if (tail.cost < whole.cost) {
          whole = tail;
        }
      }
    }
    return whole.slot == nullptr ? std::nullopt : std::optional(follow(whole));
  }

  /// Whether `rival`, whose slot comes earlier, differs only by a shorter warm-up and no more cost.
  static bool outdoes(const Tail& rival, const Tail& tail) {
    return rival.cost <= tail.cost && rival.slot->stage == tail.slot->stage &&
           rival.slot->workers_left == tail.slot->workers_left &&
           rival.slot->lead.replicas == tail.slot->lead.replicas;
  }

  Partition follow(const Tail& whole) const {
    Partition found;
    found.cuts.resize(stages_ - 1);
    found.replicas.resize(request_.pipeline_ranks);
    for (const Tail* tail = &whole; tail->slot != nullptr; tail = &tail->slot->tails[tail->next]) {
      const int stage = tail->slot->stage;
      if (stage > 0) found.cuts[stage - 1] = tail->first;
      found.replicas[stage % request_.pipeline_ranks] = tail->slot->lead.replicas;
    }
    return found;
  }

  const PartitionRequest& request_;
  CutGoal goal_;
  int stages_ = request_.pipeline_ranks * request_.chunks;
  LayerSpans spans_;
  std::vector<double> seconds_before_ = {0};
  /// By stage, workers left, replicas and warm-up.
  std::map<std::tuple<int, int, int, int64_t>, Slot> slots_;
};

std::optional<Partition> priced_search(const LayerChain& chain, const PartitionRequest& request,
                                       CutGoal goal) {
  std::optional<Partition> found = CutSearch(chain, request, goal).run();
  if (!found) return found;
  const PipelineShape shape{found->replicas, request.chunks};
  const std::vector<Lead> leads = leads_of(shape);
  LayerSpans spans(chain);
  for (int stage = 0; stage < shape.stages(); ++stage) {
    const StagePrices prices(request, stage, leads[shape.pipeline_rank_of(stage)]);
    const size_t end = stage < shape.stages() - 1 ? found->cuts[stage] : chain.layers.size();
    const LayerSpan& span = spans.from(stage > 0 ? found->cuts[stage - 1] : 0)[end];
    found->seconds.push_back(prices.seconds(span));
    found->bytes.push_back(prices.bytes(span));
  }
  return found;
}

/// The best partition among those whose stages have at most `bytes` each.
std::optional<Partition> quickest_partition(const LayerChain& chain,
                                            const PartitionRequest& request, int64_t bytes) {
  std::optional<Partition> found =
      priced_search(chain, request, {CutGoal::Measure::kSlowest, bytes});
  if (!found) return found;
  // Sums of equal layers differ by their rounding.
  const double slowest = std::ranges::max(found->seconds) * (1 + 1e-9);
  return priced_search(chain, request, {CutGoal::Measure::kSquares, bytes, slowest});
}

/// Checks a request, and fills in `workers`, and `replicas` where there is no choice.
PartitionRequest completed_request(PartitionRequest request, int layers) {
  const int stages = request.pipeline_ranks * request.chunks;
  if (stages < 1 || layers < stages) fail(layers, " layers cannot make ", stages, " stages");
  if (!request.replicas.empty()) {
    if (std::ssize(request.replicas) != request.pipeline_ranks) {
      fail<OptionError>("replicas are given for ", request.replicas.size(), " of ",
                        request.pipeline_ranks, " stages");
    }
    request.workers = std::accumulate(request.replicas.begin(), request.replicas.end(), 0);
  } else if (request.workers < request.pipeline_ranks) {
    fail<OptionError>(request.workers, " ranks are too few for ", request.pipeline_ranks,
                      " stages");
  } else if (!allows_uneven_replicas(request.schedule, request.chunks)) {
    // What is left over makes them uneven, which check_shape explains.
    request.replicas.assign(request.pipeline_ranks, request.workers / request.pipeline_ranks);
    request.replicas[0] += request.workers % request.pipeline_ranks;
  }
  if (!request.replicas.empty()) check_shape(request.schedule, {request.replicas, request.chunks});
  const std::vector<int>& cuts = request.cuts;
  if (!cuts.empty() &&
      (std::ssize(cuts) != stages - 1 || cuts.front() < 1 || cuts.back() >= layers ||
       std::ranges::adjacent_find(cuts, std::greater_equal()) != cuts.end())) {
    fail<OptionError>("the cuts do not divide ", layers, " layers into ", stages, " stages");
  }
  return request;
}

}  // namespace

Partition partition(const LayerChain& chain, const PartitionRequest& request) {
  const PartitionRequest complete =
      completed_request(request, static_cast<int>(chain.layers.size()));
  const auto certain = [](std::optional<Partition> found) {
    if (!found) fail("the layers' times or the bandwidth are not finite");
    return *std::move(found);
  };
  // Without a limit the search need not tell warm-ups apart, and is much the quicker.
  Partition unlimited = certain(quickest_partition(chain, complete, kAnyBytes));
  const int64_t limit = request.memory ? *request.memory / request.chunks : kAnyBytes;
  if (std::ranges::max(unlimited.bytes) <= limit) return unlimited;
  if (std::optional<Partition> found = quickest_partition(chain, complete, limit)) return *found;
  const Partition smallest = certain(priced_search(chain, complete, {CutGoal::Measure::kLargest}));
  return certain(quickest_partition(chain, complete, std::ranges::max(smallest.bytes)));
}

}  // namespace aliquot
