"""rollserve's share of the ceiling on one workload, with the machine measured during each turn.

A shared host changes speed several times in a turn, so a reading taken afterwards says little about
it. Here the server is suspended twice a second for a short reading, and that time is not counted.
"""

import argparse
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack

from benchmarks import servers, speed
from benchmarks.ceiling import Gauge, Machine, describe_machine
from benchmarks.publish import publish, table
from benchmarks.servers import Model, Running
from rollserve.bench.client import measure
from rollserve.bench.workloads import WORKLOADS, Workload

_SECONDS_BETWEEN_READINGS = 0.5


def take_turn(server: Running, workload: Workload, gauge: Gauge) -> tuple[float, Machine]:
    """Returns the tokens a second while the server ran, and the machine's mean rates meanwhile."""
    processes = server.process, *server.process.children(recursive=True)
    readings, pauses = [], []
    with ThreadPoolExecutor(1) as pool:
        turn = pool.submit(lambda: (measure(server.url, workload), time.perf_counter()))
        while wait([turn], _SECONDS_BETWEEN_READINGS).not_done:
            with ExitStack() as resuming:
                for process in processes:
                    resuming.callback(process.resume)
                    process.suspend()
                suspended = time.perf_counter()
                readings.append(gauge.measure(repeats=1))
                pauses.append((suspended, time.perf_counter()))
    if not readings:
        raise SystemExit("The turn ended before its first reading. Choose a larger model.")
    result, ended = turn.result()
    began = ended - result.seconds  # after the request that warms the client up
    paused = sum(max(0, min(stop, ended) - max(start, began)) for start, stop in pauses)
    rate = result.tokens_per_second * result.seconds / (result.seconds - paused)
    return rate, Machine.over(readings, statistics.fmean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=servers.HEADLINE)
    parser.add_argument("--workload", default="prefix", choices=WORKLOADS)
    parser.add_argument("--turns", type=int, default=80)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    model, gauge = Model.fetch(arguments.model), Gauge()
    workload = speed.shortened(WORKLOADS[arguments.workload])
    turns, machines = [], []
    with speed.rollserve(model) as server:
        for _ in range(arguments.turns):
            rate, machine = take_turn(server, workload, gauge)
            ceiling = machine.ceiling(model, workload, 16)
            turns.append((rate, ceiling, 100 * rate / ceiling))
            machines.append(machine)
            read, peak = machine.bytes_per_second / 1e9, machine.best(16)[0] / 1e9
            print(
                f"{rate:.1f} of {ceiling:.1f}: {read:.0f} GB/s, {peak:.0f} GOP/s", file=sys.stderr
            )
    names = "Tokens a second", "The ceiling", "Share, %"
    rows = (
        [name, *(f"{summary(column):.1f}" for summary in (statistics.median, min, max))]
        for name, column in zip(names, zip(*turns, strict=True), strict=True)
    )
    header = [f"`{workload.name}`, 16-bit weights, {len(turns)} turns", "Median", "Least", "Most"]
    text = f"{model.name}, on {describe_machine(machines)}\n\n{table(header, rows)}"
    publish("share", text, arguments.write)


if __name__ == "__main__":
    main()
