"""Reads the weights that a model's spec names. Every tensor must be accounted for."""

from collections.abc import Iterator
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from rollserve.backends.native.bit_widths import bits_of, head_bits
from rollserve.backends.native.joined_linear import PartWeights
from rollserve.backends.native.layers.weight_specs import (
    LinearSpec,
    NormSpec,
    Part,
    TensorSpec,
    WeightSpec,
)
from rollserve.backends.native.shard import WHOLE, Shard
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.native.stored_tensors import StoredTensors
from rollserve.kernels.base import Affine, Ops
from rollserve.kernels.quantize import Bits, bytes_per_weight
from rollserve.kernels.quantized_matrix import QuantizedMatrix, dense
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.decoded import decoded
from rollserve.weights.matrix import Shape, select_inputs, take_rows

_SAMPLE_ROWS = 72


class Weights:
    """Reads one rank's share of a checkpoint's weights, as a spec describes them.

    Before loading any, it raises UnsupportedModelError unless their names and shapes are the
    spec's. A block is given by its number, and None is what lies outside the blocks.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        dtype: torch.dtype | None = None,
        bits: Bits | None = None,
        shard: Shard = WHOLE,
    ) -> None:
        """`dtype` narrows the weights that are stored wider, and `bits` quantises the blocks.

        A checkpoint that is already quantised is not rounded again.
        """
        checkpoint = decoded(checkpoint)
        self.shard, self.spec, self._dtype = shard, spec, dtype
        self.is_quantized = bool(checkpoint.quantized_kinds)
        self.bits = None if self.is_quantized else bits
        self.head_bits = head_bits(self.bits) if self.bits else None
        self._tensors = StoredTensors(checkpoint, spec)
        self._weights = [(None, own) for own in spec.outer_weights()] + [*spec.block_weights(WHOLE)]
        embedding, head = spec.embedding.tokens.parts[0].module, spec.head.linear.parts[0].module
        is_tied = spec.head.tied and self._tensors.tie((f"{embedding}.weight", f"{head}.weight"))
        self.head_is_embedding = is_tied and not spec.head.linear.bias
        self._require_tensors()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the blocks' matrices, once loaded. Beside quantised ones, it is bf16."""
        if self.is_quantized:
            return torch.bfloat16
        name = next(name for block, _, _, name in self._parts() if block is not None)
        return self._narrowed(self._tensors.dtype(name))

    @cached_property
    def samples(self) -> dict[tuple[str, int], QuantizedMatrix]:
        """A few rows of one quantised matrix of each kind and number of inputs."""
        samples = {}
        for _, linear, _, name in self._parts():
            key, matrix = self._sample_key(linear, name), self._tensors.matrix(name)
            if key and matrix and key not in samples:
                rows = matrix.first_rows(_SAMPLE_ROWS)
                assert isinstance(rows, QuantizedMatrix)
                samples[key] = rows
        return samples

    @property
    def product_bits(self) -> Bits | None:
        """The width of the integers that the narrowest products take, if any take integers."""
        integers = [own for own in self.samples.values() if own.has_integer_levels]
        if not integers:
            return self.bits
        return 4 if any(own.bits == 4 and not own.table for own in integers) else 8

    def num_bytes(self, ops: Ops, share: float = 1) -> int:
        """Returns the memory that the weights take once loaded, with `share` of each block."""
        row_bytes = {key: ops.quantized_row_bytes(own) for key, own in self.samples.items()}
        sizes: list[tuple[int | None, float]] = []
        for block, linear, part, name in self._parts():
            if linear is self.spec.head.linear and self.head_is_embedding:
                continue
            if key := self._sample_key(linear, name):
                size: float = row_bytes[key]
            elif bits := self._bits_of(block, linear, part):
                size = linear.num_inputs * bytes_per_weight(bits)
            else:
                size = linear.num_inputs * ops.weight_bytes(self._dense_dtype(linear, name))
            sizes.append((block, size * sum(map(len, part.rows))))
        for block, name, shape in self._vectors():
            dtype = self._narrowed(self._tensors.dtype(name))
            sizes.append((block, prod(shape) * ops.weight_bytes(dtype)))
        return round(sum(size if block is None else size * share for block, size in sizes))

    def prefix(self, block: int | None) -> str:
        return "" if block is None else self.spec.block_name(block)

    def read_linear(self, block: int | None, spec: LinearSpec) -> list[PartWeights]:
        """Reads this rank's share of each of a linear op's parts, after its gate if it has one."""
        # Where an all-reduce sums the ranks' results, only one of them may add the bias.
        has_bias = spec.bias and (self.shard.is_first or spec.split_inputs is None)
        is_transposed, parts = block is not None and self.spec.transposed, []
        for part in spec.all_parts:
            module = self.prefix(block) + part.module
            name = f"{module}.weight"
            weight = self._tensors.read_rows(name, part.rows, is_transposed)
            weight = select_inputs(weight, spec.columns)
            if not self._sample_key(spec, name):
                weight = dense(weight).to(self._dense_dtype(spec, name))
            bias = take_rows(self._vector(f"{module}.bias"), part.rows) if has_bias else None
            parts.append(PartWeights(weight, bias, self._bits_of(block, spec, part)))
        return parts

    def read_norm(self, block: int | None, spec: NormSpec) -> Affine:
        if not spec.module:
            return Affine(torch.ones(spec.width))
        name = self.prefix(block) + spec.module
        return Affine(
            self._vector(f"{name}.weight"), self._vector(f"{name}.bias") if spec.bias else None
        )

    def read_tensor(self, block: int | None, spec: TensorSpec) -> Tensor:
        return self._tensors.read(self.prefix(block) + spec.name).to(torch.float32, copy=True)

    def _vector(self, name: str) -> Tensor:
        return self._tensors.read(name).to(self._narrowed(self._tensors.dtype(name)))

    def _narrowed(self, stored: torch.dtype) -> torch.dtype:
        return self._dtype if self._dtype and self._dtype.itemsize < stored.itemsize else stored

    def _dense_dtype(self, linear: LinearSpec, name: str) -> torch.dtype:
        # With fp32 weights, a product is in full precision even when the others are not.
        matrix = self._tensors.matrix(name)
        if linear.role == "router" or (matrix and not matrix.dtype):
            return torch.float32
        return self._narrowed(self._tensors.dtype(name))

    def _bits_of(self, block: int | None, linear: LinearSpec, part: Part) -> int | None:
        return bits_of(self.bits, self.spec, block, linear, part) if self.bits else None

    def _sample_key(self, linear: LinearSpec, name: str) -> tuple[str, int] | None:
        """Returns a matrix's key in `samples`, if it is quantised and the kernels take it so."""
        matrix = self._tensors.matrix(name)
        if matrix is None or matrix.dtype or linear.role in ("router", "folded"):
            return None
        return matrix.kind, linear.num_inputs

    def _parts(self) -> Iterator[tuple[int | None, LinearSpec, Part, str]]:
        """Yields each part of each linear op, after its block and the op, and its tensor's name."""
        for block, weight in self._weights:
            if isinstance(weight, LinearSpec):
                for part in weight.all_parts:
                    yield block, weight, part, f"{self.prefix(block)}{part.module}.weight"

    def _vectors(self) -> Iterator[tuple[int | None, str, Shape]]:
        """Yields the block, the name and the shape of each tensor that is not a linear's matrix."""
        for block, weight in self._weights:
            for name, shape in _vector_shapes(weight).items():
                yield block, self.prefix(block) + name, shape

    def _require_tensors(self) -> None:
        expected, transposed = {name: shape for _, name, shape in self._vectors()}, set()
        for block, linear, part, name in self._parts():
            expected[name] = part.height, linear.num_inputs
            if block is not None and self.spec.transposed:
                expected[name] = linear.num_inputs, part.height
                transposed.add(name)
        self._tensors.require(expected, transposed)


def _vector_shapes(weight: WeightSpec) -> dict[str, Shape]:
    if isinstance(weight, TensorSpec):
        return {weight.name: weight.shape}
    if isinstance(weight, NormSpec):
        endings = ("weight", "bias")[: 1 + weight.bias] if weight.module else ()
        return {f"{weight.module}.{ending}": (weight.width,) for ending in endings}
    return {f"{part.module}.bias": (part.height,) for part in weight.all_parts if weight.bias}
