"""The op set on the C++ kernels. Weights are packed in any precision, and activations are fp32.

In mixed precision, a product's inputs are rounded to the weights' type, bf16 or 8 bits, and the KV
cache is bf16, as far as the CPU has instructions for those. Sums are always fp32.

Calling an op only queues its kernel (`csrc/stream.h`). Asking for a tensor runs the queue.
"""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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
    Routing,
    Rows,
    Temperature,
)
from rollserve.kernels.cpu.arena import Arena, huge_pages
from rollserve.kernels.cpu.host import openmp_entry
from rollserve.kernels.cpu.numa import cpus_by_node
from rollserve.kernels.cpu.packing import (
    copy_into_panels,
    pack_compressed,
    pack_floats,
)
from rollserve.kernels.cpu.quantized_packing import PanelLayout, pack_quantized, quantize_and_pack
from rollserve.kernels.quantized_matrix import QuantizedMatrix

# In the order of the enums in kernels.h.
_ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "swiglu_oai")
_FORMATS = (torch.float32, torch.float16, torch.bfloat16, "compressed", "quantized")


class CpuOps:
    """Builds ops on one instruction set's kernels. They share a queue, so use one thread."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(
        self, instruction_set: str, num_threads: int, among_torch_ops: bool = False
    ) -> None:
        self.name = instruction_set
        self.kernels = import_module(f"rollserve.kernels.cpu._{instruction_set}")
        nodes = [] if among_torch_ops else cpus_by_node()
        if 2 * num_threads < sum(map(len, nodes)):  # hyperthreads aside, it shares the machine
            nodes = []
        self.kernels.set_threads(num_threads, openmp_entry() if among_torch_ops else 0, nodes)
        self.stream = self.kernels.Stream()
        self.sample_rows = self.kernels.sample_rows  # an `engine.host_sampling.SampleRows`
        self.arena = Arena(nodes)
        # Linear ops read this when they are called, and attention when its cache is allocated.
        self.mixed_precision = False
        self._is_recording = False

    def mixed_instruction(self, dtype: torch.dtype, bits: int | None) -> str | None:
        """Names what multiplies such weights in mixed precision, if this CPU has anything."""
        if not (bits or dtype == torch.bfloat16):
            return None
        name: str | None = self.kernels.mixed_instruction(bits or 16)
        return name

    def weight_bytes(self, stored: torch.dtype) -> int:
        return min(stored.itemsize, 4)

    def quantized_row_bytes(self, sample: QuantizedMatrix) -> int:
        return PanelLayout(sample, self.kernels).bytes_per_row

    def rows(self, tensor: Tensor) -> Rows:
        return self.kernels.Rows.copy_of(tensor.numpy())

    def tensor(self, rows: Rows) -> Tensor:
        if self._is_recording:
            raise RuntimeError("A layer asked for a tensor, which a recorded step cannot replay")
        return torch.from_numpy(self.stream.result(rows))

    def record(self, call_ops: Callable[[], Rows]) -> Callable[[], Rows]:
        """Records the ops that a function calls, without running them. None may be queued before.

        Returns a function that queues them all again, on whatever their inputs then hold.
        """
        self._is_recording = True
        try:
            result = call_ops()
        finally:
            self._is_recording = False
        recording = self.stream.take()

        def replay() -> Rows:
            self.stream.replay(recording)
            return result

        return replay

    def logits(self, head: Linear, x: Rows) -> Tensor:
        return self.tensor(head(x))

    def scale_logits(self, logits: Tensor, scale: float, softcap: float | None) -> None:
        self.kernels.scale_logits(logits.numpy(), scale, softcap or 0)

    def discard(self) -> None:
        self.stream.discard()

    def select(self, x: Rows, indices: Tensor) -> Rows:
        return self.stream.select(x, indices.numpy())

    def zeros(self, count: int, width: int) -> Rows:
        return self.stream.zeros(count, width)

    def scatter(self, x: Rows, indices: Tensor, into: Rows) -> None:
        self.stream.scatter(x, indices.numpy(), into)

    def multiply(self, x: Rows, factors: Rows, residual: Rows | None = None) -> Rows:
        return self.stream.multiply(x, factors, residual)

    def columns(self, x: Rows, start: int, end: int) -> Rows:
        return self.stream.columns(x, start, end)

    def concatenate(self, parts: Sequence[Rows]) -> Rows:
        return self.stream.concatenate(parts)

    def linear(
        self,
        affine: LinearParams,
        activation: Activation | None = None,
        gate: LinearParams | None = None,
        bits: int | None = None,
    ) -> "PackedLinear":
        return PackedLinear(self, affine, activation, gate, bits)

    def mlp(self, x: Rows, up: Linear, down: Linear, residual: Rows | None = None) -> Rows:
        if isinstance(up, PackedLinear) and isinstance(down, PackedLinear):
            return up.kernel.call_mlp(self.stream, down.kernel, x, residual, self.mixed_precision)
        return down(up(x), residual)

    def block_diagonal(self, weights: Tensor) -> Callable[[Rows], Rows]:
        kernel = self.kernels.BlockDiagonal([self.linear(Affine(own)).kernel for own in weights])
        return lambda x: kernel.call(self.stream, x, self.mixed_precision)

    def recurrent(self, spec: RecurrentParams) -> "CpuRecurrent":
        return CpuRecurrent(self, spec)

    def experts(
        self,
        layers: Sequence[tuple["PackedLinear", "PackedLinear"]],
        routing: Routing,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> "CpuExperts":
        return CpuExperts(self, layers, routing, bias, scales)

    def norm(self, spec: NormParams) -> "CpuNorm":
        return CpuNorm(self, spec)

    def attention(self, spec: AttentionParams) -> "PagedAttention":
        return PagedAttention(self, spec)


class PackedLinear:
    """A linear layer in panels of two vectors: the next outputs, or a gate and its value."""

    def __init__(
        self,
        ops: CpuOps,
        affine: LinearParams,
        activation: Activation | None,
        gate: LinearParams | None,
        bits: int | None,
    ) -> None:
        width, depth = affine.weight.shape
        parts, lanes = [gate, affine] if gate else [affine], ops.kernels.LANES
        panels, weight_format, layout = _pack([part.weight for part in parts], bits, ops)
        biases = None
        if any(part.bias is not None for part in parts):
            biases = torch.zeros(len(panels), 2, lanes)
            copy_into_panels(
                [torch.zeros(width) if bias is None else bias for _, bias in parts], biases
            )
        self._ops, self._stream = ops, ops.stream
        self.kernel = ops.kernels.Linear(
            weight=panels.numpy(),
            format=_FORMATS.index(weight_format),
            width=width,
            depth=depth,
            layout=layout,
            bias=None if biases is None else biases.flatten(1).numpy(),
            activation=_ACTIVATIONS.index(activation),
            gated=gate is not None,
        )

    def __call__(
        self, x: Rows, residual: Rows | None = None, lora_delta: Rows | None = None
    ) -> Rows:
        return self.kernel.call(self._stream, x, residual, lora_delta, self._ops.mixed_precision)

    def embed(self, ids: Tensor) -> Rows:
        return self.kernel.lookup(self._stream, ids.numpy())


def _pack(weights: Sequence[Any], bits: int | None, ops: CpuOps) -> tuple[Tensor, object, object]:
    """Packs a matrix, or a gate and its value. Returns the panels, their format and any layout."""
    if isinstance(weights[0], QuantizedMatrix):
        panels, layout = pack_quantized(weights, ops.kernels, ops.arena)
        return panels, "quantized", layout
    if bits:
        panels, layout = quantize_and_pack(weights, bits, ops.kernels, ops.arena)
        return panels, "quantized", layout
    dtype = torch.promote_types(weights[0].dtype, weights[-1].dtype)
    dtype = dtype if dtype in _FORMATS else torch.float32
    if dtype == torch.bfloat16:
        compressed = pack_compressed(weights, ops.kernels, ops.arena)
        if compressed is not None:
            return compressed, "compressed", None
    return pack_floats(weights, dtype, ops.kernels.LANES, ops.arena.panels), dtype, None


class CpuExperts:
    def __init__(
        self,
        ops: CpuOps,
        layers: Sequence[tuple[PackedLinear, PackedLinear]],
        routing: Routing,
        bias: Tensor | None,
        scales: Tensor | None,
    ) -> None:
        self._ops = ops
        self._kernel = ops.kernels.Experts(
            layers=[(up.kernel, down.kernel) for up, down in layers],
            top_k=routing.top_k,
            is_sigmoid=routing.scoring == "sigmoid",
            renormalise=routing.renormalise,
            weighs_inputs=routing.weighs_inputs,
            scale=routing.scale,
            groups=routing.num_groups,
            top_groups=routing.top_groups,
            bias=_floats(bias),
            scales=_floats(scales),
        )

    def __call__(self, x: Rows, logits: Rows, residual: Rows | None = None) -> Rows:
        return self._kernel.call(self._ops.stream, x, logits, residual, self._ops.mixed_precision)


class CpuNorm:
    def __init__(self, ops: CpuOps, spec: NormParams) -> None:
        self._stream = ops.stream
        self.kernel = ops.kernels.Norm(*map(_floats, spec.affine), spec.eps, spec.centre)

    def __call__(self, x: Rows, residual: Rows | None = None) -> Rows:
        return self.kernel.call(self._stream, x, residual)


class PagedAttention:
    def __init__(self, ops: CpuOps, spec: AttentionParams) -> None:
        self._ops, self._kernels, self._stream = ops, ops.kernels, ops.stream
        rotary = spec.rotary  # its table is shared between layers, so it is not copied
        self._make_kernel = partial(
            ops.kernels.Attention,
            heads=spec.num_heads,
            head_dim=spec.head_dim,
            clip=spec.clip or 0,
            query_norm=CpuNorm(ops, spec.query_norm).kernel if spec.query_norm else None,
            key_norm=CpuNorm(ops, spec.key_norm).kernel if spec.key_norm else None,
            cos_sin=rotary.cos_sin.numpy() if rotary else None,
            interleaved=rotary.interleaved if rotary else False,
            alibi_slopes=_floats(spec.alibi_slopes),
            alibi_in_bf16=spec.alibi_in_bf16,
            scale=spec.scale,
            softcap=spec.softcap or 0,
            window=spec.window or 0,
            sinks=_floats(spec.sinks),
            is_chunked=spec.is_chunked,
            temperature=spec.temperature or Temperature(0, 1),
            value_norm=CpuNorm(ops, spec.value_norm).kernel if spec.value_norm else None,
            only_queries=spec.shares_cache_of is not None,
        )
        self._owner: PagedAttention | None = spec.shares_cache_of
        self._num_kv_heads = spec.num_kv_heads
        self._dim: int = spec.head_dim + -spec.head_dim % ops.kernels.LANES
        self.allocate(0)

    @property
    def _is_bf16(self) -> bool:
        return self._ops.mixed_precision and self._kernels.HAS_BF16

    @property
    def bytes_per_block(self) -> int:
        if self._owner:
            return 0
        return self._num_kv_heads * 2 * BLOCK_SIZE * self._dim * (2 if self._is_bf16 else 4)

    def allocate(self, num_blocks: int) -> None:
        self._pages: NDArray[np.uint32] = (
            self._owner._pages if self._owner else self._new_pages(num_blocks)
        )
        self._kernel = self._make_kernel(pages=self._pages, is_bf16=self._is_bf16)

    def _new_pages(self, num_blocks: int) -> NDArray[np.uint32]:
        # Each layer's last huge page is partly unused, so they start where that is a small share.
        memory = huge_pages(num_blocks * self.bytes_per_block, after=6 << 20)
        shape = num_blocks, self._num_kv_heads, self.bytes_per_block // self._num_kv_heads // 4
        return memory.numpy().view(np.uint32).reshape(shape)

    def __call__(self, qkv: Rows, batch: Batch) -> Rows:
        return self._kernel.call(self._stream, qkv, _converted(self._kernels, batch))


class CpuRecurrent:
    def __init__(self, ops: CpuOps, spec: RecurrentParams) -> None:
        self._stream, (weight, bias) = ops.stream, spec.conv
        self._kernel = ops.kernels.Recurrent(
            is_delta=spec.is_delta,
            key_heads=spec.num_key_heads,
            key_dim=spec.key_dim,
            heads=spec.num_heads,
            head_dim=spec.head_dim,
            conv_weight=_floats(weight.t().contiguous()),
            conv_bias=_floats(torch.zeros(len(weight)) if bias is None else bias),
            decay_rates=_floats(spec.decay_rates),
            step_bias=_floats(spec.step_bias),
            skip=_floats(spec.skip),
            norm_weight=_floats(spec.norm_weight),
            eps=spec.eps,
        )
        self.bytes_per_block: int = 4 * self._kernel.slot_size()
        self.allocate(0)

    def allocate(self, num_blocks: int) -> None:
        memory = huge_pages(num_blocks * self.bytes_per_block, after=6 << 20)
        self._slots = memory.numpy().view(np.float32).reshape(num_blocks, self.bytes_per_block // 4)

    def __call__(self, x: Rows, spans: Tensor) -> Rows:
        return self._kernel.call(self._stream, x, spans.numpy(), self._slots)


def _converted(kernels: ModuleType, batch: Batch) -> object:
    if kernels not in batch.derived:
        batch.derived[kernels] = kernels.Batch(*(tensor.numpy() for tensor in batch.tensors))
    return batch.derived[kernels]


def _floats(tensor: Tensor | None) -> NDArray[np.float32] | None:
    return None if tensor is None else tensor.float().numpy().copy()
