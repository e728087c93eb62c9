"""The most that this machine could do with a model, from how fast it reads and multiplies."""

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
from rollserve.kernels.quantize import bytes_per_weight
from rollserve.resources import granted_cores


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    flops: float
    integer_ops: float

    @classmethod
    def measure(cls) -> "Machine":
        """The best that torch or our own kernel manages, on a large read and a large product."""
        ops = CpuOps(instruction_sets()[0], granted_cores())
        tall, square = torch.ones(1 << 17, 1024), torch.ones(1024, 1024)
        packed_tall, packed_square = (
            on_tensors(ops, ops.linear(Affine(w))) for w in (tall, square)
        )

        int8, packed_int8 = (
            square.to(torch.int8),
            on_tensors(ops, ops.linear(Affine(square), bits=8)),
        )

        def best(*ways: Callable[[], object]) -> float:
            return min(min(timeit.repeat(way, number=1, repeat=200)) for way in ways)

        read = best(tall.sum, lambda: packed_tall(square[:1]))
        multiply = best(lambda: square @ square, lambda: packed_square(square))
        multiply_int8 = best(lambda: torch._int_mm(int8, int8), lambda: packed_int8(square))
        operations = 2 * len(square) ** 3
        return cls(tall.nbytes / read, operations / multiply, operations / multiply_int8)

    def ceiling(self, model: Model, workload: Workload, int8: bool) -> float:
        """Prompts at full arithmetic speed; then each step at the slower of that and its reads."""
        config: dict[str, int] = json.loads((model.folder / "config.json").read_text())
        width, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
        body = layers * width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
        head = width * config["vocab_size"]

        weight_bytes, rate = (bytes_per_weight(8), self.integer_ops) if int8 else (2, self.flops)
        logits = 2 * head / rate

        def computing(start: float, end: float) -> float:
            attention = 4 * layers * width * (start + end) / 2
            return (end - start) * (2 * body / rate + attention / self.flops)

        shared, own, output = (
            workload.shared_tokens,
            sum(workload.prompt_tokens) / 2,
            sum(workload.output_tokens) / 2,
        )
        prompt = shared + own
        reading = computing(0, shared) + workload.requests * (computing(shared, prompt) + logits)
        context = prompt + output / 2
        step = max(
            workload.clients * (computing(context, context + 1) + logits),
            weight_bytes * (body + head) / self.bytes_per_second,
        )
        seconds = reading + step * (output - 1) * workload.requests / workload.clients
        return workload.requests * (prompt if workload.counts == "prompt" else output) / seconds
