"""Resumes a prepared model from a checkpoint of DeepSpeed's.

Each rank matches the pickles to the program and verifies a share of the checksums. Only if all find
nothing wrong does the engine read the tensors, each rank those parts that it updates.
"""

import enum
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _engine
from .._core import _quantised
from .._core._model import Prepared, plain_name
from .._engine import Error, Materialization
from .._optim._drivers import HALVES, Driver
from .._optim._walk import parameters_of
from . import _document, _module_state, _optimizer_state, _zero_groups
from ._entries import Entries
from ._pickles import Stored
from ._zero_checkpoint import Checkpoint, Located, Records, expecting_its_form, files_of
from ._zero_groups import MisfitError
from ._zero_optimizer import Entry, SavedOptimizer

_COUNTS = ("global_steps", "global_samples", "skipped_steps")
# What else a model_states file has is the program's client_state.
_ITS_OWN = {
    *_COUNTS,
    *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes"),
    *("shared_params", "frozen_param_fragments", "lr_scheduler", "data_sampler", "random_ltd"),
    *("sparse_tensor_module_names", "dp_world_size", "mp_world_size", "ds_config", "ds_version"),
    *("universal_checkpoint_info", "checkpoint_parallel_dimensions"),
}


class Fit(enum.Enum):
    """Which of the model's tensors the checkpoint must have."""

    EXACT = enum.auto()
    """All, and no others."""
    TRAINABLE = enum.auto()
    """The same, but for frozen parameters, which `exclude_frozen_parameters` leaves out."""
    ANY = enum.auto()
    """Whichever it has, as with `strict=False`."""


class _Resumption:
    """One rank's part. Nothing changes until the engine loads `external`."""

    def __init__(self, path: bytes, model: nn.Module, prepared: Prepared) -> None:
        self._path, self._model, self._prepared = path, model, prepared
        joined = dist.is_initialized()
        self.rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)
        self.external = _engine.ExternalCheckpoint(path)
        self.modules = _module_state.Restoration(model)
        self.settings: dict[str, Any] = {}
        self.states: list[dict[str, Any]] = []
        self.extra: dict[str, Any] = {}
        self.notices: list[str] = []

    def read(self, drivers: list[Driver], fit: Fit, scheduler: Any) -> None:
        saved = Checkpoint(self._path)
        weights = self._match_model(saved, fit)
        try:
            if len(drivers) > 1:
                raise MisfitError(f"has one optimizer, and is being loaded into {len(drivers)}")
            optimizer = SavedOptimizer(saved, drivers[0]) if drivers else None
            if optimizer is not None:
                self.external.weights = files_of(weights | optimizer.masters)
                self._plan_optimizer(optimizer, drivers[0])
        except MisfitError as error:
            raise Error(
                f"{saved.folder} {error}; make the optimizer as it was then, or load the weights "
                "alone, with no optimizer or with load_module_only=True"
            ) from None
        self._read_extra(saved, drivers, scheduler)
        saved.records.verify(self.rank, self._ranks)
        if optimizer is not None and drivers[0].traits.algorithm is None:
            self._read_unfused(optimizer, drivers[0])

    def _match_model(self, saved: Checkpoint, fit: Fit) -> dict[str, Located]:
        entries, modules = Entries(self._model), self.modules
        own = {plain_name(name): value for name, value in entries.flat.items()}
        weights = {plain_name(name): each for name, each in saved.tensors.items()}
        # DeepSpeed leaves out a frozen weight's codes, and not its scales, which are then stale.
        spared: set[str] = set()
        for name, weight in entries.quantised.items():
            if name not in weights:
                spared |= {part for part, _ in weight.parts(name)}
                spared |= {key for key in own if key.startswith(f"{name}.")}
        parameters = {plain_name(k): v for k, v in _quantised.parameters_of(self._model)}
        hidden = [(k, v) for k, v in parameters.items() if k not in own and k in weights]
        known = own.keys() | dict(hidden).keys()
        weights = {
            name: each
            for name, each in weights.items()
            if name not in spared and (name in known or fit != Fit.ANY)
        }
        frozen = {name for name, each in parameters.items() if not each.requires_grad} | spared
        optional = set(own) if fit == Fit.ANY else frozen
        self.external.entries, self.external.weights = modules.entries + hidden, files_of(weights)
        self._prepared.runtime.require_fit(self.external, optional, modules.open)

        present = {id(parameters[name]) for name in parameters.keys() & weights.keys()}
        absent = [k for k, v in parameters.items() if k in own and id(v) not in present]
        if absent and fit == Fit.EXACT:
            raise Error(
                f"{saved.folder} lacks frozen parameters, such as '{absent[0]}'; if it was saved "
                "with exclude_frozen_parameters, pass load_module_strict=False"
            )
        if absent and fit == Fit.TRAINABLE:
            self.notices.append(
                f"{saved.folder} lacks {len(absent)} frozen parameters, such as '{absent[0]}', "
                "which stay as the model has them"
            )
        self._match_modules(saved, weights, {name: own[name] for name in optional & modules.open})
        return weights

    def _match_modules(
        self, saved: Checkpoint, weights: dict[str, Located], otherwise: dict[str, Any]
    ) -> None:
        """The entries that modules load themselves. Those in `otherwise` may be missing."""
        module, wanted = saved.states[0]["module"] or {}, self.modules.open
        small = {plain_name(k): v for k, v in module.items() if not isinstance(v, Stored)}
        values, objects = saved.records.plain_items({k: small[k] for k in small.keys() & wanted})
        for name, maker in objects.items():
            raise Error(f"{saved.folder} has a {maker} as '{name}', and only plain data is read")
        files = self.external.weights
        values = otherwise | values | {name: files.read(name) for name in wanted & weights.keys()}
        loaded = _engine.TrainingState([])
        loaded.modules = _document.encode(values, "state_dict()")
        try:
            self.modules.take(loaded)
        except Error as error:
            raise Error(f"cannot load {saved.folder}: {error}") from None

    def _plan_optimizer(self, saved: SavedOptimizer, driver: Driver) -> None:
        algorithm, trained = driver.traits.algorithm, []
        for parameter in parameters_of(driver.optimizer):
            name = saved.name_of(parameter)
            entry = saved.entries.get(name)
            if entry is None or not (entry.tensors or parameter.requires_grad):
                continue
            kinds = [] if algorithm is None else _engine.moment_names(algorithm)
            kinds = kinds[: len(entry.tensors)]
            if algorithm is not None and set(kinds) != entry.tensors.keys():
                raise MisfitError(
                    f"is of another optimizer than {driver.plain.__name__}, with the state "
                    f"{', '.join(map(repr, entry.tensors))}"
                )
            if any(entry.tensors[kind][0].shape != parameter.shape for kind in kinds):
                raise MisfitError(f"has optimizer state of another shape for '{name}'")
            moments = [_engine.FileTensor(f"{name}/{k}", *entry.tensors[k]) for k in kinds]
            step = int(entry.values.get("step", 1)) if moments else 0
            trained.append(_engine.Trained(parameter, step, moments))
        self.external.optimizer, self.external.trained = driver.describe(), trained
        self.settings = {"param_groups": saved.settings}
        if scale := saved.loss_scale():
            self.external.loss_scale, self.external.clean_steps = scale

    def _read_unfused(self, saved: SavedOptimizer, driver: Driver) -> None:
        """As from our own checkpoints: whole at a parameter's owner, and elsewhere scalars."""
        everywhere = driver.traits.materialization == Materialization.WHOLE
        for parameter in parameters_of(driver.optimizer):
            entry = saved.entries.get(saved.name_of(parameter), Entry())
            state = {k: v.clone() if torch.is_tensor(v) else v for k, v in entry.values.items()}
            whole, files = (
                everywhere or self._prepared.runtime.owns(parameter),
                files_of(entry.tensors),
            )
            for kind, (like, _) in entry.tensors.items():
                if not whole and like.dim() > 0:
                    continue
                value = files.read(kind)
                value = value.float() if value.dtype in HALVES else value
                # Fused kernels take state to lie in memory as its parameter does.
                if value.shape == parameter.shape and value.stride() != parameter.stride():
                    value = value.new_empty_strided(value.shape, parameter.stride()).copy_(value)
                state[kind] = value
            self.states.append(state)

    def _read_extra(self, saved: Checkpoint, drivers: list[Driver], scheduler: Any) -> None:
        # At stage 3 each rank has saved its own, as each does in our checkpoints.
        same_ranks = len(saved.states) == self._ranks
        state, records = saved.states[self.rank if same_ranks else 0], Records()
        counts = {name: int(saved.states[0][name]) for name in _COUNTS}
        self.external.steps = counts["global_steps"]
        self.external.skipped_steps = counts["skipped_steps"]
        client, objects = records.plain_items({k: v for k, v in state.items() if k not in _ITS_OWN})
        plain, in_schedule = records.plain_items({"lr_scheduler": state.get("lr_scheduler")})
        records.verify()
        self.notices += [
            f"{key!r} is not loaded from {saved.folder}: it holds a {maker}, and only plain data "
            "and tensors are read"
            for key, maker in (objects | in_schedule).items()
        ]
        schedule = plain.get("lr_scheduler")
        if scheduler is not None and not (schedule or {}).keys() & scheduler.state_dict().keys():
            raise Error(
                f"{saved.folder} has no readable state of a {type(scheduler).__name__}; make the "
                "scheduler as it was then, or pass load_lr_scheduler_states=False"
            )
        optimizer = drivers[0].optimizer if drivers else getattr(scheduler, "optimizer", None)
        if optimizer is not None:
            schedule = _zero_groups.with_empty_groups(schedule, optimizer)
        self.extra = counts | {"lr_scheduler": schedule, "client_state": client}


def load(
    path: bytes,
    model: nn.Module,
    prepared: Prepared,
    drivers: list[Driver],
    fit: Fit,
    scheduler: Any,
) -> dict[str, Any]:
    """Collective. Gives the counts, `lr_scheduler` and `client_state`."""
    resumption = _Resumption(path, model, prepared)
    try:
        with expecting_its_form(os.fsdecode(path)):
            resumption.read(drivers, fit, scheduler)
    except (Error, OSError, ImportError) as error:  # Perhaps on this rank alone.
        resumption.external.problem = str(error)
    prepared.runtime.load_external(resumption.external)
    try:
        resumption.modules.finish()
        for each in drivers:
            _optimizer_state.restore(each, resumption.settings, resumption.states)
            prepared.zero_grad_calls += 1
    except Exception as error:
        raise Error(f"the model is now partly loaded, and must be loaded again: {error}") from error
    for text in resumption.notices if resumption.rank == 0 else ():
        _engine.notice(text)
    return resumption.extra
