"""Llama, and the families that differ from it in a few details."""

from collections.abc import Callable
from dataclasses import replace

from rollserve.backends.native.families.base import Config, Family, all_but
from rollserve.backends.native.families.rope import read_rope
from rollserve.backends.native.spec import DecoderSpec, LayerSpec, Role

NAMES: dict[Role, str] = {
    "embed": "embed_tokens",
    "attention_norm": "input_layernorm",
    "q": "self_attn.q_proj",
    "k": "self_attn.k_proj",
    "v": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "final_norm": "norm",
    "head": "lm_head",
}
QK_NORMS: dict[Role, str] = {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}


def llama(config: Config, rotary_share: float | None = None) -> DecoderSpec:
    """RMSNorm, rotary positions, grouped queries and a gated MLP."""
    config = config.with_defaults(max_position_embeddings=2048)
    config.require("rope_interleaved", False)
    hidden, heads = config.get("hidden_size"), config.get("num_attention_heads")
    head_dim = config.get("head_dim", default=hidden // heads)
    layer = LayerSpec(head_dim**-0.5, read_rope(config, head_dim, share=rotary_share))
    biased: set[Role] = set()
    if config.get("attention_bias", default=False):
        biased |= {"q", "k", "v", "out"}
    if config.get("mlp_bias", default=False):
        biased |= {"gate", "up", "down"}
    return DecoderSpec(
        vocab_size=config.get("vocab_size"),
        hidden_size=hidden,
        mlp_size=config.get("intermediate_size"),
        num_heads=heads,
        num_kv_heads=config.get("num_key_value_heads", default=heads),
        head_dim=head_dim,
        max_positions=config.get("max_position_embeddings"),
        layers=(layer,) * config.get("num_hidden_layers"),
        norm="rms",
        norm_eps=config.get("rms_norm_eps", default=1e-6),
        activation=config.activation("hidden_act", "silu"),
        tied_head=config.get("tie_word_embeddings", default=False),
        prefix="model.",
        layer_prefix="layers",
        names=NAMES,
        biased=frozenset(biased),
        buffers=("rotary_emb.inv_freq",),
    )


def with_windows(
    spec: DecoderSpec, config: Config, slides: Callable[[int], bool] = lambda index: True
) -> DecoderSpec:
    """`slides` says which layers have the window, where the config does not list them."""
    window, kinds = (
        config.get("sliding_window", default=None),
        config.get("layer_types", default=None),
    )
    layers = []
    for index, layer in enumerate(spec.layers):
        if kinds:
            Config({"layer_types": kinds[index]}).require(
                "layer_types", "full_attention", "sliding_attention"
            )
        sliding = kinds[index] == "sliding_attention" if kinds else slides(index)
        layers.append(replace(layer, window=window if sliding else None))
    return replace(spec, layers=tuple(layers))


def without(names: dict[Role, str], *roles: Role) -> dict[Role, str]:
    return {role: name for role, name in names.items() if role not in roles}


def mistral(config: Config) -> DecoderSpec:
    config = config.with_defaults(sliding_window=4096, max_position_embeddings=131072)
    return with_windows(llama(config), config)


def _qwen(config: Config) -> DecoderSpec:
    config = config.with_defaults(sliding_window=4096, max_position_embeddings=32768)
    if not config.get("use_sliding_window", default=False):
        return llama(config)
    first = config.get("max_window_layers", default=28)
    return with_windows(llama(config), config, lambda index: index >= first)


def qwen2(config: Config) -> DecoderSpec:
    return replace(_qwen(config), biased=frozenset({"q", "k", "v"}))


def qwen3(config: Config) -> DecoderSpec:
    return replace(_qwen(config.with_defaults(head_dim=128)), names=NAMES | QK_NORMS)


def phi(config: Config) -> DecoderSpec:
    names = without(NAMES, "mlp_norm", "gate")
    names |= {
        "out": "self_attn.dense",
        "up": "mlp.fc1",
        "down": "mlp.fc2",
        "final_norm": "final_layernorm",
    }
    if config.get("qk_layernorm", default=False):
        names |= {"q_norm": "self_attn.q_layernorm", "k_norm": "self_attn.k_layernorm"}
    return replace(
        llama(config.with_defaults(hidden_act="gelu_new"), rotary_share=0.5),
        norm="layer",
        norm_eps=config.get("layer_norm_eps", default=1e-5),
        residual="parallel",
        names=names,
        biased=all_but(names),
    )


def phi3(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        rms_norm_eps=1e-5, max_position_embeddings=4096, original_max_position_embeddings=4096
    )
    scaling = config.section("rope_scaling")
    if scaling.get("rope_type", "type", default=None) in ("su", "yarn"):  # LongRoPE's early names
        config = Config(
            {**config.values, "rope_scaling": {**scaling.values, "rope_type": "longrope"}}
        )
    names = without(NAMES, "q", "k", "v", "gate", "up")
    names |= {"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"}
    return replace(with_windows(llama(config, rotary_share=1), config), names=names)


def starcoder2(config: Config) -> DecoderSpec:
    config = config.with_defaults(
        hidden_act="gelu_pytorch_tanh", tie_word_embeddings=True, max_position_embeddings=4096
    )
    names = without(NAMES, "gate")
    names |= {"up": "mlp.c_fc", "down": "mlp.c_proj"}
    norms: frozenset[Role] = frozenset({"attention_norm", "mlp_norm", "final_norm"})
    return replace(
        with_windows(llama(config), config),
        norm="layer",
        norm_eps=config.get("norm_epsilon", default=1e-5),
        names=names,
        biased=all_but(names, "head") if config.get("use_bias", default=True) else norms,
    )


FAMILIES = (
    Family("llama", ("LlamaForCausalLM", "LLaMAForCausalLM"), llama),
    Family("mistral", ("MistralForCausalLM",), mistral),
    Family("qwen2", ("Qwen2ForCausalLM",), qwen2),
    Family("qwen3", ("Qwen3ForCausalLM",), qwen3),
    Family("phi", ("PhiForCausalLM",), phi),
    Family("phi3", ("Phi3ForCausalLM",), phi3),
    Family("starcoder2", ("Starcoder2ForCausalLM",), starcoder2),
)
