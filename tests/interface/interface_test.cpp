// The C++ interface against plain libtorch. Every rank of a job runs all of these.
#include <aliquot/aliquot.h>
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim.h>
#include <torch/utils.h>

namespace {

namespace optim = torch::optim;
using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(std::vector<torch::Tensor>)>;

struct Experts : torch::nn::Module {
  Experts() {
    torch::manual_seed(0);
    for (int i = 0; i < 4; ++i) {
      layers.emplace_back(register_module(std::to_string(i), torch::nn::Linear(9, 9)));
    }
  }

  /// Each rank takes its own expert, and the last layer's weight is used outside its module.
  torch::Tensor loss(int rank, int step) {
    const torch::Tensor x =
        torch::arange(45.0).add(7 * rank + step).sin().view({5, 9}).to(layers[0]->weight.device());
    return layers[(rank + step) % 3](x).tanh().matmul(layers[3]->weight).square().mean();
  }

  std::vector<torch::nn::Linear> layers;
};

template <class Optimizer, class Options>
MakeOptimizer making(Options options) {
  return [=](const std::vector<torch::Tensor>& parameters) {
    return std::make_unique<Optimizer>(parameters, options);
  };
}

void expect_plain_weights(aliquot::Engine& engine, const MakeOptimizer& make) {
  Experts plain;
  const auto optimizer = make(plain.parameters());
  const int ranks = engine.layout().data_size;
  for (int step = 0; step < 4; ++step) {
    for (int rank = 0; rank < ranks; ++rank) (plain.loss(rank, step) / ranks).backward();
    optimizer->step();
    optimizer->zero_grad();
  }
  const auto weights = engine.full_state_dict();
  for (const auto& item : plain.named_parameters()) {
    EXPECT_TRUE(weights[item.key()].allclose(item.value(), 1e-5, 5e-6)) << item.key();
  }
  EXPECT_FALSE(weights["3.weight"].allclose(Experts().layers[3]->weight, 1e-3, 1e-3));
}

/// Each parameter's update depends on all the gradients.
struct Normalized : optim::SGD {
  using SGD::SGD;

  torch::Tensor step(LossClosure closure) override {
    const torch::NoGradGuard no_grad;
    double total = 0;
    for (const torch::Tensor& each : param_groups()[0].params()) {
      if (each.grad().defined()) total += each.grad().abs().sum().item<double>();
    }
    for (const torch::Tensor& each : param_groups()[0].params()) {
      if (each.grad().defined()) each.grad().div_(total);
    }
    return SGD::step(closure);
  }
};

std::vector<MakeOptimizer> optimizers() {
  return {making<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.2).weight_decay(0.1)),
          making<optim::Adam>(optim::AdamOptions(0.01).eps(1e-3).weight_decay(0.1).amsgrad(true)),
          making<optim::AdamW>(optim::AdamWOptions(0.01).eps(1e-3)),
          making<optim::RMSprop>(optim::RMSpropOptions(0.01).eps(1e-3)),
          making<Normalized>(optim::SGDOptions(0.5).momentum(0.9)),
          making<optim::Adagrad>(optim::AdagradOptions(0.1).eps(1e-2))};
}

TEST(Interface, EveryStageAndOptimizerGivesPlainWeights) {
  for (const MakeOptimizer& make : optimizers()) {
    for (int run = 0; run < 8; ++run) {
      Experts model;
      const auto optimizer = make(model.parameters());
      aliquot::Engine engine = aliquot::prepare(
          model, *optimizer,
          {.stage = run / 2, .transport = run % 2 == 0 ? "auto" : "c10d", .unit_bytes = 400});
      for (int step = 0; step < 4; ++step) {
        model.loss(engine.layout().data_rank, step).backward();
        engine.step();
        engine.zero_grad();
      }
      expect_plain_weights(engine, make);
    }
  }
}

/// Calls an operator of the simulated accelerator's.
std::vector<c10::IValue> control_simulator(const std::string& name,
                                           std::vector<c10::IValue> stack = {}) {
  c10::Dispatcher::singleton().findSchemaOrThrow(("late::" + name).c_str(), "").callBoxed(stack);
  return stack;
}

// In a process of its own, as autograd counts the devices at its first backward pass.
TEST(Accelerators, SeveralRanksGivePlainWeights) {
  const char* simulator = std::getenv("SIMULATOR");
  if (simulator == nullptr) GTEST_SKIP();
  ASSERT_NE(dlopen(simulator, RTLD_NOW), nullptr);
  control_simulator("adopt_cpu_kernels");
  const MakeOptimizer make = optimizers().front();
  const auto train = [&](int stage) {
    Experts model;
    model.to(torch::Device(torch::kPrivateUse1, 0));
    const auto optimizer = make(model.parameters());
    aliquot::Engine engine =
        aliquot::prepare(model, *optimizer, {.stage = stage, .unit_bytes = 400});
    for (int step = 0; step < 4; ++step) {
      model.loss(engine.layout().data_rank, step).backward();
      engine.step();
      engine.zero_grad();
    }
    EXPECT_GT(engine.stats().collectives, 0);
    expect_plain_weights(engine, make);
  };
  EXPECT_THROW(train(3), aliquot::OptionError);
  control_simulator("register_with_aliquot");
  for (const int stage : {1, 3}) train(stage);
  EXPECT_TRUE(control_simulator("take_races").front().toList().empty());
}

TEST(Interface, TrainStepTakesMeansAndSums) {
  const MakeOptimizer make = making<optim::SGD>(optim::SGDOptions(0.1));
  Experts model;
  const auto optimizer = make(model.parameters());
  aliquot::Engine engine = aliquot::prepare(model, *optimizer);
  const auto mean = [&](int step) { return model.loss(engine.layout().data_rank, step); };
  const auto sum = [&](int step) { return aliquot::Loss(mean(step) * 5, 5); };
  for (int step = 0; step < 4; ++step) {
    const std::vector<int> micro_batches{step, step};
    EXPECT_GT(step % 2 == 0 ? engine.train_step(mean, micro_batches)
                            : engine.train_step(sum, micro_batches),
              0);
  }
  expect_plain_weights(engine, make);
}

TEST(Interface, GatheredGradientsAndLamb) {
  Experts model;
  aliquot::Lamb optimizer(model.parameters(), optim::AdamWOptions(0.1));
  aliquot::Engine engine = aliquot::prepare(model, optimizer);
  engine.gathered([&] { model.layers[3]->bias.data_ptr<float>()[8] = 7; });
  EXPECT_EQ(model.layers[3]->bias[8].item<float>(), 7);

  (2 * model.layers[3]->weight.sum()).backward();
  EXPECT_NEAR(engine.grad_norm(), 18, 1e-6);
  EXPECT_TRUE(engine.full_grad("3.weight").allclose(torch::full({9, 9}, 2.0)));
  EXPECT_FALSE(engine.full_grad("3.bias").defined());
  const torch::Tensor before = engine.full_state_dict()["3.weight"];
  engine.step();
  const torch::Tensor move = engine.full_state_dict()["3.weight"] - before;
  EXPECT_NEAR((move.norm() / before.norm()).item<double>(), 0.1, 1e-5);
}

std::filesystem::path folder(const std::string& name) {
  return std::filesystem::path(std::getenv("SCRATCH")) / name;
}

TEST(Interface, ResumesAtAnotherStageWithEveryOptimizer) {
  for (size_t i = 0; i < optimizers().size(); ++i) {
    for (const int first_step : {0, 2}) {
      Experts model;
      const auto optimizer = optimizers()[i](model.parameters());
      aliquot::Engine engine = aliquot::prepare(
          model, *optimizer,
          {.stage = first_step == 0 ? 3 : static_cast<int>(i % 4), .unit_bytes = 400});
      const auto extra = engine.load(folder(std::to_string(i)), {.missing_ok = true});
      ASSERT_EQ(extra ? extra->at("step").toInt() : 0, first_step);
      for (int step = first_step; step < first_step + 2; ++step) {
        model.loss(engine.layout().data_rank, step).backward();
        engine.step();
        engine.zero_grad();
      }
      engine.save(folder(std::to_string(i)), {{"step", first_step + 2}},
                  {.keep = 1, .background = i == 1});
      engine.wait_for_save();
      if (first_step > 0) expect_plain_weights(engine, optimizers()[i]);
    }
  }
}

TEST(Interface, LoadRestoresOptionsAndExtra) {
  Experts model;
  optim::AdamW optimizer(model.parameters(), optim::AdamWOptions(0.5).betas({0.25, 0.75}));
  aliquot::Engine engine = aliquot::prepare(model, optimizer);
  engine.save(folder("options"), {{"best", INFINITY},
                                  {"order", torch::arange(5)},
                                  {"pair", std::tuple<std::string, bool>("a", true)}});
  auto& options = static_cast<optim::AdamWOptions&>(optimizer.param_groups()[0].options());
  options.lr(1).betas({0, 0});
  engine.load(folder("options"), {.weights_only = true});
  EXPECT_EQ(options.lr(), 1);
  const aliquot::Extra extra = engine.load(folder("options")).value();
  EXPECT_EQ(options.lr(), 0.5);
  EXPECT_EQ(options.betas(), std::tuple(0.25, 0.75));
  EXPECT_EQ(extra.at("best").toDouble(), INFINITY);
  EXPECT_TRUE(extra.at("order").toTensor().equal(torch::arange(5)));
  EXPECT_EQ(extra.at("pair").toTupleRef().elements()[0].toStringRef(), "a");
  EXPECT_THROW(engine.load(folder("nothing")), aliquot::Error);
}

TEST(Interface, ASignalToOneRankSavesOnAll) {
  Experts model;
  optim::SGD optimizer(model.parameters(), optim::SGDOptions(0.1));
  aliquot::Engine engine = aliquot::prepare(model, optimizer);
  for (int step = 0; step < 3; ++step) {
    if (step == 1 && engine.layout().data_rank == 0) std::raise(SIGUSR1);
    const auto saved = engine.save_if_preempted(folder("signal"), {{"step", step}}, 1, {SIGUSR1});
    EXPECT_EQ(saved.has_value(), step == 1);
  }
  EXPECT_EQ(engine.load(folder("signal")).value().at("step").toInt(), 1);
}

TEST(Interface, EmptyWeightsGetTheirOwnInitialisation) {
  const auto model = [] {
    const aliquot::EmptyWeights empty;
    return std::make_unique<Experts>();
  }();
  EXPECT_THROW(model->layers[0]->weight.data_ptr(), c10::Error);
  const auto weights = aliquot::prepare(*model).full_state_dict();
  const Experts plain;
  for (const auto& item : plain.named_parameters()) {
    EXPECT_TRUE(weights[item.key()].equal(item.value())) << item.key();
  }
}

/// Saves 35 MiB for backward.
torch::Tensor deep_loss(Experts& model, int seed) {
  torch::Tensor x = torch::arange(9.0 * 14000).add(seed).sin().view({-1, 9});
  for (int i = 0; i < 24; ++i) x = torch::dropout(model.layers[i % 4](x).tanh(), 0.1, true);
  return x.square().mean();
}

TEST(Interface, RecomputingSwappingOffloadingAndBudgetsChangeNoBit) {
  const std::string scratch = folder("scratch");
  const auto train = [&](const aliquot::Options& options) {
    Experts model;
    optim::AdamW optimizer(model.parameters());
    aliquot::Engine engine =
        aliquot::prepare(model, optimizer, options, [&] { return deep_loss(model, 0); });
    for (int step = 0; step < 2; ++step) {
      deep_loss(model, step + engine.layout().data_rank).backward();
      engine.step();
      engine.zero_grad();
    }
    return std::pair(engine.full_state_dict()["0.weight"], engine.stats());
  };
  const torch::Tensor expected = train({}).first;
  const auto [recomputed, recomputing] = train({.activations = "recompute"});
  EXPECT_TRUE(recomputed.equal(expected));
  EXPECT_GT(recomputing.seconds.at("recompute"), 0);
  const auto [swapped, swapping] =
      train({.offload = "disk", .offload_dir = scratch, .activations = "swap"});
  EXPECT_TRUE(swapped.equal(expected));
  EXPECT_GT(swapping.disk_bytes_read, 20 << 20);
  const auto [fitted, fitting] = train({.memory = 30 << 20, .tile_bytes = 0});
  EXPECT_TRUE(fitted.equal(expected));
  EXPECT_GT(fitting.seconds.at("recompute"), 0);
  EXPECT_THROW(train({.memory = 1 << 20}), aliquot::OptionError);
}

TEST(Interface, AnInputLargerThanTheBudgetIsTiled) {
  const torch::Tensor image = torch::arange(512.0 * 1024).sin().view({1, 1, 512, 1024});
  const auto train = [&](const aliquot::Options& options) {
    torch::manual_seed(0);
    torch::nn::Sequential model(torch::nn::Conv2d(1, 24, 3), torch::nn::GroupNorm(2, 24),
                                torch::nn::ReLU(), torch::nn::Conv2d(24, 4, 1));
    optim::SGD optimizer(model->parameters(), 0.1);
    aliquot::Engine engine = aliquot::prepare(*model, optimizer, options);
    const torch::Tensor output = model->forward(image);
    output.square().mean().backward();
    engine.step();
    const float corner = *aliquot::untile(output).const_data_ptr<float>();
    return std::tuple(engine.full_state_dict()["0.weight"], corner, engine.stats());
  };
  const auto [expected, expected_corner, whole] = train({});
  const auto [weight, corner, tiled] = train({.memory = 72 << 20});
  EXPECT_GT(tiled.divided_operators, 0);
  EXPECT_TRUE(weight.allclose(expected, 1e-3, 1e-4));
  EXPECT_NEAR(corner, expected_corner, 1e-4);
}

torch::nn::Sequential tower() {
  torch::manual_seed(0);
  torch::nn::Sequential layers;
  for (int i = 0; i < 6; ++i) {
    layers->push_back(torch::nn::Linear(9, 9));
    layers->push_back(torch::nn::Tanh());
  }
  return layers;
}

TEST(Interface, PipelinesAndTensorSplitsGivePlainWeights) {
  std::vector<torch::Tensor> batches;
  batches.reserve(4);
  for (int rows = 2; rows < 6; ++rows)
    batches.push_back(torch::arange(9.0 * rows).sin().view({rows, 9}));
  const auto loss_of = [](torch::nn::Sequential& model) {
    return [&model](const torch::Tensor& x) { return (model->forward(x) - x).square().mean(); };
  };
  torch::nn::Sequential plain = tower();
  optim::SGD plain_optimizer(plain->parameters(), 0.5);
  double expected_loss = 0;
  for (const torch::Tensor& x : batches) (loss_of(plain)(x) / 4).backward();
  plain_optimizer.step();
  for (const torch::Tensor& x : batches) expected_loss += loss_of(plain)(x).item<double>() / 4;

  for (const aliquot::Options& options : std::vector<aliquot::Options>{
           {.pipeline = 3, .schedule = "zero-bubble", .cuts = {"4", "8"}},
           {.pipeline = 3, .schedule = "interleaved"},
           {.memory = 1 << 30, .pipeline = 2, .schedule = "gpipe", .replicas = {{2, 1}}},
           {.pipeline = 3, .schedule = "pipedream-2bw"},
           {.tensor = 3, .tensor_plan = {{"0", "column"}, {"2", "row"}}}}) {
    torch::nn::Sequential model = tower();
    optim::SGD optimizer(model->parameters(), 0.5);
    const aliquot::Example example = [&] { return loss_of(model)(batches.back()); };
    aliquot::Engine engine =
        aliquot::prepare(*model, optimizer, options, options.cuts.empty() ? example : nullptr);
    engine.train_step(loss_of(model), batches);
    EXPECT_NEAR(engine.eval_step(loss_of(model), batches), expected_loss, 1e-6);
    const auto weights = engine.full_state_dict();
    for (const auto& item : plain->named_parameters()) {
      EXPECT_TRUE(weights[item.key()].allclose(item.value(), 1e-5, 1e-6))
          << options.schedule << item.key();
    }
    EXPECT_FALSE(weights["0.weight"].allclose(tower()->parameters().front(), 1e-5, 1e-6));
  }
}

/// Five stacked experts, and then four in a list.
struct Mixture : torch::nn::Module {
  Mixture() {
    torch::manual_seed(0);
    router = register_module("router", torch::nn::Linear(9, 5));
    const auto stack = register_module("stack", std::make_shared<torch::nn::Module>());
    up = stack->register_parameter("up", torch::randn({5, 9, 64}) / 3);
    down = stack->register_parameter("down", torch::randn({5, 64, 9}) / 8);
    register_module("list", list);
    for (int i = 0; i < 4; ++i) list->push_back(torch::nn::Linear(9, 9));
  }

  torch::Tensor loss(const torch::Tensor& x) {
    const auto [weights, experts] = router(x).flatten(0, 1).softmax(-1).topk(2);
    const torch::Tensor hidden = aliquot::run_experts(
        {down, up}, {x.flatten(0, 1), experts, weights},
        [](const auto& own, const auto& tokens) { return tokens.mm(own[1]).tanh().mm(own[0]); });
    const auto run = [&](int64_t number, const torch::Tensor& tokens) {
      return list[number]->as<torch::nn::Linear>()->forward(tokens);
    };
    return aliquot::run_experts(*list, {hidden, experts % 4, weights}, run).square().mean();
  }

  torch::nn::Linear router = nullptr;
  torch::nn::ModuleList list;
  torch::Tensor up;
  torch::Tensor down;
};

TEST(Interface, SharedSamplesAndExpertsGivePlainWeights) {
  const auto batch = [](int rank) { return torch::arange(63.0).add(rank).sin().view({1, 7, 9}); };
  std::vector<int64_t> sent;
  for (const auto& [context, experts] : {std::pair(1, 1), {1, 3}, {3, 1}, {3, 3}}) {
    aliquot::Options options{.transport = "c10d"};
    options.context = context;
    if (experts > 1) options.experts = experts;
    if (experts > 1) options.expert_modules = {"stack", "list"};
    Mixture model;
    optim::SGD optimizer(model.parameters(), 0.5);
    aliquot::Engine engine = aliquot::prepare(model, optimizer, options);
    const aliquot::RankLayout at = engine.layout();
    EXPECT_EQ(std::pair(at.context_size, at.expert_size), std::pair(context, experts));
    const int64_t before = engine.stats().bytes_sent;
    model.loss(batch(at.data_rank)).backward();
    engine.step();
    sent.push_back(engine.stats().bytes_sent - before);

    Mixture plain;
    for (int rank = 0; rank < at.data_size; ++rank)
      (plain.loss(batch(rank)) / at.data_size).backward();
    optim::SGD(plain.parameters(), 0.5).step();
    const auto weights = engine.full_state_dict();
    for (const auto& item : plain.named_parameters())
      EXPECT_TRUE(weights[item.key()].allclose(item.value(), 1e-5, 1e-6)) << item.key();
    EXPECT_FALSE(weights["stack.up"].allclose(Mixture().up, 1e-5, 1e-6));
  }
  EXPECT_LT(sent[1], sent[0] / 2);
}

TEST(Interface, APlanSaysWhatARecordingFinds) {
  const auto build = [] {
    torch::nn::Sequential model(torch::nn::Linear(256, 1024), torch::nn::Tanh(),
                                torch::nn::Linear(1024, 256));
    return aliquot::ModelAndExample{model.ptr(), [model, x = torch::ones({512, 256})]() mutable {
                                      return model->forward(x).square().mean();
                                    }};
  };
  const aliquot::Plan plan =
      aliquot::plan(build, {.device = "cpu", .ranks = 3},
                    {.precision = "fp32", .stage = 1, .pipeline = 1, .tensor = 1});
  const aliquot::Forecast& forecast = plan.layouts.front();

  const auto [model, example] = build();
  optim::AdamW optimizer(model->parameters());
  aliquot::Engine engine = aliquot::prepare(*model, optimizer, forecast.options);
  const auto step = [&engine, &loss = example] {
    loss().value.backward();
    engine.step();
    engine.zero_grad();
  };
  step();
  const std::vector<aliquot::Peak> peaks = engine.record(step);
  ASSERT_EQ(peaks.size(), 3);
  EXPECT_NEAR(forecast.peak.bytes, peaks[0].bytes, 0.1 * peaks[0].bytes);
  EXPECT_EQ(forecast.peak.cause, peaks[0].cause);
}

TEST(Interface, ATrillionParametersArePlannedWithNoPython) {
  const aliquot::Plan plan = aliquot::plan(1'000'000'000'000, {.device = "v100", .ranks = 1024},
                                           {.classic = true, .pipeline = 1, .tensor = 1});
  EXPECT_NEAR(plan.model_state_bytes[3], 15.6e9, 0.1e9);
  EXPECT_TRUE(plan.text.ends_with(plan.layouts.front().call));
  EXPECT_THROW(aliquot::plan(1'000'000, {.device = "v101"}), aliquot::OptionError);
}

TEST(Interface, MistakesAreErrors) {
  Experts model;
  optim::SGD optimizer(model.parameters(), 0.1);
  optim::LBFGS needs_closure(model.parameters());
  EXPECT_THROW((void)aliquot::prepare(model, optimizer, {.precision = "bf61"}),
               aliquot::OptionError);
  EXPECT_THROW((void)aliquot::prepare(model, needs_closure), aliquot::OptionError);
  const aliquot::Engine engine = aliquot::prepare(model, optimizer);
  model.loss(0, 0).backward();
  EXPECT_GT(torch::nn::utils::clip_grad_norm_(model.parameters(), 0.01), 0.01);
  EXPECT_THROW(optimizer.step(), aliquot::Error);
}

}  // namespace
