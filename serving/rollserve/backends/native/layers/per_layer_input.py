"""Gemma 4's per-layer embeddings: each block gates an embedding of the token that is its own."""

from dataclasses import dataclass

from rollserve.backends.native.layers.base import ForwardContext, LayerSpec, Loader
from rollserve.backends.native.layers.weight_specs import LinearSpec
from rollserve.backends.native.shard import Shard
from rollserve.kernels.base import Rows


@dataclass(frozen=True)
class PerLayerInputSpec(LayerSpec):
    """projection(gate(x) * the block's embedding). It is small, so every rank computes it all."""

    gate: LinearSpec
    projection: LinearSpec

    @property
    def lacks_on_gpu(self) -> str:
        return "per-layer embeddings"

    def weights(self, shard: Shard) -> tuple[LinearSpec, LinearSpec]:
        return self.gate, self.projection

    def build(self, loader: Loader) -> "PerLayerInput":
        return PerLayerInput(self, loader)

    def can_split(self, tp_size: int) -> bool:
        return True


class PerLayerInput:
    def __init__(self, spec: PerLayerInputSpec, loader: Loader) -> None:
        self.gate, self.projection = map(loader.linear, spec.weights(loader.shard))
        assert loader.block_index is not None
        start = loader.block_index * spec.gate.num_outputs
        self._columns = start, start + spec.gate.num_outputs

    def __call__(self, x: Rows, context: ForwardContext, residual: Rows | None = None) -> Rows:
        x, context, ops = context.select(x), context.selected, context.ops
        embedded = ops.columns(context.per_layer_inputs, *self._columns)
        return self.projection(ops.multiply(self.gate(x, context), embedded), context, residual)
