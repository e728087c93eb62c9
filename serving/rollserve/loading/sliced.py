"""A checkpoint cut down to a few layers, which the proof can afford to run twice."""

import re
from collections.abc import Iterator, Mapping, Sequence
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
_BY_LAYER = ("layer_types", "layers_block_type", "hybrid_override_pattern", "no_rope_layers")


def with_blocks(config: Mapping[str, Any], indices: Sequence[int]) -> dict[str, Any]:
    """Returns a config whose lists describe only these blocks. Its other keys may still count."""
    selected = {key: len(indices) for key in _LAYER_COUNTS if key in config}
    lists: dict[str, Any] = {}
    for key in filter(config.get, _BY_LAYER):
        values = [config[key][index] for index in indices]
        lists[key] = "".join(values) if isinstance(config[key], str) else values
    return {**config, **selected, **lists}


class SlicedCheckpoint(Checkpoint):
    """A view of some of a text model's blocks, and of the first tokens of its vocabulary.

    It has the whole of any router, and of each expert a few hidden units.
    """

    is_view = True

    def __init__(
        self, whole: Checkpoint, spec: ModelSpec, config: Mapping[str, Any], indices: Sequence[int]
    ) -> None:
        """`config` is the text model's, for all its blocks."""
        self.folder = whole.folder
        self.recipe = dict(config), list(indices)  # from which another rank makes the same slice
        self.config = with_blocks(config, indices)
        self.config |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
        self.config["vocab_size"] = min(spec.vocab_size, VOCAB_SIZE)
        family = family_of(config)
        if family and (key := family.expert_size_key) and config.get(key):
            self.config[key] = min(config[key], EXPERT_SIZE)
        self.spec = spec_of(self.config)
        self._whole = whole
        self._stored_names = dict(_kept_tensors(whole, spec, indices))

    @cached_property
    def entries(self) -> dict[str, Entry]:
        spec, entries = self.spec, {}
        by_token = tuple(
            f"{op.parts[0].module}." for op in (spec.embedding.tokens, spec.head.linear)
        )
        for name, stored_name in self._stored_names.items():
            entry = self._whole.entries[stored_name]
            if spec.own_name(name).startswith(by_token):
                entry = entry._replace(shape=(spec.vocab_size, *entry.shape[1:]))
            entries[name] = entry
        return entries | self._with_smaller_experts(entries) if spec.has_experts else entries

    def read(self, name: str) -> Tensor:
        whole = self._whole.read(self._stored_names[name])
        return whole[tuple(map(slice, self.entries[name].shape))].contiguous()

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
        for name, source in self.spec.sources(entries).items():
            if name in shapes:
                entry = entries[source.stored_name]
                shape = source.stored_shape_for(shapes[name], entry.shape)
                smaller[source.stored_name] = entry._replace(shape=shape)
        return smaller


def _kept_tensors(
    whole: Checkpoint, spec: ModelSpec, indices: Sequence[int]
) -> Iterator[tuple[str, str]]:
    """Yields each one's name in the slice, where blocks are numbered afresh, and in the whole."""
    for stored_name in whole.entries:
        if spec.ignores(stored_name):
            continue
        name = spec.layouts.unwrapped(stored_name)
        block = re.match(rf"{re.escape(spec.block_prefix)}\.(\d+)\.", spec.own_name(stored_name))
        if not block:
            yield name, stored_name
        elif (index := int(block[1])) in indices:
            yield name.replace(block[0], spec.block_name(indices.index(index)), 1), stored_name
