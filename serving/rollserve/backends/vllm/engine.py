"""Runs requests on vLLM's engine core, and turns its tokens into events."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any
from uuid import uuid4

from msgspec import structs
from vllm.v1.engine import EngineCoreEventType, FinishReason

from rollserve.backends.vllm.adapters import VllmAdapter
from rollserve.backends.vllm.core import Core
from rollserve.backends.vllm.masks import refusal_in
from rollserve.backends.vllm.places import Places
from rollserve.backends.vllm.requests import core_request, must_replay
from rollserve.engine.output_processor import OutputProcessor
from rollserve.engine.sampling import LEAST_LOGPROB, broken_logits, score_of
from rollserve.engine.threaded import Command, ThreadedEngine
from rollserve.engine.tokenizer import Tokenizer
from rollserve.engine.types import Event, Request, Score
from rollserve.errors import GenerationError
from rollserve.ipc.stats import EngineStats, monitor


@dataclass
class _Sequence:
    request: Request
    matcher_key: str
    tokenizer: Tokenizer
    tokens: list[int] = field(default_factory=list)  # the whole reply so far
    # Each time that it is given to vLLM it gets these anew.
    core_id: str = ""
    priority: int = 0
    num_to_skip: int = 0  # tokens that are being replayed

    @cached_property
    def output(self) -> OutputProcessor:
        return OutputProcessor(self.request, self.tokenizer)


class VllmEngine(ThreadedEngine):
    """The core takes its steps by itself. Each one's outputs reach our thread as a command."""

    def __init__(self, core: Core, tokenizer: Tokenizer) -> None:
        self._core = core
        self._tokenizer = tokenizer
        lora, num_places = core.config.lora_config, core.config.scheduler_config.max_num_seqs
        self._places = Places(num_places, lora.max_loras if lora else 1)
        self._live: dict[str, _Sequence] = {}
        self._in_core: dict[str, _Sequence] = {}  # by `core_id`
        num_blocks = core.config.cache_config.num_gpu_blocks - 1  # one is never lent
        self._stats = EngineStats(blocks=num_blocks)
        self._is_open = True
        # The core compiles a grammar, once for all the requests that get the same key here.
        super().__init__(
            "rollserve-vllm", lambda source: uuid4().hex, core.process_images, {}, num_places
        )
        threading.Thread(target=self._listen, name="rollserve-vllm-steps", daemon=True).start()

    def stats(self) -> EngineStats:
        waiting = self._stats.waiting + self._places.num_waiting + len(self._images)
        return structs.replace(self._stats, waiting=waiting, step_began=self._step_began)

    def close(self) -> None:
        self._is_open = False
        super().close()
        self._core.client.shutdown()

    def call_core(self, function: Callable[[Any], object]) -> "Future[object]":
        """Calls a function with the core's client, on the one thread that may use that."""
        result: Future[object] = Future()

        def call() -> None:
            try:
                result.set_result(function(self._core.client))
            except Exception as error:
                result.set_exception(error)

        self._commands.put(call)
        return result

    def _listen(self) -> None:
        while step := self._core.next_step(lambda: self._is_open):
            self._commands.put(partial(self._take, step))

    def _next_command(self) -> Command | None:
        if self._commands.empty():
            self._fill_places()
        if not self._in_core:
            self._step_began = None
        return super()._next_command()

    def _admit(self, request: Request, matcher: str | None) -> None:
        self._require_room_to_resume(request, self._core.config.model_config.max_model_len)
        sequence = _Sequence(request, matcher or "", self._tokenizer, list(request.generated))
        self._live[request.id] = sequence
        # vLLM counts two loads of the same weights as two adapters.
        adapter = (
            request.adapter.request.lora_name if isinstance(request.adapter, VllmAdapter) else ""
        )
        self._places.add(request.id, request.group, adapter)
        monitor.reach(request.caller, "queued", request.id)

    def _drop(self, request_id: str) -> None:
        if sequence := self._live.pop(request_id, None):
            self._places.remove(request_id, sequence.request.group)
            self._withdraw(sequence)

    def _fill_places(self) -> None:
        while self._places.num_waiting:
            if name := self._places.make_room():
                self._withdraw(self._live[name])
                self._stats.preemptions += 1
            if not (started := self._places.start_next()):
                return
            sequence = self._live[started[0]]
            try:
                self._start(sequence, started[1])
            except Exception as error:
                self._outputs.put([self._fail(sequence.request, error)])

    def _start(self, sequence: _Sequence, priority: int) -> None:
        """Gives the core a sequence, from wherever its reply has got to."""
        request, tokens = sequence.request, sequence.tokens
        replayed = list(tokens) if must_replay(request, self._core) else []
        if tokens:
            request = replace(request, generated=() if replayed else tokens, prompt_logprobs=False)
        name = uuid4().hex  # a new one, as outputs under its last may still be on their way
        seen = self._images.encoded.get(request.id)
        theirs = core_request(
            self._core, name, request, replayed, sequence.matcher_key, priority, seen
        )
        monitor.reach(request.caller, "scheduled", request.id)  # as far as we can tell
        self._core.client.add_request(theirs)
        sequence.core_id, sequence.priority, sequence.num_to_skip = name, priority, len(replayed)
        self._in_core[name] = sequence
        self._step_began = self._step_began or time.monotonic()

    def _withdraw(self, sequence: _Sequence) -> None:
        if self._in_core.pop(sequence.core_id, None):
            self._core.client.abort_requests([sequence.core_id])

    def _take(self, step: Any) -> None:
        """Takes the outputs of one of the core's steps."""
        self._step_began = time.monotonic()
        if step.scheduler_stats:
            self._count(step.scheduler_stats)
        events: list[Event] = []
        for output in step.outputs:
            if sequence := self._in_core.get(output.request_id):
                try:
                    self._advance(sequence, output, events)
                except Exception as error:
                    events.append(self._fail(sequence.request, error))
        if events:
            self._outputs.put(events)
        self._fill_places()

    def _advance(self, sequence: _Sequence, output: Any, events: list[Event]) -> None:
        """Adds the events of one sequence's new tokens. Raises if it has failed."""
        request = sequence.request
        if output.finish_reason is not None:
            del self._in_core[sequence.core_id]
        if output.events:  # as it has when it begins, and after vLLM has preempted it
            self._places.has_run(sequence.priority)
            kinds = [event.type for event in output.events]
            self._stats.preemptions += kinds.count(EngineCoreEventType.PREEMPTED)
        if output.num_nans_in_logits:
            raise broken_logits()
        if output.finish_reason == FinishReason.ERROR:
            raise refusal_in(output.stop_reason) or GenerationError("vLLM failed. See the log")
        if output.prefill_stats:
            sequence.output.num_cached = output.prefill_stats.num_cached_tokens
        if output.new_prompt_logprobs_tensors and not sequence.tokens:
            sequence.output.prompt_scores = _scores(output.new_prompt_logprobs_tensors, request)
        scores = _scores(output.new_logprobs, request) if output.new_logprobs else None
        for index, token_id in enumerate(output.new_token_ids):
            if sequence.num_to_skip:
                sequence.num_to_skip -= 1
                continue
            sequence.tokens.append(token_id)
            events += (own := sequence.output.push(token_id, scores[index] if scores else None))
            if own and own[-1].finish_reason:
                return self._finish(request.id)
        if output.finish_reason is not None:
            raise GenerationError(f"vLLM ended the reply early, for {output.finish_reason}")
        return None

    def _count(self, theirs: Any) -> None:
        stats = self._stats
        stats.running = theirs.num_running_reqs
        stats.waiting = theirs.num_waiting_reqs + theirs.num_skipped_waiting_reqs
        stats.blocks_used = round(theirs.kv_cache_usage * stats.blocks)
        stats.cached_tokens += theirs.prefix_cache_stats.hits
        if drafts := theirs.spec_decoding_stats:
            stats.draft_tokens += drafts.num_draft_tokens
            stats.accepted_tokens += drafts.num_accepted_tokens


def _scores(theirs: Any, request: Request) -> list[Score]:
    """Converts vLLM's rows, each of which has the token in that place and then the likeliest."""
    scores = []
    for row in zip(theirs.logprob_token_ids.tolist(), theirs.logprobs.tolist(), strict=True):
        (token_id, logprob), *top = zip(*row, strict=True)
        scores.append(
            score_of((token_id, max(logprob, LEAST_LOGPROB), top[: request.top_logprobs]))
        )
    return scores
