"""The candidates for serving a model, fastest first.

A candidate is a backend, a way of batching and a set of kernels. It is yielded as an `Attempt`, in
which the fallback loop then records the result.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec

from rollserve.backends.native.families import family_of
from rollserve.backends.native.families.vision import has_native_images
from rollserve.config.vllm import may_use_vllm, starts_from_vllm
from rollserve.loading.context import LoadContext
from rollserve.loading.hardware import TRITON
from rollserve.proof.backends.base import Backend, Proved
from rollserve.proof.backends.deepspeed import DeepSpeedBackend
from rollserve.proof.backends.native import NativeBackend
from rollserve.proof.backends.transformers import TransformersBackend
from rollserve.proof.backends.vllm import VllmBackend
from rollserve.report import Attempt

_SKIP_NATIVE = ("scheduler", "deepspeed")  # values of `option.rolling_batch`

_BACKENDS: dict[str, Callable[[LoadContext], Backend[Proved]]] = {
    "deepspeed": DeepSpeedBackend,
    "native": NativeBackend,
    "transformers": TransformersBackend,
    "vllm": VllmBackend,
}


def generation_candidates(context: LoadContext, prefer_native: bool = True) -> Iterator[Attempt]:
    """Yields the candidates for a generating model.

    It reads the report as that grows, and leaves out those that earlier failures have ruled out.
    """
    settings, tuned = context.settings, context.hardware.tuned
    if settings.engine.lower() == "deepspeed" and find_spec("deepspeed") and context.tp_size() > 1:
        yield Attempt("deepspeed", "merged", "torch")
    # The native backend declines an unknown family at once, and the report then says why.
    try_native = prefer_native or family_of(context.checkpoint.config) is None
    if starts_from_vllm(settings) and (try_native or settings.rolling_batch == "vllm"):
        yield Attempt("vllm", "paged", "its own")
    if (
        try_native
        and settings.rolling_batch not in _SKIP_NATIVE
        and not _native_lacks_images(context)
    ):
        if tuned:
            yield Attempt("native", "paged", tuned)
        if tuned == TRITON and may_use_vllm(settings):  # plain torch attends to each in turn
            yield Attempt("vllm", "paged", "its own")
        if not (tuned and _cannot_load(context, "native")):
            yield Attempt("native", "paged", "torch")
    if may_use_vllm(settings) and _has_declined(context, "native"):
        yield Attempt("vllm", "paged", "its own")

    if not context.wants_images and (kernels := _usable_kernels(context)):
        yield Attempt("transformers", "paged", kernels)
    for batching in ("merged", "one by one", "uncached"):
        if _cannot_load(context, "transformers"):
            return
        if kernels := _usable_kernels(context):
            yield Attempt("transformers", batching, kernels)
        if not _usable_kernels(context):  # asked again, as that candidate may have ruled them out
            yield Attempt("transformers", batching, "torch")


def generation_backend(context: LoadContext, name: str) -> Backend[Proved]:
    """Creates the backend that a candidate names. All but the native one need fine-tunes merged."""
    if context.merged and name != "native":
        context = replace(context, checkpoint=context.merged())
    return _BACKENDS[name](context)


def task_candidates() -> Iterator[Attempt]:
    """Yields the candidates for a model that does not generate: in padded batches, or not."""
    yield Attempt("transformers", "merged", "torch")
    yield Attempt("transformers", "one by one", "torch")


def _native_lacks_images(context: LoadContext) -> bool:
    """Whether the native backend would refuse images, and no setting or format needs it."""
    settings, checkpoint = context.settings, context.checkpoint
    if not context.wants_images or family_of(checkpoint.config) is None:
        return False
    is_needed = settings.rolling_batch == "native" or settings.bits or checkpoint.quantized_by
    return not (has_native_images(checkpoint.config) or is_needed or context.tp_size() > 1)


def _has_declined(context: LoadContext, backend: str) -> bool:
    return any(
        attempt.backend == backend and attempt.result == "declined"
        for attempt in context.report.counted_attempts()
    )


def _cannot_load(context: LoadContext, backend: str) -> bool:
    """Whether a backend failed before it called any kernel, so that other kernels cannot help."""
    return any(
        attempt.backend == backend
        and attempt.step == "load"
        and not any(check.step == "kernels" for check in attempt.checks)
        for attempt in context.report.counted_attempts()
    )


def _usable_kernels(context: LoadContext) -> str | None:
    """Returns the tuned kernels for the transformers backend, if it may use any."""
    tuned = context.hardware.tuned
    if tuned == TRITON:  # on a GPU, those layers are cuBLAS's already
        return None
    for attempt in context.report.counted_attempts():
        if attempt.kernels == tuned and (attempt.step == "kernels" or attempt.result == "crashed"):
            return None
    return tuned
