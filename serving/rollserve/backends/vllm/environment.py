"""Sets the variables that vLLM reads as it is imported, here and in each process that it starts."""

import json
import logging
import os

from rollserve.artifacts.scratch import Scratch

scratch = Scratch()  # for the files that we give to vLLM's processes

# What vLLM says of our scheduler hook and of a request that our masks end, neither of which is a
# fault; and its dump of a failed step, which would put callers' prompts and schemas in the log.
_LEFT_OUT_OF_THE_LOG = (
    "Using custom scheduler class",
    "Unexpected: grammar rejected tokens",
    "Dumping scheduler output",
)


def prepare() -> None:
    """Sets each variable that the user has not."""
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # we have threads, so no forking
        "VLLM_COMPUTE_NANS_IN_LOGITS": "1",  # or NaN would be served as token 0
        "VLLM_LOGGING_CONFIG_PATH": _write_logging_config(),
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


class LogFilter(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_LEFT_OUT_OF_THE_LOG)


def _write_logging_config() -> str:
    """Gives vLLM's log our format, which hides secrets and may be JSON. Returns the file's path."""
    level = os.getenv("VLLM_LOGGING_LEVEL", "INFO").upper()
    config = {
        "version": 1,
        "disable_existing_loggers": False,
        "filters": {"ours": {"()": f"{__name__}.LogFilter"}},
        "handlers": {"ours": {"()": "rollserve.logs.log_handler", "filters": ["ours"]}},
        "loggers": {"vllm": {"handlers": ["ours"], "level": level, "propagate": False}},
    }
    path = scratch.path / "logging.json"
    path.write_text(json.dumps(config))
    return str(path)
