"""FP8 weights, with a scale for the whole matrix, for each output or for each block."""

from collections.abc import Iterable
from math import prod

import torch

from rollserve.errors import StartupError
from rollserve.kernels.quantized_matrix import FP8, Factor, QuantizedMatrix
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.formats.base import Found, Module, Settings, grouped
from rollserve.weights.matrix import Shape, StoredMatrix


def find(checkpoint: Checkpoint, settings: Settings) -> Found:
    blocks = [tuple(size)] if (size := settings.get("weight_block_size")) else []
    for name, entry in checkpoint.entries.items():
        module = Module(checkpoint, name)
        # Despite its name, the first multiplies too.
        for scale in filter(module.has, ("_scale_inv", "_scale")):
            if entry.stored_dtype != FP8:
                raise module.unreadable("")
            yield name, byte_matrix(module, scale, blocks)


def byte_matrix(module: Module, scale: str, blocks: Iterable[Shape]) -> StoredMatrix:
    """Returns a matrix of FP8 or int8. The module's prefix is that tensor's whole name.

    `blocks` has the sizes, as [outputs, inputs], that the config gives to any blocks.
    """
    shape, is_fp8 = module.shape(""), module.dtype("") == FP8
    if len(shape) not in (2, 3) or not (is_fp8 or module.dtype("") == torch.int8):
        raise module.unreadable("")
    (height, depth), given = shape[-2:], module.shape(scale)[len(shape) - 2 :]
    sizes: dict[Shape, Shape] = {(height,): (1, depth), (height, 1): (1, depth)}  # by the scales'
    sizes |= {(-(-height // tall), -(-depth // wide)): (tall, wide) for tall, wide in blocks}
    if prod(given) != 1 and given not in sizes:
        raise module.unreadable(scale)
    tall, wide = (height, depth) if prod(given) == 1 else sizes[given]
    module.require_span(wide, depth)

    def read(expert: int | None, rows: slice) -> QuantizedMatrix:
        codes, scales = module.read("", expert)[rows], module.read(scale, expert)
        if scales.dtype.itemsize == 1 and scales.dtype != FP8:  # a power of two
            scales = torch.exp2(scales.view(torch.uint8).double() - 127).bfloat16()
        scales = scales.reshape(-(-height // tall), -1)[torch.arange(height)[rows] // tall]
        factors: tuple[Factor] = (grouped(scales, wide),)
        if not is_fp8:
            return QuantizedMatrix(codes.view(torch.uint8) ^ 128, depth, 8, factors, zero=128)
        if (codes.view(torch.uint8) & 127).max() == 127:
            raise StartupError(f"The tensor {module.prefix} holds NaN. Quantise the model again.")
        return QuantizedMatrix(codes, depth, 8, factors)

    return StoredMatrix("FP8" if is_fp8 else "int8", shape, read, module.names("", scale))
