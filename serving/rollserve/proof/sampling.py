"""Checks a sampling kernel against its reference in NumPy."""

import numpy as np
import torch

from rollserve.backends.native.device_sampling import DeviceStep
from rollserve.engine.adjustment import Adjustment
from rollserve.engine.host_sampling import HostStep, SampleRows, sample_rows_in_numpy
from rollserve.engine.runner import SampleExtras, SampleParams, Step
from rollserve.kernels.base import Ops
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.stream import Stream
from rollserve.loading.hardware import TRITON
from rollserve.proof.error import tolerance
from rollserve.proof.record import Proof

# Each case has several draws, as one often gives the same token with or without a cut-off.
_CASES = [
    SampleParams(temperature, top_k, top_p, min_p, uniform, wants_logprob=True)
    for temperature, top_k, top_p, min_p in (
        (0.0, 0, 1.0, 0.0),
        (1.5, 0, 1.0, 0.0),
        (2.0, 5, 0.7, 0.0),
        (2.0, 0, 0.6, 0.0),
        (3.0, 0, 1.0, 0.1),
    )
    for uniform in (0.1, 0.3, 0.5, 0.7, 0.9)
]


def prove_sampling(proof: Proof, ops: Ops) -> SampleRows:
    """Checks these ops' sampling kernel, if any. Returns what is to sample on the host."""
    logits = 3 * np.random.default_rng(0).standard_normal((len(_CASES), 2003), np.float32)
    rows, extras = range(len(_CASES)), {}
    sample_rows: SampleRows = ops.sample_rows if isinstance(ops, CpuOps) else sample_rows_in_numpy
    step: Step = HostStep(logits, sample_rows)
    if ops.name == TRITON:
        step = DeviceStep(Stream.of(ops.device).upload(logits, torch.float32), ops)
        allowed = Adjustment(allowed=np.arange(logits.shape[1]) % 3 == 0)
        extras = {0: SampleExtras(allowed), 7: SampleExtras(allowed), 8: SampleExtras(None, 0.5)}
    elif not isinstance(ops, CpuOps):
        return sample_rows
    ours, expected = (
        np.array(each.sample(rows, _CASES, extras)())
        for each in (step, HostStep(logits, sample_rows_in_numpy))
    )
    # Each row is a token and its log-probability, so another token is an error of 1 or more.
    error = float(np.nan_to_num(np.abs(ours - expected), nan=np.inf).max())
    proof.require(error, tolerance(torch.float32), "sampling against its reference in NumPy")
    return sample_rows
