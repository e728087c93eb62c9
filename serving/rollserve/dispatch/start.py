"""From settings to a running engine that has been proved."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rollserve.backends.checkpoint import Checkpoint
from rollserve.backends.native.families import family_of
from rollserve.config.fetch import fetch_model
from rollserve.config.settings import Settings
from rollserve.dispatch import probes
from rollserve.dispatch.hardware import Hardware
from rollserve.dispatch.ladder import climb
from rollserve.dispatch.rung import Proved, Task
from rollserve.dispatch.tokenizer import load_tokenizer, try_chat_template
from rollserve.dispatch.transformers import with_fixed_rope
from rollserve.engine.client import EngineClient
from rollserve.engine.loop import RollingEngine
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.tokenizer import Tokenizer
from rollserve.engine.types import ModelCard
from rollserve.kernels.cpu import host
from rollserve.report import Attempt, Report, journal

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Started:
    engine: EngineClient
    card: ModelCard
    report: Report


def start_engine(model_dir: Path, settings: Settings) -> Started:
    report = journal.open(settings.model_id or str(model_dir))
    try:
        # A replacement worker takes the same files, even if the Hub's branch has moved since.
        folder = Path(report.folder) if report.folder else fetch_model(settings, model_dir)
        report.folder = str(folder)
        checkpoint = Checkpoint(folder)
        eos_token_ids = set(checkpoint.eos_token_ids)
        report.parameters = checkpoint.num_parameters
        family = family_of(checkpoint.config)
        report.family = family.name if family else checkpoint.config.get("model_type")
        tokenizer = load_tokenizer(checkpoint, settings)
        proved = _prove(checkpoint, tokenizer, settings, report)
    finally:
        journal.publish(report)

    host.dismiss_openmp_threads()
    host.keep_freed_memory()
    runner = proved.runner
    scheduling = SchedulerConfig(
        runner.num_blocks,
        runner.block_size,
        settings.max_rolling_batch_size,
        settings.max_rolling_batch_prefill_tokens,
        settings.enable_prefix_caching and runner.shares_blocks,
    )
    eos_token_ids = eos_token_ids or {tokenizer.pretrained.eos_token_id} - {None}
    card = ModelCard(
        settings.served_model_name or settings.model_id or folder.name,
        tokenizer,
        proved.vocab_size,
        proved.max_model_len,
        frozenset(i for i in eos_token_ids if 0 <= i < proved.vocab_size),
        proved.encoder_decoder,
        settings.output_formatter,
        settings.max_rolling_batch_size,
    )
    draft_length = settings.speculative_length if runner.shares_blocks else 0
    engine = RollingEngine(runner, Scheduler(scheduling), tokenizer, draft_length)
    return Started(EngineClient(engine), card, report)


def _prove(
    checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings, report: Report
) -> Proved:
    hardware = Hardware.detect(settings)
    report.device = str(hardware.device)
    report.tokenizer = f"{type(tokenizer.pretrained).__name__}, {len(tokenizer.pretrained)} tokens"
    report.chat_template = try_chat_template(tokenizer)

    vocab_size = checkpoint.config.get("vocab_size") or len(tokenizer.pretrained)
    tokens = [i % vocab_size for i in tokenizer.pretrained.encode(probes.TEXT, verbose=False)]
    task = Task(checkpoint, settings, hardware, tokens, report)
    proved, attempt = climb(task, lambda: journal.publish(report))

    report.backend, report.kernels = attempt.backend, attempt.kernels
    report.max_model_len = proved.max_model_len
    if proved.bits:
        report.quantize = f"int{proved.bits}"
        logger.info("%s gives rollserve's own %s weights", settings.quantized_by, report.quantize)
    for warning in _shortcomings(task, tokenizer, proved, attempt):
        report.warn(warning)
    logger.info(
        "Serving a %s model by %s, up to %d tokens. The proof took %.1f s",
        *(report.family, attempt.name, proved.max_model_len, attempt.proof_seconds),
    )
    return proved


def _shortcomings(
    task: Task, tokenizer: Tokenizer, proved: Proved, attempt: Attempt
) -> Iterator[str]:
    """The ways in which what will serve is less than what was asked for."""
    settings, config = task.settings, task.checkpoint.config
    for check in attempt.checks:
        if check.error is None:
            yield f"{check.result.capitalize()}: {check.detail}."
    if with_fixed_rope(config, settings.max_model_len) != config:
        yield (
            "Long RoPE is scaled for the whole context, so short prompts get different replies "
            "than in transformers. For the same, set option.max_model_len to the config's "
            "original_max_position_embeddings."
        )
    if settings.rolling_batch in ("vllm", "disable"):
        yield f"option.rolling_batch={settings.rolling_batch} is served as auto."
    if settings.bits and not proved.bits:
        yield f"{settings.quantized_by} has no effect: it needs the native backend's CPU kernels."
    if not settings.bits and settings.quantize != "none":
        yield f"option.quantize={settings.quantize} has no effect. Use int8 or int4."
    if settings.speculative_length and not proved.runner.shares_blocks:
        yield "option.speculative_length has no effect: it needs the native backend."
    if attempt.batching == "uncached":
        yield "The model is served with no cache, so each token costs as much as all before it."
    if len(tokenizer.pretrained) > proved.vocab_size:
        yield (
            f"The tokenizer has {len(tokenizer.pretrained)} tokens and the model only "
            f"{proved.vocab_size}, so a prompt with one of the last is refused."
        )
