"""What `initialize` returns: DeepSpeed's loop, around a prepared model."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from .._core import _launch_options
from .._core._options import read_options
from .._engine import Error, OptionError
from .._training import _adapting
from .._training._api import layout, stats
from .._training._prepare_again import prepare_or_reuse
from . import _saving
from ._accumulation import Accumulation
from ._config import Config
from ._snapshots import Snapshots, as_views


class _NoHooks(nn.Module):
    """What TRL takes ZeRO-3's hooks off for a rollout, and puts them back on. There are none."""

    def __init__(self) -> None:
        super().__init__()
        self.forward_hooks: list[Any] = []
        self.backward_hooks: list[Any] = []

    @property
    def module(self) -> nn.Module:
        return self

    def ds_external_parameters(self) -> list[Any]:
        return []

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        pass


class DeepSpeedEngine(nn.Module):
    """Made by `initialize`. An attribute that it lacks is looked up on `module`."""

    def __init__(
        self,
        module: nn.Module,
        config: Config,
        options: Mapping[str, Any],
        optimizer: Any,
        parameters: Any,
        scheduler: Any,
        collate_fn: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__()
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self.local_rank, self.device = _adapting.local_rank(), _adapting.take_device()
        self.config = config.written
        self.collate_fn = collate_fn
        self.training_dataloader: Any = None
        self.global_steps = self.global_samples = self.micro_steps = 0

        config.start(self.global_rank == 0, optimizer, scheduler)
        self._config = config
        configured: dict[str, Any] = config.options() | {"device": self.device}
        if configured["precision"] == "fp32":
            configured["precision"] = None  # With neither 16-bit dtype on, DeepSpeed casts nothing.
        configured |= self._layout_options(module)
        trained = optimizer is not None or config.get("optimizer.type") is not None
        configured |= _launch_options.over(options, trained)
        self._options = config.with_fp32_layers(configured, module)
        settings = read_options(self._options)
        if settings.pipeline > 1 and type(self) is DeepSpeedEngine:
            raise OptionError("a pipeline needs a PipelineModule, or aliquot.train_step")
        sharing = settings.tensor * settings.context
        ranks = max(1, self.world_size // (settings.pipeline * sharing))
        self._rows, self._micro_rows, self._passes = config.batch_sizes(ranks, sharing)

        self.module = module
        parameters = module.parameters() if parameters is None else parameters
        if optimizer is None:
            optimizer = config.make_optimizer(parameters)
        elif callable(optimizer) and not isinstance(optimizer, Optimizer):
            optimizer = optimizer(parameters)
        if scheduler is None and optimizer is not None:
            scheduler = config.make_scheduler(optimizer)
        self.optimizer: Any = optimizer
        self.lr_scheduler: Any = scheduler(optimizer) if callable(scheduler) else scheduler
        prepare_or_reuse(module, optimizer, self._options)
        if optimizer is not None:
            vars(optimizer).update(overflow=False, parameter_offload=_NoHooks())

        self.dp_world_size = layout(module).data_size
        # A whole weight takes all ranks if the model is split, or if it changes at any time.
        collective = self.dp_world_size < self.world_size or settings.staleness is not None
        self._snapshots = Snapshots(module, collective)
        self._skips = _adapting.Skips(module)
        self._managed = config.get("managed_gradient_accumulation", True)
        self._boundary: bool | None = None
        self._stepped = False
        self._accumulation = Accumulation(module)
        self._watch_accumulation()

    def _watch_accumulation(self) -> None:
        if self._passes > 1:
            self._accumulation.watch()

    def _layout_options(self, module: nn.Module) -> dict[str, Any]:
        return {}

    def __getattr__(self, name: str) -> Any:
        if name in self._modules or "module" not in self._modules:
            return super().__getattr__(name)
        try:
            return getattr(self.module, name)
        except AttributeError:
            raise AttributeError(
                f"neither Aliquot's DeepSpeedEngine nor its module has '{name}'"
            ) from None

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """Call the model."""
        if not self._config.autocast:
            return self.module(*inputs, **named)
        with torch.autocast(self.device.type, torch.bfloat16):
            return self.module(*inputs, **named)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Backpropagate `loss` over the accumulation count, and return that quotient."""
        self._accumulation.check()
        scaled = loss / self._passes if scale_wrt_gas and self._passes > 1 else loss
        with Accumulation.engines_backward():
            scaled.backward(retain_graph=retain_graph)
        if not self._managed:
            self._accumulation.hold(True)
        return scaled

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """End a micro-batch. At a boundary: clip, update, clear, and step the scheduler."""
        self._require_optimizer()
        boundary = not self._managed or self.is_gradient_accumulation_boundary()
        self._accumulation.check()
        self._accumulation.hold(not boundary)
        self._stepped = False
        if boundary:
            # DeepSpeed's plain fp32 path alone clips by all the model's gradients.
            if self.zero_optimization() or self.fp16_enabled() or self.bfloat16_enabled():
                _adapting.drop_other_gradients(self.module, self.optimizer)
            self._skips.before_step()
            self._snapshots.before_weights_change()
            self.optimizer.step()
            self.zero_grad()
            self._after_update(lr_kwargs)
        self.micro_steps += 1

    def _require_optimizer(self) -> None:
        if self.optimizer is None:
            raise Error("there is no optimizer; give one to initialize, or name one in the config")

    def _after_update(self, lr_kwargs: Mapping[str, Any] | None) -> None:
        self._stepped = True
        # Only fp16 skips steps as a matter of course, and asking waits for the device.
        self.optimizer.overflow = self.fp16_enabled() and self._skips.happened()
        if self.lr_scheduler is not None and self.was_step_applied():
            self.lr_scheduler.step(**lr_kwargs or {})
        self.global_steps += 1
        self.global_samples += self._rows

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients."""
        self.module.zero_grad()
        if self.optimizer is not None:
            self.optimizer.zero_grad()

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` will update the weights."""
        if self._boundary is not None:
            return self._boundary
        return bool(self._managed) and (self.micro_steps + 1) % self._passes == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """Decide from now on whether `step` updates the weights."""
        self._boundary = is_boundary

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Changes nothing: the stage says when gradients are reduced."""
        return contextlib.nullcontext()

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        data_sampler: Any = None,
        collate_fn: Callable[[Any], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> DataLoader[Any]:
        """This rank's micro-batches, in DeepSpeed's order, which is the same in every epoch."""
        if isinstance(dataset, IterableDataset):
            raise OptionError("an IterableDataset cannot be sharded by a sampler; make its loader")
        return DataLoader(
            dataset,
            batch_size or self._micro_rows,
            sampler=self._sampler(dataset, shuffle=True) if data_sampler is None else data_sampler,
            num_workers=num_local_io_workers or 0,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=self.device.type != "cpu",
            drop_last=self._config.get("dataloader_drop_last", False),
        )

    def _sampler(self, dataset: Any, shuffle: bool) -> DistributedSampler[Any]:
        at = layout(self.module)
        return DistributedSampler(dataset, at.data_size, at.data_rank, shuffle)

    def _set_training_data(self, dataset: Any) -> None:
        self.training_dataloader = self.deepspeed_io(dataset)

    def save_checkpoint(
        self,
        save_dir: Any,
        tag: Any = None,
        client_state: Mapping[Any, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """`aliquot.save` into `save_dir/tag`. All ranks call it."""
        tag = f"global_step{self.global_steps}" if tag is None else str(tag)
        done = self.micro_steps % self._passes if self._accumulation.under_way else 0
        extra = {
            "global_steps": self.global_steps,
            "global_samples": self.global_samples,
            # The micro-batches of this step that are done, and those of a whole one.
            "step_so_far": (done, self._passes),
            "client_state": dict(client_state or {}),
            "lr_scheduler": None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
        }
        _saving.save_tag(
            save_dir,
            tag,
            self.module,
            self.optimizer,
            extra,
            save_latest,
            exclude_frozen_parameters,
        )
        return True

    def load_checkpoint(
        self,
        load_dir: Any,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
        """Resume on any number of ranks, and return the path and `client_state`.

        With no tag, in a folder with no checkpoints, it says so and returns `(None, None)`.
        """
        if (path := _saving.find_tag(load_dir, tag, self.module)) is None:
            return None, None
        self._snapshots.before_weights_change()
        optimizer = self.optimizer if load_optimizer_states and not load_module_only else None
        scheduler = self.lr_scheduler if load_lr_scheduler_states and not load_module_only else None
        extra = _saving.load_tag(path, self.module, optimizer, load_module_strict, scheduler)
        counts = {name: extra.get(name, 0) for name in ("global_steps", "global_samples")}
        client_state = counts | extra.get("client_state", {})
        if load_module_only:
            return path, client_state
        if scheduler is not None and (schedule := extra.get("lr_scheduler")):
            scheduler.load_state_dict(schedule)
        done, of = extra.get("step_so_far", (0, 1))
        if optimizer is None:  # The gradients come with its state.
            done = 0
            self.zero_grad()
        if done * self._passes % of:
            raise Error(
                f"this checkpoint was saved after {done} of a step's {of} micro-batches, which is "
                f"no whole number of the {self._passes} that a step has now; resume with "
                f"gradient_accumulation_steps={of}, and save again when was_step_applied()"
            )
        self.global_steps, self.global_samples = counts.values()
        self.micro_steps = self.global_steps * self._passes + done * self._passes // of
        self._accumulation.hold(done > 0)
        return path, client_state

    def save_16bit_model(
        self,
        save_dir: Any,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """`torch.save` the whole `state_dict`, in the compute dtype, on rank 0."""
        with as_views():
            entries = self._snapshots.take(not exclude_frozen_parameters)
        if entries is not None:
            _saving.save_state_dict(entries, save_dir, save_filename)
        return True

    save_fp16_model = save_16bit_model

    def _consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> Any:
        """For accelerate and Transformers: the whole `state_dict` on rank 0, and None elsewhere."""
        return self._snapshots.take(not exclude_frozen_parameters)

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict

    def shows_gradients(self) -> bool:
        """Not DeepSpeed's: whether `.grad` can be read between `backward` and `step`."""
        return (
            not self._options.get("update_in_backward") and self._options.get("staleness") is None
        )

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def compile(self, backend: Any = "inductor", compile_kwargs: Any = None, **_: Any) -> None:
        """Compile the module in place."""
        self.module.compile(**{"backend": backend, **(compile_kwargs or {})})

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Change the accumulation count to suit."""
        share = self._micro_rows * self.dp_world_size
        if train_batch_size < share or train_batch_size % share:
            raise OptionError(f"train_batch_size={train_batch_size} is no multiple of {share}")
        self._rows, self._passes = train_batch_size, train_batch_size // share
        self._watch_accumulation()

    def train_batch_size(self) -> int:
        return self._rows

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_rows

    def gradient_accumulation_steps(self) -> int:
        return self._passes

    def gradient_clipping(self) -> float:
        return float(self._options["max_grad_norm"] or 0)

    def zero_optimization_stage(self) -> int:
        return int(self._options["stage"])

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def fp16_enabled(self) -> bool:
        return _adapting.is_fp16(self._options)

    def bfloat16_enabled(self) -> bool:
        return _adapting.is_bf16(self._options)

    def steps_per_print(self) -> Any:
        return self.config.get("steps_per_print")

    def get_lr(self) -> list[Any]:
        """Each group's learning rate."""
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> float | None:
        """The last update's, before clipping."""
        return stats(self.module).grad_norm

    def was_step_applied(self) -> bool:
        """Whether the last `step` changed the weights."""
        return self._stepped and not self._skips.happened()

    @property
    def skipped_steps(self) -> int:
        """Updates that were left out, as a gradient was not finite."""
        return stats(self.module).skipped_steps

    def empty_partition_cache(self) -> None:
        """Changes nothing: weights are resharded after their use."""

    def destroy(self) -> None:
        """The memory is freed with the model and the optimizer."""
        self._snapshots.before_weights_change()
