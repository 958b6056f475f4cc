"""Finds the model's tensors in the folder that DeepSpeed's `save_checkpoint` wrote."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .. import _engine
from .._core import _text
from .._core._model import plain_name
from .._engine import Error, OptionError
from . import _pickles
from ._pickles import Piece, Stored

_MODEL = "mp_rank_00_model_states.pt"
_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_REFUSED = {
    r"layer_\d+(-model_\d+)?-model_states\.pt": "is of a pipeline",
    r".*mp_rank_(?!00_)\d+_model_states\.pt": "is of a model that was split across ranks",
    r".*expert.*_states\.pt": "is of a mixture of experts that was split across ranks",
    r"offloaded_tensors": "has its weights in NVMe swap files",
}
# Tensors whose elements are taken to lie end to end.
_Run = list[Stored]


@dataclass
class Model:
    files: _engine.WeightFiles
    trainable: set[str]
    frozen: set[str]


def _names_in(path: bytes) -> list[str]:
    try:
        return os.listdir(os.fsdecode(path))
    except OSError:
        return []


def has_safetensors(path: bytes) -> bool:
    return any(name.endswith(".safetensors") for name in _names_in(path))


def is_one(path: bytes) -> bool:
    """Whether the folder is a checkpoint of DeepSpeed's."""
    return any(name.endswith(("model_states.pt", "_optim_states.pt")) for name in _names_in(path))


def follow_latest(path: bytes) -> bytes:
    """The folder that its file `latest` names, if it has one."""
    latest = Path(os.fsdecode(path)) / "latest"
    if not os.path.isfile(latest):
        return path
    tag = _text.read(latest, limit_kib=4).strip()
    if not tag or not os.path.isdir(latest.parent / tag):
        raise OptionError(f"{latest} names the checkpoint {tag!r:.80}, which is not there")
    return os.fsencode(latest.parent / tag)


class _Found:
    """The tensors so far, and the records that they lie in."""

    def __init__(self) -> None:
        self.tensors: dict[str, tuple[torch.Tensor, list[Piece]]] = {}
        self.records: dict[bytes, set[str]] = defaultdict(set)

    def _span(self, run: _Run, first: int, count: int) -> Iterator[Piece]:
        for part in run:
            if (taken := min(count, part.numel() - first)) > 0:
                self.records[part.file].add(part.record)
                yield part.piece(first, taken)
                count -= taken
            first = max(0, first - part.numel())
        if count > 0:
            raise ValueError("the shards are smaller than the parameters")

    def add_whole(self, name: str, tensor: Stored) -> None:
        meta = torch.empty_strided(tensor.shape, tensor.strides, dtype=tensor.dtype, device="meta")
        self.tensors[name] = meta, list(self._span([tensor], 0, tensor.numel()))

    def add(self, name: str, shape: Any, spans: list[tuple[_Run, int, int]]) -> None:
        (dtype,) = {part.dtype for run, _, _ in spans for part in run}
        pieces = [piece for span in spans for piece in self._span(*span)]
        self.tensors[name] = torch.empty(shape, dtype=dtype, device="meta"), pieces

    def add_partitioned(self, name: str, shape: Any, by_rank: list[_Run], first: int) -> int:
        """A tensor as stage 3 partitions it. Returns the length of a rank's shard."""
        count = math.prod(shape)
        share = -(-count // len(by_rank))
        counts = [max(0, min(share, count - rank * share)) for rank in range(len(by_rank))]
        self.add(name, shape, [(run, first, n) for run, n in zip(by_rank, counts, strict=True)])
        return share


def _add_flat_groups(found: _Found, groups: Any, shards: list[Any]) -> None:
    """Stages 1 and 2 put a group's parameters end to end, and cut that."""
    paddings = shards[0].get("param_alignment_paddings")
    for index, shapes in enumerate(groups):
        run = [shard["single_partition_of_fp32_groups"][index] for shard in shards]
        first = 0
        for position, (name, shape) in enumerate(shapes.items()):
            found.add(name, shape, [(run, first, math.prod(shape))])
            first += math.prod(shape) + (paddings[index][position] if paddings else 0)
        if sum(map(Stored.numel, run)) - first >= 2 * len(shards):
            raise ValueError("the shards are larger than the parameters")


def _add_partitioned_groups(found: _Found, groups: Any, shards: list[Any]) -> None:
    by_rank = [shard["fp32_flat_groups"] for shard in shards]
    first = 0
    for shapes in groups:
        for name, shape in shapes.items():
            first += found.add_partitioned(name, shape, by_rank, first)
    if any(sum(map(Stored.numel, run)) != first for run in by_rank):
        raise ValueError("the shards are larger than the parameters")


def _load_shards(folder: Path, names: list[str]) -> list[Any]:
    by_rank = {int(match[1]): name for name in names if (match := _OPTIMIZER.fullmatch(name))}
    shards = {
        rank: _pickles.load(os.fsencode(folder / name))["optimizer_state_dict"]
        for rank, name in sorted(by_rank.items())
    }
    for shard in shards.values():
        count = shard["partition_count"]
        count = max(count) if isinstance(count, list) else count
        if len(shards) != count or max(shards) != count - 1:
            raise Error(
                f"{folder} was saved by {count} ranks, but has the optim_states files of ranks "
                f"{sorted(shards)}"
            )
    return list(shards.values())


def _second_names(module: dict[str, Stored], known: set[str]) -> dict[str, str]:
    """DeepSpeed's `shared_params` leaves out those of a module that is registered twice."""
    first: dict[Stored, list[str]] = defaultdict(list)
    for name in known & module.keys():
        first[module[name]].append(name)
    others = {name: first[tensor] for name, tensor in module.items() if name not in known}
    return {name: same[0] for name, same in others.items() if len(same) == 1}


def _find(folder: Path, names: list[str]) -> tuple[_Found, set[str], set[str]]:
    shards = _load_shards(folder, names)
    stage_3 = _MODEL not in names
    by_rank = [f"zero_pp_rank_{rank}_{_MODEL}" for rank in range(len(shards))]
    files = by_rank if stage_3 else [_MODEL]
    if not files:
        raise Error(f"{folder} has neither {_MODEL} nor the optim_states files with the weights")
    states = [_pickles.load(os.fsencode(folder / name)) for name in files]
    state, found = states[0], _Found()
    module, groups = state["module"] or {}, state.get("param_shapes") or []
    if groups and not shards:
        raise Error(f"{folder} lacks the optim_states files, which have the master weights")
    if shards:
        (_add_partitioned_groups if stage_3 else _add_flat_groups)(found, groups, shards)
    trainable, buffers = set(found.tensors), set(state["buffer_names"])

    frozen = state.get("frozen_param_shapes") or {}
    for name, shape in frozen.items() if stage_3 else ():
        found.add_partitioned(name, shape, [[s["frozen_param_fragments"][name]] for s in states], 0)
    module = {name: tensor for name, tensor in module.items() if isinstance(tensor, Stored)}
    tied = _second_names(module, set(found.tensors)) | (state.get("shared_params") or {})
    for name, tensor in module.items():
        if name in found.tensors or name in tied:
            continue
        if stage_3 and name not in buffers:
            raise Error(f"{folder} lacks '{name}', which was neither frozen nor in the optimizer")
        found.add_whole(name, tensor)
        if not shards and name not in buffers and name not in frozen:
            trainable.add(name)
    for name, other in tied.items():
        if other in found.tensors:
            found.tensors[name] = found.tensors[other]
            trainable |= {name} if other in trainable else set()
    return found, trainable, found.tensors.keys() - trainable - buffers


def read(path: bytes) -> Model:
    """Takes the master weights, where there are any, and verifies their checksums."""
    folder, names = Path(os.fsdecode(path)), _names_in(path)
    for pattern, why in _REFUSED.items():
        if any(re.fullmatch(pattern, name) for name in names):
            raise Error(f"Aliquot cannot read DeepSpeed's checkpoint {folder}, which {why}")
    try:
        found, trainable, frozen = _find(folder, names)
        tensors = [_engine.FileTensor(plain_name(k), *v) for k, v in found.tensors.items()]
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise Error(
            f"{folder} is not as DeepSpeed saves a checkpoint, or mixes several: {error!r:.200}"
        ) from None
    for file, records in found.records.items():
        _pickles.verify_checksums(file, records)
    files = _engine.WeightFiles(tensors)
    return Model(files, set(map(plain_name, trainable)), set(map(plain_name, frozen)))
