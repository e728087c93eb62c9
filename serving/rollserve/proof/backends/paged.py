"""Proves transformers' class on our paged attention.

Only the class knows whether tokens meet anywhere but in attention, as in a convolution or a
recurrent layer. So a difference from its uncached passes declines the candidate, and is no failure.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import transformers

from rollserve.backends.transformers.forward import Forward
from rollserve.backends.transformers.paged_attention import paged_unless_it_raises
from rollserve.backends.transformers.paged_runner import PagedRunner
from rollserve.engine.runner import CacheGroup, Chunk, Logits
from rollserve.errors import UnsupportedModelError, describe, is_fatal
from rollserve.kernels.base import AttentionParams, Batch, Ops, Span
from rollserve.kernels.torch_ops import TorchOps
from rollserve.proof.batching import prove_batching
from rollserve.proof.error import relative_error, tolerance
from rollserve.proof.probes import Probe, run_probes, uncached_logits
from rollserve.proof.record import Proof

_LIMIT = tolerance(torch.float32)
_NUM_BLOCKS = 8  # which hold all the probes at once


def prove_paged(
    proof: Proof, forward: Forward, ops: Ops, probes: Sequence[Probe], max_model_len: int
) -> PagedRunner:
    """Returns the runner, which needs a larger cache. If this raises, the model is as it was."""
    with proof.step("reference"):
        if forward.encoder_decoder:
            raise UnsupportedModelError("it has an encoder")
        if forward.long_rope_after and forward.long_rope_after < max_model_len:
            raise UnsupportedModelError("it chooses LongRoPE's factors for a whole batch")
        expected = [uncached_logits(forward, probe) for probe in probes]
    with paged_unless_it_raises(forward.model):
        with proof.step("reference"), _declining_on_error():
            runner = PagedRunner(forward, ops, max_model_len, probes[0].prompt[-1])
        with proof.step("kernels"):
            error = _attention_error(runner.layers.params, ops)
            proof.require(error, _LIMIT, "attention against its reference op in plain torch")
        with proof.step("reference"), _declining_on_error():
            runner.allocate([CacheGroup(_NUM_BLOCKS, kind) for kind in runner.bytes_per_block])
            alone = [run_probes(runner, [probe])[0] for probe in probes]
            error = max(map(relative_error, alone, expected))
            if error > _LIMIT:
                raise UnsupportedModelError(
                    "it has a state outside its attention, or counts positions in its own way"
                )
            _require_given_positions(runner, forward, probes[0], max_model_len)
            name = type(forward.model).__name__
            proof.require(error, _LIMIT, f"{name} token by token against uncached passes")
        with proof.step("batching"):
            prove_batching(proof, runner, probes, alone, _LIMIT)
    return runner


@contextmanager
def _declining_on_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_fatal(error) or isinstance(error, UnsupportedModelError):
            raise
        raise UnsupportedModelError(f"on paged attention it raises {describe(error)}") from None


def _require_given_positions(
    runner: PagedRunner, forward: Forward, probe: Probe, max_model_len: int
) -> None:
    """Declines a model that reads its cache's length, even if only a long one changes anything.

    Llama 4 does so for its attention's temperature, which no probe is long enough to show.
    """

    class LongCache(transformers.DynamicCache):  # type: ignore[misc]
        def get_seq_length(self, *_: Any, **__: Any) -> int:
            return max_model_len - len(tokens)

        def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
            return keys, values

    tokens, tables = probe.prompt[:2], [[0]] * len(runner.cache_groups)
    plan = [Chunk("", tokens, 0, len(tokens), tables, samples=True)]
    plain: Logits = runner.run_pass(plan).copy()
    if not (runner.run_pass(plan, LongCache(config=forward.model.config)) == plain).all():
        raise UnsupportedModelError("it takes positions from its cache")


def _attention_error(layers: Sequence[AttentionParams], ops: Ops) -> float:
    """Compares the kernel with its reference op, for each shape, on a prompt and then a step."""
    steps = [[Span(0, 18, [3, 1]), Span(0, 5, [0])], [Span(18, 19, [3, 1]), Span(5, 21, [0, 2])]]
    distinct = {replace(params, sinks=None, scale=1): params for params in layers}
    errors, generator = [], torch.Generator().manual_seed(0)
    for params in distinct.values():
        params = replace(params, window=params.window and 8, scale=params.head_dim**-0.5)
        pairs = [(each, each.attention(params)) for each in (ops, TorchOps(ops.device))]
        for _, op in pairs:
            op.allocate(4)
        for batch in (Batch.of(spans, ops.device) for spans in steps):
            width = (params.num_heads + 2 * params.num_kv_heads) * params.head_dim
            qkv = torch.randn(len(batch.positions), width, generator=generator)
            ours, theirs = (each.tensor(op(each.rows(qkv.clone()), batch)) for each, op in pairs)
            errors.append(relative_error(ours.numpy(), theirs.numpy()))
    return max(errors)
