"""The start-up sequence: from a model's files to a proved backend that takes requests."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from rollserve.artifacts.fetch import fetch_adapter
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.transformers import compat
from rollserve.backends.transformers.paged_runner import PagedRunner
from rollserve.backends.transformers.runner import TransformersRunner
from rollserve.backends.transformers.tasks import TransformersTask
from rollserve.config.placement import Placement
from rollserve.config.settings import Settings
from rollserve.config.speculation import Speculation
from rollserve.config.vllm import starts_from_vllm
from rollserve.dispatch.candidates import generation_backend, generation_candidates, task_candidates
from rollserve.dispatch.chat import describe_chat_template
from rollserve.dispatch.images import Vision, load_vision, proved_vision
from rollserve.dispatch.select import select_backend
from rollserve.dispatch.shortcomings import shortcomings
from rollserve.dispatch.speculation import find_draft_model, make_speculator
from rollserve.distributed.follower import run_follower
from rollserve.distributed.leader import LeaderRunner
from rollserve.engine.client import EngineClient
from rollserve.engine.loop import RollingEngine
from rollserve.engine.runner import Runner
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.speculation.speculator import Speculator
from rollserve.engine.types import Adapter, Engine, ModelInfo
from rollserve.errors import SettingsError, StartupError
from rollserve.kernels.cpu import host
from rollserve.loading import memory
from rollserve.loading.context import LoadContext
from rollserve.loading.deployed import Deployed
from rollserve.loading.generation_config import prompt_prefix
from rollserve.loading.gpu_defaults import with_checkpoint_dtype
from rollserve.loading.hardware import Hardware, require_working_cuda
from rollserve.loading.model import Model
from rollserve.loading.tokenizer import (
    describe_tokenizer,
    load_tokenizer,
    read_chat_template,
)
from rollserve.proof import probes
from rollserve.proof.backends.base import Proved
from rollserve.proof.backends.tasks import TaskBackend
from rollserve.report import Report, reporter

logger = logging.getLogger(__name__)

NO_ADAPTERS = (
    "Adapters need a model that generates, and a backend other than DeepSpeed. "
    "Merge the adapter into it with PEFT's merge_and_unload(), and serve that."
)
# A loaded adapter takes at most this many times its file's size: it is widened from 16 bits to 32,
# and its updates to q, k and v are padded into blocks.
_ADAPTER_GROWTH = 6


@dataclass(frozen=True)
class RunningModel:
    """A generating model whose engine has started."""

    engine: EngineClient
    model_info: ModelInfo
    report: Report
    runner: Runner | Engine
    deployed: Deployed
    load_adapter: Callable[[Path], Adapter] | None = None  # if its runner does not do that itself


def prepare_process(settings: Settings) -> None:
    """Does what must come before a long download. On a rank other than 0, it never returns."""
    compat.forbid_hub_kernels()
    place = Placement.from_launcher(os.environ)
    if place and place.rank:  # a user's handler, which runs on every rank, has called ours
        run_follower(place, None, None)
    _refuse_unsupported(settings, starts_from_vllm(settings))
    Speculation.of(settings)  # which raises if they are wrong
    require_working_cuda()


def start_generation(model: Model, prefer_native: bool = True) -> RunningModel:
    """Selects a backend for a generating model, and starts the engine on it."""
    settings, report = model.settings, model.report
    with reporter.publishing(report):
        context = _load_context(model)
        draft = find_draft_model(model, context)  # so that a mistake in it shows before the proof
        proved = _select_for_generation(context, prefer_native)
        model_info = _model_info(model, context, proved)
        speculator = make_speculator(model, draft, proved)
        vision = load_vision(context, proved)
        engine = _start_engine(
            model_info, proved, settings, report.max_batch_size, speculator, vision
        )
        processor, _, why_not = proved_vision(context, vision, engine)
        model_info = replace(model_info, image_processor=processor, why_no_images=why_not)
        _refuse_unsupported(settings, report.backend == "vllm")
        model.require_unchanged_files()
    return RunningModel(
        engine, model_info, report, proved.runner, model.deployed, proved.load_adapter
    )


def start_task(model: Model) -> TransformersTask:
    """Loads a model that does not generate, and selects how it batches."""
    settings, report = model.settings, model.report
    with reporter.publishing(report):
        backend = TaskBackend(model)
        task, attempt = select_backend(task_candidates(), lambda name: backend, settings, report)
        report.backend, report.kernels = attempt.backend, attempt.kernels
        report.max_model_len = task.max_length
        if settings.quantize != "none" or settings.bits:
            report.warn(f"{settings.quantized_by} has no effect on a {model.task} model.")
        logger.info("Serving the %s model for %s, by %s", model.family, model.task, attempt.name)
        _refuse_unsupported(settings, on_vllm=False)
        model.require_unchanged_files()
    return task


def load_adapter(model: RunningModel, source: str) -> Adapter:
    """Fetches a LoRA adapter, and loads its weights into a running model."""
    if model.load_adapter:
        return model.load_adapter(fetch_adapter(source))
    if model.report.backend not in ("native", "transformers"):
        raise StartupError(NO_ADAPTERS)
    assert isinstance(model.runner, NativeRunner | LeaderRunner | PagedRunner | TransformersRunner)
    folder = fetch_adapter(source)
    stored = sum(file.stat().st_size for file in folder.glob("adapter_model.*"))
    memory.require_memory(_ADAPTER_GROWTH * stored, torch.device(model.report.device or "cpu"))
    try:
        return model.runner.load_adapter(folder)
    finally:
        host.dismiss_openmp_threads()


def _refuse_unsupported(settings: Settings, on_vllm: bool) -> None:
    if keys := settings.unsupported(on_vllm):
        raise SettingsError(
            f"{', '.join(keys)} would change the replies, and is not supported. Remove it, or "
            "serve the model by a model.py."
        )


def _load_context(model: Model) -> LoadContext:
    """Loads the tokenizer and detects the hardware, which all candidates share."""
    settings, report, deployed = model.settings, model.report, model.deployed
    tokenizer = load_tokenizer(deployed.base, settings)
    if template := settings.chat_template or _template_beside_gguf(model):
        tokenizer.pretrained.chat_template = read_chat_template(template, model.model_dir)
    if torch.cuda.is_available():
        settings = with_checkpoint_dtype(settings, model.checkpoint.config)
    hardware = Hardware.detect(settings)
    report.device = str(hardware.device)
    report.tokenizer = describe_tokenizer(tokenizer)
    describe_chat_template(tokenizer, settings, report)

    vocab_size = model.checkpoint.config.get("vocab_size") or len(tokenizer.pretrained)
    tokens = [i % vocab_size for i in tokenizer.pretrained.encode(probes.TEXT, verbose=False)]
    merged = (lambda: deployed.whole) if deployed.unmerged_adapter else None
    return LoadContext(
        model.checkpoint, settings, hardware, tokenizer, tokens, report, model.model_dir, merged
    )


def _template_beside_gguf(model: Model) -> str | None:
    """Returns the name of a chat template that was deployed with a GGUF file, if one was."""
    file, template = model.deployed.sources.base, model.model_dir / "chat_template.jinja"
    if not (file.is_file() and file.parent == model.model_dir and template.is_file()):
        return None
    logger.info("Chats are rendered by %s, and not by the GGUF file's template", template)
    return template.name


def _select_for_generation(context: LoadContext, prefer_native: bool) -> Proved:
    """Runs the fallback loop, and reports what will serve."""
    settings, report = context.settings, context.report
    remedy = ""
    if context.hardware.torch_ops.dtype == torch.float16:
        remedy = "Some models overflow fp16: try option.dtype=fp32."
    candidates = generation_candidates(context, prefer_native)
    proved, attempt = select_backend(
        candidates, partial(generation_backend, context), settings, report, remedy
    )

    report.backend, report.kernels = attempt.backend, attempt.kernels
    if ops := proved.cpu_ops:
        report.kernels, report.precision = ops.name, "mixed" if ops.mixed_precision else "full"
        logger.info("The %s kernels multiply in %s precision", ops.name, report.precision)
    report.max_model_len, report.tensor_parallel_degree = proved.max_model_len, proved.tp_size
    if proved.bits:
        report.quantize = f"int{proved.bits}"
        logger.info("%s gives rollserve's own %s weights", settings.quantized_by, report.quantize)
    elif attempt.backend == "native" and (kinds := context.checkpoint.quantized_kinds):
        report.quantize = ", ".join(kinds)
        logger.info("The weights are served as they are stored, in %s", report.quantize)
    for warning in shortcomings(context, proved, attempt):
        report.warn(warning)
    logger.info(
        "Serving the %s model by %s, up to %d tokens. The proof took %.1f s",
        report.family,
        attempt.name,
        proved.max_model_len,
        attempt.proof_seconds,
    )
    return proved


def _model_info(model: Model, context: LoadContext, proved: Proved) -> ModelInfo:
    """Describes the model for the engine and the protocols, and loads any unmerged fine-tune."""
    base, report = model.deployed.base, model.report
    adapter = None
    if model.deployed.unmerged_adapter and report.backend == "native":
        assert isinstance(proved.runner, NativeRunner | LeaderRunner)
        adapter = proved.runner.load_adapter(model.deployed.unmerged_adapter)
    return ModelInfo(
        model.name,
        context.tokenizer,
        proved.vocab_size,
        proved.max_model_len,
        context.eos_token_ids(proved.vocab_size),
        proved.encoder_decoder,
        takes_images=base.takes_images,
        generation_config=report.generation_defaults,
        prompt_prefix=prompt_prefix(base, model.settings),
        adapter=adapter,
        fingerprint=report.fingerprint or "",
    )


def _start_engine(
    model_info: ModelInfo,
    proved: Proved,
    settings: Settings,
    batch_size: int | None,
    speculator: Speculator | None,
    vision: Vision,
) -> EngineClient:
    host.dismiss_openmp_threads()
    host.keep_freed_memory()
    runner, batch_size = proved.runner, batch_size or settings.max_rolling_batch_size
    if isinstance(runner, Engine):
        return EngineClient(runner, batch_size)
    scheduling = SchedulerConfig(
        runner.cache_groups,
        runner.block_size,
        batch_size,
        proved.token_budget or settings.max_rolling_batch_prefill_tokens,
        settings.enable_prefix_caching and runner.shares_blocks,
        runner.long_rope_after,
    )
    engine = RollingEngine(
        runner,
        Scheduler(scheduling),
        model_info,
        speculator,
        proved.sample_rows,
        settings.target_step_seconds,
        vision.tower.encode if vision.tower else lambda request: None,
    )
    return EngineClient(engine, batch_size)
