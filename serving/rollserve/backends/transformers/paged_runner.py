"""Runs the engine's step plans on a model's own `forward`, unpadded, over our paged KV cache."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollserve.backends.step_inputs import StepInputs
from rollserve.backends.transformers.forward import Forward
from rollserve.backends.transformers.lora import Adapters, Lora
from rollserve.backends.transformers.paged_attention import PagedLayers
from rollserve.engine.runner import CacheGroup, Logits, PagedCache, StepPlan
from rollserve.kernels.base import BLOCK_SIZE, Ops


class PagedRunner:
    """A Runner for a model that has been switched to paged attention."""

    block_size = BLOCK_SIZE
    shares_blocks = True
    bytes_per_sequence = 0
    long_rope_after = None

    def __init__(self, forward: Forward, ops: Ops, max_model_len: int, token_id: int) -> None:
        """`token_id` is any ordinary token, for the pass that finds the layers."""
        self.cache_groups: Sequence[CacheGroup] = ()
        self._adapters = Adapters(forward.model)
        self.layers = PagedLayers(ops, max_model_len)
        self._forward, self._ops = forward, ops
        positions = torch.arange(2)
        with self.layers.discovering(len(positions)):
            forward.unpadded(torch.tensor([token_id] * 2), positions, positions)

    @property
    def bytes_per_block(self) -> dict[PagedCache, int]:
        caches = self.layers.caches
        return {kind: sum(op.bytes_per_block for op in ops) for kind, ops in caches.items()}

    def load_adapter(self, folder: Path) -> Lora:
        return self._adapters.load(folder)

    def allocate(self, cache_groups: Sequence[CacheGroup]) -> None:
        for num_blocks, kind in cache_groups:
            for op in self.layers.caches[kind]:
                op.allocate(num_blocks)
        self.cache_groups = cache_groups

    def run(self, plan: StepPlan) -> Logits:
        """Makes one pass for each adapter. Sequences of different adapters share no block."""
        by_adapter = defaultdict(list)
        for chunk in plan:
            by_adapter[chunk.adapter].append(chunk)
        found: dict[str, Logits] = {}
        for digest, chunks in by_adapter.items():
            with self._adapters.applied(digest):
                logits = self.run_pass(chunks)
            if len(chunks) == len(plan):
                return logits
            ends = np.cumsum([chunk.num_logits for chunk in chunks])
            found |= zip((c.sequence_id for c in chunks), np.split(logits, ends[:-1]), strict=True)
        return np.concatenate([found[chunk.sequence_id] for chunk in plan])

    def run_pass(self, plan: StepPlan, cache: Any = None) -> Logits:
        """Calls the model once. Only the proof gives it a `cache`."""
        token_ids, batches, rows = StepInputs.of(plan, self.layers.caches)
        positions = next(iter(batches.values())).positions
        try:
            with self.layers.stepping(batches):
                ids, wanted = torch.from_numpy(token_ids), torch.from_numpy(rows)
                return self._forward.unpadded(ids, positions, wanted, cache).contiguous().numpy()
        except BaseException:
            self._ops.discard()  # or the next step would begin with half of this one
            raise
