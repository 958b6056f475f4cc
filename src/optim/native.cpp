#include "optim/native.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/sqrt.h>
#include <ATen/ops/zeros.h>

#include "optim/pieces.h"

namespace aliquot {
namespace {

struct PieceTask {
  int parameter = 0;
  Update update;
  Piece piece;
  int moments = 0;
  Squares squares = {};
};

/// A task's numbers, while its leases last.
struct UpdateOperands {
  PieceTask* task;
  Values weights;
  Values gradients;
  std::array<at::Tensor, 3> moments = {};
};

void run_with_aten(const UpdateOperands& operands) {
  PieceTask& task = *operands.task;
  with_rule(task.update.rule, [&]<Rule kRule>() {
    const at::Tensor weight = widen(operands.weights);
    auto moments = operands.moments;
    const at::Tensor direction = advance<kRule>(task.update, weight, widen(operands.gradients),
                                                moments[0], moments[1], moments[2]);
    for (int i = 0; i < moment_count(kRule); ++i) operands.moments.at(i).copy_(moments.at(i));
    if constexpr (kRule == Rule::kLambMeasure) {
      task.squares = {sum_of_squares(weight).item<double>(),
                      sum_of_squares(direction).item<double>()};
    } else {
      assign(operands.weights, descend(task.update, weight, direction));
    }
  });
}

void compute(const std::vector<UpdateOperands>& all) {
  struct Chunk {
    const UpdateOperands* operands;
    int64_t offset;
    Squares squares = {};
  };
  std::vector<Chunk> chunks;
  for (const UpdateOperands& operands : all) {
    if (kernels_for(operands.weights.narrow) == nullptr) {
      run_with_aten(operands);
      continue;
    }
    for (int64_t offset = 0; offset < operands.weights.narrow.numel(); offset += kChunk) {
      chunks.push_back({&operands, offset});
    }
  }
  // Chunks differ in size, so threads take the next one rather than a fixed share.
  std::atomic<size_t> next = 0;
  at::parallel_for(0, std::ssize(chunks), 1, [&](int64_t, int64_t) {
    for (size_t index = next++; index < chunks.size(); index = next++) {
      Chunk& chunk = chunks[index];
      const UpdateOperands& of = *chunk.operands;
      const auto moment = [&](int i) {
        return static_cast<float*>(numbers_at({of.moments.at(i)}, chunk.offset).narrow);
      };
      chunk.squares =
          kernels_for(of.weights.narrow)
              ->update(of.task->update, numbers_at(of.weights, chunk.offset),
                       numbers_at(of.gradients, chunk.offset), {moment(0), moment(1), moment(2)},
                       std::min(kChunk, of.weights.narrow.numel() - chunk.offset));
    }
  });
  for (const Chunk& chunk : chunks) {
    chunk.operands->task->squares.weight += chunk.squares.weight;
    chunk.operands->task->squares.direction += chunk.squares.direction;
  }
}

void run(Shards& shards, std::vector<PieceTask>& tasks) {
  Store& store = shards.store();
  // Weights and gradients are fewer bytes to bring to the moments than the reverse.
  const at::Device where = store.is_offloaded(Plane::kFirstMoment) ? at::kCPU : store.device();
  const auto start = [&](size_t index) {
    const PieceTask& task = tasks[index];
    const auto read_under = [&](Rule rule) {
      return task.update.rule == rule ? Access::kRead : Access::kUpdate;
    };
    Leases leases;
    leases.reserve(2 + task.moments);
    leases.push_back(lease_weights(store, task.piece, read_under(Rule::kLambMeasure), where));
    leases.push_back(lease_gradients(shards, task.piece, where));
    for (int i = 0; i < task.moments; ++i) {
      leases.push_back(store.lease(moment_plane(i), false, task.piece.bucket, task.piece.range,
                                   read_under(Rule::kLambApply), where));
    }
    return leases;
  };
  stream_leases(tasks.size(), store.bytes_ahead(), start, [&](size_t index, std::span<Leases> run) {
    std::vector<UpdateOperands> all;
    for (Leases& leases : run) {
      all.push_back({&tasks[index++], leases[0].values(), leases[1].values()});
      for (size_t i = 2; i < leases.size(); ++i) all.back().moments.at(i - 2) = leases[i].tensor();
    }
    compute(all);
  });
  store.finish_writes();
}

/// LAMB's second half: each tensor moves by lr * |weight| / |direction|, or by lr if either is
/// zero.
void finish_lamb(Shards& shards, std::vector<PieceTask>& tasks, const Assembly& assembly,
                 const std::string& call) {
  std::erase_if(tasks,
                [](const PieceTask& task) { return task.update.rule != Rule::kLambMeasure; });
  std::vector<Squares> own(shards.layout().parameters().size());
  const bool whole = shards.store().policy().optimizer == Placement::kWhole;
  const bool alone = whole && shards.mesh().is_flat();
  for (const PieceTask& task : tasks) {
    // Copies take one group's sums, as their own would differ by rounding.
    if (!shards.portion(task.parameter).counted) continue;
    if (whole && !alone && shards.channel().rank() != 0) continue;
    own[task.parameter].weight += task.squares.weight;
    own[task.parameter].direction += task.squares.direction;
  }
  const auto all =
      alone ? std::vector<std::vector<Squares>>{own} : shards.meet(assembly, call, own);
  for (PieceTask& task : tasks) {
    Squares total;
    for (const auto& of_rank : all) {
      total.weight += of_rank[task.parameter].weight;
      total.direction += of_rank[task.parameter].direction;
    }
    task.update.rule = Rule::kLambApply;
    if (total.weight > 0 && total.direction > 0) {
      task.update.rate *= static_cast<float>(std::sqrt(total.weight / total.direction));
    }
  }
  run(shards, tasks);
}

}  // namespace

NativeOptimizer::NativeOptimizer(Shards& shards)
    : shards_(shards), progress_(shards.layout().parameters().size()) {}

void NativeOptimizer::step(const std::vector<ParameterGroup>& groups, const Assembly& assembly,
                           const std::string& call) {
  Store& store = shards_.store();
  std::vector<PieceTask> tasks;
  bool lamb = false;
  // A CPU cuts alike in every tier, so that LAMB's sums have one order.
  const bool at_hand =
      !store.device().is_cpu() && store.policy().locations.farthest() == Location::kDevice;
  const int64_t most = at_hand ? INT64_MAX : update_elements(store.layout());
  for (const ParameterGroup& group : groups) {
    lamb = lamb || group.algorithm == Algorithm::kLamb;
    const int moments = moment_count(group.rule());
    for (const int parameter : group.parameters) {
      if (!shards_.reducer().has(parameter)) continue;
      Progress& progress = progress_[parameter];
      if (moments > 0) progress = {progress.step + 1, std::max(progress.moments, moments)};
      const int unit = shards_.layout().parameters()[parameter].unit;
      if (is_half(shards_.layout().units()[unit].format)) store.ensure(Plane::kWeightsRest, unit);
      for (int i = 0; i < moments; ++i) store.ensure(moment_plane(i), unit);
      for (const Piece& piece : own_pieces(shards_, parameter, most)) {
        tasks.push_back({parameter, group.update(progress.step), piece, moments});
        tasks.back().update.gradient_factor *= static_cast<float>(piece.factor);
      }
    }
  }
  {
    const Stopwatch watch(shards_.times().update);
    run(shards_, tasks);
  }
  if (lamb) finish_lamb(shards_, tasks, assembly, call);
}

at::Tensor NativeOptimizer::read_moment(int parameter, int moment) {
  const Layout::Parameter& entry = shards_.layout().parameters()[parameter];
  const Store& store = shards_.store();
  if (entry.range.empty()) {
    return at::zeros(
        {0},
        at::TensorOptions(store.type(moment_plane(moment), entry.unit)).device(store.device()));
  }
  return shards_.read(moment_plane(moment), entry.unit, entry.range).clone();
}

void NativeOptimizer::write_state(int parameter, const State& state) {
  const int given = static_cast<int>(state.moments.size());
  resume(parameter, {state.step, given});
  for (int i = 0; i < given; ++i) shards_.store().write_moment(parameter, i, state.moments[i]);
}

void NativeOptimizer::resume(int parameter, Progress progress) {
  Store& store = shards_.store();
  const Layout::Parameter& entry = shards_.layout().parameters()[parameter];
  for (int i = 0; i < progress.moments; ++i) store.ensure(moment_plane(i), entry.unit);
  for (int i = progress.moments; i < progress_[parameter].moments; ++i) {
    const at::Tensor zero = at::zeros(
        {1}, at::TensorOptions(store.type(moment_plane(i), entry.unit)).device(store.device()));
    store.write_moment(parameter, i, zero.expand({entry.numel()}));
  }
  progress_[parameter] = progress;
}

}  // namespace aliquot
