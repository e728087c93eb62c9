"""The most that this machine could do with 16-bit weights and fp32 sums."""

import json
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.servers import Model
from rollserve.bench.workloads import Workload
from rollserve.kernels.base import Affine, on_tensors
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.resources import granted_cores


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls) -> "Machine":
        """The best that torch or our own kernel manages, on a large read and a large product."""
        ops = CpuOps(instruction_sets()[0], granted_cores())
        tall, square = torch.ones(1 << 17, 1024), torch.ones(1024, 1024)
        packed_tall, packed_square = (
            on_tensors(ops, ops.linear(Affine(w))) for w in (tall, square)
        )

        def best(*ways: Callable[[], object]) -> float:
            return min(min(timeit.repeat(way, number=1, repeat=30)) for way in ways)

        read = best(tall.sum, lambda: packed_tall(square[:1]))
        multiply = best(lambda: square @ square, lambda: packed_square(square))
        return cls(tall.nbytes / read, 2 * len(square) ** 3 / multiply)

    def ceiling(self, model: Model, workload: Workload) -> float:
        """Prompts at full arithmetic speed; then each step at the slower of that and its reads."""
        config: dict[str, int] = json.loads((model.folder / "config.json").read_text())
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
        body = layers * width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
        head = width * config["vocab_size"]

        def flops(start: float, end: float) -> float:
            return (end - start) * (2 * body + 4 * layers * width * (start + end) / 2)

        shared, own, output = (
            workload.shared_tokens,
            sum(workload.prompt_tokens) / 2,
            sum(workload.output_tokens) / 2,
        )
        prompt = shared + own
        reading = (
            flops(0, shared) + workload.requests * (flops(shared, prompt) + 2 * head)
        ) / self.flops
        context = prompt + output / 2
        step = max(
            workload.clients * (flops(context, context + 1) + 2 * head) / self.flops,
            2 * (body + head) / self.bytes_per_second,
        )
        seconds = reading + step * (output - 1) * workload.requests / workload.clients
        return workload.requests * (prompt if workload.counts == "prompt" else output) / seconds
