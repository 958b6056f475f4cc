#include "gradients/on_shards.h"

#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/scalar_tensor.h>

#include <iomanip>

#include "gradients/operand.h"
#include "graph/operands.h"
#include "params/edits.h"
#include "params/writes.h"

namespace aliquot {
namespace {

/// Work for each of the models that a call has gradients of, in the order of the arguments.
template <class Item>
class ByModel {
 public:
  void add(const GradientOperand& gradient, Item item) {
    auto found = std::ranges::find(all_, gradient.access, &Entry::first);
    if (found == all_.end()) found = all_.insert(found, {gradient.access, {}});
    found->second.emplace_back(gradient.parameter, std::move(item));
  }
  auto begin() const { return all_.begin(); }
  auto end() const { return all_.end(); }

 private:
  using Entry = std::pair<std::shared_ptr<GradientAccess>, std::vector<std::pair<int, Item>>>;
  std::vector<Entry> all_;
};

bool is_whole_or_ordinary(const Operand& operand) {
  const auto gradient = GradientOperand::of(operand.tensor);
  return !gradient || gradient->is_whole();
}

/// The first tensor of an argument that is one, or a list of them.
at::Tensor first_tensor(const c10::IValue& argument) {
  return (argument.isList() ? argument.toListRef().front() : argument).toTensor();
}

/// The number that an argument of one foreach item, or of a plain call, stands for.
std::optional<double> number_in(const c10::IValue& argument) {
  const c10::IValue& item = argument.isList() ? argument.toListRef().front() : argument;
  if (item.isDouble() || item.isInt()) return item.toScalar().toDouble();
  if (!item.isTensor() || item.toTensor().numel() != 1 || item.toTensor().is_complex())
    return std::nullopt;
  return item.toTensor().item<double>();
}

/// Gives the factor of each item, if the call only multiplies by numbers that are not negative.
std::vector<double> factors_of(const Call& call, const std::vector<torch::jit::Stack>& items) {
  const bool divides = call.name() == "aten::div_" || call.name() == "aten::_foreach_div_";
  const bool multiplies = call.name() == "aten::mul_" || call.name() == "aten::_foreach_mul_";
  if (!(divides || multiplies) || call.arguments().size() != 2) return {};
  std::vector<double> factors;
  for (const torch::jit::Stack& item : items) {
    // One tensor for all is read once, as that may wait for the device.
    if (!factors.empty() && item[1].isTensor()) {
      factors.push_back(factors.front());
      continue;
    }
    const std::optional<double> number = number_in(item[1]);
    if (!number || *number < 0) return {};
    factors.push_back(divides ? 1 / *number : *number);
  }
  return factors;
}

/// One gradient's part of a pointwise call, which runs on a piece of its elements at a time.
class PointwiseEdit {
 public:
  /// The program's operators read the other operands, which may be weights or gradients.
  PointwiseEdit(const c10::OperatorHandle& op, torch::jit::Stack arguments,
                const GradientOperand& gradient)
      : op_(op), arguments_(std::move(arguments)) {
    std::ostringstream text;
    text << std::setprecision(17);
    for (const c10::IValue& argument : std::span(arguments_).subspan(1)) {
      if (!argument.isTensor() && !argument.isTensorList()) text << argument << ",";
    }
    replace_tensors(arguments_, [&](size_t position, const at::Tensor& given) -> at::Tensor {
      if (position == 0) return given;
      const bool single = given.dim() == 0;
      const at::Tensor& like = single ? given : gradient.tensor;
      const auto options = given.options().dtype(exact_type(given.scalar_type()));
      const at::Tensor values = [&] {
        const OwnOperators own;
        return at::empty_strided(like.sizes(), like.strides(), options);
      }();
      values.copy_(given.detach());
      const OwnOperators own;
      // Weights and gradients are the same on all ranks.
      if (!find_tag(given)) text << hash_of(flat_view(values, 0, values.numel())) << ",";
      return single ? values : gradient.local_elements(values);
    });
    fingerprint_ = text.str();
  }

  const std::string& fingerprint() const { return fingerprint_; }

  void operator()(const at::Tensor& values, Range range) const {
    torch::jit::Stack stack = arguments_;
    replace_tensors(stack, [&](size_t position, const at::Tensor& tensor) {
      if (position == 0) return values;
      return tensor.dim() == 0 ? tensor : part(tensor, range);
    });
    op_.callBoxed(stack);
  }

 private:
  c10::OperatorHandle op_;
  torch::jit::Stack arguments_;
  std::string fingerprint_;
};

void edit_pointwise(const Call& call, const std::vector<torch::jit::Stack>& items) {
  ByModel<GradientEdit> edits;
  std::string all;
  std::string first;
  for (const torch::jit::Stack& item : items) {
    const GradientOperand gradient = GradientOperand::of(first_tensor(item.front())).value();
    const std::string& name = gradient.access->weights().name(gradient.parameter);
    PointwiseEdit edit(call.op, item, gradient);
    all += name + edit.fingerprint();
    if (first.empty()) first = name;
    edits.add(gradient, std::move(edit));
  }
  const OwnOperators own;
  for (const auto& [access, each] : edits) {
    access->edit(
        each, concat("calls ", call.name(), " on the gradient of '", first,
                     "', with arguments whose hash is ", std::hex, std::hash<std::string>()(all)));
  }
}

}  // namespace

bool take_norms_on_shards(Call& call) {
  const bool over_lists = call.name() == "aten::_foreach_norm";
  const bool single = call.name() == "aten::linalg_vector_norm" || call.name() == "aten::norm" ||
                      (call.name() == "aten::linalg_norm" && call.arguments()[1].isNone());
  if (!(over_lists || single) || call.info.is_mutable) return false;
  const c10::IValue& given = call.arguments()[1];
  const c10::IValue& dims = named_argument(call, "dim");
  const c10::IValue& keeps_dims = named_argument(call, "keepdim");
  const c10::IValue& dtype = named_argument(call, "dtype");
  const double order = given.isNone() ? 2 : given.toScalar().toDouble();
  if (!(order > 0) || (!dims.isNone() && !dims.toListRef().empty()) ||
      (keeps_dims.isBool() && keeps_dims.toBool()) ||
      !std::ranges::all_of(call.operands(), is_whole_or_ordinary)) {
    return false;
  }
  const auto wanted = dtype.toOptional<at::ScalarType>();
  std::vector<at::Tensor> norms;
  for (const Operand& operand : call.operands()) {
    const auto gradient = GradientOperand::of(operand.tensor);
    if (!gradient) {
      norms.push_back(at::linalg_vector_norm(operand.tensor, order, std::nullopt, false, wanted));
      continue;
    }
    const OwnOperators own;
    const at::ScalarType type = wanted.value_or(exact_type(operand.tensor.scalar_type()));
    const double norm = gradient->access->norm(gradient->parameter, order);
    // Through a cast, which overflows to infinity where a fill would throw.
    norms.push_back(at::scalar_tensor(norm, operand.tensor.options().dtype(at::kDouble))
                        .to(c10::toRealValueType(type)));
  }
  call.finish({over_lists ? c10::IValue(norms) : c10::IValue(norms.front())});
  return true;
}

bool unscale_on_shards(Call& call) {
  if (call.name() != "aten::_amp_foreach_non_finite_check_and_unscale_" ||
      !std::ranges::all_of(call.operands(), is_whole_or_ordinary)) {
    return false;
  }
  at::Tensor found_inf = call.arguments()[1].toTensor();
  const at::Tensor inverse_scale = call.arguments()[2].toTensor();
  const auto factor = inverse_scale.item<double>();
  std::vector<at::Tensor> ordinary;
  ByModel<double> factors;
  bool finite = true;
  for (const at::Tensor& tensor : call.arguments().front().toTensorVector()) {
    if (const auto gradient = GradientOperand::of(tensor)) {
      if (gradient->access->weights().shards().mesh().grid().local_sgd) {
        fail(
            "a GradScaler would skip a step in one group alone, and with average_every= all must "
            "call optimizer.step() equally often; pass precision=\"fp16\" instead");
      }
      const OwnOperators own;
      finite = std::isfinite(gradient->access->norm(gradient->parameter, 2)) && finite;
      factors.add(*gradient, factor);
    } else {
      ordinary.push_back(tensor);
    }
  }
  if (!ordinary.empty())
    at::_amp_foreach_non_finite_check_and_unscale_(ordinary, found_inf, inverse_scale);
  if (!finite) found_inf.fill_(1);
  const OwnOperators own;
  for (const auto& [access, each] : factors) access->scale(each);
  call.finish({});
  return true;
}

bool edit_on_shards(Call& call) {
  std::vector<torch::jit::Stack> items = foreach_items(call);
  const bool over_lists = !items.empty();
  if (!over_lists && call.info.sharding != ShardingRule::kPointwise) return false;
  for (const Operand& operand : call.operands()) {
    const auto gradient = GradientOperand::of(operand.tensor);
    const bool suits = operand.position == 0
                           ? operand.is_written() && gradient && gradient->is_whole()
                           : !operand.is_written();
    if (!suits) return false;
  }
  if (!over_lists) items.emplace_back(call.arguments().begin(), call.arguments().end());

  const auto is_large = [](const Operand& each) {
    return each.position > 0 && each.tensor.dim() > 0;
  };
  if (const std::vector<double> numbers = factors_of(call, items); !numbers.empty()) {
    ByModel<double> factors;
    for (size_t i = 0; i < items.size(); ++i)
      factors.add(GradientOperand::of(first_tensor(items[i].front())).value(), numbers[i]);
    const OwnOperators own;
    for (const auto& [access, each] : factors) access->scale(each);
  } else if (std::ranges::none_of(call.operands(), is_large)) {
    edit_pointwise(call, items);
  } else {
    // One at a time, as each takes a whole copy of its other operands.
    for (const torch::jit::Stack& item : items) edit_pointwise(call, {item});
  }
  call.finish(over_lists ? torch::jit::Stack() : torch::jit::Stack{call.arguments().front()});
  return true;
}

}  // namespace aliquot
