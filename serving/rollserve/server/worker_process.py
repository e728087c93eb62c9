"""One worker process, as the front sees it."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import AsyncGenerator, Callable, Mapping
from pathlib import Path

from rollserve import wire
from rollserve.config.placement import python_command
from rollserve.errors import NoMemoryError, StartupError
from rollserve.report import Report

Messages = AsyncGenerator[wire.Head | wire.Part, None]

MAX_BACKLOG_BYTES = 64 << 20  # of a stream, that its client has yet to read
_MESSAGE_OVERHEAD_BYTES = 256

_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")


class BrokenReplyError(Exception):
    """The rest of a reply will never come."""


class LoadCrashedError(StartupError):
    def __init__(self, status: int) -> None:
        self.fate = _describe_exit(status)
        super().__init__(f"The worker {self.fate} while it loaded the model.")


class _Mailbox:
    """A call's messages, on their way to its client. Bounded, since a slow one holds up nobody."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[wire.Head | wire.Part | BrokenReplyError] = asyncio.Queue()
        self._backlog = 0

    def put(self, message: wire.Head | wire.Part) -> bool:
        """False if the client is too far behind, and its reply has been broken off."""
        if self._backlog > MAX_BACKLOG_BYTES:
            self.fail(f"The client fell more than {MAX_BACKLOG_BYTES} bytes behind the stream.")
            return False
        self._backlog += _cost(message)
        self._queue.put_nowait(message)
        return True

    def fail(self, reason: str) -> None:
        self._queue.put_nowait(BrokenReplyError(reason))

    async def get(self) -> wire.Head | wire.Part:
        if isinstance(message := await self._queue.get(), BrokenReplyError):
            raise message
        self._backlog -= _cost(message)
        return message


def _cost(message: wire.Head | wire.Part) -> int:
    return len(message.data) + _MESSAGE_OVERHEAD_BYTES if isinstance(message, wire.Part) else 0


class WorkerProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        on_report: Callable[[Report], None],
    ) -> None:
        self.has_answered = False
        self._process = process
        self._reader = reader
        self._writer = writer
        self._on_report = on_report
        self._mailboxes: dict[str, _Mailbox] = {}
        # A child that the handler forked can hold the socket open after the worker has died.
        self._exit = asyncio.create_task(process.wait())
        self._exit.add_done_callback(lambda _: self._kill_group())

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
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *python_command(python, "rollserve.worker.main", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=sys.stderr,  # the log; standard output is for a command's own results
                env=environ,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the front, which lets requests finish
            )
        return cls(process, *await asyncio.open_unix_connection(sock=ours), on_report)

    @property
    def pid(self) -> int:
        return self._process.pid

    async def load(self, load: wire.Load) -> list[str]:
        """Returns the adapters that it could not load, and does without."""
        self._send(load)
        match await self._receive():
            case wire.Ready(lost_adapters):
                return lost_adapters
            case wire.LoadFailed(reason, out_of_memory):
                raise (NoMemoryError if out_of_memory else StartupError)(reason)
            case _:
                await self.stop()
                crash = LoadCrashedError(status := self._exit.result())
                raise NoMemoryError(str(crash)) if status == -signal.SIGKILL else crash

    async def relay(self) -> None:
        """Pass replies to their callers until the worker dies."""
        while message := await self._receive():
            assert isinstance(message, wire.Head | wire.Part)
            self.has_answered |= not message.more
            if (mailbox := self._mailboxes.get(message.id)) and not mailbox.put(message):
                self._cancel(message.id)

    async def call(self, call: wire.Call) -> Messages:
        """A Head, then any Parts. Closing this early cancels the call."""
        mailbox = self._mailboxes[call.id] = _Mailbox()
        try:
            self._send(call)
            while (message := await mailbox.get()).more:
                yield message
            self._mailboxes.pop(call.id, None)
            yield message
        finally:
            self._cancel(call.id)

    async def stop(self, reason: str | None = None) -> str:
        """End the worker and fail its calls. Returns how it ended."""
        self._writer.close()  # which a healthy worker takes as its cue
        await asyncio.wait([self._exit], timeout=2)
        if not self._exit.done():
            self._kill_group()
        fate = _describe_exit(await asyncio.shield(self._exit))
        for mailbox in self._mailboxes.values():
            mailbox.fail(f"{reason or f'The worker {fate}'} during this request. Try again.")
        return fate

    def _cancel(self, call_id: str) -> None:
        if self._mailboxes.pop(call_id, None):
            self._send(wire.Cancel(call_id))

    def _send(self, message: wire.ToWorker) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode(message))

    async def _receive(self) -> wire.ToFront | None:
        while True:
            try:
                (size,) = wire.LENGTH.unpack(await self._reader.readexactly(wire.LENGTH.size))
                message = wire.to_front.decode(await self._reader.readexactly(size))
            except (asyncio.IncompleteReadError, ConnectionError):
                return None
            if not isinstance(message, wire.Progress):
                return message
            self._on_report(message.report)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (often for want of memory)" if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"
