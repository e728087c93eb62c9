"""bitsandbytes: NF4 and FP4, which are tables of 16 floats, and the int8 of LLM.int8()."""

import json
from math import gcd

import torch
from torch import Tensor

from rollserve.kernels.quantized_matrix import Factor, QuantizedMatrix
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.formats.base import Found, Module, Settings, grouped
from rollserve.weights.matrix import StoredMatrix

_NESTED = ".nested_absmax", ".nested_quant_map"


def find(checkpoint: Checkpoint, settings: Settings) -> Found:
    for kind in ("nf4", "fp4"):
        ending = f".quant_state.bitsandbytes__{kind}"
        for module in Module.having(checkpoint, ending):
            yield module.prefix, _in_4_bits(module, ending, kind.upper())
    for module in Module.having(checkpoint, "SCB"):
        yield f"{module.prefix}weight", _in_8_bits(module)


def _in_4_bits(module: Module, state_name: str, kind: str) -> StoredMatrix:
    state = json.loads(module.read(state_name).numpy().tobytes())
    (height, depth), block = state["shape"], state["blocksize"]
    # Blocks run on from one row into the next.
    module.require_span(span := gcd(depth, block), depth)
    module.require(".absmax", (-(-height * depth // block),))
    module.require(".quant_map", (16,))

    def block_scales() -> Tensor:
        scales = module.read(".absmax")
        if not module.has(_NESTED[0]):
            return scales
        outer, table = map(module.read, _NESTED)  # with which the scales are quantised in turn
        outer = outer[torch.arange(len(scales)) // state["nested_blocksize"]]
        return table[scales.int()] * outer + float(state["nested_offset"])

    def read(_: int | None, rows: slice) -> QuantizedMatrix:
        pairs = module.read("").view(torch.uint8).view(height, depth // 2)[rows]
        codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1)
        starts = torch.arange(height)[rows, None] * depth + torch.arange(0, depth, span)
        scale = grouped(block_scales()[starts // block], span)
        table = tuple(module.read(".quant_map").tolist())
        return QuantizedMatrix(codes, depth, 4, (scale,), table=table)

    tensors = module.names("", ".absmax", ".quant_map", state_name, *_NESTED)
    return StoredMatrix(kind, (height, depth), read, tensors)


def _in_8_bits(module: Module) -> StoredMatrix:
    height, depth = module.shape("weight")
    module.require("weight", (height, depth), torch.int8)
    module.require("SCB", (height,))
    if module.has("weight_format") and module.read("weight_format").any():  # a GPU's tiles
        raise module.unreadable("weight_format")

    def read(_: int | None, rows: slice) -> QuantizedMatrix:
        codes = module.read("weight")[rows].view(torch.uint8) ^ 128
        scale = Factor.of_rows(module.read("SCB")[rows].float() / 127, len(codes))
        return QuantizedMatrix(codes, depth, 8, (scale,), zero=128)

    tensors = module.names("weight", "SCB", "weight_format")
    return StoredMatrix("int8", (height, depth), read, tensors)
