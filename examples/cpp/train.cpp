// Trains a torch::nn classifier at stage 3 in bf16, with no Python in the process.
// docs/cpp.md says how to build and start it.
#include <aliquot/aliquot.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include <cstdio>

namespace {

constexpr int64_t kArms = 4;
constexpr int64_t kWidth = 256;
constexpr int kSteps = 300;

struct Batch {
  torch::Tensor points;
  torch::Tensor arms;
};

/// Points on the arms of a spiral.
Batch draw(int64_t count) {
  const torch::Tensor arms = torch::randint(kArms, {count}, torch::kLong);
  const torch::Tensor radius = 0.1 + torch::rand({count});
  const torch::Tensor angle = arms * (2 * M_PI / kArms) + 5 * radius + 0.15 * torch::randn({count});
  return {3 * torch::stack({radius * angle.cos(), radius * angle.sin()}, 1), arms};
}

void train() {
  namespace nn = torch::nn;
  nn::Sequential model(nn::Linear(2, kWidth), nn::GELU(), nn::Linear(kWidth, kWidth), nn::GELU(),
                       nn::Linear(kWidth, kWidth), nn::GELU(), nn::Linear(kWidth, kArms));
  torch::optim::AdamW optimizer(model->parameters(), torch::optim::AdamWOptions(3e-3));

  aliquot::Engine engine =
      aliquot::prepare(*model, optimizer, {.stage = 3, .precision = "bf16", .max_grad_norm = 1.0});
  const aliquot::RankLayout place = engine.layout();
  torch::manual_seed(place.data_rank);

  for (int step = 1; step <= kSteps; ++step) {
    const Batch batch = draw(128);
    const torch::Tensor loss =
        torch::cross_entropy_loss(model->forward(batch.points).to(torch::kFloat), batch.arms);
    loss.backward();
    engine.step();
    engine.zero_grad();
    if (place.data_rank == 0 && (step == 1 || step % 50 == 0)) {
      std::printf("step %3d  loss %.3f\n", step, loss.item<double>());
    }
  }

  if (place.data_rank != 0) return;
  const torch::NoGradGuard no_grad;
  const Batch test = draw(2000);
  const torch::Tensor right = model->forward(test.points).argmax(1) == test.arms;
  const aliquot::Stats stats = engine.stats();
  std::printf("accuracy %.3f on %d ranks, transport: %s\n",
              right.to(torch::kFloat).mean().item<double>(), place.data_size,
              stats.transport.c_str());
  for (const auto& [kind, bytes] : stats.memory.at("host")) {
    std::printf("%-10s %8.1f KiB\n", kind.c_str(), static_cast<double>(bytes) / 1024);
  }
}

}  // namespace

int main() {
  try {
    train();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
