"""Gated delta nets and Mamba-2. The key heads are split among the ranks, each with its values."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rollserve.backends.native.layers.base import ForwardContext, LayerSpec, Loader, Synthetic
from rollserve.backends.native.layers.weight_specs import LinearSpec, Part, TensorSpec, WeightSpec
from rollserve.backends.native.shard import WHOLE, Shard
from rollserve.engine.runner import RECURRENT, PagedCache
from rollserve.kernels.base import MAX_UNCOMMITTED, Affine, RecurrentParams, Rows, StateSpan
from rollserve.weights.matrix import take_rows


class _Share(NamedTuple):
    """One rank's part of the queries or of the keys, of the values, and of the heads."""

    keys: range
    values: range
    heads: range


def _shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)


@dataclass(frozen=True)
class RecurrentSpec(LayerSpec):
    """What the two have in common. `RecurrentParams` has their mathematics."""

    module: str
    hidden_size: int
    num_key_heads: int
    key_dim: int
    num_heads: int
    head_dim: int
    taps: int  # of the convolution
    eps: float
    bias: bool = False
    conv_bias: bool = False

    def __post_init__(self) -> None:
        if self.num_heads % self.num_key_heads:
            raise ValueError(f"{self.num_heads} heads cannot share {self.num_key_heads} keys")

    @property
    def cache(self) -> PagedCache:
        return RECURRENT

    @property
    def lacks_on_gpu(self) -> str:
        return "recurrent layers"

    @property
    def key_width(self) -> int:
        return self.num_key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.num_heads * self.head_dim

    def cached_values(self, length: int, tp_size: int) -> int:
        """Counts the state, and the inputs that the convolution or a draft will need again."""
        inputs = self.in_linear(WHOLE).num_outputs - self.value_width  # all but z
        history = (self.taps - 1 + MAX_UNCOMMITTED) * inputs
        return (self.value_width * self.key_dim + history) // tp_size

    def weights(self, shard: Shard) -> list[WeightSpec]:
        return [self.in_linear(shard), self.out_linear(shard), *self._tensors().values()]

    def build(self, loader: Loader) -> "RecurrentLayer":
        return RecurrentLayer(self, loader)

    def can_split(self, tp_size: int) -> bool:
        return self.num_key_heads % tp_size == 0

    def in_linear(self, shard: Shard) -> LinearSpec:
        return LinearSpec(self._in_parts(self._share_of(shard)), self.hidden_size, self.bias)

    def out_linear(self, shard: Shard) -> LinearSpec:
        parts = (Part.whole(f"{self.module}.out_proj", self.hidden_size),)
        return LinearSpec(
            parts, self.value_width, self.bias, split_inputs=self._share_of(shard).values
        )

    def params(self, shard: Shard, read: Callable[[TensorSpec], Tensor]) -> RecurrentParams:
        """Returns the parameters of this rank's op."""
        share, stored = self._share_of(shard), {key: read(t) for key, t in self._tensors().items()}
        channels, heads = self._conv_channels(share), list(share.heads)
        conv_bias = take_rows(stored["conv1d.bias"], channels) if self.conv_bias else None
        norm = stored["norm.weight"]  # which may be one for all the heads
        return RecurrentParams(
            isinstance(self, DeltaNetSpec),
            len(share.keys) // self.key_dim,
            self.key_dim,
            len(heads),
            self.head_dim,
            Affine(take_rows(stored["conv1d.weight"][:, 0], channels), conv_bias),
            decay_rates=stored["A_log"][heads].exp(),
            step_bias=stored["dt_bias"][heads],
            skip=stored.get("D", torch.zeros(self.num_heads))[heads],
            norm_weight=take_rows(norm.repeat(self.value_width // len(norm)), [share.values]),
            eps=self.eps,
        )

    def kernel_checks(self) -> Mapping[str, Callable[[Synthetic], list[Rows]]]:
        return {"recurrence": partial(_run_kernel, self)}

    def _share_of(self, shard: Shard) -> _Share:
        return _Share(*map(shard.share_of, (self.key_width, self.value_width, self.num_heads)))

    def _tensors(self) -> dict[str, TensorSpec]:
        channels = 2 * self.key_width + self.value_width
        shapes = {
            "conv1d.weight": (channels, 1, self.taps),
            "A_log": (self.num_heads,),
            "dt_bias": (self.num_heads,),
            **({"conv1d.bias": (channels,)} if self.conv_bias else {}),
            **self._own_shapes(),
        }
        return {key: TensorSpec(f"{self.module}.{key}", shape) for key, shape in shapes.items()}

    @abstractmethod
    def _own_shapes(self) -> dict[str, tuple[int, ...]]: ...

    @abstractmethod
    def _conv_channels(self, share: _Share) -> Sequence[range]:
        """Returns where the convolution's weights have the queries, the keys and the values."""

    @abstractmethod
    def _in_parts(self, share: _Share) -> tuple[Part, ...]:
        """Returns the op's inputs, in its order."""


class DeltaNetSpec(RecurrentSpec):
    def _own_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"norm.weight": (self.head_dim,)}

    def _conv_channels(self, share: _Share) -> tuple[range, ...]:
        width = self.key_width
        return share.keys, _shifted(share.keys, width), _shifted(share.values, 2 * width)

    def _in_parts(self, share: _Share) -> tuple[Part, ...]:
        name, num_channels = f"{self.module}.in_proj_", 2 * self.key_width + self.value_width
        return (
            Part(f"{name}qkv", num_channels, self._conv_channels(share)),
            Part(f"{name}a", self.num_heads, (share.heads,)),
            Part(f"{name}b", self.num_heads, (share.heads,)),
            Part(f"{name}z", self.value_width, (share.values,)),
        )


class Mamba2Spec(RecurrentSpec):
    """Its one projection gives z, x, B, C and dt. Its groups are the key heads."""

    def _own_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"norm.weight": (self.value_width,), "D": (self.num_heads,)}

    def _conv_channels(self, share: _Share) -> tuple[range, ...]:
        keys = _shifted(share.keys, self.value_width)
        return _shifted(keys, self.key_width), keys, share.values

    def _in_parts(self, share: _Share) -> tuple[Part, ...]:
        channels = (_shifted(run, self.value_width) for run in self._conv_channels(share))
        dt = 2 * (self.value_width + self.key_width)
        rows = (*channels, _shifted(share.heads, dt), share.values)
        return (Part(f"{self.module}.in_proj", dt + self.num_heads, rows),)


class RecurrentLayer:
    def __init__(self, spec: RecurrentSpec, loader: Loader) -> None:
        self.project = loader.linear(spec.in_linear(loader.shard))
        self.scan = loader.ops.recurrent(spec.params(loader.shard, loader.tensor))
        self.out = loader.linear(spec.out_linear(loader.shard))
        loader.register_cache(RECURRENT, self.scan)

    def __call__(self, x: Rows, context: ForwardContext, residual: Rows | None = None) -> Rows:
        assert context.state_spans is not None
        scanned = self.scan(self.project(x, context.all_rows), context.state_spans)
        return self.out(scanned, context, residual)


_CHECKED_STEPS = (
    # A prompt that takes a snapshot, and another that goes on from it in the same step.
    [StateSpan(3, 9, 0, -1, 0, 9, (5, 2, 0, 0)), StateSpan(0, 3, 1, 2, 0, 3)],
    # A token with three draft tokens, and one with none. Then two of those three are accepted.
    [StateSpan(0, 4, 0, 0, 0, 1), StateSpan(4, 1, 1, 1, 0, 1)],
    [StateSpan(0, 1, 0, 0, 2, 1)],
)


def _run_kernel(spec: RecurrentSpec, synthetic: Synthetic) -> list[Rows]:
    scan = synthetic.ops.recurrent(spec.params(WHOLE, lambda own: synthetic.tensor(*own.shape)))
    scan.allocate(3)
    width = spec.in_linear(WHOLE).num_outputs
    return [
        scan(synthetic.inputs(sum(span.length for span in spans), width), StateSpan.table(spans))
        for spans in _CHECKED_STEPS
    ]
