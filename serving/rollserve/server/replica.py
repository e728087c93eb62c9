"""One copy of a model: a worker, and those that replace it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Literal

from rollserve import wire
from rollserve.errors import StartupError
from rollserve.server.worker_process import Messages, WorkerProcess

logger = logging.getLogger(__name__)

# Seconds before each attempt to replace a dead worker. The count starts afresh only when one has
# answered a request or lived a while, so that one which dies as it starts is not tried forever.
_RESTART_DELAYS = (0, 1, 3)
_PROBATION_SECONDS = 60

State = Literal["loading", "serving", "restarting", "failed"]


class UnavailableError(Exception):
    pass


class Replica:
    def __init__(
        self, load: Callable[["Replica"], Awaitable[None]], environ: Mapping[str, str]
    ) -> None:
        """`load` gives it a `worker` that is ready. `environ` is its share of the hardware."""
        self.state: State = "loading"
        self.environ = environ
        self.worker: WorkerProcess | None = None
        self.num_calls = 0
        self._load = load
        self._settled = asyncio.Event()  # clear during a restart, which requests wait out

    async def keep_alive(self) -> None:
        """Returns if its workers keep failing."""
        delays = list(_RESTART_DELAYS)
        while worker := self.worker:
            self.enter("serving")
            began = time.monotonic()
            await worker.relay()
            self.enter("restarting")
            logger.error("Worker %d %s", worker.pid, await worker.stop())
            if worker.has_answered or time.monotonic() - began > _PROBATION_SECONDS:
                delays = list(_RESTART_DELAYS)
            await self._restart(delays)
        logger.error("No worker will stay up. This copy of the model is given up.")
        self.enter("failed")

    async def stop(self) -> None:
        self.enter("failed")
        if self.worker:
            await self.worker.stop("The server stopped")

    async def call(self, call: wire.Call) -> Messages:
        self.num_calls += 1
        try:
            await self._settled.wait()
            if self.state != "serving" or self.worker is None:
                raise UnavailableError("The worker died and will not start again. See the log.")
            async with aclosing(self.worker.call(call)) as messages:
                async for message in messages:
                    yield message
        finally:
            self.num_calls -= 1

    def enter(self, state: State) -> None:
        self.state = state
        if state == "restarting":
            self._settled.clear()
        else:
            self._settled.set()

    async def _restart(self, delays: list[int]) -> None:
        while delays:
            await asyncio.sleep(delays.pop(0))
            try:
                await self._load(self)
            except StartupError as error:
                logger.error("%s", error)
                assert self.worker
                await self.worker.stop()
            else:
                assert self.worker
                logger.info("Worker %d has taken over", self.worker.pid)
                return
        self.worker = None
