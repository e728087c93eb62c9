"""The fallback loop: tries each candidate for serving a model until one passes its proof."""

import gc
import logging
import os
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from rollserve.config.settings import Settings
from rollserve.errors import StartupError, UnsupportedModelError, describe, is_fatal
from rollserve.proof.backends.base import Backend
from rollserve.proof.record import Proof, ProofError
from rollserve.report import Attempt, Report, reporter

logger = logging.getLogger(__name__)
T = TypeVar("T")

# The values of `option.rolling_batch` that ask for a backend by name.
_NAMES = {"native": ("native", "lmi-dist", "trtllm"), "vllm": ("vllm",)}


def select_backend(
    candidates: Iterable[Attempt],
    create_backend: Callable[[str], Backend[T]],
    settings: Settings,
    report: Report,
    remedy: str = "",
) -> tuple[T, Attempt]:
    """Returns the first candidate that passes its proof, after what its backend loaded.

    A candidate that is already in the report failed an earlier worker, and is not tried again.
    If none passes, this raises StartupError with each one's reason, and then `remedy`.
    """
    backends: dict[str, Backend[T]] = {}
    for attempt in candidates:
        earlier = {counted.name: counted for counted in report.counted_attempts()}
        if attempt.name in earlier:
            attempt = earlier[attempt.name]
        else:
            for other in backends.keys() - {attempt.backend}:
                backends[other].close()
            if attempt.backend not in backends:
                backends[attempt.backend] = create_backend(attempt.backend)
            report.rungs.append(attempt)
            loaded = _try_candidate(backends[attempt.backend], Proof(attempt, report))
            if loaded is not None:
                return loaded, attempt
            reporter.publish(report)
            gc.collect()  # frees this candidate's weights before the next loads its own
        if not _may_fall_back(attempt, settings):
            raise _refusal(report, "option.fallback=false forbids trying a slower way.")
    raise _refusal(report, remedy)


def _may_fall_back(attempt: Attempt, settings: Settings) -> bool:
    """Whether to go on. Declining is no failure, unless that backend was asked for by name."""
    if settings.fallback:
        return True
    was_required = settings.rolling_batch in _NAMES.get(attempt.backend, ())
    return attempt.result == "declined" and not was_required


def _try_candidate(backend: Backend[T], proof: Proof) -> T | None:
    """Runs one proof and records its result. Raises only what every candidate would raise."""
    attempt = proof.attempt
    try:
        loaded = backend.prove(proof)
    except Exception as error:
        _exit_if_gpu_failed(error)
        declined = isinstance(error, UnsupportedModelError)
        attempt.result = "declined" if declined else "failed"
        attempt.reason = str(error) if isinstance(error, ProofError) else describe(error)
        if is_fatal(error):
            raise
        level = logging.INFO if declined else logging.WARNING
        trace = None if declined or isinstance(error, ProofError) else error
        logger.log(level, "%s %s: %s", attempt.name, attempt.result, attempt.reason, exc_info=trace)
        return None
    attempt.result = "passed"
    for check in attempt.checks:
        if check.error is not None:
            figures = f"{check.error:g}, with a limit of {check.tolerance:g}"
            logger.info("Proof, %s: %s: %s", check.step, check.detail, figures)
    return loaded


def _exit_if_gpu_failed(error: Exception) -> None:
    """Ends the worker if CUDA is unusable, as after an illegal access. Its successor falls back."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        logger.error("The GPU has failed", exc_info=error)
        os._exit(1)


def _refusal(report: Report, remedy: str) -> StartupError:
    reasons = (f"  {attempt.name} {attempt.result}: {attempt.reason}" for attempt in report.rungs)
    lines = [f"Cannot serve the model in {report.folder}.", *reasons, remedy]
    return StartupError("\n".join(lines).rstrip())
