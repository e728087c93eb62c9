"""Turns the weights that a layer's spec names into ops."""

from collections import defaultdict

from torch import Tensor

from rollserve.backends.native.joined_linear import build_linear
from rollserve.backends.native.layers.base import ForwardContext, lora_key
from rollserve.backends.native.layers.positions import Rope
from rollserve.backends.native.layers.weight_specs import LinearSpec, NormSpec, TensorSpec
from rollserve.backends.native.shard import WHOLE
from rollserve.backends.native.weights import Weights
from rollserve.engine.runner import PagedCache
from rollserve.kernels.base import Cached, Linear, Norm, NormParams, Ops, Rotary, Rows
from rollserve.kernels.quantized_matrix import dense


class ModelLoader:
    def __init__(self, weights: Weights, ops: Ops, rope_lengths: list[int]) -> None:
        """Rotary tables are made for a context of each of `rope_lengths`."""
        self.weights = weights
        self.ops = ops
        self.shard = weights.shard
        self.block_index: int | None = None  # of the block that is being built
        self.caches: defaultdict[PagedCache, list[Cached]] = defaultdict(list)
        self._rope_lengths = rope_lengths
        self.rotary_tables: dict[Rope, Rotary] = {}

    @property
    def prefix(self) -> str:
        return self.weights.prefix(self.block_index)

    def linear_op(self, spec: LinearSpec) -> Linear:
        parts = self.weights.read_linear(self.block_index, spec)
        gate = parts.pop(0) if spec.gate else None
        return build_linear(self.ops, parts, spec.activation, gate, spec.role == "expert")

    def matrix(self, spec: LinearSpec) -> Tensor:
        (part,) = self.weights.read_linear(self.block_index, spec)
        return dense(part.weight)

    def tensor(self, spec: TensorSpec) -> Tensor:
        return self.weights.read_tensor(self.block_index, spec).to(self.ops.device)

    def linear(self, spec: LinearSpec) -> "LinearLayer":
        return LinearLayer(spec, self)

    def mlp(self, up: LinearSpec, down: LinearSpec) -> "MlpLayer":
        return MlpLayer(self.linear(up), self.linear(down))

    def norm(self, spec: NormSpec) -> Norm:
        return self.ops.norm(self.norm_params(spec))

    def norm_params(self, spec: NormSpec) -> NormParams:
        return spec.params(self.weights.read_norm(self.block_index, spec))

    def norm_layer(self, spec: NormSpec) -> "NormLayer":
        return NormLayer(spec, self)

    def rotary(self, rope: Rope) -> Rotary:
        if rope not in self.rotary_tables:
            self.rotary_tables[rope] = rope.table(self._rope_lengths, self.ops.device)
        return self.rotary_tables[rope]

    def register_cache(self, kind: PagedCache, op: Cached) -> None:
        self.caches[kind].append(op)

    def last_cached(self, kind: PagedCache) -> Cached:
        return self.caches[kind][-1]


class LinearLayer:
    """A block's linear op, with its LoRA deltas and, if its inputs are split, its all-reduce."""

    def __init__(self, spec: LinearSpec, loader: ModelLoader) -> None:
        self.op = loader.linear_op(spec)
        self._lora_key = lora_key(loader.prefix, spec)
        self.summed_over = WHOLE if spec.split_inputs is None else loader.shard

    def __call__(self, x: Rows, context: ForwardContext, residual: Rows | None = None) -> Rows:
        if context.output_rows is not None:
            x, context = context.select(x), context.selected
        delta, shard = context.lora.delta(self._lora_key, x), self.summed_over
        if shard.tp_size == 1:
            return self.op(x, residual, delta)
        partial_sum = self.op(x, residual if shard.is_first else None, delta)
        return shard.sum_over_ranks(partial_sum, context.ops)


class MlpLayer:
    """Two linear layers in a row. They run as one op, but not with LoRA or an all-reduce.

    One row's adapter parts them for the whole step, which is safe as both ways give the same bits.
    """

    def __init__(self, up: LinearLayer, down: LinearLayer) -> None:
        self._up, self._down = up, down

    def __call__(self, x: Rows, context: ForwardContext, residual: Rows | None = None) -> Rows:
        if context.lora.is_empty and self._down.summed_over.tp_size == 1:
            return context.ops.mlp(context.select(x), self._up.op, self._down.op, residual)
        return self._down(self._up(x, context), context.selected, residual)


class NormLayer:
    """A norm of the residual stream, in whose place an adapter may have its own."""

    def __init__(self, spec: NormSpec, loader: ModelLoader) -> None:
        self._op, self._name = loader.norm(spec), loader.prefix + spec.module

    def __call__(self, x: Rows, context: ForwardContext, residual: Rows | None = None) -> Rows:
        """Normalises every row of `x`, which must be the rows of `context`."""
        ops, y = context.ops, self._op(x, residual)
        for own, rows in context.lora.replacements(self._name):
            its_residual = None if residual is None else ops.select(residual, rows)
            ops.scatter(own(ops.select(x, rows), its_residual), rows, y)
        return y
