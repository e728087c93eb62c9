"""Llama with a mixture of experts for its MLP: Mixtral and Qwen3-MoE, and their parts."""

from collections.abc import Sequence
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
from rollserve.backends.native.layers.base import LayerSpec
from rollserve.backends.native.layers.experts import ExpertsSpec
from rollserve.backends.native.layers.mlp import MlpSpec
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.native.tensor_names import Layouts, Stack
from rollserve.kernels.base import Routing

# Most makers publish a tensor for each expert. transformers 5 stacks them, and can save them so.
STACKS = (
    Stack("experts.gate_up_proj", ("experts.{}.gate_proj.weight", "experts.{}.up_proj.weight")),
    Stack("experts.down_proj", ("experts.{}.down_proj.weight",)),
)


def expert_mlp(config: Config, size: int, module: str = "mlp.experts.{}") -> MlpSpec:
    return MlpSpec(
        config.get("hidden_size"),
        size,
        config.activation("hidden_act", "silu"),
        up=f"{module}.up_proj",
        down=f"{module}.down_proj",
        gate=f"{module}.gate_proj",
    )


def mixtral_experts(config: Config) -> ExpertsSpec:
    """Returns experts that are weighed by a softmax over the chosen."""
    return ExpertsSpec(
        config.get("num_local_experts", "num_experts", default=8),
        expert_mlp(config, config.get("intermediate_size")),
        Routing(config.get("num_experts_per_tok", default=2)),
        router="mlp.gate",
    )


def moe_model(
    config: Config,
    attention: LayerSpec,
    mlps: Sequence[LayerSpec],
    renames: tuple[tuple[str, str], ...] = (),
) -> ModelSpec:
    norm = llama_norm(config)
    spec = llama_model(config, [llama_block(norm, attention, mlp) for mlp in mlps], norm)
    return replace(spec, layouts=Layouts(renames, STACKS))


def mixtral(config: Config) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, max_position_embeddings=131072
    )
    attention = replace(llama_attention(config), window=config.get("sliding_window", default=None))
    renames = (
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w2.", ".down_proj."),
        (".w3.", ".up_proj."),
    )
    mlps = [mixtral_experts(config)] * config.get("num_hidden_layers")
    return moe_model(config, attention, mlps, renames)


def qwen3_moe(config: Config) -> ModelSpec:
    config = config.with_defaults(
        num_key_value_heads=4, sliding_window=4096, max_position_embeddings=32768
    )
    attention = with_qk_norms(llama_attention(config), llama_norm(config))
    if config.get("use_sliding_window", default=False):
        attention = replace(attention, window=config.get("sliding_window", default=None))
    experts = ExpertsSpec(
        config.get("num_experts", "num_local_experts"),
        expert_mlp(config, config.get("moe_intermediate_size")),
        Routing(
            config.get("num_experts_per_tok"),
            renormalise=config.get("norm_topk_prob", default=False),
        ),
        router="mlp.gate",
    )
    dense = config.get("mlp_only_layers", default=())
    period = config.get("decoder_sparse_step", default=1)
    mlps = [
        llama_mlp(config) if index in dense or (index + 1) % period else experts
        for index in range(config.get("num_hidden_layers"))
    ]
    return moe_model(config, attention, mlps)


FAMILIES = (
    Family("mixtral", ("MixtralForCausalLM",), mixtral, expert_size_key="intermediate_size"),
    Family(
        "qwen3_moe", ("Qwen3MoeForCausalLM",), qwen3_moe, expert_size_key="moe_intermediate_size"
    ),
)
