"""Finds the model's tensors in the folder that DeepSpeed's `save_checkpoint` wrote."""

import contextlib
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
Located = tuple[torch.Tensor, list[Piece]]
"""A meta tensor, and where the bytes of the real one lie."""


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


def to_resume(path: bytes) -> bytes | None:
    """DeepSpeed's checkpoint that `path` is or names. Any of ours in the folder is later."""
    with contextlib.suppress(Error):  # Loading it as one of ours then says what is wrong.
        if is_one(tag := follow_latest(path)) and not _engine.is_checkpoint(path):
            return tag
    return None


class Records:
    """Locates tensors, and notes the members of the archives that they lie in."""

    def __init__(self) -> None:
        self._used: set[tuple[bytes, str]] = set()

    def _span(self, run: _Run, first: int, count: int) -> Iterator[Piece]:
        for part in run:
            if (taken := min(count, part.numel() - first)) > 0:
                self._used.add((part.file, part.record))
                yield part.piece(first, taken)
                count -= taken
            first = max(0, first - part.numel())
        if count > 0:
            raise ValueError("the shards are smaller than the parameters")

    def whole(self, tensor: Stored) -> Located:
        meta = torch.empty_strided(tensor.shape, tensor.strides, dtype=tensor.dtype, device="meta")
        return meta, list(self._span([tensor], 0, tensor.numel()))

    def _joined(self, shape: Any, spans: list[tuple[_Run, int, int]]) -> Located:
        (dtype,) = {part.dtype for run, _, _ in spans for part in run}
        pieces = [piece for span in spans for piece in self._span(*span)]
        return torch.empty(shape, dtype=dtype, device="meta"), pieces

    def end_to_end(self, shapes: Any, run: _Run, gaps: Any = None) -> dict[str, Located]:
        """Up to stage 2, a group's parameters lie end to end, and the ranks have a part each."""
        found, first = {}, 0
        for position, (name, shape) in enumerate(shapes.items()):
            found[name] = self._joined(shape, [(run, first, math.prod(shape))])
            first += math.prod(shape) + (gaps[position] if gaps else 0)
        if sum(map(Stored.numel, run)) - first >= 2 * len(run):
            raise ValueError("the shards are larger than the parameters")
        return found

    def partitioned(self, shapes: Any, by_rank: _Run) -> dict[str, Located]:
        """At stage 3, each rank has its shard of every parameter, end to end."""
        found, first = {}, 0
        for name, shape in shapes.items():
            count = math.prod(shape)
            share = -(-count // len(by_rank))
            counts = (max(0, min(share, count - rank * share)) for rank in range(len(by_rank)))
            spans = [([own], first, n) for own, n in zip(by_rank, counts, strict=True)]
            found[name] = self._joined(shape, spans)
            first += share
        if any(own.numel() != first for own in by_rank):
            raise ValueError("the shards are larger than the parameters")
        return found

    def _read(self, tensor: Stored) -> torch.Tensor:
        self._used.add((tensor.file, tensor.record))
        return tensor.read()

    def plain_items(self, values: dict[Any, Any]) -> tuple[dict[Any, Any], dict[Any, str]]:
        """The items that are plain data, with their tensors read, and for each of the others the
        class of an object in it."""
        plain, objects = {}, {}
        for key, value in values.items():
            try:
                plain[key] = _pickles.to_plain(value, self._read)
            except _pickles.NotPlainError as error:
                objects[key] = str(error)
        return plain, objects

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Verifies a rank's share of the checksums. All ranks must have used the same tensors."""
        by_file = defaultdict(set)
        for file, record in self._used:
            by_file[file].add(record)
        # Rotated by file, so that each rank gets some of the few large records that each has.
        for turn, (file, records) in enumerate(sorted(by_file.items())):
            if own := sorted(records)[(rank - turn) % ranks :: ranks]:
                _pickles.verify_checksums(file, set(own))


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


@contextlib.contextmanager
def expecting_its_form(folder: object) -> Iterator[None]:
    """Around code that takes the files to hold what DeepSpeed puts there."""
    try:
        yield
    except Error:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise Error(
            f"{folder} is not as DeepSpeed saves a checkpoint, or mixes several: {error!r:.200}"
        ) from None


class Checkpoint:
    """Reads the pickles alone. Make and use it under `expecting_its_form`.

    Attributes:
        states: The model_states files: one, or at stage 3 one for each rank.
        shards: The ZeRO optimizer's state_dict of each rank. Empty at stage 0.
        tensors: The model's, by name, with the master weights where those are saved by name.
    """

    def __init__(self, path: bytes) -> None:
        self.folder, names = Path(os.fsdecode(path)), _names_in(path)
        for pattern, why in _REFUSED.items():
            if any(re.fullmatch(pattern, name) for name in names):
                raise Error(
                    f"Aliquot cannot read DeepSpeed's checkpoint {self.folder}, which {why}"
                )
        self.shards = _load_shards(self.folder, names)
        self.stage_3 = _MODEL not in names
        by_rank = [f"zero_pp_rank_{rank}_{_MODEL}" for rank in range(len(self.shards))]
        if not (files := by_rank if self.stage_3 else [_MODEL]):
            raise Error(
                f"{self.folder} has neither {_MODEL} nor the optim_states files with the weights"
            )
        self.states = [_pickles.load(os.fsencode(self.folder / name)) for name in files]
        self.records = Records()
        self.tensors: dict[str, Located] = {}
        self._find_masters()
        self.trainable = set(self.tensors)
        self._find_the_rest()

    def masters(self, index: int) -> _Run:
        """Each rank's part of a flat buffer, which is a group, or at stage 3 a sub-group."""
        key = "fp32_flat_groups" if self.stage_3 else "single_partition_of_fp32_groups"
        return [shard[key][index] for shard in self.shards]

    def split(self, index: int, by_rank: _Run) -> dict[str, Located]:
        """By parameter, the values of a buffer that is laid out as `masters(index)` is."""
        shapes = self.states[0]["param_shapes"][index]
        if self.stage_3:
            return self.records.partitioned(shapes, by_rank)
        gaps = self.shards[0].get("param_alignment_paddings")
        return self.records.end_to_end(shapes, by_rank, gaps[index] if gaps else None)

    def _find_masters(self) -> None:
        buffers = self.states[0].get("param_shapes") or []
        if buffers and not self.shards:
            raise Error(
                f"{self.folder} lacks the optim_states files, which have the master weights"
            )
        for index in range(len(buffers)):
            self.tensors |= self.split(index, self.masters(index))

    def _find_the_rest(self) -> None:
        state, tensors = self.states[0], self.tensors
        buffers, frozen = set(state["buffer_names"]), state.get("frozen_param_shapes")
        for name, shape in frozen.items() if frozen and self.stage_3 else ():
            by_rank = [each["frozen_param_fragments"][name] for each in self.states]
            tensors |= self.records.partitioned({name: shape}, by_rank)
        module = {k: v for k, v in (state["module"] or {}).items() if isinstance(v, Stored)}
        tied = _second_names(module, set(tensors)) | (state.get("shared_params") or {})
        for name, tensor in module.items():
            if name in tensors or (name in tied and (self.stage_3 or tied[name] in module)):
                continue
            if self.stage_3 and name not in buffers and tensor.shape == (0,):
                if frozen is None:  # With exclude_frozen_parameters, second names are left in.
                    continue
                raise Error(
                    f"{self.folder} lacks '{name}', which was neither frozen nor in the optimizer"
                )
            tensors[name] = self.records.whole(tensor)
            if not self.shards and name not in buffers and name not in (frozen or ()):
                self.trainable.add(name)
        for name, other in tied.items():
            if other in tensors:
                tensors[name] = tensors[other]
                self.trainable |= {name} if other in self.trainable else set()
        self.frozen = tensors.keys() - self.trainable - buffers


def files_of(tensors: dict[str, Located]) -> _engine.WeightFiles:
    return _engine.WeightFiles([_engine.FileTensor(plain_name(k), *v) for k, v in tensors.items()])


def read(path: bytes) -> Model:
    """Takes the master weights, where there are any, and verifies their checksums."""
    with expecting_its_form(os.fsdecode(path)):
        saved = Checkpoint(path)
        files = files_of(saved.tensors)
    saved.records.verify()
    return Model(files, set(map(plain_name, saved.trainable)), set(map(plain_name, saved.frozen)))
