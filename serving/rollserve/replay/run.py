"""Replays captured calls, a few at a time, and adds their comparisons to a report in order."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from rollserve.errors import ToolError
from rollserve.replay.capture import BadLine, Event
from rollserve.replay.compare import Comparison, compare
from rollserve.replay.report import Report
from rollserve.replay.request import Request
from rollserve.replay.target import Answer

_QUEUED_PER_THREAD = 4  # so that one long reply does not leave the other threads idle


def replay(
    events: Iterable[Event | BadLine],
    send: Callable[[Event], Answer],
    report: Report,
    concurrency: int = 1,
    limit: int | None = None,
) -> None:
    """Sends up to `limit` requests. If it has to stop, the report keeps what was compared."""
    pending: deque[tuple[Event, Future[Answer]]] = deque()

    def finish(down_to: int) -> None:
        while len(pending) > down_to:
            event, answer = pending.popleft()
            report.add(event.place, compare(event, answer.result(), report.tolerance))

    pool, num_sent = ThreadPoolExecutor(concurrency), 0
    try:
        for event in events:
            if isinstance(event, BadLine):
                report.add_bad_line(event)
            elif not event.request:
                report.add(event.place, Comparison("no_request"))
            elif Request.each_in(event.request)[0].manages_session:
                report.add(event.place, Comparison("session"))
            else:
                pending.append((event, pool.submit(send, event)))
                finish(concurrency * _QUEUED_PER_THREAD)
                if (num_sent := num_sent + 1) == limit:
                    break
        finish(0)
    except ToolError as error:
        if not report.depths:
            raise
        report.stopped = str(error)
    except KeyboardInterrupt:
        report.stopped = "It was interrupted."
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
