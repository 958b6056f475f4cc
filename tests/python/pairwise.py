"""Draws from a test's cases so that every pair of values is still run together.

The axes are the job's size, the stage, the transport, and each of the test's own arguments; every
combination of those arguments also runs once. On one rank the stage and the transport change
little, so a case there covers no pair with them, unless the test has no other size. Ties are broken
by the test's name, so tests differ in their triples.
"""

import itertools
import zlib

CROSSED = ("job_size", "stage", "transport")


def pairs_of(values, alone_counts):
    """`values` has a case's arguments by name, as hashable stand-ins."""
    own = tuple(value for name, value in values.items() if name not in CROSSED)
    axes = list(values.items())
    if values.get("job_size") == 1:
        idle = ("transport",) if alone_counts else ("stage", "transport")
        pairs = {own} | {(("job_size", 1), axis) for axis in axes if axis[0] != "transport"}
        return pairs | set(itertools.combinations([a for a in axes if a[0] not in idle], 2))
    return {own} | set(itertools.combinations(axes, 2)) | {(axis,) for axis in axes}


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
