"""How JSON records are set out in a reply. Every record of a stream ends in a newline."""

import json
from typing import Any

JSON = "application/json"
JSON_LINES = "application/jsonlines"
SSE = "text/event-stream"

COMPACT = (",", ":")

# JSON allows these raw, but clients that use `splitlines()` would cut a record at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def frame(record: Any, content_type: str, separators: tuple[str, str] | None = None) -> bytes:
    text = json.dumps(record, ensure_ascii=False, separators=separators).translate(_LINE_BREAKS)
    data = text.encode(errors="backslashreplace")  # an error may quote a lone surrogate
    if content_type.startswith(SSE):
        return b"data: " + data + b"\n\n"
    return data if content_type == JSON else data + b"\n"


def last_record(record: Any, headers: dict[str, str]) -> bytes:
    """An error, framed like the rest of a broken stream whose schema we do not know."""
    sse = any(k.lower() == "content-type" and v.startswith(SSE) for k, v in headers.items())
    return frame(record, SSE if sse else JSON_LINES, COMPACT)
