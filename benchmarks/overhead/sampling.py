"""Prints the CPU microseconds that the installed rollserve takes to sample a row of logits."""

import time
from importlib import import_module
from statistics import median

import numpy as np

from rollserve.engine.types import Request, SamplingParams
from rollserve.kernels.cpu import instruction_sets

# A whole batch, which is far larger than the processor's caches, as it is in a server.
logits = np.random.default_rng(0).standard_normal((256, 151_936), np.float32) * 3
request = Request([0], 100, SamplingParams(temperature=0.7, top_k=50, top_p=0.9))
sampling = import_module("rollserve.engine.sampling")  # which differs between the releases
kernels = import_module(f"rollserve.kernels.cpu._{instruction_sets()[0]}")


def seconds_a_step() -> float:
    began = time.process_time()
    if hasattr(kernels, "sample_rows"):
        params = [sampling.sample_params(request, position) for position in range(len(logits))]
        kernels.sample_rows(logits, range(len(logits)), params)
    else:  # the first release, which sampled row by row in NumPy
        sampler = sampling.Sampler(request)
        for row in logits:
            sampler.sample(row)
    return time.process_time() - began


print(1e6 * median(seconds_a_step() for _ in range(9)) / len(logits))
