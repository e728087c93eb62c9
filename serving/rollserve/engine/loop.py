"""The engine's step loop: schedule, run, sample and detokenize, on a thread of its own."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from queue import Empty
from typing import Any, NamedTuple

from rollserve.engine.burst import Burst
from rollserve.engine.constraint import Constraint
from rollserve.engine.grammar import MatcherBuilder, Vocabulary
from rollserve.engine.host_sampling import HostSamplingRunner, SampleRows, sample_rows_in_numpy
from rollserve.engine.image_queue import EncodeImages
from rollserve.engine.output_processor import OutputProcessor
from rollserve.engine.recovery import Recovery
from rollserve.engine.runner import (
    PENDING,
    AsyncRunner,
    Chunk,
    ImageRunner,
    Logits,
    Runner,
    Sampled,
    SampleExtras,
    SampleParams,
    Step,
    StepPlan,
)
from rollserve.engine.sampling import Sampler, score_of
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.speculation.speculator import Speculator
from rollserve.engine.step_time import StepTime
from rollserve.engine.threaded import Command, ThreadedEngine
from rollserve.engine.types import Event, ModelInfo, Request
from rollserve.errors import RequestError
from rollserve.ipc.stats import EngineStats, monitor

logger = logging.getLogger(__name__)


@dataclass
class _RequestState:
    """A live request. Each part is made when first needed, so that one in the queue is small."""

    request: Request
    matcher: Any
    model: ModelInfo
    num_cached: int = 0  # of its prompt's tokens, when it was first scheduled

    @cached_property
    def sampler(self) -> Sampler:
        grammar = self.request.grammar
        constraint = Constraint(self.matcher, grammar) if grammar else None
        return Sampler(self.request, self.model.vocab_size, constraint)

    @cached_property
    def output(self) -> OutputProcessor:
        return OutputProcessor(self.request, self.model.tokenizer, self.num_cached)


# A request, the row of logits for its next token, and the draft tokens that have the rows after it.
_Wanted = tuple[_RequestState, int, Sequence[int]]


class _InFlight(NamedTuple):
    """Tokens that the runner is sampling."""

    plan: StepPlan
    step: Step
    wanted: list[_Wanted]
    wait: Callable[[], Sequence[Sampled | Exception]]


class RollingEngine(ThreadedEngine):
    """Continuous batching over any Runner."""

    def __init__(
        self,
        runner: Runner,
        scheduler: Scheduler,
        model: ModelInfo,
        speculator: Speculator | None = None,
        sample_rows: SampleRows = sample_rows_in_numpy,
        target_step_seconds: float | None = None,
        encode_images: EncodeImages = lambda request: None,
    ) -> None:
        """While any sequence is decoding, steps are sized to take about `target_step_seconds`."""
        self._runner = runner
        self._async_runner: AsyncRunner = (
            runner if isinstance(runner, AsyncRunner) else HostSamplingRunner(runner, sample_rows)
        )
        self._scheduler = scheduler
        self._speculator = speculator
        self._target_step_seconds = target_step_seconds
        self._step_time = StepTime()
        self._burst = Burst()
        self._model = model
        probe_token = model.tokenizer.letter % model.vocab_size
        self._recovery = Recovery(self._replay, scheduler, probe_token)
        self._in_flight: _InFlight | None = None
        self._in_flight_since = 0.0
        self._never_scheduled: set[str] = set()
        self._needs_check = False  # a request failed in a way that may be the model's fault
        self._live: dict[str, _RequestState] = {}
        vocabulary = partial(Vocabulary.of, model.tokenizer, model.vocab_size, model.eos_token_ids)
        images = runner.images if isinstance(runner, ImageRunner) else {}
        super().__init__(
            "rollserve-engine",
            MatcherBuilder(vocabulary).build,
            encode_images,
            images,
            scheduler.config.max_batch_size,
        )

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        stats.waiting += len(self._images)
        stats.step_began = self._step_began
        return stats

    def _next_command(self) -> Command | None:
        if self._live and (seconds := self._burst.seconds_to_wait(len(self._live))):
            with suppress(Empty):
                return self._commands.get(timeout=seconds)
        # A step that was left in flight would be timed with all the idle time after it.
        while (self._live or self._in_flight) and self._commands.empty():
            self._step_began = time.monotonic()
            self._work()
            self._step_began = None
        return super()._next_command()

    def _work(self) -> None:
        if events := self._step():
            self._outputs.put(events)
        if self._needs_check and not self._live:  # only when idle, as the check empties the cache
            self._collect()
            self._recovery.check()
            self._needs_check = False

    def _admit(self, request: Request, matcher: Any) -> None:
        self._require_room_to_resume(request, self._model.max_model_len)
        if not self._live:
            self._burst.begin(self._step_time.seconds(1))
        self._live[request.id] = _RequestState(request, matcher, self._model)
        self._scheduler.add(
            request.id,
            request.prompt,
            adapter=request.adapter.digest if request.adapter else b"",
            scoring=request.prompt_logprobs and request.continues_prompt,
            generated=request.generated,
            group=request.group,
            salt=request.salt,
            images=request.image_digests,
        )
        self._never_scheduled.add(request.id)
        monitor.reach(request.caller, "queued", request.id)

    def _step(self) -> list[Event]:
        """Submits a step, and returns the events of every step that has ended.

        On a device, the new step runs while the previous one's tokens become text. Its sampling is
        queued only after that, so penalties and grammars know every token, and hold nothing up.
        """
        plan = self._schedule()
        if not plan:
            return self._collect()
        self._burst.end(len(plan))
        began = time.monotonic()
        try:
            step = self._async_runner.submit(plan)
        except Exception as error:
            return self._collect() + self._recover(plan, error)
        events = self._collect()
        self._in_flight_since = began
        wanted, row = [], 0
        for chunk in plan:
            if state := self._live.get(chunk.sequence_id):  # or the previous step has just ended it
                if chunk.num_scored and (failure := self._score_prompt(state, chunk, step, row)):
                    events.append(failure)
                elif chunk.samples:
                    draft = chunk.token_ids[-chunk.num_drafted :] if chunk.num_drafted else ()
                    wanted.append((state, row + chunk.num_scored, draft))
            row += chunk.num_logits
        events += self._sample(plan, step, wanted)
        # A draft follows on from the last token, so the next step cannot start without that.
        return events + self._collect() if step.runs_on_host or self._speculator else events

    def _schedule(self) -> StepPlan:
        if self._speculator and (decoding := self._scheduler.only_decoding()):
            drafts = self._speculator.propose(
                [(sequence, self._live[sequence.id].request) for sequence in decoding],
                self._scheduler.config.draft_budget,
                self._step_time,
            )
            for sequence_id, draft in drafts.items():
                self._scheduler.propose(sequence_id, draft)
        seconds = self._target_step_seconds
        plan = self._scheduler.schedule(self._step_time.tokens_within(seconds) if seconds else None)
        if self._never_scheduled:
            with monitor.one_message():
                for chunk in plan:
                    if chunk.sequence_id in self._never_scheduled:
                        self._never_scheduled.remove(chunk.sequence_id)
                        state = self._live[chunk.sequence_id]
                        state.num_cached = chunk.start
                        monitor.reach(state.request.caller, "scheduled", chunk.sequence_id)
        return plan

    def _sample(self, plan: StepPlan, step: Step, candidates: list[_Wanted]) -> list[Event]:
        """Has the runner start to sample. Returns the events of the requests that fail at that."""
        failures: list[Event] = []
        wanted: list[_Wanted] = []
        params, extras = [], {}
        for each in candidates:
            try:
                sampler = each[0].sampler
                if sampler.num_generated < sampler.num_with_extras:
                    extras[len(wanted)] = sampler.extras()
            except Exception as error:
                failures.append(self._fail_alone(each[0], error))
            else:
                wanted.append(each)
                params.append(sampler.params())
        try:
            wait = step.sample([row for _, row, _ in wanted], params, extras)
        except Exception as error:
            return failures + self._recover(plan, error)
        self._in_flight = _InFlight(plan, step, wanted, wait)
        for state, _, _ in wanted:  # so that the next step can be planned before they are known
            state.sampler.num_generated += 1
            if state.sampler.num_generated < state.request.max_new_tokens:
                self._scheduler.append(state.request.id, PENDING)
            else:
                self._scheduler.remove(state.request.id)
        return failures

    def _collect(self) -> list[Event]:
        """Waits for the step in flight, if there is one, and returns its events.

        If the wait raises, the device has failed. That ends this thread, and with it the worker.
        """
        events: list[Event] = []
        is_timed = False
        while self._in_flight:
            (plan, step, wanted, wait), self._in_flight = self._in_flight, None
            results = wait()
            if not is_timed:
                num_tokens, is_timed = sum([len(chunk.token_ids) for chunk in plan]), True
                self._step_time.record(num_tokens, time.monotonic() - self._in_flight_since)
            following: list[_Wanted] = []  # those whose draft token was right get another
            for (state, row, draft), sampled in zip(wanted, results, strict=True):
                if self._live.get(state.request.id) is not state:  # it ended during the step
                    continue
                if isinstance(sampled, Exception):
                    events.append(self._fail_alone(state, sampled))
                elif self._accept(state, sampled, events) and draft and draft[0] == sampled[0]:
                    self._scheduler.accept_draft(state.request.id)
                    following.append((state, row + 1, draft[1:]))
            if following:
                events += self._sample(plan, step, following)
        return events

    def _accept(self, state: _RequestState, sampled: Sampled, events: list[Event]) -> bool:
        """Takes a sampled token, adds its events, and returns whether its request goes on."""
        request_id = state.request.id
        try:
            events += (own := state.output.push(sampled[0], state.sampler.accept(sampled)))
        except Exception as error:
            events.append(self._fail_alone(state, error))
            return False
        if own and own[-1].finish_reason:
            self._finish(request_id)
            return False
        self._scheduler.resolve_pending(request_id, sampled[0])
        return True

    def _score_prompt(
        self, state: _RequestState, chunk: Chunk, step: Step, first_row: int
    ) -> Event | None:
        """Waits for the scores of a chunk's prompt tokens. Returns an event if that fails."""
        request, count = state.request, chunk.num_scored
        following = request.prompt[chunk.start + 1 : chunk.start + 1 + count]
        extras = [SampleExtras(num_top=request.top_logprobs, token_id=i) for i in following]
        rows = range(first_row, first_row + len(extras))
        try:
            params = [SampleParams(wants_logprob=True)] * len(rows)
            scores = map(score_of, step.sample(rows, params, dict(enumerate(extras)))())
            state.output.prompt_scores[chunk.start :] = scores  # a preempted prompt starts again
        except Exception as error:
            return self._fail_alone(state, error)
        return None

    def _fail_alone(self, state: _RequestState, error: Exception) -> Event:
        self._needs_check |= not isinstance(error, RequestError)
        return self._fail(state.request, error)

    def _recover(self, plan: StepPlan, error: Exception) -> list[Event]:
        plan = [chunk for chunk in plan if chunk.sequence_id in self._live]
        logger.error("A step of %d sequences failed", len(plan), exc_info=error)
        if (culprit := self._recovery.blame(plan, error)) is None:
            return []
        sequence_id, its_error = culprit
        return [self._fail(self._live[sequence_id].request, its_error)]

    def _replay(self, plan: StepPlan) -> Logits:
        self._step_began = time.monotonic()  # or a long search for a culprit would pass for a stall
        return self._runner.run(plan)

    def _drop(self, request_id: str) -> None:
        self._live.pop(request_id, None)
        self._never_scheduled.discard(request_id)
        self._recovery.forget(request_id)
        if self._speculator:
            self._speculator.forget(request_id)
        self._scheduler.remove(request_id)
