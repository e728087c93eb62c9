"""`engine=MPI` for a user's own handler: a process for each rank, and every call made on all.

Each rank is a worker like any other, whose front is rank 0. Only rank 0's replies are sent.
"""

import collections
import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, NoReturn, TypeVar

from rollserve import wire
from rollserve.config.placement import python_command
from rollserve.errors import StartupError, go_down
from rollserve.messages import Output
from rollserve.messages.batches import MiscountError
from rollserve.worker.handler import Handler, Mode, Step
from rollserve.worker.tickets import Inbox, Ticket

logger = logging.getLogger(__name__)
T = TypeVar("T")

# If one rank raises and another goes on, that one is waiting in a collective that will never end.
GRACE_SECONDS = 10


class Ranks:
    """Started before the handler is imported, since it may join its group right then."""

    def __init__(self, degree: int, load: wire.Load) -> None:
        self.degree = degree
        self._sockets: list[socket.socket] = []
        self._changed = threading.Condition()
        self._busy = set(range(1, degree))  # with loading, and then with the current call
        self._num_calls = 0
        for rank in range(1, degree):
            ours, theirs = socket.socketpair()
            with theirs:
                process = subprocess.Popen(
                    python_command(
                        sys.executable, "rollserve.worker.main", *[str(theirs.fileno())] * 2
                    ),
                    env=os.environ | _variables(rank, degree),
                    pass_fds=[theirs.fileno()],
                )
            logger.info("Rank %d is process %d", rank, process.pid)
            ours.sendall(wire.encode(load))
            self._sockets.append(ours)
            name = f"rollserve-rank-{rank}"
            threading.Thread(target=self._watch, args=(rank, ours), name=name, daemon=True).start()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)

    def begin(self, order: wire.Lockstep) -> None:
        self.wait()
        with self._changed:
            self._busy, self._num_calls = set(range(self.degree)), self._num_calls + 1
        for connection in self._sockets:
            connection.sendall(wire.encode(order))

    def end(self, rank: int, raised: bool) -> None:
        with self._changed:
            self._busy.discard(rank)
            self._changed.notify_all()
            if raised:
                timer = threading.Timer(GRACE_SECONDS, self._check, (rank, self._num_calls))
                timer.daemon = True
                timer.start()

    def _check(self, rank: int, call: int) -> None:
        with self._changed:
            if self._busy and call == self._num_calls:
                go_down(f"The handler raised on rank {rank}, and rank {min(self._busy)} is stuck")

    def _watch(self, rank: int, connection: socket.socket) -> None:
        reader = connection.makefile("rb")
        while len(size := reader.read(wire.LENGTH.size)) == wire.LENGTH.size:
            match wire.to_front.decode(reader.read(*wire.LENGTH.unpack(size))):
                case wire.LoadFailed(reason):
                    go_down(f"Rank {rank} failed to load: {reason}")
                case wire.Ready():
                    self.end(rank, raised=False)
                case wire.Head(code=code):
                    self.end(rank, raised=code != 200)
        go_down(f"Rank {rank} has gone")


class InLockstep:
    """Rank 0's handler."""

    knows_requests_by_id = False

    def __init__(self, handler: Handler, ranks: Ranks) -> None:
        if handler.mode == "async":
            raise StartupError(
                "An async handle() cannot keep step on several ranks. Use plain def."
            )
        self._handler = handler
        self._ranks = ranks
        self.batch_delay = handler.batch_delay
        ranks.wait()

    @property
    def mode(self) -> Mode:
        return self._handler.mode

    @property
    def batch_size(self) -> int:
        return self._handler.batch_size

    def answer(self, tickets: list[Ticket]) -> list[Output]:
        outputs = self._on_all(self._handler.answer, tickets, is_step=False)
        self._end_with(outputs[0])
        return outputs

    def step(self, tickets: list[Ticket]) -> list[Step]:
        steps = self._on_all(self._handler.step, tickets, is_step=True)
        self._end_with(steps[0].output)
        return steps

    def failure(self, ticket: Ticket, error: BaseException) -> Output:
        return self._handler.failure(ticket, error)

    def _on_all(self, call: Callable[[list[Ticket]], T], tickets: list[Ticket], is_step: bool) -> T:
        calls = [t.call if t.is_new else wire.Call(t.call.id, {}, []) for t in tickets]
        self._ranks.begin(wire.Lockstep(calls, [ticket.is_new for ticket in tickets], is_step))
        try:
            return call(tickets)
        except BaseException:
            self._ranks.end(0, raised=True)
            raise

    def _end_with(self, output: Output) -> None:
        if output.stream_content is None:
            self._ranks.end(0, raised=output.code >= 400)
        else:
            output.stream_content = stream = self._to_the_end(output.stream_content)
            next(stream)

    def _to_the_end(self, items: Iterable[Any]) -> Generator[Any, None, None]:
        """Even if the client leaves, since the other ranks' streams go on and need ours."""
        rest, raised = iter(items), True
        try:
            with contextlib.suppress(GeneratorExit):
                yield None  # so that it has begun, and closing it runs what follows
                for item in rest:  # noqa: UP028, which would close the stream too
                    yield item
            collections.deque(rest, maxlen=0)
            raised = False
        finally:
            self._ranks.end(0, raised)


def keep_step(handler: Handler, next_order: Callable[[], wire.Lockstep], inbox: Inbox) -> NoReturn:
    """On the other ranks."""
    while True:
        order, code = next_order(), 200
        tickets = [Ticket(call, inbox) for call in order.calls]
        for ticket, is_new in zip(tickets, order.are_new, strict=True):
            ticket.is_new = is_new
        try:
            is_step = order.is_step
            outputs = (
                [s.output for s in handler.step(tickets)] if is_step else handler.answer(tickets)
            )
            for output in outputs:
                collections.deque(output.stream_content or (), maxlen=0)
                output.execute_finalize()
                code = 424 if output.code >= 400 else code
        except MiscountError:  # only rank 0 need give answers
            pass
        except BaseException as error:
            code = handler.failure(tickets[0], error).code
        inbox.send(wire.Head("", code, {}, b""))


def launch_variables(degree: int) -> dict[str, str]:
    """For rank 0, from which the others inherit the address."""
    return _variables(0, degree) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port()}


def _variables(rank: int, degree: int) -> dict[str, str]:
    """torchrun's, and Open MPI's, which LMI's handlers read too."""
    ranks = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
    sizes = ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")
    return dict.fromkeys(ranks, str(rank)) | dict.fromkeys(sizes, str(degree))


def _free_port() -> str:
    """With a free one after it, on which the built-in handler would gather its ranks."""
    for _ in range(100):
        with (
            contextlib.suppress(OSError, OverflowError),
            socket.create_server(("127.0.0.1", 0)) as first,
        ):
            port = first.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return str(port)
    raise StartupError("There is no free port for the ranks to meet on.")
