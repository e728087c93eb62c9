"""Gemma 1 to 3, text only: Llama with scaled embeddings, then more norms, windows and soft caps."""

from collections.abc import Sequence
from dataclasses import replace

from rollserve.backends.native.blocks import BlockSpec, Branch, Sequential
from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.families.llama import (
    llama_attention,
    llama_block,
    llama_mlp,
    llama_model,
    llama_norm,
    with_qk_norms,
    with_windows,
)
from rollserve.backends.native.families.rope import read_rope
from rollserve.backends.native.layers.attention import AttentionSpec
from rollserve.backends.native.layers.weight_specs import NormSpec
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.reference_config import ReferenceConfig


def _fix_activation(config: Config) -> ReferenceConfig:
    """Replaces `gelu` with its tanh form.

    Gemma 1's configs say `gelu` and mean that form, which transformers 4.57 does not know.
    """
    if config.get("hidden_act", default="gelu") == "gelu":
        return ReferenceConfig({**config.values, "hidden_act": "gelu_pytorch_tanh"})
    return ReferenceConfig(config.values)


def _with_defaults(config: Config) -> Config:
    config.require("use_bidirectional_attention", False)
    return Config(_fix_activation(config).config).with_defaults(
        head_dim=256, tie_word_embeddings=True, max_position_embeddings=8192, sliding_window=4096
    )


def _norm(config: Config) -> NormSpec:
    return replace(llama_norm(config), kind="rms_plus_one")


def _model(config: Config, blocks: Sequence[BlockSpec], softcap: float | None = None) -> ModelSpec:
    spec = llama_model(config, blocks, _norm(config))
    embedding = replace(spec.embedding, scale=spec.hidden_size**0.5)
    return replace(spec, embedding=embedding, head=replace(spec.head, softcap=softcap))


def gemma(config: Config) -> ModelSpec:
    config = _with_defaults(config)
    block = llama_block(_norm(config), llama_attention(config), llama_mlp(config))
    return _model(config, [block] * config.get("num_hidden_layers"))


def _attention(config: Config) -> AttentionSpec:
    return replace(
        llama_attention(config),
        scale=config.get("query_pre_attn_scalar", default=256) ** -0.5,
        softcap=config.get("attn_logit_softcapping", default=None),
    )


def _with_norms_on_both_sides(config: Config, attentions: Sequence[AttentionSpec]) -> ModelSpec:
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    norm = _norm(config).named
    mlp = replace(llama_mlp(config), activation=activation)
    blocks = [
        Sequential(
            Branch(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
            Branch(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
        )
        for attention in attentions
    ]
    return _model(config, blocks, config.get("final_logit_softcapping", default=None))


def gemma2(config: Config) -> ModelSpec:
    config = _with_defaults(config)
    config = config.with_defaults(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    attentions = with_windows(config, _attention(config), lambda index: index % 2 == 0)
    return _with_norms_on_both_sides(config, attentions)


def gemma3(config: Config) -> ModelSpec:
    """Gemma 3, whose sliding-window layers have their own RoPE base, and no RoPE scaling."""
    # The vision checkpoints leave out whatever has its default.
    config = config.with_defaults(
        vocab_size=262_208,
        hidden_size=2304,
        intermediate_size=9216,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=131072,
    )
    config = _with_defaults(config)
    config.require("attn_logit_softcapping")  # transformers reads it, and then does not apply it
    period = config.get("sliding_window_pattern", "_sliding_window_pattern", default=6)
    attention = with_qk_norms(_attention(config), _norm(config))

    by_kind = config.section("rope_parameters")
    local_base = config.get("rope_local_base_freq", default=10000)
    local = {"rope_scaling": by_kind.get("sliding_attention", default={}), "rope_theta": local_base}
    full = {
        "rope_scaling": {
            **by_kind.section("full_attention").values,
            **config.section("rope_scaling").values,
        }
    }
    local_rope = read_rope(Config({**config.values, **local}), attention.head_dim)
    full_rope = read_rope(Config({**config.values, **full}), attention.head_dim, base=1_000_000)
    attentions = [
        replace(each, rope=local_rope if each.window else full_rope)
        for each in with_windows(config, attention, lambda index: (index + 1) % period != 0)
    ]
    return _with_norms_on_both_sides(config, attentions)


def _layer_types(config: Config, indices: Sequence[int]) -> dict[str, list[str]]:
    caches = [block.branches[0].layer.cache for block in gemma3(config).blocks]
    slides = [bool(cache and cache.window) for cache in caches]
    return {
        "layer_types": ["sliding_attention" if slides[i] else "full_attention" for i in indices]
    }


FAMILIES = (
    Family("gemma", ("GemmaForCausalLM",), gemma, _fix_activation),
    Family("gemma2", ("Gemma2ForCausalLM",), gemma2),
    Family("gemma3_text", ("Gemma3ForCausalLM",), gemma3, keys_for_blocks=_layer_types),
)
