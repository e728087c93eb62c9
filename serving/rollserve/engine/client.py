"""The callers' side of an engine: each request's events as an iterator of its own."""

import threading
from collections.abc import Iterator
from queue import SimpleQueue

from rollserve.engine.types import Engine, ErrorEvent, Event, Request, TokenEvent
from rollserve.errors import CancelledError, GenerationError


class Generation:
    def __init__(self, client: "EngineClient", request_id: str, stream: bool) -> None:
        self._client = client
        self._request_id = request_id
        self._stream = stream
        self._gathered: list[Event] = []
        self._queue: SimpleQueue[list[Event] | None] = SimpleQueue()

    def __iter__(self) -> Iterator[TokenEvent]:
        while (events := self._queue.get()) is not None:
            for event in events:
                if isinstance(event, ErrorEvent):
                    raise GenerationError(event.message)
                yield event
                if event.finish_reason:
                    return
        raise CancelledError

    def cancel(self) -> None:
        """Free the request's slot and wake its reader. Safe from any thread, and in `__del__`."""
        self._client.cancel(self._request_id)
        self._queue.put(None)

    def deliver(self, event: Event, last: bool) -> None:
        self._gathered.append(event)
        # A reader that woke for nothing would take the GIL from the engine in every step.
        if self._stream or last:
            self._queue.put(self._gathered)
            self._gathered = []


class EngineClient:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._open: dict[str, Generation] = {}
        threading.Thread(target=self._route, name="rollserve-events", daemon=True).start()

    def submit(self, request: Request, stream: bool = False) -> Generation:
        generation = self._open[request.id] = Generation(self, request.id, stream)
        self._engine.add(request)
        return generation

    def cancel(self, request_id: str) -> None:
        if self._open.pop(request_id, None):
            self._engine.cancel(request_id)

    def close(self) -> None:
        self._engine.close()
        for generation in list(self._open.values()):
            generation.cancel()

    def _route(self) -> None:
        while (events := self._engine.events()) is not None:
            for event in events:
                last = isinstance(event, ErrorEvent) or event.finish_reason is not None
                find = self._open.pop if last else self._open.get
                if generation := find(event.request_id, None):
                    generation.deliver(event, last)
