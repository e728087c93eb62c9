"""Works out a container's environment from the one that it replaces, and the options."""

import logging
from collections.abc import Mapping

from rollserve.config.sources import Configuration, setting_of
from rollserve.errors import ToolError
from rollserve.sagemaker.options import Options

logger = logging.getLogger(__name__)

_NAME_A_MODEL = ("model_id", "revision", "code_revision", "tokenizer", "tokenizer_revision")
_MOST_VARIABLES, _MOST_BYTES = 100, 1024  # SageMaker's limits


def model_id_in(variables: Mapping[str, str]) -> str | None:
    return Configuration.gather(None, variables).values().get("model_id")


def without_model(variables: Mapping[str, str]) -> dict[str, str]:
    """Drops the variables that name a model, which would otherwise win over a new one."""
    dropped = [name for name in variables if setting_of(name) in _NAME_A_MODEL]
    if dropped:
        logger.info("Dropping %s, which named the old model", ", ".join(dropped))
    kept = {name: value for name, value in variables.items() if name not in dropped}
    # Such a variable, as SM_VLLM_MODEL is, may be all that chose the shape of the replies.
    before, after = (Configuration.gather(None, v).settings().profile for v in (variables, kept))
    return kept if before == after else kept | {"OPTION_REPLY_PROFILE": before}


def with_options(variables: Mapping[str, str], options: Options) -> dict[str, str]:
    """Applies `--env` and `--unset`, and validates the result."""
    for name in options.unset:
        if name not in variables:
            logger.warning("--unset %s has no effect, as there is no such variable.", name)
    kept = {name: value for name, value in variables.items() if name not in options.unset}
    result = kept | options.environment
    if len(result) > _MOST_VARIABLES:
        raise ToolError(
            f"SageMaker takes {_MOST_VARIABLES} variables, and there are {len(result)}. Move some "
            "to serving.properties."
        )
    for name, value in result.items():
        if len(value.encode(errors="replace")) > _MOST_BYTES:
            raise ToolError(
                f"{name} is longer than the {_MOST_BYTES} bytes that SageMaker takes. Move it to "
                "serving.properties."
            )
    configuration = Configuration.gather(None, result)
    configuration.settings()
    configuration.log_warnings()
    return result
