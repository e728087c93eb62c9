"""The op set in plain torch, on any device: the tuned kernels' reference, and their fallback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollserve.kernels.base import (
    BLOCK_SIZE,
    Activation,
    Affine,
    AttentionParams,
    Batch,
    Linear,
    LinearParams,
    NormParams,
    RecurrentParams,
    Rotary,
    Routing,
    Rows,
)
from rollserve.kernels.quantize import quantize
from rollserve.kernels.quantized_matrix import QuantizedMatrix, dense
from rollserve.kernels.torch_experts import TorchExperts
from rollserve.kernels.torch_recurrent import TorchRecurrent

_SWIGLU_LIMIT = 7

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "swiglu_oai": lambda x: functional.silu(1.702 * x.clamp(max=_SWIGLU_LIMIT)) / 1.702,
}


@dataclass
class TorchOps:
    device: torch.device
    dtype: torch.dtype = torch.float32
    name: str = "torch"
    # Whether it rotates weights to quantise them, as the C++ kernels do. It is their reference.
    rotates: bool = False

    def weight_bytes(self, stored: torch.dtype) -> int:
        return self.dtype.itemsize

    def quantized_row_bytes(self, sample: QuantizedMatrix) -> int:
        return sample.num_inputs * self.dtype.itemsize

    def rows(self, tensor: Tensor) -> Tensor:
        return tensor

    def tensor(self, rows: Tensor) -> Tensor:
        return rows

    def logits(self, head: Any, x: Tensor) -> Tensor:
        logits: Tensor = head.in_fp32(x)
        return logits

    def scale_logits(self, logits: Tensor, scale: float, softcap: float | None) -> None:
        if softcap:
            logits.div_(softcap / scale).tanh_().mul_(softcap)
        else:
            logits *= scale

    def discard(self) -> None:
        pass

    def select(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, indices)

    def zeros(self, count: int, width: int) -> Tensor:
        return torch.zeros(count, width, device=self.device, dtype=self.dtype)

    def scatter(self, x: Tensor, indices: Tensor, into: Tensor) -> None:
        into[indices] = x

    def multiply(self, x: Tensor, factors: Tensor, residual: Tensor | None = None) -> Tensor:
        return x * factors if residual is None else x * factors + residual

    def columns(self, x: Tensor, start: int, end: int) -> Tensor:
        return x[:, start:end]

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1)

    def linear(
        self,
        affine: LinearParams,
        activation: Activation | None = None,
        gate: LinearParams | None = None,
        bits: int | None = None,
    ) -> "TorchLinear":
        def placed(params: LinearParams) -> Affine:
            weight = params.weight
            if bits and isinstance(weight, Tensor):  # only as a reference: it saves nothing
                weight = quantize(weight, bits, self.rotates)
            return self.place(Affine(dense(weight), params.bias), self.dtype)

        return TorchLinear(placed(affine), activation, placed(gate) if gate else None)

    def mlp(self, x: Rows, up: Linear, down: Linear, residual: Rows | None = None) -> Rows:
        return down(up(x), residual)

    def block_diagonal(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        blocks = self.place(Affine(weights), self.dtype).weight
        shape = len(blocks), blocks.shape[2]
        return lambda x: torch.einsum("tbi,boi->tbo", x.unflatten(1, shape), blocks).flatten(1)

    def recurrent(self, spec: RecurrentParams) -> TorchRecurrent:
        return TorchRecurrent(spec)

    def experts(
        self,
        layers: Sequence[tuple[Any, Any]],
        routing: Routing,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> TorchExperts:
        return TorchExperts(layers, routing, bias, scales)

    def norm(self, spec: NormParams) -> "TorchNorm":
        return TorchNorm(self.place(spec.affine, torch.float32), spec.eps, spec.centre)

    def attention(self, spec: AttentionParams) -> "TorchAttention":
        return TorchAttention(self, spec)

    def place(self, affine: Affine, dtype: torch.dtype) -> Affine:
        # A copy, because the tensor may be a view of a checkpoint file that someone overwrites.
        weight, bias = affine
        place = partial(Tensor.to, device=self.device, dtype=dtype, copy=True)
        return Affine(place(weight), None if bias is None else place(bias))


def linear_in_fp32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dtype == torch.float32:
        return functional.linear(x, weight, bias)
    if x.is_cuda:
        y = torch.mm(x, weight.t(), out_dtype=torch.float32)
    else:
        y = torch.cat([x.float() @ rows.float().t() for rows in weight.split(8192)], 1)
    return y if bias is None else y.add_(bias)


@dataclass(frozen=True)
class TorchLinear:
    affine: Affine
    activation: Activation | None
    gate: Affine | None

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, lora_delta: Tensor | None = None
    ) -> Tensor:
        activate = _ACTIVATIONS[self.activation]
        sums = [functional.linear(x, *part) for part in (self.gate, self.affine) if part]
        if lora_delta is not None:
            sums = [y + part for y, part in zip(sums, lora_delta.chunk(len(sums), 1), strict=True)]
        if self.gate and self.activation == "swiglu_oai":
            sums[1] = sums[1].clamp(-_SWIGLU_LIMIT, _SWIGLU_LIMIT) + 1
        y = activate(sums[0]) * sums[1] if self.gate else activate(sums[0])
        return y if residual is None else y + residual

    def in_fp32(self, x: Tensor) -> Tensor:
        return linear_in_fp32(x, *self.affine)

    def embed(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self.affine.weight)


@dataclass(frozen=True)
class TorchNorm:
    affine: Affine
    eps: float
    centre: bool

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = x.float()
        if self.centre:
            y = y - y.mean(-1, keepdim=True)
        y = y * torch.rsqrt(y.square().mean(-1, keepdim=True) + self.eps) * self.affine.weight
        y = (y if self.affine.bias is None else y + self.affine.bias).to(x.dtype)
        return y if residual is None else y + residual


class TorchAttention:
    def __init__(self, ops: TorchOps, spec: AttentionParams) -> None:
        self._spec = spec
        norms = spec.query_norm, spec.key_norm, spec.value_norm
        self._norms = [ops.norm(norm) if norm else None for norm in norms]
        block = (BLOCK_SIZE, 2, spec.num_kv_heads, spec.head_dim)  # 2: a key, then a value
        self._cache = torch.empty((0, *block), device=ops.device, dtype=ops.dtype)
        self.bytes_per_block = torch.Size(block).numel() * ops.dtype.itemsize
        if spec.shares_cache_of:
            self.bytes_per_block = 0

    def allocate(self, num_blocks: int) -> None:
        if owner := self._spec.shares_cache_of:
            self._cache = owner._cache
        else:
            self._cache = self._cache.new_empty((num_blocks, *self._cache.shape[1:]))

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        spec = self._spec
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        if spec.clip:
            qkv.clamp_(-spec.clip, spec.clip)
        parts = heads.tensor_split([spec.num_heads, spec.num_heads + spec.num_kv_heads], 1)
        for norm, part in zip(self._norms, parts, strict=False):
            if norm:
                part.copy_(norm(part.reshape(-1, len(norm.affine.weight))).view(part.shape))
        if spec.rotary:
            _rotate(heads[:, : spec.num_heads + spec.num_kv_heads], batch.rope_rows, spec.rotary)
        if not spec.shares_cache_of:
            slots = self._cache.flatten(0, 1)
            slots[batch.slot_mapping] = heads[:, spec.num_heads :].unflatten(1, (2, -1))
        queries = heads[:, : spec.num_heads].split(list(batch.lengths))
        sequences = zip(queries, batch.starts, batch.block_tables, strict=True)
        return torch.cat([self._attend(*sequence) for sequence in sequences])

    def _attend(self, queries: Tensor, start: int, block_table: Tensor) -> Tensor:
        spec, end = self._spec, start + len(queries)
        blocks = self._cache[block_table[: -(-end // BLOCK_SIZE)]]
        keys, values = blocks.flatten(0, 1)[:end].unbind(1)  # [context, kv_heads, head_dim]
        if spec.window:  # a weight of zero would not hide a NaN in a block that was released
            values[: max(0, start - spec.window + 1)] = 0
        grouped = queries.unflatten(1, (spec.num_kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped.float(), keys.float()) * spec.scale
        positions = torch.arange(end, device=queries.device)
        if spec.temperature:
            strength, period, offset = spec.temperature
            scores *= 1 + strength * ((positions[start:, None] + offset) // period).log1p()
        if spec.softcap:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap
        distance = positions[start:, None] - positions
        if spec.alibi_slopes is not None:
            slopes = spec.alibi_slopes.view(spec.num_kv_heads, -1, 1, 1)
            if spec.alibi_in_bf16:
                scores = scores + (slopes.bfloat16() * positions.bfloat16()).float() * spec.scale
            else:
                scores = scores - slopes * distance
        hidden = (distance < 0) | (distance >= (spec.window or end))
        if spec.window and spec.is_chunked:
            hidden |= distance > positions[start:, None] % spec.window
        scores = scores.masked_fill(hidden, -torch.inf)
        if spec.sinks is not None:
            sinks = spec.sinks.view(spec.num_kv_heads, -1, 1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sinks], -1)
        weights = scores.softmax(-1)[..., :end].to(values.dtype)
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)


def _rotate(heads: Tensor, rope_rows: Tensor, rotary: Rotary) -> None:
    cos, sin = rotary.cos_sin[rope_rows, :, None].unbind(1)  # [tokens, 1, pairs]
    turned = heads[..., : 2 * cos.shape[-1]]
    u, v = (turned[..., ::2], turned[..., 1::2]) if rotary.interleaved else turned.chunk(2, -1)
    u[:], v[:] = u * cos - v * sin, v * cos + u * sin
