"""NVFP4: FP4 weights, with an FP8 scale for every 16 and another scale for the whole matrix."""

from math import prod

import torch

from rollserve.kernels.quantized_matrix import FP8, Factor, QuantizedMatrix
from rollserve.weights.formats.base import DOUBLED_E2M1, Module, unpack
from rollserve.weights.matrix import StoredMatrix

_GROUP = 16


def nvfp4_matrix(module: Module, codes: str, global_scale: str, divides: bool) -> StoredMatrix:
    """Returns a module's matrix. compressed-tensors divides by the global scale."""
    if len(module.shape("weight_scale")) != 2 or prod(module.shape(global_scale)) != 1:
        raise module.unreadable(codes)
    height, groups = module.shape("weight_scale")
    module.require("weight_scale", (height, groups), FP8)
    module.require(codes, (height, groups * _GROUP // 2), torch.uint8)
    depth = groups * _GROUP

    def read(_: int | None, rows: slice) -> QuantizedMatrix:
        nibbles, whole = unpack(module.read(codes)[rows], 4, depth), module.read(global_scale)
        halved = 0.5 / whole.float() if divides else 0.5 * whole.float()
        own = Factor(module.read("weight_scale")[rows], _GROUP)
        scales = own, Factor.of_rows(halved, len(nibbles))
        return QuantizedMatrix(nibbles, depth, 4, scales, table=DOUBLED_E2M1)

    tensors = module.names(codes, "weight_scale", global_scale)
    return StoredMatrix("NVFP4", (height, depth), read, tensors)
