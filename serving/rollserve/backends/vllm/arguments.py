"""Gives our settings vLLM's names. Those that the user left out keep the defaults of its server."""

import json
import secrets
from pathlib import Path
from typing import Any

from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.platforms import current_platform

from rollserve.artifacts.fetch import fetch_draft_model
from rollserve.config.settings import MAX_GPU_UTILIZATION, Settings
from rollserve.config.speculation import Speculation
from rollserve.weights.checkpoint import Checkpoint

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_NAMES = {
    "max_rolling_batch_size": "max_num_seqs",
    "max_rolling_batch_prefill_tokens": "max_num_batched_tokens",
    "kv_cache_memory_bytes": "kv_cache_memory_bytes",
    "enable_prefix_caching": "enable_prefix_caching",
    "enforce_eager": "enforce_eager",
    "trust_remote_code": "trust_remote_code",
    "pipeline_parallel_degree": "pipeline_parallel_size",
}
_LONGEST_THAT_FITS = -1
_DEFAULT_DRAFT_LENGTH = 5  # LMI's


def engine_arguments(settings: Settings, checkpoint: Checkpoint, model_dir: Path) -> dict[str, Any]:
    """Returns the arguments for a checkpoint, but for those of tensor parallelism and adapters."""
    given = settings.model_fields_set
    arguments = {
        theirs: getattr(settings, ours) for ours, theirs in _NAMES.items() if ours in given
    }
    arguments |= {
        "model": str(checkpoint.folder),
        "dtype": _DTYPES.get(settings.dtype, "auto"),
        "max_model_len": settings.max_model_len or _LONGEST_THAT_FITS,
        "speculative_config": _speculative_config(settings, model_dir),
        "generation_config": "vllm",  # the checkpoint's defaults are in our requests already
        "scheduling_policy": "priority",  # by which requests share its queue fairly
        "seed": secrets.randbits(31),  # or every worker would sample the same replies
        "use_tqdm_on_load": False,
    }
    if "gpu_memory_utilization" in given:
        share = min(settings.gpu_memory_utilization, MAX_GPU_UTILIZATION)
        arguments["gpu_memory_utilization"] = share
    # vLLM finds a quantised checkpoint's format by itself, and with it the fastest kernels.
    if settings.quantize in QUANTIZATION_METHODS and not (settings.bits or checkpoint.quantized_by):
        arguments["quantization"] = settings.quantize
    if checkpoint.has_image_processor and settings.max_images:
        limits = json.loads(settings.limit_mm_per_prompt)
        arguments |= {
            "limit_mm_per_prompt": {"image": settings.max_images}
            | limits
            | {"video": 0, "audio": 0},
            "mm_processor_kwargs": json.loads(settings.mm_processor_kwargs) or None,
            "mm_processor_cache_gb": 0,  # with which a request that is sent twice could miss
        }
    elif checkpoint.takes_images and not settings.lora:  # an adapter may have the tower's weights
        arguments["language_model_only"] = True
    return arguments


def merged(ours: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Puts the arguments that the user gave by vLLM's names over ours."""
    arguments = ours | given
    if not can_speculate():
        prefixes = "speculative_", "spec_"
        return {name: value for name, value in arguments.items() if not name.startswith(prefixes)}
    speculation = (ours["speculative_config"] or {}) | (given.get("speculative_config") or {})
    return arguments | {"speculative_config": speculation or None}


def can_speculate() -> bool:
    """Not on a CPU, where vLLM samples drafts with an uninitialised temperature and top-k."""
    return not current_platform.is_cpu()


def _speculative_config(settings: Settings, model_dir: Path) -> dict[str, Any] | None:
    """Returns the user's own object, with what LMI's settings say put over it."""
    wanted, config = Speculation.of(settings), json.loads(settings.speculative_config or "{}")
    if wanted.length == 0 or not (config or wanted.length or wanted.draft_model):
        return None
    if wanted.draft_model:
        config["model"] = str(fetch_draft_model(wanted.draft_model, wanted.revision, model_dir))
        config.setdefault("num_speculative_tokens", _DEFAULT_DRAFT_LENGTH)
    if wanted.length:
        config["num_speculative_tokens"] = wanted.length
    if "model" not in config:
        config.setdefault("method", "ngram")
    if tp_size := settings.others.get("draft_model_tp_size"):
        config["draft_tensor_parallel_size"] = tp_size
    return dict(config)
