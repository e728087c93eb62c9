"""A tiny config for each native family, and for each option that changes a family's mathematics."""

SIZES = {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 6}
LLAMA = SIZES | {"intermediate_size": 100, "num_key_value_heads": 2, "max_position_embeddings": 256}
GPT2 = {"n_embd": 60, "n_head": 3, "n_layer": 2, "n_positions": 256}
NEOX = SIZES | {"intermediate_size": 100, "num_attention_heads": 3, "max_position_embeddings": 256}
OPT = SIZES | {"ffn_dim": 100, "max_position_embeddings": 256, "word_embed_proj_dim": 72}
MPT = {"d_model": 72, "n_heads": 6, "n_layers": 2, "max_seq_len": 256}
GEMMA = LLAMA | {"head_dim": 20}
EXPERTS = LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = GEMMA | {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
GLM = GEMMA | {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "attention_multiplier": 0.1,
    "logits_scaling": 2.0,
    "rms_norm_eps": 0.05,
}
DELTA = GEMMA | {
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 10,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 36,
    "rms_norm_eps": 0.01,  # or the norm of a head that is all but zero magnifies its rounding
}
MAMBA = GEMMA | {"mamba_num_heads": 6, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 10}
MAMBA["layer_norm_epsilon"] = 0.01
LATENT = GLM | {
    "num_key_value_heads": 6,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 18,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
    "n_group": 3,
    "topk_group": 2,
}
del LATENT["head_dim"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
GEMMA4 = GEMMA | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 11,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 389,
}
WINDOW = {"sliding_window": 11}
LONG = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 4.0, 5.0, 6.0],
}


def _scaled(rope_type, **parameters):
    return "llama", LLAMA | {"rope_scaling": {"rope_type": rope_type, "factor": 4.0, **parameters}}


# A name, then the model type and the config that gives it.
VARIANTS = {
    "llama": ("llama", LLAMA),
    "llama-biased": (
        "llama",
        LLAMA
        | {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "tie_word_embeddings": True}
        | {"rope_theta": 500.0, "hidden_act": "gelu"},
    ),
    "rope-linear": _scaled("linear"),
    "rope-dynamic": _scaled("dynamic"),
    "rope-llama3": _scaled(
        "llama3", low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "rope-yarn": _scaled("yarn", original_max_position_embeddings=64),
    "rope-yarn-tuned": _scaled(
        "yarn",
        original_max_position_embeddings=64,
        beta_fast=4.0,
        mscale=2.0,
        mscale_all_dim=0.5,
        truncate=False,
    ),
    "mistral": ("mistral", LLAMA | WINDOW),
    "mistral-no-window": ("mistral", LLAMA | {"sliding_window": None}),
    "qwen2": ("qwen2", LLAMA | WINDOW),
    "qwen2-window": (
        "qwen2",
        LLAMA | WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", GEMMA),
    "smollm3": ("smollm3", LLAMA | {"no_rope_layer_interval": 2}),
    "granite": ("granite", LLAMA | GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", EXPERTS | GRANITE | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", EXPERTS | WINDOW),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe-partly-dense": (
        "qwen3_moe",
        QWEN_EXPERTS | WINDOW | {"use_sliding_window": True, "decoder_sparse_step": 2},
    ),
    "glm4_moe": (
        "glm4_moe",
        GLM
        | {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5, "n_shared_experts": 2}
        | {"use_qk_norm": True, "attention_bias": True},
    ),
    "gpt_oss": ("gpt_oss", EXPERTS | WINDOW | {"head_dim": 20}),
    "ministral3": (
        "ministral3",
        GEMMA | {"rope_parameters": YARN | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.5}},
    ),
    "llama4": (
        "llama4_text",
        EXPERTS
        | {"head_dim": 20, "intermediate_size_mlp": 90, "interleave_moe_layer_step": 2}
        | {"no_rope_layer_interval": 2, "attention_chunk_size": 11, "floor_scale": 7},
    ),
    "deepseek_v3": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": 22, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "deepseek_v3-plain-queries": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ),
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        QWEN_EXPERTS | DELTA | {"shared_expert_intermediate_size": 50, "attention_bias": True},
    ),
    "nemotron_h": (
        "nemotron_h",
        MAMBA | {"hybrid_override_pattern": "M-M*", "num_hidden_layers": 4, "use_bias": True},
    ),
    "nemotron_h-experts": (
        "nemotron_h",
        GLM
        | MAMBA
        | {"hybrid_override_pattern": "*ME", "num_hidden_layers": 3, "use_conv_bias": False}
        | {"moe_shared_expert_intermediate_size": 50, "moe_latent_size": 40},
    ),
    "gemma": ("gemma", GEMMA),
    "gemma2": (
        "gemma2",
        GEMMA | WINDOW | {"attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 30},
    ),
    "gemma3": (
        "gemma3_text",
        GEMMA
        | WINDOW
        | {"num_hidden_layers": 4, "sliding_window_pattern": 3, "query_pre_attn_scalar": 30}
        | {"rope_local_base_freq": 300.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 10,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        }
        | {"final_logit_softcapping": 9.0},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 44,
        },
    ),
    "phi": ("phi", LLAMA),
    "phi-qk-norm": ("phi", LLAMA | {"qk_layernorm": True, "partial_rotary_factor": 0.34}),
    "phi3": ("phi3", LLAMA | WINDOW | {"partial_rotary_factor": 0.5}),
    "phi3-long": (
        "phi3",
        LLAMA
        | {
            "max_position_embeddings": 1024,
            "original_max_position_embeddings": 256,
            "rope_scaling": LONG,
        },
    ),
    "starcoder2": ("starcoder2", LLAMA | WINDOW),
    "starcoder2-unbiased": ("starcoder2", LLAMA | {"use_bias": False}),
    "olmo2": ("olmo2", LLAMA),
    "olmo2-biased": (
        "olmo2",
        LLAMA
        | {"attention_bias": True, "head_dim": 20, "tie_word_embeddings": True}
        | {"num_key_value_heads": 6, "rope_theta": 500.0, "rms_norm_eps": 0.01},
    ),
    "gpt2": ("gpt2", GPT2),
    "gpt2-by-depth": (
        "gpt2",
        GPT2
        | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "activation_function": "relu"},
    ),
    "bigcode": ("gpt_bigcode", GPT2),
    "bigcode-multi-head": ("gpt_bigcode", GPT2 | {"multi_query": False}),
    "gptj": ("gptj", GPT2 | {"rotary_dim": 8}),
    "neox": ("gpt_neox", NEOX),
    "neox-sequential": (
        "gpt_neox",
        NEOX
        | {
            "use_parallel_residual": False,
            "attention_bias": False,
            "rotary_pct": 0.5,
            "rotary_emb_base": 300,
        },
    ),
    "bloom": ("bloom", {"hidden_size": 72, "n_head": 6, "n_layer": 2}),
    "falcon-7b": ("falcon", SIZES),
    "falcon-40b": ("falcon", SIZES | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-11b": (
        "falcon",
        SIZES | {"new_decoder_architecture": True, "num_kv_heads": 3, "num_ln_in_parallel_attn": 1},
    ),
    "falcon-rw": (
        "falcon",
        SIZES
        | {
            "num_attention_heads": 12,
            "alibi": True,
            "bias": True,
            "multi_query": False,
            "parallel_attn": False,
        },
    ),
    "mpt": ("mpt", MPT),
    "mpt-clipped": ("mpt", MPT | {"attn_config": {"clip_qkv": 2.0, "softmax_scale": 0.2}}),
    "opt": ("opt", OPT),
    "opt-350m": ("opt", OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 40}),
    "opt-unbiased": ("opt", OPT | {"enable_bias": False, "activation_function": "gelu"}),
}
