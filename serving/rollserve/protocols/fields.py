"""Every request field of LMI, TGI, vLLM, OpenAI and `generate`, and what becomes of it here.

A field is honoured, has no effect on a reply, or is refused by name. One that is not listed for
an API is ignored by that API's own servers, and so by us.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from rollserve.errors import RequestError

logger = logging.getLogger(__name__)

# `lmi` and `tgi` are the `parameters` beside `inputs`. LMI passes its own to vLLM or to `generate`.
# `embeddings` is OpenAI's body, and `embed` and `rerank` are those of `/invocations`.
# `score` has those of vLLM's three bodies for a classifier.
# `responses` and `messages` have only their own fields here. Any other is read as a chat's.
Api = Literal[
    "lmi", "tgi", "chat", "completions", "responses", "messages", "embeddings", "embed", "rerank",
    "score",
]  # fmt: skip

_LMI: tuple[Api, ...] = ("lmi",)
_TGI: tuple[Api, ...] = ("tgi",)
_CHAT: tuple[Api, ...] = ("chat",)
_COMPLETIONS: tuple[Api, ...] = ("completions",)
_RESPONSES: tuple[Api, ...] = ("responses",)
_MESSAGES: tuple[Api, ...] = ("messages",)
_EMBEDDINGS: tuple[Api, ...] = ("embeddings",)
_EMBED: tuple[Api, ...] = ("embed",)
_RERANK: tuple[Api, ...] = ("rerank",)
_SCORE: tuple[Api, ...] = ("score",)
_POOLING = _EMBEDDINGS + _EMBED + _RERANK + _SCORE
_INPUTS = _LMI + _TGI
_OPENAI = _CHAT + _COMPLETIONS
_VLLM = _LMI + _OPENAI
_GENERATING = _INPUTS + _OPENAI

_OFF: tuple[Any, ...] = (False, "", [], {})  # False is also 0
_MAX_LOGGED = 256


class Fields(NamedTuple):
    """One row of the table: how some fields are treated in some APIs, and why."""

    treatment: Literal["honoured", "no effect", "refused"]
    apis: tuple[Api, ...]
    names: str  # separated by spaces; a field inside an object is written `object.field`
    reason: str = ""
    harmless: tuple[Any, ...] = _OFF  # the values of a refused field that ask for nothing


# fmt: off
TABLE = (
    Fields("honoured", _GENERATING, """
        temperature top_k top_p min_p typical_p seed repetition_penalty presence_penalty
        frequency_penalty no_repeat_ngram_size logit_bias best_of max_tokens min_tokens ignore_eos
        stop stop_token_ids eos_token_id include_stop_str_in_output truncate_prompt_tokens
        add_special_tokens skip_special_tokens allowed_token_ids bad_words bad_words_ids
        suppress_tokens begin_suppress_tokens forced_bos_token_id forced_eos_token_id
        response_format grammar guided_json guided_regex guided_choice structured_outputs.json
        structured_outputs.regex structured_outputs.choice structured_outputs.json_object"""),
    Fields("honoured", _VLLM, "n"),
    Fields("honoured", _INPUTS, """
        do_sample max_new_tokens min_new_tokens stop_sequences ignore_eos_token truncate
        return_full_text details decoder_input_details top_n_tokens adapter_id"""),
    Fields("honoured", _INPUTS + _COMPLETIONS, "echo"),
    Fields("honoured", _LMI, """
        max_length min_length stop_strings stop_sequence num_return_sequences output_formatter"""),
    Fields("honoured", _OPENAI, """
        model adapter adapters logprobs stream stream_options.include_usage
        stream_options.continuous_usage_stats"""),
    Fields("honoured", _COMPLETIONS, "prompt"),
    Fields("honoured", _CHAT, """
        messages max_completion_tokens top_logprobs tools tool_choice parallel_tool_calls documents
        add_generation_prompt continue_final_message chat_template_kwargs reasoning_effort
        include_reasoning"""),
    Fields("honoured", _RESPONSES, """
        input instructions max_output_tokens tools tool_choice text.format reasoning.effort
        truncation metadata"""),
    Fields("honoured", _MESSAGES, """
        messages system tools tool_choice stop_sequences thinking.type output_config.effort
        output_config.format output_format chat_template_kwargs"""),
    Fields("honoured", _EMBEDDINGS + _EMBED, "dimensions normalize use_activation prompt_name"),
    Fields("honoured", _EMBEDDINGS, "input encoding_format truncate_prompt_tokens"),
    Fields("honoured", _EMBED, "inputs truncate"),
    Fields("honoured", _RERANK, "query texts top_n truncate raw_scores return_text"),
    Fields("honoured", _SCORE, """
        input query documents top_n text_1 text_2 queries items data_1 data_2 use_activation
        truncate_prompt_tokens"""),

    Fields("no effect", _GENERATING, "cache_salt user safety_identifier session_id",
        "it only keeps a caller's cached prefixes from others"),
    Fields("no effect", _VLLM, """
        request_id priority kv_transfer_params ec_transfer_params stream_interval""",
        "it names or routes a request"),
    Fields("no effect", _CHAT, """
        metadata store service_tier prediction prompt_cache_key
        prompt_cache_options prompt_cache_retention""", "it is for OpenAI's own service"),
    Fields("no effect", _RESPONSES, """
        include max_tool_calls access_programs storage_routing background_options image
        stream_options""", "it is for OpenAI's own service"),
    Fields("no effect", _RESPONSES, "reasoning.summary reasoning.generate_summary",
        "a thought is given whole"),
    Fields("no effect", _RESPONSES, "text.verbosity",
        "it is for OpenAI's own models, and its Agents SDK sends it unasked"),
    Fields("no effect", _MESSAGES, "metadata", "its user_id only keeps cached prefixes private"),
    Fields("no effect", _MESSAGES, """
        anthropic_version anthropic_beta cache_control context_management inference_geo speed
        diagnostics workspace_id user_profile_id""", "it is for Anthropic's own service"),
    Fields("no effect", _MESSAGES, "thinking.budget_tokens thinking.display",
        "a thought is given whole, and only max_tokens bounds it"),
    Fields("no effect", _OPENAI, "stream_options.include_obfuscation", "it only pads a stream"),
    Fields("no effect", _VLLM, """
        length_penalty early_stopping num_beam_groups diversity_penalty low_memory""",
        "it only tunes beam and contrastive search"),
    Fields("no effect", _VLLM, """
        media_io_kwargs mm_processor_kwargs mm_payload return_mm_kwargs""",
        "it only tunes how vLLM reads media. With an image, mm_processor_kwargs is refused"),
    Fields("no effect", _POOLING, "mm_processor_kwargs", "it only concerns images and audio"),
    Fields("no effect", _VLLM, "spaces_between_special_tokens", "none are ever added"),
    Fields("no effect", _GENERATING, """
        guided_decoding_backend structured_outputs.disable_any_whitespace
        structured_outputs.disable_additional_properties""", "JSON is always written so"),
    Fields("no effect", _LMI, """
        use_cache cache_implementation cache_config max_cache_len prefill_chunk_size compile_config
        disable_compile continuous_batching_config use_mtp is_assistant num_assistant_tokens
        num_assistant_tokens_schedule assistant_confidence_threshold prompt_lookup_num_tokens
        max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
        speculation_type batch_size skip_reading_prefix_cache skip_clone flat_logprobs
        output_text_buffer_length return_legacy_cache""", "it only concerns speed"),
    Fields("no effect", _LMI, """
        pad_token_id bos_token_id padding truncation renormalize_logits remove_invalid_values""",
        "nothing is padded, and a prompt that is too long or a NaN is an error"),
    Fields("no effect", _LMI, """
        output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
        return_text logprobs output_kind stream stream_options model""",
        "LMI replaces it, or leaves what it asks for out of the reply"),
    Fields("no effect", _POOLING, "model user request_id priority cache_salt",
        "it names or routes a request"),
    Fields("no effect", _TGI, "n num_beams", "TGI ignores it"),

    Fields("refused", _LMI, "num_beams", "beam search is not supported (best_of is)", (1,)),
    Fields("refused", _VLLM, "use_beam_search", "beam search is not supported (best_of is)"),
    Fields("refused", _LMI, "constraints force_words_ids", "beam search is not supported"),
    Fields("refused", _LMI, "penalty_alpha dola_layers", "contrastive search is not supported"),
    Fields("refused", _LMI, "top_h epsilon_cutoff eta_cutoff",
        "only top_k, top_p, min_p and typical_p narrow the choice"),
    Fields("refused", _LMI, """
        sequence_bias exponential_decay_length_penalty encoder_no_repeat_ngram_size token_healing
        assistant_ensemble_weight trace_decode_token_ids""", "it is not supported"),
    Fields("refused", _LMI, "guidance_scale encoder_repetition_penalty",
        "it is not supported", (1,)),
    Fields("refused", _LMI, "decoder_start_token_id", "the model's own is always used", ()),
    Fields("refused", _LMI, "max_time", "the server's option.time_budget does that", ()),
    Fields("refused", _LMI, "generate_kwargs generation_config",
        "its keys belong directly in parameters"),
    Fields("refused", _LMI, "bad_sequences", "bad_words does that"),
    Fields("refused", _LMI, """
        tokenizer_encode_kwargs continue_final_message negative_prompt_ids
        negative_prompt_attention_mask custom_generate""", "it is not supported"),
    Fields("refused", _LMI, "prefix", "a prefix belongs in inputs"),
    Fields("refused", _LMI, "handle_long_generation", "truncate does that"),
    Fields("refused", _LMI, "clean_up_tokenization_spaces", "text is never rewritten"),
    Fields("refused", _LMI, "return_tensors return_type", "details gives the tokens"),
    Fields("refused", _LMI, "detokenize", "a reply always has its text", (True,)),
    Fields("refused", _INPUTS, "watermark", "watermarks are not supported"),
    Fields("refused", _VLLM, "watermarking watermarking_config", "watermarks are not supported"),
    Fields("refused", _GENERATING, """
        guided_grammar guided_decoding guided_whitespace_pattern structural_tag
        structured_outputs.grammar structured_outputs.structural_tag
        structured_outputs.whitespace_pattern""", "only schemas and patterns are supported"),
    Fields("refused", _VLLM, "logits_processors vllm_xargs extra_args repetition_detection",
        "vLLM's logits processors are not supported"),
    Fields("refused", _VLLM, "thinking_token_budget", "only max_tokens bounds a thought", (-1,)),
    Fields("refused", _VLLM, "truncation_side", "a prompt's end is what is kept", ("left",)),
    Fields("refused", _VLLM, "prompt_logprobs",
        "decoder_input_details, or a completion's echo with logprobs, scores a prompt", ()),
    Fields("refused", _VLLM, """
        logprob_token_ids prompt_logprob_token_ids prompt_logprob_start return_token_ids
        return_tokens_as_token_ids return_token_offsets return_prompt_text
        routed_experts_prompt_start""", "replies have no such field"),
    Fields("refused", _LMI + _COMPLETIONS, "suffix", "the model's infill tokens go in the prompt"),
    Fields("refused", _LMI + _COMPLETIONS, "prompt_embeds", "a prompt is text or token ids"),
    Fields("refused", _CHAT, "functions", "tools has replaced it", ()),
    Fields("refused", _CHAT, "function_call", "tool_choice has replaced it", ("none", "auto")),
    Fields("refused", _CHAT, "chat_template", "only option.chat_template sets the template"),
    Fields("refused", _CHAT, "tool_prompt guideline", "only the chat template writes the prompt"),
    Fields("refused", _CHAT, "echo", "a chat's reply has only new text"),
    Fields("refused", _CHAT, "modalities", "replies are text", (["text"],)),
    Fields("refused", _CHAT, "verbosity", "it is for OpenAI's own models", ("medium",)),
    Fields("refused", _CHAT, "audio moderation web_search_options", "it is not supported", ()),
    Fields("refused", _RESPONSES, "previous_response_id conversation prompt background",
        "nothing is stored. Send the whole conversation as input"),
    Fields("refused", _RESPONSES, "context_management", "the input is never compacted"),
    Fields("refused", _RESPONSES, "top_logprobs logprobs", "only a chat has log-probabilities"),
    Fields("refused", _MESSAGES, "container mcp_servers", "tools run only in the client"),
    Fields("refused", _POOLING, "truncation_side truncation_direction",
        "a text's beginning is what is kept", ("right", "Right")),
    Fields("refused", _POOLING, "add_special_tokens", "the model needs them", (True,)),
    Fields("refused", _EMBEDDINGS, "embed_dtype", "vectors are float32", ("float32",)),
    Fields("refused", _EMBEDDINGS, "endianness", "it is little-endian", ("native", "little")),
    Fields("refused", _RERANK, "return_documents", "return_text does that"),
    Fields("refused", _RERANK, "truncate_prompt_tokens max_tokens_per_doc max_tokens_per_query",
        "a pair is only ever cut to fit the model", (0, -1)),
    Fields("refused", _SCORE, "max_tokens_per_doc max_tokens_per_query",
        "truncate_prompt_tokens cuts a pair", (0,)),
    Fields("refused", _RERANK, "use_activation", "raw_scores does that", (True,)),
    Fields("refused", _EMBEDDINGS + _RERANK + _SCORE, "padding",
        "a text is never padded", ("do_not_pad",)),
    Fields("refused", _RERANK + _SCORE, "instruction chat_template_kwargs",
        "an instruction belongs in the query"),
)
# fmt: on

BY_NAME = {(api, name): row for row in TABLE for api in row.apis for name in row.names.split()}
_OBJECTS = {(api, name.partition(".")[0]) for api, name in BY_NAME if "." in name}
_logged: set[str] = set()


def fields_of(api: Api) -> set[str]:
    """Returns the names that the table has at the top of an API's body."""
    return {name.partition(".")[0] for of, name in BY_NAME if of == api}


def check_fields(api: Api, given: Mapping[str, Any], within: str = "") -> None:
    """Raises RequestError for a refused field, and logs unknown ones.

    `within` is the path to these fields in the body, such as "parameters.".
    """
    for name, value in _flattened(api, given):
        row = BY_NAME.get((api, name))
        if row is None:
            log_ignored(within + name)
        elif row.treatment == "refused" and value not in row.harmless:
            wanted = json.dumps(row.harmless[0]) if len(row.harmless) == 1 else "left out"
            raise RequestError(f"{within}{name} should be {wanted}, as {row.reason}")


def log_ignored(name: str) -> None:
    """Warns, once for each name, that a field is ignored.

    A key that does not look like a name is not logged, since it may be a caller's private text.
    """
    if len(_logged) < _MAX_LOGGED and name not in _logged and re.fullmatch(r"[\w.-]{1,64}", name):
        _logged.add(name)
        logger.warning("A request has the field %s, which its API lacks. It is ignored.", name)


def _flattened(api: Api, given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the fields that are not null, with those of known objects as `object.field`."""
    for name, value in given.items():
        if (api, name) in _OBJECTS and isinstance(value, dict):
            yield from ((f"{name}.{k}", inner) for k, inner in value.items() if inner is not None)
        elif value is not None:
            yield name, value
