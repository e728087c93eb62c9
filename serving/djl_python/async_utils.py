"""The Outputs that an `async def handle` returns or yields."""

import json
from collections.abc import Mapping
from typing import Any

from rollserve.messages import Output


def create_non_stream_output(
    data: Any,
    properties: Mapping[str, str] | None = None,
    error: str | None = None,
    code: int | None = None,
) -> Output:
    output = create_stream_chunk_output(data, True, error, code)
    output.properties = {"Content-Type": "application/json", **(properties or {})}
    return output


def create_stream_chunk_output(
    data: Any, last_chunk: bool, error: str | None = None, code: int | None = None
) -> Output:
    text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
    failure = {name: value for name, value in (("error", error), ("code", code)) if value}
    record = Output.binary_encode({"data": text + "\n", "last": last_chunk, **failure})
    return Output().add(record).add_property("Content-Type", "application/jsonlines")
