"""Every family cut for each tp_size that it allows, with threads standing in for the ranks."""

import threading

import numpy as np
import pytest
import torch

from rollserve.backends.native.families import spec_of
from rollserve.backends.native.model import Model
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.shard import Shard
from rollserve.backends.native.weights import Weights
from rollserve.engine.runner import Chunk
from rollserve.kernels.torch_ops import TorchOps
from rollserve.weights.checkpoint import Checkpoint
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.server import PATIENCE, at_once
from tests.support.stepping import allocate, greedy, make_ops, native_runner, random_prompts
from tests.support.variants import VARIANTS


class InThreads:
    block_size = 16

    def __init__(self, folder, tp_size):
        checkpoint, parts = Checkpoint(folder), [None] * tp_size
        spec, meeting = spec_of(checkpoint.config), threading.Barrier(tp_size, timeout=PATIENCE)

        def runner(rank):
            def all_reduce(tensor):
                parts[rank] = tensor.clone()
                meeting.wait()
                tensor.copy_(sum(parts))
                meeting.wait()

            weights = Weights(checkpoint, spec, shard=Shard(rank, tp_size, all_reduce))
            runner = NativeRunner(Model(spec, weights, make_ops("torch"), 256))
            allocate(runner)
            return runner

        self.ranks, self._meeting = list(map(runner, range(tp_size))), meeting
        self.cache_groups = self.ranks[0].cache_groups
        self.long_rope_after = self.ranks[0].long_rope_after

    def run(self, plan):
        def run(rank):
            try:
                return rank.run(plan)
            except Exception:
                self._meeting.abort()
                raise

        return at_once(run, self.ranks)[0]


PROMPTS = random_prompts([21, 3], tiny.VOCAB_SIZE)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if not name.startswith("rope")])
def test_the_ranks_add_up_to_the_whole(variant, tmp_path):
    folder = tiny.save(variant, tmp_path)
    expected = greedy(native_runner(folder, make_ops()), PROMPTS, 2, budget=16).logits
    _, *tp_sizes = spec_of(Checkpoint(folder).config).tp_sizes
    assert tp_sizes
    for tp_size in {tp_sizes[0], tp_sizes[-1]}:
        logits = greedy(InThreads(folder, tp_size), PROMPTS, 2, budget=16).logits
        np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("variant", ["llama", "phi3", "bloom"])
def test_an_adapter_is_cut_as_its_model_is(variant, tmp_path):
    oracle = save_adapter(folder := tiny.save(variant, tmp_path / "base"), tmp_path)
    group = InThreads(folder, 2)
    loras = [rank.load_adapter(tmp_path) for rank in group.ranks]
    logits = greedy(group, PROMPTS[:1], 1, adapters=[loras[0].digest]).logits[0]
    np.testing.assert_allclose(logits, oracle.logits(PROMPTS[0])[-1:], rtol=1e-4, atol=2e-4)


def test_a_follower_runs_in_bf16(tiny_llama):
    checkpoint, ops = Checkpoint(tiny_llama), TorchOps(torch.device("cpu"), torch.bfloat16)
    spec = spec_of(checkpoint.config)
    weights = Weights(checkpoint, spec, shard=Shard(1, 2, lambda tensor: None))
    allocate(runner := NativeRunner(Model(spec, weights, ops, 256)))
    assert len(runner.run([Chunk("", [1, 2, 3], 0, 3, [[0]], True)])) == 0
