"""Turns a step's plan into what the recurrent layers are to do with their slots."""

from itertools import accumulate

from torch import Tensor

from rollserve.engine.runner import Chunk, StepPlan
from rollserve.kernels.base import StateSpan


class StateTracker:
    """Remembers how far each slot's state has got. A chunk that starts later accepts drafts."""

    def __init__(self) -> None:
        self._positions: dict[int, int] = {}

    def spans_of(self, plan: StepPlan) -> Tensor:
        rows = accumulate((len(chunk.token_ids) for chunk in plan), initial=0)
        # A chunk that restores a snapshot starts later than the one that takes it.
        by_start = sorted(zip(plan, rows, strict=False), key=lambda pair: pair[0].start)
        return StateSpan.table([self._span(chunk, row) for chunk, row in by_start])

    def _span(self, chunk: Chunk, row: int) -> StateSpan:
        state, length = chunk.state, len(chunk.token_ids)
        if chunk.start == 0:
            source, num_replayed = -1, 0
        elif state.restore_from is not None:
            source, num_replayed = state.restore_from, 0
        else:
            source, num_replayed = state.slot, chunk.start - self._positions[state.slot]
        if num_committed := length - chunk.num_drafted:
            self._positions[state.slot] = chunk.start + num_committed
        snapshots = [(position - chunk.start, slot) for position, slot in state.snapshots]
        first, second, *_ = [*snapshots, (0, 0), (0, 0)]
        return StateSpan(
            row, length, state.slot, source, num_replayed, num_committed, (*first, *second)
        )
