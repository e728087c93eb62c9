"""Runs a workload as a closed loop: each client sends its next request when its last has ended.

The clients often share the server's cores, so they use urllib, which does little for each chunk.
"""

import json
import math
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from http.client import HTTPException
from itertools import chain, pairwise
from multiprocessing import get_context
from multiprocessing.pool import ThreadPool
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from rollserve.bench.workloads import BenchRequest, Workload
from rollserve.config import API_KEY

_TIMEOUT_SECONDS = 600
_CLIENTS_PER_PROCESS = 32
_DIRECT = build_opener(ProxyHandler({}))


class BenchError(Exception):
    """The server under test cannot be reached, or its reply cannot be measured."""


@dataclass(frozen=True)
class Timing:
    """The token counts and latencies of one request."""

    prompt_tokens: int
    output_tokens: int
    first_token: float  # seconds from sending
    last_token: float
    longest_pause: float  # between two of its chunks


@dataclass(frozen=True)
class Result:
    """The measurements of one run of a workload."""

    workload: Workload
    seconds: float
    timings: list[Timing]

    @property
    def tokens_per_second(self) -> float:
        prompts = self.workload.counts == "prompt"
        return (
            sum(t.prompt_tokens if prompts else t.output_tokens for t in self.timings)
            / self.seconds
        )

    @property
    def longest_pause(self) -> float:
        return max(timing.longest_pause for timing in self.timings)


def measure(url: str, workload: Workload, model: str | None = None) -> Result:
    """Sends one warm-up request, then runs the workload and times it."""
    base = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    base = base if "://" in base else f"http://{base}"
    complete = partial(_complete, f"{base}/v1/completions", model, workload)
    requests = workload.make_requests()
    try:
        complete(BenchRequest("Warm up.", 4))
        run = _in_threads if workload.clients <= _CLIENTS_PER_PROCESS else _in_processes
        began, ended, timings = run(complete, requests, workload.clients)
        return Result(workload, ended - began, timings)
    except HTTPError as error:
        reply = error.read().decode(errors="replace").strip()
        raise BenchError(f"{error.url} answered {error.code}: {reply}") from None
    except (OSError, HTTPException, ValueError) as error:
        raise BenchError(f"Cannot use {base} ({error!r}). Is the server running?") from None


_Complete = Callable[[BenchRequest], Timing]
_Run = tuple[float, float, list[Timing]]  # when it began and ended, by a clock that processes share


def _in_threads(complete: _Complete, requests: Sequence[BenchRequest], num_clients: int) -> _Run:
    with ThreadPool(num_clients) as clients:
        began = time.monotonic()
        timings = list(clients.imap_unordered(complete, requests))
        return began, time.monotonic(), timings


def _in_processes(complete: _Complete, requests: Sequence[BenchRequest], num_clients: int) -> _Run:
    """Shares the clients among processes, since one cannot read all that a GPU streams."""
    count, context = math.ceil(num_clients / _CLIENTS_PER_PROCESS), get_context("spawn")
    shares = [
        (complete, requests[i::count], len(range(i, num_clients, count))) for i in range(count)
    ]
    with context.Pool(count, initializer=context.Barrier(count).wait) as pool:
        began, ended, timings = zip(*pool.starmap(_in_threads, shares, 1), strict=True)
    return min(began), max(ended), list(chain(*timings))


def _complete(
    url: str, model: str | None, workload: Workload, bench_request: BenchRequest
) -> Timing:
    """Streams one completion, and times its first and last tokens."""
    body = {
        **bench_request._asdict(),
        **({"model": model} if model else {}),
        "temperature": workload.temperature,
        "top_p": workload.top_p,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    if key := os.getenv(API_KEY):
        request.add_unredirected_header("Authorization", f"Bearer {key.strip()}")
    arrivals = []
    usage = None
    began = time.perf_counter()
    with _DIRECT.open(request, timeout=_TIMEOUT_SECONDS) as response:
        for line in response:
            if not line.startswith(b"data:") or line.rstrip().endswith(b"[DONE]"):
                continue
            record = json.loads(line.removeprefix(b"data:"))
            if "error" in record:
                raise BenchError(f"{url} broke off a stream: {record['error']}")
            if record.get("choices"):
                arrivals.append(time.perf_counter() - began)
            usage = record.get("usage") or usage
    if not (usage and arrivals):
        raise BenchError(f"{url} must stream tokens and then their usage, as OpenAI does.")
    pause = max((later - earlier for earlier, later in pairwise(arrivals)), default=0)
    counts = usage["prompt_tokens"], usage["completion_tokens"]
    return Timing(*counts, arrivals[0], arrivals[-1], pause)
