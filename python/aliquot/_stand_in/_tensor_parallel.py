"""accelerate gives tensor-parallel ranks the same batches, and elsewhere counts them apart."""

from collections.abc import Callable
from typing import Any

from .._core._attributes import replaced


def degree(accelerator: Any) -> int:
    config = getattr(accelerator.deepspeed_plugin, "deepspeed_config", {})
    return max(1, int(config.get("tensor_parallel", {}).get("autotp_size", 1)))


def gather_for_metrics(
    plain: Callable[..., Any], accelerator: Any, *given: Any, **named: Any
) -> Any:
    """Has each row once."""
    if (tensor := degree(accelerator)) == 1:
        return plain(accelerator, *given, **named)
    import accelerate

    gather, gather_object = accelerator.gather, accelerate.accelerator.gather_object

    def of_first_ranks(all_ranks: Any) -> Any:
        return all_ranks.unflatten(0, (accelerator.num_processes, -1))[::tensor].flatten(0, 1)

    def tensors(own: Any) -> Any:
        return accelerate.utils.recursively_apply(of_first_ranks, gather(own))

    def objects(own: Any) -> Any:
        return gather_object([] if accelerator.process_index % tensor else own)

    with (
        replaced(accelerator, gather=tensors),
        replaced(accelerate.accelerator, gather_object=objects),
    ):
        return plain(accelerator, *given, **named)
