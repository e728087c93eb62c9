"""Builds the ops. None waits for the device, so a whole step can be captured as a graph."""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from rollserve.kernels.base import Activation, Affine, AttentionParams, LinearParams, NormParams
from rollserve.kernels.quantized_matrix import dense
from rollserve.kernels.torch_ops import TorchOps
from rollserve.kernels.triton import sampling
from rollserve.kernels.triton.card import Card
from rollserve.kernels.triton.linear import FusedLinear
from rollserve.kernels.triton.norm import FusedNorm
from rollserve.kernels.triton.paged import PagedAttention


@dataclass
class TritonOps(TorchOps):
    name: str = "triton"

    def linear(  # type: ignore[override]
        self,
        affine: LinearParams,
        activation: Activation | None = None,
        gate: LinearParams | None = None,
        bits: int | None = None,
    ) -> FusedLinear:
        parts = [Affine(dense(part.weight), part.bias) for part in (gate, affine) if part]
        return FusedLinear(self, parts, activation, bits)

    def norm(self, spec: NormParams) -> FusedNorm:  # type: ignore[override]
        return FusedNorm(self, spec)

    def attention(self, spec: AttentionParams) -> PagedAttention:  # type: ignore[override]
        return PagedAttention(self, spec)

    def sample(self, logits: Tensor, adjusted: Tensor, params: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a token and its log-probability for each row of `params`."""
        tokens = logits.new_empty(len(params), dtype=torch.int32)
        logprobs, size = logits.new_empty(len(params)), logits.shape[1]
        tile, warps = Card.of(self.device).sampling_tile
        sampling.sample[(len(params),)](
            *(logits, adjusted, params, tokens, logprobs, size),
            TILE=tile,
            TILES=next_power_of_2(cdiv(size, tile)),
            num_warps=warps,
        )
        return tokens, logprobs
