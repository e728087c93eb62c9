"""The matrices of GGUF files, in a folder that `loading/gguf` has laid out for them.

Its INDEX says where each matrix's bytes are. Where GGUF has another order than transformers, the
folder has a tensor NAME.rows, with the stored row of each output, or NAME.inputs, with the input of
each stored column.
"""

from dataclasses import replace
from math import prod
from pathlib import Path

import msgspec
import numpy as np
import torch
from torch import Tensor

from rollserve.files import reading
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.formats.base import Found, Module, Settings
from rollserve.weights.formats.ggml_types import DENSE_TYPES, QUANTIZED_TYPES
from rollserve.weights.matrix import Matrix, Shape, StoredMatrix

INDEX = "gguf_index.json"


class GgufTensor(msgspec.Struct, frozen=True):
    """Where a tensor is."""

    file: str
    offset: int
    type: str
    shape: Shape
    blocks: tuple[int, int]  # in a row, and the bytes of each

    def map(self, folder: Path) -> Tensor:
        """Maps its bytes, as [..., rows, blocks, bytes]. They leave memory with the tensor."""
        shape, path = (*self.shape[:-1], *self.blocks), folder / self.file
        with reading(path):
            mapped = np.memmap(path, np.uint8, "c", self.offset, prod(shape))
        return torch.from_numpy(mapped).view(shape)

    def decode(self, blocks: Tensor) -> Matrix:
        if self.type in DENSE_TYPES:
            return blocks.flatten(1).view(DENSE_TYPES[self.type])
        return QUANTIZED_TYPES[self.type](blocks)


class IndexEntry(msgspec.Struct, frozen=True):
    sources: tuple[GgufTensor, ...]  # of one type, whose rows follow each other
    is_transposed: bool = False


def find(checkpoint: Checkpoint, settings: Settings) -> Found:
    with reading(path := checkpoint.folder / INDEX):
        index = msgspec.json.decode(path.read_bytes(), type=dict[str, IndexEntry])
    for name, entry in index.items():
        yield name, _matrix(Module(checkpoint, name), entry)


def _matrix(module: Module, entry: IndexEntry) -> StoredMatrix:
    first, folder = entry.sources[0], module.checkpoint.folder
    height = sum(source.shape[-2] for source in entry.sources)
    if module.has(".rows"):
        (height,) = module.shape(".rows")

    def read(expert: int | None, rows: slice) -> Matrix:
        parts = [source.map(folder) for source in entry.sources]
        parts = parts if expert is None else [part[expert] for part in parts]
        blocks = parts[0] if len(parts) == 1 else torch.cat(parts)
        wanted = module.read(".rows")[rows] if module.has(".rows") else rows
        matrix = first.decode(blocks[wanted])
        if not module.has(".inputs"):
            return matrix
        inputs = module.read(".inputs")
        if isinstance(matrix, Tensor):
            return matrix[:, inputs.argsort()]
        return replace(matrix, inputs=inputs)

    shape = (*first.shape[:-2], height, first.shape[-1])
    tensors, dtype = module.names(".rows", ".inputs"), DENSE_TYPES.get(first.type)
    return StoredMatrix(first.type, shape, read, tensors, dtype, entry.is_transposed)
