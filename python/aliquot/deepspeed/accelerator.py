"""`get_accelerator()`, for scripts that ask it for their device."""

from typing import Any

import torch
import torch.distributed as dist

from .._training import _adapting


class _Accelerator:
    """What it does not define is that of torch's module for the device, such as `torch.cuda`."""

    def __init__(self) -> None:
        self._kind = (_adapting.accelerator() or torch.device("cpu")).type
        self._cpu = self._kind == "cpu"

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.get_device_module(self._kind), name)

    def device_name(self, device_index: int | None = None) -> str:
        return self._kind if self._cpu or device_index is None else f"{self._kind}:{device_index}"

    def current_device_name(self) -> str:
        return self.device_name(None if self._cpu else torch.accelerator.current_device_index())

    def communication_backend_name(self) -> str:
        return dist.get_default_backend_for_device(self._kind)

    def is_bf16_supported(self) -> bool:
        return self._cpu or bool(self.__getattr__("is_bf16_supported")())

    def empty_cache(self) -> None:
        if not self._cpu:
            self.__getattr__("empty_cache")()

    def manual_seed_all(self, seed: int) -> None:
        (torch.manual_seed if self._cpu else self.__getattr__("manual_seed_all"))(seed)


def get_accelerator() -> Any:
    """The kind of device that `initialize` trains on."""
    return _Accelerator()
