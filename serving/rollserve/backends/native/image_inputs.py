"""Finds a step's image tokens, with their embeddings and their rotary positions."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rollserve.backends.native.layers.positions import MROPE_SPARE_ROWS, Rope
from rollserve.backends.transformers.tower import EncodedImages
from rollserve.engine.runner import Chunk, StepPlan
from rollserve.kernels.base import Rotary


class ImageRows(NamedTuple):
    rows: Tensor  # of the step, in int32
    embeddings: Tensor  # [rows, hidden]
    pad_token_id: int


def image_rows(plan: StepPlan, images: Mapping[str, EncodedImages]) -> ImageRows | None:
    rows, embeddings, pad_token_id = [], [], 0
    for first, chunk, own in _with_images(plan, images):
        if (is_here := (own.places >= chunk.start) & (own.places < chunk.end)).any():
            rows.append(own.places[is_here] - chunk.start + first)
            embeddings.append(own.embeddings[is_here])
            pad_token_id = own.pad_token_id
    return ImageRows(torch.cat(rows).int(), torch.cat(embeddings), pad_token_id) if rows else None


def apply_mrope(
    plan: StepPlan,
    images: Mapping[str, EncodedImages],
    rope_rows: Tensor,
    rope: Rope,
    table: Rotary,
) -> None:
    """Changes `rope_rows` for the sequences that have images.

    A prompt's token has three positions, and each pair of a head turns by one of them. Its cosines
    and sines are written to the table's spare rows, so the kernels need know nothing of that.
    """
    spare, pairs = len(table.cos_sin) - MROPE_SPARE_ROWS, torch.arange(len(rope.axes))
    for first, chunk, own in _with_images(plan, images):
        assert own.mrope_positions is not None
        rows = rope_rows[first : first + len(chunk.token_ids)]
        rows += own.mrope_offset
        positions = own.mrope_positions[list(rope.axes), chunk.start : chunk.end].t()
        end = spare + len(positions)  # those are [tokens of the prompt, pairs]
        table.cos_sin[spare:end] = table.cos_sin[positions, :, pairs].transpose(1, 2)
        rows[: len(positions)], spare = torch.arange(spare, end), end


def _with_images(
    plan: StepPlan, images: Mapping[str, EncodedImages]
) -> Iterator[tuple[int, Chunk, EncodedImages]]:
    """Yields each chunk of a sequence that has images, after the row at which it begins."""
    first = 0
    for chunk in plan:
        if own := images.get(chunk.sequence_id):
            yield first, chunk, own
        first += len(chunk.token_ids)
