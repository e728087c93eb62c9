"""Loads and proves vLLM as a backend."""

import logging
from typing import Any

from rollserve.backends.vllm import UNSUPPORTED_RULES, VllmEngine, load_vllm
from rollserve.errors import UnsupportedModelError
from rollserve.loading.context import LoadContext
from rollserve.proof.backends.base import Proved
from rollserve.proof.engine import prove_engine
from rollserve.proof.probes import make_probes
from rollserve.proof.record import Proof

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class VllmBackend:
    """The vLLM candidate. We see only its log-probabilities, so it is checked against itself."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._engine: VllmEngine | None = None

    def prove(self, proof: Proof) -> Proved:
        context, tp_size = self._context, self._context.tp_size()
        if context.settings.lora:
            raise UnsupportedModelError("adapters are served only by the native backend")
        if context.checkpoint.quantized_by == "gguf":
            raise UnsupportedModelError("GGUF files are served only by the native backend")
        defaults = context.report.generation_defaults
        if forced := [key for key in UNSUPPORTED_RULES if key in defaults]:
            raise UnsupportedModelError(f"it cannot apply the generation config's {forced[0]}")
        with proof.step("load"):
            options = dict(context.settings.others)
            if context.settings.speculative_config:
                options["speculative_config"] = context.settings.speculative_config
            theirs, known = load_vllm(self._arguments(tp_size), options)
            logger.info("Passed on to vLLM: %s", ", ".join(known) or "no options")
            engine = self._engine = VllmEngine(theirs, context.tokenizer)
            config = theirs.model_config
        with proof.step("reference"):
            proof.note("not compared", "vLLM's model is taken as it is")
        with proof.step("batching"):
            probes = make_probes(context.probe_tokens, config.max_model_len)
            prove_engine(proof, engine, probes, config.dtype)
        return Proved(engine, config.get_vocab_size(), config.max_model_len, tp_size=tp_size)

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def _arguments(self, tp_size: int) -> dict[str, Any]:
        """Returns our settings by vLLM's names. Those that the user left out keep its defaults."""
        settings = self._context.settings
        vllm_names = {
            "max_model_len": "max_model_len",
            "max_rolling_batch_prefill_tokens": "max_num_batched_tokens",
            "kv_cache_memory_bytes": "kv_cache_memory_bytes",
            "enable_prefix_caching": "enable_prefix_caching",
            "gpu_memory_utilization": "gpu_memory_utilization",
            "enforce_eager": "enforce_eager",
        }
        arguments: dict[str, Any] = {
            "model": str(self._context.checkpoint.folder),
            "dtype": _DTYPES.get(settings.dtype, "auto"),
            "trust_remote_code": settings.trust_remote_code,
            "tensor_parallel_size": tp_size,
            "max_num_seqs": settings.max_rolling_batch_size,
            "structured_outputs_config": {"backend": "guidance"},
            "generation_config": "vllm",  # the checkpoint's defaults are in our requests already
        }
        if settings.quantize == "fp8":
            arguments["quantization"] = "fp8"
        for ours, theirs in vllm_names.items():
            if ours in settings.model_fields_set:
                arguments[theirs] = getattr(settings, ours)
        return arguments
