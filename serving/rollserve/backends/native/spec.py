"""The description of a model: what it computes, and what its tensors are called."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rollserve.backends.native.blocks import BlockSpec
from rollserve.backends.native.layers.base import LayerSpec
from rollserve.backends.native.layers.weight_specs import LinearSpec, NormSpec, Part, WeightSpec
from rollserve.backends.native.shard import Shard
from rollserve.backends.native.tensor_names import Layouts, Source
from rollserve.weights.checkpoint import Entry

_MAX_TP_SIZE = 1024


def matrix(module: str, height: int, width: int, bias: bool = False) -> LinearSpec:
    """Returns the spec of a matrix that is never split among ranks."""
    return LinearSpec((Part.whole(module, height),), width, bias)


class PerLayerEmbeddingSpec(NamedTuple):
    """An input for each block: its part of a table's row, and of a projection of the embedding."""

    tokens: LinearSpec
    projection: LinearSpec
    norm: NormSpec  # of each block's part of the projection


@dataclass(frozen=True)
class EmbeddingSpec:
    """From tokens to the first block: norm(scale * projection(tokens) + positions)."""

    tokens: LinearSpec
    projection: LinearSpec | None = None  # where the embedding is narrower than the blocks
    scale: float | None = None
    positions: LinearSpec | None = None  # a learned table
    position_offset: int = 0  # unused rows at its start
    norm: NormSpec | None = None
    per_layer: PerLayerEmbeddingSpec | None = None


@dataclass(frozen=True)
class LmHeadSpec:
    """From the last block to the logits: softcap(scale * linear(projection(norm(x))))."""

    norm: NormSpec | None
    linear: LinearSpec
    tied: bool  # to the embedding
    projection: LinearSpec | None = None
    scale: float | None = None
    softcap: float | None = None


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A whole model: its embedding, blocks and LM head, and how a checkpoint names them."""

    embedding: EmbeddingSpec
    blocks: Sequence[BlockSpec]
    head: LmHeadSpec
    max_positions: int

    prefix: str  # of the body's names, which checkpoints may leave out
    block_prefix: str  # followed by the block's number
    transposed: bool = False  # the blocks' matrices are stored as [inputs, outputs]
    buffers: tuple[str, ...] = ()  # endings of stored tensors that merely follow from the config
    unused: tuple[str, ...] = ()  # beginnings of those that generation does without
    layouts: Layouts = field(default_factory=Layouts)

    @property
    def vocab_size(self) -> int:
        return self.embedding.tokens.num_outputs

    @property
    def hidden_size(self) -> int:
        projection = self.embedding.projection
        return projection.num_outputs if projection else self.embedding.tokens.num_inputs

    @property
    def embedded_size(self) -> int:
        """The width of a token's embedding, with those that it has for each layer."""
        per_layer = self.embedding.per_layer
        return self.hidden_size + (per_layer.tokens.num_inputs if per_layer else 0)

    @property
    def layer_kinds(self) -> list[LayerSpec]:
        """One layer of each distinct kind."""
        return list(dict.fromkeys(branch.layer for b in self.blocks for branch in b.branches))

    @property
    def has_experts(self) -> bool:
        return any(layer.has_experts for layer in self.layer_kinds)

    @property
    def position_limit(self) -> int | None:
        """The hard limit on the context, if positions are learned. RoPE and ALiBi have none."""
        return self.max_positions if self.embedding.positions else None

    @property
    def tp_sizes(self) -> list[int]:
        """The numbers of ranks among which every layer can be split."""
        kinds = self.layer_kinds
        return [n for n in range(1, _MAX_TP_SIZE + 1) if all(k.can_split(n) for k in kinds)]

    def long_rope_after(self, max_model_len: int) -> int | None:
        """The length past which a sequence's rotary frequencies change, if one can get there."""
        lengths = filter(None, (layer.long_rope_after for layer in self.layer_kinds))
        return next((length for length in lengths if length < max_model_len), None)

    def own_name(self, stored_name: str) -> str:
        """Returns the name of a tensor or a module without any of the prefixes that it may have."""
        return self.layouts.unwrapped(stored_name).removeprefix(self.prefix)

    def ignores(self, stored_name: str) -> bool:
        name = self.own_name(stored_name)
        return name.endswith(self.buffers) or name.startswith(self.unused)

    def sources(self, entries: Mapping[str, Entry]) -> dict[str, Source]:
        """Returns where a checkpoint's tensors are, by this spec's names for them."""
        used = {name: entry for name, entry in entries.items() if not self.ignores(name)}
        return self.layouts.sources(used, self.prefix)

    def block_name(self, index: int) -> str:
        """Returns the prefix of the names of a block's modules."""
        return f"{self.block_prefix}.{index}."

    def outer_weights(self) -> Iterator[WeightSpec]:
        """Yields the weights outside the blocks: the embedding's and the LM head's."""
        embedding, head = self.embedding, self.head
        first = (embedding.tokens, embedding.projection, embedding.positions, embedding.norm)
        return filter(
            None, (*first, *(embedding.per_layer or ()), head.norm, head.projection, head.linear)
        )

    def block_weights(self, shard: Shard) -> Iterator[tuple[int, WeightSpec]]:
        for index, block in enumerate(self.blocks):
            yield from ((index, weight) for weight in block.weights(shard))
