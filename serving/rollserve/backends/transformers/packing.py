"""Moves a model's linear layers to the packed kernel, which computes in fp32 on 16-bit weights."""

from collections.abc import Iterator
from functools import cached_property
from typing import cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rollserve.kernels.base import Affine, Linear, Ops, on_tensors


class LinearReplacement(nn.Module):
    """Takes the place of a linear layer, and has the attributes that models read from one."""

    def __init__(self, layer: "nn.Linear | Conv1D | LinearReplacement") -> None:
        super().__init__()
        self.is_transposed: bool = is_transposed(layer)
        self.out_features, self.in_features = matrix_of(layer).shape
        self.bias: Tensor | None = None if layer.bias is None else layer.bias.detach().float()


class Widened(LinearReplacement):
    """A linear layer that keeps its 16 bits, and widens them to fp32 for each call."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__(layer)
        self.matrix = matrix_of(layer)

    @property
    def weight(self) -> Tensor:
        return (self.matrix.t() if self.is_transposed else self.matrix).float()

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.matrix.float(), self.bias)


class Packed(LinearReplacement):
    """A linear layer that runs on our CPU kernel."""

    def __init__(self, layer: nn.Linear | Conv1D | Widened, ops: Ops) -> None:
        super().__init__(layer)
        linear = packed_linear(ops, matrix_of(layer), self.bias)
        self._linear, self._embed = on_tensors(ops, linear), on_tensors(ops, linear.embed)

    @cached_property
    def weight(self) -> Tensor:
        """The matrix, unpacked on demand for the few models that read it directly."""
        matrix = self._embed(torch.arange(self.out_features, dtype=torch.int32))
        return matrix.t() if self.is_transposed else matrix

    def forward(self, x: Tensor) -> Tensor:
        rows = x.detach().reshape(-1, self.in_features).contiguous()
        return self._linear(rows).view(*x.shape[:-1], self.out_features)


def is_transposed(layer: nn.Module) -> bool:
    """Whether it stores its matrix as [in, out], as GPT-2's Conv1D does."""
    return isinstance(layer, Conv1D) or (
        isinstance(layer, LinearReplacement) and layer.is_transposed
    )


def matrix_of(layer: nn.Linear | Conv1D | LinearReplacement) -> Tensor:
    """Returns a linear layer's weights, as [out, in]."""
    if isinstance(layer, Widened):
        return layer.matrix
    weight = cast(Tensor, layer.weight).detach()
    return weight.t() if is_transposed(layer) else weight


def plain_linears(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """Yields the parent and the name of each linear layer. Subclasses may differ, and stay."""
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if type(child) in (nn.Linear, Conv1D, Widened) and "forward" not in vars(child):
                yield parent, name


def pack_linears(model: nn.Module, ops: Ops) -> int:
    """Replaces each plain linear layer, and returns how many."""
    places = list(plain_linears(model))
    for parent, name in places:  # one at a time, so that each is freed before the next is copied
        setattr(parent, name, Packed(getattr(parent, name), ops))
    return len(places)


def packed_linear(ops: Ops, matrix: Tensor, bias: Tensor | None) -> Linear:
    """Builds a linear op, in 16 bits if that loses nothing, as when fp32 was only for torch."""
    return ops.linear(Affine(narrowest(matrix) if matrix.dtype == torch.float32 else matrix, bias))


def narrowest(weight: Tensor) -> Tensor:
    """Returns fp32 weights in a 16-bit type if one holds them exactly, and else as they are."""
    narrowed = (weight.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((each for each in narrowed if torch.equal(each.float(), weight)), weight)
