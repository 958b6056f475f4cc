"""What the modes that watch an optimizer need to know of an operator's call."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Methods that read no values, and say the same of a parameter and of its master weight.
METADATA = frozenset(
    {"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "stride", "__len__"}
    | {"device", "is_cpu", "is_cuda", "layout", "is_sparse", "is_complex", "is_floating_point"}
    | {"requires_grad", "requires_grad_", "is_leaf", "retains_grad", "__hash__"}
)
_OVER_LISTS = re.compile("_foreach_|_fused_(adam|sgd|adagrad)")


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name in ("__get__", "__set__") else name


@contextlib.contextmanager
def eagerly(mode: TorchDispatchMode) -> Iterator[None]:
    """Under a dispatch mode, a function compiled with fullgraph=True would raise."""
    with torch.compiler.set_stance("force_eager"), mode:
        yield


def is_composite(op: Any) -> bool:
    """inference_mode does not decompose such an operator, and its schema hides its copies."""
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


@functools.cache
def written_places(op: Any) -> tuple[tuple[int, str], ...]:
    """The positions and names of the arguments that the operator writes."""
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def written_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [args[at] if at < len(args) else kwargs.get(name) for at, name in written_places(op)]


def is_over_lists(op: Any) -> bool:
    """Whether it treats each place in its lists of tensors apart from the others."""
    return bool(_OVER_LISTS.match(op.__name__)) and len(op._schema.returns) <= 1


def one_at_a_time(
    run: Callable[[Any, Any, dict[str, Any]], Any], op: Any, args: Any, kwargs: dict[str, Any]
) -> Any:
    """For an operator that `is_over_lists`: calls `run` with lists of one."""

    def member(position: int, index: int) -> Any:
        value = args[position]
        listed = op._schema.arguments[position].name == "scalars"
        return value[index : index + 1] if listed or isinstance(value, list | tuple) else value

    count = next(len(each) for each in args if isinstance(each, list | tuple))
    results = [
        run(op, [member(position, index) for position in range(len(args))], kwargs)
        for index in range(count)
    ]
    return [each[0] for each in results] if op._schema.returns else None
