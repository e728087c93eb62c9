"""Says where vLLM may serve and where it comes first. The front and the workers must agree."""

from importlib.util import find_spec

from rollserve.config.settings import Settings
from rollserve.resources import visible_gpus

# The values of `option.rolling_batch` that name vLLM, or leave the choice to us.
ALLOW_VLLM = ("vllm", "auto", "disable", "lmi-dist", "trtllm")

# The engine arguments that are never passed on, and what takes their place.
NOT_PASSED_ON = {
    "tokenizer_mode": "rollserve tokenizes",
    "config_format": "the files that transformers reads are served",
    "skip_tokenizer_init": "the tokenizer is needed",
    "stream_interval": "every token is sent as it comes",
    "data_parallel_size": "spare GPUs hold replicas",
}


def may_use_vllm(settings: Settings) -> bool:
    return settings.rolling_batch in ALLOW_VLLM and find_spec("vllm") is not None


def starts_from_vllm(settings: Settings) -> bool:
    """Whether vLLM is the first candidate, as it is on a GPU unless our low bits are asked for."""
    is_usual = bool(visible_gpus()) and not settings.bits
    return may_use_vllm(settings) and (settings.rolling_batch == "vllm" or is_usual)
