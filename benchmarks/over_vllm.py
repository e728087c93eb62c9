"""rollserve over vLLM beside `vllm serve`, on a tiny model, where all else costs more than it."""

import argparse
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import servers
from benchmarks.publish import publish, table
from rollserve.bench.workloads import Workload
from rollserve.gpu_check.models import Models

_STREAMS = 256
_WORKLOADS = (
    Workload("greedy", _STREAMS, 2 * _STREAMS, (16, 64), (64, 192)),
    Workload("sampled", _STREAMS, 2 * _STREAMS, (16, 64), (64, 192), temperature=0.7, top_p=0.9),
)
_ENGINE_ARGUMENTS = {"max_num_seqs": _STREAMS, "max_model_len": 512, "kv_cache_memory_bytes": "1G"}
_ENVIRONMENT = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
_ENVIRONMENT |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}


def race(folder: Path, rounds: int) -> dict[str, list[list[float]]]:
    """Returns each server's tokens a second, by workload and round. They take turns."""
    programs = Path(sys.executable).parent
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in _ENGINE_ARGUMENTS.items()]
    options = _ENGINE_ARGUMENTS | {"rolling_batch": "vllm", "fallback": "false"}
    variables = {f"OPTION_{name.upper()}": str(value) for name, value in options.items()}
    # The server behind `vllm serve`. That command needs a package named vllm, and this is vllm-cpu.
    theirs = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", folder, *flags]
    starts = {
        "rollserve over vLLM": servers.serving(
            [programs / "rollserve", "serve", folder], "/ping", _ENVIRONMENT | variables
        ),
        "vllm serve": servers.serving(theirs, "/health", _ENVIRONMENT),
    }
    rates: dict[str, list[list[float]]] = {name: [[] for _ in _WORKLOADS] for name in starts}
    with ExitStack() as stack:
        running = {name: stack.enter_context(start) for name, start in starts.items()}
        for measure in running.values():
            measure(_WORKLOADS[1])  # to warm it up
        for index, workload in list(enumerate(_WORKLOADS)) * rounds:
            for name, measure in running.items():
                rates[name][index].append(rate := measure(workload).tokens_per_second)
                print(f"{workload.name:8} {name:20} {rate:.0f}", file=sys.stderr, flush=True)
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rates = race(Models(Path(scratch), is_rehearsal=True).save("tiny"), arguments.rounds)
    medians = {name: list(map(statistics.median, own)) for name, own in rates.items()}
    rows = [[name, *(f"{rate:,.0f}" for rate in own)] for name, own in medians.items()]
    ratios = (f"**{ours / theirs:.2f}x**" for ours, theirs in zip(*medians.values(), strict=True))
    header = [f"Tokens a second, {_STREAMS} streams", *(each.name for each in _WORKLOADS)]
    publish("over vLLM", table(header, [*rows, ["**Ratio**", *ratios]]), arguments.write)


if __name__ == "__main__":
    main()
