"""MXFP4: FP4 weights, with a power of two for every 32. gpt-oss's experts are published so."""

from dataclasses import replace

import torch

from rollserve.kernels.quantized_matrix import Factor, QuantizedMatrix
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.formats.base import DOUBLED_E2M1, Found, Module, Settings, unpack
from rollserve.weights.matrix import Shape, StoredMatrix

_GROUP = 32


def find(checkpoint: Checkpoint, settings: Settings) -> Found:
    for module in Module.having(checkpoint, "_blocks"):
        groups = module.shape("_scales")
        matrix = mxfp4_matrix(module, "_blocks", (*groups, _GROUP // 2), "_scales")
        yield module.prefix, replace(matrix, is_transposed=True)


def mxfp4_matrix(module: Module, codes: str, codes_shape: Shape, scales: str) -> StoredMatrix:
    *outputs, groups = module.shape(scales)
    module.require(scales, (*outputs, groups), torch.uint8)
    module.require(codes, codes_shape, torch.uint8)
    depth = groups * _GROUP

    def read(expert: int | None, rows: slice) -> QuantizedMatrix:
        nibbles = unpack(module.read(codes, expert)[rows].flatten(1), 4, depth)
        # A byte e means 2 ** (e - 127) here and half of that to a factor, as the table is doubled.
        scale = Factor(module.read(scales, expert)[rows], _GROUP)
        return QuantizedMatrix(nibbles, depth, 4, (scale,), table=DOUBLED_E2M1)

    return StoredMatrix("MXFP4", (*outputs, depth), read, module.names(codes, scales))
