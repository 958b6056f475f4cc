"""A strategy for Lightning: `Trainer(strategy=aliquot.lightning.Strategy(stage=3))`."""

import contextlib
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ._checkpoint._save_load import load, save
from ._core import _launch_options, _model
from ._core._options import read_options
from ._engine import Error, OptionError
from ._optim import _optimizer, _traits
from ._optim._walk import parameters_of
from ._training import _adapting
from ._training._api import full_state_dict
from ._training._empty import empty_weights
from ._training._prepare import prepare
from ._training._shared_batches import context_in

try:
    import lightning.pytorch as pl
except ModuleNotFoundError:
    import pytorch_lightning as pl

__all__ = ["Strategy"]

# Lightning's default, "32-true", casts nothing.
_PRECISIONS = {"32": None, "bf16": "bf16", "16": "fp16"}
_REST = "lightning.ckpt"
_FOLDER_KEY = "aliquot_folder"

# What each module was prepared with, for the Trainers that come later.
_prepared_with: weakref.WeakKeyDictionary[nn.Module, tuple[dict[str, Any], list[Any]]]
_prepared_with = weakref.WeakKeyDictionary()


class _Precision(pl.plugins.Precision):  # type: ignore[misc]
    """Leaves casting and loss scaling to the engine, and the clipping that its step does."""

    def __init__(self, precision: str, limit: float | None, optimizers: int) -> None:
        self.precision, self._limit, self._optimizers = precision, limit, optimizers

    def clip_gradients(
        self, optimizer: Optimizer, clip_val: float = 0.0, gradient_clip_algorithm: Any = "norm"
    ) -> None:
        by_engine = (clip_val, gradient_clip_algorithm, self._optimizers) == (
            self._limit,
            "norm",
            1,
        )
        if not by_engine:
            super().clip_gradients(optimizer, clip_val, gradient_clip_algorithm)

    def _after_closure(self, model: nn.Module, optimizer: Optimizer) -> None:
        super()._after_closure(model, optimizer)
        if self._limit is not None and self._optimizers == 1:
            _adapting.drop_other_gradients(model, optimizer)


_REPLACEABLE = (
    _Precision,
    pl.plugins.Precision,
    pl.plugins.MixedPrecision,
    pl.plugins.HalfPrecision,
)


class _Requeue:
    """Puts off Lightning's answer to Slurm's warning, a save, until ranks are between two steps."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._answer: Callable[..., None] = trainer._signal_connector._slurm_sigusr_handler_fn
        self._signalled = False
        trainer._signal_connector._slurm_sigusr_handler_fn = self._on_signal

    def _on_signal(self, _number: int, _frame: Any) -> None:
        self._signalled = True

    def poll(self) -> None:
        """Collective."""
        strategy = self.trainer.strategy
        if strategy.reduce_boolean_decision(self._signalled, all=False):
            self._answer(strategy.cluster_environment.requeue_signal, None)
            self._signalled = False


def _signature(optimizers: list[Optimizer]) -> list[Any]:
    return [(type(each), set(map(id, parameters_of(each)))) for each in optimizers]


class Strategy(pl.strategies.DDPStrategy):  # type: ignore[misc]
    """Lightning's launching and data loading, as for DDP, with Aliquot's engine.

    Args:
        state_dict_type: "full" saves Lightning's usual file, for which every rank all-gathers the
            whole state. "sharded" saves a folder, to which each rank writes its shard.
        **options: Those of `aliquot.prepare`, but for `pipeline` and `tensor`. `precision` and
            `max_grad_norm` are by default the Trainer's `precision` and `gradient_clip_val`.
    """

    strategy_name = "aliquot"
    precision_plugin: Any

    def __init__(self, *, state_dict_type: str = "full", **options: Any) -> None:
        if state_dict_type not in ("full", "sharded"):
            raise OptionError(
                f'state_dict_type={state_dict_type!r}; it must be "full" or "sharded"'
            )
        options = _launch_options.over(options)
        _adapting.refuse_split_models(options, "Lightning")
        read_options(options)
        super().__init__()
        self._options, self._sharded = options, state_dict_type == "sharded"
        # The loads that Lightning asks for before setup, which wait for the engine.
        self._waiting: list[tuple[Mapping[str, Any], bool]] | None = None
        self._requeue: _Requeue | None = None

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """The ranks that share each sample get the same part of the data."""
        context = context_in(self._options, self.world_size)
        return {"num_replicas": self.world_size // context, "rank": self.global_rank // context}

    def setup_environment(self) -> None:
        super().setup_environment()
        self._waiting = []

    def model_sharded_context(self) -> contextlib.AbstractContextManager[None]:
        """Around `configure_model`, so that a model built there takes no memory."""
        return empty_weights()

    def _all_options(self, trainer: Any) -> dict[str, Any]:
        bits = self.precision_plugin.precision.partition("-")[0]
        if bits not in _PRECISIONS:
            raise OptionError(f"Aliquot has no precision {self.precision_plugin.precision!r}")
        if type(self.precision_plugin) not in _REPLACEABLE:
            raise OptionError(
                f"Aliquot does the work of the precision plugin, so "
                f"{type(self.precision_plugin).__name__} would not run; remove it"
            )
        own_hook = type(self.lightning_module).configure_gradient_clipping
        usual = own_hook is pl.LightningModule.configure_gradient_clipping
        by_norm = trainer.gradient_clip_algorithm in (None, "norm")
        limit = (trainer.gradient_clip_val or None) if usual and by_norm else None
        return {"precision": _PRECISIONS[bits], "max_grad_norm": limit} | self._options

    def setup(self, trainer: Any) -> None:
        module, fitting = self.lightning_module, trainer.state.fn == "fit"
        waiting, self._waiting = self._waiting or [], None
        unbuilt = _adapting.is_empty(module) or "weights" in self._options
        folder = any(_FOLDER_KEY in checkpoint for checkpoint, _ in waiting)
        if fitting or unbuilt or folder or self._is_prepared():
            self.accelerator.setup(trainer)
            self._prepare(trainer)
        else:
            super().setup(trainer)  # Whole, so that a later fit can still prepare it.
        for each in waiting:
            self.load_model_state_dict(*each)
        requeues = fitting and getattr(self.cluster_environment, "auto_requeue", False)
        if requeues and (self._requeue is None or self._requeue.trainer is not trainer):
            self._requeue = _Requeue(trainer)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self._requeue and batch_idx % self._requeue.trainer.accumulate_grad_batches == 0:
            self._requeue.poll()

    def _prepare(self, trainer: Any) -> None:
        module, fitting = self.lightning_module, trainer.state.fn == "fit"
        options, prepared = self._all_options(trainer), self._is_prepared()
        if not prepared:
            if fitting and self._layer_sync:
                self.model = self._layer_sync.apply(module)
            self.model_to_device()
        if fitting:
            self.setup_optimizers(trainer)
        if not prepared:
            optimizers = self.optimizers if fitting else []
            signature = _signature(optimizers)
            prepare(module, optimizers, **options)
            _prepared_with[module] = options, signature
        elif fitting:
            self._fit_again(options)
        self.precision_plugin = _Precision(
            self.precision_plugin.precision, options["max_grad_norm"], len(self.optimizers)
        )

    def _fit_again(self, options: dict[str, Any]) -> None:
        """Lightning has made new optimizers, which start afresh where the old ones' state was."""
        module = self.lightning_module
        algorithms = list(map(_optimizer.native_algorithm, self.optimizers))
        same = _prepared_with.get(module) == (options, _signature(self.optimizers))
        if None in algorithms or not same:
            raise Error(
                "this module is already prepared. It can be fitted again only with the same "
                "options and parameters, by the same SGD, Adam, AdamW or Lamb; build a new one, "
                "and load a checkpoint"
            )
        prepared = _model.find(module)
        for each in prepared.live_optimizers():
            if each not in self.optimizers:
                _optimizer.retire(each)
        for each, algorithm in zip(self.optimizers, algorithms, strict=True):
            _optimizer.adopt(each, prepared, _traits.StepTraits(algorithm=algorithm))

    def _is_prepared(self) -> bool:
        return self.lightning_module is not None and _model.is_prepared(self.lightning_module)

    def _saves_folders(self) -> bool:
        return self._sharded and self._is_prepared()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not self._is_prepared():
            return dict(super().lightning_module_state_dict())
        return {} if self._sharded else full_state_dict(self.lightning_module)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return {} if self._saves_folders() else dict(super().optimizer_state(optimizer))

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if self._saves_folders():
            optimizers = self.optimizers if "optimizer_states" in checkpoint else None
            # In the new checkpoint's own folder, so that the two parts are replaced together.
            shards = save(filepath, self.lightning_module, optimizers)
            super().save_checkpoint(checkpoint, shards / _REST, storage_options)
            if self.is_global_zero:
                for older in set(shards.parent.glob("save-??????")) - {shards}:
                    self.checkpoint_io.remove_checkpoint(older)
        else:
            super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, *rest: Any, **named: Any) -> dict[str, Any]:
        if not Path(checkpoint_path).is_dir():
            return dict(super().load_checkpoint(checkpoint_path, *rest, **named))
        newest = max(Path(checkpoint_path).glob(f"save-??????/{_REST}"), default=None)
        if newest is None:
            raise Error(f"{checkpoint_path} holds no checkpoint that this Strategy has finished")
        return dict(super().load_checkpoint(newest, *rest, **named), **{_FOLDER_KEY: newest.parent})

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        if self._waiting is not None:
            self._waiting.append((checkpoint, strict))
        elif _FOLDER_KEY not in checkpoint:
            super().load_model_state_dict(checkpoint, strict)
        else:
            resuming = module.trainer.state.fn == "fit" and "optimizer_states" in checkpoint
            load(checkpoint[_FOLDER_KEY], module, self.optimizers if resuming else None)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if _FOLDER_KEY not in checkpoint:
            for each, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
                each.load_state_dict(state)

    def teardown(self) -> None:
        if self._is_prepared():
            _adapting.tear_down_around_module(self)
        else:
            super().teardown()
