"""Runs the engine's step plans on a model's own `forward`.

A prompt is prefilled alone, into a cache of its own. Sequences that are decoding share a cache,
if they have the same adapter, and it is merged anew whenever one joins or leaves. The scheduler's
blocks only keep count of memory.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rollserve.backends.transformers.forward import Forward, Padding, State
from rollserve.backends.transformers.layout import Layout, Sizes, leaves, probe
from rollserve.backends.transformers.lora import Adapters, Lora
from rollserve.backends.transformers.tower import EncodedImages
from rollserve.engine.runner import CacheGroup, Chunk, Logits, PagedCache, StepPlan

Batching = Literal["merged", "one by one", "uncached"]

# Sequences share a cache only if the longest is within twice the shortest and this many tokens, so
# that one long prompt does not have every other padded to its length.
_SLACK_TOKENS = 256


@dataclass
class _Cache:
    """A model's cache, which one sequence or a whole batch may own."""

    state: State
    num_rows: int
    width: int  # positions, padding among them


@dataclass
class _Sequence:
    """A running sequence, and its row in a cache."""

    token_ids: list[int] = field(default_factory=list)
    source: list[int] = field(default_factory=list)
    target: list[int] = field(default_factory=list)
    num_cached: int = 0  # of the target
    cache: _Cache | None = None
    row: int = 0
    images: EncodedImages | None = None
    logits: Tensor = field(init=False)  # of its last few tokens

    @property
    def length(self) -> int:
        return len(self.source) + len(self.target)


class TransformersRunner:
    """A Runner over a model's own `forward` and its own kind of cache."""

    block_size = 16
    shares_blocks = False

    def __init__(
        self, forward: Forward, batching: Batching, vocab_size: int, token_id: int
    ) -> None:
        """`token_id` is any ordinary token, to probe the cache with."""
        self.cache_groups: Sequence[CacheGroup] = ()
        # Many models go wrong if given several tokens on top of a cache. The proof finds out.
        self.reads_in_chunks = batching != "uncached" and not forward.encoder_decoder
        self.long_rope_after = forward.long_rope_after
        self._adapters = Adapters(forward.model)
        self._forward = forward
        self._cached = batching != "uncached"
        self._layout = Layout(forward, token_id) if batching == "merged" else None
        self._vocab_size = vocab_size
        self._sequences: dict[str, _Sequence] = {}
        self.images: dict[str, EncodedImages] = {}
        # Each counts twice: for padding, and for the copy that a merge makes.
        fixed, per_token = _cache_bytes(forward, token_id) if self._cached else (0, 0)
        self.bytes_per_block = {PagedCache(): max(1, 2 * per_token * self.block_size)}
        self.bytes_per_sequence = 2 * fixed

    def load_adapter(self, folder: Path) -> Lora:
        return self._adapters.load(folder)

    def allocate(self, cache_groups: Sequence[CacheGroup]) -> None:
        """Takes no memory. The scheduler's blocks only limit how large the caches grow."""
        self.cache_groups = cache_groups

    def run(self, plan: StepPlan) -> Logits:
        self._sequences = {chunk.sequence_id: self._extend(chunk) for chunk in plan}
        # The model chooses LongRoPE's factors once for a whole call, and has one adapter in it.
        decoding: defaultdict[tuple[bool, bytes], list[_Sequence]] = defaultdict(list)
        wanted = []
        for chunk, sequence in zip(plan, self._sequences.values(), strict=True):
            if chunk.num_logits:
                wanted.append(sequence)
            if self._layout and sequence.cache and len(chunk.token_ids) == 1 and chunk.samples:
                decoding[chunk.long_rope, chunk.adapter].append(sequence)
            else:
                with self._adapters.applied(chunk.adapter):
                    self._run_alone(chunk, sequence)
        for (_, adapter), sequences in decoding.items():
            with self._adapters.applied(adapter):
                for batch in _batches(sequences):
                    self._advance(batch, self._merge(batch))
        if not wanted:
            return np.empty((0, self._vocab_size), np.float32)
        return torch.cat([s.logits[:, : self._vocab_size] for s in wanted]).float().cpu().numpy()

    def _run_alone(self, chunk: Chunk, sequence: _Sequence) -> None:
        keep, short = chunk.num_logits, self.long_rope_after or 0
        if sequence.images and not sequence.cache:
            if chunk.samples:  # and not before, as an image's tokens may attend to each other
                self._read_images(sequence, sequence.images, chunk.prompt_length, keep)
        elif chunk.long_rope and chunk.end <= short:
            # Cached now, these tokens would get the short factors. They wait for a later chunk.
            if keep:
                sequence.logits = self._forward.beginning_of(short + 1, sequence.target, keep)
        elif self._cached and (chunk.samples or self.reads_in_chunks):
            self._advance([sequence], None, max(keep, 1))
        elif keep:
            sequence.logits = self._forward.uncached(sequence.source, sequence.target, keep)

    def _read_images(
        self, sequence: _Sequence, images: EncodedImages, prompt_length: int, keep: int
    ) -> None:
        """Runs a prompt that has images, and then any reply that was preempted or resumed."""
        logits, state = self._forward.with_images(sequence.target[:prompt_length], images)
        sequence.cache, sequence.logits = _Cache(state, 1, prompt_length), logits[0]
        sequence.num_cached, whole = prompt_length, sequence.target
        step = len(whole) if self.reads_in_chunks else 1
        while sequence.num_cached < len(whole):
            sequence.target = whole[: sequence.num_cached + step]
            self._advance([sequence], None, keep)

    def _extend(self, chunk: Chunk) -> _Sequence:
        """Appends a chunk's tokens to its sequence, which starts afresh at position 0."""
        sequence = self._sequences[chunk.sequence_id] if chunk.start else _Sequence()
        sequence.token_ids += chunk.token_ids
        sequence.images = self.images.get(chunk.sequence_id)
        sequence.source, sequence.target = self._forward.split(
            sequence.token_ids, chunk.prompt_length
        )
        return sequence

    def _advance(self, batch: list[_Sequence], padding: Padding | None, keep: int = 1) -> None:
        """Runs the uncached tokens of sequences that are, in order, the rows of one cache."""
        old = batch[0].cache
        state, width = (old.state, old.width) if old else (None, 0)
        targets = [sequence.target[sequence.num_cached :] for sequence in batch]
        sources = [sequence.source for sequence in batch]
        offsets = [sequence.images.mrope_offset if sequence.images else 0 for sequence in batch]
        logits, state = self._forward.cached(sources, targets, state, width, padding, keep, offsets)
        cache = _Cache(state, len(batch), width + len(targets[0]))
        for sequence, row in zip(batch, logits, strict=True):
            sequence.cache, sequence.logits, sequence.num_cached = cache, row, len(sequence.target)

    def _merge(self, batch: list[_Sequence]) -> Padding:
        """Makes these sequences the rows of one cache, and returns their next step's masks."""
        assert self._layout
        targets, sources = [s.num_cached for s in batch], [len(s.source) for s in batch]
        runs = [list(run) for _, run in groupby(batch, lambda sequence: id(sequence.cache))]
        parts = [(run[0].cache, [s.row for s in run]) for run in runs if run[0].cache]
        if len(parts) > 1 or parts[0][0].num_rows != len(batch):
            sizes = Sizes(len(batch), max(targets), max(sources))
            state = self._layout.merge([(cache.state, rows) for cache, rows in parts], sizes)
            merged = _Cache(state, sizes.rows, sizes.target)
            for row, sequence in enumerate(batch):
                sequence.cache, sequence.row = merged, row
        return Padding(
            self._mask([length + 1 for length in targets]) if self._layout.has_positions else None,
            self._mask(sources) if self._forward.encoder_decoder else None,
        )

    def _mask(self, lengths: list[int]) -> Tensor:
        to_the_end = torch.arange(max(lengths), 0, -1)
        return (to_the_end <= torch.tensor(lengths)[:, None]).long().to(self._forward.device)


def _batches(sequences: list[_Sequence]) -> Iterator[list[_Sequence]]:
    """Groups sequences of similar length, longest first."""
    while sequences:
        least = (max(sequence.length for sequence in sequences) - _SLACK_TOKENS) / 2
        yield [sequence for sequence in sequences if sequence.length >= least]
        sequences = [sequence for sequence in sequences if sequence.length < least]


def _cache_bytes(forward: Forward, token_id: int) -> tuple[int, int]:
    """Returns a sequence's fixed bytes, as for a recurrent state, and the bytes per token."""
    short, long = (
        sum(
            leaf.nbytes
            for leaf in leaves(probe(forward, Sizes(1, n, n), token_id)).values()
            if isinstance(leaf, Tensor)
        )
        for n in (2, 3)
    )
    return max(0, short - 2 * (long - short)), long - short
