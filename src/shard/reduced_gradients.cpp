#include "shard/reduced_gradients.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <cmath>

namespace aliquot {
namespace {

at::Tensor times(const Values& values, double factor) {
  at::Tensor result =
      values.stored.new_empty(values.stored.sizes(), exact_type(values.stored.scalar_type()));
  sum({result}, {{values, factor}});
  return result;
}

/// A 16-bit sum keeps its factor, so that elements which an edit leaves are not rounded again, and
/// fp16's stay in its range.
double factor_after_edit(Format format, double factor) {
  constexpr double kFarthest = 0x1p60;
  return is_half(format) && factor > 1 / kFarthest && factor < kFarthest ? factor : 1;
}

}  // namespace

at::Tensor read_gradient(Shards& shards, int parameter) {
  const Layout::Parameter& entry = shards.layout().parameters()[parameter];
  const at::ScalarType type = exact_type(static_cast<at::ScalarType>(entry.type));
  at::Tensor flat =
      at::empty({entry.numel()}, at::TensorOptions(type).device(shards.store().device()));
  if (!shards.reducer().has(parameter)) return flat.zero_();
  shards.reducer().catch_up(parameter);
  for (const int span : entry.spans) {
    const Range range = shards.layout().spans()[span].range;
    const Reducer::Sum& state = shards.reducer().sum_of(span);
    Values values{shards.read(StateKind::kGradients, entry.unit, range)};
    if (state.state == Reducer::State::kWidened) {
      values.low_bits = shards.read(StateKind::kGradientsLowBits, entry.unit, range);
    }
    sum({part(flat, range.shifted(-entry.range.begin))}, {{values, state.factor}});
  }
  return flat;
}

std::vector<double> partial_norms(Shards& shards, double order) {
  Reducer& reducer = shards.reducer();
  const Layout& layout = shards.layout();
  std::vector<double> partials(layout.parameters().size());
  for (int parameter = 0; parameter < std::ssize(partials); ++parameter)
    reducer.catch_up(parameter);
  if (order == 2) return reducer.squares();

  std::vector<int> parameters;
  std::vector<at::Tensor> norms;
  for (int span = 0; span < std::ssize(layout.spans()); ++span) {
    const Reducer::Sum& state = reducer.sum_of(span);
    if (state.state == Reducer::State::kNone || layout.piece(span, shards.store().rank()).empty())
      continue;
    const at::Tensor values = times(reducer.lease_sum(span).values(), state.factor);
    const auto wide = values.is_complex() ? at::kComplexDouble : at::kDouble;
    norms.push_back(at::linalg_vector_norm(values, order, std::nullopt, false, wide));
    parameters.push_back(layout.spans()[span].parameter);
  }
  const at::Tensor all = norms.empty() ? at::Tensor() : at::stack(norms).cpu();
  for (size_t i = 0; i < norms.size(); ++i) {
    double& partial = partials[parameters[i]];
    const double norm = all.const_data_ptr<double>()[i];
    partial = add_partial_norm(partial, std::isinf(order) ? norm : std::pow(norm, order), order);
  }
  return partials;
}

void edit_gradient(Shards& shards, int parameter, const GradientEdit& edit, bool keeps_overflow) {
  Reducer& reducer = shards.reducer();
  if (!reducer.has(parameter)) return;
  const Layout::Parameter& entry = shards.layout().parameters()[parameter];
  reducer.catch_up(parameter);
  for (const int span : entry.spans) {
    Reducer::Sum state = reducer.sum_of(span);
    const double before =
        std::exchange(state.factor, factor_after_edit(entry.format, state.factor));
    const Range piece = shards.layout().piece(span, shards.store().rank());
    if (!piece.empty()) {
      Lease lease = reducer.lease_sum(span, Access::kUpdate);
      at::Tensor values = times(lease.values(), before);
      const at::Tensor finite = keeps_overflow ? values.isfinite() : at::Tensor();
      edit(values, piece.shifted(-entry.range.begin));
      if (keeps_overflow) values = at::where(finite, values, std::nan(""));
      state.squares = sum(lease.values(), {{{values}, 1 / state.factor}});
      state.device_squares.reset();
    }
    reducer.replace(span, std::move(state));
  }
}

}  // namespace aliquot
