"""Keeps near-ties in routing out of the proof's comparisons.

Where two experts score all but the same, rounding decides between them. Two right implementations
may then choose differently, and their logits differ by as much as a fault's would.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

import torch
from torch import Tensor

from rollserve.backends.native.model import Model
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.weights import Weights
from rollserve.engine.runner import CacheGroup, Chunk, Logits
from rollserve.kernels.base import BLOCK_SIZE, Routing
from rollserve.kernels.torch_experts import route
from rollserve.kernels.torch_ops import TorchOps
from rollserve.loading.sliced import SlicedCheckpoint
from rollserve.proof.error import relative_error
from rollserve.proof.probes import Probe

# Of the scores' standard deviation. In fp32, rounding moves them by about a hundredth of this.
# Quantised weights meet activations of 16 bits, which move them thirty times as far.
_MIN_MARGIN, _MIN_QUANTIZED_MARGIN = 1e-4, 1e-3
_MAX_ROUNDS = 64
_PROMPT_LENGTH = 10  # which crosses a slice's window
# A token that is routed otherwise also moves later ones a little, through its keys and values.
MAX_MEDIAN_ERROR = 0.05


def median_error(actual: Logits, expected: Logits) -> float:
    """Returns the median row's relative error. A whole model has too many choices to avoid ties."""
    errors = list(map(relative_error, actual[:, None], expected[:, None]))
    return median(errors) if math.isfinite(max(errors)) else math.inf


@dataclass
class _MarginOps(TorchOps):
    """Plain torch ops that record by how much each router's closest choice was won."""

    margins: list[Tensor] = field(default_factory=list)  # for each layer, [tokens]

    def experts(
        self,
        layers: Sequence[tuple[Any, Any]],
        routing: Routing,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Any:
        experts = super().experts(layers, routing, bias, scales)

        def recording(x: Tensor, logits: Tensor, residual: Tensor | None = None) -> Tensor:
            self.margins.append(route(logits, routing, bias).margins)
            return experts(x, logits, residual)

        return recording


def adapted_to_experts(probe: Probe, checkpoint: SlicedCheckpoint) -> Probe:
    """Returns the probe without near-ties, and with a longer reply.

    Only a reply's logits are compared, and each token shows a few of the last layer's experts.
    """
    tokens = _without_near_ties(probe.prompt + probe.reply, checkpoint)
    return replace(probe, prompt=tokens[:_PROMPT_LENGTH], reply=tokens[_PROMPT_LENGTH:])


def _without_near_ties(tokens: list[int], checkpoint: SlicedCheckpoint) -> list[int]:
    """Puts other tokens in place of those whose routing is a near-tie."""
    spec, ops = checkpoint.spec, _MarginOps(torch.device("cpu"))
    count, blocks = len(tokens), range(len(tokens) // BLOCK_SIZE + 1)
    runner = NativeRunner(Model(spec, Weights(checkpoint, spec), ops, count))
    runner.allocate([CacheGroup(len(blocks), kind) for kind in runner.bytes_per_block])
    tables = [blocks] * len(runner.cache_groups)
    min_margin = _MIN_QUANTIZED_MARGIN if checkpoint.quantized_kinds else _MIN_MARGIN
    for _ in range(_MAX_ROUNDS):
        ops.margins.clear()
        runner.run([Chunk("", tokens, 0, count, tables, samples=True, num_scored=count - 1)])
        is_tied = (torch.stack(ops.margins) < min_margin).any(0).tolist()
        if not any(is_tied):
            break
        tokens = [(i + tied) % spec.vocab_size for i, tied in zip(tokens, is_tied, strict=True)]
    return tokens
