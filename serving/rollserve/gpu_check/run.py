"""Runs each stage in a process of its own, so that a crash or a hang costs no other its result."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rollserve.config.placement import python_command

_LOG_LINES = 40


class Stage(NamedTuple):
    seconds: int  # its time limit
    is_timed: bool = False  # so it has the machine to itself


STAGES = {
    "start": Stage(300),
    "falcon": Stage(300),
    "gemma": Stage(300),
    "int8": Stage(300),
    "long": Stage(120),
    "server": Stage(420),
    "vllm": Stage(900, is_timed=True),  # not for its speed, but as it counts the free memory
    "throughput": Stage(600, is_timed=True),
    "vllm-throughput": Stage(900, is_timed=True),
    "bandwidth": Stage(900, is_timed=True),
}


class StageResult(NamedTuple):
    stage: str
    result: Literal["passed", "failed", "timed out", "skipped"]
    seconds: float
    figures: dict[str, Any]  # those that it had measured when it ended
    log: str  # its last lines, unless it passed


def run_stages(names: Sequence[str], jobs: int, rehearse: bool) -> Iterator[StageResult]:
    """Yields each stage's result as it ends. Of the untimed ones, `jobs` run at once."""
    with ThreadPool(jobs) as pool:
        untimed = [name for name in names if not STAGES[name].is_timed]
        yield from pool.imap_unordered(lambda name: _run(name, rehearse), untimed)
    yield from (_run(name, rehearse) for name in names if STAGES[name].is_timed)


def _run(name: str, rehearse: bool) -> StageResult:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="rollserve-gpu-check-") as folder:
        log, figures = Path(folder, "log"), Path(folder, "figures.json")
        command = python_command(sys.executable, "rollserve.gpu_check.stage", name, str(figures))
        with log.open("w") as output:
            process = subprocess.Popen(
                [*command, *["rehearse"] * rehearse],
                stdout=output,
                stderr=output,
                env=_environment(),
                start_new_session=True,  # so that its server can be found even if it has crashed
            )
        try:
            status = process.wait(STAGES[name].seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        found = json.loads(figures.read_text()) if figures.exists() else {}
        seconds = round(time.monotonic() - began, 1)
        if status == 0:
            return StageResult(
                name, "skipped" if "skipped" in found else "passed", seconds, found, ""
            )
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
        return StageResult(name, "timed out" if status is None else "failed", seconds, found, tail)


def _environment() -> dict[str, str]:
    """Returns ours, without a deployment's settings, which would apply to the stages' servers."""
    kept = (
        "CUDA",
        "NVIDIA",
        "TRITON",
        "TORCH",
        "PYTHON",
        "PYTORCH",
        "LD_",
        "XDG_",
        "OMP_",
        "VLLM_",
    )
    plain = ("PATH", "HOME", "TMPDIR", "LANG", "USER", "CC", "CPATH", "LIBRARY_PATH")
    environ = {k: v for k, v in os.environ.items() if k in plain or k.startswith(kept)}
    return environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
