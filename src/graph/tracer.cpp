#include "graph/tracer.h"

#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>

#include "internals/storage.h"

namespace aliquot {

int Tracer::new_value(const at::Tensor& tensor) {
  const int value = static_cast<int>(trace_.values.size());
  trace_.values.push_back(
      {size_of_ ? size_of_(tensor) : static_cast<int64_t>(tensor.storage().nbytes())});
  successors_.push_back(-1);
  live_.add(tensor.storage()) = {value};
  if (trace_.values[value].bytes > 0) sizeable_.insert(tensor.storage().getWeakStorageImpl());
  return value;
}

std::optional<int> Tracer::find(const at::Tensor& tensor) const {
  const auto found = live_.find(tensor);
  return found == live_.end() ? std::nullopt : std::optional(found->second.value);
}

int Tracer::value_of(const at::Tensor& tensor) {
  const std::optional<int> found = find(tensor);
  return found ? *found : new_value(tensor);
}

int Tracer::latest(int value) const {
  while (successors_[value] >= 0) value = successors_[value];
  return value;
}

void Tracer::alias(const c10::Storage& storage, int value) {
  live_.add(storage) = {latest(value), true};
}

void Tracer::expose(const c10::Storage& storage) {
  const Known* known = live_.lookup(storage);
  if (known == nullptr) return;
  const int old = known->value;
  const int value = new_value(whole_storage(storage));
  successors_[old] = value;
  trace_.values[old].freed = static_cast<int>(trace_.operators.size());
}

void Tracer::notice_frees() {
  std::erase_if(live_, [&](const auto& entry) {
    const auto& [storage, known] = entry;
    if (!storage.expired()) return false;
    if (!known.is_alias)
      trace_.values[known.value].freed = static_cast<int>(trace_.operators.size());
    return true;
  });
  std::erase_if(sizeable_, [](const WeakStorage& storage) { return storage.expired(); });
  next_sweep_ = 2 * live_.size();
}

void Tracer::notice_sizeable_frees() {
  if (live_.size() >= next_sweep_) return notice_frees();
  std::erase_if(sizeable_, [&](const WeakStorage& storage) {
    if (!storage.expired()) return false;
    const auto entry = live_.extract(storage);
    if (entry && !entry.mapped().is_alias)
      trace_.values[entry.mapped().value].freed = static_cast<int>(trace_.operators.size());
    return true;
  });
}

Trace::Operator& Tracer::record(const Call& call, const Operands& operands,
                                std::vector<int> parameters, c10::function_ref<void()> run) {
  notice_sizeable_frees();
  Trace::Operator& traced =
      trace_.operators.emplace_back(Trace::Operator{call.name(), std::move(parameters)});
  traced.random = call.generator().has_value();
  bool of_the_model = operands.of_the_model;
  for (const auto& [tensor, position, usage, tag] : operands.tensors) {
    if (usage == Usage::kOverwrite || tag) continue;
    traced.reads.push_back(value_of(tensor));
    of_the_model = of_the_model || trace_.values[traced.reads.back()].droppable;
  }
  running_ = true;
  const auto stop = c10::make_scope_exit([this] { running_ = false; });
  run();
  record_results(call, operands, operands.repeatable && of_the_model);
  return trace_.operators.back();
}

void Tracer::record_results(const Call& call, const Operands& operands, bool repeatable) {
  const int index = static_cast<int>(trace_.operators.size()) - 1;
  Trace::Operator& traced = trace_.operators.back();
  next_nodes_.resize(index + 1, at::sequence_number::peek());
  const auto make = [&](int value, bool droppable) {
    traced.makes.push_back(value);
    trace_.values[value].maker = index;
    trace_.values[value].droppable = repeatable && droppable;
  };
  for (const auto& [tensor, position, usage, tag] : operands.tensors) {
    if (usage == Usage::kRead || tag) continue;
    const int old = value_of(tensor);
    const int value = new_value(tensor);
    successors_[old] = value;
    trace_.values[old].freed = std::min(trace_.values[old].freed, index);
    if (usage == Usage::kUpdate) trace_.values[value].previous = old;
    make(value, usage != Usage::kStatistic);
  }
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    if (operands.is_new(result)) {
      traced.result_bytes += static_cast<int64_t>(result.storage().nbytes());
      make(value_of(result), operands.is_worth_dropping(result));
    }
    if (const auto value = find(result); value && result.requires_grad())
      trace_.values[*value].requires_grad = true;
  });
}

std::optional<int> Tracer::maker_of(uint64_t node) const {
  const auto maker = std::ranges::upper_bound(next_nodes_, node);
  if (maker == next_nodes_.end()) return std::nullopt;
  return static_cast<int>(maker - next_nodes_.begin());
}

void Tracer::finish() {
  for (Trace::Operator& op : trace_.operators) {
    for (int& value : op.saves) value = latest(value);
  }
}

}  // namespace aliquot
