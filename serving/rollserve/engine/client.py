"""The callers' side of an engine: submits requests, and routes each step's events to them."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import Empty, SimpleQueue

from rollserve.engine.types import NO_TOKEN, Engine, ErrorEvent, Event, Request, TokenEvent
from rollserve.errors import CancelledError, GenerationError, RequestError
from rollserve.ipc.stats import CallProgress, monitor

# Describes one step's events of a generation, for the front.
Reporter = Callable[[list[Event]], CallProgress]

# A reader that does not stream is woken after this many events too, to check its reply's size.
_MAX_UNREAD_EVENTS = 256
_DEADLINE_CHECK_SECONDS = 0.1


class Generation:
    """The events of one or more requests, as they come. It ends when all have, or any fails.

    Either iterate over it, which waits on the reader's own thread, or `subscribe` to it.
    """

    def __init__(
        self,
        client: "EngineClient",
        requests: Sequence[Request],
        past: Iterable[TokenEvent],
        stream: bool,
        until: float | None,
        report: Reporter | None,
    ) -> None:
        self.report = report
        self.subscriber: Callable[[], None] | None = None
        self._client = client
        self._requests = requests
        self._unsent = deque(requests)
        self._running = dict.fromkeys(request.id for request in requests)
        self._stream = stream
        self._until = until
        self._has_begun = self._is_late = self._cancelled = False
        self._events: deque[Event] = deque(past)
        self._wakers: SimpleQueue[None] = SimpleQueue()

    def __iter__(self) -> Iterator[TokenEvent]:
        yield from self.ready_events()
        while not self.is_finished:
            self.wait()
            yield from self.ready_events()

    @property
    def is_finished(self) -> bool:
        """Whether the last event has been read."""
        return not self._running and (self._is_late or not self._events)

    def ready_events(self) -> Iterator[TokenEvent]:
        """Yields the events that have arrived, and never waits."""
        while self._events:
            event = self._events.popleft()
            if isinstance(event, ErrorEvent):
                self.cancel()
                kind = RequestError if event.refused else GenerationError
                raise kind(event.message, event.cause)
            if event.finish_reason:
                self._running.pop(event.request_id, None)
            self._has_begun = True
            yield event
        if self._cancelled and self._running:
            raise CancelledError
        if self._is_late and self._running:
            yield from self._cut_off()

    def wait(self) -> None:
        """Waits until there is more to read, or the time is up."""
        left = self._seconds_left()
        try:
            self._wakers.get(timeout=left)
        except Empty:
            left = 0
        self._is_late = left == 0

    def subscribe(self, subscriber: Callable[[], None]) -> None:
        """Calls a function now, and then whenever there is more to read, until `cancel`.

        It runs on the thread that serves every subscriber, so it must be quick and must not raise.
        """
        with self._client.delivering:
            self.subscriber = subscriber
            if self._until is not None:
                self._client.deadlines[self] = self._until
            subscriber()

    def cancel(self) -> None:
        """Stops the requests and wakes the reader. Safe from any thread, and in `__del__`."""
        self._cancelled = True
        self.subscriber = None
        self._unsent.clear()
        self._client.deadlines.pop(self, None)
        for request in self._requests:
            self._client.cancel(request.id)
        self._wakers.put(None)

    def send_next(self) -> None:
        """Gives the engine the next request that it has not had, if there is one."""
        try:
            request = self._unsent.popleft()
        except IndexError:
            return
        self._client.add(request, self)
        if self._cancelled:  # perhaps just now, by another thread
            self._client.cancel(request.id)

    def deliver(self, events: list[Event]) -> None:
        self._events += events
        num_ended = 0
        for event in events:
            if event.finish_reason:
                num_ended += 1
                self.send_next()
        if subscriber := self.subscriber:
            subscriber()
        # A reader that woke for nothing would take the GIL from the engine in every step.
        elif self._stream or num_ended or len(self._events) >= _MAX_UNREAD_EVENTS:
            self._wakers.put(None)

    def expire(self) -> None:
        """Tells the subscriber that the time is up."""
        self._is_late = True
        if subscriber := self.subscriber:
            subscriber()

    def _seconds_left(self) -> float | None:
        return None if self._until is None else max(0, self._until - time.monotonic())

    def _cut_off(self) -> list[TokenEvent]:
        """Ends the running requests, whose time is up, and returns a last event for each."""
        self.cancel()
        if not self._has_begun:  # an empty text is no answer, and its caller should try again
            raise GenerationError(
                "option.time_budget ran out before the first token. Try later, or send less",
                "timeout",
            )
        running, self._running = self._running, {}
        return [TokenEvent(each, NO_TOKEN, "", None, True, "time_budget") for each in running]


class EngineClient:
    """Shares an engine among callers. One thread of its own routes all their events."""

    def __init__(self, engine: Engine, max_batch_size: int) -> None:
        # Held while a subscriber is called, so that a reply's chunks leave in order.
        self.delivering = threading.Lock()
        self.deadlines: dict[Generation, float] = {}  # of those that have a subscriber
        self._closed = threading.Event()
        self._engine = engine
        self.max_batch_size = max_batch_size
        self._open: dict[str, Generation] = {}
        monitor.engines.add(engine)
        threading.Thread(target=self._route, name="rollserve-events", daemon=True).start()
        threading.Thread(target=self._expire, name="rollserve-deadlines", daemon=True).start()

    def submit(
        self,
        *requests: Request,
        past: Iterable[TokenEvent] = (),
        stream: bool = False,
        until: float | None = None,
        report: Reporter | None = None,
    ) -> Generation:
        """Starts requests, no more than a batch at once, so that a long list holds nobody up.

        Their events follow `past`, from an earlier worker. At the time `until` they are cut off.
        """
        generation = Generation(self, requests, past, stream, until, report)
        for _ in requests[: self.max_batch_size]:
            generation.send_next()
        return generation

    def add(self, request: Request, generation: Generation) -> None:
        self._open[request.id] = generation
        self._engine.add(request)

    def cancel(self, request_id: str) -> None:
        if self._open.pop(request_id, None):
            self._engine.cancel(request_id)

    def close(self) -> None:
        self._closed.set()
        self._engine.close()
        for generation in list(self._open.values()):
            generation.cancel()

    def _route(self) -> None:
        while (events := self._engine.events()) is not None:
            with self.delivering:
                self._deliver(events)

    def _expire(self) -> None:
        """Ends the streams whose time is up, even in the middle of a long step."""
        while not self._closed.wait(_DEADLINE_CHECK_SECONDS):
            for generation, until in self.deadlines.copy().items():
                if until <= time.monotonic():
                    self.deadlines.pop(generation, None)
                    with self.delivering:
                        generation.expire()

    def _deliver(self, events: list[Event]) -> None:
        """Sends the front one message for a step: its tokens, then the subscribers' chunks.

        The front must have a token before a client can see it, or a new worker could not resume
        after it. So readers on other threads get theirs only once that message has gone.
        """
        by_generation: defaultdict[Generation, list[Event]] = defaultdict(list)
        for event in events:
            find = self._open.pop if event.finish_reason else self._open.get
            if generation := find(event.request_id, None):
                by_generation[generation].append(event)
        for_readers = []
        with monitor.one_message():
            monitor.publish([g.report(own) for g, own in by_generation.items() if g.report])
            for generation, own in by_generation.items():
                if generation.subscriber:
                    generation.deliver(own)
                else:
                    for_readers.append(generation)
        for generation in for_readers:
            generation.deliver(by_generation[generation])
