// Experts that are modules of their own. The model calls those that it has tokens for, one by one,
// so the ranks go in rounds: each brings its next call, and the homes run them all.

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <ATen/SavedTensorHooks.h>
#include "base/error.h"
#include "comm/tensors.h"
#include "experts/generators.h"
#include "experts/parallel.h"
#include "experts/shared_tokens.h"
#include "internals/tensors.h"

namespace aliquot {
namespace {

/// A tensor that one rank has for another in a round.
struct Passed {
  /// -1 for none.
  int expert = -1;
  int to = 0;
  TensorHeader header = {};
  bool needs_gradient = false;

  /// Of the expert; and of the caller's generators, which go with a call and come back changed.
  std::string state = {};
  std::string generators = {};

  auto fields() { return std::tie(expert, to, header, needs_gradient, state, generators); }
};

/// A checkpointed function has hooks of its own, and would save another rank's tensors.
std::string hooks_in_force() {
  return concat(" ", at::SavedTensorDefaultHooks::get_tls_state().stack.size());
}

/// Collective. Gives the tensors that come to this rank, by sender, each with its
/// description; or nothing if no rank has any. `tensors` are those of `own`, in the order of the
/// receivers.
std::optional<std::map<int, std::pair<Passed, at::Tensor>>> pass_round(
    const Axis& ranks, TokenDispatcher& dispatcher, const std::vector<Passed>& own,
    const TensorList& tensors, at::Device device, const std::string& layer) {
  const auto all = ranks.all_gather_object(concat("a call of an expert of '", layer, "'"), own);
  std::set<at::ScalarType> types;
  for (const std::vector<Passed>& of_rank : all) {
    for (const Passed& each : of_rank) types.insert(each.header.type);
  }
  if (types.empty()) return std::nullopt;
  std::map<int, std::pair<Passed, at::Tensor>> received;
  for (const at::ScalarType type : types) {
    TokenDispatcher::Counts counts(ranks.size(), std::vector<int64_t>(ranks.size()));
    bool has_gradient = false;
    for (int from = 0; from < ranks.size(); ++from) {
      for (const Passed& each : all[from]) {
        if (each.header.type != type) continue;
        counts[from][each.to] = c10::multiply_integers(each.header.sizes);
        has_gradient = has_gradient || each.needs_gradient;
      }
    }
    TensorList flat{at::empty({0}, at::device(device).dtype(type))};
    for (const at::Tensor& each : tensors) {
      if (each.scalar_type() == type) flat.push_back(each.reshape({-1}));
    }
    const TensorList parts = dispatcher.all_to_all(at::cat(flat), counts, has_gradient)
                                 .split_with_sizes(TokenDispatcher::reversed(counts)[ranks.rank()]);
    for (int from = 0; from < ranks.size(); ++from) {
      for (const Passed& each : all[from]) {
        if (each.header.type != type || each.to != ranks.rank()) continue;
        // A copy, as the model may write to it.
        const at::Tensor part = parts[from].view(each.header.sizes).clone();
        received[from] = {each, each.needs_gradient ? part : part.detach()};
      }
    }
  }
  return received;
}

}  // namespace

ExpertParallel::ListedPass::ListedPass(std::shared_ptr<ExpertParallel> owner, int module,
                                       Listed code)
    : owner_(std::move(owner)),
      module_(module),
      code_(std::move(code)),
      modes_(owner_->modes() + hooks_in_force()) {}

bool ExpertParallel::ListedPass::travels() {
  if (!std::exchange(has_met_, true) && owner_->size() > 1 &&
      !owner_->meet(module_, {"listed"}).empty())
    dispatcher_.emplace(owner_->dispatcher_for(module_));
  return dispatcher_.has_value();
}

at::Tensor ExpertParallel::ListedPass::call(int expert, const at::Tensor& input,
                                            const std::string& state) {
  const auto body = [&]() -> TensorList {
    const at::Tensor whole = SharedTokens().take(input);
    const bool may_travel = owner_->modes() + hooks_in_force() == modes_ && travels();
    const at::Tensor served = may_travel ? round(expert, whole, state).value() : at::Tensor();
    return {served.defined() ? served : code_.run(expert, whole)};
  };
  return owner_->as_one_operator(module_, {input}, body).front();
}

TensorList ExpertParallel::ListedPass::finish(const TensorList& results) {
  return owner_->as_one_operator(module_, results, [&] {
    if (!travels()) return results;
    while (round(-1, {}, "")) {
    }
    return owner_->finish(module_, *dispatcher_, results);
  });
}

std::optional<at::Tensor> ExpertParallel::ListedPass::round(int expert, const at::Tensor& input,
                                                            const std::string& state) {
  const ExpertModule& list = owner_->modules_[module_];
  std::vector<Passed> own;
  TensorList tensors;
  BorrowedGenerators generators(owner_->device_);
  const auto add = [&](int number, int to, const at::Tensor& tensor, std::string of_expert,
                       std::string drawn) {
    own.push_back({number, to, header_of(tensor), is_recorded(tensor), std::move(of_expert),
                   std::move(drawn)});
    tensors.push_back(tensor);
  };
  const auto pass = [&] {
    return pass_round(*owner_->ranks_, dispatcher_.value(), std::exchange(own, {}),
                      std::exchange(tensors, {}), owner_->device_, list.name);
  };
  if (expert >= 0)
    add(expert, home_of_expert(expert, list.count, owner_->size()), input, state,
        generators.states());
  const auto calls = pass();
  if (!calls) return std::nullopt;
  for (const auto& [from, call] : *calls) {
    const auto& [asked, tokens] = call;
    generators.set(asked.generators);
    const std::optional<at::Tensor> result = code_.serve(asked.expert, tokens, asked.state);
    const std::string drawn = generators.states();
    if (result) add(asked.expert, from, *result, "", drawn == asked.generators ? "" : drawn);
  }
  const auto results = pass();
  if (!results || results->empty()) return at::Tensor();
  const auto& [answer, result] = results->begin()->second;
  if (!answer.generators.empty()) generators.keep(answer.generators);
  return result;
}

}  // namespace aliquot
