#include "pipeline/operator_graph.h"

#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>

#include <unordered_set>

#include "activations/saved.h"
#include "dispatch/pass_context.h"
#include "graph/costs.h"
#include "graph/tracer.h"
#include "graph/undo.h"
#include "init/deferred.h"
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
      : Layer(Place::kPipelineStage), subject_(subject), lock_results_(lock_results) {
    for (int i = 0; i < std::ssize(subject.parameters); ++i) {
      parameters_.emplace(storage_id(subject.parameters[i]), i);
    }
    for (const auto& [name, buffer] : subject.buffers) {
      if (is_plain(buffer)) buffers_.add(buffer.storage());
    }
  }
  ~GraphTracer() override {
    for (const WeakStorage& weak : locked_) {
      if (const c10::Storage storage{weak.lock()}) unlock_storage(storage);
    }
  }

  int operators() const { return static_cast<int>(graph_.operators.size()); }

  OperatorGraph trace() {
    const Intercepted users_code;
    const c10::AutoGradMode with_gradients(true);
    const PassScope traced(*this);
    // In malloc's heap, the graph's nodes would keep freed tensors' memory from being used again.
    Meter own_pages(at::kCPU);
    own_pages.start();
    const auto at_end = c10::make_scope_exit([&] {
      own_pages.stop();
      Meter::release_cached_pages();
    });
    subject_.loss();
    tracer_.finish();
    return graph_;
  }

  void run(Call& call, const Next& next) override {
    const ProgramCall called(call);
    const HiddenFrom inside(place());
    std::vector<c10::Storage> opened;
    for (const Operand& operand : call.operands()) {
      if (locked_.contains(operand.tensor))
        unlock_storage(opened.emplace_back(operand.tensor.storage()));
    }
    const auto is_staged = [&](const ProgramCall::Operand& each) {
      const std::optional<int> value = tracer_.find(each.tensor);
      return parameters_.contains(storage_id(each.tensor)) || buffers_.contains(each.tensor) ||
             (value && graph_.values[*value].maker >= 0);
    };
    const bool staged = called.generator || std::ranges::any_of(called.operands, is_staged);
    staged ? run_staged(call, next, called) : run_undoably(call, next);
    for (const c10::Storage& storage : opened) lock(storage);
  }

  /// Saved tensors are traced and dropped, as the example has no backward pass.
  SavedHooks saved_tensor_hooks() override {
    const auto pack = [this](const at::Tensor& tensor) {
      if (operators() > 0 && is_plain(tensor) && !(tensor.is_leaf() && tensor.requires_grad()) &&
          !parameters_.contains(storage_id(tensor)) &&
          !placeholders_.contains(storage_id(tensor))) {
        tracer_.save(tensor);
      }
    };
    return saved_hooks(pack, []() -> at::Tensor { refuse_to_split(kBackwardInside); });
  }

 private:
  struct BufferUses {
    int first = INT_MAX;
    bool written = false;
  };

  void run_undoably(Call& call, const Next& next) {
    const Operands operands(call);
    undo_.before(call, operands);
    next(call);
    undo_.after(call, operands);
  }

  void lock(const c10::Storage& storage) {
    locked_.insert(storage.getWeakStorageImpl());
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

  /// Allows no cut between the uses of a buffer that the pass writes, as it must be one stage's.
  void use_buffer(BufferUses& uses, bool written) {
    uses = {std::min(uses.first, operators()), uses.written || written};
    for (int op = operators(); uses.written && op > uses.first; --op) graph_.may_begin[op] = false;
  }

  void run_staged(Call& call, const Next& next, const ProgramCall& called) {
    const uint64_t region = current_region();
    graph_.counted.push_back(!called.converts);
    graph_.may_begin.push_back(std::exchange(region_, region) != region || region == 0);
    std::vector<int> parameters;
    std::vector<at::Tensor> weights;
    std::optional<bool> sharded_by_weight;
    // The operands whose data a stage needs. It needs a tensor even to overwrite it.
    Operands operands(call);
    operands.tensors.clear();
    for (const auto& [tensor, written] : called.operands) {
      Operand operand{tensor, 0, written ? Usage::kUpdate : Usage::kRead, std::nullopt};
      if (const auto found = parameters_.find(storage_id(tensor)); found != parameters_.end()) {
        operand.tag.emplace();
        parameters.push_back(found->second);
        weights.push_back(tensor);
        if (!sharded_by_weight && !subject_.splits[found->second].is_whole())
          sharded_by_weight = shards_result(called, tensor, found->second);
      } else if (BufferUses* uses = buffers_.lookup(tensor)) {
        use_buffer(*uses, written);
      }
      if (is_plain(tensor)) operands.tensors.push_back(std::move(operand));
    }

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
    const auto is_sharded = [&](int value) { return graph_.sharded.contains(value); };
    if (sharded_by_weight.value_or(std::ranges::any_of(traced.reads, is_sharded)))
      graph_.sharded.insert(traced.makes.begin(), traced.makes.end());

    for (const auto& [tensor, written] : called.operands) {
      if (written && !is_plain(tensor)) refuse_to_split(called.name, kSpecialResult);
    }
    for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
      if (!is_plain(result)) refuse_to_split(called.name, kSpecialResult);
      if (lock_results_ && operands.is_new(result) && !travels_inline(result))
        lock(result.storage());
    });
    traced.seconds = estimate_seconds(call, arguments, called, weights, speeds_of(subject_.device));
  }

  const GraphSubject& subject_;
  const bool lock_results_;
  Undo undo_{subject_.is_spared};
  OperatorGraph graph_;
  Tracer tracer_{graph_};
  std::unordered_map<StorageId, int> parameters_;
  StorageMap<BufferUses> buffers_;
  std::set<WeakStorage, ByStorage> locked_;
  /// What stands for the deferred weights of the running call.
  std::unordered_set<StorageId> placeholders_;
  uint64_t region_ = 0;
};

}  // namespace

OperatorGraph trace_operator_graph(const GraphSubject& subject) {
  intercept_saved_tensors();
  std::exception_ptr raw_read;
  int read_at = 0;
  {
    GraphTracer tracer(subject, true);
    try {
      return tracer.trace();
    } catch (const std::exception& error) {
      if (std::string_view(error.what()).find(kRawRead) == std::string_view::npos) throw;
      raw_read = std::current_exception();
      read_at = tracer.operators();
    }
  }
  // Only the last stage gets to a read that follows all the weights.
  OperatorGraph graph = GraphTracer(subject, false).trace();
  for (int op = read_at; op < std::ssize(graph.operators); ++op) {
    if (!graph.operators[op].parameters.empty()) std::rethrow_exception(raw_read);
  }
  return graph;
}

}  // namespace aliquot
