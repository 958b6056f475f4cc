#include "pipeline/outline.h"

#include <ATen/ops/full.h>
#include <c10/util/ScopeExit.h>

#include <unordered_set>

#include "activations/undo.h"
#include "init/deferred.h"
#include "internals/backward.h"
#include "internals/keys.h"
#include "internals/nodes.h"
#include "internals/storage.h"
#include "internals/tensors.h"
#include "memory/buffer.h"
#include "memory/meter.h"
#include "pipeline/costs.h"
#include "precision/casts.h"

namespace aliquot {
namespace {

constexpr const char* kRawRead =
    "it reads a tensor's memory directly, as tolist(), NumPy, printing and kernels that are not "
    "registered with torch.library do, and later stages do not have that memory. Use item() or "
    "torch's operators, or do it after the last weight is used";

/// The example has no backward pass.
class NothingSaved final : public torch::autograd::SavedVariableHooks {
 public:
  explicit NothingSaved(std::function<void(const at::Tensor&)> note) : note_(std::move(note)) {}
  void call_pack_hook(const at::Tensor& tensor) override { std::exchange(note_, nullptr)(tensor); }
  at::Tensor call_unpack_hook() override {
    refuse_to_split("it runs a backward pass inside loss_fn, which would have to cross the cuts");
  }

 private:
  std::function<void(const at::Tensor&)> note_;
};

class Outliner final : public Layer {
 public:
  /// Raw reads of results are refused until `locked_until` operators have run.
  Outliner(const OutlineSubject& subject, size_t locked_until)
      : Layer(Place::kPipelineStage),
        subject_(subject),
        locked_until_(locked_until),
        undo_(subject.is_spared) {
    for (int i = 0; i < std::ssize(subject.parameters); ++i) {
      parameters_.emplace(storage_id(subject.parameters[i]), i);
    }
    for (const auto& [name, buffer] : subject.buffers) {
      if (is_plain(buffer)) known_.emplace(storage_id(buffer), Known{weak(buffer), -1, true});
    }
  }
  Outliner(const Outliner&) = delete;
  Outliner& operator=(const Outliner&) = delete;
  ~Outliner() override { unlock_all(); }

  size_t operators() const { return outline_.operators.size(); }

  ProgramOutline finish() {
    for (const auto& [address, known] : known_) {
      if (!known.state || known.value < 0) continue;
      // State that a pass writes must be one stage's.
      for (int op = known.first_use + 1; op <= known.last_use; ++op) {
        outline_.operators[op].may_begin = false;
      }
    }
    return std::move(outline_);
  }

  void run(Call& call, const Next& next) override {
    if (in_backward()) NothingSaved(nullptr).call_unpack_hook();
    const ProgramCall called(call);
    const HiddenFrom inside(place());
    const bool staged = called.generator || std::ranges::any_of(called.operands, [&](auto& each) {
                          return parameters_.contains(storage_id(each.tensor)) ||
                                 known_.contains(storage_id(each.tensor));
                        });
    staged ? run_staged(call, next, called) : run_unlocked(call, next);
  }

  SavedHooks saved_tensor_hooks() override {
    return std::make_unique<NothingSaved>([this](const at::Tensor& tensor) {
      if (outline_.operators.empty() || !is_plain(tensor) ||
          (tensor.is_leaf() && tensor.requires_grad()) ||
          parameters_.contains(storage_id(tensor)) || stand_ins_.contains(storage_id(tensor)) ||
          !saved_.try_emplace(storage_id(tensor), weak(tensor)).second) {
        return;
      }
      outline_.operators.back().saved_bytes += static_cast<int64_t>(tensor.storage().nbytes());
    });
  }

 private:
  using Weak = WeakStorage;

  struct Known {
    Weak storage;
    int value = -1;
    /// A buffer.
    bool state = false;
    bool locked = false;
    int first_use = -1;
    int last_use = -1;
  };

  static Weak weak(const at::Tensor& tensor) { return tensor.storage().getWeakStorageImpl(); }

  void unlock_all() {
    for (auto& [address, known] : known_) {
      const c10::Storage storage(known.storage.lock());
      if (std::exchange(known.locked, false) && storage) unlock_storage(storage);
    }
  }

  void run_unlocked(Call& call, const Next& next) {
    std::vector<c10::Storage> opened;
    for_each_tensor(call.arguments(), [&](size_t, const at::Tensor& tensor) {
      const auto found = known_.find(storage_id(tensor));
      if (found == known_.end() || !found->second.locked) return;
      unlock_storage(opened.emplace_back(tensor.storage()));
    });
    const Operands operands(call);
    undo_.before(call, operands);
    next(call);
    undo_.after(call, operands);
    for (const c10::Storage& storage : opened) lock(storage);
  }

  static void lock(const c10::Storage& storage) {
    lock_storage(storage, concat(kCannotSplit, kRawRead));
  }

  /// Replaying their initialisation would take as long as building the model.
  void stand_in_for_deferred(Call& call) {
    replace_tensors(call.rewrite(), [&](size_t, const at::Tensor& tensor) {
      if (!parameters_.contains(storage_id(tensor)) || !is_deferred(tensor)) return tensor;
      const Unintercepted plain;
      const double number = 1 / static_cast<double>(tensor.dim() > 1 ? tensor.size(-1) + 1 : 1);
      at::Tensor numbers = at::full(tensor.sizes(), number, tensor.options());
      stand_ins_.insert(storage_id(numbers));
      if (!tensor.requires_grad()) return numbers;
      // A leaf would live as long as the graph.
      give_history(numbers,
                   make_node("StandIn", {}, [](const TensorList&) { return TensorList(); }));
      return numbers;
    });
  }

  /// Whether a product with `weight` leaves each tensor-parallel rank with a part of the result.
  bool splits_result(const ProgramCall& called, const at::Tensor& weight, int parameter) const {
    if (called.name == "aten::embedding") return false;
    const at::Tensor& whole = subject_.parameters[parameter];
    const bool turned = weight.strides() != whole.strides();
    return whole.dim() != 2 ||
           subject_.splits[parameter].dim == ((called.name == "aten::linear") == turned ? 1 : 0);
  }

  void run_staged(Call& call, const Next& next, const ProgramCall& called) {
    const int index = static_cast<int>(operators());
    if (operators() == locked_until_) unlock_all();
    const uint64_t region = current_region();
    ProgramOutline::Operator op{.counted = !called.converts,
                                .may_begin = region == 0 || region != region_};
    region_ = region;

    std::vector<at::Tensor> weights;
    std::optional<bool> by_weight;
    bool by_operand = false;
    for (const auto& [tensor, written] : called.operands) {
      if (const auto found = parameters_.find(storage_id(tensor)); found != parameters_.end()) {
        op.parameters.push_back(found->second);
        weights.push_back(tensor);
        if (!by_weight && !subject_.splits[found->second].is_whole())
          by_weight = splits_result(called, tensor, found->second);
      } else if (const auto known = known_.find(storage_id(tensor)); known != known_.end()) {
        if (known->second.first_use < 0) known->second.first_use = index;
        known->second.last_use = index;
        if (known->second.value < 0) continue;
        outline_.values[known->second.value].readers.push_back(index);
        by_operand = by_operand || outline_.values[known->second.value].may_be_split;
      }
    }
    outline_.operators.push_back(std::move(op));

    stand_in_for_deferred(call);
    std::vector<c10::Storage> opened;
    for (const auto& [tensor, written] : called.operands) {
      const auto known = known_.find(storage_id(tensor));
      if (known != known_.end() && known->second.locked)
        unlock_storage(opened.emplace_back(tensor.storage()));
    }
    if (subject_.mixed) {
      cast_arguments(call,
                     weights.empty() ? std::nullopt : std::optional(weights.front().scalar_type()));
    }
    run_unlocked(call, next);
    for (const c10::Storage& storage : opened) lock(storage);
    if (!stand_ins_.empty()) trim_heap_after(static_cast<int64_t>(weights.front().nbytes()));
    stand_ins_.clear();

    const auto made = [&](const at::Tensor& tensor, bool fresh) {
      if (!is_plain(tensor)) {
        refuse_to_split(called.name, " gives a sparse, nested or other special tensor");
      }
      Known& known = known_.try_emplace(storage_id(tensor), Known{weak(tensor)}).first->second;
      known.value = static_cast<int>(outline_.values.size());
      outline_.values.push_back({static_cast<int64_t>(tensor.storage().nbytes()),
                                 index,
                                 {},
                                 by_weight.value_or(by_operand)});
      if (!fresh || std::cmp_greater_equal(index, locked_until_) || travels_inline(tensor)) return;
      known.locked = true;
      lock(tensor.storage());
    };
    outline_.operators.back().seconds =
        estimate_seconds(called, weights, call.results(), speeds_of(subject_.device));
    for (const auto& [tensor, written] : called.operands) {
      if (written && !parameters_.contains(storage_id(tensor))) made(tensor, false);
    }
    for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
      const auto is_it = [&](auto& each) { return storage_id(each.tensor) == storage_id(result); };
      if (!is_plain(result) || std::ranges::none_of(called.operands, is_it)) made(result, true);
    });
  }

  const OutlineSubject& subject_;
  const size_t locked_until_;
  Undo undo_;
  ProgramOutline outline_;
  std::unordered_map<StorageId, int> parameters_;
  /// The weak pointers keep these addresses from being used again.
  std::unordered_map<StorageId, Known> known_;
  std::unordered_map<StorageId, Weak> saved_;
  std::unordered_set<StorageId> stand_ins_;
  uint64_t region_ = 0;
};

void run_example(const OutlineSubject& subject, Outliner& outliner) {
  const Intercepted users_code;
  const c10::AutoGradMode with_gradients(true);
  const PassScope outlined(&outliner);
  // In malloc's heap, the graph's nodes would keep freed tensors' memory from being used again.
  Meter own_pages(at::kCPU);
  own_pages.start();
  const auto at_end = c10::make_scope_exit([&] {
    own_pages.stop();
    Meter::release_spare_pages();
  });
  subject.loss();
}

}  // namespace

ProgramOutline outline_program(const OutlineSubject& subject) {
  intercept_saved_tensors();
  std::exception_ptr raw_read;
  size_t read_at = 0;
  {
    Outliner outliner(subject, SIZE_MAX);
    try {
      run_example(subject, outliner);
      return outliner.finish();
    } catch (const std::exception& error) {
      if (std::string_view(error.what()).find(kRawRead) == std::string_view::npos) throw;
      raw_read = std::current_exception();
      read_at = outliner.operators();
    }
  }
  // Only the last stage gets to a read that follows all the weights.
  Outliner outliner(subject, 0);
  run_example(subject, outliner);
  ProgramOutline outline = outliner.finish();
  for (size_t op = read_at; op < outline.operators.size(); ++op) {
    if (!outline.operators[op].parameters.empty()) std::rethrow_exception(raw_read);
  }
  return outline;
}

}  // namespace aliquot
