"""Lets a model stay in DistributedDataParallel, or be put in it, while the engine does its work."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.utils import _recursive_to
from torch.nn.parallel import DistributedDataParallel

from .._engine import Error, OptionError
from ._model import local_buffers

# They give the mean, or a rounding of it.
_MEAN_HOOKS = (
    default_hooks.allreduce_hook,
    default_hooks.fp16_compress_hook,
    default_hooks.bf16_compress_hook,
)
_KEPT_ARGUMENTS = (
    *("device_ids", "output_device", "dim", "find_unused_parameters", "static_graph"),
    *("gradient_as_bucket_view", "mixed_precision"),
)
_SIGNATURE = inspect.signature(DistributedDataParallel.__init__)


def _check_hook(hook: Callable[..., Any]) -> None:
    if hook not in _MEAN_HOOKS:
        raise OptionError(
            f"DistributedDataParallel has the communication hook {hook.__qualname__}, and Aliquot "
            'reduces the gradients itself; remove it, and for 8 bits pass compress="gradients"'
        )


def _check(wrapper: Any) -> None:
    if (size := wrapper.process_group.size()) != dist.get_world_size():
        raise OptionError(
            f"DistributedDataParallel averages over {size} of {dist.get_world_size()} ranks, and "
            "Aliquot over all; give it the default process group"
        )
    if wrapper.mixed_precision is not None or wrapper._delay_all_reduce_params:
        raise OptionError(
            "DistributedDataParallel has mixed_precision= or delay_all_reduce_named_params=, "
            "whose hooks need whole gradients; remove them, and pass precision= to aliquot.prepare"
        )
    if wrapper.parameters_to_ignore & dict(wrapper.module.named_parameters()).keys():
        raise OptionError(
            "DistributedDataParallel ignores some parameters, so that they differ by rank, and "
            "Aliquot averages all; keep those in a module that is not prepared"
        )
    for hook, _ in wrapper._comm_hooks:
        _check_hook(hook)


def _keep_buffers_apart(wrapper: Any, undo: contextlib.ExitStack) -> None:
    """Those that the wrapper would not have broadcast."""
    syncs = vars(wrapper).get("forward_sync_buffers", vars(wrapper).get("broadcast_buffers"))
    for prefix, module in wrapper.module.named_modules():
        ignored = wrapper.parameters_to_ignore
        names = {n for n in module._buffers if not syncs or f"{prefix}.{n}".lstrip(".") in ignored}
        if names:
            local_buffers[module] = names
            undo.callback(local_buffers.pop, module, None)


class _PassThrough(DistributedDataParallel):
    """Has `module` and `no_sync()`, moves its inputs to `device_ids`, and does nothing else."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        nn.Module.__init__(self)
        bound = _SIGNATURE.bind(self, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        self.module, mesh = given["module"], given["device_mesh"]
        syncs = given.get("forward_sync_buffers")
        vars(self).update(
            {name: given[name] for name in _KEPT_ARGUMENTS},
            device=next(self.module.parameters()).device,
            process_group=mesh.get_group() if mesh else given["process_group"] or dist.group.WORLD,
            parameters_to_ignore=set(getattr(self.module, "_ddp_params_and_buffers_to_ignore", ())),
            require_backward_grad_sync=True,
            require_forward_param_sync=True,
            _delay_all_reduce_params=given["delay_all_reduce_named_params"],
            _comm_hooks=[],
        )
        # Torch's releases differ in its name.
        vars(self)["forward_sync_buffers"] = vars(self)["broadcast_buffers"] = (
            given["broadcast_buffers"] is not False if syncs is None else syncs
        )
        _check(self)
        _keep_buffers_apart(self, contextlib.ExitStack())

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            args, kwargs = _recursive_to((args, kwargs), self.device, False)[0]
        return self.module(*args, **kwargs)

    def register_comm_hook(self, state: object, hook: Callable[..., Any]) -> None:
        _check_hook(hook)

    def _set_static_graph(self) -> None:
        """The engine needs no such promise."""

    def join_hook(self, **kwargs: Any) -> NoReturn:
        raise Error(
            "join() cannot stand in for a rank's optimizer.step(), which updates its shard; have "
            "a rank that has run out of data go on calling optimizer.step(), with no backward pass"
        )

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.join_hook()

    def __deepcopy__(self, memo: dict[int, Any]) -> DistributedDataParallel:
        """The copy of a prepared model is a plain one, so it gets a wrapper that works."""
        return DistributedDataParallel(
            copy.deepcopy(self.module, memo),
            self.device_ids,
            process_group=self.process_group,
            init_sync=False,
        )

    def __getstate__(self) -> NoReturn:
        raise Error("a wrapper around a prepared model cannot be pickled; use its .module")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, whose names have no `module.`; or else `model`."""
    inner = getattr(model, "_orig_mod", model)
    return unwrap(inner.module) if isinstance(inner, DistributedDataParallel) else model


def idle_wrappers(model: nn.Module, undo: contextlib.ExitStack) -> Callable[[], None]:
    """Makes the wrappers in `model` pass calls through. The result frees their buckets for good."""
    wrappers: list[Any] = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
    for wrapper in wrappers:
        _check(wrapper)
        _keep_buffers_apart(wrapper, undo)
        undo.callback(setattr, wrapper, "__class__", type(wrapper))
        wrapper.__class__ = _idle_class(wrapper.__class__)

    def free_buckets() -> None:
        for wrapper in wrappers:
            if hasattr(wrapper, "reducer"):
                wrapper._remove_autograd_hooks()
                for hook in wrapper._accum_grad_hooks:
                    hook.remove()
                del wrapper.reducer, wrapper.logger

    return free_buckets


@functools.cache
def _idle_class(plain: type) -> type:
    """A subclass keeps its own methods, whose calls of `super()` then reach `_PassThrough`."""
    if issubclass(plain, _PassThrough):
        return plain
    bases = (_PassThrough,) if plain is DistributedDataParallel else (plain, _PassThrough)
    return type(plain.__name__, bases, {"__module__": plain.__module__})


@functools.cache
def idle_later_wrappers(is_prepared: Callable[[torch.Tensor], object]) -> None:
    """From now on, wrapping a prepared model gives a wrapper that passes calls through."""

    def new(cls: type, module: object = None, *_args: Any, **_kwargs: Any) -> Any:
        parameters = module.parameters() if isinstance(module, nn.Module) else ()
        prepared = {bool(is_prepared(each)) for each in parameters if each.requires_grad}
        if len(prepared) > 1:
            raise Error(
                "DistributedDataParallel was given a model of which only a part is prepared; "
                "prepare all of it, or wrap only the other part"
            )
        return object.__new__(_idle_class(cls) if True in prepared else cls)

    DistributedDataParallel.__new__ = new  # type: ignore[method-assign]
