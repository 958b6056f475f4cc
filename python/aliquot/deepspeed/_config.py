"""A DeepSpeed config, checked, and the options of `prepare` that it stands for."""

import contextlib
import functools
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from .._engine import OptionError
from .._training._adapting import is_bf16, is_fp16
from . import _file, _recipes
from ._keys import BATCH, KEYS, OLD_NAMES, SECTIONS, ZERO
from ._values import meant

AUTO = "auto"
_TIERS = {"none": None, "cpu": "host", "nvme": "disk", AUTO: AUTO}
_NAMES = [*KEYS, *SECTIONS, *OLD_NAMES]
_ADDED = (
    *("steps_per_print", "zero_allow_untested_optimizer", "fp16.auto_cast"),
    *(f"{ZERO}reduce_bucket_size", f"{ZERO}stage3_p", f"{ZERO}stage3_gather"),
)


def _switches(section: dict[str, Any]) -> list[Any]:
    """The outermost values of "enabled"."""
    if "enabled" in section:
        return [section["enabled"]]
    return [on for part in section.values() if isinstance(part, dict) for on in _switches(part)]


def _is_off(path: str, value: Any) -> bool:
    if isinstance(value, dict) and path == ZERO + "zenflow":
        return False  # It has no switch.
    if isinstance(value, dict) and (switches := _switches(value)):
        return all(each in (False, AUTO) for each in switches)
    return value in (None, False, AUTO, {})


def _is_comment(name: str) -> bool:
    return name.startswith(("_", "//", "#", "$")) or name.lower() in ("comment", "comments")


def _check_unknown(section: str, name: str) -> None:
    """DeepSpeed ignores unknown keys at the top, and refuses them in a section."""
    places = [path.rpartition(".")[::2] for path in _NAMES]
    where = f" in {section}" if section else ""
    if real := meant(name, [key for home, key in places if home == section]):
        raise OptionError(f"there is no key {name!r:.80}{where}; did you mean '{real}'?")
    for home, key in places:
        if name in (key, f"{home}.{key}" if home else key):
            belongs = f"in {home}" if home else "at the top"
            raise OptionError(f"the key '{name}'{where} belongs {belongs}")
    if section:
        raise OptionError(f"there is no key {name!r:.80}{where}")


class Config:
    """Making one raises if the config is bad. What it asks for is refused by `start`."""

    def __init__(self, source: object) -> None:
        self.name, fetched = _file.fetch(source)
        self._values: dict[str, Any] = {}
        self._spelt: dict[str, str] = {}
        self._needless: dict[str, list[str]] = {}
        self._refusals: list[str] = []
        with self._naming():
            self.written = _file.parse(fetched)
            self._take_section("", self.written)
            self._take_old_offloading()
            for kind in (_recipes.OPTIMIZER, _recipes.SCHEDULER):
                self._take_recipe(kind)
            self._check_together()

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except OptionError as error:
            raise OptionError(f"{self.name}: {error}") from None

    def _take_section(self, section: str, entries: dict[str, Any]) -> None:
        for name, value in entries.items():
            spelt = f"{section}.{name}" if section else name
            path = OLD_NAMES.get(spelt, spelt)
            if "." in name or (path not in KEYS and path not in SECTIONS):
                if path in KEYS and KEYS[path].needless:  # TRL writes some as dotted keys.
                    self._needless.setdefault(KEYS[path].needless, []).append(spelt)
                elif not _is_comment(name):
                    _check_unknown(section, name)
                    self._needless.setdefault("DeepSpeed ignores unknown keys", []).append(name)
                continue
            if self._spelt.setdefault(path, spelt) != spelt:
                raise OptionError(f"{spelt} is a duplicate of {self._spelt[path]}; keep one")
            if path == "zero_optimization" and isinstance(value, bool):
                value = {"stage": int(value)}
            if value is None:
                continue
            if path in KEYS:
                self._take_value(path, value)
            elif isinstance(value, dict):
                self._take_section(path, value)
            else:
                raise OptionError(f"{spelt} is {value!r:.80}; it must be an object, in braces")

    def _take_value(self, path: str, value: Any) -> None:
        key, spelt = KEYS[path], self._spelt[path]
        value = AUTO if value == AUTO else key.read(spelt, value)
        if key.needless:
            self._needless.setdefault(key.needless, []).append(spelt)
        elif not key.refused:
            self._values[path] = value
        elif not _is_off(path, value) and value != key.harmless:
            self._refusals.append(f"{spelt}: {key.refused}")

    def _take_old_offloading(self) -> None:
        for old, new in (("cpu_offload", "optimizer"), ("cpu_offload_param", "param")):
            if ZERO + old in self._values and f"{ZERO}offload_{new}" in self._spelt:
                raise OptionError(f"{ZERO}{old} is a duplicate of offload_{new}; keep the latter")
            if self._values.pop(ZERO + old, False) is True:
                self._values[f"{ZERO}offload_{new}.device"] = "cpu"

    def _take_recipe(self, kind: _recipes.Kind) -> None:
        section = kind.section
        name = self._values.get(f"{section}.type")
        given = self._values.pop(f"{section}.params", {})
        if not isinstance(given, dict):
            raise OptionError(f"{section}.params must be an object, in braces")
        if name is None and given:
            raise OptionError(f"{section} has params and no type")
        if name is not None:
            given = {key: value for key, value in given.items() if not _is_comment(key)}
            checked, refusals = kind.check(name, given)
            self._values |= {f"{section}.params.{key}": value for key, value in checked.items()}
            self._refusals += refusals

    def _check_together(self) -> None:
        if self.get("fp16.enabled") is True and self.get("bf16.enabled") is True:
            raise OptionError("fp16 and bf16 are both enabled; choose one")
        total, *factors = map(self._values.get, BATCH)
        share = math.prod(each for each in factors if isinstance(each, int))
        if isinstance(total, int) and total % share:
            raise OptionError(
                f"{BATCH[0]} is {total}, which is no multiple of {BATCH[1]} x {BATCH[2]} = {share}"
            )
        for part in ("offload_param", "offload_optimizer"):
            if self.get(f"{ZERO}{part}.device") == "nvme" and self._folder() is None:
                raise OptionError(f'{ZERO}{part}.device is "nvme", which needs an nvme_path')
        if self.get("torch_autocast.enabled") is True and self.autocast != "bf16":
            self._refusals.append("torch_autocast: its dtype must be bfloat16; or enable fp16")

    def get(self, path: str, default: Any = None) -> Any:
        return self._values.get(path, default)

    @property
    def autocast(self) -> str | None:
        enabled = self.get("torch_autocast.enabled") is True
        return str(self.get("torch_autocast.dtype", "")) if enabled else None

    def _folder(self) -> str | None:
        paths = (self.get(f"{ZERO}offload_{part}.nvme_path") for part in ("optimizer", "param"))
        return next(filter(None, paths), None)

    def _offloading(self, stage: Any) -> dict[str, Any]:
        # As in DeepSpeed, each section is read only at the stages that shard that state.
        everything = _TIERS[self.get(ZERO + "offload_param.device", "none")]
        everything = everything if stage in (3, AUTO) else None
        optimizer = _TIERS[self.get(ZERO + "offload_optimizer.device", "none")] if stage else None
        options = {"offload": everything}
        options["offload_optimizer"] = None if optimizer == everything else optimizer
        options["offload_dir"] = self._folder() if "disk" in options.values() else None
        return options

    def _between_hosts(self) -> dict[str, Any]:
        def above_one(key: str) -> bool:
            return isinstance(value := self.get(ZERO + key), int) and value > 1

        if above_one("mics_shard_size"):
            return {"shard_within": self.get(ZERO + "mics_shard_size")}
        parts = ("weights", "gradients")
        lossy = [part for part in parts if self.get(f"{ZERO}zero_quantized_{part}") is True]
        return {
            "host_copy": above_one("zero_hpz_partition_size") or None,
            "compress": "both" if len(lossy) == 2 else next(iter(lossy), None),
        }

    def options(self) -> dict[str, Any]:
        """With "auto" wherever that is still what decides."""
        stage = self.get(ZERO + "stage", 0)
        halves = {name: self.get(f"{name}.enabled") for name in ("bf16", "fp16")}
        otherwise = AUTO if AUTO in halves.values() else "fp32"
        tensor = self.get("tensor_parallel.autotp_size", 0)
        optional = self._offloading(stage) | (self._between_hosts() if stage == 3 else {})
        optional["tensor"] = None if tensor in (0, 1) else tensor
        return {
            "stage": stage,
            "precision": next((name for name, on in halves.items() if on is True), otherwise),
            "max_grad_norm": self.get("gradient_clipping", 1.0) or None,
        } | {name: value for name, value in optional.items() if value is not None}

    def with_fp32_layers(self, options: dict[str, Any], model: Any) -> dict[str, Any]:
        """Adds `keep_fp32` for what the config names, or else what Transformers keeps in fp32."""
        fp16 = is_fp16(options)
        if not fp16 and not is_bf16(options):
            return options
        if (patterns := self.get("data_types.keep_in_fp32_modules", AUTO)) == AUTO:
            lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * fp16]
            patterns = [
                f"^{re.escape(prefix and prefix + '.')}.*{name.replace('*', '.*')}"
                for prefix, module in model.named_modules()
                for attribute in lists
                for name in getattr(module, attribute, None) or ()
            ]
        names = [n for n, _ in model.named_parameters() if any(re.search(p, n) for p in patterns)]
        return {"keep_fp32": names} | options

    def notes(self) -> list[str]:
        # accelerate marks its configs so. Their user can do nothing about what it and TRL add.
        added = _ADDED if self.written.get("steps_per_print") == math.inf else ()
        needless = {
            why: [k for k in keys if not k.startswith(added)]
            for why, keys in self._needless.items()
        }
        notes = [f"needless, as {why}: {', '.join(keys)}" for why, keys in needless.items() if keys]
        if "gradient_clipping" not in self._values:
            notes.append("gradient_clipping is not set, and DeepSpeed's default is 1.0")
        return notes + [f"training will refuse {each}" for each in self._refusals]

    def start(self, speak: bool, optimizer: object, scheduler: object) -> None:
        """Refuses what cannot be done, and gives what is still "auto" its default.

        The caller's own optimizer and scheduler, where not None, override those sections.
        """
        own = {"optimizer": optimizer, "scheduler": scheduler}
        unused = tuple(name for name, given in own.items() if given is not None)
        if refused := "; nor with ".join(r for r in self._refusals if not r.startswith(unused)):
            raise OptionError(f"{self.name}: Aliquot cannot train with {refused}")
        self._refusals = []
        unset = [path for path, value in self._values.items() if value == AUTO]
        notes = self.notes()
        if defaults := [path for path in unset if not _recipes.must_be_given(path)]:
            notes.append(f'"auto" is taken as the default: {", ".join(defaults)}')
        for path in defaults:
            del self._values[path]
        for note in notes if speak else ():
            print(f"aliquot: {self.name}: {note}", file=sys.stderr)

    def batch_sizes(self, ranks: int, sharing: int = 1) -> tuple[int, int, int]:
        """Rows of a step, rows of a micro-batch, and a rank's micro-batches in a step."""
        total, rows, passes = map(self.get, BATCH)
        if rows and passes and total == rows * passes * ranks * sharing:
            total = None  # Transformers and accelerate count the ranks that share a batch too.
        if total is None and rows is None:
            raise OptionError(f"{self.name}: {BATCH[0]} or {BATCH[1]} must be a number")
        passes = passes or (total // (rows * ranks) if total and rows else 1)
        rows = rows or total // (passes * ranks)
        if total not in (None, rows * passes * ranks):
            raise OptionError(
                f"{self.name}: {BATCH[0]} is {total}, but {BATCH[1]} x {BATCH[2]} x data-parallel "
                f"ranks is {max(rows, 1)} x {max(passes, 1)} x {ranks}"
            )
        return rows * passes * ranks, rows, passes

    def _make(self, kind: _recipes.Kind, first: Any) -> Any:
        """Of the parameters, or of the optimizer. None if the config names none of this kind."""
        if (name := self.get(f"{kind.section}.type")) is None:
            return None
        prefix = f"{kind.section}.params."
        given = {k.removeprefix(prefix): v for k, v in self._values.items() if k.startswith(prefix)}
        with self._naming():
            return kind.make(name, first, given)

    make_optimizer = functools.partialmethod(_make, _recipes.OPTIMIZER)
    make_scheduler = functools.partialmethod(_make, _recipes.SCHEDULER)
