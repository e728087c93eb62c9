"""Granite 3, dense or with experts: Llama and Mixtral with four multipliers."""

from dataclasses import replace

from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.families.llama import (
    llama_attention,
    llama_block,
    llama_mlp,
    llama_model,
    llama_norm,
)
from rollserve.backends.native.families.moe import STACKS, mixtral_experts
from rollserve.backends.native.layers.base import LayerSpec
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.native.tensor_names import Layouts

_RENAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".input_linear.weight", ".experts.gate_up_proj"),
    (".output_linear.weight", ".experts.down_proj"),
    (".router.layer.", ".router."),
)


def _model(config: Config, mlp: LayerSpec) -> ModelSpec:
    # Granite multiplies each layer's output by m. We divide the residual stream by m instead, which
    # takes no op: only norms read it, and they give the same if their epsilon is divided by m².
    multiplier, norm = config.get("residual_multiplier", default=1), llama_norm(config)
    if multiplier <= 0:
        raise ValueError(f"residual_multiplier is {multiplier}")
    norm = replace(norm, eps=norm.eps / multiplier**2)
    embedding_scale = config.get("embedding_multiplier", default=1) / multiplier
    attention = replace(
        llama_attention(config), scale=config.get("attention_multiplier", default=1)
    )
    blocks = [llama_block(norm, attention, mlp)] * config.get("num_hidden_layers")
    spec = llama_model(config, blocks, norm)
    return replace(
        spec,
        embedding=replace(spec.embedding, scale=embedding_scale),
        head=replace(spec.head, scale=1 / config.get("logits_scaling", default=1)),
    )


def granite(config: Config) -> ModelSpec:
    return _model(config, llama_mlp(config))


def granite_moe(config: Config) -> ModelSpec:
    experts = replace(mixtral_experts(config), router="mlp.router")
    return replace(_model(config, experts), layouts=Layouts(_RENAMES, STACKS))


FAMILIES = (
    Family("granite", ("GraniteForCausalLM",), granite),
    Family(
        "granitemoe", ("GraniteMoeForCausalLM",), granite_moe, expert_size_key="intermediate_size"
    ),
)
