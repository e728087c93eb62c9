"""Drives a handler that batches for itself: one call for each step, with every live request.

DJL calls this rolling batch, and TorchServe continuous batching.
"""

from rollserve.messages.deferred import Turn, current_turn
from rollserve.worker.handler import Handler
from rollserve.worker.tickets import Inbox, Ticket
from rollserve.worker.turns import answers


def drive_steps(handler: Handler, inbox: Inbox) -> None:
    """Returns if the handler turns out to answer whole requests."""
    live: list[Ticket] = []
    turn = Turn(inbox.handler_lock)
    current_turn.set(turn)
    while handler.mode == "steps":
        room = handler.batch_size - len(live)
        first = inbox.wait() if not live else inbox.take(until=0) if room > 0 else None
        turn.take()
        if first and first.call.function:
            for ticket, output in answers(handler, [first]):
                ticket.deliver(output)
        elif first:
            live += inbox.gather(first, room, 0 if live else handler.batch_delay)
        live = _step(handler, live)
        turn.give_up()


def _step(handler: Handler, live: list[Ticket]) -> list[Ticket]:
    """Returns those that go on."""
    if handler.knows_requests_by_id:
        for ticket in (gone := [ticket for ticket in live if ticket.cancelled]):
            ticket.close()
        live = [ticket for ticket in live if ticket not in gone]
    if not live:
        return live
    for ticket in live:
        if ticket.is_new:
            ticket.begin()
    try:
        steps = handler.step(live)
        for ticket, (output, last) in zip(live, steps, strict=True):
            if not last and (data := output.read()):
                ticket.write(data, output)
            if not last:
                output.execute_finalize()
    except BaseException as error:
        # Nobody is tried again: a handler that is half-way through a step would skip a token.
        for ticket in live:
            ticket.deliver(handler.failure(ticket, error))
        return []
    for ticket, (output, last) in zip(live, steps, strict=True):
        ticket.is_new = False
        if last:
            ticket.deliver(output)
    return [ticket for ticket, step in zip(live, steps, strict=True) if not step.last]
