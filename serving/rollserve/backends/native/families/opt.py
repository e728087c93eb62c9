"""OPT. Its 350M model normalises after each sum, and has an embedding narrower than its body."""

from rollserve.backends.native.families.base import Config, Family, all_but
from rollserve.backends.native.spec import DecoderSpec, LayerSpec, Role


def opt(config: Config) -> DecoderSpec:
    config.require("layer_norm_elementwise_affine", True)
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    embed_size = config.get("word_embed_proj_dim", default=hidden)
    pre_norm = config.get("do_layer_norm_before", default=True)
    names: dict[Role, str] = {
        "embed": "decoder.embed_tokens",
        "position_embed": "decoder.embed_positions",
        "attention_norm": "self_attn_layer_norm",
        "q": "self_attn.q_proj",
        "k": "self_attn.k_proj",
        "v": "self_attn.v_proj",
        "out": "self_attn.out_proj",
        "mlp_norm": "final_layer_norm",
        "up": "fc1",
        "down": "fc2",
        "head": "lm_head",
    }
    if pre_norm and not config.get("_remove_final_layer_norm", default=False):
        names["final_norm"] = "decoder.final_layer_norm"
    if embed_size != hidden:
        names |= {"project_in": "decoder.project_in", "project_out": "decoder.project_out"}
    unbiased: tuple[Role, ...] = ("q", "k", "v", "out", "up", "down")
    return DecoderSpec(
        vocab_size=config.get("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.get("ffn_dim"),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden // heads,
        max_positions=config.get("max_position_embeddings", default=2048),
        layers=(LayerSpec((hidden // heads) ** -0.5),) * config.get("num_hidden_layers"),
        norm="layer",
        norm_eps=1e-5,
        activation=config.activation("activation_function", "relu"),
        tied_head=config.get("tie_word_embeddings", default=True),
        residual="sequential" if pre_norm else "post_norm",
        embed_size=embed_size,
        position_offset=2,
        prefix="model.",
        layer_prefix="decoder.layers",
        names=names,
        biased=all_but(
            names, "head", *(() if config.get("enable_bias", default=True) else unbiased)
        ),
        buffers=("decoder.version",),
    )


FAMILIES = (Family("opt", ("OPTForCausalLM",), opt),)
