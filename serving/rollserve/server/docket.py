"""A replica's jobs: which to send to its worker next, and what becomes of them when that dies.

Any job that was running may be what killed it. So the next worker gets those one at a time, each
on trial until it has gone past where it had been. If that worker dies too, we know the culprit.
"""

import logging
from collections import deque

from rollserve import wire
from rollserve.server.job import Job
from rollserve.server.metrics import metrics
from rollserve.server.worker_process import WorkerProcess

logger = logging.getLogger(__name__)

_TRIAL_STEPS = 4  # an engine may die a few steps beyond the last that the front has heard of
_MAX_DEATHS = 8  # for a job that kills workers at random, and so passes its trials


class Docket:
    def __init__(self) -> None:
        self._worker: WorkerProcess | None = None
        self._waiting: deque[Job] = deque()
        self._sent: dict[str, Job] = {}
        self._on_trial: Job | None = None

    def __len__(self) -> int:
        return len(self._waiting) + len(self._sent)

    def add(self, job: Job) -> None:
        self._waiting.append(job)
        self._send_more()

    def withdraw(self, job: Job) -> None:
        job.is_over = True
        if job in self._waiting:
            self._waiting.remove(job)
        # A trial goes on without its client, or the next job would be blamed for this one's work.
        elif job is not self._on_trial and job.id in self._sent and self._worker:
            del self._sent[job.id]
            self._worker.send(wire.Cancel(job.id))

    def open(self, worker: WorkerProcess) -> None:
        self._worker = worker
        self._send_more()

    def hear(self, message: wire.Begun | wire.Stepped | wire.Head | wire.Part) -> None:
        if isinstance(message, wire.Stepped):
            for advance in message.advances:
                metrics.count("prompt_tokens", advance.prompt_tokens)
                metrics.count("generated_tokens", advance.tokens)
                if job := self._sent.get(advance.call_id):
                    job.advance(advance)
        elif job := self._sent.get(message.id):
            if isinstance(message, wire.Begun):
                job.begin()
            else:
                job.put(message)
                if not message.more:
                    del self._sent[job.id]
                elif job.is_over:
                    self.withdraw(job)
        if (job := self._on_trial) and (job.id not in self._sent or job.num_steps >= _TRIAL_STEPS):
            self._on_trial = None
            if job.is_over:
                self.withdraw(job)
            self._send_more()

    def close(self, fate: str, may_repeat: bool) -> bool:
        """The worker has died. True if it was running a job."""
        jobs = list(self._sent.values())
        running = [job for job in jobs if job.is_running]
        culprit = running[0] if len(running) == 1 else self._on_trial
        for job in jobs:
            if job.is_running and not (may_repeat and job.call.function is None):
                why = "Your handler may have acted on it, so it was not run again."
                job.break_off(f"The worker {fate} during this request. {why}", "worker_died")
            elif job.is_running and job.deaths >= (1 if job is culprit else _MAX_DEATHS - 1):
                logger.error("Request %s is refused: %d workers died on it", job.id, job.deaths + 1)
                reason = (
                    f"Workers died {job.deaths + 1} times on this request, and the last {fate}."
                )
                job.break_off(f"{reason} Change it before you try again.", "worker_died")
            elif job.is_running and not job.is_over:
                metrics.count("resumed_requests")
            job.interrupt()
        self._waiting.extendleft(job for job in reversed(jobs) if not job.is_over)
        self._worker, self._sent, self._on_trial = None, {}, None
        return bool(running)

    def give_up(self) -> list[Job]:
        jobs = [*self._sent.values(), *self._waiting]
        self._worker, self._sent, self._on_trial, self._waiting = None, {}, None, deque()
        return [job for job in jobs if not job.is_over]

    def _send_more(self) -> None:
        while self._worker and self._waiting and not self._on_trial:
            job = self._waiting.popleft()
            self._sent[job.id], self._on_trial = job, job if job.deaths else None
            self._worker.send(job.attempt())
