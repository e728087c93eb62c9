"""Writes a replay's report for a terminal."""

import textwrap
from collections.abc import Iterator
from typing import Any

from rollserve.replay.capture import Place

_MAX_LISTED = 10
_DEPTHS = {
    "full": "compared in full",
    "shape": "compared by shape only, since the text is sampled or cannot be found",
    "status": "compared by status only, since a side failed",
    "no_reply": "sent with no captured reply to compare",
    "no_request": "skipped, since the request was not captured",
    "session": "skipped, since they open or close a session",
}


def lines(summary: dict[str, Any]) -> Iterator[str]:
    """Yields the lines of `Report.summary()`, with the verdict last."""
    calls = summary["calls"]
    yield f"{_counted(sum(calls.values()), 'captured call')}:"
    yield from (f"  {calls[key]} {words}" for key, words in _DEPTHS.items() if key in calls)
    for entry in summary["differences"]:
        yield ""
        yield from _difference(entry)
    bad = [f"{b['file']}:{b['line']}: {b['reason']}" for b in summary["bad_lines"]]
    yield from _listed("Lines that cannot be read", bad)
    yield from _listed("Files that were left out, as not .jsonl", summary["other_files"])
    yield from _listed("Ignored", list(map(_heading, summary["ignored"])))
    yield from _listed("Notes, which are not differences", list(map(_heading, summary["notes"])))
    yield from _listed("Nothing matched --ignore", summary["unused_ignores"])
    yield ""
    yield from _verdict(summary)


def _heading(entry: dict[str, Any]) -> str:
    field = f" in {entry['field'][:80]!r}" if entry["field"] else ""
    return f"{entry['cause']}{field}: {entry['title']} ({_counted(entry['count'], 'call')})"


def _difference(entry: dict[str, Any]) -> Iterator[str]:
    yield _heading(entry)
    example = entry["example"]
    if entry["cause"] != "unreadable":  # those are all listed
        yield f"  example   {Place(example['file'], example['line'], example['event_id'])}"
        yield f"  captured  {example['captured']}"
        yield f"  replayed  {example['replayed']}"
    if example["parts_at"]:
        yield f"  they part after {_counted(example['parts_at'], 'character')}"
    yield from (f"  set       {setting}" for setting in entry["settings"])
    yield from textwrap.wrap(
        entry["advice"] or "", 100, initial_indent="  ", subsequent_indent="  "
    )


def _listed(title: str, items: list[str]) -> Iterator[str]:
    if items:
        yield from ("", f"{title}:", *(f"  {item}" for item in items[:_MAX_LISTED]))
    if len(items) > _MAX_LISTED:
        yield f"  and {len(items) - _MAX_LISTED} more, which --json lists"


def _verdict(summary: dict[str, Any]) -> Iterator[str]:
    calls = summary["calls"]
    if summary["stopped"]:
        yield f"The replay stopped early. {summary['stopped']}"
    if summary["differences"]:
        found = f"Found {_counted(len(summary['differences']), 'kind')} of difference."
        yield found + (" Set this, and replay again:" if summary["settings"] else "")
        yield from (f"  {setting}" for setting in summary["settings"])
    elif summary["clean"]:
        but = ", but for those ignored" if summary["ignored"] else ""
        caveat = ""
        if "full" not in calls:
            caveat = " No call was compared in full: capture some greedy requests."
        elif "shape" in calls:
            caveat = f" {_counted(calls['shape'], 'call')} could be compared by shape only."
        yield f"No differences{but}.{caveat}"
    elif not summary["stopped"]:
        yield "Nothing was compared. It takes calls that succeeded, with Input and Output captured."


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
