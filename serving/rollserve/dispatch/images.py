"""Loads what a checkpoint's images need, and works out why they are refused if they are."""

import logging
from typing import NamedTuple

from rollserve.backends.native.families.vision import has_native_images
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.transformers.image_processor import LibraryImageProcessor
from rollserve.backends.transformers.tower import Tower, tower_bytes
from rollserve.engine.client import EngineClient
from rollserve.engine.runner import ImageRunner
from rollserve.engine.types import ModelInfo
from rollserve.errors import UnsupportedModelError, describe, is_fatal
from rollserve.loading import memory
from rollserve.loading.context import LoadContext
from rollserve.proof.backends.base import Proved
from rollserve.proof.images import prove_images
from rollserve.proof.record import Proof

logger = logging.getLogger(__name__)


class Vision(NamedTuple):
    processor: LibraryImageProcessor | None = None
    tower: Tower | None = None  # unless vLLM runs its own
    why_not: str = ModelInfo.why_no_images


def load_vision(context: LoadContext, proved: Proved) -> Vision:
    """Never raises for a fault of the checkpoint's, whose text can be served all the same."""
    checkpoint = context.checkpoint
    if not checkpoint.takes_images:
        return Vision()
    if not context.settings.max_images:
        return Vision(
            why_not="Images are off, by option.limit_mm_per_prompt or language_model_only"
        )
    try:
        if not checkpoint.has_image_processor:
            raise UnsupportedModelError(
                "it has no preprocessor_config.json. Save its processor too"
            )
        processor = LibraryImageProcessor(checkpoint, context.tokenizer, context.settings)
        if context.report.backend == "vllm":
            return Vision(processor)
        _require_an_image_runner(context, proved)
        memory.require_memory(tower_bytes(checkpoint), context.hardware.device)
        return Vision(
            processor, Tower(checkpoint, processor, context.settings.enable_prefix_caching)
        )
    except Exception as error:
        return _refused(context, error)


def proved_vision(context: LoadContext, vision: Vision, engine: EngineClient) -> Vision:
    """Returns it, or its refusal if images fail their proof on the running engine."""
    if vision.processor is None:
        return vision
    report = context.report
    attempt = next(each for each in reversed(report.rungs) if each.result == "passed")
    try:
        prove_images(Proof(attempt, report), engine, vision.processor, context)
    except Exception as error:
        return _refused(context, error)
    report.max_images = context.settings.max_images
    return vision


def _require_an_image_runner(context: LoadContext, proved: Proved) -> None:
    runner = proved.runner
    if context.merged:
        raise UnsupportedModelError(
            "it is an adapter. Merge that into its base, and serve the result"
        )
    if not (context.wants_images and isinstance(runner, ImageRunner) and proved.tp_size == 1):
        raise UnsupportedModelError("on a GPU or on several ranks, they need vLLM")
    if isinstance(runner, NativeRunner) and not has_native_images(context.checkpoint.config):
        raise UnsupportedModelError(
            "the native backend has only this family's text. Serve weights that are not "
            "quantised, with option.rolling_batch=scheduler"
        )


def _refused(context: LoadContext, error: Exception) -> Vision:
    if is_fatal(error):
        raise error
    is_ours = isinstance(error, UnsupportedModelError)
    if not is_ours:
        logger.warning("Images cannot be served", exc_info=error)
    why_not = f"The model's images are refused: {error if is_ours else describe(error)}"
    context.report.warn(f"{why_not.rstrip('.')}.")
    return Vision(why_not=why_not)
