#include "activations/tracer.h"

#include <ATen/SequenceNumber.h>

#include "internals/storage.h"
#include "internals/tensors.h"

namespace aliquot {

int Tracer::new_value(const at::Tensor& tensor) {
  const int value = static_cast<int>(trace_.values.size());
  trace_.values.push_back({size_of_(tensor)});
  successors_.push_back(-1);
  live_.insert_or_assign(storage_id(tensor), Known{tensor.storage().getWeakStorageImpl(), value});
  return value;
}

int Tracer::number_of(const at::Tensor& tensor) {
  const auto found = live_.find(storage_id(tensor));
  return found == live_.end() ? new_value(tensor) : found->second.value;
}

void Tracer::stand_in(const c10::Storage& storage, int value) {
  live_.insert_or_assign(storage_id(storage), Known{storage.getWeakStorageImpl(), value, true});
}

void Tracer::expose(const c10::Storage& storage) {
  const auto found = live_.find(storage_id(storage));
  if (found == live_.end()) return;
  const int old = found->second.value;
  const int value = new_value(whole_storage(storage));
  successors_[old] = value;
  trace_.values[old].freed = static_cast<int>(trace_.operators.size());
}

void Tracer::notice_frees() {
  std::erase_if(live_, [&](const auto& entry) {
    const Known& known = entry.second;
    if (!known.storage.expired()) return false;
    if (!known.stand_in)
      trace_.values[known.value].freed = static_cast<int>(trace_.operators.size());
    return true;
  });
}

void Tracer::begin(const Call& call, const Operands& operands, int parameter) {
  notice_frees();
  Trace::Operator& traced = trace_.operators.emplace_back(Trace::Operator{call.name(), parameter});
  bool of_the_model = operands.of_the_model;
  for (const auto& [tensor, position, usage, tag] : operands.tensors) {
    if (usage == Usage::kOverwrite || find_tag(tensor)) continue;
    traced.reads.push_back(number_of(tensor));
    of_the_model = of_the_model || trace_.values[traced.reads.back()].droppable;
  }
  repeatable_ = operands.repeatable && of_the_model;
}

void Tracer::end(const Call& call, const Operands& operands) {
  const int index = static_cast<int>(trace_.operators.size()) - 1;
  Trace::Operator& traced = trace_.operators.back();
  next_nodes_.resize(index + 1, at::sequence_number::peek());
  for (const auto& [tensor, position, usage, tag] : operands.tensors) {
    if (usage == Usage::kRead || find_tag(tensor)) continue;
    const int old = number_of(tensor);
    const int value = new_value(tensor);
    successors_[old] = value;
    trace_.values[old].freed = std::min(trace_.values[old].freed, index);
    trace_.values[value].droppable = repeatable_ && usage != Usage::kStatistic;
    if (usage == Usage::kUpdate) trace_.values[value].previous = old;
    traced.makes.push_back(value);
  }
  for_each_tensor(call.results(), [&](size_t, const at::Tensor& result) {
    if (!operands.is_new(result)) return;
    traced.result_bytes += static_cast<int64_t>(result.storage().nbytes());
    traced.makes.push_back(number_of(result));
    trace_.values[traced.makes.back()].droppable =
        repeatable_ && operands.is_worth_dropping(result);
  });
}

std::optional<int> Tracer::maker_of(uint64_t node) const {
  const auto maker = std::upper_bound(next_nodes_.begin(), next_nodes_.end(), node);
  if (maker == next_nodes_.end()) return std::nullopt;
  return static_cast<int>(maker - next_nodes_.begin());
}

void Tracer::finish() {
  for (Trace::Operator& op : trace_.operators) {
    for (int& value : op.saves) {
      while (successors_[value] >= 0) value = successors_[value];
    }
  }
}

}  // namespace aliquot
