"""A checkpoint cut down to a few layers, which the proof can afford to run twice."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from rollserve.backends.native.families import family_of, spec_of
from rollserve.backends.native.layers.weight_specs import LinearSpec
from rollserve.backends.native.shard import WHOLE
from rollserve.backends.native.spec import ModelSpec
from rollserve.weights.checkpoint import Checkpoint, Entry
from rollserve.weights.matrix import Shape

VOCAB_SIZE = 512  # a large model's embedding would outweigh all the rest of the slice
EXPERT_SIZE = 32  # hidden units. One of DeepSeek V3's layers would take 45 GB in fp32
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers")


class SlicedCheckpoint(Checkpoint):
    """A view of a checkpoint's first `count` layers, and of the first tokens of its vocabulary.

    It has the whole of any router, and of each expert a few hidden units.
    """

    is_view = True

    def __init__(
        self, whole: Checkpoint, spec: ModelSpec, config: Mapping[str, Any], count: int
    ) -> None:
        self.folder = whole.folder
        self.config = {**config, **{key: count for key in _LAYER_COUNTS if key in config}}
        self.config |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
        self.config["vocab_size"] = min(spec.vocab_size, VOCAB_SIZE)
        if kinds := config.get("layer_types"):
            self.config["layer_types"] = kinds[:count]
        family = family_of(config)
        self._expert_size_key = family.expert_size_key if family else None
        if key := self._expert_size_key:
            self.config[key] = min(config[key], EXPERT_SIZE)
        self.spec = spec_of(self.config)
        self._ignores = spec.ignores
        self._whole = whole
        self._dropped = tuple(map(spec.block_name, range(count, len(spec.blocks))))
        self._by_token = tuple(
            f"{linear.parts[0].module}." for linear in (spec.embedding.tokens, spec.head.linear)
        )

    @cached_property
    def entries(self) -> dict[str, Entry]:
        entries = {}
        for name, entry in self._whole.entries.items():
            if self._begins(name, self._dropped) or self._ignores(name):
                continue
            if self._begins(name, self._by_token):  # it has a row for each token
                entry = entry._replace(shape=(self.spec.vocab_size, *entry.shape[1:]))
            entries[name] = entry
        return entries | self._with_smaller_experts(entries) if self._expert_size_key else entries

    def read(self, name: str) -> Tensor:
        return self._whole.read(name)[tuple(map(slice, self.entries[name].shape))].contiguous()

    def _with_smaller_experts(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        """Returns the entries of the blocks' linear ops, in the shapes that our config implies."""
        shapes: dict[str, Shape] = {}
        for index, linear in self.spec.block_weights(WHOLE):
            if isinstance(linear, LinearSpec):
                for part in linear.all_parts:
                    module = self.spec.block_name(index) + part.module
                    shapes[f"{module}.weight"] = (part.height, linear.num_inputs)
                    shapes[f"{module}.bias"] = (part.height,)
        smaller = {}
        for name, source in self.spec.layouts.sources(entries, self.spec.prefix).items():
            if name in shapes:
                entry = entries[source.stored_name]
                shape = source.stored_shape_for(shapes[name], entry.shape)
                smaller[source.stored_name] = entry._replace(shape=shape)
        return smaller

    def _begins(self, name: str, prefixes: tuple[str, ...]) -> bool:
        return name.removeprefix(self.spec.prefix).startswith(prefixes)
