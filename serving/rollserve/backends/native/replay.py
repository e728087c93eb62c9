"""Records a step on the CPU kernels once, and replays it while later steps have the same shape.

It is the CPU's counterpart of a CUDA graph: a decode step then makes no Python call for any layer.
Recording costs no more than an eager step, so only the latest few shapes are kept.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from rollserve.backends.native.image_inputs import ImageRows
from rollserve.backends.native.layers.base import ForwardContext
from rollserve.backends.native.lora import LoraBatch
from rollserve.backends.native.model import Model
from rollserve.engine.runner import PagedCache
from rollserve.kernels.base import Batch
from rollserve.kernels.cpu.ops import CpuOps

# Under speculation, small steps of several sizes alternate. A large step has large buffers.
_MAX_KEPT = 12
_MAX_SMALL_TOKENS = 16


class RecordedSteps:
    """Runs each step by a recording of its shape, which it makes if it has none."""

    def __init__(self, model: Model, ops: CpuOps) -> None:
        self._model, self._ops = model, ops
        self._no_lora = LoraBatch((), ops)
        self._steps: dict[tuple[torch.Size, ...], _RecordedStep] = {}  # oldest first

    def run(
        self,
        token_ids: Tensor,
        batches: Mapping[PagedCache, Batch],
        output_rows: Tensor,
        state_spans: Tensor | None,
        images: ImageRows | None,
    ) -> Tensor:
        context = ForwardContext(self._ops, batches, self._no_lora, output_rows, state_spans)
        shapes = tuple(tensor.shape for tensor in _inputs_of(context))
        if shapes not in self._steps:
            small = [key for key, step in self._steps.items() if step.is_small]
            self._steps = {key: self._steps[key] for key in small[1 - _MAX_KEPT :]}
            self._steps[shapes] = _RecordedStep(self._model, self._ops, context)
        return self._steps[shapes].run(token_ids, context, images)


class _RecordedStep:
    """The model's blocks, recorded over one step's tensors. Later steps are copied into those."""

    def __init__(self, model: Model, ops: CpuOps, context: ForwardContext) -> None:
        self._model = model
        self._inputs = _inputs_of(context)
        num_tokens = len(self._inputs[0])
        self.is_small = num_tokens <= _MAX_SMALL_TOKENS
        self._all_rows = torch.arange(num_tokens, dtype=torch.int32)
        self._embedded = ops.rows(torch.empty(num_tokens, model.spec.embedded_size))
        self._replay = ops.record(lambda: model.run_blocks(self._embedded, context))

    def run(self, token_ids: Tensor, context: ForwardContext, images: ImageRows | None) -> Tensor:
        """Returns the logits. The embedding and the head, which may use torch, run eagerly."""
        model = self._model
        for recorded, new in zip(self._inputs, _inputs_of(context), strict=True):
            recorded.copy_(new)
        positions = next(iter(context.batches.values())).positions
        embedded = model.embed(token_ids, positions, images=images)
        model.ops.scatter(embedded, self._all_rows, self._embedded)
        return model.logits(self._replay())


def _inputs_of(context: ForwardContext) -> list[Tensor]:
    others = [tensor for tensor in (context.output_rows, context.state_spans) if tensor is not None]
    return [tensor for batch in context.batches.values() for tensor in batch.tensors] + others
