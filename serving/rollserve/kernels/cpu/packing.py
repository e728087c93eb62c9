"""Lays dense weight matrices out in the panels that `csrc/kernels.h` describes."""

from collections.abc import Callable, Sequence, Sized
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from rollserve.kernels.cpu.arena import Arena

_BF16_SLAB = 32  # as in kernels.h
_MOST_COMPRESSED = 0.8  # of the plain size. A larger panel has so many escapes that it is slow


def count_panels(parts: Sequence[Sized], lanes: int) -> int:
    return -(-len(parts[0]) * len(parts) // (2 * lanes))


def copy_into_panels(parts: Sequence[Tensor], vectors: Tensor) -> None:
    """Copies rows into [panels, 2, lanes, ...]: one matrix in order, or a gate beside its value."""
    for index, rows in enumerate(parts):
        share = vectors[:, index : index + 1] if len(parts) == 2 else vectors
        lanes = share.shape[2]
        per_panel = share.shape[1] * lanes
        whole = len(rows) // per_panel
        share[:whole] = rows[: whole * per_panel].unflatten(0, (whole, *share.shape[1:3]))
        for vector, rest in enumerate(rows[whole * per_panel :].split(lanes)):
            if len(rest):
                share[whole, vector, : len(rest)] = rest


def pack_floats(
    parts: Sequence[Tensor],
    dtype: torch.dtype,
    lanes: int,
    zeros: Callable[[tuple[int, ...], torch.dtype], Tensor],
) -> Tensor:
    """Packs a matrix, or a gate and its value, as [panels, bytes]."""
    if dtype == torch.bfloat16:  # a pair of depths is moved as one word
        padding = (0, -parts[0].shape[1] % _BF16_SLAB)
        padded = [functional.pad(part, padding) if any(padding) else part for part in parts]
        parts, dtype = [as_words(part) for part in padded], torch.int32
    panels = zeros((count_panels(parts, lanes), parts[0].shape[1], 2, lanes), dtype)
    copy_into_panels(parts, panels.permute(0, 2, 3, 1))
    return panels.flatten(1).view(torch.uint8)


def pack_compressed(parts: Sequence[Tensor], kernels: ModuleType, arena: Arena) -> Tensor | None:
    """Packs bf16 weights in about 12 bits each, without loss. Returns None if that saves little."""
    if not (kernels.COMPRESSES_BF16 and parts[0].shape[1] % _BF16_SLAB == 0):
        return None
    plain = pack_floats(parts, torch.bfloat16, kernels.LANES, _zeros).numpy()
    size = kernels.compressed_panel_bytes(plain)
    if size > _MOST_COMPRESSED * plain.shape[1]:
        return None
    panels = arena.panels((len(plain), size), torch.uint8)
    kernels.compress(plain, panels.numpy())
    return panels


def _zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype)


def as_words(values: Tensor) -> Tensor:
    """Views the last dimension as 32-bit words, copying only if it does not lie so."""
    if not values.is_contiguous() or values.data_ptr() % 4 or values.storage_offset() % 4:
        values = values.clone(memory_format=torch.contiguous_format)
    return values.view(torch.int32)
