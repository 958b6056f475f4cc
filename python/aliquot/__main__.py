"""The `aliquot` command."""

import argparse
import contextlib
import importlib.metadata
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch.distributed as dist

from . import _engine
from ._built_with import ENGINES
from ._checkpoint import _zero_checkpoint
from ._cli import _plan_command, _run_command
from ._pick_engine import TORCH
from .deepspeed._config import Config

_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


@contextlib.contextmanager
def _progress(verb: str) -> Iterator[Callable[[int, int], None]]:
    """On a terminal, one line that is rewritten; elsewhere, a line for each tenth."""
    terminal, start, printed = sys.stderr.isatty(), time.monotonic(), 0

    def report(done: int, total: int) -> None:
        nonlocal printed
        percent, step = 100 * done // total, 1 if terminal else 10
        if percent // step != printed // step:
            printed, seconds = percent, time.monotonic() - start
            line = f"{verb} {percent:3}% of {_engine.format_bytes(total)}, {seconds:.0f} s"
            print(line, end="\r" if terminal else "\n", file=sys.stderr, flush=True)

    try:
        yield report
    finally:
        if terminal and printed:
            print(file=sys.stderr)


def _merge(given: argparse.Namespace) -> bytes:
    folder = _zero_checkpoint.follow_latest(given.folder)
    with _progress("merging") as progress:
        how = _engine.MergeOptions(given.out, given.dtype, given.trainable_only, progress)
        if not _zero_checkpoint.is_one(folder):
            return _engine.merge(folder, how)
        model = _zero_checkpoint.read(folder)
        return _engine.merge_external(folder, model.files, model.trainable, model.frozen, how)


def _verify(arguments: argparse.Namespace) -> bytes:
    with _progress("checking") as progress:
        return _engine.verify(_zero_checkpoint.follow_latest(arguments.folder), progress)


def _config(arguments: argparse.Namespace) -> bytes:
    config = Config(arguments.file)
    for note in config.notes():
        print(f"aliquot: {note}", file=sys.stderr)
    return json.dumps(config.options()).encode()


def _version() -> str:
    backends = ["shared memory", *filter(dist.is_backend_available, ("gloo", "nccl"))]
    return (
        f"aliquot {importlib.metadata.version('aliquot')}\n"
        f"built against: torch {TORCH}\n"
        f"runs on: torch {', '.join(ENGINES)}\n"
        f"vector instructions: {_engine.kernels_name()}\n"
        f"CUDA kernels: {'built' if _engine.built_with_cuda() else 'not built'}\n"
        f"back ends: {', '.join(backends)}"
    )


def _path(text: str) -> bytes:
    if not text:
        raise argparse.ArgumentTypeError("it is empty")
    return os.fsencode(os.path.expanduser(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="aliquot",
        description="Plan or start a run with Aliquot, or work with its checkpoints.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    summary = "say what each way of training a model on a cluster would take"
    _plan_command.add_arguments(commands.add_parser("plan", help=summary, description=summary))
    summary = "start a script's ranks, with the flags of the deepspeed command"
    _run_command.add_arguments(
        commands.add_parser("run", help=summary, description=summary, allow_abbrev=False)
    )
    summary = "check a DeepSpeed config, and print the options of prepare that it stands for"
    config = commands.add_parser("config", help=summary, description=summary)
    config.set_defaults(run=_config)
    config.add_argument("file", metavar="FILE", type=_path, help="such as ds_config.json")
    for name, run, summary in (
        ("merge", _merge, "join a checkpoint's weights into one file or a Hugging Face folder"),
        ("verify", _verify, "check every byte of a checkpoint, and say what it holds"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        newest = "a checkpoint, or a folder of them, whose newest is taken"
        command.add_argument("folder", metavar="FOLDER", type=_path, help=newest)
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
        if isinstance(result := arguments.run(arguments), int):
            return result
        print(result.decode(errors="replace"))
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
