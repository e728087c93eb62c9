"""Matches a checkpoint's tensors to a model's spec. Every tensor must be accounted for."""

from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from rollserve.backends.native.layers.weight_specs import (
    LinearSpec,
    NormSpec,
    TensorSpec,
    WeightSpec,
)
from rollserve.backends.native.shard import WHOLE, Shard
from rollserve.backends.native.spec import ModelSpec
from rollserve.errors import UnsupportedModelError, some
from rollserve.kernels.base import Affine, Ops
from rollserve.kernels.quantize import Bits, bytes_per_weight
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.formats import format_of
from rollserve.weights.matrix import Matrix, Shape, take_rows


class _Module(NamedTuple):
    shape: Shape  # of its weight, which for a norm is a vector
    has_bias: bool
    in_block: bool
    role: str  # as in LinearSpec


class _Tensors:
    """A checkpoint's tensors, by their names without the model's prefix."""

    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self._checkpoint = checkpoint
        self.sources = spec.sources(checkpoint.entries)

    def shape(self, name: str) -> Shape:
        return self.sources[name].shape

    def dtype(self, name: str) -> torch.dtype | None:
        return self._checkpoint.entries[self.sources[name].stored_name].dtype

    def read(self, name: str) -> Tensor:
        source = self.sources[name]
        return source.take(self._checkpoint.read(source.stored_name))


class Weights:
    """Reads one rank's share of a checkpoint's weights, as a spec describes them.

    Before loading any, it raises UnsupportedModelError unless their names and shapes are the
    spec's.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        dtype: torch.dtype | None = None,
        bits: Bits | None = None,
        shard: Shard = WHOLE,
    ) -> None:
        """`dtype` narrows the weights that are stored wider, and `bits` quantises the blocks."""
        self.shard = shard
        self.bits = bits
        # An error in the embedding or the LM head goes straight to the logits, so they keep 8 bits.
        self.vocabulary_bits: Bits | None = 8 if bits else None
        self._spec = spec
        self._dtype = dtype
        self._format = format_of(checkpoint.config)
        self._tensors = _Tensors(checkpoint, spec)
        self._embedding = spec.embedding.tokens.parts[0].module
        self._head = spec.head.linear.parts[0].module
        self._modules: dict[str, _Module] = {}
        self._loose_tensors: dict[str, Shape] = {}  # which belong to no module
        for weight in spec.outer_weights():
            self._expect("", weight)
        for index, weight in spec.block_weights(WHOLE):
            self._expect(spec.block_name(index), weight)
        self._is_tied = spec.head.tied and self._tie()
        self._vectors: dict[str, torch.dtype] = {}
        self._matrices: dict[str, Matrix] = {}
        self._open_all()

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the blocks' matrices, once loaded."""
        in_blocks = (m for name, m in self._matrices.items() if self._modules[name].in_block)
        return self._narrowed(next(in_blocks).dtype)

    @property
    def head_is_embedding(self) -> bool:
        return self._is_tied and not self._spec.head.linear.bias

    def bits_of(self, module: str) -> Bits | None:
        """Returns the width to which a module's matrix is quantised, if it is."""
        per_layer = self._spec.embedding.per_layer
        if module in (self._embedding, self._head, per_layer and per_layer.tokens.parts[0].module):
            return self.vocabulary_bits
        own = self._modules[module]
        return self.bits if own.in_block and own.role in ("dense", "expert") else None

    def num_bytes(self, ops: Ops, share: float = 1) -> int:
        """Returns the memory that the weights take once loaded, with `share` of each block."""
        total = 0.0
        for name, (shape, has_bias, in_block, role) in self._modules.items():
            matrix = self._matrices.get(name)
            if matrix and name == self._head and self.head_is_embedding:
                continue
            dtype = matrix.dtype if matrix else self._vectors[f"{name}.weight"]
            plain = ops.weight_bytes(torch.float32 if role == "router" else self._narrowed(dtype))
            bits = self.bits_of(name)
            size = prod(shape) * (bytes_per_weight(bits) if matrix and bits else plain)
            if has_bias:
                size += shape[0] * plain
            total += size * share if in_block else size
        return round(total)

    def read_linear(self, prefix: str, spec: LinearSpec) -> tuple[Affine, Affine | None]:
        """Reads this rank's part of a linear op's weights, and of its gate's if it has one."""
        # Where an all-reduce sums the ranks' results, only one of them may add the bias.
        has_bias = spec.bias and (self.shard.is_first or spec.split_inputs is None)
        affines = []
        for module, _, rows in spec.all_parts:
            weight = self._matrices[prefix + module].select(rows, spec.columns).dense()
            bias = take_rows(self._vector(f"{prefix}{module}.bias"), rows) if has_bias else None
            # With fp32 weights, a product is in full precision even when the others are not.
            dtype = torch.float32 if spec.role == "router" else self._narrowed(weight.dtype)
            affines.append(Affine(weight.to(dtype), bias))
        gate = affines.pop(0) if spec.gate else None
        if len(affines) == 1:
            return affines[0], gate
        weights, biases = zip(*affines, strict=True)
        return Affine(torch.cat(weights), torch.cat(biases) if has_bias else None), gate

    def read_norm(self, prefix: str, spec: NormSpec) -> Affine:
        if not spec.module:
            return Affine(torch.ones(spec.width))
        name = prefix + spec.module
        return Affine(
            self._vector(f"{name}.weight"), self._vector(f"{name}.bias") if spec.bias else None
        )

    def read_tensor(self, prefix: str, spec: TensorSpec) -> Tensor:
        return self._tensors.read(prefix + spec.name).to(torch.float32, copy=True)

    def _vector(self, name: str) -> Tensor:
        return self._tensors.read(name).to(self._narrowed(self._vectors[name]))

    def _narrowed(self, stored: torch.dtype) -> torch.dtype:
        return self._dtype if self._dtype and self._dtype.itemsize < stored.itemsize else stored

    def _expect(self, prefix: str, weight: WeightSpec) -> None:
        if isinstance(weight, TensorSpec):
            self._loose_tensors[prefix + weight.name] = weight.shape
            return
        shapes: dict[str, Shape]
        role = weight.role if isinstance(weight, LinearSpec) else "dense"
        if isinstance(weight, NormSpec):
            shapes = {weight.module: (weight.width,)} if weight.module else {}
        else:
            shapes = dict(weight.shapes)
        for module, shape in shapes.items():
            self._modules[prefix + module] = _Module(shape, weight.bias, bool(prefix), role)

    def _tie(self) -> bool:
        """Points the embedding and the LM head at one stored matrix, and returns whether it did.

        A tied matrix may be stored under either name, or both. Two that differ are not tied.
        """
        stored = self._tensors.sources
        names = [f"{module}.weight" for module in (self._embedding, self._head)]
        copies = [name for name in names if name in stored]
        if len(copies) == 1 or (copies and torch.equal(*map(self._tensors.read, copies))):
            stored.update(dict.fromkeys(names, stored[copies[0]]))
            return True
        return False

    def _open_all(self) -> None:
        """Checks every tensor's name and shape, and opens each matrix without reading it."""
        vectors = dict(self._loose_tensors)
        matrices: dict[str, tuple[Shape, bool]] = {}
        for name, (shape, has_bias, in_block, _) in self._modules.items():
            if len(shape) == 1:
                vectors[f"{name}.weight"] = shape
            else:
                matrices[name] = shape, in_block and self._spec.transposed
            if has_bias:
                vectors[f"{name}.bias"] = shape[:1]
        expected = dict(vectors)
        for name, layout in matrices.items():
            expected |= self._format.tensor_shapes(name, *layout)
        self._check_tensors(expected)
        for name in vectors:
            if (dtype := self._tensors.dtype(name)) is None:
                raise UnsupportedModelError(f"its tensor {name} is quantised")
            self._vectors[name] = dtype
        for name, layout in matrices.items():
            self._matrices[name] = self._format.open(self._tensors, name, *layout)

    def _check_tensors(self, expected: dict[str, Shape]) -> None:
        stored = self._tensors.sources.keys()
        if unknown := stored - expected.keys():
            raise UnsupportedModelError(f"it has tensors of unknown purpose: {some(unknown)}")
        if missing := expected.keys() - stored:
            raise UnsupportedModelError(
                f"it lacks tensors that its config implies: {some(missing)}"
            )
        for name, shape in expected.items():
            found = self._tensors.shape(name)
            if found != shape:
                raise UnsupportedModelError(
                    f"its tensor {name} is {list(found)}; its config implies {list(shape)}"
                )
