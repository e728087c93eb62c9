"""rollserve beside its peers. Each measurement is a module: `python -m benchmarks.speed --help`."""

import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1", VLLM_NO_USAGE_STATS="1")
