"""`weights=` for quantised weights, which a file may have in parts, or not yet quantised."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .. import _engine
from .._core import _quantised
from .._core._quantised import EightBits, FourBits, Quantised
from .._engine import Error, OptionError
from ._entries import Entries, decode_settings, encode_settings

_SETTINGS_BYTES = 1024
# Entries of bitsandbytes' that are the same for all weights of a kind.
_CONSTANTS = ("weight.quant_map", "weight.nested_quant_map", "weight_format")

# For each wrapper that was made under `empty_weights`: the weight that it was made of.
_origins = WeakIdKeyDictionary()


def note_replacement(old: torch.Tensor, new: torch.Tensor) -> None:
    # Another library might read a weight's numbers in a way that the tape does not see.
    known = type(new).__module__.startswith("torchao.")
    if known and _quantised.is_wrapper(new) and _engine.is_deferred(old):
        _origins[new] = old.detach()


def forget_origins(model: torch.nn.Module) -> None:
    """The tape, and the layer that watches operators for it, last as long as they do."""
    if sum(_origins.pop(each, None) is not None for each in model.parameters()):
        _engine.begin_empty_weights()
        _engine.end_empty_weights()


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor that the files have, or that is made of theirs."""

    like: torch.Tensor
    read: Callable[[], torch.Tensor]


def _is_unquantised(weight: Quantised, like: torch.Tensor) -> bool:
    shape = weight.weight.quant_state.shape if isinstance(weight, FourBits) else weight.weight.shape
    fits = like.shape in (shape, shape[::-1]) and like.is_floating_point()
    return fits and like.element_size() > 1


def _quantise(weight: Quantised, value: torch.Tensor, dtype: torch.dtype | None) -> Quantised:
    """By bitsandbytes' own code. `dtype` is the model's, which an 8-bit weight does not record."""
    own = weight.weight
    if isinstance(weight, FourBits):
        state = own.quant_state
        new = type(own)(
            value.to(state.dtype),
            blocksize=state.blocksize,
            compress_statistics=state.nested,
            quant_type=state.quant_type,
            quant_storage=own.dtype,
        )
        return FourBits(new.to(own.device))
    new = type(own)(value.to(dtype=dtype), requires_grad=False)
    return EightBits(new.to(own.device), torch.nn.Module())


class QuantisedWeights:
    """Adds to the hints of one `prepare`, and then gives the weights the settings that it read.

    Attributes:
        entries: What the engine is to find in the files besides the parts, by name.
        made: Those entries and parts that come of quantising.
        optional: Those entries that the files may lack.
    """

    def __init__(self, entries: Entries, dtype: torch.dtype | None) -> None:
        self._dtype = dtype
        self._quantised = entries.quantised
        self._read_settings: dict[str, Quantised] = {}
        self._last: tuple[str, dict[str, torch.Tensor]] = "", {}
        starts = {name.removesuffix("weight") for name in self._quantised}
        constants = {start + end for start in starts for end in _CONSTANTS} & entries.flat.keys()
        self.entries = {name: entries.flat[name].clone() for name in sorted(constants)}
        self.made: dict[str, Stored] = {}
        self.optional = set(self.entries)

    def names(self) -> set[str]:
        """All that `follow` may look for."""
        settings = (each.settings_name(name) for name, each in self._quantised.items())
        return {*self._quantised, *filter(None, settings), *self.entries}

    def follow(self, find: Callable[[str], Stored | None], is_transposed: set[str]) -> set[str]:
        """Returns the names of the weights that will be quantised as they are read."""
        quantising = set()
        for name, weight in self._quantised.items():
            key, stored = weight.settings_name(name), find(name)
            length = _SETTINGS_BYTES
            if stored and _is_unquantised(weight, stored.like):
                quantising.add(name)
                self._plan_quantising(name, stored, name in is_transposed)
            elif key and (settings := find(key)):
                length = settings.like.numel()
            if key:
                self.entries[key] = torch.zeros(length, dtype=torch.uint8)
                self._read_settings[key] = weight
                # torchao keeps them in the file's header, and has no floats among them.
                has_floats = float in map(type, weight.settings().values())
                if not isinstance(weight, FourBits) and not has_floats:
                    self.optional.add(key)
        return quantising

    def _plan_quantising(self, name: str, stored: Stored, transposed: bool) -> None:
        weight = self._quantised[name]
        likes = dict(weight.parts(name))
        if isinstance(weight, _quantised.Wrapper):
            origin = _origins.get(weight.weight)
            if origin is None or not _engine.can_recompute_from(origin, list(likes.values())):
                raise OptionError(
                    f"weights: the file has '{name}' unquantised, and Aliquot cannot repeat how "
                    f"the model's {type(weight.weight).__name__} was made; leave weights= out, and "
                    "inside aliquot.empty_weights() load the file and then quantise the model"
                )
        if key := weight.settings_name(name):
            likes[key] = torch.empty(_SETTINGS_BYTES, dtype=torch.uint8)
        shape = weight.settings().get("shape", weight.weight.shape)
        if list(stored.like.shape)[:: -1 if transposed else 1] != list(shape):
            raise OptionError(
                f"weights: '{name}' is {list(stored.like.shape)} in the file, and {list(shape)} in "
                "the model"
            )
        for part, like in likes.items():
            make = functools.partial(self._make, name, stored, transposed, part)
            self.made[part] = Stored(like, make)

    def _make(self, name: str, stored: Stored, transposed: bool, part: str) -> torch.Tensor:
        """The engine asks for one weight's parts in a row."""
        if self._last[0] != name:
            self._last = "", {}
            weight, value = self._quantised[name], stored.read()
            value = value.T if transposed else value
            own = dict(weight.parts(name))
            if isinstance(weight, _quantised.Wrapper):
                made: Quantised = weight
                parts = _engine.recompute_from(_origins[weight.weight], value, list(own.values()))
            else:
                made = _quantise(weight, value, self._dtype)
                parts = [each for _, each in made.parts(name)]
            results = dict(zip(own, parts, strict=True))
            if key := weight.settings_name(name):
                results[key] = encode_settings(made.settings(), _SETTINGS_BYTES)
            self._last = name, results
        return self._last[1][part].detach()

    def finish(self) -> None:
        """Once the engine has written `entries`."""
        self._last = "", {}
        for key, weight in self._read_settings.items():
            if self.entries[key].any():
                try:
                    weight.adopt(decode_settings(key, weight, self.entries[key]))
                except Error as error:
                    raise OptionError(f"weights: {error}") from None
