"""Drafts tokens with a small model, which has a KV cache and a prefix cache of its own.

It computes a sequence only when asked to draft for it, so it costs a full batch nothing.
"""

import math
import time
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rollserve.config import MAX_DRAFT
from rollserve.engine.cache.manager import CacheManager
from rollserve.engine.host_sampling import SampleRows
from rollserve.engine.runner import Chunk, Runner, SampleParams
from rollserve.engine.sequence import SequenceState

_MAX_CHUNK = 256  # of a sequence that it is catching up on


class Query(NamedTuple):
    """Asks for the token that follows a sequence and its draft so far."""

    sequence_id: str
    draft: Sequence[int]
    params: SampleParams  # the served model's own, so that both draw with the same random number


class DraftModel:
    def __init__(
        self, runner: Runner, sample_rows: SampleRows, vocab_size: int, max_length: int
    ) -> None:
        """`vocab_size` counts the tokens that both models have."""
        self._runner, self._sample_rows = runner, sample_rows
        self._vocab_size = vocab_size
        capacity = runner.block_size * max(
            num_blocks for num_blocks, kind in runner.cache_groups if not kind.is_recurrent
        )
        self._max_length = min(max_length, capacity)
        self._cache = CacheManager(
            runner.cache_groups, runner.block_size, _MAX_CHUNK + MAX_DRAFT, prefix_caching=True
        )
        # Their `num_computed` counts no draft token. Those that prove right are computed again.
        self._sequences: dict[str, SequenceState] = {}
        self._prompt_token_seconds = 0.0  # It rises slowly, as a step may be held up

    def prepare(self, served: Sequence[SequenceState], saving: Callable[[str], float]) -> set[str]:
        """Catches up on the served model's sequences. Returns the ids that it can now draft for.

        A long prompt takes several calls, so that no stream has to wait for all of it. It is left
        alone while it would take longer than the seconds that drafts are expected to be `saving`.
        """
        self._cache.begin_step()
        ready, plan, budget = set(), [], _MAX_CHUNK
        for sequence in filter(None, map(self._follow, served)):
            if not sequence.num_uncomputed:  # it was preempted after the last draft
                continue
            seconds = sequence.num_uncomputed * self._prompt_token_seconds
            if sequence.num_uncomputed <= MAX_DRAFT + 1:
                ready.add(sequence.id)
            elif budget and seconds <= saving(sequence.id):
                count = min(budget, sequence.num_uncomputed - 1)
                plan.append(self._advance(sequence, count, samples=False))
                budget -= count
        if plan:
            began = time.monotonic()
            self._runner.run(plan)
            latest = (time.monotonic() - began) / (_MAX_CHUNK - budget)
            self._prompt_token_seconds = min(latest, 1.2 * self._prompt_token_seconds or latest)
        return ready

    def next_tokens(self, queries: Sequence[Query]) -> list[tuple[int, float] | None]:
        """Runs one step. Returns each token and its probability, or None for one of no use."""
        self._cache.begin_step()
        plan = []
        for sequence_id, draft, _ in queries:
            sequence = self._sequences[sequence_id]
            if draft:
                start = sequence.num_tokens + len(draft) - 1
                plan.append(self._chunk(sequence, draft[-1:], start, False, num_drafted=1))
            else:
                plan.append(self._advance(sequence, sequence.num_uncomputed, samples=True))
        params = [query.params._replace(wants_logprob=True) for query in queries]
        return [
            (token_id, math.exp(logprob)) if token_id < self._vocab_size and logprob <= 0 else None
            for token_id, logprob in self._sample_rows(
                self._runner.run(plan), range(len(plan)), params
            )
        ]

    def forget(self, sequence_id: str) -> None:
        if sequence := self._sequences.pop(sequence_id, None):
            self._cache.free(sequence)

    def _follow(self, served: SequenceState) -> SequenceState | None:
        """Returns its own copy of a sequence with blocks for a draft, or None if it has no room."""
        if served.num_tokens + MAX_DRAFT > self._max_length:
            self.forget(served.id)
            return None
        sequence = self._sequences.get(served.id) or SequenceState(
            served.id, served.group, served.prompt, array("i"), 0, b"", served.salt, False, False, 0
        )
        sequence.generated.extend(served.generated[len(sequence.generated) :])
        sequence.num_tokens = served.num_tokens
        if served.id not in self._sequences:
            if not self._cache.can_admit(sequence):
                return None
            self._cache.admit(sequence)
            self._sequences[served.id] = sequence
        if self._cache.reserve(sequence, sequence.num_computed, sequence.num_tokens + MAX_DRAFT):
            return sequence
        self.forget(served.id)
        return None

    def _advance(self, sequence: SequenceState, count: int, samples: bool) -> Chunk:
        start = sequence.num_computed
        # A token that only the served model has, such as a chat's markup, reads as the last one.
        token_ids = [min(i, self._vocab_size - 1) for i in sequence.token_ids(start, start + count)]
        sequence.num_computed += count
        self._cache.publish(sequence)
        return self._chunk(sequence, token_ids, start, samples)

    def _chunk(
        self,
        sequence: SequenceState,
        token_ids: Sequence[int],
        start: int,
        samples: bool,
        num_drafted: int = 0,
    ) -> Chunk:
        return Chunk(
            sequence.id,
            token_ids,
            start,
            len(sequence.prompt),
            sequence.block_tables,
            samples,
            num_drafted,
            state=self._cache.state_slots(sequence),
        )
