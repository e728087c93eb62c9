"""The stages that time streams from a real server, against the card's memory bandwidth."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from rollserve.backends.native.families import spec_of
from rollserve.bench.client import measure
from rollserve.bench.report import summarise
from rollserve.bench.workloads import Workload
from rollserve.gpu_check.models import Figures, Models
from rollserve.gpu_check.server import serving
from rollserve.kernels.quantize import bytes_per_weight
from rollserve.loading import memory
from rollserve.weights.checkpoint import Checkpoint

_CROWD = Workload("256 long streams", 256, 256, (100, 1024), (100, 1024), temperature=0.6)
_SINGLE = Workload("one stream", 1, 3, (1000, 1000), (256, 256))
_ROUNDS = 3


def throughput(models: Models, backend: str = "native") -> Iterator[Figures]:
    """Times nano-vllm's workload on Qwen3-0.6B's shape, and then short streams in three crowds."""
    folder, bandwidth = models.save("small"), _bandwidth(models)
    torch.cuda.empty_cache()
    crowd = _sized(_CROWD, models)
    limit = _limit(folder, crowd, bandwidth)
    with serving(folder, backend) as server:
        rates = [round(measure(server.url, crowd).tokens_per_second) for _ in range(_ROUNDS)]
        yield {
            "bandwidth_gb_s": round(bandwidth / 1e9),
            crowd.name: {"tok_s": rates, "limit": round(limit)},
        }
        for clients in (1, 32, 256):
            greedy = Workload(f"{clients} greedy", clients, clients, (128, 128), (256, 256))
            sampled = replace(greedy, name=f"{clients} top-p", temperature=0.7, top_p=0.9)
            for workload in (greedy, sampled):
                result = measure(server.url, _sized(workload, models))
                yield {workload.name: round(result.tokens_per_second)}


def one_stream(models: Models) -> Iterator[Figures]:
    """Times the tokens after the first, on Llama-3.1-8B's shape, in 16 bits and in int8."""
    if not models.is_rehearsal and memory.card_memory(models.device) < 20 << 30:
        yield {"skipped": "The model needs a card of 20 GiB."}
        return
    folder, bandwidth, single = models.save("large"), _bandwidth(models), _sized(_SINGLE, models)
    torch.cuda.empty_cache()
    yield {"bandwidth_gb_s": round(bandwidth / 1e9)}
    for quantize, weight_bytes in (("none", 2), ("int8", bytes_per_weight(8))):
        with serving(folder, quantize=quantize) as server:
            found = summarise(measure(server.url, single))
        rate = 1000 / found["per_token_ms"]["p50"]
        limit = _limit(folder, replace(single, requests=1), bandwidth, weight_bytes)
        yield {
            "16 bits" if quantize == "none" else quantize: {
                "tok_s": round(rate, 1),
                "limit": round(limit, 1),
                "first_token_ms": round(found["first_token_ms"]["p50"]),
            }
        }


def _sized(workload: Workload, models: Models) -> Workload:
    if not models.is_rehearsal:
        return workload
    count = min(workload.clients, 2)
    return replace(
        workload, clients=count, requests=count, prompt_tokens=(9, 9), output_tokens=(4, 4)
    )


def _bandwidth(models: Models) -> float:
    """Returns the bytes a second of a copy, counting both ways, or of a sum if that is faster."""
    source = torch.rand(2**20 if models.is_rehearsal else 2**29, device=models.device)
    target, rates = torch.empty_like(source), []
    passes_of: dict[Callable[[], Tensor], int] = {lambda: target.copy_(source)[0]: 2, source.sum: 1}
    for function, passes in passes_of.items():
        times = []
        for _ in range(5):
            began = time.perf_counter()
            float([function() for _ in range(20)][-1])  # which waits for the device
            times.append((time.perf_counter() - began) / 20)
        rates.append(passes * source.nbytes / median(times))
    return max(rates)


def _limit(folder: Path, workload: Workload, bandwidth: float, weight_bytes: float = 2) -> float:
    """Returns the output tokens a second if steps only read the weights and the KV cache once.

    All the requests are taken to run together. Their prompts cost nothing.
    """
    checkpoint = Checkpoint(folder)
    spec, lengths = spec_of(checkpoint.config), workload.lengths()
    unread = 0 if spec.head.tied else spec.vocab_size * spec.hidden_size  # the embedding
    weights = (checkpoint.num_parameters - unread) * weight_bytes * max(n for _, n in lengths)
    layers = [branch.layer for block in spec.blocks for branch in block.branches]
    per_token = 2 * sum(layer.cached_values(1, tp_size=1) for layer in layers)
    cache = per_token * sum(n * (prompt + n / 2) for prompt, n in lengths)
    return bandwidth * sum(n for _, n in lengths) / (weights + cache)
