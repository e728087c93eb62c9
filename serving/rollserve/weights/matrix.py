"""A matrix that a format stores in its own way, and that is read only when it is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from rollserve.kernels.quantized_matrix import QuantizedMatrix, dense

Shape = tuple[int, ...]
Matrix = Tensor | QuantizedMatrix  # [outputs, inputs]


@dataclass(frozen=True)
class StoredMatrix:
    """A linear layer's weights, or those of a stack of experts."""

    kind: str  # as users know it, such as "Q4_K". Those of one kind and shape have one layout
    shape: Shape  # [outputs, inputs], or [experts, outputs, inputs]
    # Returns some rows: of the expert that has this number, or with None of a plain matrix.
    read: Callable[[int | None, slice], Matrix]
    tensors: tuple[str, ...]  # the checkpoint's tensors that store it
    dtype: torch.dtype | None = None  # if it is not quantised
    is_transposed: bool = False  # transformers' parameter has the inputs before the outputs

    @property
    def parameter_shape(self) -> Shape:
        return _swapped(self.shape) if self.is_transposed else self.shape

    def parameter(self) -> Tensor:
        """Returns all of it, dequantised, as transformers has it."""
        if len(self.shape) == 2:
            whole = dense(self.read(None, slice(None)))
        else:
            whole = torch.stack([dense(self.read(e, slice(None))) for e in range(self.shape[0])])
        return whole.mT if self.is_transposed else whole

    def first_rows(self, count: int) -> Matrix:
        return self.read(0 if len(self.shape) == 3 else None, slice(count))

    def cut_to(self, parameter_shape: Shape) -> "StoredMatrix":
        """Returns the matrix of only its first outputs and inputs."""
        shape = _swapped(parameter_shape) if self.is_transposed else parameter_shape

        def read(expert: int | None, rows: slice) -> Matrix:
            found = self.read(expert, slice(*rows.indices(shape[-2])))
            return select_inputs(found, range(shape[-1]))

        return replace(self, shape=shape, read=read)


def select_inputs(matrix: Matrix, inputs: range) -> Matrix:
    if isinstance(matrix, QuantizedMatrix):
        return matrix.select_inputs(inputs)
    return matrix[:, inputs.start : inputs.stop]


def join_rows(parts: Sequence[Matrix]) -> Matrix:
    """Concatenates matrices that are all dense, or all quantised in one layout."""
    if len(parts) == 1:
        return parts[0]
    if quantized := [part for part in parts if isinstance(part, QuantizedMatrix)]:
        return QuantizedMatrix.concatenate(quantized)
    return torch.cat(list(map(dense, parts)))


def take_rows(tensor: Tensor, rows: Sequence[range]) -> Tensor:
    """Concatenates runs of rows. If they already follow each other, they are not copied."""
    if all(run.stop == following.start for run, following in pairwise(rows)):
        return tensor[rows[0].start : rows[-1].stop]
    return torch.cat([tensor[run.start : run.stop] for run in rows])


def _swapped(shape: Shape) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2])
