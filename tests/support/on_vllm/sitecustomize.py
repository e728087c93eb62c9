"""Has a server choose vLLM as it would on a GPU. Python runs it, from PYTHONPATH."""

import os
import sys

if os.getenv("ON_VLLM") and any("rollserve.worker.main" in argument for argument in sys.orig_argv):
    import only_vllm

    only_vllm.install()
    if os.getenv("SABOTAGE"):
        only_vllm.sabotage()
