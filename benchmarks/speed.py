"""Throughput on the four workloads. All contestants stay up and take turns, round after round."""

import argparse
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from operator import truediv
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import servers
from benchmarks.ceiling import Machine
from benchmarks.publish import PAGE, publish, table
from benchmarks.servers import Measure, Model
from rollserve.bench.workloads import WORKLOADS, Workload
from rollserve.kernels.cpu import instruction_sets
from rollserve.resources import granted_cores

Figures = dict[str, dict[str, list[float]]]  # by contestant, then workload


class Contestant(NamedTuple):
    start: Callable[[Model], AbstractContextManager[Measure]]
    rival_of: str | None = None


CONTESTANTS = {
    "rollserve": Contestant(servers.rollserve),
    "llama.cpp f16": Contestant(partial(servers.llama_cpp, kind="f16"), "rollserve"),
    "llama.cpp bf16": Contestant(partial(servers.llama_cpp, kind="bf16"), "rollserve"),
    "OpenVINO fp16": Contestant(partial(servers.openvino, kind="fp16"), "rollserve"),
    "vLLM fp32": Contestant(servers.vllm, "rollserve"),
    "transformers generate": Contestant(servers.generate, "rollserve"),
    "rollserve int8": Contestant(partial(servers.rollserve, quantize="int8")),
    "llama.cpp q8_0": Contestant(partial(servers.llama_cpp, kind="q8_0"), "rollserve int8"),
    "OpenVINO int8": Contestant(partial(servers.openvino, kind="int8"), "rollserve int8"),
    "rollserve int4": Contestant(partial(servers.rollserve, quantize="int4")),
    "rollserve scheduler": Contestant(partial(servers.rollserve, rolling_batch="scheduler")),
}


def race(model: Model, names: list[str], workloads: list[Workload], repeats: int) -> Figures:
    figures: Figures = {name: defaultdict(list) for name in names}
    with ExitStack() as stack:
        running = {name: stack.enter_context(CONTESTANTS[name].start(model)) for name in names}
        for measure in running.values():
            measure(Workload("warm-up", 2, 2, (32, 32), (8, 8)))
        for workload in workloads * repeats:  # in turn, so that a slow spell falls on all alike
            for name, measure in running.items():
                figures[name][workload.name].append(speed := measure(workload))
                print(f"{workload.name:8} {name:22} {speed:7.1f}", file=sys.stderr, flush=True)
    return figures


def describe(model: Model, figures: Figures, workloads: list[Workload], machine: Machine) -> str:
    medians = {
        name: [statistics.median(runs[w.name]) for w in workloads] for name, runs in figures.items()
    }
    rows = [[name, *(f"{speed:.1f}" for speed in speeds)] for name, speeds in medians.items()]
    for ours, speeds in medians.items():
        if rivals := [medians[name] for name in medians if CONTESTANTS[name].rival_of == ours]:
            best = [max(column) for column in zip(*rivals, strict=True)]
            ceilings = [machine.ceiling(model, w, int8="int8" in ours) for w in workloads]
            rows += [
                [
                    f"**{ours} / its best peer**",
                    *map("**{:.2f}x**".format, map(truediv, speeds, best)),
                ],
                ["Its ceiling", *map("{:.0f}".format, ceilings)],
                ["Ceiling / best peer", *map("{:.2f}x".format, map(truediv, ceilings, best))],
                ["Share of the ceiling", *map("{:.0%}".format, map(truediv, speeds, ceilings))],
            ]
    runs = [run for by_workload in figures.values() for run in by_workload.values()]
    spread = statistics.median((max(run) - min(run)) / statistics.median(run) for run in runs)
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    rounds = (
        f"Medians of {len(runs[0])} rounds, whose range is typically {spread:.0%}."
        if len(runs[0]) > 1
        else "One round."
    )
    return (
        f"{model.name}, on {granted_cores()} cores of an {cpu[1] if cpu else 'unnamed CPU'} "
        f"({instruction_sets()[0]}), which read {machine.bytes_per_second / 1e9:.0f} GB/s and "
        f"multiplied at {machine.flops / 1e9:.0f} GFLOP/s, or {machine.integer_ops / 1e9:.0f} "
        f"GOP/s in int8.\n{rounds}\n\n"
    ) + table(["Tokens a second", *(w.name for w in workloads)], rows)


def draw(figures: Figures, workloads: list[Workload]) -> None:
    figure, names = Figure((11, 3.6), layout="constrained"), list(figures)
    colours = ["#0b6e99" if name.startswith("rollserve") else "#b5b5b5" for name in names]
    for axes, workload in zip(
        figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0], workloads, strict=True
    ):
        speeds = [statistics.median(figures[name][workload.name]) for name in names]
        axes.bar_label(axes.barh(names, speeds, color=colours), fmt="%.0f", padding=2)
        axes.set(title=f"{workload.name}, tok/s", xticks=[], xlim=(0, 1.2 * max(speeds)))
        axes.set(frame_on=False, ylim=(len(names) - 0.5, -0.5))
        axes.tick_params(left=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=servers.SMOLLM)
    parser.add_argument("--only", default="", help="a regular expression for contestants' names")
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    model = Model.fetch(arguments.model)
    names = [name for name in CONTESTANTS if re.search(arguments.only, name)]
    if not names:
        parser.error(f"--only matches none of {', '.join(CONTESTANTS)}")
    workloads = [WORKLOADS[name] for name in arguments.workload or WORKLOADS]
    figures = race(model, names, workloads, arguments.repeats)
    publish(model.name, describe(model, figures, workloads, Machine.measure()), arguments.write)
    if arguments.write and arguments.model == servers.SMOLLM:
        draw(figures, workloads)


if __name__ == "__main__":
    main()
