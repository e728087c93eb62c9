"""rollserve over HTTP against transformers' `generate` in process, on the same workloads."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollserve.bench.client import measure
from rollserve.bench.workloads import WORKLOADS, Workload


@contextmanager
def serving(model: str, rolling_batch: str) -> Iterator[str]:
    command = [sys.executable, "-m", "rollserve", "serve", model, "--port", "0"]
    environment = {**os.environ, "OPTION_ROLLING_BATCH": rolling_batch}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            for line in server.stderr:
                print(line, end="", file=sys.stderr)
                if ready := re.search(r"Ready in .* at (\S+)", line):
                    threading.Thread(target=server.stderr.read, daemon=True).start()
                    yield ready[1]
                    return
            raise SystemExit("The server did not start.")
        finally:
            server.terminate()


def static_batches(model: Any, tokenizer: Any, workload: Workload) -> float:
    """Tokens a second in batches of as many requests as there are clients, padded on the left."""
    jobs, tokens = workload.jobs(), 0
    began = time.perf_counter()
    for first in range(0, len(jobs), workload.clients):
        prompts, lengths = zip(*jobs[first : first + workload.clients], strict=True)
        batch = tokenizer(list(prompts), return_tensors="pt", padding=True)
        model.generate(
            **batch,
            do_sample=False,
            min_new_tokens=max(lengths),
            max_new_tokens=max(lengths),
            pad_token_id=tokenizer.pad_token_id,
        )
        tokens += int(batch.attention_mask.sum()) if workload.counts == "prompt" else sum(lengths)
    return tokens / (time.perf_counter() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--rolling-batch", default="auto", help="scheduler for that backend")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    static_batches(model, tokenizer, Workload("warm-up", 1, 1, (8, 8), (8, 8)))

    with serving(arguments.model, arguments.rolling_batch) as url:
        print("| Workload | rollserve, tok/s | `generate`, tok/s | Ratio |\n|---|--:|--:|--:|")
        for workload in (WORKLOADS[name] for name in arguments.workload or WORKLOADS):
            rounds = [  # in turn, so that a slow spell of the machine's falls on both
                (
                    measure(url, workload).tokens_per_second,
                    static_batches(model, tokenizer, workload),
                )
                for _ in range(arguments.repeats)
            ]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"| {workload.name} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
