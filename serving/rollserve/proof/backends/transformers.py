"""Loads and proves the transformers backend, which runs a model's own `forward`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rollserve.backends.native.families import family_of, reference_config_of
from rollserve.backends.transformers import compat
from rollserve.backends.transformers.experts import pack_experts
from rollserve.backends.transformers.forward import Forward
from rollserve.backends.transformers.loading import (
    Loaded,
    load_library_class,
    load_own_class,
    own_class_name,
)
from rollserve.backends.transformers.packing import pack_linears
from rollserve.backends.transformers.runner import TransformersRunner
from rollserve.backends.transformers.widening import widen, widening_bytes
from rollserve.engine.host_sampling import SampleRows, sample_rows_in_numpy
from rollserve.engine.runner import Logits
from rollserve.errors import UnsupportedModelError, describe, is_fatal, some
from rollserve.kernels.base import Ops
from rollserve.loading import memory
from rollserve.loading.context import LoadContext
from rollserve.proof.backends.base import Proved
from rollserve.proof.backends.paged import prove_paged
from rollserve.proof.batching import CHUNKING_BUDGET, prove_batching
from rollserve.proof.error import relative_error, tolerance
from rollserve.proof.probes import Probe, make_probes, run_probes, uncached_logits
from rollserve.proof.record import Proof
from rollserve.proof.sampling import prove_sampling
from rollserve.weights.checkpoint import Checkpoint

_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")
# T5 has the first of these too, though its relative positions have no end.
_CAUSAL_LENGTH_KEYS = ("n_positions", "n_ctx", "max_sequence_length", "model_max_length")
_UNDECLARED_LENGTH = 2048


@dataclass
class _LoadedModel:
    forward: Forward
    dtype: torch.dtype
    max_model_len: int
    probe: Probe
    reference: Logits  # from one uncached pass, before any layer was replaced
    ops: Ops | None = None  # on which its layers have been packed, if they have
    packed_layers: str = ""  # how many

    def suits(self, kernels: str) -> bool:
        return self.ops is None or self.ops.name == kernels


class TransformersBackend:
    """The transformers candidates, which share one loaded model and differ in how they batch."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._model: _LoadedModel | None = None

    def prove(self, proof: Proof) -> Proved:
        context, attempt = self._context, proof.attempt
        with proof.step("load"):
            _refuse_quantised(context.checkpoint)
            if self._model is None or not self._model.suits(attempt.kernels):
                self._model = None  # frees the old copy before the new one is read
                self._model = self._load(proof)
        model = self._model
        sample_rows: SampleRows = sample_rows_in_numpy
        if attempt.kernels != "torch":
            with proof.step("kernels"):
                ops = self._pack(proof, model)
                sample_rows = prove_sampling(proof, ops)
        vocab_size, limit = model.reference.shape[1], tolerance(model.dtype)
        if attempt.batching == "paged":
            probes = make_probes(context.probe_tokens, model.max_model_len)
            paged = prove_paged(proof, model.forward, ops, probes, model.max_model_len)
            length = context.allocate(paged, model.max_model_len)
            # A step is one row to the model, whose tables may end with its positions.
            budget = min(
                context.settings.max_rolling_batch_prefill_tokens,
                max(model.max_model_len, context.settings.max_rolling_batch_size),
            )
            return Proved(paged, vocab_size, length, token_budget=budget, sample_rows=sample_rows)
        with proof.step("reference"):
            runner = TransformersRunner(
                model.forward, attempt.batching, vocab_size, model.probe.prompt[-1]
            )
            max_model_len = context.allocate(runner, model.max_model_len)
            probes = make_probes(context.probe_tokens, max_model_len)
            expected = [uncached_logits(model.forward, probe) for probe in probes]
            alone = [run_probes(runner, [probe])[0] for probe in probes]
            detail = f"{type(model.forward.model).__name__} token by token against uncached passes"
            proof.require(max(map(relative_error, alone, expected)), limit, detail)
        with proof.step("batching"):
            runner.reads_in_chunks &= _agrees_in_chunks(runner, probes[0], expected[0], limit)
            prove_batching(proof, runner, probes, alone, limit)
        return Proved(
            runner,
            vocab_size,
            max_model_len,
            model.forward.encoder_decoder,
            sample_rows=sample_rows,
        )

    def close(self) -> None:
        self._model = None

    def _pack(self, proof: Proof, model: _LoadedModel) -> Ops:
        """Moves the linear layers and experts to the packed kernel, and checks the logits."""
        network = model.forward.model
        if model.ops is None:
            if model.dtype != torch.float32:
                growth = widening_bytes(network)
                if 2 * growth > memory.free_memory(network.device):  # half is for the cache
                    raise UnsupportedModelError(
                        "the packed kernel needs its other layers in fp32, which does not fit"
                    )
            model.ops = self._context.hardware.ops(proof.attempt.kernels, among_torch_ops=True)
            if model.dtype != torch.float32:
                widen(network)
                model.dtype = torch.float32
                model.reference = uncached_logits(model.forward, model.probe)
            model.packed_layers = f"{pack_linears(network, model.ops)} packed linear layers"
            if count := pack_experts(network, model.ops):
                model.packed_layers += f" and {count} of experts"
        error = relative_error(uncached_logits(model.forward, model.probe), model.reference)
        proof.require(error, tolerance(model.dtype), f"{model.packed_layers} against torch's")
        return model.ops

    def _load(self, proof: Proof) -> _LoadedModel:
        """Loads the checkpoint's own class if that is trusted and runs, and else the library's."""
        context = self._context
        config = context.checkpoint.config
        dtype, device = self._reserve(), context.hardware.device
        name, why_not = own_class_name(config), context.why_not_own_code
        if name and not why_not:
            try:
                with proof.running_own_code():
                    return self._prepare(
                        load_own_class(context.checkpoint, config, dtype, device), dtype
                    )
            except Exception as error:
                if is_fatal(error):
                    raise
                why_not = f"fails on transformers {compat.VERSION} ({describe(error)})"
                why_not += compat.OTHER_VERSION
        own_code = f"the checkpoint's own {name} {why_not}"
        if name and self._native_differs_from_own_code():
            raise UnsupportedModelError(f"it differs from its family, and {own_code}")
        try:
            loaded = load_library_class(
                context.checkpoint, reference_config_of(config), dtype, device, context.wants_images
            )
            if name:
                _require_same_architecture(config, loaded)
                proof.note("not run", own_code)
        except UnsupportedModelError as error:
            raise UnsupportedModelError(
                f"{error}, and {own_code}" if name else str(error)
            ) from None
        return self._prepare(loaded, dtype)

    def _native_differs_from_own_code(self) -> bool:
        """Whether the native backend's logits differed from those of the checkpoint's own code.

        If so, transformers' class for the family, which native agrees with, is no substitute.
        """
        return any(
            check.own_code and check.result == "failed"
            for attempt in self._context.report.rungs
            for check in attempt.checks
        )

    def _reserve(self) -> torch.dtype:
        """Chooses the dtype, and checks that the weights fit in it.

        A CPU loads them in fp32 if they fit so, since torch's 16 bits are slow and coarse there.
        """
        context, dtype = self._context, self._context.hardware.torch_ops.dtype
        count = context.checkpoint.num_parameters
        device = context.hardware.device
        with_headroom = 1.25 * count * dtype.itemsize  # for packing, and for some cache
        if device.type == "cpu" and with_headroom > memory.free_memory(device):
            stored = {entry.dtype for entry in context.checkpoint.entries.values()}
            dtype = torch.float16 if torch.float16 in stored else torch.bfloat16
            if context.settings.dtype == "fp32":
                dtype = torch.float32
        context.reserve(count * dtype.itemsize)
        return dtype

    def _prepare(self, loaded: Loaded, dtype: torch.dtype) -> _LoadedModel:
        context = self._context
        if loaded.unused:
            context.report.warn(
                f"{type(loaded.model).__name__} makes no use of {some(loaded.unused)}."
            )
        forward = Forward(loaded.model)
        max_model_len = context_length(context, forward)
        probe = make_probes(context.probe_tokens, max_model_len)[0]
        reference = uncached_logits(forward, probe)
        if np.isnan(reference).any():
            raise UnsupportedModelError(f"its logits are NaN in {dtype}. Check its weights")
        return _LoadedModel(forward, dtype, max_model_len, probe, reference)


def context_length(context: LoadContext, forward: Forward) -> int:
    """Returns `max_model_len`, from the settings and whichever key the config has for it."""
    config = forward.model.config.get_text_config(decoder=True)
    keys = _LENGTH_KEYS + (() if forward.encoder_decoder else _CAUSAL_LENGTH_KEYS)
    lengths = (getattr(config, key, None) for key in keys)
    limit = next((n for n in lengths if isinstance(n, int) and n > 0), None)
    return context.context_length(limit or _UNDECLARED_LENGTH, limit)


def _agrees_in_chunks(
    runner: TransformersRunner, probe: Probe, expected: Logits, limit: float
) -> bool:
    """Whether chunked prefill gives the right logits. If not, prompts are read whole."""
    if not runner.reads_in_chunks:
        return False
    try:
        return relative_error(run_probes(runner, [probe], CHUNKING_BUDGET)[0], expected) <= limit
    except Exception as error:
        if is_fatal(error):
            raise
        return False


def _refuse_quantised(checkpoint: Checkpoint) -> None:
    if method := checkpoint.quantized_by:
        raise UnsupportedModelError(
            f"its weights are in {method}, which only the native backend reads, for its own "
            "families. Serve the original checkpoint"
            + ("" if method == "gguf" else ", or install vLLM")
        )


def _require_same_architecture(config: Mapping[str, Any], loaded: Loaded) -> None:
    """Declines a checkpoint that borrows a known model_type for a different architecture."""
    family = family_of(config)
    known = {type(loaded.model).__name__, *(family.architectures if family else ())}
    if unknown := set(config.get("architectures") or ()) - known:
        raise UnsupportedModelError(
            f"its architecture is {some(unknown)}, which transformers lacks"
        )
    if loaded.unused:
        raise UnsupportedModelError(f"transformers' class has no place for {some(loaded.unused)}")
