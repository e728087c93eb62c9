"""Gives sequences the slots for their recurrent states, and keeps snapshots for prefix hits.

A state cannot be cut back to an earlier token, as a KV cache can. So a prompt hits only where an
earlier one left a snapshot, which is a copy of its state in a slot of the same pool.
"""

from msgspec import structs

from rollserve.engine.cache.block_pool import BlockPool
from rollserve.engine.runner import NO_STATE, StateSlots
from rollserve.engine.sequence import SequenceState

# A chat's next turn may differ in the last few tokens, which prompted this reply.
_UNSTABLE_END = 8


class StateCache:
    def __init__(self, num_slots: int, block_size: int) -> None:
        self.pool = BlockPool(num_slots)
        self._block_size = block_size
        self._in_step: list[int] = []  # the snapshots that the planned step reads or writes

    def begin_step(self) -> None:
        """Lets go of the last step's snapshots, which then stay until their slots are needed."""
        self.pool.release(self._in_step)
        self._in_step = []

    def hits(self, sequence: SequenceState, indices: range) -> set[int]:
        """Returns the ends of those of its blocks at which there is a snapshot that it can use."""
        num_new = 0 if sequence.block_tables else 1  # a slot of its own, if it is waiting
        slots = ((index, self.pool.find(sequence.block_hashes[index])) for index in indices)
        return {
            (index + 1) * self._block_size
            for index, slot in slots
            if slot is not None and self.pool.can_take(num_new, [slot])
        }

    def admit(self, sequence: SequenceState, start: int) -> None:
        if start:
            self.restore(sequence, start)
        sequence.state = structs.replace(sequence.state, slot=self.pool.take(1)[0])

    def restore(self, sequence: SequenceState, start: int) -> None:
        """Has its next chunk begin from the snapshot at one of its `hits`."""
        slot = self.pool.find(sequence.block_hashes[start // self._block_size - 1])
        assert slot is not None
        self.pool.take(0, [slot])
        self.pool.release(_snapshots(sequence.state))
        sequence.state = StateSlots(sequence.state.slot, restore_from=slot)

    def publish(self, sequence: SequenceState, indices: range) -> None:
        """Has its next chunk take snapshots, after any of these blocks that is worth one.

        Later requests go on from near a prompt's end, or from where prompts part.
        """
        size, state = self._block_size, sequence.state
        near_the_end = (len(sequence.prompt) - _UNSTABLE_END) // size
        for count in sorted({min(sequence.branches_at // size, near_the_end), near_the_end}):
            if count - 1 not in indices or not self.pool.num_free:
                continue
            if self.pool.find(digest := sequence.block_hashes[count - 1]) is None:
                (slot,) = self.pool.take(1)
                self.pool.remember(slot, digest)
                state = structs.replace(state, snapshots=(*state.snapshots, (count * size, slot)))
        sequence.state = state

    def use(self, sequence: SequenceState) -> StateSlots:
        """Returns the `state` of its next chunk."""
        state = sequence.state
        if snapshots := _snapshots(state):
            self._in_step += snapshots
            sequence.state = StateSlots(state.slot)
        return state

    def free(self, sequence: SequenceState) -> None:
        self.pool.release([sequence.state.slot, *_snapshots(sequence.state)])
        sequence.state = NO_STATE


def _snapshots(state: StateSlots) -> list[int]:
    read = [] if state.restore_from is None else [state.restore_from]
    return read + [slot for _, slot in state.snapshots]
