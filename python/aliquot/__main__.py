"""The `aliquot` command."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence

from . import _engine, _plan_command

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


class _Progress:
    """On a terminal, one line that is rewritten; elsewhere, a line for each tenth."""

    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._terminal = sys.stderr.isatty()
        self._shown = 0
        self._start = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        percent = 100 * done // total
        step = 1 if self._terminal else 10
        if percent // step == self._shown // step:
            return
        self._shown = percent
        line = f"{self._verb} {percent:3}% of {_engine.format_bytes(total)}"
        line += f", {time.monotonic() - self._start:.0f} s"
        print(line, end="\r" if self._terminal else "\n", file=sys.stderr, flush=True)

    def __enter__(self) -> _Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._terminal and self._shown:
            print(file=sys.stderr)


def _merge(arguments: argparse.Namespace) -> bytes:
    with _Progress("merging") as progress:
        return _engine.merge(
            arguments.folder, arguments.out, arguments.dtype, arguments.trainable_only, progress
        )


def _verify(arguments: argparse.Namespace) -> bytes:
    with _Progress("checking") as progress:
        return _engine.verify(arguments.folder, progress)


def _path(text: str) -> bytes:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return os.fsencode(os.path.expanduser(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="aliquot", description="Plan a run with Aliquot, or work with its checkpoints."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "say what each way of training a model on a cluster would take"
    _plan_command.add_arguments(commands.add_parser("plan", help=summary, description=summary))
    for name, run, summary in (
        ("merge", _merge, "join a checkpoint's weights into one file or a Hugging Face folder"),
        ("verify", _verify, "check every byte of a checkpoint, and say what it holds"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        command.add_argument(
            "folder",
            metavar="FOLDER",
            type=_path,
            help="a checkpoint, or a folder of them, whose newest is taken",
        )
    merge = commands.choices["merge"]
    merge.add_argument("out", metavar="OUT", type=_path, help="NAME.safetensors, or a folder")
    merge.add_argument(
        "--dtype",
        type=lambda name: _DTYPES.get(name, name),
        choices=list(_DTYPES.values()),
        help="of floating-point parameters; by default that of the master weights",
    )
    merge.add_argument(
        "--trainable-only", action="store_true", help="leave out frozen parameters and buffers"
    )
    return parser


def main(command_line: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(command_line)
    # As Ctrl-C does, so that a partial file is removed.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(arguments.run(arguments).decode(errors="replace"))
    except RuntimeError as error:
        print(f"aliquot: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("aliquot: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


if __name__ == "__main__":
    sys.exit(main())
