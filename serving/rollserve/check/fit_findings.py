"""Words an estimate of a model's fit as the lines of a table."""

from collections.abc import Iterator

from rollserve.check.preflight import Finding
from rollserve.fit.result import Fit
from rollserve.resources import format_bytes


def findings_of(fit: Fit) -> Iterator[Finding]:
    for topic, message in (dict(_figures(fit)) | fit.problems).items():
        yield Finding(topic, "error" if topic in fit.problems else "ok", message)
    yield from (Finding("estimate", "warning", warning) for warning in fit.warnings)


def _figures(fit: Fit) -> Iterator[tuple[str, str]]:
    instance = fit.instance
    hardware = f"{instance.vcpus} vCPUs, {format_bytes(instance.memory)}"
    if instance.gpus:
        hardware += (
            f", {instance.gpus} x {instance.gpu_name} of {format_bytes(instance.gpu_memory)}"
        )
    yield "instance", f"{instance.name}: {hardware}"
    ranks = fit.tensor_parallel_degree * fit.pipeline_parallel_degree
    where = f"on {_count(ranks, 'GPU')}" if instance.gpus else "on the CPU"
    where = f", each {where}" if fit.replicas > 1 else f" {where}"
    yield "ranks", f"{_count(fit.replicas, 'replica')}{where}, with the {fit.backend} backend"
    each = " on each GPU" if instance.gpus > 1 else " for each replica" if fit.replicas > 1 else ""
    if fit.weights:
        usable = format_bytes(fit.usable_memory)
        yield "weights", f"{format_bytes(fit.weights)}{each}, of {usable} usable"
    if fit.kv_cache and fit.kv_cache_per_token:
        yield "KV cache", f"{format_bytes(fit.kv_cache)}{each}, at {_cache_cost(fit)}"
    if fit.max_model_len:
        yield "context", f"{fit.max_model_len:,} tokens"
        counts = ", or ".join(f"{count} x {length:,}" for length, count in fit.sequences.items())
        yield "batch", f"{counts} tokens at once{' in each replica' if fit.replicas > 1 else ''}"
    yield "disk", f"{fit.disk / 1e9:.1f} GB of weights, on {instance.storage}"


def _cache_cost(fit: Fit) -> str:
    cost = f"{(fit.kv_cache_per_token or 0) / 1024:.4g} KiB a token"
    if fit.windowed_per_token:
        cost += f" ({fit.windowed_per_token / 1024:.4g} only within a sliding window)"
    if fit.state_per_sequence:
        cost += f" and {format_bytes(fit.state_per_sequence)} of state a sequence"
    return cost


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
