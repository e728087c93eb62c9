"""Rounds dense weights to low bits, for `option.quantize`.

On a CPU they are first rotated: each run of 64 in a row is multiplied by a Hadamard matrix, and the
kernel does the same to the activations. That spreads the outliers of both, so that 8-bit
activations in groups of 512 lose less than they would unrotated in groups of 32. And the larger a
group, the less time goes on its scales.
"""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from rollserve.kernels.quantized_matrix import ROTATION, Factor, QuantizedMatrix, rotate

Bits = Literal[4, 8]  # that the settings can ask for. With 4, some matrices get more

GROUP_SIZE = 32
_MAX_ROTATED_GROUP = 640
_GROUPS_PER_BLOCK = 8  # whose scales are bytes, and share a bf16

# The candidates for how many steps a group's range takes, beyond the codes' own. Taking more
# clips its ends, which often suits the other weights better.
_EXTRA_STEPS = (-0.5, 0.1, 0.7)


def group_size(depth: int, bits: int, rotated: bool = True) -> int:
    """Returns how many weights share a scale, in rows of this length."""
    if bits < 8 or not rotated:
        return GROUP_SIZE
    padded = depth + -depth % ROTATION
    return max(n for n in range(ROTATION, _MAX_ROTATED_GROUP + 1, ROTATION) if padded % n == 0)


def quantize(weight: Tensor, bits: int, rotated: bool = True) -> QuantizedMatrix:
    """Quantises a matrix by groups. With under 8 bits, each has an offset as well as a scale."""
    depth, zero = weight.shape[1], 1 << (bits - 1)
    size = group_size(depth, bits, rotated)
    values = functional.pad(weight.float(), (0, -depth % (ROTATION if rotated else size)))
    if rotated:
        values = rotate(values) / ROTATION
    groups = values.reshape(len(weight), -1, size)
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...] = ()
    # The factors are rounded first, so that the levels make up for that.
    if bits == 8:
        rounded = (groups.abs().amax(-1) / 127).bfloat16()
        scales, steps = (Factor(rounded, size),), rounded.float()
    else:
        steps, centres = _best_fit(groups, zero)
        (scales, steps), (offsets, centres) = _in_bytes(steps), _in_bytes(centres)
        groups = groups - centres[..., None]
    codes = _levels(groups, steps, zero).add_(zero).to(torch.uint8).flatten(1)
    return QuantizedMatrix(codes, depth, bits, scales, zero, offsets, is_rotated=rotated)


def _levels(groups: Tensor, steps: Tensor, zero: int) -> Tensor:
    ratios = groups / torch.where(steps == 0, 1, steps)[..., None]
    return ratios.round_().clamp_(-zero, zero - 1)


def _best_fit(groups: Tensor, zero: int) -> tuple[Tensor, Tensor]:
    """Returns the scale and the offset that give each group the least error, of a few."""
    means, low, high = groups.mean(-1), groups.amin(-1), groups.amax(-1)
    from_middle = groups - ((low + high) / 2)[..., None]
    deviations = groups - means[..., None]
    scales, offsets, best = torch.zeros_like(means), means, torch.zeros_like(means)
    for extra in _EXTRA_STEPS:
        steps = (high - low) / (2 * zero - 1 + extra)
        levels = _levels(from_middle - steps[..., None] / 2, steps, zero)
        # The least-squares line through these levels. The more that it explains, the less error.
        mean_level, overlap = levels.mean(-1), torch.linalg.vecdot(levels, deviations)
        energy = torch.linalg.vecdot(levels, levels) - GROUP_SIZE * mean_level.square()
        fitted = overlap / energy.clamp(min=0.5)
        is_better = fitted * overlap > best
        scales = torch.where(is_better, fitted, scales)
        offsets = torch.where(is_better, means - fitted * mean_level, offsets)
        best = best.maximum(fitted * overlap)
    return scales, offsets


def _in_bytes(values: Tensor) -> tuple[tuple[Factor, Factor], Tensor]:
    """Rounds each number to a byte times its block's bf16. Returns both, and the result."""
    count = values.shape[1]
    blocks = functional.pad(values, (0, -count % _GROUPS_PER_BLOCK))
    blocks = blocks.unflatten(1, (-1, _GROUPS_PER_BLOCK))
    units = (blocks.abs().amax(-1) / 127).bfloat16()
    multiples = _levels(blocks, units.float(), 128)
    own = Factor(multiples.flatten(1)[:, :count].to(torch.int8), GROUP_SIZE)
    shared = Factor(units, GROUP_SIZE * _GROUPS_PER_BLOCK)
    return (own, shared), (multiples * units.float()[..., None]).flatten(1)[:, :count]


def bytes_per_weight(bits: int) -> float:
    """Returns their size with their scales and offsets. Rotated int8 takes a little less."""
    per_group = 2 if bits == 8 else 2 * (1 + 2 / _GROUPS_PER_BLOCK)
    return bits / 8 + per_group / GROUP_SIZE
