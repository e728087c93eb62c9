"""The proof's precision step: mixed precision must be right, quick and near to full precision.

Failing it fails no candidate. The CPU kernels step down to the next instruction, and at last to
fp32 activations.
"""

import logging
import math
import timeit
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch

from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.native.weights import Weights
from rollserve.distributed.leader import LeaderRunner
from rollserve.engine.runner import CacheGroup, Chunk, Logits
from rollserve.kernels.base import Affine
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.proof.error import divergence, tolerance
from rollserve.proof.kernels import kernel_errors
from rollserve.proof.record import Proof

logger = logging.getLogger(__name__)

MAX_DIVERGENCE = 0.01  # in nats a token: about twice what llama.cpp's q8_0 loses
# A tie goes to the first, so that a noisy timing does not change a replacement worker's choice.
_MAX_SLOWDOWN = 1.15
_NUM_TOKENS = 48


def choose_mixed_kernels(
    proof: Proof, spec: ModelSpec, weights: Weights, *others: Weights
) -> str | None:
    """Returns the first instruction set whose mixed precision is right, and as fast as the next.

    It must be right for the `others` too, which stand for a draft model's weights.
    """
    by_instruction: dict[str, CpuOps] = {}
    for name in instruction_sets():
        ops = CpuOps(name, num_threads=1)  # which is the steadiest to time
        ops.mixed_precision = True
        if instruction := ops.mixed_instruction(weights.dtype, weights.product_bits):
            by_instruction.setdefault(instruction, ops)
    full = "full precision", CpuOps(instruction_sets()[0], num_threads=1)
    for (instruction, ops), (rival, its_ops) in pairwise([*by_instruction.items(), full]):
        try:
            error = max(e for each in (weights, *others) for _, e in kernel_errors(spec, ops, each))
        except Exception:
            logger.exception("The ops on %s raised", instruction)
            error = math.inf
        detail = f"the ops on {instruction} against their reference ops"
        if not proof.check(error, tolerance(torch.bfloat16), detail):
            continue
        slowdown = _time_ratio(_product(ops, weights), _product(its_ops, weights))
        if proof.check(slowdown, _MAX_SLOWDOWN, f"the time on {instruction} over that on {rival}"):
            return ops.name
    return None


def prove_divergence(
    proof: Proof, runner: NativeRunner | LeaderRunner, token_ids: Sequence[int]
) -> bool:
    """Turns mixed precision on, unless the whole model's probabilities then move too far."""
    token_ids = token_ids[:_NUM_TOKENS]
    num_blocks = _NUM_TOKENS // runner.block_size

    def logits(is_mixed: bool) -> Logits:
        runner.set_mixed_precision(is_mixed)
        runner.allocate([CacheGroup(num_blocks, kind) for kind in runner.bytes_per_block])
        tables, count = [list(range(num_blocks))] * len(runner.cache_groups), len(token_ids)
        chunk = Chunk("", token_ids, 0, count, tables, samples=True, num_scored=count - 1)
        return runner.run([chunk]).copy()

    error = divergence(logits(is_mixed=True), logits(is_mixed=False))
    detail = "the KL divergence of mixed from full precision"
    runner.set_mixed_precision(is_close := proof.check(error, MAX_DIVERGENCE, detail))
    return is_close


def _product(ops: CpuOps, weights: Weights) -> Callable[[], object]:
    """Returns a function that runs one linear layer on a prefill's worth of rows."""
    linear = ops.linear(
        Affine(torch.ones(256, 2048, dtype=weights.dtype)), bits=weights.product_bits
    )
    x = ops.rows(torch.ones(96, 2048))
    return lambda: ops.tensor(linear(x))


def _time_ratio(first: Callable[[], object], second: Callable[[], object]) -> float:
    """Compares their best times. They alternate, so that a busy spell falls on both."""
    rounds = [(timeit.timeit(first, number=1), timeit.timeit(second, number=1)) for _ in range(20)]
    best_first, best_second = map(min, zip(*rounds, strict=True))
    return float(best_first / best_second)
