#include "plan/transformer.h"

#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/zeros.h>

#include <bit>
#include <cmath>

#include "base/error.h"

namespace aliquot {
namespace {

constexpr int64_t kUsualSequence = 2048;

at::Tensor transformer_loss(const std::map<std::string, at::Tensor>& weights,
                            const Proportions& own, const at::Tensor& tokens) {
  const auto norm = [&](const at::Tensor& x, const std::string& name) {
    return at::layer_norm(x, {own.width}, weights.at(name));
  };
  at::Tensor x = at::embedding(weights.at("embedding"), tokens);
  for (int64_t layer = 0; layer < own.layers; ++layer) {
    const std::string block = concat("layers.", layer, ".");
    const auto linear = [&](const at::Tensor& input, const char* name) {
      return at::linear(input, weights.at(block + name));
    };
    const at::Tensor normed = norm(x, block + "attention_norm");
    const auto heads = [&](const char* name) {
      return linear(normed, name).unflatten(-1, {own.heads, -1}).transpose(1, 2);
    };
    const at::Tensor query = heads("q_proj");
    const at::Tensor key = heads("k_proj");
    const at::Tensor value = heads("v_proj");
    const at::Tensor mixed = at::scaled_dot_product_attention(query, key, value, {}, 0, true);
    x = x + linear(mixed.transpose(1, 2).flatten(2), "o_proj");
    x = x + linear(at::gelu(linear(norm(x, block + "mlp_norm"), "up_proj")), "down_proj");
  }
  const at::Tensor logits = at::linear(norm(x, "norm"), weights.at("head"));
  return at::cross_entropy_loss(logits.flatten(0, 1).to(at::kFloat), tokens.flatten());
}

ModelSpec build_transformer(const Proportions& own, int64_t rows, int64_t sequence) {
  ModelSpec model;
  std::map<std::string, at::Tensor> weights;
  const auto name = [&](const std::string& module, const at::Tensor& weight) {
    model.parameters.push_back({module + ".weight", weights[module] = weight});
    if (weight.dim() < 2) return;
    const bool embedding = module == "embedding";
    model.tensor_hints.layers.push_back(
        {module, embedding, embedding, embedding || module == "head", own.heads});
  };
  const auto add = [&](const std::string& module, at::IntArrayRef sizes) {
    name(module, at::empty(sizes, at::kFloat).requires_grad_());
  };
  add("embedding", {own.vocabulary, own.width});
  for (int64_t layer = 0; layer < own.layers; ++layer) {
    const std::string block = concat("layers.", layer, ".");
    add(block + "attention_norm", {own.width});
    for (const char* module : {"q_proj", "k_proj", "v_proj", "o_proj"})
      add(block + module, {own.width, own.width});
    add(block + "mlp_norm", {own.width});
    add(block + "up_proj", {own.hidden, own.width});
    add(block + "down_proj", {own.width, own.hidden});
  }
  add("norm", {own.width});
  add("rest", {own.rest});
  name("head", weights.at("embedding"));
  model.example = [weights, own, tokens = at::zeros({rows, sequence}, at::kLong)] {
    return transformer_loss(weights, own, tokens);
  };
  return model;
}

}  // namespace

// GPT-3's: 12 w^2 parameters a layer, a layer for every 128 of the width, and 50,257 tokens. The
// MLP's width and then the vocabulary take up what rounding leaves.
Proportions proportions_of(int64_t parameters) {
  if (parameters < kFewestParametersPlanned || parameters > kMostParametersPlanned) {
    fail<OptionError>("parameters=", parameters,
                      " is not from 1e4 to 1e13; write a billion as 1B or 1e9");
  }
  const double ideal = std::cbrt(static_cast<double>(parameters) * 128 / 12);
  const double aim = std::min(ideal, std::sqrt(static_cast<double>(parameters) / 32));
  const auto step = std::min<int64_t>(1024, std::bit_floor(static_cast<uint64_t>(aim / 2)));
  Proportions own{.width = std::llround(aim / static_cast<double>(step)) * step};
  const int64_t width = own.width;
  own.heads = width % 64 == 0 ? width / 64 : 1;
  const int64_t in_layers =
      parameters - width * (1 + std::min<int64_t>(50'257, parameters / 3 / width));
  own.layers = std::max<int64_t>(1, (in_layers + 6 * width * width) / (12 * width * width));
  own.hidden = (in_layers / own.layers - 4 * width * width - 2 * width) / (2 * width);
  const int64_t left = parameters - width - own.layers * 2 * width * (2 * width + 1 + own.hidden);
  own.vocabulary = left / width;
  own.rest = left % width;
  return own;
}

ModelSource transformer_of(int64_t parameters, const PlanOptions& options) {
  const Proportions own = proportions_of(parameters);
  const int64_t sequence = options.sequence.value_or(kUsualSequence);
  const auto build = [own, rows = options.micro_batch, sequence](const std::string&) {
    return PlannedModel{build_transformer(own, rows, sequence)};
  };
  return {build, concat("a GPT of ", counted(own.layers, "layer"), " and width ", own.width),
          sequence};
}

}  // namespace aliquot
