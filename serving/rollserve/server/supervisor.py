"""Keeps a worker alive, and knows whether the server is fit to take requests."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path
from typing import Literal

from rollserve import wire
from rollserve.config.adapters import find_adapters
from rollserve.config.locate import Deployment
from rollserve.errors import StartupError
from rollserve.report import Report
from rollserve.server.requirements import python_for
from rollserve.server.worker_process import LoadCrashedError, Messages, WorkerProcess

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 25  # SageMaker sends SIGKILL 30 s after SIGTERM

# Seconds before each attempt to replace a dead worker. The count starts afresh only when one has
# answered a request or lived a while, so that one which dies as it starts is not tried forever.
_RESTART_DELAYS = (0, 1, 3)
_PROBATION_SECONDS = 60

State = Literal["loading", "serving", "restarting", "failed"]


class UnavailableError(Exception):
    pass


class Supervisor:
    def __init__(self, deployment: Deployment) -> None:
        self.state: State = "loading"
        self.num_calls = 0
        self._reports: dict[str, Report] = {}  # by model, since a handler may load several
        self.deployment = deployment
        self._settings = deployment.settings
        starts_with = find_adapters(deployment.model_dir, self._settings.lora_adapters)
        self.adapters = starts_with if self._settings.lora else {}
        self._python: Path | None = None
        self._worker: WorkerProcess | None = None
        self._settled = asyncio.Event()  # clear during a restart, which requests wait out

    @property
    def report(self) -> Report | None:
        """On the model that was loaded last."""
        return next(reversed(self._reports.values()), None)

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Raises StartupError if the first worker fails. Returns if later ones keep failing."""
        try:
            worker: WorkerProcess | None = await self.start()
            on_ready()
            delays = list(_RESTART_DELAYS)
            while worker:
                self._enter("serving")
                began = time.monotonic()
                await worker.relay()
                self._enter("restarting")
                logger.error("Worker %d %s", worker.pid, await worker.stop())
                if worker.has_answered or time.monotonic() - began > _PROBATION_SECONDS:
                    delays = list(_RESTART_DELAYS)
                worker = await self._restart(delays)
            logger.error("No worker will stay up. The model is given up, so that it is replaced.")
        finally:
            await self.stop()

    async def start(self) -> WorkerProcess:
        """A worker with the model loaded. Each one that dies on a rung rules that rung out."""
        seconds = self._settings.model_loading_timeout
        while True:
            try:
                return await asyncio.wait_for(self._load(), seconds)
            except asyncio.TimeoutError:
                raise StartupError(
                    f"The model did not load in {seconds} s. Raise option.model_loading_timeout."
                ) from None
            except LoadCrashedError as crash:
                if not self._blame_a_rung(crash):
                    raise

    async def stop(self) -> None:
        self._enter("failed")
        if self._worker:
            await self._worker.stop("The server stopped")
        self.deployment.scratch.remove()

    async def call(self, call: wire.Call) -> Messages:
        queue_size = self._settings.job_queue_size
        if self.num_calls >= queue_size + self._settings.max_rolling_batch_size:
            raise UnavailableError(f"The queue is full (job_queue_size={queue_size}). Try later.")
        if self.state == "loading":
            raise UnavailableError("The model is still loading. Wait until /ping answers 200.")
        self.num_calls += 1
        try:
            await self._settled.wait()
            if self.state != "serving" or self._worker is None:
                raise UnavailableError("The worker died and will not start again. See the log.")
            async with aclosing(self._worker.call(call)) as messages:
                async for message in messages:
                    yield message
        finally:
            self.num_calls -= 1

    async def _load(self) -> WorkerProcess:
        scratch = self.deployment.scratch.path
        model_dir = self.deployment.model_dir or scratch  # which is empty, for a bare Hub id
        named = self.deployment.archive and self.deployment.archive.model.get("requirementsFile")
        requirements = model_dir / (named or "requirements.txt")
        self._python = self._python or await python_for(requirements, scratch)
        worker = self._worker = await WorkerProcess.spawn(self._python, self._keep)
        logger.info("Worker %d is loading the model", worker.pid)
        properties = self.deployment.configuration.values()
        adapters = [adapter.properties() for adapter in self.adapters.values()]
        reports, is_restart = list(self._reports.values()), self.state == "restarting"
        for name in await worker.load(
            wire.Load(str(model_dir), properties, reports, adapters, is_restart)
        ):
            self.adapters.pop(name, None)
        return worker

    def _enter(self, state: State) -> None:
        self.state = state
        if state == "restarting":
            self._settled.clear()
        else:
            self._settled.set()

    def _keep(self, report: Report) -> None:
        self._reports[report.model_id] = report

    def _blame_a_rung(self, crash: LoadCrashedError) -> bool:
        for attempt in (attempt for report in self._reports.values() for attempt in report.rungs):
            if attempt.result == "running":
                attempt.result = "crashed"
                attempt.reason = f"the worker {crash.fate} in the {attempt.step} step"
                logger.warning("%s crashed: %s", attempt.name, attempt.reason)
                return True
        return False

    async def _restart(self, delays: list[int]) -> WorkerProcess | None:
        while delays:
            await asyncio.sleep(delays.pop(0))
            try:
                worker = await self.start()
            except StartupError as error:
                logger.error("%s", error)
                assert self._worker
                await self._worker.stop()
            else:
                logger.info("Worker %d has taken over", worker.pid)
                return worker
        return None
