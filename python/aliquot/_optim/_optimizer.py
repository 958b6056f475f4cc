"""Makes the user's optimizer step through the engine, while it stays the same object."""

import functools
import inspect
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo
from torch.optim import Optimizer

from .._core._model import Prepared
from .._engine import Algorithm, Error, Materialization, OptionError, Options
from . import _traits
from ._custom_driver import CustomDriver
from ._drivers import HALVES, STEP_HOOKS, Driver
from ._known_drivers import FusedDriver, OwnedDriver
from ._lamb import Lamb
from ._walk import parameters_of

# Exact classes only: a subclass may step in its own way.
_ALGORITHMS: dict[type[Optimizer], Algorithm] = {
    torch.optim.SGD: Algorithm.SGD,
    torch.optim.Adam: Algorithm.ADAM,
    torch.optim.AdamW: Algorithm.ADAM,
    Lamb: Algorithm.LAMB,
}
_OVERRIDDEN = ("step", "zero_grad", "state_dict", "load_state_dict", "__reduce_ex__")


def native_algorithm(optimizer: Optimizer) -> Algorithm | None:
    """The engine's fused kernel for the optimizer, or None if its own step has to run."""
    algorithm = _ALGORITHMS.get(type(optimizer))
    if not hasattr(optimizer, "param_groups"):
        raise OptionError(
            f"{type(optimizer).__name__} has no param_groups to say what it trains; if it wraps "
            "another optimizer, prepare that one"
        )
    if _traits.replaced_step(optimizer) is not None:
        if algorithm == Algorithm.LAMB:
            raise OptionError("wrap aliquot.Lamb's step after aliquot.prepare, not before")
        return None
    dtypes = {each.dtype for each in parameters_of(optimizer) if each.requires_grad}
    known = dtypes <= {torch.float32, *HALVES}
    return algorithm if known or algorithm == Algorithm.LAMB else None


def is_sharded(settings: Options) -> bool:
    """Whether the ranks divide an optimizer's state. There must be a process group."""
    splits_model = settings.pipeline > 1 or settings.tensor > 1
    return splits_model or (settings.stage > 0 and dist.get_world_size() > 1)


def examine(optimizer: Optimizer, sharded: bool) -> _traits.StepTraits:
    """How it will be run: by a fused kernel, or else by its own step. Raises if by neither."""
    if (algorithm := native_algorithm(optimizer)) is not None:
        return _traits.StepTraits(algorithm=algorithm)
    return _traits.examine(optimizer, sharded)


class _PreparedOptimizer:
    """The last base of a prepared optimizer's class. Python lets an object change its class only
    for one with the same first base, so the `_OVERRIDDEN` methods are copied in."""

    __slots__ = ()
    _driver: Driver

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return self._driver.step(closure)

    step = Optimizer.profile_hook_step(step)
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self._driver.zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """Collective. The plain optimizer's: whole, and in fp32."""
        self._driver.prepared.follow_changes()
        self._driver.prepared.drain("optimizer.state_dict()")
        return self._driver.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective. Takes the plain optimizer's, and keeps this rank's shard."""
        self._driver.prepared.follow_changes()
        self._driver.prepared.drain("optimizer.load_state_dict()")
        self._driver.load_state_dict(state_dict)

    def __reduce_ex__(self, _protocol: Any) -> NoReturn:
        raise Error("a prepared optimizer cannot be copied or pickled; use its state_dict()")


def _refusing_plain_steps(method: Callable[..., Any]) -> Callable[..., Any]:
    """For `_init_group`, with which the step of one of torch's optimizers begins."""

    @functools.wraps(method)
    def refusing(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._driver.is_running:
            raise Error(
                "this `step` was taken before the optimizer was prepared, and knows nothing of the "
                "shards; call optimizer.step() itself"
            )
        return method(self, *args, **kwargs)

    return refusing


def _then_following(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def following(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        prepared = self._driver.prepared
        if not prepared.runtime.is_gathered():
            prepared.follow_changes()
        return result

    return following


def _with_master_weights(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def materializing(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._driver.call(name, lambda: method(self, *args, **kwargs), (args, kwargs))

    return materializing


@functools.cache
def _prepared_class(plain: Any, custom: bool) -> Any:
    members: dict[str, Any] = {"__module__": plain.__module__}
    # `type(optimizer)(parameters)` makes a plain one.
    members["__new__"] = lambda _, *args, **kwargs: plain(*args, **kwargs)
    for name in dir(plain) if custom else ():
        method = inspect.getattr_static(plain, name)
        inherited = method is inspect.getattr_static(Optimizer, name, None)
        special = name.startswith("__") and name not in ("__call__", "__enter__", "__exit__")
        if inspect.isfunction(method) and not inherited and not special:
            members[name] = _with_master_weights(name, method)
    if not custom and (first := getattr(plain, "_init_group", None)):
        members["_init_group"] = _refusing_plain_steps(first)
    members["add_param_group"] = _then_following(
        members.get("add_param_group", plain.add_param_group)
    )
    # GradScaler would leave the unscaling and the skipping to the step, which does neither.
    members["_step_supports_amp_scaling"] = property(lambda _: False, lambda _, __: None)
    members.update({name: vars(_PreparedOptimizer)[name] for name in _OVERRIDDEN})
    return type(plain.__name__, (plain, _PreparedOptimizer), members)


def _follow_scheduler(optimizer: Optimizer) -> None:
    """A scheduler that was made earlier has wrapped the plain step, to see it called."""
    if not hasattr(vars(optimizer).pop("step", None), "_wrapped_by_lr_sched"):
        return
    reference = weakref.ref(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        alive: Any = reference()
        alive._opt_called = True
        return type(alive).step(alive, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = step


def adopt(optimizer: Optimizer, prepared: Prepared, traits: _traits.StepTraits) -> None:
    """Collective."""
    custom = traits.materialization != Materialization.OWNED
    unfused: type[Driver] = CustomDriver if custom else OwnedDriver
    driver = (unfused if traits.algorithm is None else FusedDriver)(optimizer, prepared, traits)
    plain: type = type(optimizer)
    optimizer.__class__ = _prepared_class(plain, isinstance(driver, CustomDriver))
    vars(optimizer)["_driver"] = driver
    for name in STEP_HOOKS:
        vars(optimizer).setdefault(name, OrderedDict())
    _follow_scheduler(optimizer)
    driver.start()
    driver.tell_engine()
    prepared.optimizers = list(map(weakref.ref, (*beside(optimizer, prepared), optimizer)))


def beside(optimizer: Optimizer, prepared: Prepared) -> list[Optimizer]:
    """The model's optimizers that have none of this one's parameters."""
    own = set(map(id, parameters_of(optimizer)))
    return [
        each for each in prepared.live_optimizers() if own.isdisjoint(map(id, parameters_of(each)))
    ]


class _Retired:
    def __getattr__(self, _name: str) -> NoReturn:
        raise Error(
            "a later optimizer has taken this one's parameters, and the place of its state in the "
            "shards; give each parameter to one optimizer at a time"
        )


def retire(optimizer: Any) -> None:
    optimizer._driver.prepared.unfused_state_bytes.pop(optimizer._driver, None)
    vars(optimizer).update(_driver=_Retired(), state={})


def is_prepared(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, _PreparedOptimizer)


def as_list(optimizer: object) -> list[Optimizer]:
    """Reads an `optimizer` argument: one, a list of them, or None."""
    if optimizer is None:
        return []
    optimizers: list[Any] = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    # accelerate's wrapper only forwards to it, and would otherwise have to run whole.
    wrapper = getattr(sys.modules.get("accelerate.optimizer"), "AcceleratedOptimizer", ())
    optimizers = [each.optimizer if isinstance(each, wrapper) else each for each in optimizers]
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise OptionError(
                f"the optimizer is a {type(each).__name__}; it must be a torch.optim.Optimizer, "
                "a list of them, or None. A wrapper must derive from that class"
            )
    return optimizers


def is_late(optimizer: Optimizer, prepared: Prepared) -> bool:
    """Whether it trains a model that was prepared with others."""
    if is_prepared(optimizer) or not prepared.trained:
        return False
    held = {id(each) for each in parameters_of(optimizer) if each.requires_grad}
    late = (id(each) for _, each in prepared.late_parameters())
    return not (held.isdisjoint(prepared.names) and held.isdisjoint(late))


def adopt_late(optimizer: Optimizer, models: list[Prepared]) -> None:
    """Collective. `models` are those for which it `is_late`."""
    plain = type(optimizer)
    is_torchs = getattr(torch.optim, plain.__name__, None) is plain
    if len(models) > 1 or not is_torchs or _traits.replaced_step(optimizer) is not None:
        raise Error(
            f"this {plain.__name__} trains a prepared model, and was not given to aliquot.prepare; "
            "give it to that call. Only torch's own optimizers, each for one model and with its "
            "own step, can come later"
        )
    models[0].shard_again("an optimizer was made", optimizer)


def adopted_drivers(prepared: Prepared, optimizer: object) -> list[Driver]:
    """Collective. As `drivers_of`, for a call that may be a late optimizer's first."""
    for each in as_list(optimizer):
        if is_late(each, prepared):
            adopt_late(each, [prepared])
    return drivers_of(prepared, optimizer)


def drivers_of(prepared: Prepared, optimizer: object) -> list[Driver]:
    """Raises unless the `optimizer` argument was prepared with this model."""
    optimizers = as_list(optimizer)
    drivers = [each._driver for each in optimizers if isinstance(each, _PreparedOptimizer)]
    if len(drivers) < len(optimizers) or any(each.prepared is not prepared for each in drivers):
        raise Error(
            "this call needs the optimizer that was prepared with this model, or a later one that "
            "has taken a step"
        )
    return drivers
