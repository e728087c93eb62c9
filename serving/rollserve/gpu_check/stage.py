"""The process of one stage. A stage yields its figures as it goes, and raises if it fails."""

import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from rollserve.gpu_check import correctness, serving, speed
from rollserve.gpu_check.models import Figures, Models
from rollserve.loading.hardware import require_working_cuda
from rollserve.logs import configure_logging

_FUNCTIONS: dict[str, Callable[[Models], Iterator[Figures]]] = {
    "start": correctness.start,
    "falcon": partial(correctness.matches_transformers, shape="falcon", dtype="fp16"),
    "gemma": partial(correctness.matches_transformers, shape="gemma"),
    "int8": partial(correctness.matches_transformers, shape="small", quantize="int8"),
    "long": correctness.long_context,
    "server": serving.features,
    "vllm": partial(serving.features, backend="vllm"),
    "throughput": speed.throughput,
    "vllm-throughput": partial(speed.throughput, backend="vllm"),
    "bandwidth": speed.one_stream,
}


def main() -> None:
    name, path, is_rehearsal = sys.argv[1], Path(sys.argv[2]), len(sys.argv) > 3
    configure_logging()
    require_working_cuda()
    if not (is_rehearsal or torch.cuda.is_available()):
        sys.exit("There is no GPU. To try the check itself on a CPU, give --rehearse.")
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    figures = {"device": card, "torch": str(torch.__version__)}
    if name.startswith("vllm") and not find_spec("vllm"):
        path.write_text(json.dumps({"skipped": "vLLM is not installed."}))
        return
    for found in _FUNCTIONS[name](Models(path.parent, is_rehearsal)):
        figures |= found
        path.write_text(json.dumps(figures))
