"""Defaults that depend on the GPU. The ones in Settings suit a CPU."""

from collections.abc import Mapping
from typing import Any

import torch

from rollserve.backends.native.spec import ModelSpec
from rollserve.config.settings import GPU_STEP, LARGE_GPU_STEP, Settings
from rollserve.loading import memory

_LARGE_CARD = 70 << 30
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
    sizes = LARGE_GPU_STEP if memory.card_memory(device) >= _LARGE_CARD else GPU_STEP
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
