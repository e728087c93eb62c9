"""Keeps a worker alive, and knows whether the server is fit to take requests."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from typing import Literal

from rollserve import wire
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.server.worker_process import Messages, WorkerProcess

logger = logging.getLogger(__name__)

_RESTART_DELAYS = (0, 1, 3)  # seconds before each attempt to replace a dead worker

State = Literal["loading", "serving", "restarting", "failed"]


class UnavailableError(Exception):
    pass


class Supervisor:
    def __init__(self, load: wire.Load, settings: Settings) -> None:
        self.state: State = "loading"
        self._load = load
        self._settings = settings
        self._worker: WorkerProcess | None = None
        self._settled = asyncio.Event()  # clear during a restart, which requests wait out
        self._num_calls = 0

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Raises StartupError if the first worker fails. Returns if a later one cannot start."""
        try:
            worker: WorkerProcess | None = await self._start()
            on_ready()
            while worker:
                self._enter("serving")
                await worker.relay()
                self._enter("restarting")
                logger.error("Worker %d %s. Starting another.", worker.pid, await worker.stop())
                worker = await self._restart()
            logger.error("No worker will start. /ping now fails, so that we are replaced.")
        finally:
            self._enter("failed")
            if self._worker:
                await self._worker.stop()

    async def call(self, call: wire.Call) -> Messages:
        queue_size = self._settings.job_queue_size
        if self._num_calls >= queue_size + self._settings.max_rolling_batch_size:
            raise UnavailableError(f"The queue is full (job_queue_size={queue_size}). Try later.")
        if self.state == "loading":
            raise UnavailableError("The model is still loading. Wait until /ping answers 200.")
        self._num_calls += 1
        try:
            await self._settled.wait()
            if self.state != "serving" or self._worker is None:
                raise UnavailableError("The worker died and will not start again. See the log.")
            async with aclosing(self._worker.call(call)) as messages:
                async for message in messages:
                    yield message
        finally:
            self._num_calls -= 1

    def _enter(self, state: State) -> None:
        self.state = state
        if state == "restarting":
            self._settled.clear()
        else:
            self._settled.set()

    async def _start(self) -> WorkerProcess:
        worker = self._worker = await WorkerProcess.spawn()
        logger.info("Worker %d is loading the model", worker.pid)
        seconds = self._settings.model_loading_timeout
        try:
            await asyncio.wait_for(worker.load(self._load), seconds)
        except asyncio.TimeoutError:
            raise StartupError(
                f"The model did not load in {seconds} s. Raise option.model_loading_timeout."
            ) from None
        return worker

    async def _restart(self) -> WorkerProcess | None:
        for delay in _RESTART_DELAYS:
            await asyncio.sleep(delay)
            try:
                return await self._start()
            except StartupError as error:
                logger.error("%s", error)
                assert self._worker
                await self._worker.stop()
        return None
