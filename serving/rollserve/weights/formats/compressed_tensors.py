"""compressed-tensors, as LLM Compressor writes it: int8, FP8, packed integers, NVFP4 and MXFP4.

One checkpoint may mix them, so a module's tensors say which it is in.
"""

from dataclasses import replace

import torch

from rollserve.kernels.quantized_matrix import QuantizedMatrix
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.formats.base import (
    Found,
    Module,
    Settings,
    grouped,
    in_groups,
    require_setting,
    unpack,
    unreadable,
    with_zero_points,
)
from rollserve.weights.formats.fp8 import byte_matrix
from rollserve.weights.formats.mxfp4 import mxfp4_matrix
from rollserve.weights.formats.nvfp4 import nvfp4_matrix
from rollserve.weights.matrix import Matrix, StoredMatrix

_LAYOUTS = (
    "naive-quantized", "int-quantized", "float-quantized", "pack-quantized", "mixed-precision",
    "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "dense",
)  # fmt: skip
_ZERO_POINT = "weight_zero_point"


def find(checkpoint: Checkpoint, settings: Settings) -> Found:
    if settings.get("transform_config"):
        raise unreadable("its quantization_config has a transform_config")
    require_setting(settings.get("sparsity_config") or {}, "format", "dense")
    groups = list((settings.get("config_groups") or {}).values())
    for own in (settings, *groups):
        require_setting(own, "format", *_LAYOUTS)
    schemes = [group["weights"] for group in groups if group.get("weights")]
    for module in Module.having(checkpoint, "weight_scale"):
        yield f"{module.prefix}weight", _matrix(module, schemes)


def _matrix(module: Module, schemes: list[Settings]) -> StoredMatrix:
    if not module.has("weight_packed"):
        return _unpacked(module, schemes)
    if module.dtype("weight_packed") == torch.int32:
        return _packed(module, schemes)
    if module.has("weight_global_scale"):
        return nvfp4_matrix(module, "weight_packed", "weight_global_scale", divides=True)
    height, groups = module.shape("weight_scale")
    return mxfp4_matrix(module, "weight_packed", (height, 16 * groups), "weight_scale")


def _unpacked(module: Module, schemes: list[Settings]) -> StoredMatrix:
    blocks = [
        (1, scheme["group_size"]) for scheme in schemes if (scheme.get("group_size") or 0) > 0
    ]
    blocks += [tuple(own["block_structure"]) for own in schemes if own.get("block_structure")]
    stored = byte_matrix(Module(module.checkpoint, f"{module.prefix}weight"), "_scale", blocks)
    if not module.has(_ZERO_POINT):
        return stored
    module.require(_ZERO_POINT, module.shape("weight_scale"), torch.int8)
    if stored.kind != "int8" or module.shape(_ZERO_POINT)[:1] not in ((), (1,), stored.shape[:1]):
        raise module.unreadable(_ZERO_POINT)

    def read(_: int | None, rows: slice) -> Matrix:
        matrix, points = stored.read(None, rows), torch.atleast_2d(module.read(_ZERO_POINT))
        assert isinstance(matrix, QuantizedMatrix)
        return with_zero_points(matrix, points.expand(stored.shape[0], -1)[rows].int() + 128)

    return replace(stored, read=read, tensors=stored.tensors + module.names(_ZERO_POINT))


def _packed(module: Module, schemes: list[Settings]) -> StoredMatrix:
    height, words = module.shape("weight_packed")
    widths = {scheme["num_bits"] for scheme in schemes if scheme.get("type", "int") == "int"}
    # Reading a tensor for each of a large model's experts would take minutes.
    depth = 32 * words // min(widths) if len(widths) == 1 else int(module.read("weight_shape")[1])
    bits, groups = 32 * words // depth, module.shape("weight_scale")[-1]
    module.require("weight_scale", (height, groups))
    sizes = (scheme.get("group_size") or depth for scheme in schemes)
    span = next((size for size in sizes if -(-depth // size) == groups), depth // groups)
    module.require_span(span, depth)
    if module.has(_ZERO_POINT):
        module.require(_ZERO_POINT, (-(-height * bits // 32), groups), torch.int32)

    def read(_: int | None, rows: slice) -> QuantizedMatrix:
        codes = unpack(module.read("weight_packed")[rows], bits, depth)
        scale = grouped(module.read("weight_scale")[rows], span)
        matrix = QuantizedMatrix(codes, depth, bits, (scale,), zero=1 << (bits - 1))
        if module.has(_ZERO_POINT):  # which is packed along the outputs
            points = unpack(module.read(_ZERO_POINT).t(), bits, height).t()
            matrix = with_zero_points(matrix, points[rows])
        return in_groups(matrix, module, "weight_g_idx")

    endings = "weight_packed", "weight_scale", "weight_shape", _ZERO_POINT, "weight_g_idx"
    return StoredMatrix(f"int{bits}", (height, depth), read, module.names(*endings))
