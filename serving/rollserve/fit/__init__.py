"""Estimates whether a model fits a SageMaker instance type, from its config and its headers."""

import logging
from collections.abc import Mapping

from rollserve.errors import StartupError, ToolError, describe
from rollserve.fit.instances import UnknownInstanceError, find_instance
from rollserve.fit.result import Fit

logger = logging.getLogger(__name__)

_SKIP = "To deploy it all the same, give --no-check."


def estimate_fit(
    model: str | None,
    instance_type: str,
    environment: Mapping[str, str],
    flags: Mapping[str, str] = {},
    *,
    gpus: int | None = None,
    cpus: float | None = None,
    memory_bytes: int | None = None,
    volume_gb: int | None = None,
    region: str | None = None,
) -> Fit:
    """Returns the estimate, or raises StartupError or ToolError if none can be made.

    A `model` of None is looked for where `serve` would look. `environment` is the container's.
    `gpus`, `cpus` and `memory_bytes` are an inference component's share.
    """
    instance = find_instance(instance_type).with_share(gpus, cpus, memory_bytes)
    from rollserve.fit.assess import assess  # torch takes seconds to import

    return assess(model, instance.with_volume(volume_gb), environment, flags, region)


def require_fit(
    model: str,
    instance_type: str,
    environment: Mapping[str, str],
    *,
    gpus: int | None = None,
    cpus: float | None = None,
    memory_bytes: int | None = None,
    volume_gb: int | None = None,
    region: str | None = None,
) -> None:
    """Logs the estimate. Raises ToolError if the model certainly does not fit; a doubt warns."""
    try:
        fit = estimate_fit(
            model or "",  # the current folder is not deployed
            instance_type,
            environment,
            gpus=gpus,
            cpus=cpus,
            memory_bytes=memory_bytes,
            volume_gb=volume_gb,
            region=region,
        )
    except Exception as error:  # an estimate's failure must not stop a deployment that would work
        if isinstance(error, ToolError) and not isinstance(error, UnknownInstanceError):
            raise ToolError(f"{error} {_SKIP}") from None
        reason = str(error) if isinstance(error, StartupError | ToolError) else describe(error)
        logger.warning("Cannot tell whether the model fits %s. %s", instance_type, reason)
        return
    finding = " ".join([fit.summary, *fit.problems.values(), *fit.remedies])
    if fit.certainly_fails:
        raise ToolError(f"{finding} {_SKIP}")
    logger.log(logging.INFO if fit.fits else logging.WARNING, "%s", finding)
    for warning in fit.warnings:
        logger.warning("%s", warning)
