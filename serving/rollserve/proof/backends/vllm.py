"""Loads and proves vLLM as a backend."""

import logging
import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rollserve.artifacts.fetch import fetch_adapter
from rollserve.backends.vllm import environment
from rollserve.config.adapters import find_adapters
from rollserve.config.placement import Placement
from rollserve.engine.grammar import Vocabulary
from rollserve.errors import UnsupportedModelError
from rollserve.loading.context import LoadContext
from rollserve.loading.gpu_defaults import vllm_tp_sizes
from rollserve.proof.backends.base import Proved
from rollserve.proof.engine import SAMPLED, prove_engine, prove_token_rules
from rollserve.proof.probes import make_probes
from rollserve.proof.record import Proof

if TYPE_CHECKING:
    from rollserve.backends.vllm.engine import VllmEngine

logger = logging.getLogger(__name__)


class VllmBackend:
    """The vLLM candidate. We see only its log-probabilities, so it is checked against itself."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context
        self._engine: VllmEngine | None = None

    def prove(self, proof: Proof) -> Proved:
        context, settings = self._context, self._context.settings
        self._decline_what_it_cannot_serve()
        environment.prepare()
        from rollserve.backends.vllm import adapters, arguments, core, engine, options

        with proof.step("load"):
            passed_on = options.engine_options(settings.others)
            given = options.parse_options(passed_on)
            logger.info("Passed on to vLLM: %s", ", ".join(passed_on) or "no options")
            ours = arguments.engine_arguments(settings, context.checkpoint, context.model_dir)
            ours["tensor_parallel_size"] = self._tp_size()
            lora = adapters.Adapters(context.checkpoint)
            if settings.lora:
                deployed = find_adapters(context.model_dir, settings.lora_adapters).values()
                ours |= lora.engine_arguments((fetch_adapter(a.src) for a in deployed), given)
            config = core.configure(arguments.merged(ours, given))
            model = config.model_config
            vocab_size = model.get_vocab_size()
            eos_ids = context.eos_token_ids(vocab_size)
            started = core.Core(config, Vocabulary.of(context.tokenizer, vocab_size, eos_ids))
            running = self._engine = engine.VllmEngine(started, context.tokenizer)
        with proof.step("reference"):
            proof.note("not compared", "vLLM's model is taken as it is")
        with proof.step("batching"):
            probes = make_probes(context.probe_tokens, model.max_model_len)
            # typical_p puts our logits processor to work. Without one, min_p is refused too.
            changes: dict[str, Any] = (
                {"typical_p": 0.99} if started.has_processor else {"min_p": 0.0}
            )
            sampled = replace(SAMPLED, **changes)
            prove_engine(proof, running, probes, model.dtype, sampled, _has_outliers(config))
            prove_token_rules(proof, running, probes[0])
        self._describe(config)
        return Proved(
            running,
            vocab_size,
            model.max_model_len,
            tp_size=config.parallel_config.tensor_parallel_size,
            load_adapter=partial(
                lora.load, lora_config=config.lora_config, call_core=running.call_core
            ),
            passed_on=frozenset(passed_on),
            option_names=options.NAMES,
        )

    def close(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def _decline_what_it_cannot_serve(self) -> None:
        checkpoint = self._context.checkpoint
        if checkpoint.quantized_by == "gguf":
            raise UnsupportedModelError("GGUF files are served only by the native backend")
        if checkpoint.config.get("is_encoder_decoder"):
            raise UnsupportedModelError("it serves no encoder-decoder model of text")
        if Placement.from_launcher(os.environ):
            raise UnsupportedModelError("it starts its own ranks, and these have been started")

    def _tp_size(self) -> int:
        context = self._context
        num_stages = context.settings.pipeline_parallel_degree
        sizes = vllm_tp_sizes(context.checkpoint, context.settings, context.hardware.device)
        return context.tp_size(sizes, num_stages)

    def _describe(self, config: Any) -> None:
        """Reports what vLLM has chosen."""
        report, model = self._context.report, config.model_config
        report.max_batch_size = config.scheduler_config.max_num_seqs
        report.pipeline_parallel_degree = config.parallel_config.pipeline_parallel_size
        report.quantize = model.quantization
        report.speculative_length = config.num_speculative_tokens
        if (speculation := config.speculative_config) and speculation.model != speculation.method:
            report.draft_model = speculation.model
        longest = getattr(model.hf_text_config, "max_position_embeddings", None) or 0
        if not self._context.settings.max_model_len and model.max_model_len < longest:
            report.warn(
                f"vLLM serves up to {model.max_model_len} tokens, of the model's {longest}. "
                "For more, give its KV cache more memory."
            )


def _has_outliers(config: Any) -> bool:
    """Whether a sound model's scores may jump, where rounding tips a router or a quantiser."""
    model = config.model_config
    return bool(model.quantization or model.is_moe or config.cache_config.cache_dtype != "auto")
