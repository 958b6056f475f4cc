import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from .. import _engine
from .._core._model import find
from .._core._options import PathLike, read_path


@dataclass(frozen=True)
class Peak:
    """The most that a rank holds on its device at once, and in which layer."""

    bytes: int
    by_kind: dict[str, int]
    cause: str


def report_files(report: object, trace: object) -> _engine.ReportFiles:
    return _engine.ReportFiles(
        None if report is None else read_path("report", report),
        None if trace is None else read_path("trace", trace),
    )


@contextlib.contextmanager
def record(
    model: nn.Module, *, report: PathLike | None = None, trace: PathLike | None = None
) -> Iterator[list[Peak]]:
    """Record the memory and the timeline of the steps in the block. All ranks enter it.

    When the block ends, rank 0 writes `report`, an HTML page, and `trace`, JSON for Perfetto, and
    the list that was given has each rank's peak. If the block raises, nothing is written.
    """
    recording = _engine.Recording(find(model).runtime, report_files(report, trace))
    peaks: list[Peak] = []
    try:
        yield peaks
    except BaseException:
        recording.abandon()
        raise
    peaks.extend(Peak(*each) for each in recording.finish())
