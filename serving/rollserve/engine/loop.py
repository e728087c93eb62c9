"""Our engine: schedule, run, sample, over and over, on a thread of its own."""

import logging
import threading
from queue import SimpleQueue

from rollserve.engine.runner import Logits, Runner
from rollserve.engine.sampling import Sampler
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.stopping import Transcript
from rollserve.engine.tokenizer import Tokenizer
from rollserve.engine.types import ErrorEvent, Event, Request
from rollserve.errors import describe

logger = logging.getLogger(__name__)


class RollingEngine:
    def __init__(self, runner: Runner, scheduler: Scheduler, tokenizer: Tokenizer) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._live: dict[str, tuple[Sampler, Transcript]] = {}
        # A request to add, the id of one to cancel, or None to close.
        self._inbox: SimpleQueue[Request | str | None] = SimpleQueue()
        self._outbox: SimpleQueue[list[Event] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="rollserve-engine", daemon=True)
        self._thread.start()

    def add(self, request: Request) -> None:
        self._inbox.put(request)

    def cancel(self, request_id: str) -> None:
        self._inbox.put(request_id)

    def events(self) -> list[Event] | None:
        return self._outbox.get()

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            if self._live and self._inbox.empty():
                if events := self._step():
                    self._outbox.put(events)
            elif (message := self._inbox.get()) is None:
                return self._outbox.put(None)
            elif isinstance(message, Request):
                self._admit(message)
            else:
                self._drop(message)

    def _admit(self, request: Request) -> None:
        try:
            self._live[request.id] = Sampler(request), Transcript(request, self._tokenizer)
        except Exception as error:
            self._outbox.put([self._fail(request.id, error)])
        else:
            self._scheduler.add(request.id, request.prompt)

    def _step(self) -> list[Event]:
        plan = self._scheduler.schedule()
        try:
            logits = self._runner.run(plan)
        except Exception as error:
            self._scheduler.rewind()
            return [self._fail(chunk.sequence_id, error) for chunk in plan]
        sampling = (chunk.sequence_id for chunk in plan if chunk.samples)
        rows = zip(sampling, logits, strict=True)
        return [event for request_id, row in rows for event in self._sample(request_id, row)]

    def _sample(self, request_id: str, logits: Logits) -> list[Event]:
        sampler, transcript = self._live[request_id]
        try:
            token_id, logprob = sampler.sample(logits)
            events = transcript.push(token_id, logprob)
        except Exception as error:
            return [self._fail(request_id, error)]
        if events and events[-1].finish_reason:
            self._drop(request_id)
        else:
            self._scheduler.append(request_id, token_id)
        return [*events]

    def _fail(self, request_id: str, error: Exception) -> ErrorEvent:
        logger.error("Generation %s failed", request_id, exc_info=error)
        self._drop(request_id)
        return ErrorEvent(request_id, describe(error))

    def _drop(self, request_id: str) -> None:
        self._live.pop(request_id, None)
        self._scheduler.remove(request_id)
