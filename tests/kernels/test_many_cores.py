"""The kernels on more threads than this machine has cores, and on more than one NUMA node."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from rollserve.engine.runner import Chunk
from rollserve.kernels.base import BLOCK_SIZE, Affine, AttentionParams, Batch, Span
from rollserve.kernels.cpu import instruction_sets, numa
from rollserve.kernels.cpu import ops as cpu_ops
from tests.support import tiny
from tests.support.server import wait_for
from tests.support.stepping import greedy, make_ops, native_runner, random_prompts

CPU = torch.device("cpu")
# Llama 3.1 8B's outputs, but for the head's 128,256, of which an eighth is enough here.
WIDTHS = {"qkv": 6144, "o and down": 4096, "gate and up": 2 * 14336, "head": 16_032}


@pytest.fixture(autouse=True)
def _fewer_threads_afterwards():
    yield
    for name in instruction_sets():
        make_ops(name)


def job_counts(ops, call):
    ops.kernels.count_jobs(True)
    ops.tensor(call())
    return ops.kernels.count_jobs(False)


@pytest.mark.parametrize("name", instruction_sets())
@pytest.mark.parametrize("bits", [None, 8, 4])
def test_every_product_of_an_8b_decode_step_has_work_for_64_threads(name, bits):
    ops = make_ops(name, 64, mixed=True)
    for width in WIDTHS.values():  # the jobs divide the outputs, so the depth may be small
        linear = ops.linear(Affine(torch.ones(width, 64, dtype=torch.bfloat16)), bits=bits)
        for rows in (1, 2, 16):
            x = ops.rows(torch.ones(rows, 64))
            count = job_counts(ops, lambda: linear(x))[-1]  # noqa: B023
            assert count >= 64
            assert count / (64 * -(-count // 64)) > 0.85  # the share of the time that all are busy


@pytest.mark.parametrize("name", instruction_sets())
@pytest.mark.parametrize(("sequences", "length"), [(1, 512), (1, 4096), (2, 100), (16, 100)])
def test_so_has_its_attention(name, sequences, length):
    ops, blocks = make_ops(name, 64, mixed=True), range(-(-length // BLOCK_SIZE))
    attention = ops.attention(AttentionParams(32, 8, 128, 1.0))
    attention.allocate(len(blocks))
    batch = Batch.of([Span(length - 1, length, list(blocks))] * sequences, CPU)
    qkv = ops.rows(torch.zeros(sequences, 48 * 128))
    assert max(job_counts(ops, lambda: attention(qkv, batch))) >= 64


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_32_threads_give_the_logits_of_one(tmp_path, bits):
    folder, prompts = tiny.save("llama", tmp_path), random_prompts([3, 200, 17], tiny.VOCAB_SIZE)

    def logits(threads):
        runner = native_runner(folder, make_ops(None, threads, mixed=True), torch.bfloat16, bits)
        return np.stack(greedy(runner, prompts, 5, every=2, budget=70).logits)

    np.testing.assert_array_equal(logits(32), logits(1))


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="it takes two CPUs to make two nodes")
def test_weights_are_first_touched_on_the_node_whose_threads_read_them(tmp_path, monkeypatch):
    allowed = os.sched_getaffinity(0)
    first, second = sorted(allowed)[:2]
    for folder in (f"node0/cpu{first}", f"node1/cpu{second}", "node1/cpulist", "node2/cpu99999"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.setattr(numa, "NODES", tmp_path)
    assert cpu_ops.cpus_by_node() == [[first], [second]]

    others = set(Path("/proc/self/task").iterdir())
    ops, moves, move = make_ops(threads=4), [], os.sched_setaffinity
    monkeypatch.setattr(os, "sched_setaffinity", lambda *to: moves.append(set(to[1])) or move(*to))
    linear = ops.linear(Affine(torch.ones(4096, 64)))
    assert moves == [{first}, {second}, allowed]
    assert ops.tensor(linear(ops.rows(torch.ones(1, 64)))).unique().tolist() == [64]

    def helpers_cpus():
        new = sorted(int(task.name) for task in set(Path("/proc/self/task").iterdir()) - others)
        return [os.sched_getaffinity(thread) for thread in new[:3]]

    wait_for(lambda: helpers_cpus() == [{first}, {second}, {second}])


def test_a_step_wakes_none_of_torchs_threads(tmp_path):
    """They would spin against the kernels' own. GPT-2's positions are added by torch."""
    runner = native_runner(tiny.save("gpt2", tmp_path), make_ops())
    plan = [Chunk(str(i), [5] * 16, 0, 16, [[i]], samples=True) for i in range(128)]

    def count_new_threads():
        torch.set_num_threads(2)
        before = psutil.Process().num_threads()
        runner.run(plan)
        assert torch.get_num_threads() == 2
        return psutil.Process().num_threads() - before

    threads = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(1) as pool:  # each thread has a team of its own
            assert pool.submit(count_new_threads).result() <= 0
    finally:
        torch.set_num_threads(threads)
