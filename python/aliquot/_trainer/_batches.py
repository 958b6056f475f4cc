"""Takes out the rows that Accelerate repeats so that a loader's last batch divides among ranks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from accelerate.data_loader import BatchSamplerShard
from accelerate.utils import find_batch_size, send_to_device, slice_tensors
from torch.utils.data import BatchSampler, IterableDataset


class Part(NamedTuple):
    """Rows of this rank's batch, and the factor for their mean loss before ranks are averaged.

    A part of weight 0 is run only because a loss may call collectives.
    """

    inputs: Any
    weight: float = 1.0


class _RememberingSampler(BatchSampler):
    """`rest` has the indices since the last whole global batch, of `rows` rows."""

    def __init__(self, plain: BatchSampler, rows: int) -> None:
        super().__init__(plain.sampler, plain.batch_size, plain.drop_last)
        self.rows = rows
        self.rest: list[int] = []

    def __iter__(self) -> Iterator[list[int]]:
        self.rest = []
        for batch in super().__iter__():
            self.rest = self.rest + batch if len(self.rest) + len(batch) < self.rows else []
            yield batch


def remember_last_rows(loader: Any) -> Any:
    """Lets `parts_of` collate parts of the last batch of a loader that Accelerate has prepared."""
    shard = getattr(loader, "batch_sampler", None)
    pads = isinstance(shard, BatchSamplerShard) and shard.even_batches and not shard.drop_last
    if shard is not None and pads and type(shard.batch_sampler) is BatchSampler:
        rows = shard.batch_size * (1 if shard.split_batches else shard.num_processes)
        shard.batch_sampler = _RememberingSampler(shard.batch_sampler, rows)
    return loader


def parts_of(
    inputs: Any, loader: Any, accelerator: Any, sharing: int, one_pass: bool
) -> list[Part]:
    """Cuts the batch that `loader` gave last. Only its last batch is ever cut.

    `sharing` ranks have each batch. Unless `one_pass`, parts have the same numbers of rows on all
    ranks, as a loss may gather them.
    """
    ranks = accelerator.num_processes // sharing
    if loader is None or not loader.end_of_dataloader:
        return [Part(inputs)]
    sampler = loader
    while sampler is not None and not isinstance(sampler, _RememberingSampler):
        sampler = getattr(sampler, "batch_sampler", None)
    if sampler:
        real, rows = len(sampler.rest), sampler.rows // ranks
    elif isinstance(loader.dataset, IterableDataset) and loader.remainder > 0:
        real, rows = loader.remainder, find_batch_size(inputs)
    else:
        return [Part(inputs)]
    if real in (0, rows * ranks):
        return [Part(inputs)]
    first = accelerator.process_index // sharing * rows

    def part(begin: int, end: int) -> Part:
        weight = (end - begin) * ranks / real if first + begin < real else 0.0
        if sampler is None:
            return Part(slice_tensors(inputs, slice(begin, end)), weight)
        items = [loader.dataset[sampler.rest[(first + row) % real]] for row in range(begin, end)]
        return Part(send_to_device(loader.collate_fn(items), accelerator.device), weight)

    if one_pass:
        return [part(0, min(rows, max(1, real - first)))]
    # The real rows end within one rank's batch; all ranks cut theirs at that place.
    cut = real % rows
    return [part(begin, end) for begin, end in ((0, cut), (cut, rows)) if begin < min(end, real)]
