"""A call as the front keeps it, with all that a new worker needs to resume it."""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Callable

from msgspec.structs import replace

from rollserve.errors import Cause
from rollserve.ipc import wire
from rollserve.ipc.stats import CallProgress, Stage
from rollserve.server.errors import BrokenReplyError, RefusalError

MAX_BACKLOG_BYTES = 64 << 20  # of a stream, that its client has yet to read
_MESSAGE_OVERHEAD_BYTES = 256

ReplyMessage = wire.Head | wire.Part


class PendingCall:
    def __init__(self, call: wire.Call) -> None:
        self.id = call.id
        self.call = call
        self.is_over = False  # no more is wanted from a worker
        self.cause: Cause | None = None
        self.deaths = 0  # of workers that were running it

        self.replica_index: int | None = None
        self.stage: Stage | None = None  # on its present worker
        self.is_past = False  # that worker is beyond the place at which the last one died

        self.began: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at = 0.0
        self.prompt_tokens = self.tokens = 0

        self._resume_log = bytearray()  # in one piece, which the garbage collector need not walk
        self._scheduled: set[str] = set()
        self._queue: asyncio.Queue[ReplyMessage | RefusalError] = asyncio.Queue()
        self._backlog = 0
        self._write_now: Callable[[bytes], bool] | None = None  # while the reader is waiting
        # Each is a count of chunks and their checksum: of those passed on to the client, and of
        # those that the present worker has written.
        self._passed = self._replayed = (0, 0)

    def attempt(self) -> wire.Call:
        """Returns the call to send to a new worker, with what earlier ones did for it."""
        self._replayed = (0, 0)
        return replace(
            self.call, resume_log=bytes(self._resume_log), scheduled=list(self._scheduled)
        )

    def reach(self, stage: Stage, sequence_id: str) -> None:
        if stage == "scheduled":
            self._scheduled.add(sequence_id)
        if self.stage != "scheduled":
            self.stage = stage
            if not (self.tokens or self.deaths):
                self.began = None if stage == "queued" else time.monotonic()

    def record_progress(self, progress: CallProgress) -> None:
        self.is_past = progress.is_past and self.deaths > 0
        self.prompt_tokens += progress.prompt_tokens
        self.tokens += progress.tokens
        self._resume_log += progress.resume_log
        if progress.tokens:
            self.last_token_at = time.monotonic()
            self.first_token_at = self.first_token_at or self.last_token_at

    def put(self, chunk: ReplyMessage) -> None:
        """Passes a chunk on to the client. It never waits, so a slow client holds up nobody."""
        if self.is_over:
            return
        if self._replayed != self._passed:
            self._drop_repeat(chunk)
        elif self._backlog > MAX_BACKLOG_BYTES:
            reason = f"The client fell more than {MAX_BACKLOG_BYTES} bytes behind the stream."
            self.break_off(reason, "slow_client")
        else:
            self._passed = self._replayed = _counting(chunk, self._passed)
            if chunk.more and self._write_now and self._write_now(chunk.data):
                return
            self._write_now = None  # later chunks have to queue behind this one
            self._backlog += len(chunk.data) + _MESSAGE_OVERHEAD_BYTES
            self._queue.put_nowait(chunk)
            self.is_over, self.cause = not chunk.more, chunk.cause or self.cause

    def shadow(self) -> "PendingCall":
        """Returns a copy with only what is needed to blame it for a worker's death."""
        shadow = PendingCall(wire.Call(self.id, {}, []))
        shadow.stage, shadow.is_past = self.stage, self.is_past
        return shadow

    def break_off(self, reason: str, cause: Cause) -> None:
        self.fail(BrokenReplyError(self.id, reason, cause))

    def fail(self, error: RefusalError) -> None:
        if self._passed[0] and not isinstance(error, BrokenReplyError):
            error = BrokenReplyError(self.id, str(error), error.cause)
        if not self.is_over:
            self.is_over, self.cause = True, error.cause
            self._queue.put_nowait(error)

    async def head(self) -> wire.Head:
        head = await self._next()
        assert isinstance(head, wire.Head)
        return head

    async def rest(self, write_now: Callable[[bytes], bool] | None = None) -> AsyncIterator[bytes]:
        """Yields the chunks after a head that has `more`.

        While the reader is idle, chunks go to `write_now` instead, which spares a task switch for
        each token. One for which that returns False is yielded.
        """
        while True:
            if self._queue.empty():
                self._write_now = write_now
            try:
                part = await self._next()
            finally:
                self._write_now = None
            if part.data:
                yield part.data
            if not part.more:
                return

    async def _next(self) -> ReplyMessage:
        if isinstance(chunk := await self._queue.get(), RefusalError):
            raise chunk
        self._backlog -= len(chunk.data) + _MESSAGE_OVERHEAD_BYTES
        return chunk

    def _drop_repeat(self, chunk: ReplyMessage) -> None:
        """Drops a chunk that a new worker has written again, and checks that it is the same."""
        self._replayed = _counting(chunk, self._replayed)
        differs = self._replayed[0] == self._passed[0] and self._replayed != self._passed
        if differs or not chunk.more:
            said = chunk.data[:500].decode(errors="replace").strip()
            why = f"It said {said}. " if chunk.cause else ""
            reason = f"The worker died, and the next could not resume this stream. {why}Try again."
            self.break_off(reason, "worker_died")


def _counting(chunk: ReplyMessage, before: tuple[int, int]) -> tuple[int, int]:
    return before[0] + 1, zlib.crc32(chunk.data, before[1])
