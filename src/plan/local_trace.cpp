#include "plan/local_trace.h"

#include <set>

#include "base/error.h"

namespace aliquot {
namespace {

bool is_among(const std::vector<int>& parameters, int parameter) {
  return std::ranges::find(parameters, parameter) != parameters.end();
}

/// All that is computed from a split tensor is split, but for the weights' gradients.
void split_sample(ModelTrace& model, int ranks) {
  Trace& trace = model.trace;
  std::vector<bool> is_split(trace.values.size());
  std::vector<bool> is_shared_out(model.calls.size());
  for (size_t call = 0; call < model.calls.size(); ++call) {
    ModelTrace::Call& own = model.calls[call];
    Trace::Operator& traced = trace.operators[call];
    is_shared_out[call] = own.splits_input || is_shared_out[own.origin] ||
                          std::ranges::any_of(traced.reads, [&](int v) { return is_split[v]; });
    if (!is_shared_out[call]) continue;
    own.sent_in_context = own.needed_of_others * (ranks - 1) / ranks;
    traced.seconds /= ranks;
    own.flops /= ranks;
    for (int64_t* bytes :
         {&traced.result_bytes, &traced.working_bytes, &own.scratch_bytes, &own.operand_bytes})
      *bytes /= ranks;
    for (const int value : traced.makes) {
      if (model.gradient_of[value] >= 0) continue;
      is_split[value] = true;
      trace.values[value].bytes /= ranks;
    }
  }
}

/// The bytes that the products of a layer's experts read, and that no expert has made.
int64_t bytes_of_tokens(const ModelTrace& model, Range calls, const ExpertModule& module) {
  std::set<int> accounted;
  int64_t bytes = 0;
  std::set<int> of_experts;
  for (int64_t call = calls.begin; call < calls.end; ++call) {
    const Trace::Operator& traced = model.trace.operators[call];
    const auto is_theirs = [&](int parameter) { return is_among(module.parameters, parameter); };
    const auto is_made = [&](int value) { return of_experts.contains(value); };
    if (std::ranges::none_of(traced.parameters, is_theirs) &&
        std::ranges::none_of(traced.reads, is_made))
      continue;
    for (const int value : traced.reads) {
      if (model.calls[call].flops > 0 && !is_made(value) && accounted.insert(value).second)
        bytes += model.trace.values[value].bytes;
    }
    of_experts.insert(traced.makes.begin(), traced.makes.end());
  }
  return bytes;
}

void send_tokens(ModelTrace& model, int ranks) {
  for (const ExpertModule& module : model.blueprint.experts) {
    Range calls{model.forward_calls, 0};
    for (int call = 0; call < model.forward_calls; ++call) {
      for (const int parameter : model.trace.operators[call].parameters) {
        if (is_among(module.parameters, parameter))
          calls = {std::min<int64_t>(calls.begin, call), call + 1};
      }
    }
    if (calls.end == 0) continue;
    // The tokens go, and as many results come back.
    model.calls[calls.begin].sent_to_experts =
        2 * bytes_of_tokens(model, calls, module) * (ranks - 1) / ranks;
  }
  for (size_t value = 0; value < model.trace.values.size(); ++value) {
    const int parameter = model.gradient_of[value];
    if (parameter >= 0 && model.blueprint.specs[parameter].expert.is_stacked())
      model.trace.values[value].bytes /= ranks;
  }
}

}  // namespace

bool has_sample_to_split(const ModelTrace& model) {
  return std::ranges::any_of(model.calls, &ModelTrace::Call::splits_input);
}

ModelTrace local_trace(const ModelTrace& model, const Config& config) {
  if (config.context > 1 && !has_sample_to_split(model)) {
    fail<OptionError>("context=", config.context,
                      " would split nothing, as no layer of the model is given a sequence, an "
                      "image or a volume; leave it out");
  }
  ModelTrace local = model;
  if (config.context > 1) split_sample(local, config.context);
  if (!config.experts) return local;
  local.blueprint.config.experts = config.experts;
  local.blueprint.config.expert_modules = config.expert_modules;
  add_experts(local.blueprint, local.built.spec);
  send_tokens(local, *config.experts);
  return local;
}

}  // namespace aliquot
