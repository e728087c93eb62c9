"""Every native family against transformers, and against itself in any company."""

from unittest import mock

import numpy as np
import pytest
import torch

from rollserve.backends.native.lora import LoraBatch
from rollserve.engine.runner import Chunk, PagedCache
from rollserve.kernels.base import Batch, Span
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.torch_ops import TorchOps
from tests.support import tiny
from tests.support.stepping import (
    assert_matches_oracle,
    greedy,
    make_ops,
    native_runner,
    random_prompts,
)


@pytest.fixture(params=tiny.VARIANTS, scope="module")
def folder(request, tmp_path_factory):
    return tiny.save(request.param, tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("kernels", ["torch", *instruction_sets()])
def test_logits_match_transformers(folder, kernels):
    prompts = random_prompts([1, 17, 90], tiny.VOCAB_SIZE)
    runner = native_runner(folder, make_ops(kernels))
    assert_matches_oracle(runner, tiny.Oracle(folder), prompts, every=1, budget=40)


@pytest.mark.parametrize("kernels", instruction_sets())
def test_logits_are_bit_identical_in_any_company(folder, kernels):
    (shared,) = random_prompts([37], tiny.VOCAB_SIZE, seed=1)
    prompts = random_prompts(range(1, 80, 5), tiny.VOCAB_SIZE)
    prompts[1::2] = [shared + prompt for prompt in prompts[1::2]]
    runner = native_runner(folder, make_ops(kernels, threads=1))
    alone = [greedy(runner, [prompt], 20).logits[0] for prompt in prompts]

    make_ops(kernels, threads=3)
    has_full_attention = any(kind == PagedCache() for _, kind in runner.cache_groups)
    traces = {
        "staggered": greedy(runner, prompts, 20, every=1),
        "chunks of 3": greedy(runner, prompts, 20, budget=3),
        "chunks of 29": greedy(runner, prompts, 20, budget=29),
        "prefix": greedy(runner, prompts, 20, every=2, caching=True),
        "prefix in one step": greedy(runner, prompts, 20, caching=True),
        # A window holds few blocks, so it takes a smaller cache to run out of them.
        "preempted": greedy(runner, prompts, 20, num_blocks=14 if has_full_attention else 9),
        "all at once": greedy(runner, prompts, 20, every=1, budget=21, num_blocks=12, caching=True),
    }
    assert traces["staggered"].largest_batch == 16
    assert traces["prefix"].first_starts.count(32) == 7
    assert traces["preempted"].num_recomputed > 0
    for name, trace in traces.items():
        for actual, expected in zip(trace.logits, alone, strict=True):
            np.testing.assert_array_equal(actual.view("u4"), expected.view("u4"), name)


def test_rejected_drafts_leave_no_trace(folder):
    runner, (tokens,) = native_runner(folder, make_ops()), random_prompts([40], tiny.VOCAB_SIZE)
    tables = [range(4)] * len(runner.cache_groups)
    expected = runner.run([Chunk("", tokens, 0, 40, tables, True, num_scored=39)]).copy()
    runner.run([Chunk("", tokens[:9], 0, 9, tables, True)])
    start = 9
    for num_right, num_wrong in [(0, 3), (2, 4), (15, 0), (0, 0), (1, 14), (0, 0)]:
        end = start + 1 + num_right
        ids, num_drafted = tokens[start:end] + [7] * num_wrong, num_right + num_wrong
        logits = runner.run([Chunk("", ids, start, 9, tables, True, num_drafted)])
        np.testing.assert_array_equal(logits[: end - start], expected[start:end])
        start = end


def test_the_plain_ops_keep_to_their_device(folder):
    """Any tensor left on the CPU, or any look at a value, is an error on the meta device."""
    meta = torch.device("meta")
    model = native_runner(folder, TorchOps(meta, torch.bfloat16))._model
    if any(layer.lacks_on_gpu for layer in model.spec.layer_kinds):
        pytest.skip("it runs only on a CPU")
    ids, rows = (torch.zeros(size, dtype=torch.int32, device=meta) for size in (21, 2))
    batch = Batch.of([Span(0, 20, [0, 1]), Span(3, 4, [2])], meta)
    logits = model(ids, dict.fromkeys(model.caches, batch), LoraBatch([], model.ops), rows)
    assert (logits.device, logits.dtype) == (meta, torch.float32)
    assert logits.shape == (2, tiny.VOCAB_SIZE)


def test_a_step_that_fails_halfway_leaves_nothing_queued(tiny_llama):
    runner = native_runner(tiny_llama, make_ops())
    ours, theirs = random_prompts([9, 9], tiny.VOCAB_SIZE)
    runner.run([Chunk("ours", ours[:8], 0, 9, [[1]], False)])
    last = [Chunk("ours", ours[8:], 8, 9, [[1]], True)]
    expected = runner.run(last).copy()
    with (
        mock.patch.object(runner._model.head, "linear", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        runner.run([Chunk("theirs", theirs, 0, 9, [[1]], True)])  # which would overwrite our block
    np.testing.assert_array_equal(runner.run(last), expected)
