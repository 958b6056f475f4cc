"""DeepSpeed's hostfile, and its flags that choose among the hosts."""

import re

from .._core import _text
from .._engine import OptionError

Slots = dict[str, list[int]]
"""By host, the devices that get a rank."""

MOST_KIB = 1024
MOST_SLOTS = 4096
MOST_RANKS = 1 << 17
_HOST = r"\w[\w.@:%-]*"


def read(path: str) -> Slots:
    hosts: Slots = {}
    ranks = 0
    for number, line in enumerate(_text.read(path, MOST_KIB).splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        match = re.fullmatch(rf"({_HOST})\s+slots\s*=\s*([0-9]{{1,4}})(\s.*)?", line)
        # DeepSpeed ignores what follows, such as max_slots=8, but this would be a count or a host.
        if (
            match is None
            or not 0 < int(match[2]) <= MOST_SLOTS
            or re.search(r"^\s+[0-9]|\sslots\b", match[3] or "")
        ):
            raise OptionError(
                f"{path}, line {number}: {line!r:.80} must be like 'worker-0 slots=8', with 1 to "
                f"{MOST_SLOTS} slots"
            )
        if match[1] in hosts:
            raise OptionError(f"{path}, line {number}: {match[1]} is there twice")
        if (ranks := ranks + int(match[2])) > MOST_RANKS:
            raise OptionError(f"{path}, line {number}: past the limit of {MOST_RANKS} slots in all")
        hosts[match[1]] = list(range(int(match[2])))
    if not hosts:
        raise OptionError(f"the hostfile {path} names no host")
    return hosts


def _named(hosts: Slots, flag: str, text: str) -> Slots:
    named: Slots = {}
    for part in dict.fromkeys(map(str.strip, text.split("@"))):
        match = re.fullmatch(r"([^:\s]+)(?: *: *([0-9]{1,4}(?: *, *[0-9]{1,4})*))?", part)
        if match is None:
            raise OptionError(f"{flag} {text!r} must be like 'worker-0@worker-1:0,2'")
        host = match[1]
        if host not in hosts:
            raise OptionError(f"{flag} names {host}, and the hosts are {', '.join(hosts):.200}")
        slots = [int(each) for each in match[2].split(",")] if match[2] else hosts[host]
        if lacking := sorted(set(slots) - set(hosts[host])):
            raise OptionError(f"{flag}: {host} has {len(hosts[host])} slots, so no {lacking[0]}")
        named[host] = sorted({*named.get(host, ()), *slots})
    return named


def choose(hosts: Slots, include: str, exclude: str) -> Slots:
    """What `--include` or `--exclude` leaves, in the order of `hosts`."""
    if include and exclude:
        raise OptionError("give --include or --exclude, not both")
    kept = _named(hosts, "--include", include) if include else hosts
    dropped = _named(hosts, "--exclude", exclude) if exclude else {}
    left = {h: sorted(set(kept.get(h, ())) - set(dropped.get(h, ()))) for h in hosts}
    if not any(left.values()):
        raise OptionError("--exclude leaves no slot")
    return {host: slots for host, slots in left.items() if slots}
