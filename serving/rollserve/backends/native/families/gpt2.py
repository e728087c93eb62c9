"""GPT-2 and the families that keep its config's names: GPT-BigCode and GPT-J."""

from dataclasses import replace

from rollserve.backends.native.families.base import Config, Family, all_but
from rollserve.backends.native.positions import Rope
from rollserve.backends.native.spec import DecoderSpec, LayerSpec, Role
from rollserve.backends.recipe import Recipe

_NAMES: dict[Role, str] = {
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
}


def gpt2(config: Config) -> DecoderSpec:
    """LayerNorm, learned positions, and biases throughout."""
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
        names=_NAMES,
        biased=all_but(_NAMES, "head"),
        transposed=True,
        buffers=(".attn.bias", ".attn.masked_bias"),
    )


def _gpt2_recipe(config: Config) -> Recipe:
    """The SDPA attention of transformers 4.57 always scales in the usual way."""
    by_depth = config.get("scale_attn_by_inverse_layer_idx", default=False)
    usual = config.get("scale_attn_weights", default=True) and not by_depth
    return Recipe(config.values, None if usual else "eager")


def gpt_bigcode(config: Config) -> DecoderSpec:
    config.require("scale_attn_by_inverse_layer_idx", False)
    spec = gpt2(config.with_defaults(activation_function="gelu_pytorch_tanh"))
    kv_heads = 1 if config.get("multi_query", default=True) else spec.num_heads
    return replace(spec, num_kv_heads=kv_heads, qkv_by_group=True, transposed=False)


def gptj(config: Config) -> DecoderSpec:
    config.require("scale_attn_weights", True)
    spec = gpt2(config.with_defaults(n_positions=2048, tie_word_embeddings=False))
    rope = Rope(config.with_defaults(rotary_dim=64).get("rotary_dim"), 10000, interleaved=True)
    names: dict[Role, str] = {
        "embed": "wte",
        "attention_norm": "ln_1",
        "q": "attn.q_proj",
        "k": "attn.k_proj",
        "v": "attn.v_proj",
        "out": "attn.out_proj",
        "up": "mlp.fc_in",
        "down": "mlp.fc_out",
        "final_norm": "ln_f",
        "head": "lm_head",
    }
    return replace(
        spec,
        layers=(LayerSpec(spec.head_dim**-0.5, rope),) * len(spec.layers),
        residual="parallel",
        names=names,
        biased=all_but(names, "q", "k", "v", "out"),
        transposed=False,
    )


FAMILIES = (
    Family("gpt2", ("GPT2LMHeadModel",), gpt2, _gpt2_recipe),
    Family("gpt_bigcode", ("GPTBigCodeForCausalLM",), gpt_bigcode),
    Family("gptj", ("GPTJForCausalLM",), gptj),
)
