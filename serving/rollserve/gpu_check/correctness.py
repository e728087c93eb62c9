"""The stages that run the engine or a kernel in their own process, and compare its numbers."""

import gc
import random
import time
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import torch
import transformers

from rollserve.backends.native.runner import NativeRunner
from rollserve.config.settings import Settings
from rollserve.dispatch.start import RunningModel, prepare_process, start_generation
from rollserve.engine.types import Request, SamplingParams, TokenEvent
from rollserve.gpu_check.models import Figures, Models, require
from rollserve.kernels.base import BLOCK_SIZE, AttentionParams, Batch, Span
from rollserve.loading.hardware import Hardware
from rollserve.loading.model import resolve_model
from rollserve.proof.error import relative_error, tolerance

# A wrong position or a stale cache is out by whole nats. Rounding gives a few hundredths.
_MAX_LOGPROB_ERROR = 0.2


def start(models: Models) -> Iterator[Figures]:
    """Starts a model, and checks that its graphs outlive whatever the allocator gives back."""
    folder = models.save("small")
    running, figures = _start(folder)
    yield figures
    gc.collect()
    torch.cuda.empty_cache()
    litter = [torch.full((2**size,), torch.nan, device=models.device) for size in range(8, 26)]
    yield _compare(running, folder, models)
    del litter


def matches_transformers(models: Models, shape: str, **properties: str) -> Iterator[Figures]:
    folder = models.save(shape)
    running, figures = _start(folder, **properties)
    yield figures
    yield _compare(running, folder, models)


def long_context(models: Models) -> Iterator[Figures]:
    """Attends over 32,000 tokens, in the last blocks of a cache that has over 2**31 numbers."""
    hardware = Hardware.detect(Settings())
    ops = hardware.ops(hardware.tuned or "torch")
    length, num_blocks, step = (320, 64, 80) if models.is_rehearsal else (32_000, 70_000, 8000)
    heads, kv_heads, dim = 32, 8, 128
    attend = ops.attention(AttentionParams(heads, kv_heads, dim, dim**-0.5))
    attend.allocate(num_blocks)
    table = random.Random(0).sample(
        range(num_blocks)[-length // BLOCK_SIZE :], length // BLOCK_SIZE
    )
    torch.manual_seed(0)
    qkv = torch.randn(length, heads + 2 * kv_heads, dim, device=ops.device).to(ops.dtype)
    queries, keys, values = qkv.float().split([heads, kv_heads, kv_heads], 1)
    errors, bounds = [], [*range(0, length, step), length - 1, length]
    for begin, end in pairwise(bounds):
        rows = ops.rows(qkv[begin:end].flatten(1).clone())
        ours = ops.tensor(attend(rows, Batch.of([Span(begin, end, table)], ops.device)))[-1]
        scores = torch.einsum("hgd,khd->hgk", queries[end - 1].view(kv_heads, -1, dim), keys[:end])
        expected = torch.einsum("hgk,khd->hgd", (scores * dim**-0.5).softmax(-1), values[:end])
        errors.append(
            relative_error(*(x.float().view(1, -1).cpu().numpy() for x in (ours, expected)))
        )
    yield {"kernels": ops.name, "tokens": length, "error": round(max(errors), 5)}
    require(max(errors) <= tolerance(ops.dtype), "Attention over a long context is wrong.")


def _start(folder: Path, **properties: str) -> tuple[RunningModel, Figures]:
    """Starts the native backend, and requires that its fastest candidate is what serves."""
    began = time.monotonic()
    limits = {"tensor_parallel_degree": 1, "kv_cache_memory_bytes": "2GiB"}
    settings = Settings.parse(
        {"rolling_batch": "native", "fallback": False, **limits, **properties}
    )
    prepare_process(settings)
    running = start_generation(resolve_model(folder, settings))
    report, runner = running.report, running.runner
    assert isinstance(runner, NativeRunner)
    if torch.cuda.is_available():
        require(runner.graphs, f"{report.rungs[-1].name} serves, with no CUDA graphs.")
    checks = {check.detail: check.error for check in report.rungs[-1].checks}
    return running, {"ready_seconds": round(time.monotonic() - began, 1), "proof": checks}


def _compare(running: RunningModel, folder: Path, models: Models) -> Figures:
    """Generates a batch of replies, and compares their log-probabilities with transformers'."""
    rng, vocabulary = random.Random(0), range(running.model_info.vocab_size)
    requests = [
        Request(
            rng.choices(vocabulary, k=rng.randint(1, 300)),
            rng.randint(1, 40),
            SamplingParams(temperature=index % 2, top_p=0.9, seed=index),
            logprobs=True,
        )
        for index in range(4 if models.is_rehearsal else 48)
    ]
    replies = [list(each) for each in [running.engine.submit(request) for request in requests]]
    running.engine.close()
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    ).to(models.device)

    @torch.no_grad()
    def error(prompt: Sequence[int], reply: list[TokenEvent]) -> float:
        tokens = torch.tensor([*prompt, *(event.token_id for event in reply)], device=models.device)
        logits = oracle(tokens[None, :-1], use_cache=False).logits[0, len(prompt) - 1 :]
        expected = logits.log_softmax(1).gather(1, tokens[len(prompt) :, None])[:, 0].cpu()
        return float((torch.tensor([event.logprob for event in reply]) - expected).abs().max())

    worst = float(torch.tensor(list(map(error, [r.prompt for r in requests], replies))).max())
    require(worst <= _MAX_LOGPROB_ERROR, f"A log-probability is {worst:.2g} from transformers'.")
    return {"tokens_compared": sum(map(len, replies)), "logprob_error": round(worst, 4)}
