// [Note: the stack of layers]
// One dispatcher fallback, above autocast and autograd, sees every operator that a thread calls:
// inside forward or not, through any view, from Python or C++. It hands the call down a stack of
// layers, each like a TorchDispatchMode, and below the last one torch runs it. An operator that is
// called meanwhile, by a layer or from inside a composite operator, enters the stack at the top.
//
// A layer is in the stack either for the whole process (`InstalledLayer`), or for one pass
// (`PassScope`, in pass_context.h).
#pragma once

#include "dispatch/call.h"
#include "internals/engine.h"

namespace aliquot {

/// The stack, from the top. Each place holds one layer at most.
enum class Place : uint8_t {
  /// Finds the loss of an fp16 backward pass, and the leaves that it makes.
  kLossScale,
  /// Runs operators on `.grad` on the gradients' shards, or gathers them.
  kGradients,
  /// Runs one pipeline stage's operators, and skips those of the stages before.
  kPipelineStage,
  /// Runs a layer's experts, which the pipeline sees as one operator.
  kExperts,
  /// GPipe's running statistics for batch normalisation.
  kBatchStatistics,
  /// PipeDream's weight stashing.
  kWeightStash,
  /// Checks that tensor-parallel ranks start a pass with the same inputs and random state.
  kReplicaSync,
  /// Runs operators on tensor-parallel shards.
  kTensorParallel,
  /// Notices kernels after which tensor-parallel ranks may differ by rounding.
  kNondeterminism,
  /// Records the initialisation of parameters that have no memory.
  kDeferredInit,
  /// Tells the other ranks that this one is about to wait in torch.distributed.
  kAnnounceCollective,
  /// Times operators for `aliquot.record`.
  kTimeline,
  /// Unshards the weights that a call uses, and redirects writes to them.
  kParameters,
  /// Runs in fp32 what would overflow fp16.
  kAutocastFp32,
  /// Casts arguments whose dtypes differ.
  kCast,
  /// Splits a model's inputs among the context-parallel ranks, and checks that those agree.
  kContextParallel,
  /// Recomputes, swaps, profiles or traces what autograd saves.
  kActivations,
  /// Divides operators whose tensors are too large for the budget.
  kTiles,
  /// Skips the kernels of fake tensors.
  kFake,
  /// Launches the user's collectives in one order with the engine's.
  kLaunchCollective,
  kCount,
};

/// Bit N stands for the place numbered N.
using Places = uint32_t;
constexpr Places only(Place place) {
  return Places{1} << static_cast<unsigned>(place);
}

/// The calls that a layer acts on; each value includes those before it. A layer may be given others
/// too, and passes them to `next.ignore`. A call that no layer acts on may bypass the stack.
enum class Interest : uint8_t {
  /// Calls that write, read a storage with a descriptor, or are not self-contained.
  kWritesAndDescriptors,
  /// Calls whose tensors differ in dtype, or may come to under autocast.
  kMixedDtypes,
  kAllCalls,
};

class Next;

/// Its methods may be called on several threads at once: on the program's and on autograd's.
class Layer {
 public:
  explicit Layer(Place place, Interest interest = Interest::kAllCalls)
      : place_(place), interest_(interest) {}
  Layer(const Layer&) = delete;
  Layer& operator=(const Layer&) = delete;
  virtual ~Layer() = default;

  Place place() const { return place_; }
  Interest interest() const { return interest_; }

  /// Must give the call its results: by `next`, or else by `call.finish`. It may rewrite
  /// the arguments first, and may call `next` on many calls of its own making.
  virtual void run(Call& call, const Next& next) = 0;
  /// Hooks for a tensor that autograd is about to save, or null. The user's hooks win, and then the
  /// highest layer's. They are asked for only after `intercept_saved_tensors`.
  virtual SavedHooks saved_tensor_hooks() { return nullptr; }
  /// `tensor` is about to be given other contents in a way that no call will show.
  virtual void before_unseen_write(const at::Tensor& /*tensor*/) {}
  /// The memory of `tensor` is about to be read in such a way.
  virtual void before_unseen_read(const at::Tensor& /*tensor*/) {}
  /// The weights of a prepared model are about to change in their shards.
  virtual void before_weights_change() {}
  /// What this rank may contribute to the mean over data-parallel ranks, in place of `gradient`.
  virtual at::Tensor own_term_of(const at::Tensor& gradient) { return gradient; }

 private:
  Place place_;
  Interest interest_;
};

/// The layers below one, and then torch. Valid during that layer's `run`.
class Next {
 public:
  struct Frame;
  Next(const Frame& frame, Place place) : frame_(frame), place_(place) {}

  /// Runs the call. This layer also sees the operators that it calls.
  void operator()(Call& call) const;
  /// Runs the call, and hides from this layer the operators that it calls.
  void opaque(Call& call) const;
  /// For a call whose operands need nothing more from this layer: `opaque` if it is self-contained.
  /// What is hidden from all layers runs at torch's own speed, so prefer this to the plain call.
  void ignore(Call& call) const { call.is_self_contained() ? opaque(call) : (*this)(call); }

 private:
  const Frame& frame_;
  Place place_;
};

/// While one lives, `layer` is in the stack of every thread that has called
/// `intercept_this_thread`. Several may hold the same layer, which must never be destroyed, as
/// another thread may still be running it.
class InstalledLayer {
 public:
  [[nodiscard]] explicit InstalledLayer(Layer& layer);
  InstalledLayer(const InstalledLayer&) = delete;
  InstalledLayer& operator=(const InstalledLayer&) = delete;
  ~InstalledLayer();

 private:
  Place place_;
};

/// The one object of a layer that is to be installed.
template <class Type>
Type& process_layer() {
  static Type& layer = *new Type();
  return layer;
}

/// While it lives, the layer at `place` does not see this thread's operators. That is how a layer
/// keeps its own operators from coming back to it.
class HiddenFrom {
 public:
  [[nodiscard]] explicit HiddenFrom(Place place);
  HiddenFrom(const HiddenFrom&) = delete;
  HiddenFrom& operator=(const HiddenFrom&) = delete;
  ~HiddenFrom() { hidden_ = outer_; }

 private:
  Places& hidden_;
  Places outer_;
};

/// The dispatcher's fallback: hands a call to the top of the stack.
void run_layers(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);
/// Whether every layer that would see this thread's next call has less interest than `interest`.
bool all_layers_below(Interest interest);

/// From now on, this thread's operators go through the stack. Autograd's threads inherit that.
void intercept_this_thread();
/// From now on, autograd asks the layers for their `saved_tensor_hooks`.
void intercept_saved_tensors();
/// Each of these calls the `before_` method of its name, of this thread's layers.
void announce_unseen_write(const at::Tensor& tensor);
void announce_unseen_read(const at::Tensor& tensor);
void announce_weights_change();
/// Passes `gradient` through the method of this name of each of them.
at::Tensor own_term_of(at::Tensor gradient);
/// Whether an InstalledLayer holds that place.
bool is_installed(Place place);

}  // namespace aliquot
