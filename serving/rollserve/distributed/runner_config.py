"""Descriptions of how to build a runner, which can be sent to another rank."""

from dataclasses import replace
from typing import Any

import torch
from msgspec import Struct

from rollserve.backends.native.device_sampling import DeviceSamplingRunner
from rollserve.backends.native.families import reference_config_of, spec_of
from rollserve.backends.native.graphs import StepLimits
from rollserve.backends.native.model import Model
from rollserve.backends.native.runner import NativeRunner
from rollserve.backends.native.shard import WHOLE, Shard
from rollserve.backends.native.weights import Weights
from rollserve.backends.transformers.autotp import shard_with_autotp
from rollserve.backends.transformers.forward import Forward
from rollserve.backends.transformers.loading import load_library_class
from rollserve.backends.transformers.runner import TransformersRunner
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.quantize import Bits
from rollserve.kernels.torch_ops import TorchOps
from rollserve.loading.hardware import TRITON, Hardware
from rollserve.loading.sliced import SlicedCheckpoint
from rollserve.weights.checkpoint import Checkpoint

_SLICE_LENGTH = 256  # more than any probe has


class _BaseRunnerConfig(Struct, tag=True, frozen=True):
    folder: str  # on rank 0's host
    fingerprint: str  # by which a follower checks that it has the same weights


class RunnerConfig(_BaseRunnerConfig, frozen=True):
    """Describes a native runner."""

    kernels: str  # rank 0's
    max_model_len: int
    graphed: StepLimits | None = None  # the steps for which to capture CUDA graphs
    bits: Bits | None = None
    slice: tuple[dict[str, Any], list[int]] | None = None  # for the proof: a config, some blocks
    in_fp32: bool = False  # whatever type the GPU serves in

    def build(
        self, checkpoint: Checkpoint, hardware: Hardware, shard: Shard = WHOLE
    ) -> NativeRunner:
        spec, dtype = spec_of(checkpoint.config), hardware.requested_dtype
        # Another host's CPU may lack rank 0's instructions, and then takes its own best.
        can_run = self.kernels in ("torch", *instruction_sets())
        ops = hardware.ops(self.kernels if can_run else hardware.tuned or "torch")
        length = self.max_model_len
        if self.slice:
            checkpoint = sliced = SlicedCheckpoint(checkpoint, spec, *self.slice)
            spec, dtype = sliced.spec, None
            if not spec.long_rope_after(length):  # or its rotary table could take gigabytes
                length = min(length, _SLICE_LENGTH)
        if self.in_fp32 and isinstance(ops, TorchOps):
            ops = replace(ops, dtype=torch.float32)
        weights = Weights(checkpoint, spec, dtype, self.bits, shard)
        kind = DeviceSamplingRunner if ops.name == TRITON else NativeRunner
        return kind(Model(spec, weights, ops, length), self.graphed)


class AutoTpRunnerConfig(_BaseRunnerConfig, frozen=True):
    """Describes a transformers runner whose model DeepSpeed's AutoTP shards."""

    config: dict[str, Any]
    token_id: int  # any ordinary token, to probe the cache with

    def load(self, checkpoint: Checkpoint, hardware: Hardware) -> Any:
        """Loads the whole model into host memory. DeepSpeed later moves each shard to its GPU."""
        reference_config, dtype = reference_config_of(self.config), hardware.torch_ops.dtype
        return load_library_class(checkpoint, reference_config, dtype, torch.device("cpu")).model

    def runner(self, model: Any, hardware: Hardware) -> TransformersRunner:
        """Shards a loaded model, and returns its runner. Every rank must call this at once."""
        vocab_size = model.config.get_text_config().vocab_size
        forward = Forward(shard_with_autotp(model, hardware.device, hardware.device.index or 0))
        runner = TransformersRunner(forward, "merged", vocab_size, self.token_id)
        runner.reads_in_chunks = False
        return runner
