"""Llama 4: chunked attention, layers without positions, and experts that weigh their inputs."""

from dataclasses import replace

from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.families.llama import (
    llama_attention,
    llama_block,
    llama_model,
    llama_norm,
)
from rollserve.backends.native.families.moe import STACKS, expert_mlp
from rollserve.backends.native.layers.attention import AttentionSpec
from rollserve.backends.native.layers.experts import ExpertsSpec
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.native.tensor_names import Layouts
from rollserve.kernels.base import Routing, Temperature

_LAYOUTS = Layouts(stacks=tuple(stack._replace(transposed=True) for stack in STACKS))


def _with_positions(config: Config) -> AttentionSpec:
    attention = llama_attention(config)
    assert attention.rope
    if attention.rope.amplitude != 1:  # its norm comes after the rotation, and ours before
        raise ValueError("its RoPE changes the length of the keys")
    norm = llama_norm(config).named("", attention.head_dim) if config.get("use_qk_norm") else None
    rope = replace(attention.rope, interleaved=True)
    return replace(attention, rope=rope, q_norm=norm, k_norm=norm)


def _without_positions(config: Config) -> AttentionSpec:
    temperature = Temperature(config.get("attn_scale"), config.get("floor_scale"), offset=1)
    is_tuned = config.get("attn_temperature_tuning", default=True)
    return replace(
        llama_attention(config), rope=None, temperature=temperature if is_tuned else None
    )


def _attention(config: Config, index: int) -> AttentionSpec:
    listed = config.get("no_rope_layers", default=None)  # despite its name, 1 is for RoPE
    period = config.get("no_rope_layer_interval", default=4)
    has_rope = listed[index] if listed else (index + 1) % period
    attention = _with_positions(config) if has_rope else _without_positions(config)
    size = config.get("attention_chunk_size", default=None)
    kinds = config.get("layer_types", default=None)
    if size and (kinds[index] == "chunked_attention" if kinds else has_rope):
        return replace(attention, window=size, is_chunked=True)
    return attention


def llama4(config: Config) -> ModelSpec:
    config = config.with_defaults(
        head_dim=128,
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        rope_theta=500_000,
        max_position_embeddings=131072,
        attention_chunk_size=8192,
        floor_scale=8192,
        attn_scale=0.1,
        use_qk_norm=True,
    )
    size, top_k = config.get("intermediate_size"), config.get("num_experts_per_tok", default=1)
    experts = ExpertsSpec(
        config.get("num_local_experts"),
        expert_mlp(config, size, "feed_forward.experts.{}"),
        Routing(top_k, "sigmoid", renormalise=False, weighs_inputs=True),
        router="feed_forward.router",
        shared=expert_mlp(config, size, "feed_forward.shared_expert"),
    )
    dense = expert_mlp(config, config.get("intermediate_size_mlp"), "feed_forward")
    count, step = (
        config.get("num_hidden_layers"),
        config.get("interleave_moe_layer_step", default=1),
    )
    sparse, norm = (
        config.get("moe_layers", default=range(step - 1, count, step)),
        llama_norm(config),
    )
    blocks = [
        llama_block(norm, _attention(config, index), experts if index in sparse else dense)
        for index in range(count)
    ]
    return replace(llama_model(config, blocks, norm), layouts=_LAYOUTS)


FAMILIES = (
    Family("llama4_text", ("Llama4ForCausalLM",), llama4, expert_size_key="intermediate_size"),
)
