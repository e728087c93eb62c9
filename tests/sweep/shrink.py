"""Tiny configs for architectures that we know nothing about, from the names of their settings."""

import re
from itertools import product

import transformers

from tests.support.tiny import BOS, EOS, VOCAB_SIZE

# Beyond the proof's probes and within the sweep's prompts, so the sweep sees what the proof cannot.
WINDOW = 64

SIZES = {
    r"vocab_size(_per_layer_input)?|(src|tgt|decoder|unpadded)_vocab_size": VOCAB_SIZE,
    r"hidden_size|d_model|n_embd|emb_dim|d_embed|embed_dim|dim|embedding_(size|dim)": 64,
    r"word_embed_proj_dim|lru_width|attention_hidden_size|(in|out)put_embedding_size": 64,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_size_mlp)|n_inner|d_inner": 128,
    r"d_ff|dff|dim_ff|feed_forward_size|mamba_d_ssm": 128,
    r"(num|n|decoder|encoder|num_decoder|num_encoder)_(attention_)?heads?": 4,
    r"(swa_|linear_)?num_(global_)?(key_value|kv|key|value)_heads|kv_n_heads": 4,
    r"mamba_(n|num)_heads|n_mamba_heads|linear_num_heads|num_query_groups": 4,
    # A key's score is a sum of ReLUs. With few heads, many tie at 0 for a place in the top k.
    r"index_n_heads": 32,
    r"(global_|swa_|v_|swa_v_|linear_(key_|value_)?|index_)?head_dim|d_head|dim_head": 16,
    r"kv_channels|attention_head_size|qk_head_dim|hidden_size_per_layer_input": 16,
    r"mamba_(d_head|head_?dim)": 32,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*_lora_rank|(ssm_)?state_size|mamba_d_state|(mamba_)?chunk_size|laurel_rank": 16,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"(mamba_)?n_groups?|topk_group|first_k_dense_replace|num_dense_layers|o_groups": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"sliding_window(_size)?|attention_(chunk|window)_size|window_size|index_topk": WINDOW,
}
LAYER_COUNTS = re.compile(
    r"(num|n|decoder|encoder|num_decoder|num_encoder)_(hidden_)?layers?|depth"
)


def candidates(model_type):
    """Configs to try in turn: no one rule suits every architecture."""
    default = transformers.AutoConfig.for_model(model_type)
    for layers, fill_unset in product((4, None), (False, True)):
        yield lambda layers=layers, fill_unset=fill_unset: type(default).from_dict(
            shrink(default.to_dict(), layers, fill_unset) | OWN.get(model_type, {})
        )


def shrink(values, layers, fill_unset):
    counts = {v for k, v in values.items() if LAYER_COUNTS.fullmatch(k) and isinstance(v, int)}
    small = {}
    for key, value in values.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, dict) and key.endswith("config"):
            value = shrink(value, layers, fill_unset)
        elif size is not None and (type(value) is int or (value is None and fill_unset)):
            value = size
        elif layers and LAYER_COUNTS.fullmatch(key) and isinstance(value, int):
            value = min(value, layers)
        elif isinstance(value, list) and len(value) in counts:
            if layers and len(value) > layers:  # one entry for each layer: keep each kind
                kinds = [kind for i, kind in enumerate(value) if kind not in value[:i]]
                value = (kinds * layers)[:layers]
            value = value if size is None else [size] * len(value)
        elif key in ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"):
            value = BOS if key.startswith("bos") else EOS
        elif key.startswith("forced_"):
            value = None
        elif key == "is_decoder":
            value = True
        small[key] = value
    small.pop("per_layer_config", None)  # the config works it out again, for the layers it has
    if small.get("qk_rope_head_dim") and "head_dim" in small:
        small["head_dim"] = small["qk_rope_head_dim"]
    return small


# Settings that follow from those above by a rule of one architecture's own.
OWN = {
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"encoder_layers": 4},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"num_attention_heads": 8},
}
