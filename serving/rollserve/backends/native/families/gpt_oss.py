"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and alternating windows."""

from dataclasses import replace

from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.families.llama import (
    llama_attention,
    llama_block,
    llama_model,
    llama_norm,
    with_windows,
)
from rollserve.backends.native.families.moe import STACKS, expert_mlp
from rollserve.backends.native.layers.experts import ExpertsSpec
from rollserve.backends.native.layers.weight_specs import TensorSpec
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.native.tensor_names import Layouts, Stack
from rollserve.kernels.base import Routing

_STACKS = (
    *(stack._replace(transposed=True, interleaved=True) for stack in STACKS),
    Stack(
        "experts.gate_up_proj_bias",
        ("experts.{}.gate_proj.bias", "experts.{}.up_proj.bias"),
        interleaved=True,
    ),
    Stack("experts.down_proj_bias", ("experts.{}.down_proj.bias",)),
)
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Config) -> ModelSpec:
    config = config.with_defaults(
        head_dim=64,
        num_key_value_heads=8,
        attention_bias=True,
        sliding_window=128,
        rope_theta=150_000,
        rope_parameters=None if "rope_scaling" in config.values else _YARN,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
    )
    config.require("swiglu_limit", 7)
    config.require("swiglu_alpha", 1.702)
    attention, norm = llama_attention(config), llama_norm(config)
    attention = replace(attention, sinks=TensorSpec("self_attn.sinks", (attention.num_heads,)))
    expert = expert_mlp(config, config.get("intermediate_size"))
    experts = ExpertsSpec(
        config.get("num_local_experts", "num_experts"),
        replace(expert, activation="swiglu_oai", bias=True),
        Routing(config.get("num_experts_per_tok", default=4)),
        router="mlp.router",
        router_bias=True,
    )
    attentions = with_windows(config, attention, lambda index: index % 2 == 0)
    spec = llama_model(config, [llama_block(norm, each, experts) for each in attentions], norm)
    return replace(spec, layouts=Layouts(stacks=_STACKS))


FAMILIES = (
    Family("gpt_oss", ("GptOssForCausalLM",), gpt_oss, expert_size_key="intermediate_size"),
)
