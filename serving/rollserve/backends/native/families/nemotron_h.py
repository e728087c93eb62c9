"""Nemotron-H and Nemotron 3: each block is one of Mamba-2, attention, an MLP, or experts."""

import math
from collections.abc import Callable
from dataclasses import replace

from rollserve.backends.native.blocks import Branch, Sequential
from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.families.deepseek import deepseek_routing
from rollserve.backends.native.families.llama import llama_model
from rollserve.backends.native.layers.attention import AttentionSpec
from rollserve.backends.native.layers.base import LayerSpec
from rollserve.backends.native.layers.experts import ExpertsSpec
from rollserve.backends.native.layers.mlp import MlpSpec
from rollserve.backends.native.layers.recurrent import Mamba2Spec
from rollserve.backends.native.layers.weight_specs import NormSpec, TensorSpec
from rollserve.backends.native.spec import EmbeddingSpec, ModelSpec, matrix
from rollserve.backends.native.tensor_names import Layouts, Stack

_LAYOUTS = Layouts(
    stacks=(
        Stack("experts.up_proj", ("experts.{}.up_proj.weight",)),
        Stack("experts.down_proj", ("experts.{}.down_proj.weight",)),
    ),
    wrappers=(("backbone.", "model."),),
)


def _mamba(config: Config) -> Mamba2Spec:
    config.require("mamba_hidden_act", "silu")
    for key in ("time_step_limit", "mamba_dt_limit"):  # transformers 5 has its own way to write inf
        config.require(key, [0, math.inf], [0, {"__float__": "Infinity"}])
    return Mamba2Spec(
        "mixer",
        config.get("hidden_size"),
        config.get("mamba_n_groups", "n_groups", default=8),
        config.get("ssm_state_size", default=128),
        config.get("mamba_num_heads"),
        config.get("mamba_head_dim"),
        config.get("mamba_d_conv", "conv_kernel", default=4),
        config.get("layer_norm_epsilon"),
        bias=config.get("use_bias", default=False),
        conv_bias=config.get("mamba_conv_bias", "use_conv_bias", default=True),
    )


def _attention(config: Config) -> AttentionSpec:
    """Returns attention without positions, which the Mamba layers supply."""
    config.require("sliding_window")
    return AttentionSpec(
        config.get("hidden_size"),
        config.get("num_attention_heads"),
        config.get("num_key_value_heads", default=8),
        config.get("head_dim", "attention_head_dim", default=128),
        qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
        out="mixer.o_proj",
    )


def _mlp(config: Config, size_key: str = "intermediate_size", module: str = "mixer") -> MlpSpec:
    return MlpSpec(
        config.get("hidden_size"),
        config.get(size_key),
        config.activation("mlp_hidden_act", "relu2"),
        up=f"{module}.up_proj",
        down=f"{module}.down_proj",
        bias=config.get("mlp_bias", default=False),
    )


def _experts(config: Config) -> ExpertsSpec:
    count, hidden = config.get("n_routed_experts"), config.get("hidden_size")
    shared = _mlp(config, "moe_shared_expert_intermediate_size", "mixer.shared_experts")
    expert = replace(_mlp(config, "moe_intermediate_size", "mixer.experts.{}"), bias=False)
    latent = None
    if narrow := config.get("moe_latent_size", default=None):
        expert = replace(expert, hidden_size=narrow)
        latent = (
            matrix("mixer.fc1_latent_proj", narrow, hidden, shared.bias),
            matrix("mixer.fc2_latent_proj", hidden, narrow, shared.bias),
        )
    return ExpertsSpec(
        count,
        expert,
        deepseek_routing(config),
        router="mixer.gate",
        score_bias=TensorSpec("mixer.gate.e_score_correction_bias", (count,)),
        shared=shared,
        latent=latent,
    )


# By their letters in a pattern, and by their names in a list.
_MIXERS: dict[str, Callable[[Config], LayerSpec]] = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), _mamba),
    **dict.fromkeys(("*", "attention", "full_attention"), _attention),
    **dict.fromkeys(("-", "mlp"), _mlp),
    **dict.fromkeys(("E", "moe"), _experts),
}


def nemotron_h(config: Config) -> ModelSpec:
    config = config.with_defaults(layer_norm_epsilon=1e-5, max_position_embeddings=4096)
    norm = NormSpec(config.get("hidden_size"), config.get("layer_norm_epsilon"))
    kinds = config.get("layers_block_type", "layer_types", "hybrid_override_pattern")
    blocks = [Sequential(Branch(norm.named("norm"), _MIXERS[kind](config))) for kind in kinds]
    spec = llama_model(config, blocks, norm)
    return replace(
        spec,
        embedding=EmbeddingSpec(matrix("embeddings", spec.vocab_size, spec.hidden_size)),
        head=replace(spec.head, norm=norm.named("norm_f")),
        layouts=_LAYOUTS,
        unused=("mtp.",),
    )


FAMILIES = (
    Family(
        "nemotron_h", ("NemotronHForCausalLM",), nemotron_h, expert_size_key="moe_intermediate_size"
    ),
)
