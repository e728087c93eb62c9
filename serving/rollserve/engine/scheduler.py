"""Chooses the tokens to compute in each step. It handles integers, never tensors.

There are no prefill and decode phases. A sequence knows some tokens and has computed fewer, and
each step spends a token budget on closing those gaps. The sequences of one HTTP request are a
group, and it is among groups that the batch's places, the blocks and the budget are shared.
"""

import math
from array import array
from collections import Counter, deque
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from msgspec import structs

from rollserve.engine.cache.block_pool import NO_SALT, CacheSalt
from rollserve.engine.cache.manager import CacheManager
from rollserve.engine.runner import NO_STATE, CacheGroup, Chunk
from rollserve.engine.sequence import SequenceState
from rollserve.ipc.stats import EngineStats

_STEPS_BEFORE_WIDENING = 128
_STEPS_LEFT_FREE = 256
MIN_PREFILL_TOKENS = 24  # with fewer, a step would spend much of its time reading the weights


@dataclass(frozen=True)
class SchedulerConfig:
    cache_groups: Sequence[CacheGroup]
    block_size: int
    max_batch_size: int
    token_budget: int
    prefix_caching: bool = True
    # A sequence that grows past this length has other rotary frequencies, and is computed again.
    long_rope_after: int | None = None
    # Drafts fill a step up to this many tokens. In a larger step each costs what a sure one does.
    draft_budget: int = 16
    # A scored prompt token costs a row of logits, which can be a megabyte.
    score_budget: int = 64


class Scheduler:
    """Shares each step fairly among groups, and lets a group that is alone have all of it.

    Places and blocks go to the waiting group that has the fewest sequences running, and equals take
    turns. A group that has two more than that one gives up its newest. The oldest running sequence
    is never preempted, but for once if it passes `long_rope_after`, so none can starve.

    Every running sequence is in every plan, with a token at least. Half of the rest of the budget
    goes to prompts in turn, so that long ones end, and half to the shortest, so that short ones
    need not wait for that.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = self._widest = config
        self._steps_at_width = 0
        self._num_cached = self._num_preempted = self._num_drafted = self._num_accepted = 0
        self.cache = CacheManager(
            config.cache_groups, config.block_size, config.token_budget, config.prefix_caching
        )
        self._sequences: dict[str, SequenceState] = {}
        self._waiting: dict[str, deque[SequenceState]] = {}  # by group
        self._counter = count()
        self._num_steps = 0
        self._gave_way = "", 0  # the last group that a newcomer preempted, and the step
        self._running: dict[str, SequenceState] = {}  # oldest first
        self._widths: Counter[str] = Counter()  # how many of each group are running
        # Of the step that is being planned: its prefills, where each starts, and the budget left.
        self._prefilling: list[SequenceState] = []
        self._starts: dict[str, int] = {}
        self._spare = 0
        self._price_of_scoring = 1  # what a scored token takes of that

    def __len__(self) -> int:
        return len(self._sequences)

    def stats(self) -> EngineStats:
        blocks = self.cache.num_blocks
        return EngineStats(
            len(self._running),
            max(0, len(self._sequences) - len(self._running)),
            blocks - self.cache.num_free,
            blocks,
            self._num_cached,
            self._num_preempted,
            self._num_drafted,
            self._num_accepted,
        )

    def add(
        self,
        sequence_id: str,
        prompt: Sequence[int],
        adapter: bytes = b"",
        scoring: bool = False,
        generated: Sequence[int] = (),
        group: str = "",
        salt: CacheSalt = NO_SALT,
        images: Sequence[tuple[int, bytes]] = (),
    ) -> None:
        """Queues a sequence. The caller must see that, at its longest, it fits the cache alone."""
        sequence = self._sequences[sequence_id] = SequenceState(
            sequence_id,
            group or sequence_id,
            prompt,
            array("i", generated),
            len(prompt) + len(generated),
            adapter,
            salt,
            scoring=scoring and not generated,
            is_new=not generated,
            queued_at=next(self._counter),
            images=images,
        )
        self._waiting.setdefault(sequence.group, deque()).append(sequence)

    def append(self, sequence_id: str, token_id: int) -> None:
        """Adds a sampled token, or PENDING."""
        sequence = self._running[sequence_id]
        sequence.generated.append(token_id)
        sequence.num_tokens += 1
        sequence.scoring = False

    def accept_draft(self, sequence_id: str) -> None:
        """Notes that the last step had the newest token as a draft, so it is in the cache."""
        self._running[sequence_id].num_computed += 1
        self._num_accepted += 1

    def resolve_pending(self, sequence_id: str, token_id: int) -> None:
        """Puts a token in the place of PENDING. Its sequence may have been preempted."""
        if sequence := self._sequences.get(sequence_id):
            sequence.generated[-1] = token_id

    def propose(self, sequence_id: str, draft: Sequence[int]) -> None:
        """Sets the draft tokens to verify in the next step, if there is room to spare."""
        self._running[sequence_id].draft = draft

    def remove(self, sequence_id: str) -> None:
        if (sequence := self._sequences.pop(sequence_id, None)) is None:
            return
        if sequence_id not in self._running:
            self._dequeue(sequence)
            return
        self._stop_running(sequence)
        # Only as sequences end, so that widening and failing again cannot starve them all.
        if self.config != self._widest and self._steps_at_width >= _STEPS_BEFORE_WIDENING:
            self.narrow(2 * self.config.max_batch_size, 2 * self.config.token_budget)

    def narrow(self, batch_size: int, token_budget: int) -> None:
        """Takes smaller steps, after `rewind`. They double again as sequences end."""
        self._steps_at_width = 0
        self.config = replace(
            self._widest,
            max_batch_size=min(batch_size, self._widest.max_batch_size),
            token_budget=min(token_budget, self._widest.token_budget),
        )

    def widen(self) -> None:
        self.config = self._widest

    def only_decoding(self) -> list[SequenceState]:
        """Returns the running sequences, if they all decode and leave room for drafts."""
        if len(self._running) >= self.config.draft_budget:
            return []
        running = list(self._running.values())
        return running if all(sequence.is_decoding for sequence in running) else []

    def schedule(self, timely_budget: int | None = None) -> list[Chunk]:
        """Plans a step, and counts its tokens as computed. If it then fails, call `rewind`.

        While any sequence is decoding, the step keeps to `timely_budget` tokens, but for a few
        that let prompts go on.
        """
        self._steps_at_width += 1
        self._num_steps += 1
        self.cache.begin_step()
        # Every preemption comes before `_advance` publishes a block, which would stay unfilled.
        if self.config.long_rope_after:
            for sequence in [s for s in self._running.values() if self._needs_long_rope(s)][::-1]:
                self._requeue(sequence)
        for sequence in [s for s in self._running.values() if s.num_tokens > s.num_slots]:
            self._grow(sequence)
        self._rebalance()

        self._starts, self._spare = {}, self.config.token_budget - len(self._running)
        running = self._running.values()
        if timely_budget is not None and any(sequence.is_decoding for sequence in running):
            self._spare = min(self._spare, max(timely_budget - len(running), MIN_PREFILL_TOKENS))
        self._price_of_scoring = math.ceil((self._spare + len(running)) / self.config.score_budget)
        # Those that could use more than one token. Most steps have none, and only decode.
        self._prefilling = [s for s in running if s.num_tokens - s.num_computed > 1 or s.scoring]
        self._prefill(until=self._spare // 2, order=_queued_at)
        self._prefill(until=0, order=lambda sequence: sequence.num_uncomputed)
        prefills = {sequence.id: self._prefill_chunk(sequence) for sequence in self._prefilling}
        plan = [prefills.get(sequence.id) or self._decode_chunk(sequence) for sequence in running]
        self._add_drafts(plan)
        return plan

    def rewind(self) -> None:
        """Empties the cache after a failed step, so that every sequence is computed again."""
        while self._running:
            self._preempt(next(reversed(self._running.values())))
        self.cache.reset_prefix_cache()

    def replay(self, chunk: Chunk) -> Iterator[Chunk]:
        """Yields chunks that compute a sequence up to this chunk's end, alone, after `rewind`."""
        drafted = chunk.token_ids[len(chunk.token_ids) - chunk.num_drafted :]
        known = self._sequences[chunk.sequence_id].token_ids(0, chunk.end)
        token_ids = [*known, *drafted][: chunk.end]
        tables, budget = self.cache.tables_when_alone(chunk.end), self.config.token_budget
        for start in range(0, chunk.end, budget):
            yield structs.replace(
                chunk,
                token_ids=token_ids[start : start + budget],
                start=start,
                block_tables=tables,
                samples=chunk.samples and start + budget >= chunk.end,
                num_drafted=0,
                num_scored=0,
                state=NO_STATE,
            )

    def _grow(self, sequence: SequenceState) -> None:
        """Finds blocks for a sequence's next chunk by preempting, itself if need be."""
        while sequence.id in self._running:
            if self.cache.reserve(sequence, sequence.num_computed, sequence.num_tokens):
                return
            self._preempt(self._newest_of_widest())

    def _rebalance(self) -> None:
        """Admits the sequences of narrow groups for which wide groups have left no room."""
        while self._waiting and max(self._widths.values(), default=0) > 1:
            prefilling = {s.group for s in self._running.values() if s.num_uncomputed > 1}
            newcomer = min(self._next_in_line(prefilling), key=_queued_at, default=None)
            if newcomer is None or (self._has_a_place() and self._has_blocks(newcomer)):
                return  # it is admitted once there are tokens for it
            victims = self._may_give_way_to(newcomer)
            if not (victims and self._has_blocks(newcomer, without=victims)):
                return
            for victim in victims:
                self._preempt(victim)
                self._gave_way = victim.group, self._num_steps
                if self._admit(newcomer):
                    break
            else:
                return

    def _may_give_way_to(self, newcomer: SequenceState) -> list[SequenceState]:
        """Returns the sequences that may be preempted for a newcomer, widest groups first.

        Each leaves its group no narrower than the newcomer's.
        """
        places, ranked = Counter[str](), []
        for age, sequence in enumerate(self._running.values()):
            places[sequence.group] += 1
            if places[sequence.group] >= self._widths[newcomer.group] + 2:
                ranked.append((places[sequence.group], age, sequence))
        return [sequence for _, _, sequence in sorted(ranked, reverse=True)]

    def _prefill(self, until: int, order: Callable[[SequenceState], int]) -> None:
        """Spends the spare budget on prefills, running or waiting, down to `until`."""
        may_admit = True
        while self._spare > until:
            begun = [s for s in self._prefilling if self._wants_budget(s)]
            # A group prefills one prompt at a time, so that its next can share that one's blocks.
            prefilling = {sequence.group for sequence in begun}
            heads = self._next_in_line(prefilling) if may_admit and self._has_a_place() else []
            if heads and not self._has_room(first := min(heads, key=_queued_at)):
                # Others may pass it only while it has to wait for older sequences anyway.
                younger = [s for s in self._running.values() if s.queued_at > first.queued_at]
                may_admit = not self._has_blocks(first, without=younger)
                heads = [head for head in heads if may_admit and self._has_blocks(head)]
            if not (candidates := begun + heads):
                return
            sequence = min(candidates, key=order)
            if sequence.id in self._running:
                self._advance(sequence, self._spare - until)
            elif may_admit := self._admit(sequence):
                self._prefilling.append(sequence)
                self._spare -= 1  # for the token that every running sequence gets
                self._advance(sequence, self._spare - until)

    def _wants_budget(self, sequence: SequenceState) -> bool:
        """Whether it could use more than the one token that every running sequence is sure of."""
        return sequence.num_uncomputed > (0 if sequence.id in self._starts else 1)

    def _next_in_line(self, but_for: Container[str] = ()) -> list[SequenceState]:
        """Returns the first waiting sequence of each of the narrowest groups."""
        groups = [group for group in self._waiting if group not in but_for]
        least = min(map(self._widths.__getitem__, groups), default=0)
        return [self._waiting[group][0] for group in groups if self._widths[group] == least]

    def _add_drafts(self, plan: list[Chunk]) -> None:
        """Extends chunks by their sequences' drafts, as far as the step has room."""
        drafting = [(i, s) for i, s in enumerate(self._running.values()) if s.draft]
        if not drafting:
            return
        room = min(self.config.token_budget, self.config.draft_budget)
        room -= sum(len(chunk.token_ids) for chunk in plan)
        for index, sequence in drafting:
            chunk, limit = plan[index], room
            if (short := self.config.long_rope_after) and not sequence.long_rope:
                limit = min(limit, short - chunk.end)
            draft, sequence.draft = sequence.draft[: max(0, limit)], ()
            if not (draft and chunk.samples):
                continue
            if self.cache.reserve(sequence, chunk.start, chunk.end + len(draft)):
                token_ids = [*chunk.token_ids, *draft]
                plan[index] = structs.replace(chunk, token_ids=token_ids, num_drafted=len(draft))
                room -= len(draft)
                self._num_drafted += len(draft)

    def _newest_of_widest(self) -> SequenceState:
        newest_first = reversed(self._running.values())
        return max(newest_first, key=lambda sequence: self._widths[sequence.group])

    def _preempt(self, sequence: SequenceState) -> None:
        self._num_preempted += 1
        self._requeue(sequence)

    def _requeue(self, sequence: SequenceState) -> None:
        """Frees a running sequence's blocks, and puts it at the head of its group's queue."""
        self._stop_running(sequence)
        self._waiting.setdefault(sequence.group, deque()).appendleft(sequence)

    def _stop_running(self, sequence: SequenceState) -> None:
        del self._running[sequence.id]
        self._widths[sequence.group] -= 1
        if not self._widths[sequence.group]:
            del self._widths[sequence.group]
        self.cache.free(sequence)
        sequence.num_computed, sequence.is_new, sequence.draft = 0, False, ()

    def _dequeue(self, sequence: SequenceState) -> None:
        self._waiting[sequence.group].remove(sequence)
        if not self._waiting[sequence.group]:
            del self._waiting[sequence.group]

    def _needs_long_rope(self, sequence: SequenceState) -> bool:
        """Whether it is too long for the frequencies that it has had so far."""
        short = self.config.long_rope_after
        return bool(short and not sequence.long_rope and sequence.num_tokens > short)

    def _has_a_place(self, num_left_free: int = 0) -> bool:
        return len(self._running) + num_left_free < min(
            self.config.max_batch_size, self.config.token_budget
        )

    def _has_room(self, sequence: SequenceState) -> bool:
        # A group that has just given a place up leaves it free for a while. Otherwise a run of
        # small requests would each cost it a sequence to compute again.
        group, step = self._gave_way
        has_given_way = sequence.group == group and self._num_steps < step + _STEPS_LEFT_FREE
        num_left = int(has_given_way and group in self._widths)
        return self._has_a_place(num_left) and self._has_blocks(sequence)

    def _has_blocks(self, sequence: SequenceState, without: Sequence[SequenceState] = ()) -> bool:
        """Whether a waiting sequence would fit, if those running ones gave up their blocks."""
        if self._needs_long_rope(sequence):  # which changes its hashes, and so its prefix hits
            sequence.long_rope, sequence.block_hashes = True, []
        return self.cache.can_admit(sequence, without)

    def _admit(self, sequence: SequenceState) -> bool:
        if not self._has_room(sequence):
            return False
        self._count_hits(sequence, self.cache.admit(sequence))
        self._dequeue(sequence)
        if sequence.group in self._waiting:
            self._waiting[sequence.group][0].queued_at = next(self._counter)
        self._running[sequence.id] = sequence
        self._widths[sequence.group] += 1
        return True

    def _count_hits(self, sequence: SequenceState, num_tokens: int) -> None:
        if sequence.is_new:
            self._num_cached += num_tokens

    def _advance(self, sequence: SequenceState, budget: int) -> None:
        """Adds to a prefill's chunk in this step, by as many tokens as `budget` pays for."""
        num_prepaid = 0
        if sequence.id not in self._starts:
            num_prepaid = 1  # the token that every running sequence gets
            # Prompts that begin alike may be running together.
            self._count_hits(sequence, self.cache.reuse_prefix(sequence))
            self._starts[sequence.id] = sequence.num_computed
        price = self._price_of_scoring if sequence.scoring else 1
        num_tokens = min(sequence.num_uncomputed, num_prepaid + math.ceil(budget / price))
        self._spare -= price * (num_tokens - num_prepaid)
        sequence.num_computed += num_tokens
        self.cache.publish(sequence)

    def _decode_chunk(self, sequence: SequenceState) -> Chunk:
        """Returns the chunk of a sequence that has only its last token to compute."""
        start = sequence.num_computed
        sequence.num_computed = start + 1
        if start + 1 >= (sequence.num_published + 1) * self.config.block_size:
            self.cache.publish(sequence)
        token_id = sequence.generated[-1] if sequence.generated else sequence.prompt[-1]
        return Chunk(
            sequence.id,
            [token_id],
            start,
            len(sequence.prompt),
            sequence.block_tables,
            samples=True,
            adapter=sequence.adapter,
            long_rope=sequence.long_rope,
            state=self.cache.state_slots(sequence),
        )

    def _prefill_chunk(self, sequence: SequenceState) -> Chunk:
        """Returns a prefill's chunk. One that got none of the spare budget has one token."""
        if sequence.id not in self._starts:
            self._advance(sequence, 0)
        start = self._starts[sequence.id]
        end = sequence.num_computed
        samples = end == sequence.num_tokens
        return Chunk(
            sequence.id,
            sequence.token_ids(start, end),
            start,
            len(sequence.prompt),
            sequence.block_tables,
            samples,
            num_scored=end - start - samples if sequence.scoring else 0,
            adapter=sequence.adapter,
            long_rope=sequence.long_rope,
            state=self.cache.state_slots(sequence),
        )


def _queued_at(sequence: SequenceState) -> int:
    return sequence.queued_at
