"""The state of the call that a thread is working on: its handler lock, and its cancellation.

Calls to a handler never overlap, because users keep their state in globals. The one exception is a
call that is waiting for the engine: it releases the handler lock, and acquires it again to go on.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from rollserve.errors import CancelledError, Cause

# Large bodies that may be parsed at once. Each may take thirty times its size in memory.
_LARGE_PARSES = threading.Semaphore(2)


class HandlerLock:
    """Serialises calls to the handler, and tells the watchdog when its holder last progressed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.busy_since: float | None = None

    def acquire(self) -> None:
        self._lock.acquire()
        self.reset_watchdog()

    def reset_watchdog(self) -> None:
        self.busy_since = time.monotonic()

    def release(self) -> None:
        self.busy_since = None
        self._lock.release()


class ResumeState(NamedTuple):
    """What earlier workers did for a call before they died. It is empty on the first attempt."""

    log: bytes = b""
    scheduled: Sequence[str] = ()  # the ids of the sequences that had been in a step


class CallContext:
    """One call's hold on the handler lock, and its means of being cancelled."""

    def __init__(self, handler_lock: HandlerLock, call_id: str = "", arrived: float = 0) -> None:
        """A context that a whole batch shares has no `call_id`."""
        self.call_id = call_id
        self.arrived = arrived
        self.resume: ResumeState | None = None  # None if no other worker may take the call over
        self.cause: Cause | None = None  # of a failure that came after the status was sent
        self.holds_lock = False
        self.holds_parse_slot = False
        self.cancelled = False
        self.is_built_in = False  # no `handle` of the user's is under way
        self._handler_lock = handler_lock
        self._interrupt: Callable[[], None] | None = None

    def for_another_thread(self) -> "CallContext":
        return CallContext(self._handler_lock, self.call_id, self.arrived)

    def acquire_lock(self) -> None:
        self._handler_lock.acquire()
        self.holds_lock = True

    def release_lock(self) -> None:
        if self.holds_lock:
            self.holds_lock = False
            self._handler_lock.release()

    def reset_watchdog(self) -> None:
        if self.holds_lock:
            self._handler_lock.reset_watchdog()

    def cancel(self) -> None:
        self.cancelled = True
        if interrupt := self._interrupt:
            interrupt()

    def on_cancel(self, interrupt: Callable[[], None] | None) -> None:
        """Sets the function that `cancel` calls, and calls it now if that has already happened."""
        self._interrupt = interrupt
        if interrupt and self.cancelled:
            interrupt()

    @contextmanager
    def waiting(self, interrupt: Callable[[], None]) -> Iterator[None]:
        """Releases the handler lock for a wait, which `interrupt` ends if the call is cancelled."""
        held_lock = self.holds_lock
        self.release_lock()
        try:
            self.on_cancel(interrupt)
            if self.cancelled:
                raise CancelledError
            yield
        finally:
            self.on_cancel(None)
            if held_lock:
                self.acquire_lock()


current_call: ContextVar[CallContext | None] = ContextVar("current_call", default=None)
# An async handler's call may have many tasks and threads. Each copies this to take the lock.
current_async_call: ContextVar[CallContext | None] = ContextVar("current_async_call", default=None)


def current_call_id() -> str:
    context = current_call.get()
    return context.call_id if context else ""


def reset_watchdog() -> None:
    """Marks progress in work that holds the handler lock for long, so it is no stall."""
    if context := current_call.get():
        context.reset_watchdog()


@contextmanager
def handler_lock_released() -> Iterator[None]:
    """Lets other calls go ahead during long work of the built-in handler.

    Inside a user's `handle` it does nothing, since that code expects no other call to run here.
    """
    context = current_call.get()
    if context is None or not (context.is_built_in and context.holds_lock):
        yield
        return
    with context.waiting(lambda: None), _LARGE_PARSES:
        if context.cancelled:
            raise CancelledError
        context.holds_parse_slot = True
        try:
            yield
        finally:
            context.holds_parse_slot = False


@contextmanager
def parse_slot_released() -> Iterator[None]:
    """Within `handler_lock_released`, lets another large body be parsed while this one waits."""
    context = current_call.get()
    if context is None or not context.holds_parse_slot:
        yield
        return
    _LARGE_PARSES.release()
    try:
        yield
    finally:
        _LARGE_PARSES.acquire()


@contextmanager
def holding_handler_lock() -> Iterator[None]:
    """Holds the handler lock while a reply calls the user's code, such as a formatter."""
    context = current_call.get()
    if context is None and (shared := current_async_call.get()):
        context = shared.for_another_thread()
    if context is None or context.holds_lock:
        yield
        return
    context.acquire_lock()
    before = current_call.set(context)
    try:
        yield
    finally:
        current_call.reset(before)
        context.release_lock()
