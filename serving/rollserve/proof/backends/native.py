"""Loads and proves the native backend. It reads all the weights only once the cheap steps pass."""

from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from rollserve.backends.native.families import spec_of
from rollserve.backends.native.graphs import StepLimits
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.native.weights import Weights
from rollserve.config.speculation import Speculation
from rollserve.distributed.leader import LeaderRunner, TpGroup
from rollserve.distributed.runner_config import RunnerConfig
from rollserve.engine.loop import RollingEngine
from rollserve.engine.runner import AsyncRunner, CacheGroup
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.types import ModelInfo
from rollserve.errors import StartupError, UnsupportedModelError
from rollserve.kernels.base import Ops
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.quantize import Bits
from rollserve.kernels.torch_ops import TorchOps
from rollserve.loading import memory
from rollserve.loading.context import LoadContext
from rollserve.loading.gpu_defaults import fewest_gpus, with_step_sizes
from rollserve.loading.hardware import TRITON
from rollserve.loading.sliced import VOCAB_SIZE
from rollserve.proof.backends.base import Proved
from rollserve.proof.batching import prove_batching
from rollserve.proof.engine import prove_engine
from rollserve.proof.error import divergence, relative_error, tolerance
from rollserve.proof.gpu import prove_graphs, run_largest_step
from rollserve.proof.kernels import kernel_errors
from rollserve.proof.precision import MAX_DIVERGENCE, choose_mixed_kernels, prove_divergence
from rollserve.proof.probes import make_probes, run_probes
from rollserve.proof.record import Note, Proof, ProofError
from rollserve.proof.reference import Reference, compute_references
from rollserve.proof.routing import MAX_MEDIAN_ERROR, median_error
from rollserve.proof.sampling import prove_sampling


class NativeBackend:
    """The native candidates, which share their reference logits and any other ranks."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._hardware = context.hardware
        self._group: TpGroup | None = None
        self._references: tuple[list[Reference], list[Note]] | None = None

    def prove(self, proof: Proof) -> Proved:
        context = self._context
        if proof.attempt.kernels == TRITON and context.hardware.device.type == "cuda":
            settings = with_step_sizes(context.settings, context.hardware.device)
            context = replace(context, settings=settings)
        with proof.step("load"):
            dtype, bits = context.hardware.requested_dtype, self._weight_bits(proof.attempt.kernels)
            weights = Weights(context.checkpoint, self._spec, dtype, bits)
            self._require_kernels(weights)
            max_model_len, tp_size = self._max_model_len, self._tp_size
            if tp_size > 1 and self._group is None:
                self._group = TpGroup(tp_size, context.settings, context.hardware)
            num_local = self._group.num_local if self._group else 1
            self._hardware = context.hardware.shared_by(num_local)
        with proof.step("kernels"):
            ops = self._hardware.ops(proof.attempt.kernels)
            # The ranks on a host share its memory, whereas each GPU has its own.
            num_sharing = num_local if ops.device.type == "cpu" else 1
            size = weights.num_bytes(ops, num_sharing / tp_size)
            is_widened = ops.weight_bytes(weights.dtype) > weights.dtype.itemsize
            if is_widened and size > memory.free_memory(ops.device):
                raise UnsupportedModelError("plain torch ops need it in fp32, which does not fit")
            context.reserve(size)
            self._prove_kernels(proof, ops, weights)
        if mixed_kernels := self._choose_mixed_kernels(proof, ops, weights):
            ops = self._hardware.ops(mixed_kernels)
        with proof.step("kernels"):
            if ops.name != proof.attempt.kernels:
                self._prove_kernels(proof, ops, weights)
            sample_rows = prove_sampling(proof, ops)
        with proof.step("reference"):
            self._prove_slice(proof, ops)
        with proof.step("load"):
            limits = StepLimits(
                context.settings.max_rolling_batch_size,
                context.settings.max_rolling_batch_prefill_tokens,
                max_model_len,
            )
            graphs = ops.name == TRITON and not (self._group or context.settings.enforce_eager)
            runner = self._build(ops, graphed=limits if graphs else None, bits=bits)
        if mixed_kernels:
            with proof.step("precision"):
                tokens = context.probe_tokens[: max_model_len - 1]
                is_mixed = prove_divergence(proof, runner, tokens)
        else:
            is_mixed = False
        try:
            max_model_len = self._allocate_and_prove(proof, context, runner, limits)
        except ProofError:
            if not is_mixed:
                raise
            runner.set_mixed_precision(False)
            max_model_len = self._allocate_and_prove(proof, context, runner, limits)
        own = _on_this_rank(runner)
        return Proved(
            runner,
            self._spec.vocab_size,
            max_model_len,
            bits=weights.bits,
            tp_size=tp_size,
            cpu_ops=own.ops if isinstance(own.ops, CpuOps) else None,
            token_budget=limits.num_tokens,
            sample_rows=sample_rows,
        )

    def close(self) -> None:
        if self._group:
            self._group.close()
            self._group = None

    def _allocate_and_prove(
        self,
        proof: Proof,
        context: LoadContext,
        runner: NativeRunner | LeaderRunner,
        limits: StepLimits,
    ) -> int:
        """Gives the runner its cache, and proves its batching. Returns the longest sequence."""
        own = _on_this_rank(runner)
        with proof.step("load"):
            step_bytes = self._step_bytes(runner, limits)
            max_model_len = context.allocate(runner, limits.max_model_len, step_bytes)
        with proof.step("batching"):
            probes = make_probes(context.probe_tokens, max_model_len)
            alone = [run_probes(runner, [probe])[0] for probe in probes]
            exact = not isinstance(own.ops, TorchOps) and self._tp_size == 1
            if exact:
                prove_batching(proof, runner, probes, alone, 0)
            elif self._spec.has_experts:
                prove_batching(proof, runner, probes, alone, MAX_MEDIAN_ERROR, median_error)
            else:
                prove_batching(proof, runner, probes, alone, tolerance(own.ops.dtype))
            if own.graphs:
                prove_graphs(proof, own, context.probe_tokens)
            elif own.graphed:
                context.report.warn(
                    "Capturing CUDA graphs failed, so steps are slower. The log says why. "
                    "option.enforce_eager=true skips the attempt."
                )
            if isinstance(runner, AsyncRunner):
                model_info = ModelInfo(
                    "", context.tokenizer, self._spec.vocab_size, max_model_len, frozenset(), False
                )
                scheduler = Scheduler(
                    SchedulerConfig(runner.cache_groups, runner.block_size, 4, 64)
                )
                with closing(RollingEngine(runner, scheduler, model_info)) as engine:
                    prove_engine(proof, engine, probes, own.ops.dtype)
        return max_model_len

    def _step_bytes(self, runner: NativeRunner | LeaderRunner, limits: StepLimits) -> int:
        """Runs a GPU's largest step, and returns the memory that the cache must leave it."""
        device = self._hardware.device
        if not (isinstance(runner, AsyncRunner) and device.type == "cuda"):
            return 0
        groups = [CacheGroup(1, kind) for kind in runner.bytes_per_block]
        with _on_this_rank(runner).without_graphs():
            runner.allocate(groups)
            step = partial(run_largest_step, runner, len(groups), limits, self._spec.vocab_size)
            return memory.peak_memory(step, device)

    def _require_kernels(self, weights: Weights) -> None:
        """Declines, on a GPU, a model with layers or weights that only the CPU has kernels for."""
        lacking = sorted(filter(None, {layer.lacks_on_gpu for layer in self._spec.layer_kinds}))
        lacking += ["quantised weights"] if weights.is_quantized else []
        if lacking and self._hardware.device.type == "cuda":
            raise UnsupportedModelError(f"there are no GPU kernels for its {' and '.join(lacking)}")

    def _weight_bits(self, kernels: str) -> Bits | None:
        """Returns the width to which these kernels quantise the weights, if they do."""
        bits = self._context.settings.bits
        if bits is None or kernels == "torch":
            return None
        return 8 if kernels == TRITON else bits  # the Triton kernels have no int4

    def _build(self, ops: Ops, **options: Any) -> NativeRunner | LeaderRunner:
        """Builds a runner, on every rank. The `options` are fields of RunnerConfig."""
        checkpoint = self._context.checkpoint
        fingerprint = checkpoint.fingerprint if self._group else ""
        folder = str(checkpoint.folder.absolute())
        runner_config = RunnerConfig(folder, fingerprint, ops.name, self._max_model_len, **options)
        if self._group:
            return self._group.build(runner_config, checkpoint, self._hardware)
        return runner_config.build(checkpoint, self._hardware)

    def _choose_mixed_kernels(self, proof: Proof, ops: Ops, weights: Weights) -> str | None:
        """Returns the instruction set on which to try mixed precision, if there is one."""
        context = self._context
        if not isinstance(ops, CpuOps) or context.settings.dtype == "fp32":
            return None
        if not ops.mixed_instruction(weights.dtype, weights.product_bits):
            return None
        if any(attempt.crashed_in_mixed_precision for attempt in context.report.rungs):
            context.report.warn("Mixed precision killed a worker, so the slower fp32 serves.")
            return None
        others = []
        if Speculation.of(context.settings).draft_model:  # which runs in int8, on the same ops
            others.append(Weights(context.checkpoint, self._spec, bits=8))
        with proof.step("precision"):
            return choose_mixed_kernels(proof, self._spec, weights, *others)

    def _prove_kernels(self, proof: Proof, ops: Ops, weights: Weights) -> None:
        if ops is self._context.hardware.torch_ops and ops.device.type == "cpu":
            return  # these are the reference ops
        for name, error in kernel_errors(self._spec, ops, weights):
            proof.require(
                error, tolerance(ops.dtype), f"{name} against its reference op in plain torch"
            )

    def _prove_slice(self, proof: Proof, ops: Ops) -> None:
        """Compares some of the model's blocks with the reference."""
        tokens = [token % VOCAB_SIZE for token in self._context.probe_tokens]
        long_rope_after = self._spec.long_rope_after(self._max_model_len)
        probe = make_probes(tokens, long_rope_after or self._max_model_len)[0]
        if self._references is None:
            self._references = compute_references(
                self._context, proof, self._spec, probe, self._max_model_len
            )
        references, notes = self._references
        for result, detail in notes:
            proof.note(result, detail)
        for reference in references:
            self._compare_with(reference, proof, ops)

    def _compare_with(self, reference: Reference, proof: Proof, ops: Ops) -> None:
        probe = reference.probe
        count = len(reference.checkpoint.spec.blocks)
        on_ranks = f" on {self._tp_size} ranks" if self._group else ""
        detail = f"{count} layers{on_ranks}{reference.remark} against {reference.author}"
        require = partial(proof.require, own_code=reference.is_own_code)

        def build(in_fp32: bool) -> NativeRunner | LeaderRunner:
            runner = self._build(ops, slice=reference.checkpoint.arguments, in_fp32=in_fp32)
            runner.allocate([CacheGroup(4, kind) for kind in runner.bytes_per_block])
            return runner

        runner = build(in_fp32=True)  # 16 bits' rounding would hide a wrong rotary base
        error = relative_error(run_probes(runner, [probe])[0], reference.logits)
        if reference.long_logits is not None:
            (logits,) = run_probes(runner, [probe], long_rope=True)
            error = max(error, relative_error(logits, reference.long_logits))
        require(error, tolerance(torch.float32 if isinstance(ops, TorchOps) else ops.dtype), detail)
        if ops.name == TRITON and ops.dtype != torch.float32:  # which has other tiles
            del runner
            (logits,) = run_probes(build(in_fp32=False), [probe])
            detail = f"the KL divergence in 16 bits of {detail}"
            require(divergence(logits, reference.logits), MAX_DIVERGENCE, detail)

    @cached_property
    def _tp_size(self) -> int:
        context, workable = self._context, self._spec.tp_sizes
        settings, ops, wanted = context.settings, context.hardware.torch_ops, workable
        if ops.device.type == "cuda" and not settings.takes_all_gpus:
            bits = self._weight_bits(context.hardware.tuned or ops.name)
            weight_bytes = Weights(context.checkpoint, self._spec, bits=bits).num_bytes(ops)
            budget = memory.gpu_budget(settings, ops.device)
            wanted = fewest_gpus(
                self._spec, weight_bytes, self._max_model_len, ops.dtype.itemsize, budget
            )
        tp_size = context.tp_size(wanted)
        if tp_size not in workable:
            raise StartupError(
                f"This model's heads cannot be split {tp_size} ways. For "
                f"option.tensor_parallel_degree, use one of {', '.join(map(str, workable))}."
            )
        return tp_size

    @cached_property
    def _spec(self) -> ModelSpec:
        return spec_of(self._context.checkpoint.config)

    @cached_property
    def _max_model_len(self) -> int:
        return self._context.context_length(self._spec.max_positions, self._spec.position_limit)


def _on_this_rank(runner: NativeRunner | LeaderRunner) -> NativeRunner:
    own = runner.own if isinstance(runner, LeaderRunner) else runner
    assert isinstance(own, NativeRunner)
    return own
