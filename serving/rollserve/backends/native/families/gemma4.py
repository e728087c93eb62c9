"""Gemma 4: wider heads in the global layers, and as options experts, per-layer embeddings, and
last layers that share the KV cache of earlier ones."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollserve.backends.native.blocks import BlockSpec, Branch, Scaled
from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.families.llama import (
    llama_attention,
    llama_model,
    llama_norm,
    with_qk_norms,
)
from rollserve.backends.native.families.moe import STACKS, expert_mlp
from rollserve.backends.native.layers.attention import AttentionSpec
from rollserve.backends.native.layers.experts import ExpertsSpec
from rollserve.backends.native.layers.mlp_and_experts import MlpAndExpertsSpec
from rollserve.backends.native.layers.per_layer_input import PerLayerInputSpec
from rollserve.backends.native.layers.weight_specs import TensorSpec
from rollserve.backends.native.spec import ModelSpec, PerLayerEmbeddingSpec, matrix
from rollserve.backends.native.tensor_names import Layouts
from rollserve.kernels.base import Routing

_ROPES = {
    "sliding_attention": {"rope_theta": 10_000},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


def _kind(config: Config, index: int) -> str:
    kinds = config.get("layer_types", default=None)
    if index == config.get("num_hidden_layers") - 1:  # whatever the list says
        return "full_attention"
    return str(
        kinds[index] if kinds else "sliding_attention" if (index + 1) % 6 else "full_attention"
    )


def _overrides(config: Config, index: int) -> dict[str, Any]:
    """Returns the keys in which a layer differs from the others."""
    if "per_layer_config" in config.values:  # as transformers saves them
        listed = config.get("per_layer_config", default={})
        return next((dict(own) for key, own in listed.items() if int(key) == index), {})
    if _kind(config, index) != "full_attention":
        return {}
    own = {"head_dim": config.get("global_head_dim", default=512)}
    kv_heads = config.get("num_global_key_value_heads", default=None)
    if kv_heads and config.get("attention_k_eq_v", default=False):
        own["num_key_value_heads"] = kv_heads
    return own


def _first_sharing(config: Config) -> int:
    return int(config.get("num_hidden_layers") - config.get("num_kv_shared_layers", default=0))


def _attention(config: Config, index: int) -> AttentionSpec:
    kind, own, norm = _kind(config, index), _overrides(config, index), llama_norm(config)
    if unknown := own.keys() - {"head_dim", "num_key_value_heads"}:
        raise ValueError(f"per_layer_config has {min(unknown)}")
    rope = config.get("rope_parameters", default=_ROPES)[kind]
    attention = llama_attention(Config({**config.values, **own, "rope_parameters": rope}))
    attention = replace(with_qk_norms(attention, norm), scale=1)
    if kind == "sliding_attention":
        attention = replace(attention, window=config.get("sliding_window"))
    elif config.get("attention_k_eq_v", default=False):
        queries, keys = attention.qkv[0], attention.qkv[1]
        attention = replace(attention, qkv=(queries, keys, keys))
    if index < _first_sharing(config):
        return replace(attention, v_norm=norm.named("", attention.head_dim))
    owners = [i for i in range(_first_sharing(config)) if _kind(config, i) == kind]
    if not owners or _overrides(config, owners[-1]) != own:
        raise ValueError(f"layer {index} has no earlier one like it, whose KV cache it could share")
    return replace(attention, k_norm=None, shares_cache=True)


def _feed_forward(config: Config, index: int) -> Branch:
    norm = llama_norm(config).named
    is_wide = index >= _first_sharing(config) and config.get("use_double_wide_mlp", default=False)
    mlp = expert_mlp(config, config.get("intermediate_size") * (2 if is_wide else 1), "mlp")
    before, after = norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")
    if not config.get("enable_moe_block", default=False):
        return Branch(before, mlp, after)
    count = config.get("num_experts")
    experts = ExpertsSpec(
        count,
        expert_mlp(config, config.get("moe_intermediate_size"), "experts.{}"),
        Routing(config.get("top_k_experts")),
        router="router.proj",
        expert_scales=TensorSpec("router.per_expert_scale", (count,)),
    )
    both = MlpAndExpertsSpec(
        mlp,
        (before, norm("post_feedforward_layernorm_1")),
        experts,
        (norm("pre_feedforward_layernorm_2"), norm("post_feedforward_layernorm_2")),
        TensorSpec("router.scale", (mlp.hidden_size,)),
    )
    return Branch(None, both, after)


def _block(config: Config, index: int) -> BlockSpec:
    norm, hidden = llama_norm(config).named, config.get("hidden_size")
    branches = [
        Branch(
            norm("input_layernorm"), _attention(config, index), norm("post_attention_layernorm")
        ),
        _feed_forward(config, index),
    ]
    if width := config.get("hidden_size_per_layer_input", default=0):
        gate = matrix("per_layer_input_gate", width, hidden)
        gate = replace(gate, activation=config.activation("hidden_act", ""))
        layer = PerLayerInputSpec(gate, matrix("per_layer_projection", hidden, width))
        branches.append(Branch(None, layer, norm("post_per_layer_input_norm")))
    return Scaled(*branches)


def gemma4(config: Config) -> ModelSpec:
    config.require("use_bidirectional_attention", False, "vision")
    config.require("rope_scaling")  # which would not say for which kind of layer
    activation = config.get("hidden_activation", default="gelu_pytorch_tanh")
    config = Config({**config.values, "hidden_act": activation}).with_defaults(
        head_dim=256,
        num_key_value_heads=4,
        sliding_window=512,
        hidden_size_per_layer_input=256,
        tie_word_embeddings=True,
        max_position_embeddings=131072,
    )
    count, norm = config.get("num_hidden_layers"), llama_norm(config)
    spec = llama_model(config, [_block(config, index) for index in range(count)], norm)
    per_layer = None
    if width := config.get("hidden_size_per_layer_input", default=0):
        config.require("vocab_size_per_layer_input", spec.vocab_size)
        per_layer = PerLayerEmbeddingSpec(
            matrix("embed_tokens_per_layer", spec.vocab_size, count * width),
            matrix("per_layer_model_projection", count * width, spec.hidden_size),
            norm.named("per_layer_projection_norm", width),
        )
    sharing = map(spec.block_name, range(_first_sharing(config), count))
    return replace(
        spec,
        embedding=replace(spec.embedding, scale=spec.hidden_size**0.5, per_layer=per_layer),
        head=replace(spec.head, softcap=config.get("final_logit_softcapping", default=None)),
        layouts=Layouts(stacks=STACKS),
        # The layers that share a cache may still have weights for their own keys and values.
        unused=tuple(f"{block}self_attn.{part}_" for block in sharing for part in "kv"),
    )


def _keys_for_blocks(config: Config, indices: Sequence[int]) -> dict[str, Any]:
    return {
        "layer_types": [_kind(config, index) for index in indices],
        "num_kv_shared_layers": sum(index >= _first_sharing(config) for index in indices),
        "per_layer_config": {str(new): _overrides(config, old) for new, old in enumerate(indices)},
    }


FAMILIES = (
    Family(
        "gemma4_text",
        ("Gemma4ForCausalLM",),
        gemma4,
        expert_size_key="moe_intermediate_size",
        keys_for_blocks=_keys_for_blocks,
    ),
)
