"""Rewrites the parts of the docs and of the engine's stub that come from src/config."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from aliquot import _engine
from aliquot._core._options import READERS

ROOT = Path(__file__).parent.parent
BEGIN, END = "Written by `make generate`.", "End of what `make generate` writes."


def table(head: list[str], rows: Iterable[list[str]]) -> list[str]:
    return [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]


def compatibility() -> list[str]:
    rules = _engine.compatibility_rules()
    refused = [
        (one, other)
        for one, needs, others, _ in rules
        for other, is_option in others.items()
        if is_option and not needs
    ]
    firsts, seconds = zip(*refused, strict=True)
    # An option with few refusals is not worth a column: the list of rules has them.
    columns = [one for one in dict.fromkeys(firsts) if firsts.count(one) > 2]
    matrix = [
        [row, *("no" if {(row, one), (one, row)} & set(refused) else "" for one in columns)]
        for row in dict.fromkeys([*seconds, *columns])
    ]
    reasons = [
        [one, f"{'needs' if needs else 'excludes'} {', '.join(others)}", reason]
        for one, needs, others, reason in rules
    ]
    return [
        "",
        *table(["", *columns], (row for row in matrix if any(row[1:]))),
        "",
        *table(["Feature", "Rule", "Why"], reasons),
        "",
    ]


def option_stubs() -> list[str]:
    defaults = _engine.Options()
    return [
        f"    {name}: {reader.__annotations__['return']}"
        + (" | None" if getattr(defaults, name) is None else "")
        for name, reader in READERS.items()
    ]


def generated() -> dict[Path, str]:
    """Each file's whole text, with its generated part up to date."""
    texts = {}
    for name, part in {
        "docs/reference.md": compatibility(),
        "python/aliquot/_engine.pyi": option_stubs(),
    }.items():
        lines = (ROOT / name).read_text().splitlines()
        first, last = (index for index, line in enumerate(lines) if BEGIN in line or END in line)
        texts[ROOT / name] = "\n".join([*lines[: first + 1], *part, *lines[last:], ""])
    return texts


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
