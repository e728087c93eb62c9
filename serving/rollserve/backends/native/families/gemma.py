"""Gemma 1 to 3, text only: Llama with scaled embeddings, then more norms, windows and soft caps."""

from collections.abc import Callable
from dataclasses import replace

from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.families.llama import NAMES, QK_NORMS, llama, with_windows
from rollserve.backends.native.families.rope import read_rope
from rollserve.backends.native.spec import DecoderSpec
from rollserve.backends.recipe import Recipe


def _mend_activation(config: Config) -> Recipe:
    """Gemma 1's configs say `gelu` and mean its tanh form, unknown to transformers 4.57."""
    if config.get("hidden_act", default="gelu") == "gelu":
        return Recipe({**config.values, "hidden_act": "gelu_pytorch_tanh"})
    return Recipe(config.values)


def gemma(config: Config) -> DecoderSpec:
    config = Config(_mend_activation(config).config).with_defaults(
        head_dim=256, tie_word_embeddings=True, max_position_embeddings=8192
    )
    config.require("use_bidirectional_attention", False)
    spec = llama(config)
    return replace(spec, norm="rms_plus_one", embed_scale=spec.hidden_size**0.5)


def _sandwiched(config: Config, slides: Callable[[int], bool]) -> DecoderSpec:
    spec = with_windows(gemma(config), config.with_defaults(sliding_window=4096), slides)
    scale = config.get("query_pre_attn_scalar", default=256) ** -0.5
    return replace(
        spec,
        layers=tuple(replace(layer, scale=scale) for layer in spec.layers),
        activation=config.activation("hidden_activation", "gelu_pytorch_tanh"),
        attention_softcap=config.get("attn_logit_softcapping", default=None),
        logit_softcap=config.get("final_logit_softcapping", default=None),
        names=NAMES
        | {
            "out_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "down_norm": "post_feedforward_layernorm",
        },
    )


def gemma2(config: Config) -> DecoderSpec:
    config = config.with_defaults(attn_logit_softcapping=50.0, final_logit_softcapping=30.0)
    return _sandwiched(config, lambda index: index % 2 == 0)


def gemma3(config: Config) -> DecoderSpec:
    """Layers with a window have a rotary base of their own, and no scaling."""
    config = config.with_defaults(max_position_embeddings=131072)
    config.require("attn_logit_softcapping")  # transformers reads it, and then does not apply it
    period = config.get("sliding_window_pattern", "_sliding_window_pattern", default=6)
    spec = _sandwiched(config, lambda index: (index + 1) % period != 0)

    by_kind = config.section("rope_parameters")
    local_base = config.get("rope_local_base_freq", default=10000)
    local = {"rope_scaling": by_kind.get("sliding_attention", default={}), "rope_theta": local_base}
    full = {
        "rope_scaling": {
            **by_kind.section("full_attention").values,
            **config.section("rope_scaling").values,
        }
    }
    local_rope = read_rope(Config({**config.values, **local}), spec.head_dim)
    full_rope = read_rope(Config({**config.values, **full}), spec.head_dim, base=1_000_000)
    layers = (
        replace(layer, rope=local_rope if layer.window else full_rope) for layer in spec.layers
    )
    return replace(spec, layers=tuple(layers), names={**spec.names, **QK_NORMS})


FAMILIES = (
    Family("gemma", ("GemmaForCausalLM",), gemma, _mend_activation),
    Family("gemma2", ("Gemma2ForCausalLM",), gemma2),
    Family("gemma3_text", ("Gemma3ForCausalLM",), gemma3),
)
