"""Gives sequences their blocks in every cache group, and finds their prefix hits.

Each group has its own pool, and each sequence a block table for each group. A full-attention group
holds blocks for all of a sequence. A sliding-window group holds them from the start of the window
to the end of the longest chunk that can come next, and releases those that fall behind.
The recurrent layers' group has no block tables, and is left to `states.py`.
"""

from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple, cast

from rollserve.engine.cache.block_pool import BlockPool
from rollserve.engine.cache.states import StateCache
from rollserve.engine.runner import NO_STATE, CacheGroup, PagedCache, StateSlots
from rollserve.engine.sequence import SequenceState


def blocks_for(num_tokens: int, block_size: int) -> int:
    return -(-num_tokens // block_size)


def most_blocks_held(kind: PagedCache, length: int, max_chunk: int, block_size: int) -> int:
    """Returns the most blocks that a sequence of this length holds at once in such a group."""
    whole = blocks_for(length, block_size)
    if kind.window is None:
        return whole
    return min(whole, blocks_for(kind.window + max_chunk, block_size) + 1)  # it may be unaligned


class _Change(NamedTuple):
    """What one group's block table needs, for its sequence to go on from some position."""

    needed: range  # the indices of the blocks that it must hold
    released: list[int]
    hits: list[int]
    num_new: int


class CacheManager:
    def __init__(
        self, groups: Sequence[CacheGroup], block_size: int, max_chunk: int, prefix_caching: bool
    ) -> None:
        """`max_chunk` is the most tokens that one sequence computes in a step."""
        self.states: StateCache | None = None
        if groups[-1].kind.is_recurrent:
            self.states, groups = StateCache(groups[-1].num_blocks, block_size), groups[:-1]
        self.pools = [BlockPool(group.num_blocks) for group in groups]
        self.num_blocks = sum(group.num_blocks for group in groups)
        self._groups = groups
        self._most_blocks = max(group.num_blocks for group in groups)
        self._block_size = block_size
        self._max_chunk = max_chunk
        self._prefix_caching = prefix_caching

    @property
    def num_free(self) -> int:
        return sum(pool.num_free for pool in self.pools)

    def can_admit(self, sequence: SequenceState, without: Collection[SequenceState] = ()) -> bool:
        """Whether a waiting sequence would fit, if those running ones gave up their blocks.

        Full attention needs the whole prompt's at once: a prefill that ran out would be wasted.
        """
        if self.states and not (without or self.states.pool.num_free):
            return False
        if all(
            most_blocks_held(group.kind, sequence.num_tokens, self._max_chunk, self._block_size)
            <= pool.num_free
            for group, pool in zip(self._groups, self.pools, strict=True)
        ):
            return True  # with no need to hash its prompt
        changes = self._changes(sequence, self._end_of_hit(sequence), sequence.num_tokens)
        return self._fit(changes, without)

    def admit(self, sequence: SequenceState) -> int:
        """Gives blocks to a sequence that `can_admit` allows. Returns the tokens that hits skip."""
        hits = self._hits_by_group(sequence)
        start = max(set.intersection(*hits), default=sequence.num_computed)
        sequence.branches_at = max(set.union(*hits), default=0)
        changes = self._changes(sequence, start, sequence.num_tokens)
        if self.states:
            self.states.admit(sequence, start)
        sequence.block_tables = [array("i") for _ in self._groups]
        sequence.num_released = [0] * len(self._groups)
        return self._skip_to(sequence, start, changes)

    def reuse_prefix(self, sequence: SequenceState) -> int:
        """Skips the next tokens of a prefill that others have computed. Returns how many."""
        start = self._end_of_hit(sequence)
        if start == sequence.num_computed:
            return 0
        changes = self._changes(sequence, start, sequence.num_tokens)
        if not self._fit(changes):
            return 0
        if self.states:
            self.states.restore(sequence, start)
        return self._skip_to(sequence, start, changes)

    def reserve(self, sequence: SequenceState, start: int, end: int) -> bool:
        """Takes blocks for a chunk from `start` towards `end`, or returns False if too few."""
        changes = self._changes(sequence, start, end)
        if fits := self._fit(changes):
            self._apply(sequence, start, changes)
        return fits

    def publish(self, sequence: SequenceState) -> None:
        """Adds the full blocks among its computed tokens to the prefix cache.

        The scheduler does this before the step fills them, so that requests which arrive together
        compute their common prefix once. A layer caches every chunk's keys before any attends.
        """
        first = sequence.num_published
        if not self._prefix_caching:
            return
        sequence.num_published = sequence.hash_blocks(sequence.num_computed, self._block_size)
        for group, pool in enumerate(self.pools):
            for index in range(max(first, sequence.num_released[group]), sequence.num_published):
                pool.remember(sequence.block_tables[group][index], sequence.block_hashes[index])
        if self.states:
            self.states.publish(sequence, range(first, sequence.num_published))

    def begin_step(self) -> None:
        """Notes that the step which was planned last has ended."""
        if self.states:
            self.states.begin_step()

    def state_slots(self, sequence: SequenceState) -> StateSlots:
        """Returns the `state` of a sequence's next chunk. Call it once, after `publish`."""
        return self.states.use(sequence) if self.states else NO_STATE

    def free(self, sequence: SequenceState) -> None:
        if self.states:
            self.states.free(sequence)
        for group, pool in enumerate(self.pools):
            pool.release(_held(sequence, group))
        sequence.block_tables, sequence.num_released = (), []
        sequence.num_slots = sequence.num_published = 0

    def reset_prefix_cache(self) -> None:
        for pool in self.pools:
            pool.forget_all()
        if self.states:
            self.states.begin_step()
            self.states.pool.forget_all()

    def tables_when_alone(self, num_tokens: int) -> list[list[int]]:
        """Returns block tables for a sequence that has the cache to itself, without the pools."""
        indices = range(blocks_for(num_tokens, self._block_size))
        # A window's pool may be shorter than the sequence, and is then used as a ring.
        return [[index % group.num_blocks for index in indices] for group in self._groups]

    def _needed(self, group: int, start: int, end: int) -> range:
        """Returns the indices of the blocks to hold for a chunk from `start` towards `end`."""
        size, window = self._block_size, self._groups[group].kind.window
        if window is None:
            return range(blocks_for(end, size))
        end = min(end, start + self._max_chunk)
        return range(max(0, start - window + 1) // size, blocks_for(end, size))

    def _end_of_hit(self, sequence: SequenceState) -> int:
        """Returns the furthest position from which every group's cached blocks let it go on."""
        return max(set.intersection(*self._hits_by_group(sequence)), default=sequence.num_computed)

    def _hits_by_group(self, sequence: SequenceState) -> list[set[int]]:
        """Returns for each group the later positions from which its cached blocks let it go on."""
        # Logits are not in the cache, so the tokens whose logits are wanted are always computed.
        if sequence.scoring or not self._prefix_caching:
            return [set()]
        size = self._block_size
        first = sequence.num_computed // size
        num_hashed = sequence.hash_blocks(sequence.num_tokens - 1, size)
        positions = []
        for group, pool in enumerate(self.pools):
            possible, last_miss = set(), -1
            for index in range(first, num_hashed):
                position = (index + 1) * size
                if pool.find(sequence.block_hashes[index]) is None:
                    if self._groups[group].kind.window is None:
                        break
                    last_miss = index
                elif last_miss < self._needed(group, position, position).start:
                    possible.add(position)
            positions.append(possible)
        if self.states:
            positions.append(self.states.hits(sequence, range(first, num_hashed)))
        return positions

    def _changes(self, sequence: SequenceState, start: int, end: int) -> list[_Change]:
        """Plans a chunk from `start`. Any tokens from `num_computed` to there are prefix hits."""
        size, changes = self._block_size, []
        for group, pool in enumerate(self.pools):
            needed = self._needed(group, start, end)
            table = sequence.block_tables[group] if sequence.block_tables else ()
            first_held = sequence.num_released[group] if sequence.block_tables else 0
            skipped = range(max(needed.start, sequence.num_computed // size), start // size)
            hits = [pool.find(sequence.block_hashes[index]) for index in skipped]
            released = [*table[first_held : needed.start], *table[skipped.start : skipped.stop]]
            num_new = max(0, needed.stop - max(len(table), start // size))
            changes.append(_Change(needed, released, cast(list[int], hits), num_new))
        return changes

    def _fit(self, changes: list[_Change], without: Collection[SequenceState] = ()) -> bool:
        for group, (_, released, hits, num_new) in enumerate(changes):
            pool = self.pools[group]
            if num_new + len(hits) <= pool.num_free:
                continue
            given_up = [released, *(_held(other, group) for other in without)]
            if not pool.can_take(num_new, hits, given_up):
                return False
        return True

    def _unlikely_to_hit(self, sequence: SequenceState, group: int, end: int) -> list[int]:
        """Returns the blocks before index `end`, which a window leaves behind in mid-prompt.

        Later requests go on from a prompt's end, or from where prompts part. In a pool that is
        smaller than full attention's, one long prompt's other blocks would evict all of those.
        """
        table, branch = sequence.block_tables[group], sequence.branches_at
        # A chat's next turn may differ in the last few tokens, which prompted this reply.
        near_the_end = max(0, len(sequence.prompt) - 2 * self._block_size)
        end = min(end, len(table), self._needed(group, near_the_end, near_the_end).start)
        at_branch = self._needed(group, branch, branch)
        return [table[i] for i in range(sequence.num_released[group], end) if i not in at_branch]

    def _skip_to(self, sequence: SequenceState, start: int, changes: list[_Change]) -> int:
        self._apply(sequence, start, changes)
        num_skipped, sequence.num_computed = start - sequence.num_computed, start
        sequence.num_published = start // self._block_size
        return num_skipped

    def _apply(self, sequence: SequenceState, start: int, changes: list[_Change]) -> None:
        end_of_hits = start // self._block_size
        for group, (needed, released, hits, num_new) in enumerate(changes):
            pool, table = self.pools[group], sequence.block_tables[group]
            pool.release(released)
            if self._groups[group].num_blocks < self._most_blocks:
                pool.evict_first(self._unlikely_to_hit(sequence, group, needed.start))
            blocks = pool.take(num_new, hits)
            table.extend([0] * (end_of_hits - len(table)))
            table[end_of_hits - len(hits) : end_of_hits] = array("i", hits)
            table.extend(blocks[len(hits) :])
            sequence.num_released[group] = needed.start
        sequence.num_slots = self._block_size * min(map(len, sequence.block_tables))


def _held(sequence: SequenceState, group: int) -> Sequence[int]:
    return sequence.block_tables[group][sequence.num_released[group] :]
