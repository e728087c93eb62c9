"""The native backend's rungs. The whole checkpoint is read only after the cheap steps pass."""

from dataclasses import replace
from functools import cached_property

import torch

from rollserve.backends.native.decoder import Decoder
from rollserve.backends.native.families import spec_of
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.spec import DecoderSpec
from rollserve.backends.native.weights import Weights
from rollserve.dispatch.probes import make_probes, run_probes
from rollserve.dispatch.proof import Note, Proof, relative_error, tolerance
from rollserve.dispatch.reference import VOCAB_SIZE, Reference, compute_reference
from rollserve.dispatch.rung import Proved, Task
from rollserve.dispatch.twins import twin_errors
from rollserve.kernels.base import Ops
from rollserve.kernels.plain import PlainOps


class NativeBackend:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._reference: tuple[Reference | None, list[Note]] | None = None

    def prove(self, proof: Proof) -> Proved:
        task = self._task
        with proof.step("load"):
            bits = None if proof.attempt.kernels == "torch" else task.settings.bits
            weights = Weights(task.checkpoint, self._spec, task.hardware.requested_dtype, bits)
            max_model_len = self._max_model_len
        with proof.step("kernels"):
            ops = task.hardware.ops(proof.attempt.kernels)
            task.reserve(weights.num_bytes(ops))
            self._prove_kernels(proof, ops, weights)
        with proof.step("reference"):
            self._prove_slice(proof, ops)
        with proof.step("load"):
            runner = NativeRunner(Decoder(self._spec, weights, ops, max_model_len))
            max_model_len = task.allocate(runner, max_model_len)
        with proof.step("batching"):
            probes = make_probes(task.probe_tokens, max_model_len)
            alone = [run_probes(runner, [probe])[0] for probe in probes]
            exact = ops is not task.hardware.plain
            proof.batching(runner, probes, alone, 0.0 if exact else tolerance(ops.dtype))
        return Proved(runner, self._spec.vocab_size, max_model_len, bits=bits)

    def _prove_kernels(self, proof: Proof, ops: Ops, weights: Weights) -> None:
        if ops is self._task.hardware.plain and ops.device.type == "cpu":
            return  # these are the twins
        for name, error in twin_errors(self._spec, ops, weights):
            proof.require(error, tolerance(ops.dtype), f"{name} against its twin in plain torch")

    def _prove_slice(self, proof: Proof, ops: Ops) -> None:
        tokens = [token % VOCAB_SIZE for token in self._task.probe_tokens]
        probe = make_probes(tokens, self._max_model_len)[0]
        if self._reference is None:
            self._reference = compute_reference(
                self._task, proof, self._spec, probe, self._max_model_len
            )
        reference, notes = self._reference
        for result, detail in notes:
            proof.note(result, detail)
        if reference is None:
            return
        if isinstance(ops, PlainOps):  # 16 bits' rounding would hide a wrong rotary base
            ops = replace(ops, dtype=torch.float32)
        spec = reference.checkpoint.spec
        decoder = Decoder(spec, Weights(reference.checkpoint, spec), ops, reference.max_model_len)
        runner = NativeRunner(decoder)
        runner.allocate(4)
        error = relative_error(run_probes(runner, [probe])[0], reference.logits)
        detail = f"{len(spec.layers)} layers against {reference.author}"
        proof.require(error, tolerance(ops.dtype), detail)

    @cached_property
    def _spec(self) -> DecoderSpec:
        return spec_of(self._task.checkpoint.config)

    @cached_property
    def _max_model_len(self) -> int:
        return self._task.context_length(self._spec.max_positions, self._spec.position_limit)
