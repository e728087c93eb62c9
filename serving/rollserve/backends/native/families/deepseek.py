"""DeepSeek V3 and GLM-4.5: a few dense layers, and then experts that a biased sigmoid chooses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.families.llama import (
    llama_attention,
    llama_mlp,
    llama_norm,
    with_qk_norms,
)
from rollserve.backends.native.families.moe import expert_mlp, moe_model
from rollserve.backends.native.families.rope import read_rope
from rollserve.backends.native.layers.base import LayerSpec
from rollserve.backends.native.layers.experts import ExpertsSpec
from rollserve.backends.native.layers.latent_attention import LatentAttentionSpec
from rollserve.backends.native.layers.weight_specs import TensorSpec
from rollserve.backends.native.spec import ModelSpec
from rollserve.kernels.base import Routing


def deepseek_routing(config: Config) -> Routing:
    config.require("scoring_func", "sigmoid")
    config.require("topk_method", "noaux_tc")
    return Routing(
        config.get("num_experts_per_tok"),
        "sigmoid",
        renormalise=config.get("norm_topk_prob", default=True),
        scale=config.get("routed_scaling_factor", default=1),
        num_groups=config.get("n_group", default=1),
        top_groups=config.get("topk_group", default=1),
    )


def _model(config: Config, attention: LayerSpec) -> ModelSpec:
    config.require("moe_layer_freq", 1)
    num_experts, size = config.get("n_routed_experts"), config.get("moe_intermediate_size")
    shared_size = size * config.get("n_shared_experts", default=1)
    experts = ExpertsSpec(
        num_experts,
        expert_mlp(config, size),
        deepseek_routing(config),
        router="mlp.gate",
        score_bias=TensorSpec("mlp.gate.e_score_correction_bias", (num_experts,)),
        shared=expert_mlp(config, shared_size, "mlp.shared_experts") if shared_size else None,
    )
    count, first = config.get("num_hidden_layers"), config.get("first_k_dense_replace")
    mlps = [llama_mlp(config) if index < first else experts for index in range(count)]
    spec = moe_model(config, attention, mlps)
    # The layers for multi-token prediction are stored after the model's own.
    extra = config.get("num_nextn_predict_layers", "num_mtp_layers", default=1)
    return replace(spec, unused=tuple(map(spec.block_name, range(count, count + extra))))


def deepseek_v3(config: Config) -> ModelSpec:
    config = config.with_defaults(
        max_position_embeddings=4096,
        first_k_dense_replace=3,
        routed_scaling_factor=2.5,
        n_group=8,
        topk_group=4,
        q_lora_rank=1536,
    )
    num_heads, plain_dim = config.get("num_attention_heads"), config.get("qk_nope_head_dim")
    config.require("num_key_value_heads", num_heads)
    rope = read_rope(config, config.get("qk_rope_head_dim"))
    scale, scaling = (
        (plain_dim + rope.dim) ** -0.5,
        config.section("rope_scaling", "rope_parameters"),
    )
    if rope.scaling:
        log_factor = math.log(max(scaling.get("factor"), 1))
        scale *= (1 + 0.1 * scaling.get("mscale_all_dim", default=0) * log_factor) ** 2
    attention = LatentAttentionSpec(
        config.get("hidden_size"),
        num_heads,
        config.get("q_lora_rank", default=None),
        config.get("kv_lora_rank"),
        plain_dim,
        config.get("v_head_dim"),
        replace(rope, interleaved=config.get("rope_interleave", default=True)),
        scale,
        config.get("attention_bias", default=False),
    )
    return _model(config, attention)


def glm4_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        max_position_embeddings=131072,
        first_k_dense_replace=1,
    )
    attention = replace(llama_attention(config, rotary_share=0.5), out_bias=False)
    if config.get("use_qk_norm", default=False):
        attention = with_qk_norms(attention, llama_norm(config))
    return _model(config, attention)


def _family(name: str, architecture: str, describe: Callable[[Config], ModelSpec]) -> Family:
    def keys_for_blocks(config: Config, indices: Sequence[int]) -> dict[str, int]:
        blocks = describe(config).blocks
        is_dense = (not blocks[index].branches[-1].layer.has_experts for index in indices)
        return {"first_k_dense_replace": sum(is_dense)}

    return Family(
        name,
        (architecture,),
        describe,
        expert_size_key="moe_intermediate_size",
        keys_for_blocks=keys_for_blocks,
    )


FAMILIES = (
    _family("deepseek_v3", "DeepseekV3ForCausalLM", deepseek_v3),
    _family("glm4_moe", "Glm4MoeForCausalLM", glm4_moe),
)
