"""Qwen 3.5 and 3.6, dense or with experts: gated delta nets, and some gated attention."""

from dataclasses import replace

from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.families.llama import (
    llama_attention,
    llama_block,
    llama_mlp,
    llama_model,
    llama_norm,
    with_qk_norms,
)
from rollserve.backends.native.families.moe import STACKS, expert_mlp
from rollserve.backends.native.layers.base import LayerSpec
from rollserve.backends.native.layers.experts import ExpertsSpec
from rollserve.backends.native.layers.positions import Rope
from rollserve.backends.native.layers.recurrent import DeltaNetSpec
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.native.tensor_names import Layouts
from rollserve.kernels.base import Routing


def _with_axes(rope: Rope, config: Config) -> Rope:
    """Returns interleaved M-RoPE. Pairs take time, row and column in turn; any left take time."""
    own = config.section("rope_scaling", "rope_parameters")
    sizes, pairs = own.get("mrope_section", default=[11, 11, 10]), range(rope.dim // 2)
    return replace(rope, axes=tuple(i % 3 if i < 3 * sizes[i % 3] else 0 for i in pairs))


def _model(config: Config, mlp: LayerSpec) -> ModelSpec:
    config = config.with_defaults(head_dim=256, max_position_embeddings=32768)
    config.require("hidden_act", "silu")
    config.require("attn_output_gate", True)
    config.require("mlp_only_layers", [])
    norm = replace(llama_norm(config), kind="rms_plus_one")
    attention = replace(llama_attention(config, rotary_share=0.25), is_gated=True)
    assert attention.rope
    attention = replace(attention, rope=_with_axes(attention.rope, config))
    mixers = {
        "full_attention": with_qk_norms(attention, norm),
        "linear_attention": DeltaNetSpec(
            "linear_attn",
            config.get("hidden_size"),
            config.get("linear_num_key_heads"),
            config.get("linear_key_head_dim"),
            config.get("linear_num_value_heads"),
            config.get("linear_value_head_dim"),
            config.get("linear_conv_kernel_dim", default=4),
            norm.eps,
        ),
    }
    indices, period = (
        range(config.get("num_hidden_layers")),
        config.get("full_attention_interval", default=4),
    )
    usual = ["linear_attention" if (index + 1) % period else "full_attention" for index in indices]
    kinds = config.get("layer_types", default=usual)
    blocks = [llama_block(norm, mixers[kinds[index]], mlp) for index in indices]
    return replace(
        llama_model(config, blocks, norm), layouts=Layouts(stacks=STACKS), unused=("mtp.",)
    )


def qwen3_5(config: Config) -> ModelSpec:
    return _model(config, llama_mlp(config))


def qwen3_5_moe(config: Config) -> ModelSpec:
    config.require("norm_topk_prob", True)
    experts = ExpertsSpec(
        config.get("num_experts"),
        expert_mlp(config, config.get("moe_intermediate_size")),
        Routing(config.get("num_experts_per_tok")),
        router="mlp.gate",
        shared=expert_mlp(
            config, config.get("shared_expert_intermediate_size"), "mlp.shared_expert"
        ),
        shared_gate="mlp.shared_expert_gate",
    )
    return _model(config, experts)


FAMILIES = (
    Family("qwen3_5_text", ("Qwen3_5ForCausalLM",), qwen3_5),
    Family(
        "qwen3_5_moe_text",
        ("Qwen3_5MoeForCausalLM",),
        qwen3_5_moe,
        expert_size_key="moe_intermediate_size",
    ),
)
