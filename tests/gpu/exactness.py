"""Real models on the device, against plain PyTorch."""

import copy
import functools

import networks
import torch
import torch.distributed as dist
from machine import start_group
from networks import Workload, assert_near, check, gradient, prepare, train
from rank import FOLDER, ON_GPUS, RANK, SIZE, TIMEOUT, need, note, skip
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import aliquot


def llama(device, **options):
    check(networks.llama(), device, **options)


def unet(device, **options):
    check(networks.unet(), device, **options)


def monai(device):
    need("monai")
    from monai.networks.nets import DynUNet

    def build():
        return DynUNet(3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], filters=[8, 16, 32])

    check(networks.unet(build=build), device, precision="bf16", activations="recompute")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(16, 32, 2, batch_first=True), nn.Linear(32, 1)

    def forward(self, x):
        self.lstm.flatten_parameters()  # On a GPU it reads the weights' addresses.
        return self.head(self.lstm(x)[0])


def _lstm_cell(from_input, from_hidden, cell, input_bias=0, hidden_bias=0):
    """Torch asks every accelerator for this operator, and has it only for real ones."""
    gates = from_input + from_hidden + input_bias + hidden_bias
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def lstm(device, **options):
    if not ON_GPUS:
        torch.library.impl("aten::_thnn_fused_lstm_cell", "AutogradPrivateUse1", _lstm_cell)
    workload = Workload(
        Recurrent,
        lambda generator: (torch.randn(4, 8, 16, generator=generator),),
        lambda model, batch: (model(batch[0]).float() - batch[0][..., :1]).square().mean(),
    )
    check(workload, device, **options)


def under_a_budget(device, network):
    """The budget is a part of what plain PyTorch takes, and leaves headroom for the libraries."""
    if network == "llama":
        workload = networks.llama(layers=16, length=1024) if ON_GPUS else networks.llama(length=256)
    else:
        workload = networks.unet(160 if ON_GPUS else 20)
    model = workload.model().to(device)
    saved = {}

    def count(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()

    # Nothing is unpacked, but the tensors must live so that their addresses differ.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (count(x), x.detach()), lambda x: x[1]):
        workload.loss(model, workload.batches(device, 0, 0)[0])
    del model
    budget = int(0.8 * sum(saved.values())) + (160 if ON_GPUS else 10) * 2**20
    stats = check(workload, device, memory=budget)
    note(f"a peak of {stats.peak_bytes >> 20} MiB in {budget >> 20}: {stats.plan.splitlines()[0]}")
    assert stats.peak_bytes <= budget


def recomputed_dropout(device, attention):
    """With another mask in the replay, the gradient is off by about its own size."""
    workload = networks.llama(attention_dropout=0.5)
    model, batch = workload.model().bfloat16(), workload.batches(device, 0, 0)[0]
    if not ON_GPUS and attention != "MATH":
        skip("the simulated device has no fused attention")
    for layer in model.model.layers:
        # Not every back end takes fewer heads for keys than for queries.
        config = copy.copy(model.config)
        config.num_key_value_heads = config.num_attention_heads
        layer.self_attn = type(layer.self_attn)(config, layer.self_attn.layer_idx).bfloat16()

    def loss(model):
        with sdpa_kernel(getattr(SDPBackend, attention)):
            return workload.loss(model, batch)

    try:
        plain = gradient(model, loss, device)
    except RuntimeError as error:
        if "No available kernel" not in str(error):
            raise
        skip("plain PyTorch does not have this back end here")
    assert_near(gradient(model, loss, device, activations="recompute"), plain, 0.03)


def from_empty_weights(device, move):
    workload = networks.llama()
    workload.model().save_pretrained(FOLDER / str(RANK))
    with aliquot.empty_weights():
        model = workload.build()
    if move == "to":
        model.to(device)
    check(workload, device, model, weights=FOLDER / str(RANK))


def resumed(device, **options):
    workload = networks.llama()
    first = prepare(workload.model(), device, networks.adamw, **options)
    train(workload, *first, device, range(2))
    aliquot.save(FOLDER / "run", *first, background=True)
    train(workload, *first, device, [7])  # The save must not see this.
    aliquot.wait_for_save(first[0])
    model, optimizer = prepare(workload.build(), device, networks.adamw, **options)
    aliquot.load(FOLDER / "run", model, optimizer)
    train(workload, model, optimizer, device, range(2, networks.STEPS))
    plain = networks.train_plainly(workload, device, SIZE, networks.adamw)
    networks.assert_same_training(workload, model, plain, options.get("precision"))


def _gather_on_the_host(all_gather, outputs, tensor):
    """The simulated device's back end has no all-gather."""
    copies = [each.cpu() for each in outputs]
    all_gather(copies, tensor.cpu())
    for output, each in zip(outputs, copies, strict=True):
        output.copy_(each)


def trainer(device, bf16_full_eval=False):
    """It evaluates first, so that this prepares the model, and saves what Transformers opens."""
    need("accelerate")
    import transformers

    from aliquot.transformers import Trainer, TrainingArguments

    class OnTheDevice(TrainingArguments):
        """Transformers knows no simulated device."""

        device = property(lambda args: (super().device, device)[1])

    if not ON_GPUS:
        start_group(device)  # Accelerate's own would be for the CPU alone.
        dist.all_gather = functools.partial(_gather_on_the_host, dist.all_gather)
    workload = networks.llama()
    # Accelerate deals a loader's batches out in turn.
    rows = [
        {"input_ids": row, "labels": row}
        for step in range(networks.STEPS)
        for turn in zip(*(workload.batches("cpu", rank, step) for rank in range(SIZE)), strict=True)
        for (batch,) in turn
        for row in batch
    ]
    args = (TrainingArguments if ON_GPUS else OnTheDevice)(
        FOLDER,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=networks.MICRO_BATCHES,
        max_steps=networks.STEPS,
        lr_scheduler_type="constant",
        use_cpu=not ON_GPUS,
        bf16=bf16_full_eval,
        bf16_full_eval=bf16_full_eval,
        save_strategy="no",
        ddp_timeout=int(TIMEOUT),
        disable_tqdm=True,
        report_to=[],
    )

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(rows)

    model = workload.model()
    job = InOrder(model, args, train_dataset=rows, optimizers=(networks.sgd(model), None))
    job.evaluate(rows[:3])
    assert model.device == device
    job.train()
    plain = networks.train_plainly(workload, device, SIZE)
    networks.assert_same_training(workload, model, plain, "bf16" if bf16_full_eval else None)
    job.args = TrainingArguments(FOLDER) if not ON_GPUS else args  # It is pickled.
    job.save_model(FOLDER / "saved")
    dist.barrier()
    saved = transformers.LlamaForCausalLM.from_pretrained(FOLDER / "saved")
    assert torch.equal(networks.flat(saved.parameters()), networks.flat(model.parameters()))
