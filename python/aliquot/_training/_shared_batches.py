"""Consecutive ranks that share each batch, in libraries that count every rank apart."""

from collections.abc import Callable, Mapping
from typing import Any

from .._core._attributes import replaced
from .._core._options import read_options
from .._engine import OptionError


def context_in(options: Mapping[str, Any], ranks: int) -> int:
    """How many of a job's `ranks` share each sample under these options of `prepare`."""
    context = read_options({"context": options.get("context")}).context
    if ranks % context:
        raise OptionError(f"context={context} does not divide the job's {ranks} ranks")
    return context


def refuse_generating(trainer: Any, option: str) -> None:
    if hasattr(trainer.args, "num_generations"):
        raise OptionError(
            f"{option} needs ranks to share each batch, and this trainer has each rank generate "
            "its own; remove it, and use --stage 3 or --memory"
        )


def gather_each_row_once(
    sharing: int, accelerator: Any, plain: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    """Calls `plain`, which is accelerate's `gather_for_metrics`."""
    if sharing == 1:
        return plain(*given, **named)
    import accelerate

    gather, gather_object = accelerator.gather, accelerate.accelerator.gather_object

    def of_first_ranks(all_ranks: Any) -> Any:
        return all_ranks.unflatten(0, (accelerator.num_processes, -1))[::sharing].flatten(0, 1)

    def tensors(own: Any) -> Any:
        return accelerate.utils.recursively_apply(of_first_ranks, gather(own))

    def objects(own: Any) -> Any:
        return gather_object([] if accelerator.process_index % sharing else own)

    with (
        replaced(accelerator, gather=tensors),
        replaced(accelerate.accelerator, gather_object=objects),
    ):
        return plain(*given, **named)


def prepare_loader(
    sharing: int, accelerator: Any, plain: Callable[..., Any], loader: Any, *more: Any, **named: Any
) -> Any:
    """Calls `plain`, which is accelerate's `prepare_data_loader`."""
    import accelerate

    inner, part = accelerate.accelerator.prepare_data_loader, accelerator.process_index // sharing
    # A Trainer seeds a loader's workers by their rank, and a collator may be random.
    if "rank" in (seeding := getattr(getattr(loader, "worker_init_fn", None), "keywords", {})):
        seeding["rank"] = part
    own = {"num_processes": accelerator.num_processes // sharing, "process_index": part}

    def by_parts(*given: Any, **settings: Any) -> Any:
        return inner(*given, **settings | own | {"dispatch_batches": False})

    with replaced(accelerate.accelerator, prepare_data_loader=by_parts):
        return plain(loader, *more, **named)
