"""Answers a JSON Lines body with a line for each line, in order, as Batch Transform expects."""

import json
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator

from rollserve import framing
from rollserve.api_formats import api_format_of, request_error
from rollserve.config.settings import Settings
from rollserve.errors import RequestError
from rollserve.messages import Input, Output, PairList
from rollserve.messages.deferred import DeferredBody, EarlyFailureError
from rollserve.messages.input import ROUTE
from rollserve.protocols.reply_size import LINE_BYTES, check_size

_LINE = re.compile(rb"(?!\Z)([^\r\n]*)(?:\r\n?|\n|\Z)")
_SEND_FEWER = "Send fewer lines at a time: in Batch Transform, lower MaxPayloadInMB"
_LINES_TO_EXTRAPOLATE_FROM = 8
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
    return _count_lines(_as_utf8(data).strip()) == 1  # or else it is one request, indented


def _requests_in(inputs: Input, data: bytes | bytearray) -> Iterator[Input]:
    """Yields each line as a request of its own, with the same headers and query."""
    content = inputs.content
    query = [pair for pair in zip(content.keys, content.values, strict=True) if pair[0] != "data"]
    for line in _LINE.finditer(data or b"\n"):
        request = Input()
        request.properties = inputs.properties | {_IS_ONE_LINE: "true"}
        request.content = PairList(pair_list=[*query, ("data", line[1])])
        yield request


def _as_utf8(data: bytes | bytearray) -> bytes | bytearray:
    if (encoding := json.detect_encoding(data)) in ("utf-8", "utf-8-sig"):
        return data
    return data.decode(encoding, errors="replace").encode()


def _count_lines(data: bytes | bytearray) -> int:
    num_breaks = data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n")
    return num_breaks + (not data.endswith((b"\n", b"\r")))


def _is_full(running: Collection[Output], settings: Settings, batch_size: int) -> bool:
    bodies = [output._deferred for output in running if output._deferred]
    num_sequences = len(running) + sum(body.num_sequences - 1 for body in bodies)
    num_bytes = sum(body.num_bytes for body in bodies)
    is_wide = num_sequences >= 2 * batch_size
    return is_wide or num_bytes > settings.max_response_size // 2


def answer_lines(
    inputs: Input,
    start: Callable[[Input], Output],
    settings: Settings,
    batch_size: int,
    are_exact: bool = False,
) -> Output:
    """Starts lines as earlier ones end, with enough open to keep the batch full.

    If the lines' estimates of their replies `are_exact`, the first few predict the whole.
    """
    data = _as_utf8(inputs.get_as_bytes() or b"")

    def finished() -> Iterator[Output]:
        running: deque[Output] = deque()
        num_lines, may_extrapolate = _count_lines(data), are_exact
        if num_lines > (most := settings.max_response_size // LINE_BYTES):
            raise RequestError(
                f"The body has {num_lines} lines, and the limit is {most}: one for each "
                f"{LINE_BYTES} bytes of max_response_size. {_SEND_FEWER}"
            )
        for request in _requests_in(inputs, data):
            running.append(start(request))
            while _is_full(running, settings, batch_size):
                if may_extrapolate and len(running) >= _LINES_TO_EXTRAPOLATE_FROM:
                    may_extrapolate = False
                    sizes = (line._deferred.num_bytes for line in running if line._deferred)
                    check_size(num_lines * min(sizes, default=0), settings, _SEND_FEWER)
                yield running.popleft()
        while running:
            yield running.popleft()

    def replies() -> Iterator[bytes]:
        size = 0
        try:
            for output in finished():
                # A line break in JSON is only ever layout, and would shift every later reply.
                line = b"".join(output.read().splitlines()) + b"\n"
                check_size(size := size + len(line), settings, _SEND_FEWER)
                yield line
        except RequestError as error:
            api_format = api_format_of(
                inputs.get_property(ROUTE) or "/invocations", settings.profile
            )
            code, record = request_error(api_format, error)
            body = framing.frame(record, framing.JSON)
            raise EarlyFailureError(code, body, framing.JSON, error.cause) from None

    # Each line's own body sees to cancelling it: when its wait is interrupted, or it is dropped.
    output = Output._defer(DeferredBody(replies(), lambda: None), stream=False)
    return output.add_property("Content-Type", framing.JSON_LINES)
