"""A real `rollserve serve` for a stage to call, on a free loopback port."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import torch

from rollserve.gpu_check.models import require

_DIRECT = build_opener(ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    worker_pid: int  # the first

    def open(self, route: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        return _DIRECT.open(Request(self.url + route, data, {"Content-Type": "application/json"}))

    def call(self, route: str, body: object = None) -> Any:
        with self.open(route, body) as response:
            return json.load(response)


@contextmanager
def serving(folder: Path, backend: str = "native", **properties: object) -> Iterator[Server]:
    """Serves by a backend's fastest candidate, on one GPU. The log goes to ours."""
    if backend == "vllm" and not torch.cuda.is_available():  # a rehearsal, which need not compile
        properties |= {"enforce_eager": True, "kv_cache_memory_bytes": "256MiB"}
    properties |= {"rolling_batch": backend, "fallback": False, "tensor_parallel_degree": 1}
    lines = ["maxWorkers=1", *(f"option.{key}={value}" for key, value in properties.items())]
    (folder / "serving.properties").write_text("\n".join(lines))
    command = [sys.executable, "-m", "rollserve", "serve", str(folder), "--port", "0"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout
    try:
        log = ""
        while "Ready in" not in log and (line := process.stdout.readline()):
            log += line
            sys.stdout.write(line)
        threading.Thread(target=sys.stdout.writelines, args=[process.stdout], daemon=True).start()
        require("Ready in" in log, "The server did not start.")
        (url,), pids = re.findall(r"Listening on (\S+)", log), re.findall(r"Worker (\d+) is", log)
        yield Server(url, int(pids[-1]))
    finally:
        process.terminate()
        process.wait()
