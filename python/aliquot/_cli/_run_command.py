"""`aliquot run`: takes DeepSpeed's launch flags, and hands over to torchrun on each host."""

import argparse
import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .._core import _launch_options, _text
from .._engine import OptionError
from .._training import _adapting
from . import _accelerate_file, _hostfile, _option_flags, _run_signals
from ._hostfile import MOST_KIB, MOST_SLOTS, Slots

_DEFAULT_HOSTFILE = "/job/hostfile"
_LOCAL = "localhost"
_PASSED_ON = (
    "NCCL_",
    "GLOO_",
    "UCX_",
    "PYTHON",
    "OMP_NUM_THREADS",
    "DS_ACCELERATOR",
    "ACCELERATE_",
    _launch_options.VARIABLE,
)
_STAND_IN = str(Path(__file__).parents[1] / "_stand_in" / "site")
_CORES = "the ranks divide the cores that this command may use, which taskset chooses"
_NEEDLESS = {
    "no_ssh_check": "ssh reports its own failure",
    "bind_cores_to_rank": _CORES,
    "bind_core_list": _CORES,
}
_ELASTIC = "start the script with torchrun, which has restarts"
_REFUSED = {
    "autotuning": "choose a layout with aliquot plan, or give --memory",
    **dict.fromkeys(("elastic_training", "min_elastic_nodes", "max_elastic_nodes"), _ELASTIC),
}


def _whole(least: int, most: int) -> Any:
    def number(text: str) -> int:
        if int(text) != -1 and not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"it must be from {least} to {most}")
        return int(text)

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(*names: str, **settings: Any) -> None:
        dashed = [name.replace("_", "-") for name in names if "_" in name]
        parser.add_argument(*names, *dashed, **settings)

    parser.set_defaults(run=run)
    parser.usage = "%(prog)s [FLAGS] SCRIPT [ARGUMENTS]"
    count: dict[str, Any] = {"type": _whole(1, MOST_SLOTS), "default": -1, "metavar": "N"}
    flag: dict[str, Any] = {"action": "store_true"}
    add("--num_gpus", "--num_accelerators", **count, help="ranks a host; by default one a GPU")
    _accelerate_file.add_arguments(add)
    add("--num_nodes", "--num_machines", **count, help="how many of the hostfile's hosts to use")
    add("-H", "--hostfile", help=f"lines like 'worker-0 slots=8'; by default {_DEFAULT_HOSTFILE}")
    add("-i", "--include", default="", help="hosts and slots, like worker-0@worker-1:0,2")
    add("-e", "--exclude", default="", help="as --include, to leave out")
    add(
        "--master_addr",
        "--main_process_ip",
        default="",
        help="of the first host; by default its name",
    )
    add(
        "--master_port",
        "--main_process_port",
        type=_whole(1, 65535),
        default=-1,
        help="29500, or on one host a free one",
    )
    add("-m", "--module", **flag, help="SCRIPT is a module, as for python -m")
    add("--no_python", **flag, help="SCRIPT is a program")
    add("--no_local_rank", **flag, help="do not give the script --local_rank=N")
    add("--no_ssh", **flag, help="start only this host's ranks; each host runs this command")
    add(
        "--node_rank",
        "--machine_rank",
        type=_whole(0, MOST_SLOTS),
        default=-1,
        help="with --no_ssh: which host",
    )
    add("--ssh_port", type=_whole(1, 65535), default=-1, help="of the other hosts")
    add("--force_multi", **flag, help="use ssh even for one host")
    add("--enable_each_rank_log", metavar="FOLDER", help="also write each rank's output there")
    add("--save_pid", **flag, help="write this process's id to /tmp/ID.deepspeed while it runs")
    add("--launcher_args", default="", help="more arguments for ssh")
    add("--venv_script", help="a shell script that the other hosts source first")
    for needless in _NEEDLESS:
        add(f"--{needless}", **flag if needless != "bind_core_list" else {}, help=argparse.SUPPRESS)
    for refused in _REFUSED:
        add(f"--{refused}", **flag if refused == "elastic_training" else {}, help=argparse.SUPPRESS)
    _option_flags.add_arguments(parser)
    add("--launcher", default="pdsh", help=argparse.SUPPRESS)
    add("--signals_on_stdin", **flag, help=argparse.SUPPRESS)
    add("--log_level", help=argparse.SUPPRESS)
    add("-q", "--quiet", **flag, help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _visible_devices() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them. Empty on a CPU."""
    count = 0 if _adapting.accelerator() is None else torch.accelerator.device_count()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (named.split(",") if named else list(map(str, range(count))))[:count]


def _slots_here(flags: argparse.Namespace) -> list[int]:
    devices = len(_visible_devices())
    if devices and flags.num_gpus > devices:
        raise OptionError(f"--num_gpus is {flags.num_gpus}, but this host shows {devices}")
    # A CPU has as many slots as are asked for.
    return list(range(devices or (MOST_SLOTS if ":" in flags.include else max(flags.num_gpus, 1))))


def _hosts(flags: argparse.Namespace) -> tuple[Slots, bool]:
    """The job's slots, and whether a hostfile names them."""
    path = flags.hostfile
    if path is None and os.path.isfile(_DEFAULT_HOSTFILE):
        path = _DEFAULT_HOSTFILE
    if not path and flags.num_nodes > 1 and not flags.no_ssh:
        raise OptionError(
            "--num_nodes needs a --hostfile, or --no_ssh and this command on each host"
        )
    if path and (flags.include or flags.exclude) and max(flags.num_nodes, flags.num_gpus) > 0:
        raise OptionError("give --num_nodes and --num_gpus, or --include or --exclude; not both")
    hosts = _hostfile.read(path) if path else {_LOCAL: _slots_here(flags)}
    hosts = _hostfile.choose(hosts, flags.include, flags.exclude)
    if path and flags.num_nodes > len(hosts):
        raise OptionError(f"--num_nodes is {flags.num_nodes}, but {path} has {len(hosts)}")
    if flags.num_nodes > 0:
        hosts = dict(list(hosts.items())[: flags.num_nodes])
    for host, slots in hosts.items() if flags.num_gpus > 0 else ():
        if flags.num_gpus > len(slots):
            raise OptionError(f"--num_gpus is {flags.num_gpus}, but {host} has {len(slots)} slots")
        hosts[host] = slots[: flags.num_gpus]
    return hosts, bool(path)


def _settings_files() -> dict[str, str]:
    """The NAME=value lines of .deepspeed_env, in the home folder and in this one."""
    settings = {}
    for folder in (Path.home(), Path()):
        path = folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env")
        lines = _text.read(path, MOST_KIB).splitlines() if path.is_file() else []
        for line in filter(None, map(str.strip, lines)):
            name, equals, value = line.removeprefix("export ").partition("=")
            if equals and name.strip().isidentifier() and "\0" not in value:
                quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
                expand = str if quoted and value[0] == "'" else os.path.expandvars
                settings[name.strip()] = expand(value[1:-1] if quoted else value)
            elif not line.startswith("#"):
                raise OptionError(f"{path}: {line!r:.80} must be like NAME=value")
    return settings


def _share_this_host(slots: list[int]) -> None:
    if devices := _visible_devices():
        if slots[-1] >= len(devices):
            raise OptionError(f"slot {slots[-1]} is asked for, but this host shows {len(devices)}")
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices[slot] for slot in slots)
    # Beside a GPU too: torchrun would leave an offloaded update one thread.
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // len(slots))))


def _run_here(flags: argparse.Namespace, slots: list[int], node: int, nodes: int) -> int:
    # Here, so that the other commands need not load torchrun.
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    script, *arguments = flags.command
    if not flags.module and not flags.no_python and not os.path.exists(script):
        raise OptionError(f"there is no script {script}")
    if flags.no_python and not shutil.which(script):
        raise OptionError(f"cannot start {script}: there is no such program")
    _share_this_host(slots)
    os.environ.update(LOCAL_SIZE=str(len(slots)), CROSS_RANK=str(node), CROSS_SIZE=str(nodes))
    path = [_STAND_IN, *filter(None, os.environ.get("PYTHONPATH", "").split(":"))]
    os.environ["PYTHONPATH"] = ":".join(dict.fromkeys(path))
    where = [f"--nnodes={nodes}", f"--node-rank={node}", f"--master-addr={flags.master_addr}"]
    where += [f"--master-port={flags.master_port if flags.master_port > 0 else 29500}"]
    if nodes == 1 and flags.master_port < 0:
        where = ["--standalone", "--local-addr=127.0.0.1"]
    if flags.enable_each_rank_log not in (None, "None"):
        where += [f"--log-dir={flags.enable_each_rank_log}", "--tee=3"]
    parsed = torchrun.parse_args([*where, f"--nproc-per-node={len(slots)}", "script"])
    python = [os.environ.get("PYTHON_EXEC", sys.executable), "-u", *["-m"] * flags.module]
    parsed.no_python = True
    parsed.training_script, *words = _run_signals.tied(
        [script] if flags.no_python else [*python, script]
    )
    # torchrun takes each argument as a string.Template.
    parsed.training_script_args = [each.replace("$", "$$") for each in words]
    parsed.training_script_args += [] if flags.no_local_rank else ["--local_rank=${local_rank}"]
    parsed.training_script_args += [each.replace("$", "$$") for each in arguments]
    parsed.signals_to_handle = ",".join(number.name for number in _run_signals.ENDING)
    try:
        with _run_signals.passing_to_ranks(with_children=flags.no_python):
            if flags.signals_on_stdin:
                _run_signals.take_from_stdin()
            torchrun.run(parsed)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        code = failure.exitcode
        how = f"exited with {code}" if code > 0 else f"was killed by {failure.signal_name()}"
        print(f"aliquot: rank {rank} {how}", file=sys.stderr)
        return code if code > 0 else 128 - code
    except SignalException as error:
        return 128 + error.sigval
    except OSError as error:
        raise OptionError(f"cannot start {script}: {error}") from None
    return 0


def _remote_command(flags: argparse.Namespace, hosts: Slots, node: int, env: dict[str, str]) -> str:
    slots = ",".join(map(str, list(hosts.values())[node]))
    words = ["env", *(f"{name}={value}" for name, value in env.items()), sys.executable]
    words += ["-m", "aliquot", "run", "--no_ssh", "--hostfile=", f"--include={_LOCAL}:{slots}"]
    words += ["--signals_on_stdin", f"--node_rank={node}", f"--num_nodes={len(hosts)}"]
    words += [f"--master_addr={flags.master_addr}", f"--master_port={flags.master_port}"]
    words += [f"--{name}" for name in ("module", "no_python", "no_local_rank") if vars(flags)[name]]
    if flags.enable_each_rank_log:
        words += [f"--enable_each_rank_log={flags.enable_each_rank_log}"]
    first = f". {shlex.quote(os.path.abspath(flags.venv_script))} && " if flags.venv_script else ""
    return f"{first}cd {shlex.quote(os.getcwd())} && exec {shlex.join(words + flags.command)}"


def _run_over_ssh(flags: argparse.Namespace, hosts: Slots, settings: dict[str, str]) -> int:
    env = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    # With a terminal, the far side is sent SIGHUP when its ssh ends.
    ssh = ["ssh", "-tt", "-o", "BatchMode=yes", "-o", "LogLevel=ERROR"]
    ssh += ["-p", str(flags.ssh_port)] if flags.ssh_port > 0 else []
    ssh += shlex.split(flags.launcher_args)
    if not shutil.which("ssh"):
        raise OptionError("cannot run ssh: there is no such program; see --no_ssh")
    with contextlib.ExitStack() as stack:
        running = {}
        for node, host in enumerate(hosts):
            command = [*ssh, host, _remote_command(flags, hosts, node, env | settings)]
            # In its own session, as a signal to this process's group would end the connection.
            running[host] = subprocess.Popen(
                _run_signals.tied(command), 0, stdin=subprocess.PIPE, start_new_session=True
            )
            stack.enter_context(running[host])
            stack.callback(running[host].send_signal, signal.SIGHUP)
        stack.enter_context(_run_signals.passing_to_hosts(running.values()))
        while True:
            codes = {host: process.poll() for host, process in running.items()}
            for host, code in codes.items():
                if code:
                    print(f"aliquot: the job on {host} ended with {code}", file=sys.stderr)
                    return code if code > 0 else 128 - code
            if None not in codes.values():
                return 0
            time.sleep(0.1)


def run(flags: argparse.Namespace) -> int:
    flags.command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if not flags.command:
        raise OptionError("name a script to run")
    if flags.launcher.lower() != "pdsh":
        raise OptionError(
            f"--launcher {flags.launcher} is needless: start the script with srun or mpirun itself"
        )
    if flags.module and flags.no_python:
        raise OptionError("give --module or --no_python, not both")
    for name, remedy in _REFUSED.items():
        if vars(flags)[name]:
            raise OptionError(f"Aliquot has no --{name}; {remedy}")
    for name, why in _NEEDLESS.items():
        if vars(flags)[name]:
            print(f"aliquot: --{name} is needless, as {why}", file=sys.stderr)
    _take_options(flags)
    with _saved_pid() if flags.save_pid else contextlib.nullcontext():
        return _start(flags)


def _take_options(flags: argparse.Namespace) -> None:
    """Those of accelerate's launcher and of `prepare`, which reach the ranks as variables."""
    variables, options = _accelerate_file.read(flags)
    if options := _option_flags.read(flags, options):
        variables[_launch_options.VARIABLE] = json.dumps(options)
    os.environ.update(variables)


@contextlib.contextmanager
def _saved_pid() -> Iterator[None]:
    """Where DeepSpeed's launcher writes it."""
    path = Path(f"/tmp/{os.getpid()}.deepspeed")
    path.unlink(missing_ok=True)
    with path.open("x") as file:
        file.write(str(os.getpid()))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _start(flags: argparse.Namespace) -> int:
    hosts, from_file = _hosts(flags)
    nodes = len(hosts) if from_file else max(flags.num_nodes, 1)
    if nodes > 1 and flags.no_ssh and not 0 <= flags.node_rank < nodes:
        raise OptionError(f"--no_ssh needs --node_rank, from 0 to {nodes - 1}")
    if nodes > 1 and not from_file and not flags.master_addr:
        raise OptionError("with no hostfile, several hosts need --master_addr")
    first = next(iter(hosts)).rpartition("@")[2]
    flags.master_addr = flags.master_addr or (first if nodes > 1 else "127.0.0.1")
    settings = _settings_files()
    if not flags.no_ssh and (nodes > 1 or flags.force_multi):
        return _run_over_ssh(flags, hosts, settings)
    for name in ("launcher_args", "venv_script"):
        if vars(flags)[name]:
            print(f"aliquot: --{name} is needless, as no host is reached by ssh", file=sys.stderr)
    os.environ.update(settings)
    node = flags.node_rank if nodes > 1 else 0
    return _run_here(flags, list(hosts.values())[node if from_file else 0], node, nodes)
