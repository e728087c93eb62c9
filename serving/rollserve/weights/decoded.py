"""Presents a quantised checkpoint with the names and shapes that its original had."""

import re
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from rollserve.errors import UnsupportedModelError
from rollserve.weights.checkpoint import Checkpoint, Entry
from rollserve.weights.formats import find_matrices

# These say how a GPU's kernels round activations and the KV cache, and hold no weights.
_OF_ACTIVATIONS = re.compile(
    r".*\.(input|output|activation|prob|q|k|v|kv)_(global_)?(scale|scale_ub|zero_point)"
    r"|.*_activation_scale"
)


class DecodedCheckpoint(Checkpoint):
    """A view in which each matrix is one entry, whatever tensors its format stores it in."""

    is_view = True

    def __init__(self, stored: Checkpoint) -> None:
        self.folder, self.config, self._stored = stored.folder, stored.config, stored
        self.matrices = find_matrices(stored)

    @cached_property
    def entries(self) -> dict[str, Entry]:
        used = {name for matrix in self.matrices.values() for name in matrix.tensors}
        entries = {
            name: entry
            for name, entry in self._stored.entries.items()
            if not (name in used or _OF_ACTIVATIONS.fullmatch(name))
        }
        for name, matrix in self.matrices.items():
            entries[name] = Entry(
                self.folder, matrix.parameter_shape, matrix.dtype or torch.float32
            )
        return entries

    def read(self, name: str) -> Tensor:
        return self.matrices[name].parameter() if name in self.matrices else self._stored.read(name)


def decoded(checkpoint: Checkpoint) -> Checkpoint:
    """Returns a checkpoint with its matrices found, or raises UnsupportedModelError."""
    if checkpoint.is_view or not checkpoint.quantized_by:
        return checkpoint
    return DecodedCheckpoint(checkpoint)


def decoded_if_possible(checkpoint: Checkpoint) -> Checkpoint:
    """As `decoded`, but leaves a format that we cannot read as it is, since vLLM may read it."""
    try:
        return decoded(checkpoint)
    except UnsupportedModelError:
        return checkpoint


def open_checkpoint(folder: Path) -> Checkpoint:
    return decoded_if_possible(Checkpoint(folder))
