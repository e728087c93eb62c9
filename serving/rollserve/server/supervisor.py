"""Starts a model's replicas, balances requests among them, and tracks their health."""

import asyncio
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rollserve.artifacts.locate import Deployment
from rollserve.config.adapters import find_adapters
from rollserve.config.placement import Placement, replica_environments
from rollserve.errors import NoMemoryError, StartupError
from rollserve.ipc import wire
from rollserve.report import GENERATION, Report
from rollserve.resources import available_memory, format_bytes, visible_gpus
from rollserve.server.adapter_folders import permitted_folder
from rollserve.server.bodies import Bodies
from rollserve.server.errors import RefusalError, UnavailableError
from rollserve.server.pending_call import PendingCall
from rollserve.server.replica import BEST_FIRST, Replica, State
from rollserve.server.requirements import python_for
from rollserve.server.routing import PrefixRouter, idlest
from rollserve.server.sessions import Sessions
from rollserve.server.worker_process import LoadCrashedError, WorkerProcess

logger = logging.getLogger(__name__)

DRAIN_SECONDS = 25  # SageMaker sends SIGKILL 30 s after SIGTERM

_BUDGET_GRACE_SECONDS = 3


class Supervisor:
    """Owns one model's replicas, adapters, start-up reports and limit on open calls."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self._settings = settings = deployment.settings
        initial_adapters = find_adapters(deployment.model_dir, settings.lora_adapters)
        self.adapters = initial_adapters if settings.lora else {}
        tp_size = settings.tensor_parallel_degree
        num_ranks = tp_size and tp_size * settings.pipeline_parallel_degree
        self.replicas = [Replica(self._load, self._environments(num_ranks)[0])]
        self._reports: dict[str, Report] = {}  # by model, since a handler may load several
        self.num_calls = 0
        self.sessions = Sessions(settings)
        self.answers_ping = self.handler_has_sessions = False  # whether the user's code does
        self._router = PrefixRouter()
        seconds, setting = min(
            (settings.stall_timeout, "option.stall_timeout"),
            (settings.predict_timeout, "option.predict_timeout"),
            key=lambda limit: limit[0],
        )
        self.bodies = Bodies(settings.max_request_size, seconds, setting)
        self._python: Path | None = None
        # Workers load one at a time, so each sees the free memory and which candidates have failed.
        self._loading = asyncio.Lock()

    @property
    def state(self) -> State:
        return min((replica.state for replica in self.replicas), key=BEST_FIRST.index)

    @property
    def report(self) -> Report | None:
        """The start-up report of the model that was loaded last."""
        return next(reversed(self._reports.values()), None)

    @property
    def batch_size(self) -> int:
        """How many sequences a replica runs at once, which on a GPU only its worker can tell."""
        found = self.report.max_batch_size if self.report else None
        return found or self._settings.max_rolling_batch_size

    @property
    def cache_bytes(self) -> int:
        """The host's memory that the replicas' KV caches will take once they are full."""
        return sum(replica.cache_bytes for replica in self.replicas)

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Starts the replicas and keeps them alive, until cancelled or all have failed for good.

        Raises StartupError if a replica's first worker does not load.
        """
        try:
            await self.start()
            for replica in self.replicas:
                replica.state = "serving"
            on_ready()
            await asyncio.gather(*map(self._keep_alive, self.replicas))
        finally:
            await self.stop()

    async def start(self) -> None:
        """Loads the first replica, and then as many more as the hardware allows.

        Only the first can tell how many GPUs a replica takes, and so how many are spare.
        """
        await self._load(self.replicas[0])
        num_ranks = self._settings.tensor_parallel_degree
        if report := self.report:
            tp_size = num_ranks or report.tensor_parallel_degree or 1
            num_ranks = tp_size * report.pipeline_parallel_degree
        for environ in self._environments(num_ranks)[1:]:
            replica = Replica(self._load, environ)
            self.replicas.append(replica)
            await self._load(replica)
            self._check_caches()

    async def stop(self) -> None:
        await asyncio.gather(*(replica.stop() for replica in self.replicas))
        self.deployment.scratch.remove()

    def check_room(self) -> None:
        """Raises UnavailableError unless the queue has room. Only `running` takes a place."""
        queue_size = self._settings.job_queue_size
        if self.state == "loading":
            raise UnavailableError("The model is still loading. Wait until /ping answers 200.")
        if self.num_calls >= queue_size + self.batch_size * len(self.replicas):
            message = f"The queue is full (job_queue_size={queue_size}). Try later."
            raise UnavailableError(message, "overloaded")

    @contextmanager
    def running(self, pending: PendingCall, replica: Replica | None = None) -> Iterator[None]:
        """Runs a call on a replica, until its deadline or until the caller leaves the block."""
        self.check_room()
        seconds, key = self._settings.predict_timeout, "predict_timeout"
        # At the time budget the worker should reply with the text so far, which only it can write.
        # If it has not done so after a grace period, the front sends an error in time instead.
        budget = None if pending.call.function else self._settings.time_budget
        if budget and budget + _BUDGET_GRACE_SECONDS < seconds:
            seconds, key = budget + _BUDGET_GRACE_SECONDS, "time_budget"

        def withdraw() -> None:
            for holder in self.replicas:
                holder.queue.withdraw(pending)

        def expire() -> None:
            remedy = f"Ask for less, or raise option.{key}."
            pending.break_off(f"The request took more than {seconds:g} s. {remedy}", "timeout")
            withdraw()

        left = pending.call.arrived + seconds - time.monotonic()
        timer = asyncio.get_running_loop().call_later(left, expire)
        self.num_calls += 1
        try:
            self._assign(pending, replica)
            yield
        finally:
            self.num_calls -= 1
            timer.cancel()
            withdraw()

    def _assign(self, pending: PendingCall, replica: Replica | None = None) -> None:
        """Queues a call on `replica`, or else on the one that suits it."""
        replica = replica or self._choose(pending.call)
        if replica.state in ("serving", "restarting"):
            pending.replica_index = self.replicas.index(replica)
            replica.queue.add(pending)
        else:
            message = "The worker died and will not start again. See the log."
            pending.fail(RefusalError(503, "EngineException", message, "unavailable"))

    def _choose(self, call: wire.Call) -> Replica:
        if len(self.replicas) == 1:
            return self.replicas[0]
        if session := self.sessions.of(call):
            if (
                session.replica_index is None
                or self.replicas[session.replica_index].state == "failed"
            ):
                session.replica_index = self.replicas.index(self._choose_by_prefix(call))
            return self.replicas[session.replica_index]
        return self._choose_by_prefix(call)

    def _choose_by_prefix(self, call: wire.Call) -> Replica:
        generates = self.report is not None and self.report.task == GENERATION
        if generates and self._settings.enable_prefix_caching:
            return self._router.choose(self.replicas, call)
        return idlest(self.replicas)

    async def _keep_alive(self, replica: Replica) -> None:
        await replica.keep_alive(self._settings)
        for pending in replica.queue.give_up():
            self._assign(pending, replica if pending.call.function else None)

    def _check_caches(self) -> None:
        """Raises NoMemoryError if the replicas' KV caches cannot all be full at once.

        A cache's pages are committed only as it fills, so each worker saw the others' as free.
        """
        wanted = self.cache_bytes
        free = available_memory()
        if wanted > free:
            raise NoMemoryError(
                f"The KV caches of {len(self.replicas)} replicas take {format_bytes(wanted)}, and "
                f"{format_bytes(free)} is free after their weights. Lower "
                "option.kv_cache_memory_bytes, which is for each, or the number of workers."
            )

    def _environments(self, num_ranks: int | None) -> list[dict[str, str]]:
        """Returns, for each replica, the environment variables that select its hardware."""
        if Placement.from_launcher(os.environ):  # torchrun has already placed the ranks
            return [{}]
        return replica_environments(self._settings, num_ranks, visible_gpus())

    async def _load(self, replica: Replica) -> None:
        """Starts a worker for the replica, and falls back to the next candidate if it crashes.

        A crash during a restart rules nothing out, since that candidate has served before.
        """
        seconds = self._settings.model_loading_timeout
        async with self._loading:
            while True:
                try:
                    return await asyncio.wait_for(self._load_once(replica), seconds)
                except asyncio.TimeoutError:
                    raise StartupError(
                        f"The model did not load in {seconds} s. "
                        "Raise option.model_loading_timeout."
                    ) from None
                except LoadCrashedError as crash:
                    if replica.state == "restarting" or not self._mark_candidate_crashed(crash):
                        raise

    async def _load_once(self, replica: Replica) -> None:
        deployment, scratch = self.deployment, self.deployment.scratch.path
        model_dir = deployment.model_dir or scratch  # which is empty, for a bare Hub id
        self._python = self._python or await python_for(deployment.requirements, scratch)
        worker = replica.worker = await WorkerProcess.spawn(
            self._python, replica.environ, self._store_report
        )
        logger.info("Worker %d is loading the model", worker.pid)
        await self._check_adapters()
        load = wire.Load(
            str(model_dir),
            deployment.configuration.values(),
            list(self._reports.values()),
            [adapter.properties() for adapter in self.adapters.values()],
            is_restart=replica.state == "restarting",
            scratch=str(scratch),
        )
        ready = await worker.load(load)
        self.answers_ping, self.handler_has_sessions = (
            ready.answers_ping,
            ready.handler_has_sessions,
        )
        for name in ready.lost_adapters:
            self.adapters.pop(name, None)
        if report := self.report:
            replica.fingerprint, memory = report.fingerprint, report.memory
            replica.cache_bytes = memory.kv_cache if memory and report.device == "cpu" else 0
        for other in self.replicas:  # the files may have been changed since those loaded them
            if (
                other.worker
                and other.state == "serving"
                and other.fingerprint != replica.fingerprint
            ):
                other.worker.kill("was replaced, as the model's files have changed")

    async def _check_adapters(self) -> None:
        """Drops each adapter of a caller's that is no longer within the allowed folders."""
        for adapter in [adapter for adapter in self.adapters.values() if adapter.roots]:
            try:
                folder = await asyncio.to_thread(permitted_folder, adapter.src, adapter.roots)
            except RefusalError as refusal:
                logger.error("Cannot load adapter %r: %r", adapter.name, str(refusal))
                folder = None
            if self.adapters.get(adapter.name) is not adapter:  # a caller changed it meanwhile
                continue
            if folder:
                self.adapters[adapter.name] = adapter._replace(src=folder)
            else:
                del self.adapters[adapter.name]

    def _store_report(self, report: Report) -> None:
        self._reports[report.model_id] = report

    def _mark_candidate_crashed(self, crash: LoadCrashedError) -> bool:
        """Marks the candidate that was being tried as crashed. Returns False if there was none."""
        for attempt in (attempt for report in self._reports.values() for attempt in report.rungs):
            if attempt.result == "running":
                attempt.result = "crashed"
                attempt.reason = f"the worker {crash.how} in the {attempt.step} step"
                logger.warning("%s crashed: %s", attempt.name, attempt.reason)
                return True
        return False
