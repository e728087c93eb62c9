"""Groups a replay's findings by cause, and gives the verdict."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rollserve.replay.capture import BadLine, Place
from rollserve.replay.causes import CAUSES, Finding
from rollserve.replay.compare import Comparison, Depth


@dataclass
class _Group:
    """The calls that have the same finding, and the first of them."""

    place: Place
    example: Finding
    count: int = 0
    settings: Counter[tuple[str, ...]] = field(default_factory=Counter)


class Report:
    def __init__(self, ignore: Iterable[str], tolerance: float) -> None:
        self.ignore, self.tolerance = list(ignore), tolerance
        self.depths: Counter[Depth] = Counter()
        self.other_files: list[str] = []
        self.stopped: str | None = None  # why the replay ended before the capture did
        self._bad_lines: list[BadLine] = []
        self._groups: dict[tuple[str, str, str], _Group] = {}
        self._filled: set[str] = set()

    def add(self, place: Place, comparison: Comparison) -> None:
        self.depths[comparison.depth] += 1
        self._filled |= comparison.filled
        self._count(place, comparison.findings)

    def add_bad_line(self, line: BadLine) -> None:
        self._bad_lines.append(line)
        self._count(line.place, [Finding("unreadable", "", line.reason, "not sent")])

    def _count(self, place: Place, findings: list[Finding]) -> None:
        # A call counts once, however many of its tokens or sequences have the finding.
        for key, finding in {_key(finding): finding for finding in reversed(findings)}.items():
            group = self._groups.setdefault(key, _Group(place, finding))
            group.count += 1
            if finding.settings:
                group.settings[finding.settings] += 1

    def summary(self) -> dict[str, Any]:
        """Returns the report as `--json` prints it."""
        sections: dict[str, list[dict[str, Any]]] = {"differences": [], "ignored": [], "notes": []}
        unused = list(self.ignore)
        for group in self._groups.values():
            finding = group.example
            if finding.cause == "filled":  # only the whole capture shows if it was always null
                cause = "value" if finding.field in self._filled else "null-field"
                finding = replace(finding, cause=cause)
            matches = [name for name in self.ignore if _matches(name, finding)]
            unused = [name for name in unused if name not in matches]
            is_note = CAUSES[finding.cause].is_note
            section = "notes" if is_note else "ignored" if matches else "differences"
            sections[section].append(_entry(group, finding))
        for entries in sections.values():
            entries.sort(key=lambda entry: (list(CAUSES).index(entry["cause"]), -entry["count"]))
        has_compared = bool(self.depths["full"] or self.depths["shape"])
        settings = (line for entry in sections["differences"] for line in entry["settings"])
        # Where replies disagree on a key, the first cause's value stands.
        by_key = {line.partition("=")[0]: line for line in reversed(list(settings))}
        return {
            "clean": has_compared and not sections["differences"] and not self.stopped,
            "calls": dict(self.depths),
            **sections,
            "settings": sorted(by_key.values()),
            "tolerance": self.tolerance,
            "bad_lines": [
                {"file": place.file, "line": place.line, "reason": reason}
                for place, reason in self._bad_lines
            ],
            "other_files": self.other_files,
            "unused_ignores": unused,
            "stopped": self.stopped,
        }


def _key(finding: Finding) -> tuple[str, str, str]:
    """Refusals are kept apart by their first words, which name the field, but not its value."""
    words = re.sub(r"\d+", "N", finding.replayed)[:60] if finding.cause == "refused" else ""
    return finding.cause, finding.field, words


def _matches(name: str, finding: Finding) -> bool:
    """Whether a name is the cause, or whole parts of the field.

    A cause's name never means a field, or ignoring `text` would hide all about `choices.text`.
    """
    return name == finding.cause if name in CAUSES else f".{name}." in f".{finding.field}."


def _entry(group: _Group, finding: Finding) -> dict[str, Any]:
    cause = CAUSES[finding.cause]
    settings = group.settings.most_common(1)[0][0] if group.settings else ()
    values = {key: getattr(finding, key) for key in ("captured", "replayed", "parts_at")}
    return {
        "cause": finding.cause,
        "title": cause.title,
        "field": finding.field,
        "count": group.count,
        "settings": list(settings),
        "advice": None if settings else cause.advice or None,
        "example": asdict(group.place) | values,
    }
