"""JSON Lines in, and a line out for each, in order: what Batch Transform sends and expects."""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

from rollserve import framing
from rollserve.engine.client import EngineClient, Generation
from rollserve.engine.types import ModelCard
from rollserve.errors import CancelledError, GenerationError, RequestError
from rollserve.protocols.base import Exchange
from rollserve.protocols.parse import protocol_of, read_body

_CONTENT_TYPES = (
    framing.JSON_LINES,
    "application/jsonl",
    "application/x-jsonlines",
    "application/x-ndjson",
)


def is_lines(data: bytes | bytearray, content_type: str) -> bool:
    if content_type in _CONTENT_TYPES:
        return True
    if os.getenv("SAGEMAKER_BATCH", "").lower() != "true":
        return False
    # A job often calls its lines application/json, and one refusal would fail its whole file.
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return True
    return len(_split(data.strip())) == 1  # or else it is one request, indented


def _split(data: bytes | bytearray) -> Sequence[bytes | bytearray]:
    if (encoding := json.detect_encoding(data)) not in ("utf-8", "utf-8-sig"):
        data = data.decode(encoding, errors="replace").encode()
    return data.splitlines() or [b""]


class Lines:
    """Keeps the engine's batch full, without putting a whole file ahead of other callers."""

    def __init__(
        self,
        data: bytes | bytearray,
        is_text: bool,
        route: str,
        model: ModelCard,
        engine: EngineClient,
    ) -> None:
        self._data, self._is_text, self._route = data, is_text, route
        self._model, self._engine = model, engine
        self._open: set[Generation] = set()
        self._cancelled = False

    def replies(self) -> Iterator[bytes]:
        started = map(self._start, _split(self._data))
        window = deque(islice(started, 2 * self._model.max_batch_size))
        while window:
            yield window.popleft()()
            window.extend(islice(started, 1))

    def cancel(self) -> None:
        self._cancelled = True
        for generation in list(self._open):
            generation.cancel()

    def _start(self, line: bytes | bytearray) -> Callable[[], bytes]:
        """Submits a line, and gives a function that waits for its reply."""
        body = {}
        try:
            body = read_body(line, self._is_text) | {"stream": False}
            exchange = protocol_of(self._route, body)(body, self._route, self._model)
        except RequestError as error:
            return partial(_error_line, protocol_of(self._route, body), error)
        exchange.content_type = framing.JSON  # whatever formatter was asked for
        generation = self._engine.submit(exchange.request)
        self._open.add(generation)
        if self._cancelled:  # perhaps just now, by another thread
            generation.cancel()
            raise CancelledError
        return partial(self._finish, exchange, generation)

    def _finish(self, exchange: Exchange, generation: Generation) -> bytes:
        try:
            return b"".join(exchange.write(generation)) + b"\n"
        except GenerationError as error:
            return _error_line(type(exchange), error)
        finally:
            self._open.remove(generation)


def _error_line(protocol: type[Exchange], error: Exception) -> bytes:
    return framing.frame(protocol.error(error)[1], framing.JSON_LINES, framing.COMPACT)
