"""Families trained with Megatron's layout, where `qkv` goes head by head: NeoX, BLOOM, Falcon."""

from dataclasses import replace
from typing import Any

from rollserve.backends.native.families.base import Config, Family, all_but
from rollserve.backends.native.families.rope import read_rope
from rollserve.backends.native.positions import Alibi
from rollserve.backends.native.spec import DecoderSpec, LayerSpec, Role
from rollserve.backends.recipe import Recipe

_NAMES: dict[Role, str] = {
    "embed": "word_embeddings",
    "attention_norm": "input_layernorm",
    "qkv": "self_attention.query_key_value",
    "out": "self_attention.dense",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
    "final_norm": "ln_f",
    "head": "lm_head",
}
_NORMS: frozenset[Role] = frozenset({"attention_norm", "mlp_norm", "final_norm"})


def _megatron(config: Config) -> DecoderSpec:
    config.require("apply_residual_connection_post_layernorm", False)
    hidden, heads = (
        config.get("n_embed", "hidden_size"),
        config.get("num_attention_heads", "n_head"),
    )
    return DecoderSpec(
        vocab_size=config.get("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.get("intermediate_size", "ffn_hidden_size", default=4 * hidden),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=hidden // heads,
        max_positions=config.get("max_position_embeddings", "seq_length", default=2048),
        layers=(LayerSpec((hidden // heads) ** -0.5),) * config.get("num_hidden_layers", "n_layer"),
        norm="layer",
        norm_eps=config.get("layer_norm_epsilon", "layer_norm_eps", default=1e-5),
        activation="gelu_tanh",
        tied_head=config.get("tie_word_embeddings", default=True),
        prefix="transformer.",
        layer_prefix="h",
        names=_NAMES,
        qkv_by_group=True,
        buffers=(".attention.bias", ".attention.masked_bias", "rotary_emb.inv_freq"),
    )


def _with_rope(spec: DecoderSpec, config: Config, share: float | None = None) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=spec.max_positions)
    layer = replace(spec.layers[0], rope=read_rope(config, spec.head_dim, share=share))
    return replace(spec, layers=(layer,) * len(spec.layers))


def bloom(config: Config) -> DecoderSpec:
    names: dict[Role, str] = {**_NAMES, "embed_norm": "word_embeddings_layernorm"}
    return replace(_megatron(config), alibi=Alibi(), names=names, biased=all_but(names, "head"))


def gpt_neox(config: Config) -> DecoderSpec:
    names: dict[Role, str] = {
        **_NAMES,
        "embed": "embed_in",
        "qkv": "attention.query_key_value",
        "out": "attention.dense",
        "final_norm": "final_layer_norm",
        "head": "embed_out",
    }
    unbiased: tuple[Role, ...] = (
        () if config.get("attention_bias", default=True) else ("qkv", "out")
    )
    return replace(
        _with_rope(_megatron(config.with_defaults(tie_word_embeddings=False)), config, share=0.25),
        activation=config.activation("hidden_act", "gelu"),
        residual="parallel" if config.get("use_parallel_residual", default=True) else "sequential",
        prefix="gpt_neox.",
        layer_prefix="layers",
        names=names,
        biased=all_but(names, "head", *unbiased),
    )


def _falcon_recipe(config: Config) -> Recipe:
    """Falcon's first configs, in the words that transformers later chose for them."""
    renamed = {
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_head_kv": "num_kv_heads",
    }
    values: dict[str, Any] = {renamed.get(key, key): value for key, value in config.values.items()}
    if values["model_type"] == "RefinedWeb":  # 40B; `RefinedWebModel` is 7B and RW
        values["new_decoder_architecture"] = True
    # The eager attention of transformers 4.57 adds ALiBi twice.
    return Recipe(values | {"model_type": "falcon", "architectures": ["FalconForCausalLM"]}, "sdpa")


def falcon(config: Config) -> DecoderSpec:
    config = Config(_falcon_recipe(config).config)
    spec, names = _megatron(config), dict(_NAMES)
    grouped = config.get("new_decoder_architecture", default=False)
    if grouped:
        config.require("parallel_attn", True)
        kv_heads = config.get("num_kv_heads", default=spec.num_heads)
    else:
        config.require("num_ln_in_parallel_attn", 1)
        kv_heads = 1 if config.get("multi_query", default=True) else spec.num_heads
    if parallel := config.get("parallel_attn", default=True):
        del names["mlp_norm"]
    if grouped and config.get("num_ln_in_parallel_attn", default=2) == 2:
        names |= {"attention_norm": "ln_attn", "mlp_norm": "ln_mlp"}
    alibi = config.get("alibi", default=False)
    return replace(
        spec if alibi else _with_rope(spec, config),
        num_kv_heads=kv_heads,
        alibi=Alibi(in_bf16=True) if alibi else None,
        activation=config.activation("activation", "gelu"),
        residual="parallel" if parallel else "sequential",
        names=names,
        biased=all_but(names, "head") if config.get("bias", default=False) else _NORMS,
    )


FAMILIES = (
    Family("bloom", ("BloomForCausalLM", "BloomModel"), bloom),
    Family("gpt_neox", ("GPTNeoXForCausalLM",), gpt_neox),
    Family(
        "falcon",
        ("FalconForCausalLM", "RWForCausalLM"),
        falcon,
        _falcon_recipe,
        old_model_types=("RefinedWeb", "RefinedWebModel"),
    ),
)
