"""Translates one of our requests for vLLM's engine core."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from rollserve.backends.vllm.adapters import VllmAdapter
from rollserve.backends.vllm.core import Core
from rollserve.backends.vllm.masks import MaskSpec
from rollserve.backends.vllm.processors import SEED, TRUNCATION
from rollserve.backends.vllm.truncation import Truncation
from rollserve.engine.cache.block_pool import NO_SALT
from rollserve.engine.types import Request, TokenRules
from rollserve.errors import RequestError

# vLLM does not check a request against these two. Its GPU workers raise, which ends them.
_MAX_ALLOWED_TOKENS, _MAX_STOPS_WITH_A_MINIMUM = 1024, 128
_LEAST_TEMPERATURE, _GREATEST_TEMPERATURE = 0.01, 2
_TINY = 1e-9  # vLLM's sampler has only fp32, where much less would be 0, and give NaN


def must_replay(request: Request, core: Core) -> bool:
    """Whether a reply that has begun can go on only by generating the same tokens again.

    Otherwise those join its prompt. But two penalties do not count the prompt's tokens, and the
    first model runner's own random numbers follow on from each other, and not from their positions.
    """
    sampling = request.sampling
    is_seeded = sampling.temperature and sampling.is_seed_known
    needs_its_generator = is_seeded and not (core.config.use_v2_model_runner or core.draws_seeded)
    return bool(sampling.presence_penalty or sampling.frequency_penalty or needs_its_generator)


def core_request(
    core: Core,
    name: str,
    request: Request,
    replayed: Sequence[int],
    matcher_key: str,
    priority: int,
    with_images: dict[str, Any] | None,
) -> Any:
    """Returns vLLM's request. Its prompt ends with `generated`, and its reply begins `replayed`."""
    prompt = dict(with_images or {"type": "token", "prompt_token_ids": request.prompt})
    prompt["prompt_token_ids"] = [*prompt["prompt_token_ids"], *request.generated]
    if request.salt.owner:  # its salt begins at the first token
        prompt["cache_salt"] = request.salt.owner.hex()
    adapter, is_masked = request.adapter, bool(replayed) or _needs_a_mask(request)
    lora = adapter.request if isinstance(adapter, VllmAdapter) else None
    fields = _lengths_and_scores(request, is_masked) | _sampling(request, core)
    try:
        params = SamplingParams(**fields, skip_clone=True)
        result = core.make_request(name, prompt, params, lora_request=lora, priority=priority)
    except Exception as error:
        raise RequestError(f"vLLM refuses it: {error}") from None
    params = result.sampling_params
    params._all_stop_token_ids = set(params.stop_token_ids)  # without the EOS that it has added
    if is_masked:  # only now, since its checks would take this for a grammar's source
        spec = MaskSpec(_for_a_mask(request), matcher_key, replayed)
        encoded = msgspec.json.encode(spec, enc_hook=list)  # some lists of tokens are arrays
        params.structured_outputs = StructuredOutputsParams(grammar=encoded.decode())
    return result


def _needs_a_mask(request: Request) -> bool:
    """Whether it has rules beyond the two that vLLM applies as we would, and sooner."""
    rules, num_stops = request.rules, len(request.eos_token_ids | request.stop_token_ids)
    return bool(
        request.grammar
        or request.sampling.no_repeat_ngram_size
        or replace(rules, allowed=()) != TokenRules()
        or len(rules.allowed) > _MAX_ALLOWED_TOKENS
        or (request.min_new_tokens and (rules.allowed or num_stops > _MAX_STOPS_WITH_A_MINIMUM))
    )


def _for_a_mask(request: Request) -> Request:
    """Returns the request without what a `TokenMask` never reads."""
    reads_prompt = request.rules.bad_words or request.sampling.no_repeat_ngram_size
    prompt = list(request.prompt) if reads_prompt else ()
    unread: dict[str, Any] = {
        "adapter": None,
        "images": None,
        "stop_strings": (),
        "kept_stop_strings": (),
    }
    return replace(request, prompt=prompt, salt=NO_SALT, **unread)


def _lengths_and_scores(request: Request, is_masked: bool) -> dict[str, Any]:
    done = len(request.generated)
    fields = {
        "max_tokens": request.max_new_tokens - done,
        "stop_token_ids": list(request.eos_token_ids | request.stop_token_ids),
        "ignore_eos": True,  # its own EOS tokens, which need not be this request's
        "logprobs": request.top_logprobs if request.logprobs else None,
        "prompt_logprobs": request.top_logprobs if request.prompt_logprobs else None,
        "detokenize": False,
    }
    if not is_masked:
        fields["min_tokens"] = max(0, min(request.min_new_tokens, request.max_new_tokens) - done)
        fields["allowed_token_ids"] = list(request.rules.allowed) or None
    return fields


def _sampling(request: Request, core: Core) -> dict[str, Any]:
    sampling = request.sampling
    fields: dict[str, Any] = {
        "temperature": sampling.temperature,
        "repetition_penalty": min(max(sampling.repetition_penalty, _TINY), 1 / _TINY),
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": dict(sampling.logit_bias) or None,
    }
    if not sampling.temperature:
        return fields
    seed, extra = sampling.seed % 2**63, {}
    if sampling.is_seed_known and core.draws_seeded:
        extra[SEED] = [seed, len(request.generated)]
    elif sampling.is_seed_known:  # one seed in a batch costs all of it the fused sampler
        fields["seed"] = seed
    top_k = min(max(sampling.top_k, 0), core.config.model_config.get_vocab_size())
    top_p = max(sampling.top_p, _TINY)
    is_beyond_vllm = (
        sampling.typical_p < 1
        or not _LEAST_TEMPERATURE <= sampling.temperature <= _GREATEST_TEMPERATURE
        or (sampling.min_p and core.config.speculative_config)
    )
    if (is_beyond_vllm or extra) and core.has_processor:
        ours = Truncation(sampling.temperature, top_k, top_p, sampling.min_p, sampling.typical_p)
        return fields | {"temperature": 1.0, "extra_args": extra | {TRUNCATION: list(ours)}}
    if sampling.typical_p < 1:
        raise RequestError(
            "vLLM cannot apply typical_p with this kind of speculation. Leave it out"
        )
    return fields | {"top_k": top_k, "top_p": top_p, "min_p": sampling.min_p}
