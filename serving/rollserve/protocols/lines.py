"""JSON Lines in, and a line out for each, in order: what Batch Transform sends and expects."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from rollserve import framing
from rollserve.messages import Input, Output, PairList
from rollserve.messages.deferred import DeferredBody

_IS_ONE_LINE = "x-rollserve-line"
_CONTENT_TYPES = (
    framing.JSON_LINES,
    "application/jsonl",
    "application/x-jsonlines",
    "application/x-ndjson",
)


def is_lines(inputs: Input) -> bool:
    if inputs.get_property(_IS_ONE_LINE):
        return False
    if inputs._media_type in _CONTENT_TYPES:
        return True
    if os.getenv("SAGEMAKER_BATCH", "").lower() != "true":
        return False
    # A job often calls its lines application/json, and one refusal would fail its whole file.
    data = inputs.get_as_bytes() or b""
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return True
    return len(_split(data.strip())) == 1  # or else it is one request, indented


def split_lines(inputs: Input) -> Iterator[Input]:
    """Each line as a request of its own, with the same headers and query."""
    content = inputs.content
    query = [pair for pair in zip(content.keys, content.values, strict=True) if pair[0] != "data"]
    for line in _split(inputs.get_as_bytes() or b""):
        request = Input()
        request.properties = inputs.properties | {_IS_ONE_LINE: "true"}
        request.content = PairList(pair_list=[*query, ("data", line)])
        yield request


def as_line(reply: Output) -> bytes:
    """A line break in JSON is only ever layout, and one here would shift every later reply."""
    return b"".join(reply.read().splitlines()) + b"\n"


def _split(data: bytes | bytearray) -> Sequence[bytes | bytearray]:
    if (encoding := json.detect_encoding(data)) not in ("utf-8", "utf-8-sig"):
        data = data.decode(encoding, errors="replace").encode()
    return data.splitlines() or [b""]


def answer_lines(inputs: Input, start: Callable[[Input], Output], window: int) -> Output:
    """Keeps the engine's batch full, without putting a whole file ahead of other callers."""

    def replies() -> Iterator[bytes]:
        started = map(start, split_lines(inputs))
        running = deque(islice(started, window))
        while running:
            yield as_line(running.popleft())
            running.extend(islice(started, 1))

    # Each line's own body sees to cancelling it: when its wait is interrupted, or it is dropped.
    output = Output._defer(DeferredBody(replies(), lambda: None), stream=False)
    return output.add_property("Content-Type", framing.JSON_LINES)
