"""Gives calls their turns at the handler, alone or in batches, in order of arrival."""

import logging
import threading
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from rollserve.errors import describe
from rollserve.messages import Output
from rollserve.messages.deferred import Turn, current_turn, show_life
from rollserve.worker.handler import Handler
from rollserve.worker.tickets import Inbox, Ticket, start_thread

logger = logging.getLogger(__name__)


class Turns:
    """Runs the handler on the main thread, as DJL does, unless a call is waiting there.

    That matters because warm-up code sets state that belongs to a thread: torch's grad mode, the
    CUDA device, an SQLite connection. Only a handler that reads deferred Outputs sees others.
    """

    def __init__(self, handler: Handler, inbox: Inbox) -> None:
        self._handler = handler
        self._inbox = inbox
        self._for_main: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._main_is_free = True  # read and written under the handler lock

    def serve(self) -> NoReturn:
        start_thread(self._deal)
        while True:
            self._for_main.get()()

    def _deal(self) -> None:
        while True:
            self._deal_one(self._inbox.wait())

    def _deal_one(self, first: Ticket) -> None:
        handler, inbox = self._handler, self._inbox
        # A batch has a turn of its own, which no one of its callers can cancel.
        turn = first.turn if handler.batch_size == 1 else Turn(inbox.handler_lock)
        turn.take()
        job = partial(self._run, inbox.gather(first, handler.batch_size, handler.batch_delay), turn)
        if self._main_is_free:
            self._main_is_free = False
            self._for_main.put(job)
        else:
            start_thread(job)

    def _run(self, tickets: list[Ticket], turn: Turn) -> None:
        current_turn.set(turn)
        deferred = []
        for ticket, output in answers(self._handler, tickets):
            if output._is_deferred:
                deferred.append((ticket, output))
            else:
                ticket.deliver(output)
        if threading.current_thread() is threading.main_thread():
            self._main_is_free = True
        turn.give_up()
        for ticket, output in deferred:  # only now, as their threads would think the turn theirs
            ticket.deliver(output)


def answers(handler: Handler, tickets: list[Ticket]) -> Iterator[tuple[Ticket, Output]]:
    """If a batch fails, each of its requests is tried alone, so that only the faulty ones do."""
    for ticket in tickets:
        if ticket.cancelled:
            ticket.close()
    if not (tickets := [ticket for ticket in tickets if not ticket.cancelled]):
        return
    for ticket in tickets:
        ticket.begin()
    show_life()  # as this may follow a wait for the batch to fill, or a try that failed
    try:
        outputs = handler.answer(tickets)
    except BaseException as error:
        alone = len(tickets) == 1
        if not alone:
            logger.warning(
                "A batch of %d failed, so each is tried alone: %s", len(tickets), describe(error)
            )
        failures = {t: handler.failure(t, error) for t in tickets if alone or t.begun}
    else:
        yield from zip(tickets, outputs, strict=True)
        return
    yield from failures.items()
    for ticket in tickets:
        if ticket not in failures:
            yield from answers(handler, [ticket])
