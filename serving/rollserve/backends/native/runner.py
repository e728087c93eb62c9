"""Runs the engine's step plans on the decoder."""

from itertools import accumulate
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from rollserve.backends.native.decoder import Decoder
from rollserve.backends.native.lora import Lora, Mixture
from rollserve.backends.peft import read_adapter
from rollserve.engine.runner import Logits, StepPlan
from rollserve.kernels.base import BLOCK_SIZE, Batch, Span


class NativeRunner:
    block_size = BLOCK_SIZE
    shares_blocks = True

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.bytes_per_block = sum(layer.attention.bytes_per_block for layer in decoder.layers)
        self.num_blocks = 0
        self._adapters: WeakValueDictionary[bytes, Lora] = WeakValueDictionary()

    def load_adapter(self, folder: Path) -> Lora:
        """Safe beside `run`. Plans can name the result for as long as someone holds it."""
        lora = Lora(read_adapter(folder), self._decoder.spec, self._decoder.ops)
        return self._adapters.setdefault(lora.digest, lora)

    def allocate(self, num_blocks: int) -> None:
        for layer in self._decoder.layers:
            layer.attention.allocate(num_blocks)
        self.num_blocks = num_blocks

    @torch.no_grad()
    def run(self, plan: StepPlan) -> Logits:
        device = self._decoder.ops.device
        token_ids = [token_id for chunk in plan for token_id in chunk.token_ids]
        ends = accumulate(len(chunk.token_ids) for chunk in plan)
        rows = [
            row
            for end, chunk in zip(ends, plan, strict=True)
            for row in range(end - chunk.num_logits, end)
        ]
        owners: list[Lora | None] = []
        for chunk in plan:
            owners += [self._adapters[chunk.adapter] if chunk.adapter else None] * len(
                chunk.token_ids
            )
        try:
            logits = self._decoder(
                torch.tensor(token_ids, dtype=torch.int32, device=device),
                Batch.of(
                    [Span(chunk.start, chunk.end, chunk.block_table) for chunk in plan], device
                ),
                Mixture(owners, self._decoder.ops),
                torch.tensor(rows, dtype=torch.int32, device=device),
            )
        except BaseException:
            self._decoder.ops.discard()  # or the next step would begin with half of this one
            raise
        return logits.float().cpu().numpy()
