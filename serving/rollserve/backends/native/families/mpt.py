"""MPT, with the options that later revisions of its own code added and transformers never did."""

from dataclasses import replace
from typing import Any

from rollserve.backends.native.families.base import Config, Family, all_but
from rollserve.backends.native.positions import Alibi, Dynamic, Linear, Rope
from rollserve.backends.native.spec import DecoderSpec, LayerSpec, Role
from rollserve.backends.recipe import Recipe

_LAYER_NORMS = ("low_precision_layernorm", "layernorm")
_RMS_NORMS = ("low_precision_rmsnorm", "rmsnorm", "triton_rmsnorm")

# transformers' MPT computes as if these had the values here, whatever the config says.
_ASSUMED: dict[str, tuple[Any, ...]] = {
    "attn_config.alibi": (True,),
    "attn_config.alibi_bias_max": (8,),
    "attn_config.rope": (False,),
    "attn_config.qk_ln": (False,),
    "attn_config.qk_gn": (False,),
    "attn_config.attn_type": ("multihead_attention",),
    "attn_config.prefix_lm": (False,),
    "attn_config.sliding_window_size": (-1,),
    "attn_config.attn_logit_softcapping": (),
    "ffn_config.ffn_type": ("mptmlp",),
    "ffn_config.ffn_hidden_size": (),
    "ffn_config.ffn_act_fn": ({"name": "gelu", "approximate": "none"},),
    "expansion_ratio": (4,),
    "no_bias": (True,),
    "norm_type": _LAYER_NORMS,
    "norm_eps": (1e-5,),
    "logit_scale": (),
    "final_logit_softcapping": (),
    "block_overrides": (),
}


def _recipe(config: Config) -> Recipe:
    ignored = []
    for path, assumed in _ASSUMED.items():
        section, _, key = path.rpartition(".")
        value = (config.section(section) if section else config).get(key, default=None)
        if value is not None and value not in assumed:
            ignored.append(f"{path}={value!r}")
    return Recipe(config.values, ignored=tuple(ignored))


def mpt(config: Config) -> DecoderSpec:
    attention, ffn = config.section("attn_config"), config.section("ffn_config")
    for key in ("qk_gn", "prefix_lm", "sliding_window_size", "attn_logit_softcapping"):
        attention.require(key, *_ASSUMED[f"attn_config.{key}"])
    ffn.require("ffn_type", "mptmlp", "mptglu")
    ffn.require("ffn_act_fn", *_ASSUMED["ffn_config.ffn_act_fn"], {"name": "silu"})
    config.require("norm_type", *_LAYER_NORMS, *_RMS_NORMS)
    config.require("block_overrides")

    hidden, heads, longest = config.get("d_model"), config.get("n_heads"), config.get("max_seq_len")
    kv_heads = {
        "multihead_attention": heads,
        "multiquery_attention": 1,
        "grouped_query_attention": attention.get("kv_n_heads", default=heads),
    }
    attention.require("attn_type", *kv_heads)
    rope = (
        _rope(attention, hidden // heads, longest) if attention.get("rope", default=False) else None
    )
    alibi = attention.get("alibi", default=rope is None)
    layer = LayerSpec(attention.get("softmax_scale", default=(hidden // heads) ** -0.5), rope)
    rms = config.get("norm_type", default=None) in _RMS_NORMS
    logit_scale = config.get("logit_scale", default=None)

    names: dict[Role, str] = {
        "embed": "wte",
        "attention_norm": "norm_1",
        "qkv": "attn.Wqkv",
        "out": "attn.out_proj",
        "mlp_norm": "norm_2",
        "up": "ffn.up_proj",
        "down": "ffn.down_proj",
        "final_norm": "norm_f",
        "head": "lm_head",
    }
    if not (alibi or rope) and config.get("learned_pos_emb", default=True):
        names["position_embed"] = "wpe"
    if attention.get("qk_ln", default=False):
        names |= {"q_norm": "attn.q_ln", "k_norm": "attn.k_ln"}
    if ffn.get("ffn_type", default=None) == "mptglu":
        names["gate"] = "ffn.gate_proj"
    biased = all_but(names, "head", *(role for role in names if rms and role.endswith("norm")))
    return DecoderSpec(
        vocab_size=config.get("vocab_size"),
        hidden_size=hidden,
        mlp_size=ffn.get(
            "ffn_hidden_size", default=int(config.get("expansion_ratio", default=4) * hidden)
        ),
        num_heads=heads,
        num_kv_heads=kv_heads[attention.get("attn_type", default="multihead_attention")],
        head_dim=hidden // heads,
        max_positions=longest,
        layers=(layer,) * config.get("n_layers"),
        norm="rms" if rms else "layer",
        norm_eps=config.get("norm_eps", "layer_norm_epsilon", default=1e-5),
        activation=ffn.section("ffn_act_fn").activation("name", "gelu"),
        tied_head=config.get("tie_word_embeddings", default=True),
        alibi=Alibi(attention.get("alibi_bias_max", default=8)) if alibi else None,
        clip_qkv=attention.get("clip_qkv", default=None),
        qk_norm_per_head=False,
        logit_scale=hidden**-0.5 if logit_scale == "inv_sqrt_d_model" else logit_scale,
        logit_softcap=config.get("final_logit_softcapping", default=None),
        prefix="transformer.",
        layer_prefix="blocks",
        names=names,
        biased=frozenset() if config.get("no_bias", default=True) else biased,
    )


def _rope(attention: Config, head_dim: int, longest: int) -> Rope:
    """Its two implementations, `dail` and `hf`, turn the same pairs. Only `hf` scales."""
    rope = Rope(head_dim, attention.get("rope_theta", default=10000))
    attention.require("rope_impl", "dail", "hf")
    if attention.get("rope_impl", default="dail") == "dail":
        attention.section("rope_dail_config").require("type", "original")
        return rope
    own = attention.section("rope_hf_config")
    factor = own.get("factor", default=1.0)
    scalings: dict[str, Any] = {
        "no_scaling": None,
        "linear": Linear(factor),
        "dynamic": Dynamic(factor, longest),
    }
    own.require("type", *scalings)
    return replace(rope, scaling=scalings[own.get("type", default="no_scaling")])


FAMILIES = (Family("mpt", ("MPTForCausalLM", "MptForCausalLM"), mpt, _recipe),)
