"""Llama: RMSNorm, rotary positions, grouped queries and a gated MLP."""

from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.spec import DecoderSpec, LayerSpec, Role


def llama(config: Config) -> DecoderSpec:
    config.require("rope_interleaved", False)
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    head_dim = config.get("head_dim", default=hidden // heads)
    biased: set[Role] = set()
    if config.get("attention_bias", default=False):
        biased |= {"q", "k", "v", "out"}
    if config.get("mlp_bias", default=False):
        biased |= {"gate", "up", "down"}
    return DecoderSpec(
        vocab_size=config.get("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.get("intermediate_size"),
        num_heads=heads,
        num_kv_heads=config.get("num_key_value_heads", default=heads),
        head_dim=head_dim,
        max_positions=config.get("max_position_embeddings", default=2048),
        layers=(LayerSpec(head_dim**-0.5, config.rope(head_dim)),)
        * config.get("num_hidden_layers"),
        norm="rms",
        norm_eps=config.get("rms_norm_eps", default=1e-6),
        activation=config.activation("hidden_act", "silu"),
        tied_head=config.get("tie_word_embeddings", default=False),
        prefix="model.",
        layer_prefix="layers",
        names={
            "embed": "embed_tokens",
            "attention_norm": "input_layernorm",
            "q": "self_attn.q_proj",
            "k": "self_attn.k_proj",
            "v": "self_attn.v_proj",
            "out": "self_attn.o_proj",
            "mlp_norm": "post_attention_layernorm",
            "gate": "mlp.gate_proj",
            "up": "mlp.up_proj",
            "down": "mlp.down_proj",
            "final_norm": "norm",
            "head": "lm_head",
        },
        biased=frozenset(biased),
        buffers=("rotary_emb.inv_freq",),
    )


FAMILIES = (Family("llama", ("llama",), ("LlamaForCausalLM", "LLaMAForCausalLM"), llama),)
