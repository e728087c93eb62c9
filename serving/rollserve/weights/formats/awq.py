"""AWQ: 4-bit integers with a scale and a zero point for each group, packed along the outputs."""

import torch
from torch import Tensor

from rollserve.kernels.quantized_matrix import QuantizedMatrix
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.formats.base import (
    Found,
    Module,
    Settings,
    grouped,
    require_setting,
    unpack,
    with_zero_points,
)
from rollserve.weights.matrix import StoredMatrix

_NIBBLE_OF_OUTPUT = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])  # within a word


def find(checkpoint: Checkpoint, settings: Settings) -> Found:
    require_setting(settings, "bits", 4)
    require_setting(settings, "zero_point", True)
    for key in ("version", "format"):
        require_setting(settings, key, "gemm")
    require_setting(settings, "backend", "autoawq", "auto", "auto_trainable")
    for module in Module.having(checkpoint, "qweight"):
        yield f"{module.prefix}weight", _matrix(module)


def _matrix(module: Module) -> StoredMatrix:
    (groups, height), depth = module.shape("scales"), module.shape("qweight")[0]
    module.require("qweight", (depth // groups * groups, height // 8), torch.int32)
    module.require("qzeros", (groups, height // 8), torch.int32)
    module.require_span(span := depth // groups, depth)

    def read(_: int | None, rows: slice) -> QuantizedMatrix:
        outputs = torch.arange(height)[rows]
        first, end = int(outputs[0]) // 8, int(outputs[-1]) // 8 + 1
        nibbles = (outputs // 8 - first) * 8 + _NIBBLE_OF_OUTPUT[outputs % 8]

        def by_output(ending: str) -> Tensor:
            return unpack(module.read(ending)[:, first:end], 4, 8 * (end - first)).t()[nibbles]

        scale = grouped(module.read("scales").t()[rows], span)
        matrix = QuantizedMatrix(by_output("qweight"), depth, 4, (scale,), zero=8)
        return with_zero_points(matrix, by_output("qzeros"))

    return StoredMatrix("AWQ", (height, depth), read, module.names("qweight", "qzeros", "scales"))
