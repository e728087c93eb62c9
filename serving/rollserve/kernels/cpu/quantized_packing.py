"""Lays quantised matrices out in the panels that `csrc/quantization.h` describes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from math import gcd
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollserve.kernels.cpu.arena import Arena
from rollserve.kernels.cpu.packing import as_words, copy_into_panels, count_panels
from rollserve.kernels.quantize import quantize
from rollserve.kernels.quantized_matrix import FP8, Factor, QuantizedMatrix

# As in quantization.h.
_PIECE, _CHUNK = 16, 256
_CODES = ("integers", "integer table", "float table", "fp8")
_FACTOR_TYPES = (None, torch.float32, torch.float16, torch.bfloat16, torch.int8, FP8, torch.uint8)

_BYTES_AT_ONCE = 1 << 20  # of codes, or of fp32 weights to quantise. Their copies stay in the cache
# At most, as 8-bit activations lose more in longer groups unless they are rotated.
_INTEGER_GROUP = 32


class PanelLayout:
    """How the kernels hold the matrices that have a sample's layout."""

    def __init__(self, sample: QuantizedMatrix, kernels: ModuleType) -> None:
        self._lanes, self._flips_sign = kernels.LANES, False
        if sample.is_rotated:
            self._group = sample.scales[0].span
        else:
            spans = (factor.span for factor in (*sample.scales, *sample.offsets))
            self._group = gcd(_INTEGER_GROUP if sample.has_integer_levels else _CHUNK // 2, *spans)
        self._chunk = self._group * max(1, _CHUNK // self._group)
        self._columns = sample.codes.shape[1] + -sample.codes.shape[1] % self._group
        self._num_chunks = -(-self._columns // self._chunk)

        codes, zero = _kind_of_codes(sample), sample.zero
        if codes == "integer table":
            zero = 0 if kernels.SIGNED_LEVELS else 128
        elif codes == "integers" and sample.bits == 8 and kernels.SIGNED_LEVELS:
            self._flips_sign, zero = True, zero - 128
        inputs = [] if sample.inputs is None else sample.inputs.tolist()
        self.kernel: Any = kernels.QuantizedLayout(
            codes=_CODES.index(codes),
            bits=sample.bits,
            zero=zero,
            depth=sample.num_inputs,
            group=self._group,
            groups=self._columns // self._group,
            scales=list(map(self._describe, sample.scales)),
            offsets=list(map(self._describe, sample.offsets)),
            is_rotated=sample.is_rotated,
            inputs=inputs and inputs + [-1] * (self._columns - len(inputs)),
            table=sample.table,
        )

    @property
    def bytes_per_row(self) -> int:
        return int(self.kernel.panel_bytes // (2 * self._lanes))

    def pack(self, parts: Sequence[QuantizedMatrix], out: Tensor) -> None:
        """Fills [panels, bytes] with a matrix, or with a gate and its value."""
        factors = zip(*((*part.scales, *part.offsets) for part in parts), strict=True)
        headers = torch.cat([self._header_part(own, len(out)) for own in factors], 2)
        headers = functional.pad(headers, (0, self.kernel.header_bytes - headers.shape[2]))
        chunks = torch.cat([headers, self._pieces(parts, len(out))], 2)
        out.copy_(chunks.flatten(1)[:, : out.shape[1]])

    def _describe(self, factor: Factor) -> tuple[int, int]:
        return _FACTOR_TYPES.index(factor.values.dtype), gcd(factor.span, self._chunk)

    def _header_part(self, factors: Sequence[Factor], num_panels: int) -> Tensor:
        """Returns one factor of the parts, as [panels, chunks, bytes]."""
        first = factors[0]
        starts = torch.arange(0, self._num_chunks * self._chunk, gcd(first.span, self._chunk))
        runs = (starts // first.span).clamp(max=first.values.shape[1] - 1)
        values = torch.zeros(num_panels, len(runs), 2, self._lanes, dtype=first.values.dtype)
        copy_into_panels([f.values[:, runs] for f in factors], values.permute(0, 2, 3, 1))
        return values.view(torch.uint8).view(num_panels, self._num_chunks, -1)

    def _pieces(self, parts: Sequence[QuantizedMatrix], num_panels: int) -> Tensor:
        """Returns the parts' codes, as [panels, chunks, bytes]."""
        length, bits = self._num_chunks * self._chunk, parts[0].bits
        codes = [part.codes.view(torch.uint8) for part in parts]
        codes = [own ^ 128 for own in codes] if self._flips_sign else codes
        padding = (0, length - codes[0].shape[1])
        words = [as_words(functional.pad(own, padding) if any(padding) else own) for own in codes]
        quads = torch.zeros(num_panels, length // 4, 2, self._lanes, dtype=torch.int32)
        copy_into_panels(words, quads.permute(0, 2, 3, 1))
        vectors = quads.view(num_panels, length // _PIECE, 8, self._lanes)
        if bits < 8:
            vectors = torch.cat(list(_planes(vectors, bits)), 2)
        return vectors.view(torch.uint8).view(num_panels, self._num_chunks, -1)


def _kind_of_codes(matrix: QuantizedMatrix) -> str:
    if matrix.table:
        return "integer table" if matrix.has_integer_levels else "float table"
    return "integers" if matrix.has_integer_levels else "fp8"


def _planes(vectors: Tensor, bits: int) -> Iterator[Tensor]:
    """Cuts [panels, pieces, 8, lanes] of byte codes into planes, [panels, pieces, width, lanes]."""
    done = 0
    for width in (width for width in (4, 2, 1) if bits & width):
        own = vectors if width == bits else vectors >> done & ((1 << width) - 1) * 0x01010101
        plane, *rest = own.unflatten(2, (width, 8 // width)).unbind(3)
        for index, field in enumerate(rest, 1):
            plane = plane | field << index * width
        yield plane
        done += width


def pack_quantized(
    parts: Sequence[QuantizedMatrix], kernels: ModuleType, arena: Arena
) -> tuple[Tensor, Any]:
    """Packs a matrix, or a gate and its value. Returns [panels, bytes], and the kernels' layout."""
    return _pack(lambda rows: [part[rows] for part in parts], parts, 1, kernels, arena)


def quantize_and_pack(
    parts: Sequence[Tensor], bits: int, kernels: ModuleType, arena: Arena
) -> tuple[Tensor, Any]:
    """As `pack_quantized`, for dense weights that are first rounded to this many bits."""
    return _pack(lambda rows: [quantize(p[rows], bits) for p in parts], parts, 4, kernels, arena)


def _pack(
    take: Callable[[slice], list[QuantizedMatrix]],
    parts: Sequence[Tensor | QuantizedMatrix],
    bytes_per_weight: int,
    kernels: ModuleType,
    arena: Arena,
) -> tuple[Tensor, Any]:
    """Packs a few panels at a time, of which `take` returns each part's rows."""
    layout, per_panel = PanelLayout(take(slice(1))[0], kernels), 2 * kernels.LANES // len(parts)
    shape = count_panels(parts, kernels.LANES), layout.kernel.panel_bytes
    panels = arena.panels(shape, torch.uint8)
    batch = max(1, _BYTES_AT_ONCE // (2 * kernels.LANES * parts[0].shape[1] * bytes_per_weight))

    def pack(first: int) -> None:
        rows = slice(first * per_panel, (first + batch) * per_panel)
        layout.pack(take(rows), panels[first : first + batch])

    with _single_threaded_pool() as pool:
        list(pool.map(pack, range(0, len(panels), batch)))
    return panels, layout.kernel


@contextmanager
def _single_threaded_pool() -> Iterator[ThreadPoolExecutor]:
    """Yields a thread pool in which each thread runs torch single-threaded.

    OpenMP would synchronise its threads after each small op, which is very slow on a busy machine.
    """
    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            yield pool
    finally:
        torch.set_num_threads(threads)
