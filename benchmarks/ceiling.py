"""The most that this machine could do with a model, from how fast it reads and multiplies."""

import ctypes
import json
import re
import statistics
import subprocess
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.servers import Figure, Measure, Model
from rollserve.backends.native.bit_widths import head_bits
from rollserve.bench.workloads import Workload
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu.arena import huge_pages
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.quantize import bytes_per_weight
from rollserve.resources import granted_cores

_HERE = Path(__file__).parent
_CSRC = _HERE.parent / "serving/rollserve/kernels/cpu/csrc"
# bf16 weights take 75.3% of their size where the kernels compress them.
_IS_COMPRESSED = CpuOps(instruction_sets()[0], 1).kernels.COMPRESSES_BF16
_BYTES_PER_WEIGHT = {16: 1.506 if _IS_COMPRESSED else 2, 8: 1, 4: 4.8 / 8}
# A core's streams, the bytes that it prefetches ahead, and whether it does so as non-temporal.
_WAYS_TO_READ = (1, 6144, True), (1, 12288, False), (2, 4096, False), (4, 0, False)
_PEAK_STEPS = 3 << 20  # for each instruction: about 12 ms


@dataclass(frozen=True)
class Machine:
    reads: list[float]  # bytes a second, in each of the ways to read
    peaks: dict[tuple[int, str], float]  # operations a second, by the weights' bits and instruction

    @classmethod
    def over(cls, readings: list["Machine"], combine: Callable[[list[float]], float]) -> "Machine":
        """Combines each rate over the readings, as by `max` or a mean."""
        reads = [combine(list(way)) for way in zip(*(r.reads for r in readings), strict=True)]
        peaks = {key: combine([r.peaks[key] for r in readings]) for key in readings[0].peaks}
        return cls(reads, peaks)

    @property
    def bytes_per_second(self) -> float:
        return max(self.reads)

    def best(self, bits: int) -> tuple[float, str]:
        """Returns the rate and the name of the fastest instruction that such weights can use."""
        return max((rate, name) for (width, name), rate in self.peaks.items() if width >= bits)

    def ceiling(self, model: Model, workload: Workload, bits: int) -> float:
        """Prompts at the peak rate; then each step at the slower of that and its reads."""
        config: dict[str, int] = json.loads((model.folder / "config.json").read_text())
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
        experts, chosen = config.get("num_local_experts", 1), config.get("num_experts_per_tok", 1)
        # Of the experts, a step reads those that any token chose, if choices are independent.
        read = experts * (1 - (1 - chosen / experts) ** workload.clients)
        body, body_read = (
            layers * width * (2 * width + 2 * kv_width + 3 * count * config["intermediate_size"])
            for count in (chosen, read)
        )
        head = width * config["vocab_size"]
        head_bytes = head * (
            bytes_per_weight(head_bits(4)) if bits == 4 else _BYTES_PER_WEIGHT[bits]
        )
        weight_bytes = body_read * _BYTES_PER_WEIGHT[bits] + head_bytes
        logits = 2 * head / self.best(max(bits, 8))[0]

        def computing(start: float, end: float) -> float:
            attention = 4 * layers * width * (start + end) / 2
            return (end - start) * (2 * body / self.best(bits)[0] + attention / self.best(16)[0])

        shared, lengths = workload.shared_tokens, workload.lengths()
        seconds = computing(0, shared)
        for own, output in lengths:
            context = shared + own + output / 2
            share_of_reading = weight_bytes / self.bytes_per_second / workload.clients
            seconds += computing(shared, shared + own) + logits
            seconds += (output - 1) * max(
                computing(context, context + 1) + logits, share_of_reading
            )
        counted = (
            shared + own if workload.counts == "prompt" else output for own, output in lengths
        )
        return sum(counted) / seconds


class Gauge:
    """Measures the machine quickly, since a shared host changes by the minute."""

    def __init__(self) -> None:
        self.readings: list[Machine] = []
        self._folder = TemporaryDirectory()
        self._peak = self._compile("peak.cpp")
        self._read = ctypes.CDLL(self._compile("read.cpp", "-shared", "-fPIC")).read_memory
        self._read.argtypes = ctypes.c_void_p, *[ctypes.c_int64] * 4
        self._memory = huge_pages(1 << 30).fill_(1)  # far more than the caches hold

    def measure(self, repeats: int = 10) -> Machine:
        """Each repeat takes about a sixth of a second on two cores."""
        self.readings.append(Machine(self._reading_rates(repeats), self._peak_rates(repeats)))
        return self.readings[-1]

    def with_ceiling(self, measure: Measure, model: Model, bits: int) -> Measure:
        """Returns a `measure` whose figures have their ceiling, from the rates just after each."""
        return lambda workload: measure(workload)._replace(
            ceiling=self.measure().ceiling(model, workload, bits)
        )

    def _compile(self, source: str, *flags: str) -> str:
        output = f"{self._folder.name}/{Path(source).stem}"
        flags += "-std=c++17", "-O2", "-march=native", f"-I{_CSRC}"
        subprocess.run(["c++", *flags, str(_HERE / source), "-o", output], check=True)
        return output

    def _reading_rates(self, repeats: int) -> list[float]:
        """Returns the bytes a second that all cores sustain, in each of the ways to read."""
        shares = self._memory.view(-1, 4096).chunk(granted_cores())

        def rate(way: tuple[int, int, bool], share: torch.Tensor) -> float:
            read = partial(self._read, share.data_ptr(), share.nbytes, *way)
            return share.nbytes * repeats / timeit.timeit(read, number=repeats)

        with ThreadPoolExecutor(granted_cores()) as pool:
            return [sum(pool.map(partial(rate, way), shares)) for way in _WAYS_TO_READ]

    def _peak_rates(self, repeats: int) -> dict[tuple[int, str], float]:
        """Runs peak.cpp on all cores at once, and adds up their rates."""
        with ThreadPoolExecutor(granted_cores()) as pool:
            run = partial(subprocess.check_output, text=True)
            outputs = list(
                pool.map(run, [[self._peak, str(repeats * _PEAK_STEPS)]] * granted_cores())
            )
        peaks: dict[tuple[int, str], float] = {}
        for bits, name, rate in map(str.split, "".join(outputs).splitlines()):
            key = int(bits), name.replace("-products", " products")
            peaks[key] = peaks.get(key, 0) + float(rate)
        return peaks


def share_of_ceiling(turns: list[Figure]) -> str:
    """Returns the median of the turns' shares, and of their ceilings."""
    share = statistics.median(turn.tokens_per_second / turn.ceiling for turn in turns)
    return f"{share:.0%} of {statistics.median(turn.ceiling for turn in turns):.1f}"


def describe_machine(readings: list[Machine]) -> str:
    """Names the CPU, and gives the medians of its measured rates."""
    cpu = dict(re.findall(r"(?m)^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    reads = sorted(reading.bytes_per_second / 1e9 for reading in readings)
    peaks = {bits: statistics.median_low(r.best(bits) for r in readings) for bits in (16, 8, 4)}
    rates = (
        f"{rate / 1e9:.0f} with {bits}-bit weights ({by})" for bits, (rate, by) in peaks.items()
    )
    return (
        f"{granted_cores()} cores of an {cpu.get('model name', 'unnamed CPU')} "
        f"(family {cpu.get('cpu family')}, model {cpu.get('model')}; {instruction_sets()[0]}). "
        f"They read {statistics.median(reads):.0f} GB/s ({reads[0]:.0f} to {reads[-1]:.0f}), "
        f"and their peak in GOP/s is {', '.join(rates)}."
    )
