"""One worker process, as the front sees it."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import AsyncGenerator

from rollserve import wire
from rollserve.errors import StartupError

Messages = AsyncGenerator[wire.Head | wire.Part, None]


class WorkerDiedError(Exception):
    pass


class WorkerProcess:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process = process
        self._reader = reader
        self._writer = writer
        self._replies: dict[str, asyncio.Queue[wire.Head | wire.Part | WorkerDiedError]] = {}
        # A child that the handler forked can hold the socket open after the worker has died.
        self._exit = asyncio.create_task(process.wait())
        self._exit.add_done_callback(lambda _: self._kill_group())

    @classmethod
    async def spawn(cls) -> "WorkerProcess":
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-u", "-m", "rollserve.worker", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the front, which lets requests finish
            )
        return cls(process, *await asyncio.open_unix_connection(sock=ours))

    @property
    def pid(self) -> int:
        return self._process.pid

    async def load(self, load: wire.Load) -> None:
        self._send(load)
        match await self._receive():
            case wire.LoadFailed(reason):
                raise StartupError(reason)
            case None:
                raise StartupError(f"The worker {await self.stop()} while it loaded the model.")

    async def relay(self) -> None:
        """Pass replies to their callers until the worker dies."""
        while message := await self._receive():
            assert isinstance(message, wire.Head | wire.Part)
            if replies := self._replies.get(message.id):
                replies.put_nowait(message)

    async def call(self, call: wire.Call) -> Messages:
        """A Head, then any Parts. Closing this early cancels the call."""
        replies = self._replies[call.id] = asyncio.Queue()
        more = True
        try:
            self._send(call)
            while more:
                if isinstance(message := await replies.get(), WorkerDiedError):
                    raise message
                more = message.more
                yield message
        finally:
            del self._replies[call.id]
            if more:
                self._send(wire.Cancel(call.id))

    async def stop(self) -> str:
        """End the worker and fail its calls. Returns how it ended."""
        self._writer.close()  # which a healthy worker takes as its cue
        await asyncio.wait([self._exit], timeout=2)
        if not self._exit.done():
            self._kill_group()
        fate = _describe_exit(await asyncio.shield(self._exit))
        for replies in self._replies.values():
            replies.put_nowait(
                WorkerDiedError(f"The worker {fate} during this request. Try again.")
            )
        return fate

    def _send(self, message: wire.ToWorker) -> None:
        if not self._writer.is_closing():
            self._writer.write(wire.encode(message))

    async def _receive(self) -> wire.ToFront | None:
        try:
            (size,) = wire.LENGTH.unpack(await self._reader.readexactly(wire.LENGTH.size))
            return wire.to_front.decode(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = " (often for want of memory)" if -status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-status).name}{hint}"
