"""Installs and starts the contestants, each as its makers recommend for this many cores."""

import json
import math
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from rollserve.artifacts.fetch import fetch_model
from rollserve.bench.client import measure
from rollserve.bench.workloads import Workload
from rollserve.config.settings import Settings
from rollserve.kernels.cpu import instruction_sets
from rollserve.resources import granted_cores

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEADLINE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PEERS = Path(os.environ.get("PEERS", "~/.cache/rollserve-bench")).expanduser()
_HERE = Path(__file__).parent
_STARTUP_SECONDS = 900

HAS_BF16 = not {"avx512_bf16", "neon_bf16"}.isdisjoint(instruction_sets())


class Figure(NamedTuple):
    tokens_per_second: float
    longest_pause: float | None = None  # in any stream, in seconds
    ceiling: float = math.nan  # in tokens a second, if the machine was measured too


Measure = Callable[[Workload], Figure]


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path

    @classmethod
    def fetch(cls, model_id: str) -> "Model":
        return cls(Path(model_id).name, fetch_model(Settings(model_id=model_id), Path.cwd()))


@dataclass(frozen=True)
class Running:
    url: str
    process: psutil.Process
    seconds_to_ready: float

    @property
    def peak_memory(self) -> int:
        """The sum of its processes' largest resident sizes so far, in bytes."""
        processes = self.process, *self.process.children()
        statuses = "".join(Path(f"/proc/{own.pid}/status").read_text() for own in processes)
        return 1024 * sum(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses)))

    def info(self) -> Any:
        """Returns rollserve's `/info`."""
        return httpx.get(f"{self.url}/info", trust_env=False).json()

    def __call__(self, workload: Workload) -> Figure:
        result = measure(self.url, workload)
        return Figure(result.tokens_per_second, result.longest_pause)


@cache
def install(peer: str, model: Model) -> Path:
    command = [_HERE / "install-peers", PEERS, peer, model.folder, model.name]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return PEERS / peer


@contextmanager
def serving(
    command: list[object], health: str, environment: Mapping[str, str]
) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", PEERS / "logs" / f"{port}.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    began = time.monotonic()
    with (
        log.open("w") as output,
        subprocess.Popen(
            arguments, stdout=output, stderr=output, env={**os.environ, **environment}
        ) as server,
    ):
        try:
            while not _answers(url + health):
                if server.poll() is not None or time.monotonic() - began > _STARTUP_SECONDS:
                    raise SystemExit(f"{arguments[0]} did not start. See {log}.")
                time.sleep(0.1)
            yield Running(url, psutil.Process(server.pid), time.monotonic() - began)
        finally:
            server.terminate()


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, verify=False, trust_env=False).is_success  # it is plain HTTP
    except httpx.TransportError:
        return False


@contextmanager
def rollserve(model: Model, **options: object) -> Iterator[Running]:
    """Without speculation, unless it is asked for: the workloads' prose is too easy to draft."""
    options = {"speculative_length": 0} | options
    environment = {f"OPTION_{key.upper()}": str(value) for key, value in options.items()}
    command: list[object] = [sys.executable, "-m", "rollserve", "serve", model.folder]
    with serving(command, "/ping", environment | {"OPTION_FALLBACK": "false"}) as running:
        yield running


def gguf_file(model: Model, kind: str) -> Path:
    """Returns the model as llama.cpp's own tools convert it."""
    return install("llama.cpp", model) / f"{model.name}.{kind}.gguf"


@contextmanager
def llama_cpp(model: Model, kind: str) -> Iterator[Measure]:
    file = gguf_file(model, kind)
    command: list[object] = [file.parent / "build/bin/llama-server", "-m", file]
    command += ["--parallel", 16, "--ctx-size", 16 * 1280, "--threads", granted_cores()]
    with serving(command, "/health", {}) as running:
        yield running


@contextmanager
def vllm(model: Model) -> Iterator[Measure]:
    """In bf16 where the CPU has it. Elsewhere that reads prompts five times more slowly."""
    python = install("vllm", model) / "env/bin/python"
    command: list[object] = [
        python,
        "-m",
        "vllm.entrypoints.openai.api_server",
        "--model",
        model.folder,
    ]
    command += [
        "--dtype",
        "bfloat16" if HAS_BF16 else "float32",
        "--max-model-len",
        2048,
    ]
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: granted_cores()]))
    environment = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": cores}
    with serving(command, "/health", environment | {"VLLM_HOST_IP": "127.0.0.1"}) as running:
        yield running


@contextmanager
def openvino(model: Model, kind: str) -> Iterator[Measure]:
    """In process, which spares it HTTP, since its Python package has no server."""
    home = install("openvino", model)
    command = [home / "env/bin/python", _HERE / "openvino_loop.py", home / f"{model.name}.{kind}"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as loop:

        def run(workload: Workload) -> Figure:
            assert loop.stdin
            assert loop.stdout
            print(
                json.dumps([asdict(workload), workload.make_requests()]),
                file=loop.stdin,
                flush=True,
            )
            return Figure(*json.loads(loop.stdout.readline()))

        yield run


@contextmanager
def generate(model: Model) -> Iterator[Measure]:
    """transformers in process, in fp32, in static batches of one request for each client."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model.folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    network = AutoModelForCausalLM.from_pretrained(model.folder, dtype=torch.float32)

    def run(workload: Workload) -> Figure:
        jobs, tokens = workload.make_requests(), 0
        sampling: dict[str, object] = {"do_sample": bool(workload.temperature)}
        if workload.temperature:
            sampling |= {"temperature": workload.temperature, "top_p": workload.top_p, "top_k": 0}
        began = time.perf_counter()
        for first in range(0, len(jobs), workload.clients):
            prompts, lengths = zip(*jobs[first : first + workload.clients], strict=True)
            batch = tokenizer(list(prompts), return_tensors="pt", padding=True)
            exactly = {"min_new_tokens": max(lengths), "max_new_tokens": max(lengths)}
            network.generate(**batch, **exactly, **sampling, pad_token_id=tokenizer.pad_token_id)
            tokens += (
                int(batch.attention_mask.sum()) if workload.counts == "prompt" else sum(lengths)
            )
        return Figure(tokens / (time.perf_counter() - began))

    yield run
