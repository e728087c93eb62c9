"""Runs a workload as a closed loop: each client sends its next request when its last has ended."""

import asyncio
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass

import httpx

from rollserve.bench.workloads import Job, Workload

_TIMEOUT_SECONDS = 600


class BenchError(Exception):
    pass


@dataclass(frozen=True)
class Timing:
    prompt_tokens: int
    output_tokens: int
    first_token: float  # seconds from sending
    last_token: float


@dataclass(frozen=True)
class Result:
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


def measure(url: str, workload: Workload, model: str | None = None) -> Result:
    base = url.rstrip("/").removesuffix("/completions").removesuffix("/v1")
    base = base if "://" in base else f"http://{base}"
    try:
        return asyncio.run(_measure(f"{base}/v1/completions", workload, model))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise BenchError(f"Cannot reach {base} ({error!r}). Is the server running?") from None


async def _measure(url: str, workload: Workload, model: str | None) -> Result:
    unlimited = httpx.Limits(max_connections=None)  # the queue is the server's to keep
    async with httpx.AsyncClient(
        timeout=_TIMEOUT_SECONDS, trust_env=False, limits=unlimited
    ) as http:

        async def client(jobs: Iterator[Job]) -> list[Timing]:
            return [await _complete(http, url, job, model) for job in jobs]

        await client(iter([Job("Warm up.", 4)]))
        jobs = iter(workload.jobs())
        began = time.perf_counter()
        timings = await asyncio.gather(*(client(jobs) for _ in range(workload.clients)))
        return Result(workload, time.perf_counter() - began, [t for ts in timings for t in ts])


async def _complete(http: httpx.AsyncClient, url: str, job: Job, model: str | None) -> Timing:
    body = {
        **job._asdict(),
        **({"model": model} if model else {}),
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    arrivals, usage = [], None
    began = time.perf_counter()
    async with http.stream("POST", url, json=body) as response:
        if response.is_error:
            await response.aread()
            raise BenchError(f"{url} answered {response.status_code}: {response.text.strip()}")
        async for line in response.aiter_lines():
            if not line.startswith("data:") or line.endswith("[DONE]"):
                continue
            record = json.loads(line.removeprefix("data:"))
            if "error" in record:
                raise BenchError(f"{url} broke off a stream: {record['error']}")
            if record.get("choices"):
                arrivals.append(time.perf_counter() - began)
            usage = record.get("usage") or usage
    if not (usage and arrivals):
        raise BenchError(f"{url} must stream tokens and then their usage, as OpenAI does.")
    return Timing(usage["prompt_tokens"], usage["completion_tokens"], arrivals[0], arrivals[-1])
