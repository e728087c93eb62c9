"""Turns a GGUF file's metadata into the config.json of the model that it was converted from."""

from collections.abc import Callable

from rollserve.backends.native.families import FAMILIES
from rollserve.errors import UnsupportedModelError, some
from rollserve.loading.gguf.file import GgufFile
from rollserve.loading.gguf.keys import REMEDY, Config, Keys
from rollserve.loading.gguf.rope import partial_rope, rope_scaling, whole_rope

# Some families lack these, and none may have them as null.
_NEVER_NULL = ("intermediate_size", "rms_norm_eps")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_config(file: GgufFile) -> Config:
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise UnsupportedModelError(
            f"its general.type is {kind}, not model. Name the model's own file, and give any "
            "adapter in PEFT's format"
        )
    if file.architecture not in _ARCHITECTURES:
        raise UnsupportedModelError(
            f"its architecture is {file.architecture}, and GGUF files are read only for "
            f"{', '.join(_ARCHITECTURES)}. {REMEDY}"
        )
    keys = Keys(file)
    config = _common(keys)
    config |= _ARCHITECTURES[file.architecture](keys, config)
    if keys.unread:
        raise UnsupportedModelError(f"its {some(keys.unread)} is not implemented. {REMEDY}")
    config["architectures"] = [FAMILIES[config["model_type"]].architectures[0]]
    return {key: own for key, own in config.items() if own is not None or key not in _NEVER_NULL}


def read_generation_config(file: GgufFile) -> Config:
    given = {name: file.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in given.items() if value is not None}


def _common(keys: Keys) -> Config:
    keys.require("attention.causal", True)
    keys.require("pooling_type", 0)  # any other is an embedding model's
    keys.require("expert_group_count", 0, 1)
    keys.require("expert_group_used_count", 0, 1)
    hidden, heads = keys("embedding_length"), keys("attention.head_count")
    return {
        "quantization_config": {"quant_method": "gguf"},
        "vocab_size": keys.file.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": keys("feed_forward_length", None),
        # The last may be for multi-token prediction, which generation does without.
        "num_hidden_layers": keys("block_count") - keys("nextn_predict_layers", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": keys("attention.head_count_kv", heads),
        "head_dim": keys("attention.key_length", hidden // heads),
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon", None),
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def _experts(keys: Keys, count_key: str = "num_local_experts") -> Config:
    count = keys("expert_count", 0)
    own = {count_key: count, "num_experts_per_tok": keys("expert_used_count", 0)}
    return own if count else {}


def _llama(keys: Keys, config: Config) -> Config:
    experts = _experts(keys)
    return {
        "model_type": "mixtral" if experts else "llama",
        "attention_bias": keys.has_tensor("blk.0.attn_output.bias"),
        "mlp_bias": keys.has_tensor("blk.0.ffn_down.bias"),
        **experts,
        **whole_rope(keys, config),
    }


def _granite(keys: Keys, config: Config) -> Config:
    keys.require("rope.scaling.finetuned", True)  # which here says whether there is any RoPE
    own, kv_heads = _llama(keys, config), config["num_key_value_heads"]
    if isinstance(kv_heads, list):  # Granite 4 without Mamba layers, whose MLP is its shared expert
        own["num_key_value_heads"] = kv_heads[0]
        own["intermediate_size"] = keys("expert_shared_feed_forward_length")
    return own | {
        "model_type": "granitemoe" if "num_local_experts" in own else "granite",
        "attention_multiplier": keys("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": keys("embedding_scale", 1.0),
        "residual_multiplier": keys("residual_scale", 1.0),
        "logits_scaling": keys("logit_scale", 1.0),
    }


def _qwen(keys: Keys, config: Config) -> Config:
    return {"model_type": keys.file.architecture, **whole_rope(keys, config)}


def _qwen3_moe(keys: Keys, config: Config) -> Config:
    size = keys("expert_feed_forward_length")
    return {
        "model_type": "qwen3_moe",
        "intermediate_size": config["intermediate_size"] or size,
        "moe_intermediate_size": size,
        "norm_topk_prob": True,  # as in every published one, and in llama.cpp
        **_experts(keys, "num_experts"),
        **whole_rope(keys, config),
    }


def _qwen3_5(keys: Keys, config: Config) -> Config:
    count, period = config["num_hidden_layers"], keys("full_attention_interval", 4)
    is_recurrent = keys("attention.recurrent_layers", [(i + 1) % period for i in range(count)])
    rope, heads = rope_scaling(keys, config), keys("ssm.time_step_rank")
    own = {
        "model_type": "qwen3_5_text",
        "layer_types": [f"{'linear' if own else 'full'}_attention" for own in is_recurrent[:count]],
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys("ssm.inner_size") // heads,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": rope["rope_theta"],
            "partial_rotary_factor": keys("rope.dimension_count") / config["head_dim"],
            **(rope["rope_scaling"] or {}),
        },
    }
    if experts := _experts(keys, "num_experts"):
        own |= experts | {
            "model_type": "qwen3_5_moe_text",
            "moe_intermediate_size": keys("expert_feed_forward_length"),
            "shared_expert_intermediate_size": keys("expert_shared_feed_forward_length"),
        }
    return own


def _gemma(keys: Keys, config: Config) -> Config:
    return {"model_type": "gemma", "hidden_act": "gelu_pytorch_tanh", **whole_rope(keys, config)}


def _windows(keys: Keys, config: Config, period: int) -> Config:
    """Returns which layers have the sliding window. By default, all but one in a period do."""
    window, count = keys("attention.sliding_window", 0), config["num_hidden_layers"]
    slides = keys("attention.sliding_window_pattern", period)
    if isinstance(slides, int):
        slides = [(index + 1) % slides for index in range(count)]
    kinds = [f"{'sliding' if own and window else 'full'}_attention" for own in slides]
    return {"sliding_window": window or config["max_position_embeddings"], "layer_types": kinds}


def _query_scalar(config: Config, layers_of_27b: int) -> int:
    """GGUF leaves this out. Only the 27B models differ, and llama.cpp knows them by their depth."""
    if config["num_hidden_layers"] == layers_of_27b:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def _gemma2(keys: Keys, config: Config) -> Config:
    return {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys("final_logit_softcapping", 30.0),
        "query_pre_attn_scalar": _query_scalar(config, 46),
        **_windows(keys, config, 2),
        **whole_rope(keys, config),
    }


def _gemma3(keys: Keys, config: Config) -> Config:
    return {
        "model_type": "gemma3_text",
        "final_logit_softcapping": keys("final_logit_softcapping", None),
        "query_pre_attn_scalar": _query_scalar(config, 62),
        "rope_local_base_freq": keys("rope.freq_base_swa", 10000.0),
        **_windows(keys, config, 6),
        **whole_rope(keys, config),
    }


def _gemma4(keys: Keys, config: Config) -> Config:
    windows, count = _windows(keys, config, 6), config["num_hidden_layers"]
    sizes, kv_heads = (
        own if isinstance(own, list) else [own] * count
        for own in (config["intermediate_size"], config["num_key_value_heads"])
    )
    full = [index for index, kind in enumerate(windows["layer_types"]) if kind == "full_attention"]
    head_dim = keys("attention.key_length_swa")
    keys.require("rope.dimension_count", config["head_dim"])
    keys.require("rope.dimension_count_swa", head_dim)
    # The global layers' factors are 1 for the pairs that turn, and huge for the others.
    factors = keys.numbers("rope_freqs.weight")
    proportional = {"rope_type": "proportional", "rope_theta": keys("rope.freq_base")}
    proportional["partial_rotary_factor"] = factors.count(1) / len(factors)
    experts = {}
    if keys("expert_count", 0):
        experts = {"enable_moe_block": True, "num_experts": keys("expert_count")}
        experts["top_k_experts"] = keys("expert_used_count")
    return {
        "model_type": "gemma4_text",
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "head_dim": head_dim,
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(index): {"head_dim": config["head_dim"], "num_key_value_heads": kv_heads[index]}
            for index in full
        },
        "attention_k_eq_v": not keys.has_tensor(f"blk.{full[0]}.attn_v.weight"),
        "num_kv_shared_layers": keys("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": keys("final_logit_softcapping", None),
        "moe_intermediate_size": keys("expert_feed_forward_length", None),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa")},
            "full_attention": proportional,
        },
        **experts,
        **windows,
    }


def _phi2(keys: Keys, config: Config) -> Config:
    eps = keys("attention.layer_norm_epsilon")
    return {"model_type": "phi", "layer_norm_eps": eps, **partial_rope(keys, config)}


def _phi3(keys: Keys, config: Config) -> Config:
    longest = config["max_position_embeddings"]
    return {
        "model_type": "phi3",
        "sliding_window": keys("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": keys("rope.scaling.original_context_length", longest),
        **partial_rope(keys, config),
    }


def _gpt_oss(keys: Keys, config: Config) -> Config:
    rope = whole_rope(keys, config, truncates=False)
    keys.require("rope.freq_base_swa", rope["rope_theta"])
    return {
        "model_type": "gpt_oss",
        "intermediate_size": keys("expert_feed_forward_length"),
        **_experts(keys),
        **_windows(keys, config, 2),
        **rope,
    }


# By `general.architecture`. Each is given the keys that all have, and returns its own.
_ARCHITECTURES: dict[str, Callable[[Keys, Config], Config]] = {
    "llama": _llama,
    "qwen2": _qwen,
    "qwen3": _qwen,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5,
    "gemma": _gemma,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "phi2": _phi2,
    "phi3": _phi3,
    "granite": _granite,
    "granitemoe": _granite,
    "gpt-oss": _gpt_oss,
}
