"""Gives calls their turns at the handler, in order of arrival, and sends their replies."""

import logging
import threading
from collections.abc import Callable, Generator, Iterator
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from rollserve import framing, wire
from rollserve.errors import CancelledError, describe, is_out_of_memory
from rollserve.messages import Output
from rollserve.messages.deferred import EarlyFailureError, Turn, current_turn
from rollserve.messages.output import as_bytes
from rollserve.worker.handler import Handler

logger = logging.getLogger(__name__)


class Calls:
    """Runs the handler on the main thread, as DJL does, unless a call is waiting there.

    That matters because warm-up code sets state that belongs to a thread: torch's grad mode, the
    CUDA device, an SQLite connection. Only a handler that reads deferred Outputs sees others.
    """

    def __init__(self, send: Callable[[wire.ToFront], None]) -> None:
        self._send = send
        self._handler_lock = threading.Lock()
        self._turns: dict[str, Turn] = {}
        self._arrivals: SimpleQueue[wire.Call] = SimpleQueue()
        self._for_main: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._main_is_free = True  # read and written under the handler lock

    def add(self, call: wire.Call) -> None:
        self._turns[call.id] = Turn(self._handler_lock)
        self._arrivals.put(call)

    def cancel(self, call_id: str) -> None:
        if turn := self._turns.get(call_id):
            turn.cancel()

    def serve(self, handler: Handler) -> NoReturn:
        _start_thread(partial(self._deal_turns, handler))
        while True:
            self._for_main.get()()

    def _deal_turns(self, handler: Handler) -> None:
        while True:
            call = self._arrivals.get()
            turn = self._turns[call.id]
            turn.take()
            job = partial(self._run, handler, call, turn)
            if self._main_is_free:
                self._main_is_free = False
                self._for_main.put(job)
            else:
                _start_thread(job)

    def _run(self, handler: Handler, call: wire.Call, turn: Turn) -> None:
        current_turn.set(turn)
        try:
            output = Output() if turn.cancelled else handler(call)
        except BaseException as error:
            output = _failure(call.id, error)
        deferred = output._is_deferred  # then sending it is our code alone, and needs no turn
        if not deferred:
            self._finish(call.id, output, turn)
        if threading.current_thread() is threading.main_thread():
            self._main_is_free = True
        turn.give_up()
        if deferred:
            _start_thread(partial(self._finish, call.id, output, turn))

    def _finish(self, call_id: str, output: Output, turn: Turn) -> None:
        current_turn.set(turn)
        try:
            self._reply(call_id, output, turn)
        except BaseException as error:
            self._reply(call_id, _failure(call_id, error), turn)
        del self._turns[call_id]
        # An abandoned generator has `finally` blocks to run, and they too are the user's code.
        stream = output.stream_content
        if isinstance(stream, Generator) or output.finalize_function:
            borrowed = not turn.held
            if borrowed:
                turn.take()
            try:
                if isinstance(stream, Generator):
                    stream.close()
                output.execute_finalize()
            except BaseException:
                logger.exception("Finalizing request %s failed", call_id)
            if borrowed:
                turn.give_up()

    def _reply(self, call_id: str, output: Output, turn: Turn) -> None:
        """Raises only while nothing has been sent. The status waits for the first chunk."""
        if turn.cancelled:
            return
        chunks = None if output.stream_content is None else _chunks(output)
        try:
            data = output.read() if chunks is None else next(chunks, b"")
        except EarlyFailureError as failure:
            output._fail(failure)
            chunks, data = None, output.read()
        if not 200 <= (code := int(output.code)) <= 599:
            raise ValueError(f"Output.code must be an HTTP status from 200 to 599, not {code}")
        headers = {str(key): str(value) for key, value in output.properties.items()}
        self._send(wire.Head(call_id, code, headers, data, more=chunks is not None))
        if chunks is None:
            return
        last = b""
        try:
            while not turn.cancelled and (chunk := next(chunks, None)) is not None:
                self._send(wire.Part(call_id, chunk))
        except CancelledError:
            pass
        except BaseException as error:
            logger.exception("The stream of request %s failed", call_id)
            last = framing.stream_error(describe(error), 424, headers)
        self._send(wire.Part(call_id, last, more=False))


def _chunks(output: Output) -> Iterator[bytes]:
    formatter = output.stream_output_formatter
    for item in output.stream_content or ():
        yield as_bytes(formatter(item) if formatter else item)


def _failure(call_id: str, error: BaseException) -> Output:
    if not isinstance(error, CancelledError):
        logger.error("The handler failed on request %s", call_id, exc_info=error)
    reason = (str(error) or type(error).__name__).encode(errors="backslashreplace").decode()
    return Output().error(reason, 507 if is_out_of_memory(error) else 424)


def _start_thread(target: Callable[[], None]) -> None:
    threading.Thread(target=target, name="rollserve-call", daemon=True).start()
