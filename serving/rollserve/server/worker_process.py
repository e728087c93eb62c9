"""One worker process, as the front sees it."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from asyncio.subprocess import DEVNULL, PIPE, Process
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from rollserve.config.placement import python_command
from rollserve.config.settings import Settings
from rollserve.errors import NoMemoryError, StartupError
from rollserve.ipc import wire
from rollserve.ipc.frames import READ_BYTES, FrameReader, encode_frame
from rollserve.ipc.stats import EngineStats
from rollserve.report import Report
from rollserve.server.metrics import metrics

_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")

# A shell that kills the worker's process group when its own input closes, as that does when the
# front dies. A stuck worker would not notice by itself, and nor would its children.
_KILL_ON_EOF = 'read -r _; kill -s KILL -- "-$0"'

_MAX_UNREAD_BYTES = 16 << 20

WorkerEvent = wire.Heartbeat | wire.CallUpdate
_REPLY_MESSAGES = (wire.Head, wire.Part)
Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Death(NamedTuple):
    how: str  # such as "exited with status 1"
    stuck: str | None = None  # where, if we killed it for that


class LoadCrashedError(StartupError):
    def __init__(self, status: int) -> None:
        self.how = _describe_exit(status)
        super().__init__(f"The worker {self.how} while it loaded the model.")


class WorkerProcess:
    def __init__(
        self,
        process: Process,
        killer: Process,
        to_worker: Streams,
        from_worker: Streams,
        incoming: socket.socket,
        on_report: Callable[[Report], None],
    ) -> None:
        self.started = datetime.now(timezone.utc)
        self.has_answered = False
        self.may_repeat = False
        self.heartbeat = wire.Heartbeat()
        self._process = process
        self._killer = killer
        self._writer, (self._reader, self._unused_writer) = to_worker[1], from_worker
        self._frames = FrameReader(wire.to_front)
        self._incoming = incoming
        self._on_report = on_report
        self._silence = 0.0  # counted in checks, so that a pause of the whole machine is none
        self._death: Death | None = None  # if it was we who killed it
        self._exit = asyncio.create_task(self._reap())

    @classmethod
    async def spawn(
        cls, python: Path, share: Mapping[str, str], on_report: Callable[[Report], None]
    ) -> "WorkerProcess":
        # The worker moves into the model folder, from where relative paths would lead elsewhere.
        caches = {v: Path(os.environ[v]).expanduser() for v in _CACHE_VARIABLES if os.getenv(v)}
        environ = (
            os.environ | dict(share) | {name: str(path.absolute()) for name, path in caches.items()}
        )
        environ["PATH"] = os.pathsep.join([str(python.parent), os.getenv("PATH", os.defpath)])
        # One for each way. If shared, a failed write would lose a dead worker's last messages.
        (to_worker, its_input), (from_worker, its_output) = socket.socketpair(), socket.socketpair()
        with its_input, its_output:
            descriptors = its_input.fileno(), its_output.fileno()
            process = await asyncio.create_subprocess_exec(
                *python_command(python, "rollserve.worker.main", *map(str, descriptors)),
                stdin=DEVNULL,
                stdout=sys.stderr,  # the log; standard output is for a command's own results
                env=environ,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the front, which lets requests finish
            )
        killer = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _KILL_ON_EOF, str(process.pid)),
            stdin=PIPE,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )
        incoming = from_worker.dup()
        streams = [await asyncio.open_unix_connection(sock=end) for end in (to_worker, from_worker)]
        return cls(process, killer, streams[0], streams[1], incoming, on_report)

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def is_behind(self) -> bool:
        """Whether it has much unread. Calls then wait in the front, where they can be withdrawn."""
        is_open = not self._writer.is_closing()
        return is_open and self._writer.transport.get_write_buffer_size() > _MAX_UNREAD_BYTES

    async def load(self, load: wire.Load) -> wire.Ready:
        """Has it load the model."""
        self.send(load)
        match await self._receive():
            case wire.Ready() as ready:
                self.may_repeat = ready.may_repeat
                return ready
            case wire.LoadFailed(reason, out_of_memory):
                raise (NoMemoryError if out_of_memory else StartupError)(reason)
            case _:
                await self.stop()
                crash = LoadCrashedError(status := self._exit.result())
                raise NoMemoryError(str(crash)) if status == -signal.SIGKILL else crash

    async def relay(
        self, listener: Callable[[Sequence[WorkerEvent]], None], settings: Settings
    ) -> None:
        """Passes on the worker's messages, until it dies or the watchdog kills it."""
        watching = asyncio.create_task(self._watchdog(settings))
        try:
            while message := await self._receive():
                self._silence = 0
                events: Sequence[WorkerEvent]
                if isinstance(message, wire.Updates):
                    events = message.messages
                else:
                    assert isinstance(message, WorkerEvent)
                    events = [message]
                if isinstance(message, wire.Heartbeat):
                    self._count(message)
                self.has_answered = self.has_answered or any(map(_completes_a_reply, events))
                listener(events)
        finally:
            watching.cancel()
            self.heartbeat = wire.Heartbeat()

    def send(self, message: wire.ToWorker) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode_frame(message))

    def kill(self, how: str, stuck: str | None = None) -> None:
        self._death = self._death or Death(how, stuck)
        if not self._exit.done():
            self._kill_group()

    async def stop(self) -> Death:
        self._writer.close()  # which a healthy worker takes as its cue
        await asyncio.wait([self._exit], timeout=2)
        if not self._exit.done():
            self._kill_group()
        status = await asyncio.shield(self._exit)
        self._unused_writer.close()
        return self._death or Death(_describe_exit(status))

    async def _watchdog(self, settings: Settings) -> None:
        patience = settings.handler_timeout
        while True:
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)
            steps = [stats.step_began for stats in self.heartbeat.engines]
            for where, began, limit in (
                ("in its handler", self.heartbeat.handler_busy_since, patience),
                *(("in a step", began, settings.stall_timeout) for began in steps),
            ):
                if began and self.heartbeat.sent - began > limit:
                    self.kill(f"was stuck {where} for {limit:g} s (option.stall_timeout)", where)
            if self._silence > patience:
                self.kill(
                    f"gave no sign of life for {patience:g} s (option.stall_timeout)", "anywhere"
                )
            self._silence += wire.HEARTBEAT_SECONDS

    def _count(self, heartbeat: wire.Heartbeat) -> None:
        def growth(total: Callable[[EngineStats], int]) -> int:
            return max(
                0, sum(map(total, heartbeat.engines)) - sum(map(total, self.heartbeat.engines))
            )

        metrics.count("prefix_cache_tokens", growth(lambda stats: stats.cached_tokens))
        metrics.count("preemptions", growth(lambda stats: stats.preemptions))
        metrics.count("draft_tokens", growth(lambda stats: stats.draft_tokens))
        metrics.count("accepted_draft_tokens", growth(lambda stats: stats.accepted_tokens))
        self.heartbeat = heartbeat

    async def _receive(self) -> wire.ToFront | None:
        while True:
            while not self._frames.messages:
                try:
                    data = await self._reader.read(READ_BYTES)
                except ConnectionError:
                    return None
                if not data:
                    return None
                self._frames.feed(data)
            message = self._frames.messages.popleft()
            if not isinstance(message, wire.Progress):
                return message
            self._on_report(message.report)

    async def _reap(self) -> int:
        """Waits for the worker to exit, cleans up after it, and returns its status."""
        status = await self._process.wait()
        self._kill_group()
        # A child that the handler forked may have left the group, and hold the socket open.
        with self._incoming, contextlib.suppress(OSError):
            self._incoming.shutdown(socket.SHUT_RD)  # which keeps what has been sent
        with contextlib.suppress(ProcessLookupError):
            self._killer.kill()
        await self._killer.wait()
        return status

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def _completes_a_reply(message: WorkerEvent) -> bool:
    return isinstance(message, _REPLY_MESSAGES) and not (message.more or message.cause)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (often for want of memory)" if -status == signal.SIGKILL else ""
    names = {known.value: known.name for known in signal.Signals}  # most real-time ones have none
    return f"was killed by {names.get(-status, f'signal {-status}')}{hint}"
