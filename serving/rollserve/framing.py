"""Sets JSON records out in a reply: whole, as JSON Lines, or as server-sent events."""

import secrets
from typing import Any

import msgspec

JSON = "application/json"
JSON_LINES = "application/jsonlines"
SSE = "text/event-stream"
COMPACT = (",", ":")  # separators, for `json.dumps`

# JSON allows these raw, but clients that use `splitlines()` would cut a record at them.
_LINE_BREAKS = {chr(code).encode(): b"\\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
_encode = msgspec.json.Encoder().encode


def frame(record: Any, content_type: str, spaced: bool = False) -> bytes:
    """Returns one record. `spaced` puts a space after each colon and comma, as LMI does."""
    data = _encode(record)
    if spaced:
        data = msgspec.json.format(data, indent=0)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    if content_type == SSE:
        return b"data: %b\n\n" % data
    return data if content_type == JSON else data + b"\n"


def named_event(record: Any, content_type: str) -> bytes:
    """Returns one record which, as a server-sent event, is named for its `type` if it has one."""
    name = record.get("type") if content_type == SSE else None
    return (b"event: %b\n" % name.encode() if name else b"") + frame(record, content_type)


class TextTemplate:
    """Frames records that differ only in one string, without building and encoding each whole."""

    PLACEHOLDER = secrets.token_hex(16)  # random, so that no other field can have it

    def __init__(self, framed: bytes) -> None:
        """`framed` is one such record, with PLACEHOLDER as that string."""
        self._before, self._after = framed.split(_encode(self.PLACEHOLDER))

    def frame(self, text: str) -> bytes:
        return self._before + (_encode(text) if text.isascii() else frame(text, JSON)) + self._after


def last_record(record: Any, headers: dict[str, str]) -> bytes:
    """Frames an error like the rest of a broken stream, of which we know only the headers."""
    sse = any(k.lower() == "content-type" and v.startswith(SSE) for k, v in headers.items())
    return named_event(record, SSE if sse else JSON_LINES)
