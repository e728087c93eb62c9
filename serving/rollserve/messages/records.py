"""The record in which DJL's once-per-step and async handlers hand over a piece of a reply."""

import io
import json
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple


class Record(NamedTuple):
    data: str
    last: bool
    error: str | None
    code: int


def encode(fields: Mapping[str, Any]) -> bytearray:
    texts = (str(item).encode() for pair in fields.items() for item in pair)
    body = b"".join(struct.pack(">i", len(text)) + text for text in texts)
    return bytearray(struct.pack(">h", len(fields)) + body)


def decode(data: bytes | bytearray) -> dict[str, str]:
    stream = io.BytesIO(data)

    def text() -> str:
        return stream.read(*struct.unpack(">i", stream.read(4))).decode()

    return {text(): text() for _ in range(*struct.unpack(">h", stream.read(2)))}


def read(data: bytes | bytearray, may_be_json: bool) -> Record | None:
    """None if this is an ordinary body. DJL 0.23's once-per-step handlers wrote JSON."""
    try:
        fields = json.loads(data) if may_be_json and data.startswith(b"{") else decode(data)
        last = {"True": True, "False": False}[str(fields["last"]).title()]
        error = None if fields.get("error") in (None, "", "None") else str(fields["error"])
        code = int(fields["code"]) if str(fields.get("code")).isdigit() else 424 if error else 200
    except (KeyError, ValueError, struct.error):
        return None
    return Record(text, last, error, code) if isinstance(text := fields.get("data"), str) else None
