"""Finds the environment variables that configure other containers, and do nothing in this one."""

import re
from collections.abc import Collection, Iterator, Mapping

from rollserve.config import tgi

# By the containers that read them: SGLang, Triton, TorchServe, MMS, LMI, TGI, and AWS's vLLM.
_PATTERN = re.compile(
    r"""(SM_)?SGLANG_\w+ | SAGEMAKER_TRITON_\w+
    | SAGEMAKER_TS_\w+ | TS_(DEFAULT|MAX|JOB)_\w+ | SAGEMAKER_MODEL_SERVER_\w+ | MMS_\w+
    | SERVING_(?!DOWNLOAD_DIR)\w+ | ARGS_\w+ | ENDPOINT_SERVER_TIMEOUT
    | GPTQ_(BITS|GROUPSIZE) | DISABLE_EXLLAMA | USE_FLASH_ATTENTION | ATTENTION
    | PROCESS_(AUTO_RECOVERY|MAX_START_RETRIES) | SAGEMAKER_(ENABLE_LOAD_AWARE|ENV)""",
    re.VERBOSE,
)
# Libraries' variables that their current versions have dropped, and what has replaced each.
_DROPPED = {
    "TRANSFORMERS_CACHE": "HF_HUB_CACHE",
    "HF_HUB_ENABLE_HF_TRANSFER": "HF_XET_HIGH_PERFORMANCE",
    "VLLM_ATTENTION_BACKEND": "OPTION_ATTENTION_BACKEND",
}


def unread_variables(environ: Mapping[str, str], read: Collection[str]) -> Iterator[str]:
    """Yields the names of other containers' variables that are set, and are not among `read`."""
    for name in sorted(environ):
        is_for_a_server = _PATTERN.fullmatch(name) or name in tgi.VARIABLES or name in _DROPPED
        if is_for_a_server and environ[name] and name not in read:
            yield name


def why_unread(name: str, nearest: Collection[str]) -> str:
    """Returns the warning for such a variable. `nearest` has any setting with a similar name."""
    if name in _DROPPED:
        return f"{name} is no longer read. {_DROPPED[name]} has replaced it."
    suggestion = "".join(f" The nearest setting is {key}." for key in nearest)
    if name in tgi.VARIABLES:
        return f"{name} is TGI's, and is read only if the deployment looks like TGI's.{suggestion}"
    return f"{name} is another container's, and is not read.{suggestion}"


def stem_of(name: str) -> str:
    """Returns a variable's name without its container's prefix."""
    return re.sub(r"^(SM_[A-Z]+|SAGEMAKER_MODEL_SERVER|SERVING|ARGS)_", "", name)
