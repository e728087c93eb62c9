"""GPT-2: LayerNorm, learned positions, and biases throughout."""

from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.spec import DecoderSpec, LayerSpec


def gpt2(config: Config) -> DecoderSpec:
    config.require("add_cross_attention", False)
    hidden, heads = config.get("n_embd", "hidden_size"), config.get("n_head", "num_attention_heads")
    scale = (hidden // heads) ** -0.5 if config.get("scale_attn_weights", default=True) else 1.0
    by_depth = config.get("scale_attn_by_inverse_layer_idx", default=False)
    return DecoderSpec(
        vocab_size=config.get("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.get("n_inner", default=4 * hidden),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden // heads,
        max_positions=config.get("n_positions", "max_position_embeddings", default=1024),
        layers=tuple(
            LayerSpec(scale / (index + 1) if by_depth else scale)
            for index in range(config.get("n_layer", "num_hidden_layers"))
        ),
        norm="layer",
        norm_eps=config.get("layer_norm_epsilon", default=1e-5),
        activation=config.activation("activation_function", "gelu_new"),
        tied_head=config.get("tie_word_embeddings", default=True),
        prefix="transformer.",
        layer_prefix="h",
        names={
            "embed": "wte",
            "position_embed": "wpe",
            "attention_norm": "ln_1",
            "qkv": "attn.c_attn",
            "out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
            "final_norm": "ln_f",
            "head": "lm_head",
        },
        biased=frozenset({"attention_norm", "qkv", "out", "mlp_norm", "up", "down", "final_norm"}),
        transposed=True,
        buffers=(".attn.bias", ".attn.masked_bias"),
    )


FAMILIES = (Family("gpt2", ("gpt2",), ("GPT2LMHeadModel",), gpt2),)
