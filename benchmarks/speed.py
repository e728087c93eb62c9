"""Throughput on the workloads. Contestants stay up and take turns, round after round."""

import argparse
import json
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from operator import truediv
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import servers
from benchmarks.ceiling import Gauge, Machine, describe_machine, share_of_ceiling
from benchmarks.publish import PAGE, publish, table
from benchmarks.servers import Measure, Model
from rollserve.bench.workloads import WORKLOADS, Workload

Figures = dict[str, dict[str, list[servers.Figure]]]  # by contestant, then workload


class Contestant(NamedTuple):
    start: Callable[[Model], AbstractContextManager[Measure]]
    bits: int  # of its weights. It is compared with those that have at least as many


# A cache's pages cost a tenth of a prompt's time when they are first touched, on some virtual
# machines. vLLM touches its own as it starts, and these prompts do so for the others that page.
_FILL_CACHE = Workload("fill", 1, 6, (1024, 1024), (1, 1))


@contextmanager
def rollserve(model: Model, **options: object) -> Iterator[servers.Running]:
    config = json.loads((model.folder / "config.json").read_text())
    width = config["hidden_size"] * config["num_key_value_heads"] // config["num_attention_heads"]
    token_bytes = 2 * config["num_hidden_layers"] * width * (2 if servers.HAS_BF16 else 4)
    size = _FILL_CACHE.requests * 1024 * token_bytes
    with servers.rollserve(model, kv_cache_memory_bytes=size, **options) as measure:
        if (batch_size := measure.info()["max_batch_size"]) < WORKLOADS["crowd"].clients:
            raise SystemExit(
                f"{model.name} is served with a batch of {batch_size}, too small for the race. "
                "Unset any OPTION_MAX_ROLLING_BATCH_SIZE. A model with recurrent states needs the "
                "default cache, as benchmarks/hybrid.py gives it."
            )
        measure(_FILL_CACHE)
        yield measure


@contextmanager
def openvino(model: Model, kind: str) -> Iterator[Measure]:
    with servers.openvino(model, kind) as measure:
        measure(_FILL_CACHE)
        yield measure


_LLAMA_16 = "bf16" if servers.HAS_BF16 else "f16"
CONTESTANTS = {
    "rollserve": Contestant(rollserve, 16),
    "OpenVINO fp16": Contestant(partial(openvino, kind="fp16"), 16),
    f"vLLM {'bf16' if servers.HAS_BF16 else 'fp32'}": Contestant(servers.vllm, 16),
    f"llama.cpp {_LLAMA_16}": Contestant(partial(servers.llama_cpp, kind=_LLAMA_16), 16),
    "transformers generate": Contestant(servers.generate, 16),
    "rollserve scheduler": Contestant(partial(servers.rollserve, rolling_batch="scheduler"), 16),
    "rollserve int8": Contestant(partial(rollserve, quantize="int8"), 8),
    "OpenVINO int8": Contestant(partial(openvino, kind="int8"), 8),
    "llama.cpp q8_0": Contestant(partial(servers.llama_cpp, kind="q8_0"), 8),
    "rollserve int4": Contestant(partial(rollserve, quantize="int4"), 4),
    "llama.cpp q4_k_m": Contestant(partial(servers.llama_cpp, kind="q4_k_m"), 4),
}
OURS = ("rollserve", "rollserve int8", "rollserve int4")


def shortened(workload: Workload) -> Workload:
    """Returns it with one request for each client, unless later ones are to find a prefix."""
    return workload if workload.shared_tokens else replace(workload, requests=workload.clients)


def race(
    model: Model,
    names: list[str],
    workloads: list[Workload],
    repeats: int,
    at_once: int = 99,
    gauge: Gauge | None = None,
) -> Figures:
    """Those with weights of as many bits take turns, so that a slow spell falls on all alike."""
    figures: Figures = {}
    for bits in (16, 8, 4):
        rivals = [name for name in names if CONTESTANTS[name].bits == bits]
        for first in range(0, len(rivals), at_once):
            with ExitStack() as stack:
                running = {
                    name: stack.enter_context(CONTESTANTS[name].start(model))
                    for name in rivals[first : first + at_once]
                }
                for name in running:
                    if gauge and name in OURS:
                        running[name] = gauge.with_ceiling(running[name], model, bits)
                figures = take_turns(running, workloads * repeats, figures)
    return figures


def take_turns(
    running: Mapping[str, Measure], workloads: list[Workload], earlier: Figures
) -> Figures:
    """Measures each on every workload in turn. Returns their figures and the `earlier` ones."""
    figures: Figures = earlier | {name: defaultdict(list) for name in running}
    for measure in running.values():
        measure(Workload("warm-up", 2, 2, (32, 32), (8, 8)))
    for workload, name in product(workloads, running):
        if not _is_far_behind(name, figures, workload.name):
            time.sleep(2)  # a peer's threads spin on for a while after its turn
            figures[name][workload.name].append(figure := running[name](workload))
            print(f"{workload.name:8} {name:22} {figure}", file=sys.stderr, flush=True)
    return figures


def _is_far_behind(name: str, figures: Figures, workload: str) -> bool:
    """Whether a peer has run at under half of another's speed, and so needs no more rounds."""
    best = {
        peer: max(figure.tokens_per_second for figure in own[workload])
        for peer, own in figures.items()
        if own[workload] and not peer.startswith("rollserve")
    }
    return name in best and best[name] < max(best.values()) / 2


def median_speeds(figures: Figures, workloads: list[Workload]) -> dict[str, list[float]]:
    """Returns each contestant's, widest weights first."""
    return {
        name: [
            statistics.median(f.tokens_per_second for f in figures[name][w.name]) for w in workloads
        ]
        for name in sorted(figures, key=lambda name: -CONTESTANTS[name].bits)
    }


def describe(
    model: Model, figures: Figures, workloads: list[Workload], readings: list[Machine]
) -> str:
    medians, rows = median_speeds(figures, workloads), []
    for name, speeds in medians.items():
        pauses = [f.longest_pause for f in figures[name].get("chat", []) if f.longest_pause]
        pause = f"{statistics.median(pauses):.2f}" if pauses else ""
        rows.append([name, *(f"{speed:.1f}" for speed in speeds), pause])
    for ours in filter(medians.__contains__, OURS):
        speeds, bits = medians[ours], CONTESTANTS[ours].bits
        peers = (name for name in medians if not name.startswith("rollserve"))
        if rivals := [medians[name] for name in peers if CONTESTANTS[name].bits >= bits]:
            ratios = map(truediv, speeds, map(max, zip(*rivals, strict=True)))
            rows.append([f"**{ours} / its best peer**", *map("**{:.2f}x**".format, ratios), ""])
        shares = (share_of_ceiling(figures[ours][workload.name]) for workload in workloads)
        rows.append([f"{ours} / the ceiling", *shares, ""])
        highest = (Machine.over(readings, max).ceiling(model, w, bits) for w in workloads)
        least = map("{:.0%}".format, map(truediv, speeds, highest))
        rows.append([f"{ours} / the ceiling at the best rates", *least, ""])
    header = ["Tokens a second", *(w.name for w in workloads), "Longest pause in chat, s"]
    if "chat" not in header:
        header, rows = header[:-1], [row[:-1] for row in rows]
    return f"{_conditions(model, figures, readings)}\n\n{table(header, rows)}"


def _conditions(model: Model, figures: Figures, readings: list[Machine]) -> str:
    runs = [[f.tokens_per_second for f in run] for own in figures.values() for run in own.values()]
    rounds = "One round."
    if runs := [run for run in runs if len(run) > 1]:
        spread = statistics.median((max(run) - min(run)) / statistics.median(run) for run in runs)
        rounds = f"Medians of {len(runs[0])} rounds, whose range is typically {spread:.0%}."
    return f"{model.name}, on {describe_machine(readings)}\n{rounds}"


def draw(medians: dict[str, list[float]], workloads: list[Workload]) -> None:
    figure, names = Figure((11, 3.2), layout="constrained"), list(medians)
    colours = ["#0b6e99" if name.startswith("rollserve") else "#b5b5b5" for name in names]
    plots = figure.subplots(1, len(workloads), sharey=True, squeeze=False)[0]
    for axes, workload, *speeds in zip(plots, workloads, *medians.values(), strict=True):
        axes.bar_label(axes.barh(names, speeds, color=colours), fmt="%.1f", padding=2)
        axes.set(title=f"{workload.name}, tok/s", xticks=[], xlim=(0, 1.3 * max(speeds)))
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
    parser.add_argument("--short", action="store_true", help="send one request for each client")
    parser.add_argument("--at-once", type=int, default=99, help="how many contestants stay up")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    model = Model.fetch(arguments.model)
    names = [name for name in CONTESTANTS if re.search(arguments.only, name)]
    if not names:
        parser.error(f"--only matches none of {', '.join(CONTESTANTS)}")
    workloads = [WORKLOADS[name] for name in arguments.workload or WORKLOADS]
    workloads = list(map(shortened, workloads)) if arguments.short else workloads
    gauge = Gauge()
    figures = race(model, names, workloads, arguments.repeats, arguments.at_once, gauge)
    readings = gauge.readings or [gauge.measure()]
    publish(model.name, describe(model, figures, workloads, readings), arguments.write)
    if arguments.write and arguments.model == servers.HEADLINE:
        draw(median_speeds(figures, workloads), workloads)


if __name__ == "__main__":
    main()
