"""A pytest plugin under which every model is served by vLLM, on as many ranks as ON_VLLM says."""

import os
import sys
from pathlib import Path

from tests.support.variants import VARIANTS

_PATCHES = str(Path(__file__).parents[1] / "support" / "on_vllm")


def pytest_sessionstart():
    os.environ.setdefault("ON_VLLM", "1")
    os.environ.update(
        PYTHONPATH=_PATCHES,
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",  # one rank is then in the core's process, as on a GPU
        VLLM_HOST_IP="127.0.0.1",
    )
    sys.path.append(_PATCHES)
    import only_vllm

    only_vllm.install()
    model_type, config = VARIANTS["llama"]
    VARIANTS["llama"] = model_type, config | {"head_dim": 32}  # the least that its attention takes


def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if item.get_closest_marker("own_engine")]
    config.hook.pytest_deselected(items=ours)
    items[:] = [item for item in items if item not in ours]
