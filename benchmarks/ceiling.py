"""The most that this machine could do with 16-bit weights and fp32 sums."""

import json
import timeit
from dataclasses import dataclass

import torch

from benchmarks.servers import Model
from rollserve.bench.workloads import Workload


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    flops: float

    @classmethod
    def measure(cls) -> "Machine":
        """By torch's own kernels, at their best in twenty tries: a sum, and a large product."""
        vector, matrix = torch.ones(1 << 27), torch.ones(2048, 2048)
        read, multiply = (
            min(timeit.repeat(work, number=1, repeat=20))
            for work in (vector.sum, lambda: matrix @ matrix)
        )
        return cls(vector.nbytes / read, 2 * len(matrix) ** 3 / multiply)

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
