"""The proof's checks of what only a GPU does: its graphs, and its largest step."""

import math
from collections.abc import Sequence
from itertools import count, cycle, islice

import numpy as np
import torch

from rollserve.backends.native.graphs import MAX_PROMPTS, Shape, StepLimits
from rollserve.backends.native.runner import NativeRunner
from rollserve.engine.adjustment import Adjustment
from rollserve.engine.runner import AsyncRunner, Chunk, Logits, SampleExtras, SampleParams
from rollserve.kernels.base import BLOCK_SIZE
from rollserve.kernels.stream import Stream
from rollserve.proof.error import relative_error, tolerance
from rollserve.proof.record import Proof

_NUM_COMPARED = 4  # rows of a step, spread from its first to its last


def run_largest_step(runner: AsyncRunner, num_groups: int, limits: StepLimits, size: int) -> None:
    """Runs and samples the step that takes the most memory, on a cache of one block.

    `size` is the vocabulary's. It runs twice, since a step begins while the last is in memory.
    """
    num_sequences = min(limits.num_sequences, limits.num_tokens)
    length = min(math.ceil(limits.num_tokens / num_sequences), limits.max_model_len)
    tables = [[0] * math.ceil(length / BLOCK_SIZE)] * num_groups
    plan = [Chunk(str(i), [0] * length, 0, length, tables, True) for i in range(num_sequences)]
    extras = SampleExtras(Adjustment(allowed=np.ones(size, bool)), num_top=1)
    for _ in range(2):
        rows, params = range(num_sequences), [SampleParams()] * num_sequences
        runner.submit(plan).sample(rows, params, dict.fromkeys(rows, extras))()
    runner.submit(plan[:1])  # as a runner keeps its last step's logits


def prove_graphs(proof: Proof, runner: NativeRunner, token_ids: Sequence[int]) -> None:
    """Fills each graph with a step, and compares its logits with those of the step run eagerly."""
    graphs, limits = runner.graphs, runner.graphed
    assert graphs
    assert limits
    num_blocks = min(group.num_blocks for group in runner.cache_groups)
    num_groups, stream = len(runner.cache_groups), Stream.of(runner.ops.device)
    # Every sequence begins with the same block, so that its tokens have something to attend to.
    start = BLOCK_SIZE if limits.max_model_len > 2 * BLOCK_SIZE else 0
    text = cycle(token_ids)
    if start:
        runner.launch([Chunk("", list(islice(text, start)), 0, start, [[0]] * num_groups, False)])

    def some_logits(plan: list[Chunk]) -> Logits:
        rows = np.linspace(0, len(plan) - 1, _NUM_COMPARED).astype(int)
        return stream.download(runner.launch(plan)[stream.upload(rows, torch.long)])()[0]

    errors = []
    for shape in graphs.shapes:
        plan, blocks = [], count(1)
        for length in _lengths(shape, limits, limits.max_model_len - start):
            table = [0] * bool(start) + list(islice(blocks, math.ceil(length / BLOCK_SIZE)))
            if table[-1] < num_blocks:
                tokens = list(islice(text, length))
                plan.append(Chunk("", tokens, start, start + length, [table] * num_groups, True))
        if plan:
            replayed = some_logits(plan)
            with runner.without_graphs():
                errors.append(relative_error(replayed, some_logits(plan)))
    detail = f"{len(errors)} CUDA graphs against eager steps"
    proof.require(max(errors, default=0), tolerance(runner.ops.dtype), detail)


def _lengths(shape: Shape, limits: StepLimits, longest: int) -> list[int]:
    """Returns the lengths of chunks that fill a graph, as far as the limits allow."""
    if not shape.has_prompts:
        return [1] * shape.num_tokens
    num_prompts = min(MAX_PROMPTS, limits.num_sequences, shape.num_tokens // 8)
    num_single = min(limits.num_sequences - num_prompts, shape.num_tokens // 2)
    length = min((shape.num_tokens - num_single) // num_prompts, longest)
    return [1] * num_single + [length] * num_prompts
