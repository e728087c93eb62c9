"""Defaults that depend on the GPU. The ones in Settings suit a CPU."""

from collections.abc import Mapping
from typing import Any

import torch

from rollserve.backends.native.families import spec_of
from rollserve.backends.native.spec import ModelSpec
from rollserve.config.settings import GPU_STEP, LARGE_CARD, LARGE_GPU_STEP, Settings
from rollserve.errors import UnsupportedModelError
from rollserve.loading import memory
from rollserve.weights.checkpoint import Checkpoint

# Of a replica's memory, the most for the weights and one full context. Batching needs the rest.
_MAX_OCCUPIED = 0.8


def with_checkpoint_dtype(settings: Settings, config: Mapping[str, Any]) -> Settings:
    """Serves an fp16 checkpoint in fp16, since bf16 would round three bits of each weight away."""
    is_fp16 = (config.get("dtype") or config.get("torch_dtype")) == "float16"
    overflows = str(config.get("model_type")).startswith("gemma")  # which was trained in bf16
    if settings.dtype == "auto" and is_fp16 and not overflows:
        return settings.model_copy(update={"dtype": "fp16"})
    return settings


def with_step_sizes(settings: Settings, device: torch.device) -> Settings:
    """Sizes the batch and a step's tokens for the native backend's kernels, unless they are set."""
    sizes = LARGE_GPU_STEP if memory.card_memory(device) >= LARGE_CARD else GPU_STEP
    keys = "max_rolling_batch_size", "max_rolling_batch_prefill_tokens"
    pairs = zip(keys, sizes, strict=True)
    return settings.model_copy(
        update={k: n for k, n in pairs if k not in settings.model_fields_set}
    )


def fewest_gpus(
    spec: ModelSpec, weight_bytes: int, max_model_len: int, itemsize: int, card_bytes: float
) -> list[int]:
    """Returns the numbers of ranks, in order, up to the first on which the model fits."""
    layers = [branch.layer for block in spec.blocks for branch in block.branches]
    sizes = []
    for size in spec.tp_sizes:
        sizes.append(size)
        context = itemsize * sum(layer.cached_values(max_model_len, size) for layer in layers)
        if weight_bytes / size + context <= _MAX_OCCUPIED * card_bytes:
            break
    return sizes


def vllm_tp_sizes(checkpoint: Checkpoint, settings: Settings, device: torch.device) -> list[int]:
    """Returns the numbers of ranks that suit a model's heads, up to the first on which it fits.

    The size of a context is known only for the native families, so any other may take every GPU.
    """
    config = checkpoint.config.get("text_config") or checkpoint.config
    heads = config.get("num_attention_heads") or config.get("n_head") or config.get("n_heads") or 1
    kv_heads = config.get("num_key_value_heads") or heads
    sizes = [
        size
        for size in range(1, heads + 1)
        if heads % size == 0 and (kv_heads % size == 0 or size % kv_heads == 0)
    ]
    try:
        spec = spec_of(checkpoint.config)
    except UnsupportedModelError:
        return sizes
    if device.type != "cuda" or settings.takes_all_gpus:
        return sizes
    weight_bytes = sum(file.stat().st_size for file in checkpoint.files)
    budget = memory.gpu_budget(settings, device) * settings.pipeline_parallel_degree
    length = settings.max_model_len or spec.max_positions
    return fewest_gpus(spec, weight_bytes, length, 4 if settings.dtype == "fp32" else 2, budget)
