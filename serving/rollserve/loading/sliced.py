"""A checkpoint cut down to a few layers, which the proof can afford to run twice."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from rollserve.backends.native.families import family_of, spec_of
from rollserve.backends.native.families.base import Config
from rollserve.backends.native.layers.weight_specs import LinearSpec
from rollserve.backends.native.shard import WHOLE
from rollserve.backends.native.spec import ModelSpec
from rollserve.weights.checkpoint import QUANTIZATION_KEYS, Checkpoint, Entry
from rollserve.weights.decoded import decoded
from rollserve.weights.matrix import Shape, StoredMatrix

VOCAB_SIZE = 512  # a large model's embedding would outweigh all the rest of the slice
EXPERT_SIZE = 32  # hidden units. One of DeepSeek V3's layers would take 45 GB in fp32
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers")
_BY_LAYER = ("layer_types", "layers_block_type", "hybrid_override_pattern", "no_rope_layers")


def with_blocks(config: Mapping[str, Any], indices: Sequence[int]) -> dict[str, Any]:
    """Returns a config of only these blocks, as far as its keys can say that."""
    selected = {key: len(indices) for key in _LAYER_COUNTS if key in config}
    lists: dict[str, Any] = {}
    for key in filter(config.get, _BY_LAYER):
        values = [config[key][index] for index in indices]
        lists[key] = "".join(values) if isinstance(config[key], str) else values
    family = family_of(config)
    others = (
        family.keys_for_blocks(Config(config), indices) if family and family.keys_for_blocks else {}
    )
    return {**config, **selected, **lists, **others}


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
        self.arguments = dict(config), list(indices)  # with which another rank makes the same slice
        self.config = with_blocks(config, indices)
        for setting in QUANTIZATION_KEYS:  # as `read` gives transformers plain tensors
            self.config.pop(setting, None)
        self.config |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
        self.config["vocab_size"] = min(spec.vocab_size, VOCAB_SIZE)
        if "vocab_size_per_layer_input" in config:
            self.config["vocab_size_per_layer_input"] = self.config["vocab_size"]
        family = family_of(config)
        if family and (key := family.expert_size_key) and config.get(key):
            self.config[key] = min(config[key], EXPERT_SIZE)
        self.spec = spec_of(self.config)
        self._whole = whole = decoded(whole)
        self._stored_names = dict(_kept_tensors(whole, spec, indices))

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The tensors that are kept, each cut to the shape that our config implies."""
        entries = {name: self._whole.entries[stored] for name, stored in self._stored_names.items()}
        shapes = dict(_linear_shapes(self.spec))
        for name, source in self.spec.sources(entries).items():
            if name not in shapes and name.removesuffix("bias") + "weight" in shapes:
                del entries[source.stored_name]  # AutoGPTQ's zeros, as `Weights` has made sure
            elif name in shapes:
                entry = entries[source.stored_name]
                shape = source.stored_shape_for(shapes[name], entry.shape)
                entries[source.stored_name] = entry._replace(shape=shape)
        return entries

    @cached_property
    def matrices(self) -> dict[str, StoredMatrix]:  # type: ignore[override]
        whole, names = self._whole.matrices, self._stored_names.items()
        return {n: whole[old].cut_to(self.entries[n].shape) for n, old in names if old in whole}

    def read(self, name: str) -> Tensor:
        if name in self.matrices:
            return self.matrices[name].parameter()
        whole = self._whole.read(self._stored_names[name])
        return whole[tuple(map(slice, self.entries[name].shape))]


def _linear_shapes(spec: ModelSpec) -> Iterator[tuple[str, Shape]]:
    """Yields the name and stored shape of each linear op's weight, and of any bias."""
    in_blocks = ((spec.block_name(index), weight) for index, weight in spec.block_weights(WHOLE))
    for prefix, linear in [*(("", weight) for weight in spec.outer_weights()), *in_blocks]:
        if isinstance(linear, LinearSpec):
            for module, shape in linear.shapes.items():
                is_transposed = prefix and spec.transposed
                yield f"{prefix}{module}.weight", shape[::-1] if is_transposed else shape
                if linear.bias:
                    yield f"{prefix}{module}.bias", shape[:1]


def _kept_tensors(
    whole: Checkpoint, spec: ModelSpec, indices: Sequence[int]
) -> Iterator[tuple[str, str]]:
    """Yields each one's name in the slice, where blocks are numbered afresh, and in the whole."""
    is_text_half = "text_config" in whole.config
    for stored_name in whole.entries:
        if spec.ignores(stored_name):
            continue
        name = spec.layouts.unwrapped(stored_name) if is_text_half else stored_name
        block = re.match(rf"{re.escape(spec.block_prefix)}\.(\d+)\.", spec.own_name(stored_name))
        if not block:
            yield name, stored_name
        elif (index := int(block[1])) in indices:
            yield name.replace(block[0], spec.block_name(indices.index(index)), 1), stored_name
