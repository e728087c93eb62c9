"""Drives a runner through the real scheduler, step by step, and keeps every row of logits."""

import random
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from rollserve.backends.native.families import spec_of
from rollserve.backends.native.model import Model
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.weights import Weights
from rollserve.engine.client import EngineClient
from rollserve.engine.loop import RollingEngine
from rollserve.engine.runner import CacheGroup
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.tokenizer import Tokenizer
from rollserve.engine.types import ModelInfo
from rollserve.errors import GenerationError
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.torch_ops import TorchOps
from rollserve.proof.probes import Probe, drive_probes
from rollserve.weights.checkpoint import Checkpoint
from tests.support import tiny


def make_ops(name=None, threads=2, mixed=False):
    if name == "torch":
        return TorchOps(torch.device("cpu"), rotates=True)
    ops = CpuOps(name or instruction_sets()[0], threads)
    ops.mixed_precision = mixed
    return ops


def mixed_kernels(bits=None):
    """Returns the instruction sets here that have mixed precision, for those bits or for bf16."""
    return [n for n in instruction_sets() if make_ops(n).mixed_instruction(torch.bfloat16, bits)]


def native_runner(folder, ops, dtype=None, bits=None):
    checkpoint = Checkpoint(folder)
    spec = spec_of(checkpoint.config)
    runner = NativeRunner(Model(spec, Weights(checkpoint, spec, dtype, bits), ops, 256))
    allocate(runner)
    return runner


def allocate(runner, num_blocks=256):
    runner.allocate([CacheGroup(num_blocks, kind) for kind in runner.bytes_per_block])


def random_prompts(lengths, vocab_size, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(2, vocab_size) for _ in range(length)] for length in lengths]


@dataclass
class Trace:
    logits: list  # for each prompt, [new tokens, vocabulary]
    first_starts: list  # above zero after a prefix hit
    num_recomputed: int  # above zero after a preemption
    largest_batch: int


class GreedyProbe(Probe):
    """A probe that decodes its likeliest tokens. Of its `reply`, only the length counts."""

    def next_token(self, rows):
        return int(rows[-1].argmax())


def greedy(
    runner,
    prompts,
    new_tokens,
    *,
    every=0,
    budget=512,
    num_blocks=256,
    caching=False,
    adapters=None,
):
    """Decodes the prompts greedily. Prompt i arrives at step i * every."""
    groups = [group._replace(num_blocks=num_blocks) for group in runner.cache_groups]
    config = SchedulerConfig(groups, runner.block_size, 32, budget, caching, runner.long_rope_after)
    probes = [
        GreedyProbe(prompt, [None] * (new_tokens - 1), i * every, adapters[i] if adapters else b"")
        for i, prompt in enumerate(prompts)
    ]
    starts, computed, batch_sizes = {}, Counter(), []

    def record(plan):
        batch_sizes.append(len(plan))
        for chunk in plan:
            starts.setdefault(chunk.sequence_id, chunk.start)
            computed.update((chunk.sequence_id, p) for p in range(chunk.start, chunk.end))

    logits = drive_probes(runner, Scheduler(config), probes, record)
    recomputed = sum(count - 1 for count in computed.values())
    return Trace(logits, list(starts.values()), recomputed, max(batch_sizes))


def assert_matches_oracle(runner, oracle, prompts, new_tokens=6, atol=2e-4, **scheduling):
    trace = greedy(runner, prompts, new_tokens, **scheduling)
    for prompt, logits in zip(prompts, trace.logits, strict=True):
        expected = oracle.logits(prompt + logits.argmax(1)[:-1].tolist())[len(prompt) - 1 :]
        np.testing.assert_allclose(logits, expected, rtol=1e-4, atol=atol)


def replies(runner, requests, num_blocks, batch_size=6, budget=24, speculator=None):
    """Runs requests on a whole engine, and returns each one's events or its error."""
    model_info = ModelInfo(
        "",
        Tokenizer(tiny.byte_level_tokenizer()),
        tiny.VOCAB_SIZE,
        256,
        frozenset([tiny.EOS]),
        False,
    )
    groups = [group._replace(num_blocks=num_blocks) for group in runner.cache_groups]
    config = SchedulerConfig(groups, 16, batch_size, budget, long_rope_after=runner.long_rope_after)
    scheduler = Scheduler(config)
    client = EngineClient(RollingEngine(runner, scheduler, model_info, speculator), batch_size)

    def reply(generation):
        try:
            return [(e.token_id, e.text, e.finish_reason, len(e.prompt_scores)) for e in generation]
        except GenerationError as error:
            return str(error)

    found = list(map(reply, [client.submit(request) for request in requests]))
    client.close()
    assert (len(scheduler), scheduler.cache.num_free) == (0, num_blocks * len(groups))
    return found
