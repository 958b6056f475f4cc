"""Transformers' `Trainer` over Aliquot's engine. Every other name is Transformers' own."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import torch
import transformers
from torch import nn

from ._checkpoint import _zero_checkpoint, _zero_groups, _zero_resume
from ._checkpoint._save_load import load, load_deepspeeds, save
from ._core import _model
from ._core._attributes import replaced
from ._core._options import read_options
from ._engine import Error, Launch, OptionError
from ._stand_in import _transformers
from ._trainer._compiled import compile_blocks
from ._trainer._config import TrainerConfig
from ._trainer._loss import GlobalLoss
from ._training import _adapting, _shared_batches
from ._training._api import stats
from ._training._prepare import prepare, prepare_with

__all__ = ["Seq2SeqTrainer", "Seq2SeqTrainingArguments", "Trainer", "TrainingArguments"]

_FOLDER = "aliquot"
_OVERRIDDEN = (
    *("_build_accelerator_args", "_wrap_model", "_clip_grad_norm", "_get_grad_norm"),
    *("_maybe_log_save_evaluate", "_save_optimizer_and_scheduler", "_load_from_checkpoint"),
    *("_load_optimizer_and_scheduler", "_load_best_model", "_prepare_for_training"),
    *("_hp_search_setup", "_get_num_items_in_batch", "_move_model_to_device"),
)
if _lacking := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
    raise ImportError(
        f"aliquot.transformers needs Transformers 5.9 to 5.27; {transformers.__version__} has no "
        f"Trainer.{_lacking[0]}"
    )

# Arguments of Transformers' own class, such as TRL's, would have DeepSpeed partition the model.
_transformers.adapt_config(transformers.integrations.deepspeed)
_transformers.adapt_models(transformers.modeling_utils)


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(transformers, name)


@dataclass
class TrainingArguments(transformers.TrainingArguments):  # type: ignore[misc]
    """Transformers' arguments, whose `deepspeed` is read by Aliquot; and `aliquot`."""

    _VALID_DICT_FIELDS: ClassVar = [*transformers.TrainingArguments._VALID_DICT_FIELDS, "aliquot"]

    aliquot: dict | str | None = field(  # type: ignore[type-arg]
        default=None, metadata={"help": "Options of aliquot.prepare, as a dict or as JSON."}
    )

    def __post_init__(self) -> None:
        # Transformers would start DeepSpeed itself, and CPU ranks would each train alone.
        self.use_cpu: bool = self.use_cpu or _adapting.accelerator() is None
        with replaced(self, deepspeed=None):
            super().__post_init__()

    @property
    def place_model_on_device(self) -> Any:
        """Read by the constructor of every Trainer, and by nothing else."""
        if not _adapting.in_own_trainer.get():
            raise OptionError(
                "these TrainingArguments are Aliquot's, and this Trainer is not, so it would train "
                "without Aliquot; import Trainer from aliquot.transformers, or for a subclass "
                "write `class MyTrainer(aliquot.transformers.Trainer, TheirTrainer)`"
            )
        return super().place_model_on_device


@dataclass
class Seq2SeqTrainingArguments(TrainingArguments, transformers.Seq2SeqTrainingArguments):  # type: ignore[misc]
    """Aliquot's `TrainingArguments`, with the settings for generation."""


def _take_over(args: Any) -> None:
    """Transformers' own arguments may have been set up for DeepSpeed, or for one CPU rank."""
    if args.fsdp or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise OptionError(
            "Aliquot does the work of FSDP and DeepSpeed; remove fsdp=, and any accelerate config "
            "that turns them on"
        )
    on_cpu = _adapting.accelerator() is None
    if args.deepspeed_plugin is not None or (on_cpu and not args.use_cpu):
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()
        config, args.deepspeed, args.deepspeed_plugin = args.deepspeed, None, None
        args.use_cpu = args.use_cpu or on_cpu
        for stale in ("hf_deepspeed_config", "_setup_devices"):
            vars(args).pop(stale, None)
        _ = args.device
        args.deepspeed = config
    args.average_tokens_across_devices = False  # GlobalLoss does that, for every kind of loss.
    if args.world_size > 1 and args.enable_jit_checkpoint:
        raise OptionError(
            "with enable_jit_checkpoint each rank decides alone when to save, and a sharded "
            "model needs all of them at once; remove it, and set save_steps"
        )
    if args.n_gpu > 1:
        raise OptionError(f"one process sees {args.n_gpu} GPUs; start the script with aliquot run")
    if (ranks := Launch().size) > args.world_size:
        raise OptionError(
            f"this job has {ranks} ranks, and Transformers counts {args.world_size}; start the "
            "script with aliquot run or torchrun, which srun can start on each host"
        )


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Transformers' Trainer, whose model is prepared when it first trains or evaluates.

    The options come from `args.deepspeed`, if there is one, and then from `args.aliquot`.
    """

    def __init__(self, *given: Any, **named: Any) -> None:
        # A library's subclass may take `args` at any place, and load a model before it calls ours.
        for each in (*given, *named.values()):
            if isinstance(each, transformers.TrainingArguments):
                _take_over(each)
        self._aliquot_model: nn.Module | None = None
        self._aliquot_optimizer: Any = None
        self._aliquot_given: tuple[Any, Any] | None = None
        self._aliquot_loss: GlobalLoss | None = None
        if hasattr(self, "_precompute_ref_logps"):
            _adapting.wrap_method(self, "_precompute_ref_logps", self._with_prepared_model)
        with _adapting.as_own_trainer():
            super().__init__(*given, **named)
        self._start_config()

    def create_accelerator_and_postprocess(self) -> None:
        _take_over(self.args)
        self._aliquot_config = TrainerConfig(self.args)
        with _adapting.as_own_trainer():
            super().create_accelerator_and_postprocess()
        _adapting.wrap_method(self.accelerator, "prepare_model", self._prepare_other_model)
        if (context := self._aliquot_config.context) > 1:
            self._share_batches(context)
        if self.args.world_size > 1:
            one_pass = self._aliquot_config.updates_in_backward
            self._aliquot_loss = self._aliquot_loss or GlobalLoss(self, one_pass, context)
            self._aliquot_loss.attach(self.accelerator)

    def _share_batches(self, context: int) -> None:
        _shared_batches.refuse_generating(self, "context=")
        sharing = context, self.accelerator
        gather = functools.partial(_shared_batches.gather_each_row_once, *sharing)
        _adapting.wrap_method(self.accelerator, "gather_for_metrics", gather)
        _adapting.wrap_method(self, "gather_function", gather)
        by_parts = functools.partial(_shared_batches.prepare_loader, *sharing)
        _adapting.wrap_method(self.accelerator, "prepare_data_loader", by_parts)

    def get_total_train_batch_size(self, args: Any) -> int:
        return int(super().get_total_train_batch_size(args)) // self._aliquot_config.context

    def _start_config(self) -> None:
        """Once Transformers' constructor has run; a subclass's may go on to prepare models."""
        if self._aliquot_given is None:
            _adapting.refuse_partitioned(self.model)
            self._aliquot_given = self.optimizer, self.lr_scheduler
            self._aliquot_config.start(self.args.process_index == 0, *self._aliquot_given)
            read_options(self._aliquot_config.options_for(self.model))

    def _prepare_other_model(
        self,
        plain: Callable[..., Any],
        model: nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> Any:
        """A reference, teacher or reward model is sharded and cast as the trained one is."""
        if evaluation_mode and model is not self.model and not _model.is_prepared(model):
            self._start_config()
            _adapting.refuse_partitioned(model)
            trained = {name for name, each in self.model.named_parameters() if each.requires_grad}
            prepare_with(model, None, self._aliquot_config.options_for_frozen(model), trained)
        if _model.is_prepared(model):
            vars(model)["_is_accelerate_prepared"] = True
        return plain(model, device_placement, evaluation_mode)

    def _with_prepared_model(self, plain: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """TRL may take the reference's log-probabilities from the model that is to be trained."""
        if getattr(self, "ref_model", None) is None:
            self._start_config()
            self._wrap_model(self.model, training=False)
        return plain(*given, **named)

    def _hp_search_setup(self, trial: Any) -> None:
        """Every `train` calls it, once the arguments that "auto" stands for are final."""
        super()._hp_search_setup(trial)
        assert self._aliquot_given is not None
        self._aliquot_config = TrainerConfig(self.args)
        self._aliquot_config.start(False, *self._aliquot_given)

    def _build_accelerator_args(self, **named: Any) -> dict[str, Any]:
        return dict(super()._build_accelerator_args(**named), mixed_precision="no")

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The trained model may not fit there, and `prepare` moves only this rank's shards."""
        if self.model is not None and model is not self.model:
            super()._move_model_to_device(model, device)

    def _is_prepared(self) -> bool:
        return self._aliquot_model is self.model

    def _take_configs_optimizer(self) -> None:
        if self.optimizer is None:
            trainable = [each for each in self.model.parameters() if each.requires_grad]
            self.optimizer: Any = self._aliquot_config.make_optimizer(trainable)

    def _prepare_for_training(self, *given: Any, **named: Any) -> Any:
        self._take_configs_optimizer()
        return super()._prepare_for_training(*given, **named)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None:
            self.lr_scheduler: Any = self._aliquot_config.scheduler_for(
                optimizer or self.optimizer, num_training_steps
            )
            self._created_lr_scheduler = self.lr_scheduler is not None
        return super().create_scheduler(num_training_steps, optimizer)

    def _wrap_model(self, model: nn.Module, training: bool = True, dataloader: Any = None) -> Any:
        if not self._is_prepared():
            if not training and self.train_dataset is not None:
                self._take_configs_optimizer()
                self.create_optimizer()
            self._prepare_model()
        if training and self.optimizer is not self._aliquot_optimizer:
            raise Error(
                "this Trainer's model was prepared with another optimizer, or with none; set "
                "train_dataset and the optimizer before it first trains or evaluates"
            )
        return model

    def _prepare_model(self) -> None:
        model, optimizer = self.model, self.optimizer
        prepare(model, optimizer, **self._aliquot_config.options_for(model))
        self._aliquot_model, self._aliquot_optimizer = model, optimizer
        if self.args.torch_compile:
            compile_blocks(model, self.args.torch_compile_backend, self.args.torch_compile_mode)
        # Accelerate then wraps neither, and asks the optimizer whether to step the scheduler.
        model._is_accelerate_prepared = True
        if optimizer is not None:
            skips = _adapting.Skips(model)
            vars(optimizer).update(_is_accelerate_prepared=True, step_was_skipped=False)
            optimizer.register_step_pre_hook(lambda *_: skips.before_step())
            optimizer.register_step_post_hook(
                lambda stepped, *_: setattr(stepped, "step_was_skipped", skips.happened())
            )

    def _read_weights_option(self) -> None:
        """`prepare` reads it, which must then come before the weights are loaded or saved."""
        if not self._is_prepared() and self._aliquot_config.options_for(self.model).get("weights"):
            self._wrap_model(self.model, training=False)

    # The engine takes the norm and clips within its step.
    def _clip_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        return None

    _get_grad_norm = _clip_grad_norm

    def _maybe_log_save_evaluate(self, tr_loss: Any, _: Any, *rest: Any, **named: Any) -> None:
        norm = stats(self.model).grad_norm if self.control.should_log else None
        super()._maybe_log_save_evaluate(tr_loss, norm, *rest, **named)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write the whole model, in the compute dtype, for `from_pretrained`."""
        self._read_weights_option()
        super().save_model(output_dir, _internal_call)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict()}
        save(Path(output_dir, _FOLDER), self.model, self.optimizer, extra, keep=1)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_in_train and Path(resume_from_checkpoint, _FOLDER).is_dir():
            return  # It is read with the optimizer's state, once the model is prepared.
        if _zero_checkpoint.to_resume(os.fsencode(resume_from_checkpoint)):
            if not self.is_in_train:
                self._wrap_model(self.model, training=False)
                load(resume_from_checkpoint, self.model)
            return
        self._read_weights_option()
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        plain = {"optimizer.pt": self.optimizer, "scheduler.pt": self.lr_scheduler}
        if Path(checkpoint, _FOLDER).is_dir():
            extra = load(Path(checkpoint, _FOLDER), self.model, self.optimizer)
            self.lr_scheduler.load_state_dict(extra["scheduler"])
            self.optimizer.zero_grad()  # The Trainer takes an interrupted step again.
        elif theirs := _zero_checkpoint.to_resume(os.fsencode(checkpoint)):
            # The scheduler is in DeepSpeed's file if its engine stepped it.
            apart, fit = Path(checkpoint, "scheduler.pt"), _zero_resume.Fit.TRAINABLE
            inside = None if apart.is_file() else self.lr_scheduler
            schedule = load_deepspeeds(theirs, self.model, self.optimizer, fit, inside)[
                "lr_scheduler"
            ]
            if inside is None:
                saved = torch.load(apart, "cpu", weights_only=True)
                schedule = _zero_groups.with_empty_groups(saved, self.optimizer)
            self.lr_scheduler.load_state_dict(schedule)
        elif all(Path(checkpoint, name).is_file() for name in plain):
            # Transformers would put the whole state on every rank's device.
            for name, part in plain.items():
                part.load_state_dict(torch.load(Path(checkpoint, name), "cpu", weights_only=True))
        else:
            super()._load_optimizer_and_scheduler(checkpoint)

    def _load_best_model(self) -> None:
        folder = Path(self.state.best_model_checkpoint, _FOLDER)
        if folder.is_dir():
            load(folder, self.model)
        elif _zero_checkpoint.to_resume(os.fsencode(folder.parent)):
            load(folder.parent, self.model)
        else:
            super()._load_best_model()


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):  # type: ignore[misc]
    """Aliquot's `Trainer`, with `predict_with_generate`."""

    def evaluation_loop(self, *given: Any, **named: Any) -> Any:
        # Transformers' would keep the rows that pad the last batch for the other ranks.
        self.gather_function = self.accelerator.gather_for_metrics
        return super().evaluation_loop(*given, **named)
