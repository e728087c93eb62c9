"""Packs a step's plan into the arrays that the model reads, on the host."""

from collections.abc import Iterable
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.runner import PagedCache, StepPlan
from rollserve.kernels.base import Batch


class StepInputs(NamedTuple):
    token_ids: NDArray[np.int32]  # of all chunks, with no padding
    batches: dict[PagedCache, Batch]
    output_rows: NDArray[np.int32]  # the tokens whose logits are wanted

    @classmethod
    def of(
        cls, plan: StepPlan, kinds: Iterable[PagedCache], long_rope_after: int | None = None
    ) -> "StepInputs":
        """Packs the plan's tokens, with a batch for each kind of cache that has block tables."""
        token_ids = [chunk.token_ids for chunk in plan]
        starts = [chunk.start for chunk in plan]
        lengths = list(map(len, token_ids))
        rope_offsets = []
        if long_rope_after:  # the rotary table for long sequences follows that for short ones
            rope_offsets = [long_rope_after * chunk.long_rope for chunk in plan]
        batches = {}
        for group, kind in enumerate(kind for kind in kinds if not kind.is_recurrent):
            tables = [chunk.block_tables[group] for chunk in plan]
            batches[kind] = Batch.from_columns(starts, lengths, tables, rope_offsets)

        # A chunk's logits are those of its last tokens.
        output_rows = [
            row
            for chunk, end in zip(plan, accumulate(lengths), strict=True)
            for row in range(end - chunk.num_logits, end)
        ]
        packed = np.fromiter(chain.from_iterable(token_ids), np.int32)
        return cls(packed, batches, np.array(output_rows, np.int32))
