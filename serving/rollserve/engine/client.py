"""The callers' side of an engine: each caller's events, as an iterator of its own."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from queue import SimpleQueue

from rollserve.engine.types import Engine, ErrorEvent, Event, Request, TokenEvent
from rollserve.errors import CancelledError, GenerationError, RequestError


class Generation:
    """The events of one or more requests, as they come. It ends when all have, or any fails."""

    def __init__(self, client: "EngineClient", requests: Sequence[Request], stream: bool) -> None:
        self._client = client
        self._requests = requests
        self._unsent = deque(requests)
        self._stream = stream
        self._cancelled = False
        self._gathered: list[Event] = []
        self._queue: SimpleQueue[list[Event] | None] = SimpleQueue()

    def __iter__(self) -> Iterator[TokenEvent]:
        num_running = len(self._requests)
        while num_running:
            if (events := self._queue.get()) is None:
                raise CancelledError
            for event in events:
                if isinstance(event, ErrorEvent):
                    self.cancel()
                    raise (RequestError if event.refused else GenerationError)(event.message)
                num_running -= event.finish_reason is not None
                yield event

    def cancel(self) -> None:
        """Free the requests' slots and wake the reader. Safe from any thread, and in `__del__`."""
        self._cancelled = True
        for request in self._requests:
            self._client.cancel(request.id)
        self._queue.put(None)

    def send_next(self) -> None:
        try:
            request = self._unsent.popleft()
        except IndexError:
            return
        self._client.add(request, self)
        if self._cancelled:  # perhaps just now, by another thread
            self._client.cancel(request.id)

    def deliver(self, event: Event, last: bool) -> None:
        self._gathered.append(event)
        # A reader that woke for nothing would take the GIL from the engine in every step.
        if self._stream or last:
            self._queue.put(self._gathered)
            self._gathered = []
        if last:
            self.send_next()


class EngineClient:
    def __init__(self, engine: Engine, max_batch_size: int) -> None:
        self._engine = engine
        self._max_batch_size = max_batch_size
        self._open: dict[str, Generation] = {}
        threading.Thread(target=self._route, name="rollserve-events", daemon=True).start()

    def submit(self, *requests: Request, stream: bool = False) -> Generation:
        """No more than a batch of them queue at once, so that a long list holds nobody up."""
        generation = Generation(self, requests, stream)
        for _ in requests[: self._max_batch_size]:
            generation.send_next()
        return generation

    def add(self, request: Request, generation: Generation) -> None:
        self._open[request.id] = generation
        self._engine.add(request)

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
