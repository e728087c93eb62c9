"""The quantised types of GGUF files. Each function takes a matrix as [rows, blocks, bytes]."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollserve.kernels.quantized_matrix import Factor, QuantizedMatrix
from rollserve.weights.formats.base import DOUBLED_E2M1

_BLOCK, _SUPER_BLOCK = 32, 256
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks each block: every `run` bytes give all their lowest fields, then their next."""
    runs = packed.unflatten(2, (-1, run))
    fields: Tensor = runs.new_empty(*runs.shape[:3], 8 // bits, run)
    for index, field in enumerate(fields.unbind(3)):
        torch.bitwise_right_shift(runs, index * bits, out=field)
    return fields.bitwise_and_((1 << bits) - 1).flatten(2)


def _with_high_bits(low: Tensor, high: Tensor, shift: int) -> Tensor:
    return low.bitwise_or_(high.bitwise_left_shift_(shift))


def _halves(pairs: Tensor, span: int, sign: int = 1) -> Factor:
    return Factor(sign * pairs.contiguous().view(torch.float16).flatten(1), span)


def _multiples(values: Tensor, span: int, less: int = 0) -> Factor:
    return Factor(values.view(torch.int8).flatten(1) - less, span)


def _matrix(
    codes: Tensor,
    bits: int,
    *scales: Factor,
    zero: int = 0,
    offsets: tuple[Factor, ...] = (),
    table: tuple[float, ...] = (),
) -> QuantizedMatrix:
    codes = codes.flatten(1)
    return QuantizedMatrix(codes, codes.shape[1], bits, scales, zero, offsets, table)


def q8_0(blocks: Tensor) -> QuantizedMatrix:
    scale, codes = blocks.split([2, 32], 2)
    return _matrix(codes ^ 128, 8, _halves(scale, _BLOCK), zero=128)


def q4_0(blocks: Tensor) -> QuantizedMatrix:
    scale, codes = blocks.split([2, 16], 2)
    return _matrix(_fields(codes, 4, 16), 4, _halves(scale, _BLOCK), zero=8)


def q4_1(blocks: Tensor) -> QuantizedMatrix:
    scale, least, codes = blocks.split([2, 2, 16], 2)
    offsets = (_halves(least, _BLOCK),)
    return _matrix(_fields(codes, 4, 16), 4, _halves(scale, _BLOCK), offsets=offsets)


def q5_0(blocks: Tensor) -> QuantizedMatrix:
    scale, high, low = blocks.split([2, 4, 16], 2)
    codes = _with_high_bits(_fields(low, 4, 16), _fields(high, 1, 1), 4)
    return _matrix(codes, 5, _halves(scale, _BLOCK), zero=16)


def q5_1(blocks: Tensor) -> QuantizedMatrix:
    scale, least, high, low = blocks.split([2, 2, 4, 16], 2)
    codes = _with_high_bits(_fields(low, 4, 16), _fields(high, 1, 1), 4)
    return _matrix(codes, 5, _halves(scale, _BLOCK), offsets=(_halves(least, _BLOCK),))


def q2_k(blocks: Tensor) -> QuantizedMatrix:
    both, codes, scale, least = blocks.split([16, 64, 2, 2], 2)
    scales = _multiples(both & 15, 16), _halves(scale, _SUPER_BLOCK)
    offsets = _multiples(both >> 4, 16), _halves(least, _SUPER_BLOCK, sign=-1)
    return _matrix(_fields(codes, 2, 32), 2, *scales, offsets=offsets)


def q3_k(blocks: Tensor) -> QuantizedMatrix:
    high, low, low_multiples, high_multiples, scale = blocks.split([32, 64, 8, 4, 2], 2)
    codes = _with_high_bits(_fields(low, 2, 32), _fields(high, 1, 32), 2)
    multiples = _with_high_bits(_fields(low_multiples, 4, 8), _fields(high_multiples, 2, 4), 4)
    scales = _multiples(multiples, 16, less=32), _halves(scale, _SUPER_BLOCK)
    return _matrix(codes, 3, *scales, zero=4)


def q4_k(blocks: Tensor) -> QuantizedMatrix:
    header, codes = blocks.split([16, 128], 2)
    return _with_six_bit_factors(_fields(codes, 4, 32), 4, header)


def q5_k(blocks: Tensor) -> QuantizedMatrix:
    header, high, low = blocks.split([16, 32, 128], 2)
    codes = _with_high_bits(_fields(low, 4, 32), _fields(high, 1, 32), 4)
    return _with_six_bit_factors(codes, 5, header)


def _with_six_bit_factors(codes: Tensor, bits: int, header: Tensor) -> QuantizedMatrix:
    scale, least, of_scale, of_least, shared = header.split([2, 2, 4, 4, 4], 2)

    def multiples(own: Tensor, nibbles: Tensor) -> Factor:
        """The first four fill six bits of a byte each, whose other two go to the last four."""
        return _multiples(torch.cat([own & 63, nibbles | own >> 6 << 4], 2), _BLOCK)

    scales = multiples(of_scale, shared & 15), _halves(scale, _SUPER_BLOCK)
    offsets = multiples(of_least, shared >> 4), _halves(least, _SUPER_BLOCK, sign=-1)
    return _matrix(codes, bits, *scales, offsets=offsets)


def q6_k(blocks: Tensor) -> QuantizedMatrix:
    low, high, multiples, scale = blocks.split([128, 64, 16, 2], 2)
    codes = _with_high_bits(_fields(low, 4, 64), _fields(high, 2, 32), 4)
    return _matrix(codes, 6, _multiples(multiples, 16), _halves(scale, _SUPER_BLOCK), zero=32)


def mxfp4(blocks: Tensor) -> QuantizedMatrix:
    power, codes = blocks.split([1, 16], 2)
    return _matrix(_fields(codes, 4, 16), 4, Factor(power.flatten(1), _BLOCK), table=DOUBLED_E2M1)


def iq4_nl(blocks: Tensor) -> QuantizedMatrix:
    scale, codes = blocks.split([2, 16], 2)
    return _matrix(_fields(codes, 4, 16), 4, _halves(scale, _BLOCK), table=_IQ4_LEVELS)


def iq4_xs(blocks: Tensor) -> QuantizedMatrix:
    scale, high, low, codes = blocks.split([2, 2, 4, 128], 2)
    multiples = _with_high_bits(_fields(low, 4, 1), _fields(high, 2, 1), 4)
    scales = _multiples(multiples, _BLOCK, less=32), _halves(scale, _SUPER_BLOCK)
    return _matrix(_fields(codes, 4, 16), 4, *scales, table=_IQ4_LEVELS)


DENSE_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
QUANTIZED_TYPES: dict[str, Callable[[Tensor], QuantizedMatrix]] = {
    read.__name__.upper(): read
    for read in (q8_0, q4_0, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k, q5_k, q6_k, mxfp4, iq4_nl, iq4_xs)
}
