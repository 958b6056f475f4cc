from collections.abc import Callable
from typing import Any

import torch


class EachParameter(torch.optim.Optimizer):
    """An optimizer whose update of a parameter needs that parameter alone."""

    def _update(self, weight: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        raise NotImplementedError

    def _moment(self, weight: torch.Tensor, name: str) -> torch.Tensor:
        if name not in self.state[weight]:
            self.state[weight][name] = torch.zeros_like(weight)
        moment: torch.Tensor = self.state[weight][name]
        return moment

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad, group)
        return loss
