"""What our engine and vLLM's share: a thread that steps whenever no message is waiting."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from functools import partial
from queue import SimpleQueue

from rollserve.engine.types import Event, Request


class ThreadedEngine(ABC):
    """All but the public methods run on that thread. If one raises, the worker goes down."""

    def __init__(self, name: str, live: Sized) -> None:
        """Starts the thread, so call it last. It steps while `live` has any requests."""
        self._step_began: float | None = None
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None is to close
        self._outbox: SimpleQueue[list[Event] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(live,), name=name, daemon=True)
        self._thread.start()

    def add(self, request: Request) -> None:
        self._inbox.put(partial(self._receive, request))

    def cancel(self, request_id: str) -> None:
        self._inbox.put(partial(self._drop, request_id))

    def events(self) -> list[Event] | None:
        return self._outbox.get()

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    @abstractmethod
    def _receive(self, request: Request) -> None: ...

    @abstractmethod
    def _drop(self, request_id: str) -> None: ...

    @abstractmethod
    def _work(self) -> None:
        """Take a step, and put any events in the outbox."""

    def _run(self, live: Sized) -> None:
        while True:
            if live and self._inbox.empty():
                self._step_began = time.monotonic()
                self._work()
                self._step_began = None
            elif message := self._inbox.get():
                message()
            else:
                return self._outbox.put(None)
