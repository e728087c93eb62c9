"""Parses a reply's bytes into one value, however it was framed, and finds its text or error."""

import csv
import io
import json
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

from rollserve.sagemaker.stream import records

Framing = Literal["JSON", "JSON Lines", "server-sent events", "CSV", "text", "bytes"]

_SSE_STARTS = ("data:", "event:", "id:", "retry:", ":")
_ERROR_KEYS = {"error", "error_type", "message", "code", "type", "object", "param", "request_id"}
# The strings of which each record of a stream has the next piece.
_PIECES = {"text", "generated_text", "content", "reasoning", "reasoning_content", "arguments"}


@dataclass(frozen=True)
class Reply:
    data: bytes
    framing: Framing
    value: Any  # a stream of tokens is merged into one record
    error: str | None = None
    error_code: int | None = None

    @property
    def is_stream(self) -> bool:
        return self.framing in ("JSON Lines", "server-sent events")


def parse_reply(data: bytes, content_type: str = "", asked_to_stream: bool = False) -> Reply:
    """Parses a reply. The framing is told from the bytes, which are what a client has to read."""
    try:
        text = data.decode()
    except UnicodeError:
        return Reply(data, "bytes", data)
    if "csv" in content_type and not text.lstrip().startswith(("{", "[")):
        rows = csv.reader(io.StringIO(text, newline=""))
        return Reply(data, "CSV", [list(map(_number_or_text, row)) for row in rows])
    try:
        parsed = list(records([data]))
    except (ValueError, RecursionError):
        parsed = []
    if not parsed:
        return Reply(data, "text", text)
    error = _error(parsed[-1])
    if text.lstrip().startswith(_SSE_STARTS):
        return Reply(data, "server-sent events", _merged(parsed), *error)
    # A stream of one record differs from a document only in what the record is.
    is_piece = _is_token_record(parsed[0]) and (asked_to_stream or "choices" not in parsed[0])
    if len(parsed) > 1 or (is_piece and text.endswith("\n")):
        return Reply(data, "JSON Lines", _merged(parsed, asked_to_stream), *error)
    return Reply(data, "JSON", parsed[0], *error)


def generated_texts(value: Any) -> list[tuple[str, str]]:
    """Returns the field and the text of each sequence in a reply of a known API."""
    match value:
        case list():
            nested = (item for item in value if isinstance(item, dict | list))
            return [text for item in nested for text in generated_texts(item)]
        case str():
            return [("", value)]
        case {"generated_text": str(text)}:
            return [("generated_text", text)]
        case {"outputs": list(texts)} if all(isinstance(text, str) for text in texts):
            return [("outputs", text) for text in texts]
        case {"choices": list(choices)}:
            return [text for choice in choices for text in _choice_text(choice)]
    return []


def lookup(value: Any, *paths: str) -> Any:
    """Returns the value at the first of these dotted paths that has one, in a list's first item."""
    for path in paths:
        found = value
        for key in path.split("."):
            found = found[0] if isinstance(found, list) and found else found
            found = found.get(key) if isinstance(found, dict) else None
        if found is not None:
            return found
    return None


def _choice_text(choice: Any) -> list[tuple[str, str]]:
    match choice:
        case {"text": str(text)}:
            return [("choices.text", text)]
        case {"message": dict(message)} | {"delta": dict(message)}:
            field = "choices.message.content" if "message" in choice else "choices.delta.content"
            return [(field, str(message.get("content") or ""))]
    return []


def _number_or_text(cell: str) -> Any:
    try:
        number = json.loads(cell)
    except ValueError:
        return cell
    return number if isinstance(number, int | float) else cell


def _error(record: Any) -> tuple[str | None, int | None]:
    """Returns the message and status of an error body of LMI, TGI or OpenAI."""
    if isinstance(record, dict) and record.keys() <= _ERROR_KEYS:
        code = lookup(record, "code", "error.code")
        code = code if isinstance(code, int) and code >= 400 else None
        message = lookup(record, "error.message", "error") or (code and record.get("message"))
        if message and isinstance(message, str):
            return message, code
    return None, None


def _is_token_record(record: Any) -> bool:
    match record:
        case {"token": dict()} | {"choices": list()}:
            return True
        case {"outputs": list(texts)}:
            return all(isinstance(text, str) for text in texts)
    return False


def _merged(parsed: list[Any], has_chunks: bool = True) -> Any:
    """Joins a stream of tokens, as a client would. Records of any other kind stay a list."""
    are_whole_replies = not has_chunks and lookup(parsed, "usage", "choices.message")
    if are_whole_replies or not all(map(_is_token_record, parsed)):
        return parsed
    # The sequences of a list of inputs come interleaved, in no fixed order.
    in_order = sorted(parsed, key=lambda r: r["index"] if isinstance(r.get("index"), int) else 0)
    return reduce(_merge, in_order)


def _merge(first: Any, then: Any, key: str = "") -> Any:
    match first, then:
        case dict(), dict():
            return first | {name: _merge(first.get(name), then[name], name) for name in then}
        case str(), str() if key in _PIECES:
            return first + then
        case list(), list() if key == "outputs" and len(first) == len(then):
            return [a + b for a, b in zip(first, then, strict=True)]
        case list(), list() if key in ("choices", "tool_calls"):
            by_index: dict[str, Any] = {}
            for item in first + then:
                index = str(lookup(item, "index"))
                by_index[index] = _merge(by_index.get(index), item)
            return [by_index[index] for index in sorted(by_index)]
        case list(), list():
            return first + then
    return first if then is None else then
