"""One call of an unfused optimizer's code, which sees fp32 master weights and reduced gradients."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .._core import _random_state
from .._core._batches import tensors_among
from .._core._model import Prepared
from .._engine import Error, OptimizerSpec
from ._dataflow import DataFlow, is_owned
from ._inputs import Inputs
from ._lost_gradients import LostGradients
from ._operators import METADATA, eagerly, name_of
from ._residence import Residence
from ._walk import storage_of, tensors_in

# Methods that read memory without an operator.
_RAW = frozenset(
    {"tolist", "numpy", "data_ptr", "untyped_storage", "storage", "apply_", "tensor"}
    | {"__array__", "__dlpack__", "__repr__", "__format__", "__deepcopy__", "__reduce_ex__"}
)
# Methods that clearing a gradient takes, which read no values.
_CLEARING = frozenset({"data", "detach", "detach_", "grad", "grad_fn", "zero_", "_foreach_zero_"})
_ASSIGNMENTS = ("__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
_BACKWARD = (torch.Tensor.backward, torch.autograd.backward)

_Before = Callable[[Any, str, Any, list[torch.Tensor]], None]


class Uses(TorchFunctionMode):
    """Passes to `before` each call that may need tensors' values, and has `flow` and `residence`
    bring the tensors that are about to be read as raw memory."""

    def __init__(
        self, flow: DataFlow | None, residence: Residence, before: _Before | None = None
    ) -> None:
        super().__init__()
        self._flow, self._residence, self._before = flow, residence, before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name not in METADATA:
            tensors = list(tensors_among((*args, *kwargs.values())))
            if self._before is not None:
                self._before(func, name, args, tensors)
            if name in _RAW:
                if self._flow is not None:
                    for tensor in tensors:
                        self._flow.replicate(tensor)
                self._residence.pin(tensors)
        return func(*args, **kwargs)


class Caller(Protocol):
    """What a call needs of its optimizer's driver."""

    prepared: Prepared
    flow: DataFlow | None
    residence: Residence
    inputs: Inputs
    gradients: LostGradients

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    def describe(self) -> OptimizerSpec: ...

    def settle(self) -> None: ...


class UnfusedCall:
    """For a step, the engine has materialized the parameters already. For any other method it does
    so at their first use, so that one which needs none costs nothing, and one rank may call it."""

    def __init__(self, driver: Caller, method: str, arguments: Any = ()) -> None:
        self._optimizer, self._prepared, self._flow = driver.optimizer, driver.prepared, driver.flow
        self._inputs, self._gradients = driver.inputs, driver.gradients
        self._describe, self._settle, self._arguments = driver.describe, driver.settle, arguments
        self._residence = driver.residence
        self._modes = contextlib.ExitStack()
        # Outside the modes, as opening and closing run operators too.
        self._paging = contextlib.ExitStack()
        # Undone when the call closes, and also when it raises.
        self._while_open = contextlib.ExitStack()
        self.call = f"optimizer.{method}()"
        self.is_step = method == "step"
        self.is_open = False
        self.was_opened = False
        # Whether the optimizer's code has written a parameter; known only where it is `watched`.
        self.wrote = False
        self._masters: set[int] = set()
        # By storage, why a materialized gradient must not be used.
        self._unusable: dict[int, str] = {}

    def run(self, body: Callable[[], Any], watched: bool) -> Any:
        try:
            self._paging.enter_context(self._residence.paging())
            if self.is_step:
                self._open()
            if watched or self._flow is not None or self._residence.is_offloaded:
                self._enter_modes()
            with self._modes:
                result = body()
            self._close(result)
        finally:
            self._paging.close()
            self._while_open.close()
            if self.is_open and not self.is_step:
                self._prepared.runtime.cancel_materialization()
        return result

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Inside a method: the model is the program's again."""
        self._modes.close()
        self._close(None)
        self._paging.close()
        self._settle()
        try:
            yield
        finally:
            self._paging.enter_context(self._residence.paging())
            self._enter_modes()

    def _enter_modes(self) -> None:
        self._modes.enter_context(Uses(self._flow, self._residence, self._before))
        if self._flow is not None:
            self._modes.enter_context(eagerly(self._flow))

    def _before(self, function: Any, name: str, args: Any, tensors: list[torch.Tensor]) -> None:
        if self.is_open and function in _BACKWARD:
            raise Error(
                f"{self.call} runs a backward pass while it has the master weights; run that "
                "between the optimizer's calls"
            )
        if self.is_step:
            in_place = name.endswith("_") and not name.endswith("__")
            if not self.wrote and (in_place or getattr(function, "__name__", "") in _ASSIGNMENTS):
                self.wrote = not self._masters.isdisjoint(map(storage_of, tensors_among(args[:1])))
            return
        parameters = [each for each in tensors if id(each) in self._prepared.names]
        if not self.is_open and (parameters or (self._flow and any(map(is_owned, tensors)))):
            self._open()
        if self._unusable and name not in _CLEARING:
            for storage in filter(self._unusable.__contains__, map(storage_of, tensors)):
                raise Error(f"in {self.call}, {self._unusable[storage]}")
        reads_gradients = name == "grad" and any(each.grad is not None for each in parameters)
        if reads_gradients and self._prepared.runtime.acts_at_steps():
            raise Error(
                f"{self.call} reads the gradients, but max_grad_norm, fp16 and average_every act "
                "only in step(); train this optimizer without them"
            )

    def _open(self) -> None:
        runtime = self._prepared.runtime
        if not self.is_step:
            self._gradients.before_call(self._optimizer)
            runtime.materialize(self._describe(), self.call)
        self.is_open = self.was_opened = True
        materialized = runtime.materialized_parameters()
        self._masters = set(map(storage_of, materialized))
        self._residence.begin_call(self._tensors(materialized))
        changes = self._inputs.changes(self._optimizer, tree_leaves(self._arguments))
        sent = pickle.dumps(_random_state.get()), changes, self._gradients.complaints()
        states, all_changes, complaints = zip(*self._prepared.all_gather_object(sent), strict=True)
        if any(each != changes for each in all_changes):
            places = sorted(set().union(*all_changes))
            self._inputs.require_same(self._optimizer, places, changes, self.call)
        by_name = {name: why for each in complaints for name, why in each.items()}
        self._note_unusable(materialized, by_name)
        # All ranks draw rank 0's random numbers; the engine sees to torch's generators.
        if states[0] != sent[0]:
            self._while_open.enter_context(_random_state.preserved())
            _random_state.restore(pickle.loads(states[0]))
        self._gradients.begin(materialized)
        self._while_open.callback(self._gradients.release)
        if self._flow is not None:
            self._flow.begin(materialized)

    def _tensors(self, materialized: list[torch.Tensor]) -> Iterator[torch.Tensor]:
        yield from materialized
        yield from (each.grad for each in materialized if each.grad is not None)
        yield from (each.value for each in tensors_in(self._optimizer))

    def _note_unusable(self, materialized: list[torch.Tensor], complaints: dict[str, str]) -> None:
        """A step uses all gradients. Another method is refused only when it reads one."""
        for parameter in materialized:
            why = complaints.get(self._prepared.names[id(parameter)])
            if why is None or parameter.grad is None:
                continue
            if self.is_step:
                raise Error(f"in {self.call}, {why}")
            if storage := storage_of(parameter.grad):
                self._unusable[storage] = why

    def _close(self, result: Any) -> None:
        if not self.is_open:
            return
        if self._flow is not None:
            for tensor in tensors_among(tree_leaves(result)):
                self._flow.replicate(tensor)
            self._flow.end(self._optimizer)
        self._gradients.end(self._optimizer)
        self._inputs.remember(self._optimizer)
        self._unusable = {}
        self._while_open.close()
        self.is_open = False
        if not self.is_step:
            self._prepared.runtime.write_back()
            self._gradients.after_call()
