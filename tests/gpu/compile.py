"""Compiles every kernel for each supported card, with no GPU: `python -m tests.gpu.compile`.

The launches are those that the ops really make, on tensors with no memory behind them. They go
through Triton's own binder, so it specialises them as it would on a card.
"""

import re
import subprocess
import sys
import tempfile
from multiprocessing import get_context
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from rollserve.kernels.base import Affine, AttentionParams, Batch, NormParams, Rotary, Span
from rollserve.kernels.triton.card import Card
from rollserve.kernels.triton.ops import TritonOps

# The shared memory that one program may have, in KiB: T4, A100, A10G, L4 and L40S, H100, B200,
# RTX PRO 6000.
CARDS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
MAX_SPILL = 512  # bytes a thread
MULTIPLY = ("linear", "attend_prompts", "attend_tokens")
META = torch.device("meta")


def attentions():
    def rotary(pairs):
        return Rotary(torch.empty(8, 2, pairs, device=META))

    norm = NormParams(Affine(torch.empty(128)), 1e-6, centre=False)
    yield AttentionParams(16, 8, 128, 1, rotary(64), query_norm=norm, key_norm=norm)  # Qwen3
    yield AttentionParams(16, 8, 256, 1, rotary(128), window=4096, softcap=50)  # Gemma 2
    slopes = torch.empty(71, device=META)
    yield AttentionParams(71, 1, 80, 1, alibi_slopes=slopes, alibi_in_bf16=True, clip=8)


def launcher(ops):
    """Returns a function that launches every kernel, for a step of some number of sequences."""
    matrix = Affine(torch.empty(4096, 4096, device=META), torch.empty(4096, device=META))
    linears = [
        ops.linear(matrix, activation, gate, bits)
        for activation, gate in ((None, None), ("silu", matrix))
        for bits in (None, 8)
    ]
    norm = ops.norm(NormParams(Affine(torch.empty(8192), torch.empty(8192)), 1e-5, True))
    layers = {ops.attention(spec): spec for spec in attentions()}

    def launch(count):
        def rows(width, dtype=ops.dtype, count=count):
            return torch.empty(count, width, dtype=dtype, device=META)

        for linear in linears:
            linear(rows(4096))
        norm(rows(8192), rows(8192))
        ops.sample(*[rows(151_936, torch.float32)] * 2, rows(10, torch.float64))
        spans = [Span(0, 9, [0]), *[Span(3, 4, [1] * count)] * count]
        for attend, spec in layers.items():
            batch = Batch.of(spans, torch.device("cpu"))
            width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
            attend(rows(width, count=9 + count), batch)

    return launch


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def compile_for(capability, dtype):
    """Returns a summary of the kernels, and what is wrong with any."""
    target, compiled = GPUTarget("cuda", capability, 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    run = triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **named):
        kernel = run(function, *arguments, warmup=True, **named)
        compiled[kernel.hash] = kernel

    card = Card(capability, 100, CARDS[capability] << 10)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(Card, "of", return_value=card),
    ):
        launch = launcher(TritonOps(META, dtype))
        for count in (1, 32, 64, 128, 256, 1024):  # sizes that start-up runs
            launch(count)
        num_at_start = len(compiled)
        for count in (2, 7, 16, 17, 100, 333, 5000):
            launch(count)

    problems = ["a kernel is compiled after start-up"] * (len(compiled) > num_at_start)
    spills = {kernel: spilled_bytes(kernel) for kernel in compiled.values()}
    for kernel, spill in spills.items():
        if kernel.metadata.shared > card.shared_bytes:
            problems.append(f"{kernel.name} takes {kernel.metadata.shared} bytes of shared memory")
        if spill > MAX_SPILL:
            problems.append(f"{kernel.name} spills {spill} bytes")
        if (
            card.has_tensor_cores(dtype)
            and kernel.name in MULTIPLY
            and "mma" not in kernel.asm["ptx"]
        ):
            problems.append(f"{kernel.name} uses no tensor cores")
    shared = max(kernel.metadata.shared for kernel in spills) / 1024
    summary = (
        f"{len(spills)} kernels, up to {shared:g} KiB shared and {max(spills.values())} B spilled"
    )
    return f"sm_{capability}, {dtype}: {summary}", problems


def main():
    """Takes capabilities as arguments, and by default all."""
    # fp32 serves the proof's reference step. Its tiles are the same on every card.
    jobs = [
        (75, torch.float16),
        (75, torch.float32),
        *((c, torch.bfloat16) for c in CARDS if c > 75),
    ]
    jobs = [job for job in jobs if str(job[0]) in sys.argv[1:] or not sys.argv[1:]]
    failed = False
    # A process for each, as Triton keeps its first target.
    with get_context("fork").Pool(maxtasksperchild=1) as pool:
        for summary, problems in pool.starmap(compile_for, jobs, chunksize=1):
            print(summary, *problems, sep="\n  ")
            failed |= bool(problems)
    sys.exit(failed)


if __name__ == "__main__":
    main()
