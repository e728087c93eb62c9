"""The settings of TGI's launcher. Each is both a flag, `--foo-bar`, and a variable, `FOO_BAR`."""

import argparse
import os
from collections.abc import Sequence

from rollserve.config import vllm_container

# Read in any deployment, as LMI reads most of them too.
UNMISTAKABLE = {
    "max_total_tokens": "max_model_len",
    "max_input_tokens": "max_input_tokens",
    "max_input_length": "max_input_tokens",
    "max_concurrent_requests": "job_queue_size",
    "max_batch_size": "max_rolling_batch_size",
    "max_batch_prefill_tokens": "max_rolling_batch_prefill_tokens",
    "speculate": "speculative_length",
    "cuda_memory_fraction": "gpu_memory_utilization",
}
_SETTINGS = UNMISTAKABLE | {
    "payload_limit": "max_request_size",
    "lora_adapters": "lora_adapters",
    "num_shard": "tensor_parallel_degree",
    **{name: name for name in ("rope_scaling", "rope_factor", "tokenizer_config_path")},
}
_VARIABLES_ONLY = dict.fromkeys(("prefix_caching", "use_prefix_caching"), "enable_prefix_caching")
_ALSO_OURS = ("model_id", "revision", "dtype", "quantize", "trust_remote_code")
HINTS = (
    "max_best_of", "max_stop_sequences", "max_top_n_tokens", "max_client_batch_size",
    "max_batch_total_tokens", "waiting_served_ratio", "max_waiting_tokens", "cuda_graphs",
    "validation_workers", "messages_api_enabled", "enable_prefill_logprobs", "usage_stats",
    "sharded", "shard_uds_path", "graceful_termination_timeout",
)  # fmt: skip
NOT_HONOURED = (
    "kv_cache_dtype", "disable_grammar_support", "cors_allow_origin", "otlp_endpoint",
    "otlp_service_name", "prometheus_port", "weights_cache_override", "watermark_gamma",
    "watermark_delta",
)  # fmt: skip
_SWITCHES = ("disable_grammar_support", "messages_api_enabled", "enable_prefill_logprobs")

_KEYS = _SETTINGS | {name: name for name in (*HINTS, *NOT_HONOURED)}
VARIABLES = {name: name for name in _ALSO_OURS} | _KEYS | _VARIABLES_ONLY
VARIABLES = {name.upper(): key for name, key in VARIABLES.items()}

# Variables that show a deployment to have been written for TGI, whose replies it then expects.
MARKS = (
    "MAX_INPUT_LENGTH", "MAX_INPUT_TOKENS", "MAX_TOTAL_TOKENS", "MAX_BATCH_TOTAL_TOKENS",
    "MESSAGES_API_ENABLED", "SM_NUM_GPUS", "NUM_SHARD",
)  # fmt: skip


def take_flags(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Splits a command line into the properties that TGI's flags give, and the other arguments.

    What is for the Hub's client goes into the environment.
    """
    parser = argparse.ArgumentParser("rollserve", add_help=False, allow_abbrev=False, usage="")
    for name, key in _KEYS.items():
        flag = f"--{name.replace('_', '-')}"
        if name in _SWITCHES:
            parser.add_argument(flag, dest=key, action="store_const", const="true")
        else:
            parser.add_argument(flag, dest=key)
    parser.add_argument("--huggingface-hub-cache", dest="cache")
    found, others = parser.parse_known_args(arguments)
    if cache := vars(found).pop("cache"):
        os.environ["HF_HUB_CACHE"] = cache
    # These are the names for it that the Hub's client lacks.
    if token := os.getenv("HF_API_TOKEN") or os.getenv(vllm_container.HF_TOKEN):
        os.environ.setdefault("HF_TOKEN", token)
    return {key: value for key, value in vars(found).items() if value}, others
