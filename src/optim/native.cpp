#include "optim/native.h"

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/sqrt.h>

#include "optim/pieces.h"

namespace aliquot {
namespace {

struct Task {
  int parameter = 0;
  Update update;
  Values weights;
  Values gradients;
  std::array<at::Tensor, 3> moments = {};
  Squares squares = {};
};

void run_with_aten(Task& task) {
  with_rule(task.update.rule, [&]<Rule kRule>() {
    const at::Tensor weight = widen(task.weights);
    auto moments = task.moments;
    const at::Tensor direction = advance<kRule>(task.update, weight, widen(task.gradients),
                                                moments[0], moments[1], moments[2]);
    for (int i = 0; i < moment_count(kRule); ++i) task.moments.at(i).copy_(moments.at(i));
    if constexpr (kRule == Rule::kLambMeasure) {
      task.squares = {sum_of_squares(weight).item<double>(),
                      sum_of_squares(direction).item<double>()};
    } else {
      assign(task.weights, descend(task.update, weight, direction));
    }
  });
}

void run(std::vector<Task>& tasks) {
  struct Chunk {
    Task* task;
    int64_t offset;
    Squares squares = {};
  };
  std::vector<Chunk> chunks;
  for (Task& task : tasks) {
    if (kernels_for(task.weights.narrow) == nullptr) {
      run_with_aten(task);
      continue;
    }
    for (int64_t offset = 0; offset < task.weights.narrow.numel(); offset += kChunk) {
      chunks.push_back({&task, offset});
    }
  }
  // Chunks differ in size, so threads take the next one rather than a fixed share.
  std::atomic<size_t> next = 0;
  at::parallel_for(0, std::ssize(chunks), 1, [&](int64_t, int64_t) {
    for (size_t index = next++; index < chunks.size(); index = next++) {
      Chunk& chunk = chunks[index];
      const Task& task = *chunk.task;
      const auto moment = [&](int i) {
        return static_cast<float*>(numbers_at({task.moments.at(i)}, chunk.offset).narrow);
      };
      chunk.squares =
          kernels_for(task.weights.narrow)
              ->update(task.update, numbers_at(task.weights, chunk.offset),
                       numbers_at(task.gradients, chunk.offset), {moment(0), moment(1), moment(2)},
                       std::min(kChunk, task.weights.narrow.numel() - chunk.offset));
    }
  });
  for (const Chunk& chunk : chunks) {
    chunk.task->squares.weight += chunk.squares.weight;
    chunk.task->squares.direction += chunk.squares.direction;
  }
}

/// LAMB's second half: each tensor moves by lr * |weight| / |direction|, or by lr if either is
/// zero.
void finish_lamb(Shards& shards, std::vector<Task>& tasks, const std::string& call) {
  std::erase_if(tasks, [](const Task& task) { return task.update.rule != Rule::kLambMeasure; });
  std::vector<Squares> own(shards.layout().parameters().size());
  for (const Task& task : tasks) {
    own[task.parameter].weight += task.squares.weight;
    own[task.parameter].direction += task.squares.direction;
  }
  const auto all = shards.store().policy().optimizer == Placement::kWhole
                       ? std::vector<std::vector<Squares>>{own}
                       : shards.meet(call, own);
  for (Task& task : tasks) {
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
  run(tasks);
}

}  // namespace

NativeOptimizer::NativeOptimizer(Shards& shards)
    : shards_(shards), progress_(shards.layout().parameters().size()) {}

void NativeOptimizer::step(const std::vector<ParameterGroup>& groups, const std::string& call) {
  Store& store = shards_.store();
  std::vector<Task> tasks;
  bool lamb = false;
  for (const ParameterGroup& group : groups) {
    lamb = lamb || group.algorithm == Algorithm::kLamb;
    const int moments = moment_count(group.rule());
    for (const int parameter : group.parameters) {
      if (!shards_.reducer().has(parameter)) continue;
      Progress& progress = progress_[parameter];
      if (moments > 0) progress = {progress.step + 1, std::max(progress.moments, moments)};
      for (int i = 0; i < moments; ++i) {
        store.ensure(moment_plane(i), shards_.layout().parameters()[parameter].unit);
      }
      for (Piece& piece : own_pieces(shards_, parameter)) {
        Task task{parameter, group.update(progress.step), std::move(piece.weights),
                  std::move(piece.gradients)};
        task.update.gradient_factor *= static_cast<float>(piece.factor);
        for (int i = 0; i < moments; ++i) {
          task.moments.at(i) = store.view(moment_plane(i), piece.bucket, piece.range);
        }
        tasks.push_back(std::move(task));
      }
    }
  }
  {
    const Stopwatch watch(shards_.times().update);
    run(tasks);
  }
  if (lamb) finish_lamb(shards_, tasks, call);
}

NativeOptimizer::State NativeOptimizer::read_state(int parameter) {
  const Layout::Parameter& entry = shards_.layout().parameters()[parameter];
  State state{progress_[parameter].step};
  for (int i = 0; i < progress_[parameter].moments; ++i) {
    state.moments.push_back(shards_.read(moment_plane(i), entry.unit, entry.range).clone());
  }
  return state;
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
    const at::Tensor zero = store.whole(moment_plane(i), entry.unit).new_zeros({1});
    store.write_moment(parameter, i, zero.expand({entry.numel()}));
  }
  progress_[parameter] = progress;
}

}  // namespace aliquot
