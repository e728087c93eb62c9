"""Other servers' keys that rollserve recognises and has no setting for."""

from rollserve.config import tgi, torchserve, vllm_container

# Keys that change nothing here, each with the values that say what we do anyway.
_ANY: tuple[str, ...] = ()
NOT_HONOURED: dict[str, tuple[str, ...]] = {
    "load_on_devices": _ANY,
    "sessions_s3url": _ANY,
    **dict.fromkeys(vllm_container.NOT_HONOURED, ("false",)),
    **dict.fromkeys(tgi.NOT_HONOURED, ("false",)),
    **dict.fromkeys(torchserve.NOT_HONOURED, ("false",)),
}

# Unsupported keys that would change replies, so the built-in handler refuses to start with them.
# Each has the values that are harmless.
CHANGE_REPLIES: dict[str, tuple[str, ...]] = {
    "bedrock_compat": ("false",),
    **dict.fromkeys(("pooler_config", "override_pooler_config", "tokenizer_config_path"), _ANY),
    **vllm_container.CHANGE_REPLIES,
}
CHANGE_REPLIES_UNLESS_ON_VLLM: dict[str, tuple[str, ...]] = {
    "disable_sliding_window": ("false",),
    "logprobs_mode": ("raw_logprobs",),
    **dict.fromkeys(("logits_processors", "hf_config_path", "model_class_overrides"), _ANY),
}

# Hints that only the vLLM backend takes.
VLLM_HINTS = ("draft_model_tp_size", "max_loras", "max_cpu_loras", "max_lora_rank")
# Hints that tune other servers, and that ours has no need of.
HINTS = frozenset(
    [
        "paged_attention",
        "device_map",
        "low_cpu_mem_usage",
        "disable_flash_attn",
        "parallel_loading",
        "max_tokens",
        "enable_auto_tool_choice",
        *VLLM_HINTS,
        "reranking",
        "enable_reasoning",
        "chat_template_content_format",
        *tgi.HINTS,
        *vllm_container.HINTS,
    ]
)
