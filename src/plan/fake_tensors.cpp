#include "plan/fake_tensors.h"

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/functional.h>
#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>

#include "base/descriptor.h"
#include "base/error.h"
#include "base/sizes.h"
#include "dispatch/layer.h"
#include "internals/keys.h"
#include "internals/storage.h"
#include "plan/meta_results.h"

namespace aliquot {
namespace {

constexpr int64_t kFewestFakeElements = 1024;
/// Integers decide shapes and branches, so they stay real for longer.
constexpr int64_t kMostRealBytes = 16 * kMiB;
constexpr int64_t kMostBytesToRun = 1024 * kMiB;
/// Just above the back ends. Only calls that are sent there have it, and no tensor.
constexpr c10::DispatchKey kSkippingKey = c10::DispatchKey::Fake;

/// Null outside a plan.
FakeTensorLayer* current_fake_layer() {
  return static_cast<FakeTensorLayer*>(current_pass().at(Place::kFake));
}

/// Torch's table of kernels is the process's.
std::mutex fake_kernels_mutex;

bool any_large(Arguments arguments) {
  bool found = false;
  for_each_tensor(arguments,
                  [&](size_t, const at::Tensor& tensor) { found = found || is_large(tensor); });
  return found;
}

/// Whether the call changes a tensor's sizes or storage, or gives the program a scalar.
bool must_run(const c10::OperatorHandle& op, Arguments arguments) {
  const c10::FunctionSchema& schema = op.schema();
  bool resizes = op.hasTag(at::Tag::inplace_view);
  for_each_tensor(arguments, [&](size_t position, const at::Tensor& tensor) {
    resizes = resizes || (schema.arguments()[position].is_out() && tensor.numel() == 0);
  });
  const auto is_tensor = [](const c10::Argument& result) {
    return result.type()->str().find("Tensor") != std::string::npos;
  };
  return resizes ||
         (!schema.returns().empty() && std::ranges::none_of(schema.returns(), is_tensor));
}

/// The argument that `result` is, if it is one.
const c10::IValue* argument_for(const c10::FunctionSchema& schema, const c10::Argument& result,
                                Arguments arguments) {
  for (size_t i = 0; result.alias_info() != nullptr && i < arguments.size(); ++i) {
    const c10::AliasInfo* own = schema.arguments()[i].alias_info();
    if (own != nullptr && *own == *result.alias_info()) return &arguments[i];
  }
  return nullptr;
}

void require_small(const c10::OperatorHandle& op, Arguments arguments) {
  for_each_tensor(arguments, [&](size_t, const at::Tensor& tensor) {
    if (tensor.numel() * tensor.element_size() <= kMostBytesToRun) return;
    fail("torch cannot tell the shape of what ", op.operator_name().name,
         " gives without running it, and a tensor of shape ", tensor.sizes(),
         " is too large for that; plan a smaller model or micro-batch, or register a fake kernel");
  });
}

}  // namespace

bool is_large(const at::Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex()
             ? tensor.numel() >= kFewestFakeElements
             : tensor.numel() * tensor.element_size() > kMostRealBytes;
}

c10::Storage fake_storage(int64_t bytes) {
  const auto length = static_cast<size_t>(std::max<int64_t>(bytes, 1));
  void* data = ::mmap(nullptr, length, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) {
    fail("a plan takes addresses for a model's tensors, though no memory, and the system refused ",
         format_bytes(bytes), " more of them: ", system_message(), "; see ulimit -v and ",
         "vm.overcommit_memory");
  }
  c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes),
                       c10::DataPtr(nullptr, at::kCPU), c10::GetCPUAllocator(), true);
  describe_storage(storage, FakeInfo{{data, [length](void* pages) { ::munmap(pages, length); }}},
                   data);
  if (FakeTensorLayer* layer = current_fake_layer()) layer->adopt(storage);
  return storage;
}

at::Tensor fake_like(const at::Tensor& tensor, at::ScalarType type) {
  return cpu_tensor_on(fake_storage(span_bytes(tensor, type)), type, tensor);
}

FakeTensorLayer::FakeTensorLayer(std::function<void()> forget_error)
    : Layer(Place::kFake),
      forget_error_(std::move(forget_error)),
      generator_(at::globalContext().defaultGenerator(at::kCPU)),
      random_state_(generator_.get_state()) {
  if (current_fake_layer() != nullptr)
    fail("a model that is being planned has called aliquot.plan itself; only build it there");
  fake_kernels_mutex.lock();
  intercept_this_thread();
  // The plan's model is not a prepared one, though it may call one.
  scope_.emplace(PassContext{.installed = only(Place::kParameters)}.with(unowned(*this)));
}

FakeTensorLayer::~FakeTensorLayer() {
  scope_.reset();
  kernels_.clear();
  fake_kernels_mutex.unlock();
  generator_.set_state(random_state_);
  for (const auto& weak : storages_) {
    if (const c10::Storage storage(weak.lock()); storage) {
      lock_storage(storage,
                   "this tensor was made inside aliquot.plan, and has no numbers; make it again");
    }
  }
}

void FakeTensorLayer::run(Call& call, const Next& next) {
  if (call.info.communicates()) {
    fail("a plan runs the model in one process, so it cannot call torch.distributed's ",
         call.name(), "; leave that out of the function that builds it");
  }
  bool plain = true;
  for_each_tensor(call.arguments(),
                  [&](size_t, const at::Tensor& tensor) { plain = plain && is_plain(tensor); });
  for (const c10::IValue& argument : call.arguments())
    plain = plain && !(argument.isDevice() && argument.toDevice().is_meta());
  if (!plain || !call.is_primitive()) return next(call);
  const c10::OperatorName& name = call.op.operator_name();
  if (!kernels_.contains(&name)) {
    kernels_.emplace(&name, c10::Dispatcher::singleton().registerImpl(
                                name, kSkippingKey,
                                c10::KernelFunction::makeFromBoxedFunction<&below_autograd>(),
                                std::nullopt, nullptr, "aliquot's plans"));
  }
  call.keys = call.keys.add(kSkippingKey);
  next(call);
}

void FakeTensorLayer::below_autograd(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (current_fake_layer() == nullptr) fail("fake tensors cannot be used while a plan is made");
  const Unintercepted plain;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const NoAutocast no_autocast;
  current_fake_layer()->run_or_skip(op, *stack);
}

void FakeTensorLayer::run_or_skip(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Arguments arguments = Arguments(stack).last(schema.arguments().size());
  set_devices(schema, arguments, at::kCPU);
  if (must_run(op, arguments)) return op.callBoxed(stack);

  const auto aliased = c10::fmap(schema.returns(), [&](const c10::Argument& result) {
    return argument_for(schema, result, arguments);
  });
  torch::jit::Stack results(aliased.size());
  if (std::ranges::count(aliased, nullptr) > 0) {
    const auto [entry, fresh] = metas_.try_emplace(signature_of(op, arguments));
    std::optional<torch::jit::Stack>& metas = entry->second;
    try {
      if (fresh) metas = meta_results(op, arguments);
    } catch (const std::exception&) {
      // If the call is wrong, running it says so in torch's own words.
      if (forget_error_) forget_error_();
    }
    if (!metas) {
      require_small(op, arguments);
      op.callBoxed(stack);
      if (op.hasTag(at::Tag::dynamic_output_shape) || schema.is_mutable()) return;
      return replace_tensors(metas.emplace(stack.end() - std::ssize(results), stack.end()),
                             [](size_t, const at::Tensor& tensor) { return meta_of(tensor); });
    }
    results = *metas;
  }
  if (!any_large(arguments) && !any_large(results)) return op.callBoxed(stack);

  replace_tensors(results, [](size_t, const at::Tensor& tensor) {
    return tensor.is_meta() ? fake_like(tensor, tensor.scalar_type()) : tensor;
  });
  for (size_t i = 0; i < results.size(); ++i) {
    if (aliased[i] != nullptr) results[i] = *aliased[i];
  }
  torch::jit::drop(stack, arguments.size());
  stack.insert(stack.end(), results.begin(), results.end());
}

}  // namespace aliquot
