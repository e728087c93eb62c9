"""Our engine: schedule, run, sample, over and over, on a thread of its own."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from rollserve.engine.drafting import Drafter
from rollserve.engine.grammar import Compiler, Constraint
from rollserve.engine.recovery import Recovery
from rollserve.engine.runner import (
    PENDING,
    Chunk,
    Draw,
    Drawn,
    Logits,
    Overlapping,
    Runner,
    Running,
    StepPlan,
)
from rollserve.engine.sampling import Sampler, score
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.stopping import Transcript
from rollserve.engine.threaded import ThreadedEngine
from rollserve.engine.types import ErrorEvent, Event, ModelCard, Request, TokenEvent
from rollserve.errors import GenerationError, RequestError, describe, is_out_of_memory
from rollserve.vitals import Vitals, monitor

logger = logging.getLogger(__name__)


class _Live(NamedTuple):
    request: Request
    sampler: Sampler
    transcript: Transcript
    drafter: Drafter | None


class RollingEngine(ThreadedEngine):
    def __init__(
        self, runner: Runner, scheduler: Scheduler, model: ModelCard, draft_length: int = 0
    ) -> None:
        self._draft_length = draft_length
        self._runner = runner
        self._overlapping = runner if isinstance(runner, Overlapping) else None
        self._in_flight: tuple[StepPlan, Running] | None = None
        self._scheduler = scheduler
        self._tokenizer = model.tokenizer
        self._compiler = Compiler(model)
        self._recovery = Recovery(
            self._replay, scheduler, model.tokenizer.letter % model.vocab_size
        )
        self._unscheduled: set[str] = set()
        self._is_in_doubt = False
        self._compiling: dict[str, Future[Any]] = {}
        self._live: dict[str, _Live] = {}
        super().__init__("rollserve-engine", self._live)

    def vitals(self) -> Vitals:
        vitals = self._scheduler.vitals()
        vitals.step_began = self._step_began
        return vitals

    def _work(self) -> None:
        if events := self._step():
            self._outbox.put(events)
        if self._is_in_doubt and not self._live:  # when checking costs nobody their cache
            self._land()
            self._recovery.check()
            self._is_in_doubt = False

    def _receive(self, request: Request) -> None:
        if request.grammar is None:
            return self._admit(request, None)
        compiled = self._compiling[request.id] = self._compiler.submit(request.grammar.source)
        return compiled.add_done_callback(
            lambda _: self._inbox.put(partial(self._take_up, request))
        )

    def _take_up(self, request: Request) -> None:
        """Its grammar is ready, but it may have been cancelled meanwhile."""
        if compiled := self._compiling.pop(request.id, None):
            self._admit(request, compiled)

    def _admit(self, request: Request, compiled: Future[Any] | None) -> None:
        try:
            after = request.grammar.after if request.grammar else None
            sampler = Sampler(request, Constraint(compiled.result(), after) if compiled else None)
            drafter = (
                Drafter([*request.context, *request.generated]) if self._draft_length else None
            )
            transcript = Transcript(request, self._tokenizer)
            self._live[request.id] = _Live(request, sampler, transcript, drafter)
        except Exception as error:
            self._outbox.put([self._fail(request, error)])
        else:
            adapter = request.adapter.digest if request.adapter else b""
            scoring = request.prompt_logprobs and request.continues_prompt
            self._scheduler.add(request.id, request.prompt, adapter, scoring, request.generated)
            self._unscheduled.add(request.id)
            monitor.reach(request.caller, "queued", request.id)

    def _step(self) -> list[Event]:
        if self._overlapping:
            return self._overlapped_step(self._overlapping)
        plan = self._schedule()
        try:
            logits = self._runner.run(plan)
        except Exception as error:
            return self._recover(plan, error)
        ends = accumulate(chunk.num_logits for chunk in plan)
        return self._take(plan, [logits[a:b] for a, b in pairwise([0, *ends])])

    def _schedule(self) -> StepPlan:
        for chunk in (plan := self._scheduler.schedule()):
            if chunk.sequence_id in self._unscheduled:
                self._unscheduled.remove(chunk.sequence_id)
                request = self._live[chunk.sequence_id].request
                monitor.reach(request.caller, "scheduled", request.id)
        return plan

    def _overlapped_step(self, runner: Overlapping) -> list[Event]:
        """Starts a step, and only then reads the last one's tokens and turns them into text."""
        plan, failure = self._schedule(), None
        draws = [self._draw(chunk) for chunk in plan]
        try:
            running = runner.start(plan, draws) if plan else None
        except Exception as error:
            running, failure = None, error
        events = self._land()
        if failure:
            return events + self._recover([c for c in plan if c.sequence_id in self._live], failure)
        if running:
            self._in_flight = plan, running
            for chunk, draw in zip(plan, draws, strict=True):
                if draw and chunk.sequence_id in self._live:
                    self._expect_token(chunk.sequence_id)
            # A token that is chosen here on the host has to be known before the next step.
            if any(chunk.num_logits and not draw for chunk, draw in zip(plan, draws, strict=True)):
                events += self._land()
        return events

    def _draw(self, chunk: Chunk) -> Draw | None:
        _, sampler, _, drafter = self._live[chunk.sequence_id]
        return sampler.draw() if chunk.samples and not (chunk.num_scored or drafter) else None

    def _expect_token(self, request_id: str) -> None:
        request, sampler, _, _ = self._live[request_id]
        sampler.num_generated += 1
        if sampler.num_generated < request.max_new_tokens:
            self._scheduler.append(request_id, PENDING)
        else:
            self._scheduler.remove(request_id)

    def _land(self) -> list[Event]:
        """If waiting raises, the device has failed. So does this thread, and with it the worker."""
        flight, self._in_flight = self._in_flight, None
        return self._take(flight[0], flight[1].result()) if flight else []

    def _take(self, plan: StepPlan, results: Sequence[Drawn | Logits]) -> list[Event]:
        events: list[Event] = []
        for chunk, result in zip(plan, results, strict=True):
            if chunk.sequence_id not in self._live:  # it ended while this step was running
                continue
            try:
                if isinstance(result, Drawn):
                    events += self._accept(chunk.sequence_id, result)
                    continue
                if chunk.num_scored:
                    self._score(chunk, result)
                events += self._sample(chunk, result[chunk.num_scored :])
            except Exception as error:
                self._is_in_doubt |= not isinstance(error, RequestError)
                events.append(self._fail(self._live[chunk.sequence_id].request, error))
        return events

    def _accept(self, request_id: str, drawn: Drawn) -> list[TokenEvent]:
        _, sampler, transcript, _ = self._live[request_id]
        events = transcript.push(*sampler.accept(drawn))
        if events and events[-1].finish_reason:
            self._drop(request_id)
        else:
            self._scheduler.settle(request_id, drawn.token_id)
        return events

    def _recover(self, plan: StepPlan, error: Exception) -> list[Event]:
        logger.error("A step of %d sequences failed", len(plan), exc_info=error)
        culprit = self._recovery.blame(plan, error)
        return [self._fail(self._live[culprit[0]].request, culprit[1])] if culprit else []

    def _replay(self, plan: StepPlan) -> Logits:
        self._step_began = time.monotonic()  # or a long search for a culprit would pass for a stall
        return self._runner.run(plan)

    def _score(self, chunk: Chunk, rows: Logits) -> None:
        request, _, transcript, _ = self._live[chunk.sequence_id]
        following = request.prompt[chunk.start + 1 : chunk.start + 1 + chunk.num_scored]
        transcript.prompt_scores[chunk.start :] = [  # a preempted prompt starts again
            score(row, token_id, request.top_logprobs)
            for row, token_id in zip(rows, following, strict=False)
        ]

    def _sample(self, chunk: Chunk, rows: Logits) -> Iterator[Event]:
        """One token; and one more for each drafted token that turns out to be the one sampled."""
        request, sampler, transcript, drafter = self._live[chunk.sequence_id]
        guesses = iter(chunk.token_ids[len(chunk.token_ids) - chunk.num_drafted :])
        for row in rows:
            token_id, its_score = sampler.sample(row)
            yield from (events := transcript.push(token_id, its_score))
            if events and events[-1].finish_reason:
                self._drop(request.id)
                return
            was_drafted = token_id == next(guesses, None)
            self._scheduler.append(request.id, token_id, was_drafted)
            if drafter:
                drafter.push(token_id)
                limit = min(self._draft_length, request.max_new_tokens - sampler.num_generated - 1)
                self._scheduler.propose(request.id, drafter.draft(limit))
            if not was_drafted:
                return

    def _fail(self, request: Request, error: Exception) -> ErrorEvent:
        if not (refused := isinstance(error, RequestError)):
            logger.error("Request %s failed", request.caller or request.id, exc_info=error)
        self._drop(request.id)
        if is_out_of_memory(error):
            message = f"{describe(error)}. Send a shorter prompt, or ask for fewer tokens"
            return ErrorEvent(request.id, message, cause="out_of_memory")
        cause = error.cause if isinstance(error, RequestError | GenerationError) else "generation"
        return ErrorEvent(request.id, describe(error), refused, cause)

    def _drop(self, request_id: str) -> None:
        self._compiling.pop(request_id, None)
        self._live.pop(request_id, None)
        self._unscheduled.discard(request_id)
        self._recovery.forget(request_id)
        self._scheduler.remove(request_id)
