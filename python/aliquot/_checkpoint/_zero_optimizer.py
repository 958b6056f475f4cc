"""Finds each parameter's optimizer state in a checkpoint of DeepSpeed's.

DeepSpeed saves the state_dict of an optimizer that it has given other parameters:

    stage 0, fp32              the model's own
    stage 0, 16 bits           an fp32 copy of each, or for FusedAdam one flat copy of each group
    stages 1 and 2             a rank's part of each flat group
    stage 3                    a rank's shards, in one or more flat sub-groups of each group

From stage 1 it saves their names. At stage 0 they are known by their order, as in torch.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from .._core._model import plain_name
from .._engine import Error
from .._optim._drivers import Driver
from .._optim._traits import has_own_format
from . import _zero_groups
from ._pickles import Opaque, Stored
from ._zero_checkpoint import Checkpoint, Located
from ._zero_groups import MisfitError


@dataclass
class Entry:
    """One parameter's state."""

    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Located] = field(default_factory=dict)


def _is_array(value: object) -> bool:
    return isinstance(value, Stored) and len(value.shape) > 0


def _broadcasts(state: torch.Tensor, parameter: torch.Tensor) -> bool:
    if state.dim() != parameter.dim():
        return state.dim() == 0
    return all(own in (1, size) for own, size in zip(state.shape, parameter.shape, strict=True))


def _share_step_count(of_group: int, entries: Collection[Entry]) -> None:
    """FusedAdam steps a group by one count, which it keeps in the state of the last parameter
    alone, or in older releases in the group."""
    step = max([of_group, *(each.values.get("step", 0) for each in entries)])
    for each in entries:
        if each.tensors:
            each.values["step"] = step


def _some(names: set[str]) -> str:
    return f"'{min(names)}'" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class SavedOptimizer:
    """Raises `MisfitError` unless it is the driver's optimizer. Reads only scalars.

    Attributes:
        settings: For each of the driver's groups.
        entries: By name, for the parameters that the saved optimizer had.
        masters: By name, the master weights that `Checkpoint` could not name.
    """

    def __init__(self, saved: Checkpoint, driver: Driver) -> None:
        self._saved, self._driver = saved, driver
        self._weights = {plain_name(name): each for name, each in saved.tensors.items()}
        self._wrapper = saved.shards[0] if saved.shards else saved.states[0]["optimizer"]
        self._by_rank = self._state_dicts()
        self.settings: list[dict[str, Any]] = [{} for _ in driver.optimizer.param_groups]
        self.entries: dict[str, Entry] = {}
        self.masters: dict[str, Located] = {}

        # DeepSpeed drops the empty groups.
        own = [each for each in enumerate(driver.optimizer.param_groups) if each[1]["params"]]
        groups = self._by_rank[0]["param_groups"]
        if len(groups) != len(own):
            raise MisfitError(f"has {len(groups)} parameter groups, and the optimizer {len(own)}")
        for index, ((place, ours), theirs) in enumerate(zip(own, groups, strict=True)):
            same = self._same_on_all_ranks([each["param_groups"][index] for each in self._by_rank])
            self.settings[place] = _zero_groups.settings_for(ours, same, driver.plain.__name__)
            members = {self.name_of(each): each for each in ours["params"]}
            find = self._by_name if saved.shards else self._by_order
            found = find(index, theirs["params"], members)
            renamed = _zero_groups.state_names(same)
            for entry in found.values():
                entry.tensors = {renamed.get(k, k): v for k, v in entry.tensors.items()}
            if "step" in same and "step" not in ours:
                _share_step_count(same["step"], found.values())
            self.entries |= found

    def name_of(self, parameter: torch.Tensor) -> str:
        return plain_name(self._driver.prepared.names[id(parameter)])

    def _state_dicts(self) -> list[Any]:
        if self._wrapper is None:
            raise MisfitError("was saved with no optimizer")
        if has_own_format(self._driver.plain):
            raise MisfitError(f"cannot fill the state_dict of {self._driver.plain.__name__}'s own")
        found = [
            each.get("base_optimizer_state", each.get("optimizer_state_dict", each))
            for each in self._saved.shards or [self._wrapper]
        ]
        if isinstance(found[0], list):
            raise Error(
                f"{self._saved.folder} was saved with elastic_checkpoint, which leaves out the "
                "optimizer's settings; resume it under DeepSpeed, and save again without that"
            )
        return found

    def _same_on_all_ranks(self, by_rank: list[dict[str, Any]]) -> dict[str, Any]:
        """The values that are not arrays. An object is as the program that resumes sets it."""

        def small(values: dict[str, Any]) -> dict[str, Any]:
            kept = (each for each in values.items() if not _is_array(each[1]))
            return self._saved.records.plain_items(dict(kept))[0]

        def text(value: Any) -> str:
            return repr(value.item() if torch.is_tensor(value) else value)

        first, *others = map(small, by_rank)
        for other, key in itertools.product(others, first):
            if text(other.get(key)) != text(first[key]):
                raise MisfitError(f"has another {key!r} on each rank, so no one value is right")
        return first

    def _flat_entries(self, key: int, sizes: list[set[int]], split: Any) -> dict[str, Entry]:
        """`sizes` are those that each rank's arrays may have, and `split` takes them apart."""
        by_rank = [each["state"].get(key, {}) for each in self._by_rank]
        values = self._same_on_all_ranks(by_rank)
        entries: dict[str, Entry] = {}
        for kind in [kind for kind in by_rank[0] if kind not in values]:
            run = [each[kind] for each in by_rank]
            fits = (
                _is_array(own) and own.dtype.is_floating_point and own.numel() in allowed
                for own, allowed in zip(run, sizes, strict=True)
            )
            if not all(fits):
                raise MisfitError(f"has the state {kind!r}, which is not one float for each weight")
            for name, located in split(run).items():
                entries.setdefault(name, Entry(dict(values))).tensors[kind] = located
        if entries and (lacking := self._state_by_shape() - by_rank[0].keys()):
            raise MisfitError(
                f"has the state of flattened parameters, and {self._driver.plain.__name__} needs "
                f"{_some(lacking)}"
            )
        return entries

    def _state_by_shape(self) -> set[str]:
        """What the optimizer is known to keep, some of it perhaps only for matrices."""
        if self._driver.plain is torch.optim.Adafactor:
            return {"row_var", "col_var"}
        return {
            key for each in self._driver.traits.sample if isinstance(each, dict) for key in each
        }

    def _by_name(self, index: int, keys: list[int], members: dict[str, Any]) -> dict[str, Entry]:
        saved, found = self._saved, {}
        for key in keys:
            paddings = [(each.get("group_paddings") or {key: 0})[key] for each in saved.shards]
            masters = zip(saved.masters(key), paddings, strict=True)
            sizes = [{own.numel(), own.numel() + padding} for own, padding in masters]
            entries = self._flat_entries(key, sizes, lambda run, key=key: saved.split(key, run))
            for name in saved.states[0]["param_shapes"][key]:
                found[plain_name(name)] = entries.get(name, Entry())
        if lost := found.keys() - members.keys():
            raise MisfitError(f"has {_some(lost)} in group {index}, and the optimizer has not")
        if gained := {k for k, v in members.items() if v.requires_grad} - found.keys():
            raise MisfitError(f"lacks {_some(gained)} in group {index}, which the optimizer has")
        return found

    def _by_order(self, index: int, keys: list[int], members: dict[str, Any]) -> dict[str, Entry]:
        records, wrapper = self._saved.records, self._wrapper
        if "optimizer_state_dict" in wrapper:
            members = {name: each for name, each in members.items() if each.requires_grad}
        other = MisfitError(
            f"has other parameters in group {index} than the optimizer, or in another order"
        )
        if "fp32_groups_flat" in wrapper:
            flat = wrapper["fp32_groups_flat"][index]
            shapes = {name: each.shape for name, each in members.items()}
            if flat.numel() != sum(each.numel() for each in members.values()):
                raise other
            masters = records.end_to_end(shapes, [flat])
            entries = self._flat_entries(
                keys[0], [{flat.numel()}], lambda run: records.end_to_end(shapes, run)
            )
        else:
            if len(keys) != len(members):
                raise other
            copies = wrapper["fp32_groups"][index] if "fp32_groups" in wrapper else ()
            masters = dict(zip(members, map(records.whole, copies), strict=False))
            entries = dict(zip(members, map(self._whole_entry, keys), strict=True))
            # Torch's optimizers keep values for each element, or for each row or column.
            known = not self._driver.traits.sample
            for name, entry in entries.items() if known else ():
                if not all(_broadcasts(like, members[name]) for like, _ in entry.tensors.values()):
                    raise other
        if not all(self._rounds_to_weight(*each) for each in masters.items()):
            raise other
        self.masters |= masters
        return {name: entries.get(name, Entry()) for name in members}

    def _whole_entry(self, key: int) -> Entry:
        state = self._by_rank[0]["state"].get(key, {})
        # A scalar parameter's moments are scalars.
        large = {k: v for k, v in state.items() if isinstance(v, Stored) and k != "step"}
        values, objects = self._saved.records.plain_items(
            {k: v for k, v in state.items() if k not in large}
        )
        for kind, maker in objects.items():
            raise MisfitError(f"has a {maker} as the state {kind!r}, and only plain data is read")
        tensors = {kind: self._saved.records.whole(each) for kind, each in large.items()}
        return Entry(values, tensors)

    def _rounds_to_weight(self, name: str, master: Located) -> bool:
        """By its first elements, which tells parameters of one shape apart."""
        saved = self._weights.get(name)
        if saved is None or saved[0].shape != master[0].shape:
            return False
        if saved[0].stride() != master[0].stride():
            return True
        first, weight = (_first_elements(each) for each in (master, saved))
        return torch.allclose(first.to(weight.dtype), weight, 0, 0, equal_nan=True)

    def loss_scale(self) -> tuple[float, int] | None:
        """If it was dynamic: the scale, and the steps since it last changed."""
        scaler = self._wrapper.get("loss_scaler")
        state = scaler.state if isinstance(scaler, Opaque) else self._wrapper
        if not self._wrapper.get("dynamic_loss_scale") or not state["cur_scale"] > 0:
            return None
        clean = state["cur_iter"] - state["last_overflow_iter"] - 1
        return float(state["cur_scale"]), int(clean % state["scale_window"])


def _first_elements(located: Located, most: int = 64) -> torch.Tensor:
    like, pieces = located
    if not pieces:
        return torch.empty(0, dtype=like.dtype)
    file, begin, end = pieces[0]
    return Stored(file, "", begin, end, like.dtype, (min(most, like.numel()),), (1,)).read()
