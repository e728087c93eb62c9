"""What a kind of layer must provide, and what it is given to be built and to run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from rollserve.backends.native.layers.positions import Rope
from rollserve.backends.native.layers.weight_specs import (
    LinearSpec,
    NormSpec,
    TensorSpec,
    WeightSpec,
)
from rollserve.backends.native.shard import Shard
from rollserve.engine.runner import PagedCache
from rollserve.kernels.base import Batch, Cached, Linear, Norm, NormParams, Ops, Rotary, Rows

EMBEDDING, HEAD = "the embedding", "the head"  # the names by which an adapter replaces those


def lora_key(prefix: str, spec: LinearSpec) -> Hashable:
    """Names one of a block's linear ops."""
    return prefix + spec.parts[0].module, spec.parts[0].rows[0].start  # a module may feed two


class LowRank(NamedTuple):
    shrink: Linear
    expand: Linear
    num_outputs: int


class LoraDeltas(Protocol):
    @property
    def is_empty(self) -> bool:
        """Whether no row has an adapter."""

    def delta(self, key: Hashable, x: Rows) -> Rows | None:
        """Returns what the rows' adapters add to this linear op's sums, if any changes it."""

    def replacements(self, name: str) -> Iterator[tuple[Any, Tensor]]:
        """Yields each adapter's own module of this name, with the rows that it is for."""

    def of_output_rows(self) -> "LoraDeltas": ...


@dataclass(frozen=True)
class ForwardContext:
    """What the layers need to know of one step."""

    ops: Ops
    batches: Mapping[PagedCache, Batch]  # where its tokens belong, in each kind of cache
    lora: LoraDeltas
    # In the last block: the rows that give logits. All are cached, and only these go further.
    output_rows: Tensor | None = None
    state_spans: Tensor | None = None  # a `StateSpan.table`, if any layer is recurrent
    per_layer_inputs: Rows | None = None  # each block's own embedding of the tokens, side by side

    def select(self, x: Rows) -> Rows:
        return x if self.output_rows is None else self.ops.select(x, self.output_rows)

    @property
    def selected(self) -> "ForwardContext":
        """The context for rows that `select` has returned."""
        if self.output_rows is None:
            return self
        inputs = None if self.per_layer_inputs is None else self.select(self.per_layer_inputs)
        lora = self.lora.of_output_rows()
        return replace(self, lora=lora, output_rows=None, per_layer_inputs=inputs)

    @property
    def all_rows(self) -> "ForwardContext":
        return self if self.output_rows is None else replace(self, output_rows=None)


class Layer(Protocol):
    def __call__(self, x: Rows, context: ForwardContext, residual: Rows | None = None) -> Rows:
        """layer(x) + residual, for the rows that `context.select` keeps. `residual` has only those.

        The residual is an argument because a kernel can add it as it writes.
        """


class Loader(Protocol):
    """Builds ops from the checkpoint's tensors. Names are relative to the block being built."""

    ops: Ops
    shard: Shard
    block_index: int | None  # None outside the blocks

    def linear(self, spec: LinearSpec) -> Layer:
        """Returns a linear layer, with its LoRA deltas and its all-reduce."""

    def mlp(self, up: LinearSpec, down: LinearSpec) -> Layer:
        """Returns two such layers, the second of which takes the first's outputs."""

    def linear_op(self, spec: LinearSpec) -> Linear:
        """Returns the bare op, without either."""

    def matrix(self, spec: LinearSpec) -> Tensor:
        """Returns this rank's weights, for a layer that builds its own op of them."""

    def tensor(self, spec: TensorSpec) -> Tensor: ...

    def norm(self, spec: NormSpec) -> Norm: ...

    def norm_layer(self, spec: NormSpec) -> Layer:
        """Returns a norm that adapters can replace."""

    def norm_params(self, spec: NormSpec) -> NormParams: ...

    def rotary(self, rope: Rope) -> Rotary: ...

    def register_cache(self, kind: PagedCache, op: Cached) -> None:
        """Has the runner allocate its blocks."""

    def last_cached(self, kind: PagedCache) -> Cached:
        """Returns the latest op that has registered a cache of this kind."""


class Synthetic(Protocol):
    """Random weights and inputs, which are the same for the ops under test and their reference."""

    ops: Ops
    under_test: Ops

    def norm_params(self, spec: NormSpec) -> NormParams: ...

    def linear(self, spec: LinearSpec) -> Linear: ...

    def tensor(self, *shape: int) -> Tensor: ...

    def inputs(self, num_rows: int, width: int) -> Rows: ...


class LayerSpec(ABC):
    """A layer's sizes, options and tensor names, as a frozen dataclass.

    Specs that are equal are of one kind, and the proof compares one layer of each kind.
    """

    @property
    def cache(self) -> PagedCache | None:
        return None

    @property
    def has_experts(self) -> bool:
        return False

    @property
    def lacks_on_gpu(self) -> str | None:
        """Names what it has that the Triton kernels do not compute, if there is anything."""
        return None

    @property
    def long_rope_after(self) -> int | None:
        """The length past which its rotary frequencies change, if they ever do."""
        return None

    def cached_values(self, length: int, tp_size: int) -> int:
        """Returns how many numbers one rank caches for a sequence of this length."""
        return 0

    @abstractmethod
    def weights(self, shard: Shard) -> Sequence[WeightSpec]: ...

    @abstractmethod
    def build(self, loader: Loader) -> Layer: ...

    @abstractmethod
    def can_split(self, tp_size: int) -> bool: ...

    def kernel_checks(self) -> Mapping[str, Callable[[Synthetic], list[Rows]]]:
        """Returns, by name, a function that runs each op of its own, for the proof to compare.

        Linears and norms need none, as they are checked from `weights`.
        """
        return {}
