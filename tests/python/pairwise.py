"""Draws from a test's cases so that pairs of values are still run together.

The axes are the job's size, the stage, the transport, and each of the test's own arguments. Beside
an argument, stages 0 to 2 count as one value, as do all sizes above one, and the transport is left
out. On one rank the stage and the transport change little, so a case there covers no pair with
them, unless the test has no other size. A case on more than two ranks, or on several hosts, costs
the most, so it is drawn only for a value that no other has. Ties are broken by the test's name, so
tests differ in the rest.
"""

import itertools
import zlib

CROSSED = ("job_size", "stage", "transport")


def pairs_of(values, alone_counts):
    """`values` has a case's arguments by name, as hashable stand-ins."""
    own = [(name, value) for name, value in values.items() if name not in CROSSED]
    crossed = {name: value for name, value in values.items() if name in CROSSED}
    if crossed.get("job_size") == 1:
        crossed.pop("transport", None)
        if not alone_counts:
            crossed.pop("stage", None)
    coarse = [
        (name, crossed[name] == value)
        for name, value in (("job_size", 1), ("stage", 3))
        if name in crossed
    ]
    pairs = {(), *((axis,) for axis in [*own, *crossed.items()])}
    if crossed.get("job_size", 1) not in (1, 2):
        return pairs
    pairs.update(itertools.combinations(own, 2), itertools.combinations(crossed.items(), 2))
    return pairs | set(itertools.product(own, coarse))


def draw(cases):
    """Takes each case's arguments by its name, and gives the names of those to run."""
    alone = all(values.get("job_size") == 1 for values in cases.values())
    order = sorted(cases, key=lambda name: zlib.crc32(name.encode()))
    missing = {name: pairs_of(cases[name], alone) for name in order}
    drawn = set()
    while covered := missing[best := max(order, key=lambda name: len(missing[name]))]:
        drawn.add(best)
        missing = {name: pairs - covered for name, pairs in missing.items()}
    return drawn
