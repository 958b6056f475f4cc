"""Makes hosts out of namespaces on one machine, for the tests and the benchmarks.

Each host has a name, an /etc/hosts and one link to a switch, which has a namespace of its own, so
nothing leads to the machine's network. A namespace is not registered anywhere: it is held by a
process that ends with its maker, even if that is killed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

INTERFACE = "eth0"
# Jumbo frames keep headers under 1% of what the counters see, even where packets are not merged.
MTU = 9000
KINDS = ("net", "uts", "mnt")


def sent_bytes(process: int | str = "self") -> int:
    """What has left that process's host by its link, headers included."""
    for line in Path(f"/proc/{process}/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == INTERFACE:
            return int(counters.split()[8])
    raise OSError(f"process {process} has no {INTERFACE}")


class Namespace:
    def __init__(self) -> None:
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.pid = self._holder.pid
        assert self._holder.stdout is not None
        if not self._holder.stdout.readline():
            raise OSError(self._holder.communicate()[1].strip())
        # Open files, unlike a process id, cannot come to mean another namespace.
        self.files = [open(f"/proc/{self.pid}/ns/{kind}", "rb") for kind in KINDS]  # noqa: SIM115
        if os.path.samefile(self.paths[0], "/proc/self/ns/net"):  # `kill` relies on that.
            raise OSError("unshare made no new network namespace")

    def kill(self) -> None:
        """Ends what was started in here, and what that started: launchers detach their ranks."""
        ours = os.fstat(self.files[0].fileno())
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # It has ended, or is another user's.
                inside = os.path.samestat((process / "ns" / "net").stat(), ours)
                if inside and int(process.name) != self.pid:
                    os.kill(int(process.name), signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        for file in self.files:
            file.close()
        self._holder.kill()
        self._holder.communicate()

    @property
    def paths(self) -> list[str]:
        """For setns."""
        ours = Path("/proc/self").resolve()
        return [f"{ours}/fd/{file.fileno()}" for file in self.files]

    @property
    def enter(self) -> list[str]:
        """A command that follows these words runs in here, as the same process."""
        net, uts, mount = self.paths
        return ["nsenter", f"--net={net}", f"--uts={uts}", f"--mount={mount}", "--wd=."]

    def run(self, *commands: str) -> None:
        script = " && ".join(commands)
        done = subprocess.run([*self.enter, "sh", "-c", script], capture_output=True, text=True)
        if done.returncode != 0:
            raise OSError(f"{script}: {done.stderr.strip()}")


class Host(Namespace):
    def __init__(self, index: int, switch: Namespace) -> None:
        super().__init__()
        self.name, self.address = f"host{index}", f"198.18.0.{index + 1}"
        self._switch, self._port = switch, f"port{index}"

    def plug_in(self, names: str) -> None:
        self._switch.run(
            f"ip link add {self._port} mtu {MTU} type veth"
            f" peer name {INTERFACE} mtu {MTU} netns {self.pid}",
            f"ip link set {self._port} master switch up",
        )
        self.run(
            f"hostname {self.name}",
            f"ip link set {INTERFACE} addrgenmode none",
            f"ip address add {self.address}/24 dev {INTERFACE}",
            f"ip link set {INTERFACE} up",
            "ip link set lo up",
        )
        self._cover("/etc/hosts", names)
        self._cover("/etc/nsswitch.conf", "hosts: files")  # There is no name server to ask.

    def _cover(self, path: str, text: str) -> None:
        with tempfile.NamedTemporaryFile("w") as file:
            print(text, file=file, flush=True)
            self.run(f"chmod a+r {file.name}", f"mount --bind {file.name} {path}")

    def sent_bytes(self) -> int:
        return sent_bytes(self.pid)

    def limit(self, bytes_a_second: float) -> None:
        """Limits what this host sends. The queue holds 100 ms, so TCP slows before it loses."""
        self.run(
            f"tc qdisc replace dev {INTERFACE} root tbf rate {8 * bytes_a_second:.0f}bit"
            " burst 256kb latency 100ms"
        )

    def cut(self) -> None:
        """Packets vanish both ways, and neither end is told."""
        self._switch.run(f"ip link set {self._port} nomaster")

    def mend(self) -> None:
        self._switch.run(f"ip link set {self._port} master switch")


class Network:
    """Hosts that know each other by name. Leaving the `with` block removes them.

    With `own_name`, a host's own name resolves to that address: Debian makes it 127.0.1.1.
    """

    def __init__(self, count: int, own_name: str | None = None) -> None:
        self.hosts: list[Host] = []
        self._switch = Namespace()
        try:
            self._switch.run(
                "ip link add switch type bridge", "ip link set switch addrgenmode none up"
            )
            for index in range(count):
                self.hosts.append(Host(index, self._switch))
            for host in self.hosts:
                names = ["127.0.0.1 localhost"]
                for each in self.hosts:
                    address = own_name if each is host and own_name else each.address
                    names.append(f"{address} {each.name}")
                host.plug_in("\n".join(names))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Network:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for namespace in (*self.hosts, self._switch):
            namespace.close()

    def sent_bytes(self) -> int:
        return sum(host.sent_bytes() for host in self.hosts)


@functools.cache
def obstacle() -> str | None:
    """Why hosts cannot be made here, if they cannot."""
    for program in ("unshare", "nsenter", "ip", "tc"):
        if not shutil.which(program):
            return f"hosts need {program}, from util-linux or iproute2"
    try:
        Network(1).close()
    except OSError as error:
        return f"hosts need the right to make namespaces, as root has: {error}"
    return None
