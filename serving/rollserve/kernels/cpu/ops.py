"""The op set on the C++ kernels. Weights are packed in any precision; all else is fp32.

Tensors cross into C++ as NumPy views, which take a third of the time that DLPack does.
"""

from importlib import import_module
from types import ModuleType

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollserve.kernels.base import BLOCK_SIZE, Activation, Affine, AttentionSpec, Batch
from rollserve.kernels.cpu.arena import Arena
from rollserve.kernels.cpu.host import openmp_entry
from rollserve.kernels.cpu.packing import deal, pack_floats, pack_integers
from rollserve.kernels.quantize import Bits

# In the order of the enums in kernels.h.
_ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh", "relu")
_FORMATS = (torch.float32, torch.float16, torch.bfloat16, 8, 4)


class CpuOps:
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(
        self, instruction_set: str, num_threads: int, among_torch_ops: bool = False
    ) -> None:
        self.name = instruction_set
        self._kernels = import_module(f"rollserve.kernels.cpu._{instruction_set}")
        self._kernels.set_threads(num_threads, openmp_entry() if among_torch_ops else 0)
        self._arena = Arena()

    def weight_bytes(self, stored: torch.dtype) -> int:
        return min(stored.itemsize, 4)

    def linear(
        self,
        affine: Affine,
        activation: Activation | None = None,
        gate: Affine | None = None,
        bits: Bits | None = None,
    ) -> "PackedLinear":
        return PackedLinear(self._kernels, self._arena, affine, activation, gate, bits)

    def norm(self, affine: Affine, eps: float, centre: bool) -> "CpuNorm":
        return CpuNorm(self._kernels, affine, eps, centre)

    def attention(self, spec: AttentionSpec) -> "PagedAttention":
        return PagedAttention(self._kernels, spec)


class PackedLinear:
    """A linear layer in panels of two vectors: the next outputs, or a gate and its value."""

    def __init__(
        self,
        kernels: ModuleType,
        arena: Arena,
        affine: Affine,
        activation: Activation | None,
        gate: Affine | None,
        bits: Bits | None,
    ) -> None:
        self._kernels = kernels
        self._activation = _ACTIVATIONS.index(activation)
        self._gated = gate is not None
        self._width, self._depth = affine.weight.shape
        parts, lanes = [gate, affine] if gate else [affine], kernels.LANES
        weights = [part.weight for part in parts]
        dtype = torch.promote_types(weights[0].dtype, weights[-1].dtype)
        dtype = dtype if dtype in _FORMATS else torch.float32
        self._format = _FORMATS.index(bits or dtype)
        panels = (
            pack_integers(weights, bits, lanes, arena)
            if bits
            else pack_floats(weights, dtype, lanes, arena)
        )
        self._panels = panels.view(torch.uint8).numpy()
        self._bias = None
        if any(part.bias is not None for part in parts):
            biases = torch.zeros(len(panels), 2, lanes)
            deal([torch.zeros(self._width) if bias is None else bias for _, bias in parts], biases)
            self._bias = biases.flatten(1).numpy()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.numpy()
        out = np.empty((len(rows), self._width), np.float32)
        self._kernels.linear(
            rows,
            self._panels,
            self._format,
            self._depth,
            self._bias,
            self._activation,
            self._gated,
            None if residual is None else residual.numpy(),
            out,
        )
        return torch.from_numpy(out)

    def embed(self, ids: Tensor) -> Tensor:
        out = np.empty((len(ids), self._depth), np.float32)
        self._kernels.embed(ids.numpy(), self._panels, self._format, self._width, out)
        return torch.from_numpy(out)


class CpuNorm:
    def __init__(self, kernels: ModuleType, affine: Affine, eps: float, centre: bool) -> None:
        self._kernels = kernels
        self._arguments = (_floats(affine.weight), _floats(affine.bias), eps, centre)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.numpy()
        out = np.empty(rows.shape, np.float32)
        self._kernels.norm(rows, *self._arguments, out)
        return torch.from_numpy(out)


class PagedAttention:
    def __init__(self, kernels: ModuleType, spec: AttentionSpec) -> None:
        self._kernels = kernels
        self._spec = spec
        rotary = spec.rotary  # its table is shared between layers, so it is not copied
        self._rotary = (rotary.cos_sin.numpy(), rotary.interleaved) if rotary else (None, False)
        self._scoring = (
            _floats(spec.alibi_slopes),
            spec.alibi_in_bf16,
            spec.scale,
            spec.softcap or 0,
            spec.window or 0,
        )
        self._value_dim = spec.head_dim + -spec.head_dim % kernels.LANES
        floats_per_token = spec.num_kv_heads * (spec.head_dim + self._value_dim)
        self.bytes_per_block: int = 4 * BLOCK_SIZE * floats_per_token
        self.allocate(0)

    def allocate(self, num_blocks: int) -> None:
        # The system commits a page on first use, so a large cache costs only what it holds.
        pages = (num_blocks, self._spec.num_kv_heads)
        self._cache = (
            torch.empty(*pages, self._spec.head_dim, BLOCK_SIZE, dtype=torch.float32).numpy(),
            torch.empty(*pages, BLOCK_SIZE, self._value_dim, dtype=torch.float32).numpy(),
        )

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        rows = qkv.numpy()
        common = (rows, *self._cache, batch.positions.numpy())
        self._kernels.rotate_and_cache(*common, batch.slot_mapping.numpy(), *self._rotary)
        out = np.empty((len(rows), self._spec.num_heads * self._spec.head_dim), np.float32)
        sequences = (batch.cu_seqlens_q.numpy(), batch.block_tables.numpy())
        self._kernels.attention(*common, *sequences, *self._scoring, out)
        return torch.from_numpy(out)


def _floats(tensor: Tensor | None) -> NDArray[np.float32] | None:
    return None if tensor is None else tensor.float().numpy().copy()
