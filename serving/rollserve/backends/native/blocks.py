"""The ways in which a block wires its layers and norms to the residual stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rollserve.backends.native.layers.base import ForwardContext, Layer, LayerSpec, Loader
from rollserve.backends.native.layers.weight_specs import NormSpec, TensorSpec, WeightSpec
from rollserve.backends.native.shard import Shard
from rollserve.kernels.base import Rows

# It returns the rows that `context.select` keeps.
Block = Callable[[Rows, ForwardContext], Rows]


class Branch(NamedTuple):
    """A layer, with any norm before it and any after it."""

    pre_norm: NormSpec | None
    layer: LayerSpec
    post_norm: NormSpec | None = None


class _Built(NamedTuple):
    pre_norm: Layer | None
    layer: Layer
    post_norm: Layer | None


@dataclass(frozen=True, init=False)
class BlockSpec(ABC):
    """One transformer block: the layers and norms under a prefix such as `model.layers.7`."""

    branches: tuple[Branch, ...]

    def __init__(self, *branches: Branch) -> None:
        object.__setattr__(self, "branches", branches)

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        for pre_norm, layer, post_norm in self.branches:
            yield from layer.weights(shard)
            yield from filter(None, (pre_norm, post_norm))

    @abstractmethod
    def build(self, loader: Loader) -> Block: ...

    def _build_branches(self, loader: Loader) -> list[_Built]:
        return [
            _Built(
                loader.norm_layer(pre_norm) if pre_norm else None,
                layer.build(loader),
                loader.norm_layer(post_norm) if post_norm else None,
            )
            for pre_norm, layer, post_norm in self.branches
        ]


class Sequential(BlockSpec):
    """For each branch in turn, x += post_norm(layer(pre_norm(x)))."""

    def build(self, loader: Loader) -> Block:
        branches = self._build_branches(loader)
        # Every row has to get as far as the last layer that has a cache.
        last_cached = max((i for i, b in enumerate(self.branches) if b.layer.cache), default=0)

        def block(x: Rows, context: ForwardContext) -> Rows:
            for index, branch in enumerate(branches):
                if index < last_cached:
                    x = self._add(branch, x, context.all_rows)
                else:
                    x, context = self._add(branch, x, context), context.selected
            return x

        return block

    @staticmethod
    def _add(branch: _Built, x: Rows, context: ForwardContext) -> Rows:
        pre_norm, layer, post_norm = branch
        normed = pre_norm(x, context.all_rows) if pre_norm else x
        if post_norm:
            return post_norm(layer(normed, context), context.selected, context.select(x))
        return layer(normed, context, context.select(x))


class Scaled(Sequential):
    """As `Sequential`, and then the whole residual stream is multiplied by a stored number."""

    _FACTOR = TensorSpec("layer_scalar", (1,))

    def weights(self, shard: Shard) -> Iterator[WeightSpec]:
        yield from super().weights(shard)
        yield self._FACTOR

    def build(self, loader: Loader) -> Block:
        block, ops = super().build(loader), loader.ops
        factor = ops.rows(loader.tensor(self._FACTOR).to(ops.dtype)[None])
        return lambda x, context: ops.multiply(block(x, context), factor)


class PostNorm(Sequential):
    """For each branch in turn, x = post_norm(x + layer(x)), as in the first transformer.

    A norm of the layer's output alone, as in OLMo 2, is a `Sequential` branch's `post_norm`.
    """

    @staticmethod
    def _add(branch: _Built, x: Rows, context: ForwardContext) -> Rows:
        assert branch.post_norm
        return branch.post_norm(branch.layer(x, context, context.select(x)), context.selected)


class Parallel(BlockSpec):
    """x += the sum of every layer(pre_norm(x)). A branch with no norm shares the one before."""

    def build(self, loader: Loader) -> Block:
        branches = self._build_branches(loader)

        def block(x: Rows, context: ForwardContext) -> Rows:
            total, normed = context.select(x), x
            for pre_norm, layer, _ in branches:
                normed = pre_norm(x, context.all_rows) if pre_norm else normed
                total = layer(normed, context, total)
            return total

        return block
