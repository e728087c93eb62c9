"""The calls that the front has sent: the queue of them, and the sending of each one's reply."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from queue import Empty, SimpleQueue

from rollserve import framing, wire
from rollserve.errors import CancelledError, describe, is_out_of_memory
from rollserve.messages import Output
from rollserve.messages.deferred import EarlyFailureError, Turn, current_turn, users_turn
from rollserve.messages.output import as_bytes

logger = logging.getLogger(__name__)


class Ticket:
    """One call, from its arrival to the end of its reply."""

    def __init__(self, call: wire.Call, inbox: "Inbox") -> None:
        self.call = call
        self.turn = Turn(inbox.handler_lock)
        self.arrived = time.monotonic()
        self.is_new = True  # to a handler that is called once for each step
        self._inbox = inbox
        self._headers: dict[str, str] | None = None

    @property
    def cancelled(self) -> bool:
        return self.turn.cancelled

    @property
    def begun(self) -> bool:
        """Whether its status has gone out."""
        return self._headers is not None

    def write(self, data: bytes, head: Output, more: bool = True) -> None:
        """Send a chunk. The first goes with the status and the headers of `head`."""
        if self.cancelled:
            return None
        if self.begun:
            return self._inbox.send(wire.Part(self.call.id, data, more))
        if not 200 <= (code := int(head.code)) <= 599:
            raise ValueError(f"Output.code must be an HTTP status from 200 to 599, not {code}")
        self._headers = _as_text(head.properties)
        return self._inbox.send(wire.Head(self.call.id, code, self._headers, data, more))

    def deliver(self, output: Output) -> None:
        """Finish; on a thread of its own if that is all our code, and may take long."""
        if output._is_deferred:
            start_thread(partial(self.finish, output, self.turn))
        else:
            self.finish(output, current_turn.get() or self.turn)

    def finish(self, output: Output, turn: Turn) -> None:
        """Send all that is left. `turn` is this thread's: in a batch, not the call's own."""
        current_turn.set(turn)
        try:
            if not self.cancelled:
                self._send(output)
        except BaseException as error:
            failure = failure_of(self.call.id, error)
            if self.begun:
                self._break_off(describe(error), failure.code)
            else:
                self._send(failure)
        self.close()
        # An abandoned generator has `finally` blocks to run, and they too are the user's code.
        stream = output.stream_content
        if isinstance(stream, Generator) or output.finalize_function:
            with users_turn():
                try:
                    if isinstance(stream, Generator):
                        stream.close()
                    output.execute_finalize()
                except BaseException:
                    logger.exception("Finalizing request %s failed", self.call.id)

    def close(self) -> None:
        self._inbox.open.pop(self.call.id, None)

    def _send(self, output: Output) -> None:
        """The status waits for the first chunk."""
        chunks = None if output.stream_content is None else _chunks(output)
        try:
            data = output.read() if chunks is None else next(chunks, b"")
        except EarlyFailureError as failure:
            output._fail(failure)
            chunks, data = None, output.read()
        if self.begun and output.code >= 400:
            return self._break_off(output._reason or data.decode(errors="replace"), output.code)
        self.write(data, output, more=chunks is not None)
        if chunks is not None:
            while not self.cancelled and (chunk := next(chunks, None)) is not None:
                self.write(chunk, output)
            self.write(b"", output, more=False)
        return None

    def _break_off(self, reason: str, code: int) -> None:
        self.write(framing.stream_error(reason, code, self._headers or {}), Output(), more=False)


class Inbox:
    def __init__(self, send: Callable[[wire.ToFront], None]) -> None:
        self.send = send
        self.handler_lock = threading.Lock()
        self.open: dict[str, Ticket] = {}
        self._arrivals: SimpleQueue[Ticket] = SimpleQueue()
        self._put_back: Ticket | None = None

    def add(self, call: wire.Call) -> None:
        self.open[call.id] = ticket = Ticket(call, self)
        self._arrivals.put(ticket)

    def cancel(self, call_id: str) -> None:
        if ticket := self.open.get(call_id):
            ticket.turn.cancel()

    def take(self, until: float | None = None) -> Ticket | None:
        """The oldest call that is still wanted, or None if none has come by that time."""
        while True:
            ticket, self._put_back = self._put_back, None
            try:
                timeout = None if until is None else max(0, until - time.monotonic())
                ticket = ticket or self._arrivals.get(timeout=timeout)
            except Empty:
                return None
            if not ticket.cancelled:
                return ticket
            ticket.close()

    def wait(self) -> Ticket:
        ticket = self.take()
        assert ticket
        return ticket

    def gather(self, first: Ticket, size: int, delay: float) -> list[Ticket]:
        """A batch. It waits for no more than `delay` seconds from the first call's arrival."""
        batch = [first]
        while len(batch) < size and not first.call.function:
            if (ticket := self.take(first.arrived + delay)) is None:
                break
            if ticket.call.function:  # which is for another function than `handle`
                self._put_back = ticket
                break
            batch.append(ticket)
        return batch


def failure_of(call_id: str, error: BaseException) -> Output:
    if not isinstance(error, CancelledError):
        logger.error("The handler failed on request %s", call_id, exc_info=error)
    return Output().error(reason_of(error), 507 if is_out_of_memory(error) else 424)


def reason_of(error: BaseException) -> str:
    return (str(error) or type(error).__name__).encode(errors="backslashreplace").decode()


def start_thread(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name="rollserve-call", daemon=True).start()


def _chunks(output: Output) -> Iterator[bytes]:
    formatter = output.stream_output_formatter
    for item in output.stream_content or ():
        yield as_bytes(formatter(item) if formatter else item)


def _as_text(properties: Mapping[str, object]) -> dict[str, str]:
    return {str(key): str(value) for key, value in properties.items()}
