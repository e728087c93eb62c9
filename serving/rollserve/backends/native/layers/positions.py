"""Rotary position embeddings with their scalings, and ALiBi's slopes.

They are computed in fp32, as in training: at long range the rounding changes the results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from rollserve.kernels.base import Rotary

_POSITIONS_AT_ONCE = 2**16  # Llama 4 Scout has ten million
MROPE_SPARE_ROWS = 2**16  # at the end of its table, for the tokens of one step


class Scaling(Protocol):
    def frequencies(self, rope: "Rope", length: int) -> Tensor:
        """Radians per position for each pair, in a context of this length."""


@dataclass(frozen=True)
class Rope:
    """RoPE on the first `dim` dimensions of each head. `amplitude` scales the cosines and sines."""

    dim: int
    base: float
    scaling: Scaling | None = None
    amplitude: float = 1.0
    interleaved: bool = False
    axes: tuple[int, ...] = ()  # for M-RoPE: by which of a token's three positions each pair turns

    def periods(self, base: float | None = None) -> Tensor:
        """Positions per radian, before any scaling."""
        return torch.pow(base or self.base, torch.arange(0, self.dim, 2).float() / self.dim)

    def table(self, lengths: Sequence[int], device: torch.device) -> Rotary:
        """The cosines and sines for a context of each of these lengths, one after another."""
        scaling = self.scaling or LinearScaling(1)
        num_spare = MROPE_SPARE_ROWS if self.axes else 0
        cos_sin = torch.empty(sum(lengths) + num_spare, 2, (self.dim + 1) // 2)
        for length, table in zip(lengths, cos_sin.split([*lengths, num_spare]), strict=False):
            frequencies = scaling.frequencies(self, length)
            for positions in torch.arange(length).split(_POSITIONS_AT_ONCE):
                angles = torch.outer(positions.float(), frequencies)
                table[positions] = torch.stack([angles.cos(), angles.sin()], 1) * self.amplitude
        return Rotary(cos_sin.to(device), self.interleaved)


@dataclass(frozen=True)
class LinearScaling:
    factor: float

    def frequencies(self, rope: Rope, length: int) -> Tensor:
        return rope.periods().reciprocal() / self.factor


@dataclass(frozen=True)
class Proportional:
    """Gemma 4's: only this share of the pairs turn, at the frequencies that they have among all."""

    share: float
    factor: float

    def frequencies(self, rope: Rope, length: int) -> Tensor:
        frequencies = rope.periods().reciprocal() / self.factor
        frequencies[int(self.share * rope.dim // 2) :] = 0
        return frequencies


@dataclass(frozen=True)
class Dynamic:
    """NTK scaling: the base grows with the context, once that passes the trained one."""

    factor: float
    trained: int

    def frequencies(self, rope: Rope, length: int) -> Tensor:
        stretch = 1 + self.factor * max(0, length / self.trained - 1)
        return rope.periods(rope.base * stretch ** (rope.dim / (rope.dim - 2))).reciprocal()


@dataclass(frozen=True)
class Long:
    """LongRoPE: a factor for each pair, from one list or the other."""

    short: tuple[float, ...]
    long: tuple[float, ...]
    trained: int

    def frequencies(self, rope: Rope, length: int) -> Tensor:
        factors = torch.tensor(self.long if length > self.trained else self.short)
        return (factors * rope.periods()).reciprocal()


@dataclass(frozen=True)
class Llama3:
    """Llama 3's scaling: divides the low frequencies by `factor`, and keeps the high ones.

    A pair is low or high by the number of rotations that it makes over the trained context.
    """

    factor: float
    trained: int
    low_freq_factor: float
    high_freq_factor: float

    def frequencies(self, rope: Rope, length: int) -> Tensor:
        plain = rope.periods().reciprocal()
        rotations = self.trained * plain / (2 * math.pi)
        kept = (rotations - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(plain / self.factor, plain, kept.clamp(0, 1))


@dataclass(frozen=True)
class Yarn:
    """YaRN: like Llama 3's scaling, with a ramp linear in a pair's index, not its rotations."""

    factor: float
    trained: int
    beta_slow: float
    beta_fast: float
    truncate: bool  # whether the ramp's ends are rounded to whole pairs

    def frequencies(self, rope: Rope, length: int) -> Tensor:
        first, last = (
            rope.dim / 2 * math.log(self.trained / (2 * math.pi * rotations), rope.base)
            for rotations in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rope.dim - 1)
        slowed = (torch.arange(rope.dim // 2) - first) / (last - first or 1e-3)
        plain = rope.periods().reciprocal()
        return torch.lerp(plain, plain / self.factor, slowed.clamp(0, 1))


@dataclass(frozen=True)
class Alibi:
    max_bias: float = 8
    in_bf16: bool = False  # Falcon's form: see AttentionParams

    def slopes(self, num_heads: int) -> Tensor:
        """Returns each head's slope.

        They are a geometric series for the largest power of two of heads, and for the remaining
        heads the terms halfway between its first ones.
        """
        whole = 1 << (num_heads.bit_length() - 1)
        steps = torch.cat([torch.arange(1, whole + 1), torch.arange(num_heads - whole) + 0.5])
        return torch.exp2(-self.max_bias * steps / whole)
