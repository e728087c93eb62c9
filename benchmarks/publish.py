"""Puts figures in docs/performance.md, between the marks that bear their name."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def publish(name: str, text: str, write: bool) -> None:
    print(text)
    if write:
        marks = re.compile(f"(?s)(<!-- {name} -->\n).*?(<!-- /{name} -->)")
        page, count = marks.subn(lambda found: f"{found[1]}{text}\n{found[2]}", PAGE.read_text())
        if not count:
            raise SystemExit(f"{PAGE} has no place for it. Add <!-- {name} --> and its end mark.")
        PAGE.write_text(page)
