"""An ordinary DeepSpeed script. `run` is given the module to take as `deepspeed`."""

import argparse
import importlib
import os
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import TensorDataset

MIDWAY = 4


def adam_kernel(_chunk, _flag, tensors, lr, beta1, beta2, eps, step, _mode, _corrects, decay):
    for grad, weight, mean, square in zip(*tensors, strict=True):
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad.square(), 1 - beta2)
        spread = (square / (1 - beta2**step)).sqrt() + eps
        weight.mul_(1 - lr * decay).addcdiv_(mean, spread, value=-lr / (1 - beta1**step))


def import_libraries(_folder, _label):
    """Once, for all the ranks that are then forked."""
    import deepspeed
    import trainer_program

    # It would spend minutes compiling a transport of its own, and FusedAdam's kernel.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    kernels = SimpleNamespace(multi_tensor_adam=adam_kernel)
    deepspeed.ops.adam.fused_adam.FusedAdamBuilder.load = lambda _: kernels
    trainer_program.build("peft")


class Net(nn.Module):
    """With tied and frozen weights, a buffer, and sizes that divide by nothing."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(9, 7).requires_grad_(False)
        self.first, self.second, self.head = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 1)
        self.second.weight = self.first.weight
        self.again = self.head
        self.register_buffer("scale", torch.rand(7) + 1)
        self.register_buffer("calls", torch.tensor(2**40))

    def forward(self, x):
        x = x.to(self.frozen.weight.dtype)
        hidden = self.second(self.first(self.frozen(x) * self.scale.to(x.dtype)).tanh()).tanh()
        return (self.head(hidden) - 5 * x[:, :1]).square().mean()


def start(deepspeed, config):
    torch.manual_seed(0)
    model, data = Net(), TensorDataset(torch.randn(96, 9))
    trainable = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trainable if p.dim() == dim]} for dim in (1, 2)]
    engine, _, loader, _ = deepspeed.initialize(
        model=model, model_parameters=groups, training_data=data, config=config
    )
    return engine, loader


def train(deepspeed, config, folder):
    engine, loader = start(deepspeed, str(config))
    model, rates, boundaries = engine.module, [], []
    for (x,) in loader:
        rates.append(list(map(float, engine.get_lr())))
        boundaries.append(engine.is_gradient_accumulation_boundary())
        engine.backward(engine(x))
        engine.step()
        if boundaries[-1] and engine.global_steps == MIDWAY and deepspeed.__name__ == "deepspeed":
            state = {"seen": {3, 4}, "best": torch.arange(3), "args": argparse.Namespace()}
            lean = "lean" in config.name
            engine.save_checkpoint(folder / "midway", None, state, exclude_frozen_parameters=lean)
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = {name: value.clone() for name, value in model.state_dict().items()}
    engine.save_checkpoint(folder, client_state={"epoch": 1})
    counts = [engine.global_steps, engine.global_samples, engine.gradient_accumulation_steps()]
    if engine.global_rank == 0:
        seen = {"rates": rates, "boundaries": boundaries, "counts": counts, "weights": weights}
        torch.save(seen, folder / "seen.pt")


def run(folder, module):
    deepspeed = importlib.import_module(module)
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    deepspeed.init_distributed(dist_backend="gloo")
    for each in sorted(folder.glob("*.json")):
        config = Path(parser.parse_args(["--deepspeed_config", str(each)]).deepspeed_config)
        train(deepspeed, config, config.with_suffix("") / module)


def run_trainer(folder, module):
    """Trains adapters under DeepSpeed, or under Aliquot goes on from that run's second step."""
    import accelerate
    import peft
    import transformers
    from trainer_program import CONFIG, build, rows

    import aliquot.transformers

    theirs = module == "deepspeed"
    if theirs:  # Accelerate starts DeepSpeed on several ranks only if they have accelerators.
        backend = "gloo", accelerate.DistributedType.DEEPSPEED
        accelerate.PartialState._prepare_backend = lambda *_: backend
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    library, out = transformers if theirs else aliquot.transformers, folder / "trainer"
    zero = {"stage": 3 if theirs else 1, "stage3_gather_16bit_weights_on_model_save": True}
    args = library.TrainingArguments(
        out / module,
        deepspeed=CONFIG | {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero},
        per_device_train_batch_size=2,
        max_steps=4,
        save_steps=2,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        disable_tqdm=True,
        report_to=[],
    )
    # No adapter is a bias or a norm, so the Trainer's second group is empty.
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    trainer = library.Trainer(model, args, train_dataset=rows(16, 1))
    trainer.train(None if theirs else str(out / "deepspeed" / "checkpoint-2"))
