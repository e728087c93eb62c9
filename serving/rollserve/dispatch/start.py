"""From a model folder and settings to a running engine."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

import torch

from rollserve.backends.checkpoint import Checkpoint
from rollserve.backends.native.decoder import Decoder
from rollserve.backends.native.families import spec_of
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.weights import Weights
from rollserve.config.settings import Settings
from rollserve.dispatch import budget
from rollserve.engine.client import EngineClient
from rollserve.engine.loop import RollingEngine
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.tokenizer import Tokenizer
from rollserve.errors import StartupError, UnsupportedModelError, describe
from rollserve.kernels.base import Ops
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.plain import PlainOps
from rollserve.resources import granted_cores

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Started:
    engine: EngineClient
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]


def start_engine(folder: Path, settings: Settings) -> Started:
    checkpoint = Checkpoint(folder)
    try:
        spec = spec_of(checkpoint.config)
        weights = Weights(checkpoint, spec, _DTYPES.get(settings.dtype))
    except UnsupportedModelError as error:
        raise StartupError(f"Cannot serve the model in {folder}: {error}.") from None
    if settings.rolling_batch not in ("auto", "native", "lmi-dist", "trtllm"):
        logger.warning("option.rolling_batch=%s is served natively", settings.rolling_batch)
    tokenizer = _load_tokenizer(folder, settings)
    ops = _choose_ops(settings)
    budget.require_memory(weights.num_bytes(ops), ops.device)
    max_model_len = budget.context_length(settings, spec.max_positions)
    runner = NativeRunner(Decoder(spec, weights, ops, max_model_len))
    num_blocks, max_model_len = budget.size_cache(
        settings, max_model_len, runner.block_size, runner.bytes_per_block, ops.device
    )
    runner.allocate(num_blocks)
    scheduling = SchedulerConfig(
        num_blocks,
        runner.block_size,
        settings.max_rolling_batch_size,
        settings.max_rolling_batch_prefill_tokens,
        settings.enable_prefix_caching and runner.shares_blocks,
    )
    logger.info("Serving the model natively, up to %d tokens", max_model_len)
    eos_token_ids = checkpoint.eos_token_ids or {tokenizer.pretrained.eos_token_id} - {None}
    return Started(
        EngineClient(RollingEngine(runner, Scheduler(scheduling), tokenizer)),
        tokenizer,
        spec.vocab_size,
        max_model_len,
        frozenset(i for i in eos_token_ids if 0 <= i < spec.vocab_size),
    )


def _choose_ops(settings: Settings) -> Ops:
    requested = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(requested) if requested.isdigit() and int(requested) else granted_cores()
    torch.set_num_threads(threads)
    if torch.cuda.is_available():
        best = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
        logger.info("Kernels: plain torch ops on %s", torch.cuda.get_device_name())
        return PlainOps(torch.device("cuda"), _DTYPES.get(settings.dtype, best))
    if settings.disable_custom_kernels:
        logger.info("Kernels: plain torch ops, as option.disable_custom_kernels asks")
    elif available := instruction_sets():
        logger.info("Kernels: %s on %d threads", available[0], threads)
        return CpuOps(available[0], threads)
    else:
        logger.warning(
            "Kernels: plain torch ops, which are slower, because rollserve was installed without "
            "a C++ compiler. Install g++ or clang++ and Python's headers, then reinstall it."
        )
    return PlainOps(torch.device("cpu"))


def _load_tokenizer(folder: Path, settings: Settings) -> Tokenizer:
    from transformers import AutoTokenizer  # seconds to import, so only once the rest is in order

    remedy = "Save the model's tokenizer there with save_pretrained()."
    try:
        pretrained = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=settings.trust_remote_code
        )
        tokenizer = Tokenizer(pretrained)
    except Exception as error:
        raise StartupError(
            f"Cannot load a tokenizer from {folder}: {describe(error)}\n{remedy}"
        ) from None
    # transformers 5 makes up an empty tokenizer where it finds no files.
    if len(pretrained) <= len(tokenizer.special_ids) + 1:
        raise StartupError(f"There is no tokenizer in {folder}. {remedy}")
    return tokenizer
