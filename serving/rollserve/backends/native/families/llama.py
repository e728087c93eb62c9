"""Llama, its parts, and the families that differ from it in a few details."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rollserve.backends.native.blocks import BlockSpec, Branch, Parallel, Sequential
from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.families.rope import read_rope
from rollserve.backends.native.layers.attention import AttentionSpec
from rollserve.backends.native.layers.base import LayerSpec
from rollserve.backends.native.layers.mlp import MlpSpec
from rollserve.backends.native.layers.weight_specs import NormSpec
from rollserve.backends.native.spec import EmbeddingSpec, LmHeadSpec, ModelSpec, matrix
from rollserve.kernels.base import Temperature


def llama_norm(config: Config) -> NormSpec:
    return NormSpec(config.get("hidden_size"), config.get("rms_norm_eps", default=1e-6))


def llama_attention(config: Config, rotary_share: float | None = None) -> AttentionSpec:
    """Returns Llama's attention, with RoPE and grouped queries."""
    config = config.with_defaults(max_position_embeddings=2048)
    config.require("rope_interleaved", False)
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    head_dim = config.get("head_dim", default=hidden // heads)
    bias = config.get("attention_bias", default=False)
    return AttentionSpec(
        hidden,
        heads,
        config.get("num_key_value_heads", default=heads),
        head_dim,
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.o_proj",
        qkv_bias=bias,
        out_bias=bias,
        rope=read_rope(config, head_dim, share=rotary_share),
    )


def llama_mlp(config: Config) -> MlpSpec:
    return MlpSpec(
        config.get("hidden_size"),
        config.get("intermediate_size"),
        config.activation("hidden_act", "silu"),
        up="mlp.up_proj",
        down="mlp.down_proj",
        gate="mlp.gate_proj",
        bias=config.get("mlp_bias", default=False),
    )


def llama_block(norm: NormSpec, attention: LayerSpec, mlp: LayerSpec) -> BlockSpec:
    return Sequential(
        Branch(norm.named("input_layernorm"), attention),
        Branch(norm.named("post_attention_layernorm"), mlp),
    )


def llama_model(config: Config, blocks: Sequence[BlockSpec], norm: NormSpec) -> ModelSpec:
    """Puts Llama's embedding and head around these blocks."""
    vocab_size, hidden = config.get("vocab_size"), config.get("hidden_size")
    tied = config.get("tie_word_embeddings", default=False)
    return ModelSpec(
        embedding=EmbeddingSpec(matrix("embed_tokens", vocab_size, hidden)),
        blocks=blocks,
        head=LmHeadSpec(norm.named("norm"), matrix("lm_head", vocab_size, hidden), tied),
        max_positions=config.get("max_position_embeddings", default=2048),
        prefix="model.",
        block_prefix="layers",
        buffers=("rotary_emb.inv_freq",),
    )


def with_windows(
    config: Config, attention: AttentionSpec, slides: Callable[[int], bool] = lambda index: True
) -> list[AttentionSpec]:
    """Returns each block's attention, with or without the sliding window.

    `slides` says which blocks have it, unless the config lists them in `layer_types`.
    """
    window = config.get("sliding_window", default=None)
    kinds = config.get("layer_types", default=None)
    layers = []
    for index in range(config.get("num_hidden_layers")):
        if kinds:
            listed = Config({"layer_types": kinds[index]})
            listed.require("layer_types", "full_attention", "sliding_attention")
        sliding = kinds[index] == "sliding_attention" if kinds else slides(index)
        layers.append(replace(attention, window=window if sliding else None))
    return layers


def with_qk_norms(attention: AttentionSpec, norm: NormSpec, suffix: str = "norm") -> AttentionSpec:
    """Adds a norm on each head's queries and keys."""
    return replace(
        attention,
        q_norm=norm.named(f"self_attn.q_{suffix}", attention.head_dim),
        k_norm=norm.named(f"self_attn.k_{suffix}", attention.head_dim),
    )


def _like_llama(
    config: Config,
    attentions: Sequence[AttentionSpec],
    mlp: MlpSpec | None = None,
    norm: NormSpec | None = None,
) -> ModelSpec:
    norm = norm or llama_norm(config)
    mlp = mlp or llama_mlp(config)
    return llama_model(config, [llama_block(norm, each, mlp) for each in attentions], norm)


def llama(config: Config) -> ModelSpec:
    return _like_llama(config, [llama_attention(config)] * config.get("num_hidden_layers"))


def mistral(config: Config) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096, max_position_embeddings=131072)
    return _like_llama(config, with_windows(config, llama_attention(config)))


def ministral3(config: Config) -> ModelSpec:
    """Mistral with queries that are sharpened beyond the trained context."""
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=8, rms_norm_eps=1e-5, max_position_embeddings=262144
    )
    rope = Config(config.get("rope_parameters", "rope_scaling"))
    temperature = Temperature(
        rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    )
    window = config.get("sliding_window", default=None)
    attention = replace(llama_attention(config), window=window, temperature=temperature)
    return _like_llama(config, [attention] * config.get("num_hidden_layers"))


def smollm3(config: Config) -> ModelSpec:
    """SmolLM3, in which every fourth layer has no positions."""
    config = config.with_defaults(
        num_key_value_heads=4,
        rope_theta=2e6,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
    )
    config.require("use_sliding_window", False)
    for kind in config.get("layer_types", default=()):
        Config({"layer_types": kind}).require("layer_types", "full_attention")
    indices, attention = range(config.get("num_hidden_layers")), llama_attention(config)
    period = config.get("no_rope_layer_interval", default=4)
    # Despite its name, the list has 1 for the layers that have RoPE.
    has_rope = config.get("no_rope_layers", default=[(index + 1) % period for index in indices])
    without = replace(attention, rope=None)
    return _like_llama(config, [attention if has_rope[index] else without for index in indices])


def _qwen(config: Config, attention: AttentionSpec, mlp: MlpSpec) -> ModelSpec:
    if not config.get("use_sliding_window", default=False):
        return _like_llama(config, [attention] * config.get("num_hidden_layers"), mlp)
    first = config.get("max_window_layers", default=28)
    return _like_llama(config, with_windows(config, attention, lambda index: index >= first), mlp)


def qwen2(config: Config) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096, max_position_embeddings=32768)
    attention = replace(llama_attention(config), qkv_bias=True, out_bias=False)
    return _qwen(config, attention, replace(llama_mlp(config), bias=False))


def qwen3(config: Config) -> ModelSpec:
    config = config.with_defaults(sliding_window=4096, max_position_embeddings=32768, head_dim=128)
    attention = with_qk_norms(llama_attention(config), llama_norm(config))
    return _qwen(config, attention, llama_mlp(config))


def phi(config: Config) -> ModelSpec:
    config = config.with_defaults(hidden_act="gelu_new")
    eps = config.get("layer_norm_eps", default=1e-5)
    norm = NormSpec(config.get("hidden_size"), eps, "layer", bias=True)
    attention = llama_attention(config, rotary_share=0.5)
    attention = replace(attention, out="self_attn.dense", qkv_bias=True, out_bias=True)
    if config.get("qk_layernorm", default=False):
        attention = with_qk_norms(attention, norm, "layernorm")
    mlp = replace(llama_mlp(config), up="mlp.fc1", down="mlp.fc2", gate=None, bias=True)
    block = Parallel(Branch(norm.named("input_layernorm"), attention), Branch(None, mlp))
    spec = llama_model(config, [block] * config.get("num_hidden_layers"), norm)
    linear = replace(spec.head.linear, bias=True)
    return replace(spec, head=replace(spec.head, norm=norm.named("final_layernorm"), linear=linear))


def phi3(config: Config) -> ModelSpec:
    config = config.with_defaults(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    scaling = config.section("rope_scaling")
    if scaling.get("rope_type", "type", default=None) in ("su", "yarn"):  # LongRoPE's early names
        config = Config(
            {**config.values, "rope_scaling": {**scaling.values, "rope_type": "longrope"}}
        )
    attention = replace(llama_attention(config, rotary_share=1), qkv="self_attn.qkv_proj")
    mlp = replace(llama_mlp(config), gate="mlp.gate_up_proj", up="mlp.gate_up_proj")
    return _like_llama(config, with_windows(config, attention), mlp)


def starcoder2(config: Config) -> ModelSpec:
    config = config.with_defaults(
        hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True, max_position_embeddings=4096
    )
    bias = config.get("use_bias", default=True)
    eps = config.get("norm_epsilon", default=1e-5)
    norm = NormSpec(config.get("hidden_size"), eps, "layer", bias=True)
    attention = replace(llama_attention(config), qkv_bias=bias, out_bias=bias)
    mlp = replace(llama_mlp(config), up="mlp.c_fc", down="mlp.c_proj", gate=None, bias=bias)
    return _like_llama(config, with_windows(config, attention), mlp, norm)


FAMILIES = (
    Family("llama", ("LlamaForCausalLM", "LLaMAForCausalLM"), llama),
    Family("mistral", ("MistralForCausalLM",), mistral),
    Family("ministral3", ("Ministral3ForCausalLM",), ministral3),
    Family("smollm3", ("SmolLM3ForCausalLM",), smollm3),
    Family("qwen2", ("Qwen2ForCausalLM",), qwen2),
    Family("qwen3", ("Qwen3ForCausalLM",), qwen3),
    Family("phi", ("PhiForCausalLM",), phi),
    Family("phi3", ("Phi3ForCausalLM",), phi3),
    Family("starcoder2", ("Starcoder2ForCausalLM",), starcoder2),
)
