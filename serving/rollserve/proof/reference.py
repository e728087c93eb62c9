"""Computes the logits that the native backend must match, on a slice of the checkpoint.

They come from the checkpoint's own code if that may run, and else from transformers' class.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from rollserve.backends.native.families import reference_config_of, spec_of, text_config_of
from rollserve.backends.native.families.base import Config
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.transformers import compat
from rollserve.backends.transformers.forward import Forward
from rollserve.backends.transformers.loading import (
    load_library_class,
    load_own_class,
    own_class_name,
)
from rollserve.engine.runner import Logits
from rollserve.errors import UnsupportedModelError, describe, is_fatal
from rollserve.loading.context import LoadContext
from rollserve.loading.sliced import SlicedCheckpoint, with_blocks
from rollserve.proof.probes import Probe
from rollserve.proof.record import Note, Proof, Unproved
from rollserve.proof.routing import adapted_to_experts
from rollserve.resources import available_memory
from rollserve.weights.checkpoint import Checkpoint

_CPU = torch.device("cpu")
_DEEP_BYTES = 4 << 30
# Where a config has these keys, these values make the window shorter than a probe, and put
# one of Qwen's windowed layers second.
_SHRUNK = {
    "sliding_window": 8,
    "attention_chunk_size": 8,
    "floor_scale": 8,
    "max_window_layers": 1,
}


def _shallow_slice(whole: Checkpoint, spec: ModelSpec) -> SlicedCheckpoint:
    """Returns a slice with one block of each distinct kind, and the last. Its window is shrunk."""
    config = text_config_of(whole.config)
    config = {**config, **{key: small for key, small in _SHRUNK.items() if config.get(key)}}
    blocks = list(spec_of(config).blocks)
    firsts = set(map(blocks.index, blocks))
    chosen = sorted({*firsts, len(blocks) - 1})
    # A config that tells its kinds by their numbers cannot describe those blocks alone.
    with suppress(UnsupportedModelError):
        if list(spec_of(with_blocks(config, chosen)).blocks) == [blocks[i] for i in chosen]:
            return SlicedCheckpoint(whole, spec, config, chosen)
    return SlicedCheckpoint(whole, spec, config, range(max(*firsts, 1) + 1))


def _with_every_expert(
    whole: Checkpoint, spec: ModelSpec, sliced: SlicedCheckpoint
) -> SlicedCheckpoint:
    """Returns the slice with routers that choose every expert, as a probe leaves many unchosen."""
    config, indices = sliced.arguments
    count = Config(config).get("n_routed_experts", "num_local_experts", "num_experts")
    every = {
        "num_experts_per_tok": count,
        "top_k_experts": count,
        "topk_group": config.get("n_group", 1),
    }
    return SlicedCheckpoint(whole, spec, config | every, indices)


def _deep_slice(whole: Checkpoint, spec: ModelSpec) -> SlicedCheckpoint:
    """Returns as many layers as memory allows, since own code may treat any layer differently.

    The window is not shrunk. Old code sees one token more, which matters only in a small window.
    """
    layer_bytes = 4 * whole.num_parameters / len(spec.blocks)
    affordable = int(min(_DEEP_BYTES, available_memory() / 4) / layer_bytes)
    every_kind = max(map(spec.blocks.index, spec.blocks)) + 1
    count = min(len(spec.blocks), max(2, every_kind, affordable))
    return SlicedCheckpoint(whole, spec, text_config_of(whole.config), range(count))


@dataclass(frozen=True)
class Reference:
    """A sliced checkpoint, and the logits that another implementation gives for it."""

    checkpoint: SlicedCheckpoint
    probe: Probe
    author: str  # the class that computed the logits, as the report names it
    logits: Logits
    long_logits: Logits | None = None  # with the rotary frequencies of the longest context
    is_own_code: bool = False
    remark: str = ""  # on how the slice was changed, for the report


def compute_references(
    context: LoadContext, proof: Proof, spec: ModelSpec, probe: Probe, max_model_len: int
) -> tuple[list[Reference], list[Note]]:
    """Returns the best author's references, if any runs, and a note on each that did not."""
    whole = context.checkpoint
    notes: list[Note] = []

    def references(
        sliced: SlicedCheckpoint, compute: Callable[[SlicedCheckpoint, Probe], Reference]
    ) -> list[Reference]:
        if not spec.has_experts:
            return [compute(sliced, probe)]
        untied = adapted_to_experts(probe, sliced)
        routed = compute(sliced, untied)
        dense = compute(_with_every_expert(whole, spec, sliced), untied)
        return [routed, replace(dense, remark=", with every expert chosen,")]

    if name := own_class_name(context.checkpoint.config):
        author = f"the checkpoint's own {name}"
        if why_not := context.why_not_own_code:
            notes.append(("not run", f"{author} {why_not}"))
        else:
            with (
                compat.silenced(),
                _noting_failure(notes, "not run", f"{author} fails here"),
                proof.running_own_code(),
            ):
                from_own_code = partial(_from_own_code, author=author)
                return references(_deep_slice(whole, spec), from_own_code), notes
    subject = f"transformers {compat.VERSION} is no reference"
    # Its warnings, as of kernels that it lacks, would be taken to be about what serves.
    with compat.silenced(), _noting_failure(notes, "not compared", subject):
        from_library = partial(_from_library, max_model_len=max_model_len)
        return references(_shallow_slice(whole, spec), from_library), notes
    return [], notes


def _from_own_code(checkpoint: SlicedCheckpoint, probe: Probe, author: str) -> Reference:
    tokens = probe.prompt + probe.reply
    forward = Forward(load_own_class(checkpoint, checkpoint.config, torch.float32, _CPU).model)
    logits = forward.uncached([], tokens, probe.num_rows).numpy()
    return Reference(checkpoint, probe, author, logits, is_own_code=True)


def _from_library(checkpoint: SlicedCheckpoint, probe: Probe, max_model_len: int) -> Reference:
    model = load_library_class(
        checkpoint, reference_config_of(checkpoint.config), torch.float32, _CPU
    ).model
    forward, tokens = Forward(model), probe.prompt + probe.reply
    logits = forward.uncached([], tokens, probe.num_rows).numpy()
    long_logits = None
    if checkpoint.spec.long_rope_after(max_model_len):
        long_logits = forward.beginning_of(max_model_len, tokens, probe.num_rows).numpy()
    author = f"{type(model).__name__} of transformers {compat.VERSION}"
    return Reference(checkpoint, probe, author, logits, long_logits)


@contextmanager
def _noting_failure(notes: list[Note], result: Unproved, subject: str) -> Iterator[None]:
    """Turns a failure into a note, since a broken reference says nothing of the native backend."""
    try:
        yield
    except Exception as error:
        if is_fatal(error):
            raise
        notes.append((result, f"{subject}: {describe(error)}"))
