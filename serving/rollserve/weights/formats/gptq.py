"""GPTQ: integers with a scale and a zero point for each group, packed along the inputs.

With activation order, a group's inputs are scattered, and `g_idx` has each input's group.
"""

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
    with_zero_points,
)
from rollserve.weights.matrix import StoredMatrix


def find(checkpoint: Checkpoint, settings: Settings) -> Found:
    for key in ("checkpoint_format", "format"):
        require_setting(settings, key, "gptq", "gptq_v2")
    require_setting(settings, "is_marlin_format", False)
    require_setting(settings, "pack_dtype", "int32")
    require_setting(settings, "rotation")
    for module in Module.having(checkpoint, "qweight"):
        yield f"{module.prefix}weight", _matrix(module, settings)


def _matrix(module: Module, settings: Settings) -> StoredMatrix:
    groups, height = module.shape("scales")
    words, bits = module.shape("qweight")[0], int(settings["bits"])
    if module.has("g_idx"):  # with GPTQModel's `dynamic`, the config's sizes are only defaults
        bits = 32 * words // module.shape("g_idx")[0]
    depth = 32 * words // bits
    module.require("qweight", (words, height), torch.int32)
    module.require("qzeros", (groups, -(-height * bits // 32)), torch.int32)
    span = int(settings.get("group_size") or -1)
    if span < 1 or -(-depth // span) != groups:
        span = depth // groups
    module.require_span(span, depth)
    # The first format stores each zero point less one.
    is_second = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))

    def read(_: int | None, rows: slice) -> QuantizedMatrix:
        codes = unpack(module.read("qweight").t()[rows], bits, depth)
        scale = grouped(module.read("scales").t()[rows], span)
        matrix = QuantizedMatrix(codes, depth, bits, (scale,), zero=1 << (bits - 1))
        zero_points = unpack(module.read("qzeros"), bits, height).t().int() + (not is_second)
        if not settings.get("sym", True) or (zero_points != matrix.zero).any():
            matrix = with_zero_points(matrix, zero_points[rows])
        return in_groups(matrix, module, "g_idx")

    tensors = module.names("qweight", "qzeros", "scales", "g_idx")
    return StoredMatrix(f"GPTQ int{bits}", (height, depth), read, tensors)
