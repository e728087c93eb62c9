"""Runs the engine's step plans on the model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from rollserve.backends.native.graphs import FillPending, StepGraphs, StepLimits
from rollserve.backends.native.image_inputs import apply_mrope, image_rows
from rollserve.backends.native.lora import Lora, LoraBatch
from rollserve.backends.native.model import Model
from rollserve.backends.native.replay import RecordedSteps
from rollserve.backends.native.state_spans import StateTracker
from rollserve.backends.peft import read_adapter
from rollserve.backends.step_inputs import StepInputs
from rollserve.backends.transformers.tower import EncodedImages
from rollserve.engine.runner import RECURRENT, CacheGroup, Logits, PagedCache, StepPlan
from rollserve.kernels.base import BLOCK_SIZE
from rollserve.kernels.cpu import host
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.stream import Stream

logger = logging.getLogger(__name__)


class NativeRunner:
    block_size = BLOCK_SIZE
    shares_blocks = True
    bytes_per_sequence = 0

    def __init__(self, model: Model, graphed: StepLimits | None = None) -> None:
        """With `graphed`, it captures graphs for the steps within those limits."""
        self.graphed = graphed
        self.graphs: StepGraphs | None = None
        self._recorded: RecordedSteps | None = None
        self._model = model
        self.ops = model.ops
        self._stream = Stream.of(model.ops.device)
        self._states = StateTracker() if RECURRENT in model.caches else None
        self.cache_groups: list[CacheGroup] = []
        self.long_rope_after = model.long_rope_after
        self.adapters: WeakValueDictionary[bytes, Lora] = WeakValueDictionary()
        self.images: dict[str, EncodedImages] = {}

    @property
    def bytes_per_block(self) -> dict[PagedCache, int]:
        caches = self._model.caches
        return {kind: sum(op.bytes_per_block for op in ops) for kind, ops in caches.items()}

    def set_mixed_precision(self, is_on: bool) -> None:
        """Switches the CPU kernels' arithmetic, and the type of the cache. Call `allocate` next."""
        if isinstance(self.ops, CpuOps):
            self.ops.mixed_precision = is_on

    def load_adapter(self, folder: Path) -> Lora:
        """Loads LoRA weights, safely beside `run`. Plans can name them while anyone holds them."""
        lora = Lora(read_adapter(folder), self._model)
        return self.adapters.setdefault(lora.digest, lora)

    def allocate(self, cache_groups: Sequence[CacheGroup]) -> None:
        """Replaces the KV cache with an empty one. The groups are in `bytes_per_block`'s order."""
        self.graphs = self._recorded = None  # which refer to the old cache
        for num_blocks, kind in cache_groups:
            for op in self._model.caches[kind]:
                op.allocate(num_blocks)
        self.cache_groups = list(cache_groups)
        try:
            self.graphs = StepGraphs(self._model, self.graphed) if self.graphed else None
        except RuntimeError as error:  # the proof has yet to say whether the kernels are sound
            logger.warning("Steps run without CUDA graphs, as capturing one failed: %s", error)

    @contextmanager
    def without_graphs(self) -> Iterator[None]:
        """Within the block, no graph is replayed or captured."""
        saved, self.graphs, self.graphed = (self.graphs, self.graphed), None, None
        try:
            yield
        finally:
            self.graphs, self.graphed = saved

    def run(self, plan: StepPlan) -> Logits:
        # A follower's logits have no rows, and may be in bf16, which NumPy lacks.
        with host.single_threaded_torch() if isinstance(self._model.ops, CpuOps) else nullcontext():
            return self._stream.download(self.launch(plan).float())()[0]

    @torch.no_grad()
    def launch(self, plan: StepPlan, fill_pending: FillPending | None = None) -> Tensor:
        """Starts a step, and returns its logits on their device, which may still be computing."""
        model, upload = self._model, self._stream.upload
        inputs = StepInputs.of(plan, model.caches, model.long_rope_after)
        adapters = self._adapter_of_each_token(plan)
        if self.graphs and not adapters and (shape := self.graphs.shape_for(inputs)):
            hidden = self.graphs.run(shape, inputs, fill_pending)
            if len(inputs.output_rows) < len(hidden):
                hidden = model.ops.select(hidden, upload(inputs.output_rows, torch.int32))
            return model.logits(hidden)
        tokens, rows = (
            upload(inputs.token_ids, torch.int32),
            upload(inputs.output_rows, torch.int32),
        )
        if fill_pending:
            fill_pending(tokens)
        images = image_rows(plan, self.images) if self.images else None
        if self.images and model.mrope:
            for batch in inputs.batches.values():
                apply_mrope(plan, self.images, batch.rope_rows, *model.mrope)
        batches = {kind: batch.to(model.ops.device) for kind, batch in inputs.batches.items()}
        state_spans = self._states.spans_of(plan) if self._states else None
        try:
            # LoRA's ops differ from step to step, and an all-reduce is not among the kernels.
            if isinstance(model.ops, CpuOps) and not adapters and model.shard.tp_size == 1:
                self._recorded = self._recorded or RecordedSteps(model, model.ops)
                return self._recorded.run(tokens, batches, rows, state_spans, images)
            lora = LoraBatch(adapters, model.ops, inputs.output_rows.tolist())
            return model(tokens, batches, lora, rows, state_spans, images)
        except BaseException:
            model.ops.discard()  # or the next step would begin with half of this one
            raise

    def _adapter_of_each_token(self, plan: StepPlan) -> list[Lora | None]:
        """Returns an empty list if no chunk has an adapter."""
        if not any(map(attrgetter("adapter"), plan)):
            return []
        return [
            self.adapters[chunk.adapter] if chunk.adapter else None
            for chunk in plan
            for _ in chunk.token_ids
        ]
