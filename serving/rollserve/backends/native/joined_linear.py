"""Builds one linear op from parts that the kernels may be unable to hold in one matrix."""

from collections.abc import Hashable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from rollserve.errors import UnsupportedModelError
from rollserve.kernels.base import (
    Activation,
    Affine,
    Linear,
    LinearParams,
    Ops,
    QuantizedAffine,
    Rows,
)
from rollserve.kernels.quantized_matrix import QuantizedMatrix
from rollserve.weights.matrix import Matrix, join_rows


class PartWeights(NamedTuple):
    """Some outputs of a linear op, as they were read."""

    weight: Matrix
    bias: Tensor | None
    bits: int | None  # to which a dense weight is to be rounded

    @property
    def layout(self) -> Hashable:
        return self.weight.layout if isinstance(self.weight, QuantizedMatrix) else self.bits

    @property
    def params(self) -> LinearParams:
        if isinstance(self.weight, QuantizedMatrix):
            return QuantizedAffine(self.weight, self.bias)
        return Affine(self.weight, self.bias)


def build_linear(
    ops: Ops,
    parts: Sequence[PartWeights],
    activation: Activation | None,
    gate: PartWeights | None,
    must_be_one_op: bool,
) -> Linear:
    runs = [_joined(list(run)) for _, run in groupby(parts, lambda part: part.layout)]
    if len(runs) == 1 and (gate is None or gate.layout == runs[0].layout):
        return ops.linear(runs[0].params, activation, gate.params if gate else None, runs[0].bits)
    if must_be_one_op:
        raise UnsupportedModelError(
            "its experts' gate and up projections are quantised differently. Quantise them alike"
        )
    return _SeparateLinears(ops, runs, activation, gate)


def _joined(parts: Sequence[PartWeights]) -> PartWeights:
    biases = [part.bias for part in parts if part.bias is not None]
    weight = join_rows([part.weight for part in parts])
    return PartWeights(weight, torch.cat(biases) if biases else None, parts[0].bits)


class _SeparateLinears:
    """A linear op of several, such as q and k in Q4_K beside v in Q6_K."""

    def __init__(
        self,
        ops: Ops,
        runs: Sequence[PartWeights],
        activation: Activation | None,
        gate: PartWeights | None,
    ) -> None:
        self._ops, self._is_gated = ops, gate is not None
        runs = [gate, *runs] if gate else runs
        self._linears = [
            ops.linear(run.params, None if gate and run is not gate else activation, bits=run.bits)
            for run in runs
        ]
        self._bounds = [0, *accumulate(len(run.weight) for run in runs)]

    def __call__(
        self, x: Rows, residual: Rows | None = None, lora_delta: Rows | None = None
    ) -> Rows:
        ops, outputs = self._ops, []
        for linear, start, end in zip(self._linears, self._bounds, self._bounds[1:], strict=False):
            delta = None if lora_delta is None else ops.columns(lora_delta, start, end)
            outputs.append(linear(x, None, delta))
        if self._is_gated:
            return ops.multiply(outputs[0], ops.concatenate(outputs[1:]), residual)
        assert residual is None, "only an op of one part ends a layer"
        return ops.concatenate(outputs)

    def embed(self, ids: Tensor) -> Rows:
        raise NotImplementedError("an embedding has one part")
