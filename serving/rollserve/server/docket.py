"""A replica's jobs: which to send to its worker next, and what becomes of them when that dies.

Any job that the worker was at may be what killed it. So the next worker gets those one at a time,
each on trial until it is past where it had been. If that worker dies too, with just one job that is
not yet past, we know the culprit.
"""

import logging
import time
from collections import deque
from typing import Literal

from rollserve import wire
from rollserve.server.job import Job
from rollserve.server.metrics import metrics
from rollserve.server.worker_process import Death, News, WorkerProcess

logger = logging.getLogger(__name__)

_TRIAL_SECONDS = (2, 10, 30)  # for which others wait, by the deaths that a job has seen
_MAX_DEATHS = 8  # for a job that kills workers at random, and so passes its trials
_CANCEL_SECONDS = 0.25  # for a cancellation to reach the engine

# The worker died with nothing to do; on some job; or on one that has now been refused.
Verdict = Literal["idle", "busy", "solved"]


class Docket:
    def __init__(self) -> None:
        self._worker: WorkerProcess | None = None
        self._waiting: deque[Job] = deque()
        self._sent: dict[str, Job] = {}
        self._on_trial: Job | None = None
        self._trial_ends = 0.0
        # Jobs that were withdrawn, and when. The step or the call that they were in may go on.
        self._leaving: dict[str, tuple[Job, float]] = {}

    def __len__(self) -> int:
        return len(self._waiting) + len(self._sent)

    def add(self, job: Job) -> None:
        self._waiting.append(job)
        self._send_more()

    def withdraw(self, job: Job) -> None:
        if job in self._waiting:
            self._waiting.remove(job)
        elif job.id in self._sent and self._worker:
            del self._sent[job.id]
            self._worker.send(wire.Cancel(job.id))
            self._leaving[job.id] = job.shadow(), time.monotonic()
            self._send_more()

    def open(self, worker: WorkerProcess) -> None:
        self._worker = worker
        self._send_more()

    def hear(self, message: News) -> None:
        if isinstance(message, wire.Stepped):
            for advance in message.advances:
                metrics.count("prompt_tokens", advance.prompt_tokens)
                metrics.count("generated_tokens", advance.tokens)
                if job := self._sent.get(advance.call_id):
                    job.advance(advance)
        elif isinstance(message, wire.Pulse):
            self._see_off(message)
        elif isinstance(message, wire.Reached):
            if job := self._sent.get(message.id) or self._leaving.get(message.id, (None,))[0]:
                job.reach(message.stage, message.sequence_id)
        elif job := self._sent.get(message.id):
            job.put(message)
            if not message.more:
                del self._sent[job.id]
            elif job.is_over:
                self.withdraw(job)
        self._send_more()

    def close(self, death: Death, may_repeat: bool) -> Verdict:
        jobs, leaving = list(self._sent.values()), [job for job, _ in self._leaving.values()]
        stages = ("scheduled",) if death.stuck == "in a step" else ("begun", "scheduled")
        suspects = [job for job in jobs + leaving if job.stage in stages]
        uncleared = [job for job in suspects if not job.is_past]
        culprit = uncleared[0] if len(uncleared) == 1 else None
        verdict: Verdict = "busy" if suspects else "idle"
        for job in suspects:
            job.deaths += 1
        for job in jobs:
            if job.stage and not (may_repeat and job.call.function is None):
                why = "Your handler may have acted on it, so it was not run again."
                job.break_off(f"The worker {death.fate} during this request. {why}", "worker_died")
            elif job.deaths >= (2 if job is culprit else _MAX_DEATHS):
                verdict = "solved"
                logger.error("Request %s is refused: %d workers died on it", job.id, job.deaths)
                reason = (
                    f"Workers died {job.deaths} times on this request, and the last {death.fate}."
                )
                job.break_off(f"{reason} Change it before you try again.", "worker_died")
            elif job.stage:
                metrics.count("resumed_requests")
            job.stage, job.is_past = None, False
        self._waiting = deque(self.give_up())
        return verdict

    def give_up(self) -> list[Job]:
        jobs = [*self._sent.values(), *self._waiting]
        self._worker, self._sent, self._waiting = None, {}, deque()
        self._on_trial, self._leaving = None, {}
        return [job for job in jobs if not job.is_over]

    def _see_off(self, pulse: wire.Pulse) -> None:
        """Whatever the worker is at now, it began after these had gone."""
        steps = (vitals.step_began for vitals in pulse.engines)
        began = min(filter(None, (pulse.handler_busy_since, *steps)), default=pulse.sent)
        self._leaving = {
            name: (job, left)
            for name, (job, left) in self._leaving.items()
            if left + _CANCEL_SECONDS > began
        }

    def _send_more(self) -> None:
        while self._waiting and self._worker and not (self._worker.is_behind or self._is_trying()):
            job = self._waiting.popleft()
            self._sent[job.id], self._on_trial = job, job if job.deaths else None
            self._trial_ends = time.monotonic() + _TRIAL_SECONDS[min(job.deaths, 3) - 1]
            self._worker.send(job.attempt())

    def _is_trying(self) -> bool:
        if (job := self._on_trial) is None or job.is_past or job.id not in self._sent:
            return False
        return time.monotonic() < self._trial_ends
