"""The one form to which every quantised format is reduced, without changing any weight's value."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from math import lcm
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
ROTATION = 64  # columns that are rotated together
MIN_SPAN = 16  # a factor's span is a multiple of this, unless it is the whole row

_HADAMARD = reduce(torch.kron, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])] * 6)
_PADDED_SPAN = 32


class Factor(NamedTuple):
    """A number for each run of `span` columns, in every row.

    They are fp32, fp16, bf16, FP8 or int8. A uint8 e stands for 2 ** (e - 128).
    """

    values: Tensor  # [rows, runs]
    span: int

    @classmethod
    def of_rows(cls, values: Tensor, num_rows: int) -> "Factor":
        """Makes a factor of one number for each row, or of one for the whole matrix."""
        return cls(values.reshape(-1, 1).expand(num_rows, 1), 1 << 30)

    def at(self, columns: Tensor) -> Tensor:
        """Returns the numbers for these columns in fp32, as [rows, columns]."""
        numbers = self.values.float()
        if self.values.dtype == torch.uint8:
            numbers = torch.exp2(numbers.double() - 128).float()
        return numbers[:, columns // self.span]


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix of [outputs, inputs] in which weight = scale * level + offset.

    A level is its code less `zero`, or the code's entry in `table`, or the code itself if that is
    FP8. A scale is the product of one or two factors, as is any offset. Of two, the second's span
    is a multiple of 256.
    """

    codes: Tensor  # [rows, columns], uint8 or FP8. Columns past the inputs are padding
    num_inputs: int
    bits: int
    scales: tuple[Factor, ...]
    zero: int = 0
    offsets: tuple[Factor, ...] = ()
    table: tuple[float, ...] = ()  # of 16 levels. Small integers are multiplied faster
    inputs: Tensor | None = None  # [columns]: the input of each, or -1, if they are not in order
    is_rotated: bool = False  # the weights are these values after `rotate`

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.num_inputs

    @property
    def has_integer_levels(self) -> bool:
        return self.codes.dtype != FP8 and all(level in range(-128, 128) for level in self.table)

    @property
    def layout(self) -> Hashable:
        """What two matrices must share for their rows to be joined."""
        factors = tuple(
            tuple((factor.values.dtype, factor.span) for factor in own)
            for own in (self.scales, self.offsets)
        )
        inputs = None if self.inputs is None else self.inputs.numpy().tobytes()
        codes = self.codes.dtype, self.codes.shape[1], self.bits, self.zero, self.table
        return codes, factors, inputs, self.is_rotated

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "QuantizedMatrix":
        return self._with(self.codes[rows], lambda f: f._replace(values=f.values[rows]))

    @staticmethod
    def concatenate(parts: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """Joins the rows of matrices that have the same layout."""

        def joined(factors: Sequence[Factor]) -> Factor:
            return Factor(torch.cat([factor.values for factor in factors]), factors[0].span)

        return replace(
            parts[0],
            codes=torch.cat([part.codes for part in parts]),
            scales=tuple(map(joined, zip(*(part.scales for part in parts), strict=True))),
            offsets=tuple(map(joined, zip(*(part.offsets for part in parts), strict=True))),
        )

    def select_inputs(self, wanted: range) -> "QuantizedMatrix":
        """Returns the matrix of only these inputs, which may begin and end within a group."""
        if wanted == range(self.num_inputs):
            return self
        assert not self.is_rotated
        if self.inputs is not None:
            spans = [factor.span for factor in (*self.scales, *self.offsets)]
            columns = torch.arange(self.codes.shape[1])
            selected = replace(self, inputs=_within(self.inputs, wanted), num_inputs=len(wanted))
            return selected.regrouped(columns // min(spans) * min(spans))
        varying = [f.span for f in (*self.scales, *self.offsets) if f.values.shape[1] > 1]
        start = wanted.start - wanted.start % lcm(1, *varying)

        def cut(factor: Factor) -> Factor:
            runs = slice(start // factor.span, -(-wanted.stop // factor.span))
            return factor._replace(values=factor.values[:, runs])

        inputs = (
            None if start == wanted.start else _within(torch.arange(start, wanted.stop), wanted)
        )
        selected = self._with(self.codes[:, start : wanted.stop], cut)
        return replace(selected, num_inputs=len(wanted), inputs=inputs)

    def regrouped(self, groups: Tensor) -> "QuantizedMatrix":
        """Sorts the columns by group, and drops those that have no input.

        `groups` has, for each column, the column at which the factors have its numbers. Groups of
        unequal sizes are padded.
        """
        inputs = torch.arange(len(groups)) if self.inputs is None else self.inputs
        used = (inputs >= 0).nonzero()[:, 0]
        order = used[groups[used].argsort(stable=True)]
        distinct, counts = groups[order].unique_consecutive(return_counts=True)
        is_even = bool((counts == counts[0]).all()) and int(counts[0]) % MIN_SPAN == 0
        span = int(counts[0]) if is_even else _PADDED_SPAN
        padding = -counts % span
        places = torch.arange(len(order)) + (padding.cumsum(0) - padding).repeat_interleave(counts)
        sources = torch.full((len(order) + int(padding.sum()),), -1).index_put((places,), order)
        runs = distinct.repeat_interleave((counts + padding) // span)

        def gathered(factors: tuple[Factor, ...]) -> tuple[Factor, ...]:
            if len(factors) == 2:
                return (Factor(_product(factors, runs), span),)
            return tuple(Factor(f.values[:, runs // f.span], span) for f in factors)

        return replace(
            self,
            codes=self.codes.index_select(1, sources.clamp(min=0)),
            scales=gathered(self.scales),
            offsets=gathered(self.offsets),
            inputs=torch.where(sources < 0, -1, inputs[sources]),
        )

    def dequantize(self) -> Tensor:
        """Returns the weights in fp32."""
        if self.table:
            values = torch.tensor(self.table, dtype=torch.float32)[self.codes.int()]
        else:
            values = self.codes.float().sub_(self.zero)
        columns = torch.arange(values.shape[1], device=values.device)
        values *= _product(self.scales, columns)
        if self.offsets:
            values += _product(self.offsets, columns)
        if self.is_rotated:
            values = rotate(values)
        if self.inputs is None:
            return values[:, : self.num_inputs]
        return values[:, self.inputs.argsort()[-self.num_inputs :]]

    def _with(self, codes: Tensor, change: Callable[[Factor], Factor]) -> "QuantizedMatrix":
        scales, offsets = tuple(map(change, self.scales)), tuple(map(change, self.offsets))
        return replace(self, codes=codes, scales=scales, offsets=offsets)


def rotate(values: Tensor) -> Tensor:
    """Multiplies each run of 64 by a Hadamard matrix. Doing so twice multiplies it by 64."""
    return (values.reshape(-1, ROTATION) @ _HADAMARD.to(values.device)).view(values.shape)


def dense(weight: Tensor | QuantizedMatrix) -> Tensor:
    return weight.dequantize() if isinstance(weight, QuantizedMatrix) else weight


def _product(factors: Sequence[Factor], columns: Tensor) -> Tensor:
    return reduce(torch.mul, (factor.at(columns) for factor in factors))


def _within(inputs: Tensor, wanted: range) -> Tensor:
    """Numbers the wanted inputs from 0, and gives the others -1."""
    return torch.where((inputs >= wanted.start) & (inputs < wanted.stop), inputs - wanted.start, -1)
