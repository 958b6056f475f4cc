import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, overload

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _engine
from .._checkpoint import _hub, _optimizer_state, _quantised_weights, _zero_checkpoint
from .._core import (
    _ddp,
    _device,
    _example,
    _job,
    _launch_options,
    _model,
    _tensor,
)
from .._core._options import read_options
from .._engine import OptionError
from .._optim import _drivers, _optimizer
from .._optim._walk import parameters_of
from . import _late_optimizers
from ._attach import attach
from ._quantised_layers import QuantisedLayers, finish_quantising
from ._reshard import Resharder

_Model = TypeVar("_Model", bound=nn.Module)
_Optimizers = TypeVar("_Optimizers", bound=Optimizer | Sequence[Optimizer])


def _refuse_another_models(model: nn.Module, optimizers: list[Optimizer]) -> None:
    held = {id(parameter) for each in optimizers for parameter in parameters_of(each)}
    own = list(model.parameters())
    if held and held.isdisjoint(map(id, own)) and any(each.requires_grad for each in own):
        raise OptionError(
            "the optimizer has no tensor that is a parameter of the model; make it from this "
            "model's parameters, or freeze the model if only other tensors are to be trained"
        )


def held_before(
    model: nn.Module, example: Any, device: torch.device, settings: _engine.Options
) -> int:
    """What a budget comes on top of. The launcher's has reference and reward models in it too."""
    if "memory" not in _launch_options.given():
        return _example.held_before(model, example, device) if settings.memory else 0
    frozen = [each.held_before for each in _model.all_prepared() if not each.trained]
    return min([_example.held_before(model, example, device), *frozen])


@overload
def prepare(model: _Model, optimizer: None = None, **options: Any) -> tuple[_Model, None]: ...
@overload
def prepare(
    model: _Model, optimizer: _Optimizers, **options: Any
) -> tuple[_Model, _Optimizers]: ...
def prepare(model: nn.Module, optimizer: object = None, **options: Any) -> tuple[nn.Module, object]:
    """Shard a model's state over the ranks, and return the same model and optimizer.

    All ranks call it. It joins torch's process group or makes one, and starts every rank from rank
    0's weights. The training loop then stays as it is.

    Args:
        model: Any module, in DistributedDataParallel or not. Without `device`, it trains where its
            parameters are.
        optimizer: A `torch.optim.Optimizer`, a list of them, or None for a model that is not
            trained.

    Keyword Args:
        stage: The ZeRO stage: 3 (the default), 0, 1 or 2.
        device: "auto" (this rank's GPU if there is one), "cuda", "cpu" or a `torch.device`. The
            model goes there in shards.
        precision: "bf16", "fp16" or "fp32". By default each parameter keeps its dtype. Master
            weights are fp32.
        keep_fp32: Names of modules or parameters that compute in fp32 whatever the precision.
        max_grad_norm: The global norm to clip gradients to.
        transport: "auto" (the default; shared memory inside a CPU host) or "c10d".
        unit_bytes: Target size of the units that are all-gathered and reduce-scattered.
        timeout: Seconds to wait for another rank; 1800 by default.
        weights: A safetensors file, a Hugging Face folder, or a checkpoint of Aliquot's or
            DeepSpeed's. It is read straight into the shards, and quantised where the model is.
        weights_ignore: Names of modules or tensors, in the model or that file, not to read from it.
        offload: "host" or "disk": where weights, gradients and optimizer state live.
        offload_optimizer: As `offload`, for optimizer state alone. It overrides `offload`.
        offload_dir: The folder for all that goes to a disk. It may differ by rank.
        activations: "keep", "recompute" or "swap". With `memory`, the only means to use.
        memory: Bytes that a rank may add to what it held before the model was built, as "6GiB" or
            a number. The quickest way to fit is chosen for what is left unset above.
        tile_bytes: Larger activations exist only as tiles. By default `memory` chooses, and tiles
            only where it must; 0 never does.
        pipeline: The pipeline-parallel degree. It needs `train_step`.
        schedule: "1f1b" (the default), "gpipe", "interleaved" or "zero-bubble"; or "pipedream" or
            "pipedream-2bw", which train on delayed weights.
        cuts: Names of the modules with which the stages after the first begin. Chosen by default.
        replicas: How many ranks share each stage's micro-batches, or "auto".
        vertical_sync: For "pipedream": all stages use one version of the weights for a micro-batch.
        tensor: The tensor-parallel degree: how many ranks shard each large layer.
        tensor_plan: How to split modules, by name pattern. Transformers models need none.
        context: How many ranks share each sample, along its sequence or longest spatial dimension.
        experts: How many data-parallel ranks divide a mixture's experts. Tokens travel to them.
        expert_modules: Name patterns of the modules that hold experts, if not "experts".
        shard_within: HSDP. "host" or a number of ranks: each such group shards a copy of the state.
        host_copy: ZeRO++'s hpZ. At stage 3 each host keeps the weights, which cross once a step.
        compress: Lossy. "weights", "gradients" or "both" cross between hosts in 8 bits.
        average_every: Lossy. Local SGD: hosts average their weights every so many steps.
        staleness: Lossy. A parameter server lets a rank be so many steps ahead of the slowest.
        moments: "fp32" (the default), or the lossy "8bit" for Adam's and AdamW's.
        update_in_backward: Each weight is updated as its gradient is made, and none is kept.
        overlap_param_gather: At stages 1 and 2, new weights arrive during the next forward pass.
        example: `(loss_fn, micro_batch)`, which `memory` and `pipeline` run to see the model. With
            it, `memory` plans ahead, and refuses at once what cannot fit.

    Raises:
        OptionError: An option, the model or the optimizer cannot be taken. Nothing has changed.
        Error: The ranks differ, or one does not arrive.
    """
    trained = bool(_optimizer.as_list(optimizer))
    prepare_with(model, optimizer, _launch_options.over(options, trained), set())
    return model, optimizer


def prepare_with(
    model: nn.Module,
    optimizer: object,
    options: Mapping[str, Any],
    as_trained: set[str],
    with_masters: bool = False,
) -> None:
    """`as_trained` names the parameters of a reference model whose twins are trained.

    `with_masters`: an optimizer may come later, and is to find the weights unrounded.
    """
    settings = read_options(options)
    _model.give_back_left_over()
    _model.check_model(model)
    wrapped, model = model, _ddp.unwrap(model)
    example = None if options.get("example") is None else _example.as_example(options["example"])
    if settings.memory is None and settings.pipeline == 1:
        example = None  # No option runs it.
    optimizers = _optimizer.as_list(optimizer)
    if any(map(_optimizer.is_prepared, optimizers)):
        raise OptionError("the optimizer is already prepared; prepare each model only once")
    device = _device.select(model, settings)
    finish_quantising(model, device)
    quantised, parameters = QuantisedLayers(model), _model.parameters_of(model, optimizers)
    _refuse_another_models(model, optimizers)
    weights, hints, after_reading = settings.weights, _engine.WeightHints([]), lambda: None
    if weights is not None:
        weights = _hub.download_if_named(weights)
        has_own = _zero_checkpoint.has_safetensors(weights)
        settings.weights = weights if has_own else _zero_checkpoint.follow_latest(weights)
        hints, after_reading = _hub.weight_hints(model, settings.weights)
    held = held_before(model, example, device, settings)
    job = _job.join(device, settings)

    hints.as_trained, hints.with_masters = as_trained, with_masters
    sharded = _optimizer.is_sharded(settings)
    resharder = Resharder(dict(options), device, held)

    def on_sharded(runtime: _engine.Runtime) -> _engine.ExampleSpec | None:
        quantised.follow_parts()
        after_reading()
        quantised.share_settings(runtime)
        prepared = _model.Prepared(runtime, model, parameters, resharder)
        prepared.trained, prepared.optimizer_sharded = bool(optimizers), sharded
        # An error's traceback may keep `prepared`, and the engine's hooks last as the runtime does.
        undo.callback(delattr, prepared, "runtime")
        prepared.held_before = held
        prepared.weights_path = weights and os.path.abspath(weights)
        attach(model, prepared, undo)
        if settings.memory is None:
            return None
        return profiling.enter_context(_example.describe(wrapped, example, held))

    with contextlib.ExitStack() as undo, contextlib.ExitStack() as profiling:
        quantised.adapt(optimizers, undo)
        runs = [(each, _optimizer.examine(each, sharded)) for each in optimizers]
        for each, traits in runs:
            _optimizer_state.refuse_unsaveable(each, traits)
        specs = [_drivers.describe(each, traits, each.step) for each, traits in runs]
        free_buckets = _ddp.idle_wrappers(wrapped, undo)
        if settings.device is not None:
            _device.move_buffers_and_inputs(model, device, undo)
        _engine.prepare(
            job.group,
            job.store,
            job.device_group,
            parameters,
            _model.Buffers(model).current(),
            specs,
            hints,
            _tensor.hints(model) if settings.tensor > 1 or settings.experts else None,
            None if example is None else quantised.following(_example.runner(wrapped, example)),
            device,
            quantised.packed_names(parameters),
            settings,
            on_sharded,
            None,
            set(),
        )
        undo.pop_all()
    free_buckets()
    _launch_options.tell_launcher()
    _quantised_weights.forget_origins(model)
    _late_optimizers.adopt_from_now_on()
    _ddp.idle_later_wrappers(_model.owner_of)
    if weights is not None:
        _hub.adopt_generation_config(model, weights)
    for each, traits in runs:
        _optimizer.adopt(each, _model.find(model), traits)
