"""One replica of a model: its worker, which is restarted when it dies."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal

from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.server.metrics import metrics
from rollserve.server.replica_queue import ReplicaQueue
from rollserve.server.worker_process import WorkerProcess

logger = logging.getLogger(__name__)

# Deaths are counted until a worker has answered a request or outlived its probation. A death during
# a request may be that request's fault, and a few of those must not take the model down for all.
_MAX_FAILURES = 3  # failed loads, and deaths while idle
_MAX_BUSY_DEATHS = 10
_STALL_WEIGHT = 3  # a stall counts as this many deaths, as it keeps callers waiting for minutes
_PROBATION_SECONDS = 60
_RESTART_DELAYS = (0, 1, 3)  # seconds

State = Literal["loading", "serving", "restarting", "failed"]
BEST_FIRST: tuple[State, ...] = ("serving", "restarting", "loading", "failed")


class Replica:
    """A worker, its queue of calls, and the policy for restarting it."""

    def __init__(
        self, load: Callable[["Replica"], Awaitable[None]], environ: Mapping[str, str]
    ) -> None:
        """`load` starts a ready `worker` for a replica. `environ` selects its hardware."""
        self.state: State = "loading"
        self.environ = environ
        self.worker: WorkerProcess | None = None
        self.fingerprint: str | None = None  # of the files that its worker loaded
        self.cache_bytes = 0  # of the host's memory
        self.queue = ReplicaQueue()
        self._load = load
        self._failures = 0
        self._busy_deaths = 0

    async def keep_alive(self, settings: Settings) -> None:
        """Serves, and restarts the worker whenever it dies. Returns if workers keep failing."""
        is_first = True
        while worker := self.worker:
            self.state = "serving"
            began = time.monotonic()
            self.queue.open(worker)
            await worker.relay(self.queue.receive, settings)
            death = await worker.stop()
            self.state = "restarting"
            logger.error("Worker %d %s", worker.pid, death.how)
            metrics.count("worker_restarts")
            verdict = self.queue.close(death, worker.may_repeat)
            has_lasted = time.monotonic() - began > _PROBATION_SECONDS and not death.stuck
            if is_first or worker.has_answered or has_lasted:
                self._failures = self._busy_deaths = 0
            elif verdict == "idle":
                self._failures += 1
            elif verdict == "busy":
                self._busy_deaths += _STALL_WEIGHT if death.stuck else 1
            is_first = False
            await self._restart()
        logger.error("No worker will stay up. This copy of the model is given up.")
        self.state = "failed"

    async def stop(self) -> None:
        self.state = "failed"
        for pending in self.queue.give_up():
            pending.break_off("The server stopped during this request. Try again.", "unavailable")
        if self.worker:
            await self.worker.stop()

    async def _restart(self) -> None:
        while self._failures < _MAX_FAILURES and self._busy_deaths < _MAX_BUSY_DEATHS:
            await asyncio.sleep(_RESTART_DELAYS[min(self._failures + self._busy_deaths, 2)])
            try:
                await self._load(self)
            except (StartupError, OSError) as error:  # OSError: no process could be spawned
                logger.error("%s", error)
                self._failures += 1
                assert self.worker
                await self.worker.stop()
            else:
                assert self.worker
                logger.info("Worker %d has taken over", self.worker.pid)
                return
        self.worker = None
