"""Replays the model's blocks as CUDA graphs, with each step padded to one of a few sizes.

A step is hundreds of kernels of a few microseconds, which Python cannot launch fast enough.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rollserve.backends.native.layers.base import ForwardContext
from rollserve.backends.native.lora import LoraBatch
from rollserve.backends.native.model import Model
from rollserve.backends.step_inputs import StepInputs
from rollserve.kernels.base import BLOCK_SIZE, Batch
from rollserve.kernels.stream import Stream

# In tokens. A larger step keeps the device busy for as long as Python takes to launch it.
_SIZES = (1, 2, 4, 8, 16, 32, 48, *range(64, 256, 32), *range(256, 512, 64), *range(512, 1025, 128))
_SMALLEST_WITH_PROMPTS = 16
MAX_PROMPTS = 16  # in a step. Each that a graph allows for costs it some idle programs

# Replaces the PENDING among a step's token ids, once those are on the device.
FillPending = Callable[[Tensor], None]

_TOKENS, _POSITIONS, _ROPE_ROWS, _SLOTS, _CU_SEQLENS = _FIELDS = range(5)


class StepLimits(NamedTuple):
    num_sequences: int
    num_tokens: int
    max_model_len: int


class Shape(NamedTuple):
    """The steps that one graph runs."""

    num_tokens: int  # at most
    has_prompts: bool  # chunks of more than one token


class StepGraphs:
    """A graph for each shape. All read the same inputs, and write the same hidden states."""

    def __init__(self, model: Model, limits: StepLimits) -> None:
        self._stream = Stream.of(model.ops.device)
        self._sizes = {
            False: _sizes_up_to(min(limits.num_sequences, limits.num_tokens)),
            True: [n for n in _sizes_up_to(limits.num_tokens) if n >= _SMALLEST_WITH_PROMPTS],
        }
        shapes = [Shape(size, kind) for kind, sizes in self._sizes.items() for size in sizes]
        self.shapes = sorted(shapes, reverse=True)
        most, groups = self.shapes[0].num_tokens, len(model.caches)
        self._inputs = self._stream.upload(_padding(groups, most), torch.int32)
        longest_table = math.ceil(limits.max_model_len / BLOCK_SIZE)
        self._tables = self._inputs.new_zeros(
            groups, min(most, limits.num_sequences), longest_table
        )
        self._hidden = model.ops.zeros(most, model.spec.hidden_size)
        # These do not refer to `self`, so the graphs go as soon as it is dropped.
        tensors = self._inputs, self._tables, self._hidden
        steps = [partial(_run_blocks, model, shape, *tensors) for shape in self.shapes]
        self._replays = dict(zip(self.shapes, self._stream.capture(steps), strict=True))

    def shape_for(self, inputs: StepInputs) -> Shape | None:
        """Returns the smallest shape that holds a step, if any does."""
        lengths = next(iter(inputs.batches.values())).lengths
        num_prompts = len(lengths) - lengths.count(1)
        sizes = self._sizes[num_prompts > 0]
        index = bisect_left(sizes, len(inputs.token_ids))
        if index == len(sizes) or num_prompts > MAX_PROMPTS or len(lengths) > self._tables.shape[1]:
            return None
        return Shape(sizes[index], num_prompts > 0)

    def run(self, shape: Shape, inputs: StepInputs, fill_pending: FillPending | None) -> Tensor:
        """Returns every token's hidden state, which is valid until the next step is launched."""
        count, staged = len(inputs.token_ids), _padding(len(inputs.batches), shape.num_tokens)
        staged[:, _TOKENS, :count] = inputs.token_ids
        staged[:, _CU_SEQLENS] = count  # so the sequences that only pad have no tokens
        for group, batch in enumerate(inputs.batches.values()):
            *vectors, tables = batch.tensors
            for field, vector in zip(_FIELDS[_POSITIONS:], vectors, strict=True):
                staged[group, field, : len(vector)] = vector.numpy()
            width = min(tables.shape[1], self._tables.shape[2])
            uploaded = self._stream.upload(tables, torch.int32)
            self._tables[group, : len(tables), :width] = uploaded[:, :width]
        self._inputs[:, :, : staged.shape[2]] = self._stream.upload(staged, torch.int32)
        if fill_pending:
            fill_pending(self._inputs[0, _TOKENS])
        self._replays[shape]()
        hidden: Tensor = self._hidden[:count]
        return hidden


def _sizes_up_to(most: int) -> list[int]:
    return sorted({min(size, most) for size in _SIZES})


def _padding(num_groups: int, num_tokens: int) -> np.ndarray:
    """Returns the inputs of a step that has no sequences, and caches nothing."""
    inputs = np.zeros((num_groups, len(_FIELDS), num_tokens + 1), np.int32)
    inputs[:, _SLOTS] = -1
    return inputs


@torch.no_grad()
def _run_blocks(model: Model, shape: Shape, inputs: Tensor, tables: Tensor, hidden: Tensor) -> None:
    size = shape.num_tokens
    num_sequences = min(size, tables.shape[1])
    lengths = [1] + [2] * (shape.has_prompts * min(MAX_PROMPTS, num_sequences, size // 2))
    batches = {}
    for group, kind in enumerate(model.caches):
        _, positions, rope_rows, slots, _ = inputs[group, :, :size]
        cu_seqlens, own = (
            inputs[group, _CU_SEQLENS, : num_sequences + 1],
            tables[group, :num_sequences],
        )
        batches[kind] = Batch((), lengths, positions, rope_rows, slots, cu_seqlens, own)
    x = model.embed(inputs[0, _TOKENS, :size], inputs[0, _POSITIONS, :size])
    hidden[:size] = model.run_blocks(
        x, ForwardContext(model.ops, batches, LoraBatch((), model.ops))
    )
