"""What a native family is proved against: a shallow slice of the checkpoint, in others' code."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rollserve.backends.checkpoint import Checkpoint, Entry
from rollserve.backends.native.families import recipe_of, spec_of
from rollserve.backends.native.positions import Dynamic, Long
from rollserve.backends.native.spec import DecoderSpec
from rollserve.backends.transformers import compat
from rollserve.backends.transformers.forward import Forward
from rollserve.backends.transformers.loading import (
    load_library_class,
    load_own_class,
    own_class_name,
)
from rollserve.dispatch.probes import Probe
from rollserve.dispatch.proof import Note, Unproved
from rollserve.engine.runner import Logits
from rollserve.errors import describe, is_fatal

_CPU = torch.device("cpu")
_VOCAB_SIZE = 512  # a large model's embedding would outweigh all the rest of the slice
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers")
# Where a config has these, they bring a window within a probe, and both kinds of layer to the top.
_SHRUNK = {
    "sliding_window": 8,
    "sliding_window_pattern": 2,
    "_sliding_window_pattern": 2,
    "max_window_layers": 1,
}


class Slice(Checkpoint):
    """The first layers of a checkpoint, enough to have each kind, and its first tokens."""

    is_view = True

    def __init__(self, whole: Checkpoint, spec: DecoderSpec) -> None:
        self.folder = whole.folder
        self.config = _shrink(whole.config, spec)
        self.spec = spec_of(self.config)
        self._whole = whole
        dropped = range(len(self.spec.layers), len(spec.layers))
        self._dropped = tuple(f"{spec.layer_prefix}.{index}." for index in dropped)
        self._by_token = (f"{spec.names['embed']}.", f"{spec.names['head']}.")

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return {
            name: entry._replace(shape=(self.spec.vocab_size, *entry.shape[1:]))
            if self._begins(name, self._by_token)
            else entry
            for name, entry in self._whole.entries.items()
            if not self._begins(name, self._dropped) and not name.endswith(self.spec.buffers)
        }

    def read(self, name: str) -> Tensor:
        return self._whole.read(name)[: self.entries[name].shape[0]]

    def _begins(self, name: str, prefixes: tuple[str, ...]) -> bool:
        return name.removeprefix(self.spec.prefix).startswith(prefixes)


def _shrink(config: Mapping[str, Any], spec: DecoderSpec) -> dict[str, Any]:
    values = {**config, **{key: small for key, small in _SHRUNK.items() if config.get(key)}}
    values["vocab_size"] = min(spec.vocab_size, _VOCAB_SIZE)
    values |= {
        key: 0 for key in ("pad_token_id", "bos_token_id", "eos_token_id") if values.get(key)
    }
    if kinds := values.get("layer_types"):
        values["layer_types"] = [*dict.fromkeys(kinds), *kinds][: len(kinds)]
    shapes = [(layer.rope, layer.window) for layer in spec_of(values).layers]
    count = min(len(shapes), max(2, 1 + max(map(shapes.index, shapes))))
    if kinds:
        values["layer_types"] = values["layer_types"][:count]
    return values | {key: count for key in _LAYER_COUNTS if key in values}


@dataclass(frozen=True)
class Reference:
    author: str
    logits: Logits
    max_model_len: int  # that its rotary positions were scaled for


def compute_reference(
    checkpoint: Slice, probe: Probe, max_model_len: int, trust_remote_code: bool
) -> tuple[Reference | None, list[Note]]:
    """The best reference that will run, if any will; and what became of those that did not."""
    notes: list[Note] = []
    if (name := own_class_name(checkpoint.config)) and trust_remote_code:
        with _noting(notes, "not run", f"the checkpoint's own {name} fails here"):
            return _from_own_code(checkpoint, probe, name), notes
    elif name:
        notes.append(("not run", f"the checkpoint's own {name} needs option.trust_remote_code"))
    with _noting(notes, "not compared", f"transformers {compat.VERSION} is no reference"):
        return _from_library(checkpoint, probe, max_model_len), notes
    return None, notes


def _from_own_code(checkpoint: Slice, probe: Probe, name: str) -> Reference:
    tokens = probe.prompt + probe.reply
    forward = Forward(load_own_class(checkpoint, checkpoint.config, torch.float32, _CPU).model)
    logits = forward.uncached([], tokens, probe.num_rows).numpy()
    return Reference(f"the checkpoint's own {name}", logits, len(tokens))


def _from_library(checkpoint: Slice, probe: Probe, max_model_len: int) -> Reference:
    model = load_library_class(checkpoint, recipe_of(checkpoint.config), torch.float32, _CPU).model
    tokens, positions = [*probe.prompt, *probe.reply, 0], None
    scalings = (layer.rope.scaling for layer in checkpoint.spec.layers if layer.rope)
    if any(isinstance(scaling, Dynamic | Long) for scaling in scalings):
        # transformers scales for the furthest position that it sees, so a spare token goes there.
        positions = [*range(len(tokens) - 1), max_model_len - 1]
    logits = Forward(model).uncached([], tokens, probe.num_rows + 1, positions)[:-1].numpy()
    author = f"{type(model).__name__} of transformers {compat.VERSION}"
    return Reference(author, logits, max_model_len)


@contextmanager
def _noting(notes: list[Note], result: Unproved, subject: str) -> Iterator[None]:
    """A reference that is broken says nothing about the native decoder, and must not stop it."""
    try:
        yield
    except Exception as error:
        if is_fatal(error):
            raise
        notes.append((result, f"{subject}: {describe(error)}"))
