"""From settings to a running engine that has been proved."""

import logging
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
from rollserve.engine.client import EngineClient
from rollserve.engine.loop import RollingEngine
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.tokenizer import Tokenizer
from rollserve.engine.types import ModelCard
from rollserve.kernels.cpu import host
from rollserve.report import Report, journal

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
    eos_token_ids = checkpoint.eos_token_ids or {tokenizer.pretrained.eos_token_id} - {None}
    card = ModelCard(
        settings.served_model_name or settings.model_id or folder.name,
        tokenizer,
        proved.vocab_size,
        proved.max_model_len,
        frozenset(i for i in eos_token_ids if 0 <= i < proved.vocab_size),
        proved.encoder_decoder,
        settings.output_formatter,
    )
    return Started(
        EngineClient(RollingEngine(runner, Scheduler(scheduling), tokenizer)), card, report
    )


def _prove(
    checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings, report: Report
) -> Proved:
    hardware = Hardware.detect(settings)
    report.device = str(hardware.device)
    report.tokenizer = f"{type(tokenizer.pretrained).__name__}, {len(tokenizer.pretrained)} tokens"
    report.chat_template = try_chat_template(tokenizer)
    if settings.rolling_batch in ("vllm", "disable"):
        report.warn(f"option.rolling_batch={settings.rolling_batch} is served as auto.")

    vocab_size = checkpoint.config.get("vocab_size") or len(tokenizer.pretrained)
    tokens = [i % vocab_size for i in tokenizer.pretrained.encode(probes.TEXT, verbose=False)]
    task = Task(checkpoint, settings, hardware, tokens, report)
    proved, attempt = climb(task, lambda: journal.publish(report))

    report.backend, report.kernels = attempt.backend, attempt.kernels
    report.max_model_len = proved.max_model_len
    if proved.bits:
        report.quantize = f"int{proved.bits}"
        logger.info(
            "The weights are rollserve's own %s, as %s asks", report.quantize, settings.quantized_by
        )
    elif settings.bits:
        report.warn(
            f"{settings.quantized_by} has no effect: it needs the native backend's CPU kernels."
        )
    elif settings.quantize != "none":
        report.warn(
            f"option.quantize={settings.quantize} has no effect. Use int8 or int4."
        )
    if attempt.batching == "uncached":
        report.warn(
            "The model is served with no cache, so each token costs as much as all before it."
        )
    if len(tokenizer.pretrained) > proved.vocab_size:
        report.warn(
            f"The tokenizer has {len(tokenizer.pretrained)} tokens and the model only "
            f"{proved.vocab_size}, so a prompt with one of the last is refused."
        )
    logger.info(
        "Serving a %s model by %s, up to %d tokens. The proof took %.1f s",
        *(report.family, attempt.name, proved.max_model_len, attempt.proof_seconds),
    )
    return proved
