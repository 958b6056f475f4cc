#include "pipeline/operator_graph.h"

#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>

#include <unordered_set>

#include "graph/costs.h"
#include "graph/tracer.h"
#include "graph/undo.h"
#include "init/deferred.h"
#include "internals/backward.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "memory/buffer.h"
#include "memory/meter.h"
#include "pipeline/program_call.h"
#include "precision/casts.h"

namespace aliquot {
namespace {

constexpr const char* kRawRead =
    "it reads a tensor's memory directly, as tolist(), NumPy, printing and kernels that are not "
    "registered with torch.library do, and later stages do not have that memory. Use item() or "
    "torch's operators, or do it after the last weight is used";

/// Shows each saved tensor to `note` and drops it, as the example has no backward pass.
class NothingSaved final : public torch::autograd::SavedVariableHooks {
 public:
  explicit NothingSaved(std::function<void(const at::Tensor&)> note) : note_(std::move(note)) {}
  void call_pack_hook(const at::Tensor& tensor) override { std::exchange(note_, nullptr)(tensor); }
  at::Tensor call_unpack_hook() override { refuse_to_split(kBackwardInside); }

 private:
  std::function<void(const at::Tensor&)> note_;
};

/// What cuts need to know of a traced operator, beside the graph.
struct StagedOperator {
  bool counted = true;
  /// It is in the same region as the operator before it.
  bool continues_region = false;
  /// Whether its result is tensor-parallel-sharded, if a sharded weight decides that.
  std::optional<bool> shards_result = std::nullopt;
};

/// The first `buffers` values of `trace` are the model's buffers as the pass found them.
OperatorGraph graph_from(const Trace& trace, const std::vector<StagedOperator>& staged,
                         int buffers) {
  OperatorGraph graph;
  // By value: the first that its storage held.
  std::vector<int> roots;
  for (const Trace::Value& value : trace.values) {
    roots.push_back(value.previous < 0 ? static_cast<int>(roots.size()) : roots[value.previous]);
    graph.values.push_back({value.bytes, std::max(value.maker, 0)});
  }
  struct BufferUses {
    int first = INT_MAX;
    int last = -1;
    bool written = false;
  };
  std::vector<BufferUses> uses(buffers);
  std::vector<bool> saved(trace.values.size());
  for (int op = 0; op < std::ssize(trace.operators); ++op) {
    const Trace::Operator& traced = trace.operators[op];
    OperatorGraph::Operator& own = graph.operators.emplace_back(OperatorGraph::Operator{
        traced.parameters, traced.seconds, 0, staged[op].counted, !staged[op].continues_region});
    for (const int value : traced.saves) {
      own.saved_bytes += saved[value] ? 0 : trace.values[value].bytes;
      saved[value] = true;
    }
    bool reads_sharded = false;
    for (const int value : traced.reads) {
      if (const int root = roots[value]; root < buffers)
        uses[root] = {std::min(uses[root].first, op), op, uses[root].written};
      const int maker = trace.values[value].maker;
      if (maker < 0 || maker >= op) continue;
      graph.values[value].readers.push_back(op);
      reads_sharded = reads_sharded || graph.values[value].may_be_split;
    }
    for (const int value : traced.makes) {
      graph.values[value].may_be_split = staged[op].shards_result.value_or(reads_sharded);
      if (roots[value] < buffers) uses[roots[value]].written = true;
    }
  }
  // A buffer that the pass writes must be one stage's.
  for (const auto& [first, last, written] : uses) {
    for (int op = last; written && op > first; --op) graph.operators[op].may_begin = false;
  }
  return graph;
}

/// The time of the forward and backward pass of `call`, which has run on `arguments`.
double estimate_seconds(const Call& call, ConstArguments arguments, const ProgramCall& called,
                        const std::vector<at::Tensor>& weights, const Speeds& speeds) {
  const bool embedding = call.info.cost == CostRule::kEmbedding;
  at::Tensor first;
  int64_t bytes = 0;
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    if (!first.defined()) first = result;
    bytes += result.numel() * result.element_size();
  });
  if (!first.defined()) return 0;
  for (const auto& [tensor, written] : called.operands) {
    if (called.converts && storage_id(tensor) == storage_id(first)) return 0;
    // Unlike the forward pass, backward touches all of an embedding that is trained.
    if (!embedding || tensor.requires_grad()) bytes += tensor.numel() * tensor.element_size();
  }
  double flops = call.info.cost == CostRule::kGroupedMatmul ? 0 : work_of(call, arguments).flops;
  if (flops == 0 && !embedding && !called.converts && called.operands.size() > weights.size() &&
      first.dim() > 0 && first.numel() > 0) {
    // Recurrent layers, einsum, experts and the like: as if each matrix met each row of the input.
    const int64_t rows = first.numel() / first.size(-1);
    for (const at::Tensor& weight : weights)
      flops += weight.dim() > 1 ? 2 * static_cast<double>(weight.numel() * rows) : 0;
  }
  const bool frozen = !weights.empty() && !weights.front().requires_grad();
  const int passes = !first.requires_grad() ? 1 : frozen ? 2 : 3;
  return passes * (flops / speeds.flops + static_cast<double>(bytes) / speeds.memory_bytes +
                   speeds.seconds_a_call);
}

/// Traces the staged calls of the example, as the program makes them.
class GraphTracer final : public Layer {
 public:
  /// With `lock_results`, a raw read of a staged result throws.
  GraphTracer(const GraphSubject& subject, bool lock_results)
      : Layer(Place::kPipelineStage),
        subject_(subject),
        lock_results_(lock_results),
        undo_(subject.is_spared) {
    for (int i = 0; i < std::ssize(subject.parameters); ++i) {
      parameters_.emplace(storage_id(subject.parameters[i]), i);
    }
    for (const auto& [name, buffer] : subject.buffers) {
      if (is_plain(buffer)) tracer_.value_of(buffer);
    }
    buffers_ = static_cast<int>(trace_.values.size());
  }
  ~GraphTracer() override {
    for (const auto& [address, weak] : locked_) {
      if (const c10::Storage storage{weak.lock()}) unlock_storage(storage);
    }
  }

  size_t operators() const { return trace_.operators.size(); }

  OperatorGraph finish() {
    tracer_.finish();
    return graph_from(trace_, staged_, buffers_);
  }

  void run(Call& call, const Next& next) override {
    const ProgramCall called(call);
    const HiddenFrom inside(place());
    std::vector<c10::Storage> opened;
    for (const Operand& operand : call.operands()) {
      if (locked_.contains(storage_id(operand.tensor)))
        unlock_storage(opened.emplace_back(operand.tensor.storage()));
    }
    const auto is_staged = [&](const ProgramCall::Operand& each) {
      const std::optional<int> value = tracer_.find(each.tensor);
      return parameters_.contains(storage_id(each.tensor)) ||
             (value && (*value < buffers_ || trace_.values[*value].maker >= 0));
    };
    const bool staged = called.generator || std::ranges::any_of(called.operands, is_staged);
    staged ? run_staged(call, next, called) : run_undoably(call, next);
    for (const c10::Storage& storage : opened) lock(storage);
  }

  SavedHooks saved_tensor_hooks() override {
    return std::make_unique<NothingSaved>([this](const at::Tensor& tensor) {
      if (operators() > 0 && is_plain(tensor) && !(tensor.is_leaf() && tensor.requires_grad()) &&
          !parameters_.contains(storage_id(tensor)) &&
          !placeholders_.contains(storage_id(tensor))) {
        tracer_.save(tensor);
      }
    });
  }

 private:
  void run_undoably(Call& call, const Next& next) {
    const Operands operands(call);
    undo_.before(call, operands);
    next(call);
    undo_.after(call, operands);
  }

  void lock(const c10::Storage& storage) {
    locked_.try_emplace(storage_id(storage), storage.getWeakStorageImpl());
    lock_storage(storage, concat(kCannotSplit, kRawRead));
  }

  /// Replaying the initialisation of deferred weights would take as long as building the model.
  void replace_deferred_weights(Call& call) {
    replace_tensors(call.rewrite(), [&](size_t, const at::Tensor& tensor) {
      if (!parameters_.contains(storage_id(tensor)) || !is_deferred(tensor)) return tensor;
      const Unintercepted plain;
      const double value = 1 / static_cast<double>(tensor.dim() > 1 ? tensor.size(-1) + 1 : 1);
      at::Tensor placeholder = at::full(tensor.sizes(), value, tensor.options());
      placeholders_.insert(storage_id(placeholder));
      if (!tensor.requires_grad()) return placeholder;
      // A leaf would live as long as the graph.
      give_history(placeholder,
                   make_node("Placeholder", {}, [](const TensorList&) { return TensorList(); }));
      return placeholder;
    });
  }

  /// Whether a matmul with `weight` leaves each tensor-parallel rank with a shard of the result.
  bool shards_result(const ProgramCall& called, const at::Tensor& weight, int parameter) const {
    if (called.name == "aten::embedding") return false;
    const at::Tensor& whole = subject_.parameters[parameter];
    const bool turned = weight.strides() != whole.strides();
    return whole.dim() != 2 ||
           subject_.splits[parameter].dim == ((called.name == "aten::linear") == turned ? 1 : 0);
  }

  /// The operands whose data a stage needs. It needs a tensor even to overwrite it.
  Operands staged_operands(const Call& call, const ProgramCall& called) const {
    Operands operands(call);
    operands.tensors.clear();
    for (const auto& [tensor, written] : called.operands) {
      if (!is_plain(tensor)) continue;
      const bool weight = parameters_.contains(storage_id(tensor));
      operands.tensors.push_back({.tensor = tensor,
                                  .usage = written ? Usage::kUpdate : Usage::kRead,
                                  .tag = weight ? std::optional(Tag()) : std::nullopt});
    }
    return operands;
  }

  void run_staged(Call& call, const Next& next, const ProgramCall& called) {
    const uint64_t region = current_region();
    StagedOperator& own = staged_.emplace_back(
        StagedOperator{!called.converts, std::exchange(region_, region) == region && region != 0});
    std::vector<int> parameters;
    std::vector<at::Tensor> weights;
    for (const auto& [tensor, written] : called.operands) {
      const auto found = parameters_.find(storage_id(tensor));
      if (found == parameters_.end()) continue;
      parameters.push_back(found->second);
      weights.push_back(tensor);
      if (!own.shards_result && !subject_.splits[found->second].is_whole())
        own.shards_result = shards_result(called, tensor, found->second);
    }

    const Operands operands = staged_operands(call, called);
    const torch::jit::Stack arguments(call.arguments().begin(), call.arguments().end());
    Trace::Operator& traced = tracer_.record(call, operands, std::move(parameters), [&] {
      replace_deferred_weights(call);
      if (subject_.mixed) {
        cast_arguments(
            call, weights.empty() ? std::nullopt : std::optional(weights.front().scalar_type()));
      }
      run_undoably(call, next);
    });
    if (!placeholders_.empty()) trim_heap_after(static_cast<int64_t>(weights.front().nbytes()));
    placeholders_.clear();

    const auto require_plain = [&](const at::Tensor& tensor) {
      if (!is_plain(tensor))
        refuse_to_split(called.name, " gives a sparse, nested or other special tensor");
    };
    for (const auto& [tensor, written] : called.operands) {
      if (written) require_plain(tensor);
    }
    for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
      require_plain(result);
      if (lock_results_ && operands.is_new(result) && !travels_inline(result))
        lock(result.storage());
    });
    traced.seconds = estimate_seconds(call, arguments, called, weights, speeds_of(subject_.device));
  }

  const GraphSubject& subject_;
  const bool lock_results_;
  Undo undo_;
  Trace trace_;
  Tracer tracer_{trace_};
  std::vector<StagedOperator> staged_;
  int buffers_ = 0;
  std::unordered_map<StorageId, int> parameters_;
  /// The weak pointers keep these addresses from being used again.
  std::unordered_map<StorageId, WeakStorage> locked_;
  /// What stands for the deferred weights of the running call.
  std::unordered_set<StorageId> placeholders_;
  uint64_t region_ = 0;
};

void run_example(const GraphSubject& subject, GraphTracer& tracer) {
  const Intercepted users_code;
  const c10::AutoGradMode with_gradients(true);
  const PassScope traced(tracer);
  // In malloc's heap, the graph's nodes would keep freed tensors' memory from being used again.
  Meter own_pages(at::kCPU);
  own_pages.start();
  const auto at_end = c10::make_scope_exit([&] {
    own_pages.stop();
    Meter::release_cached_pages();
  });
  subject.loss();
}

}  // namespace

OperatorGraph trace_operator_graph(const GraphSubject& subject) {
  intercept_saved_tensors();
  std::exception_ptr raw_read;
  size_t read_at = 0;
  {
    GraphTracer tracer(subject, true);
    try {
      run_example(subject, tracer);
      return tracer.finish();
    } catch (const std::exception& error) {
      if (std::string_view(error.what()).find(kRawRead) == std::string_view::npos) throw;
      raw_read = std::current_exception();
      read_at = tracer.operators();
    }
  }
  // Only the last stage gets to a read that follows all the weights.
  GraphTracer tracer(subject, false);
  run_example(subject, tracer);
  OperatorGraph graph = tracer.finish();
  for (size_t op = read_at; op < graph.operators.size(); ++op) {
    if (!graph.operators[op].parameters.empty()) std::rethrow_exception(raw_read);
  }
  return graph;
}

}  // namespace aliquot
