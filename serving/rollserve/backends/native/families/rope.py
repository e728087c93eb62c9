"""Reads RoPE settings, which transformers 5 keeps in one section and 4 in several keys."""

import math
from dataclasses import replace

from rollserve.backends.native.families.base import Config
from rollserve.backends.native.layers.positions import (
    Dynamic,
    LinearScaling,
    Llama3,
    Long,
    Proportional,
    Rope,
    Yarn,
)


def read_rope(
    config: Config, head_dim: int, base: float = 10000, share: float | None = None
) -> Rope:
    """Returns the RoPE that a config describes, with its scaling.

    `share` is the default fraction of a head that is rotated, in families with partial RoPE.
    """
    own = config.section("rope_scaling", "rope_parameters")
    base = own.get("rope_theta", default=config.get("rope_theta", "rotary_emb_base", default=base))
    if own.get("rope_type", default=None) == "proportional":
        turning = own.get("partial_rotary_factor", default=1)
        return Rope(head_dim, base, Proportional(turning, own.get("factor", default=1)))
    if share is None:
        own.require("partial_rotary_factor", 1)
        config.require("partial_rotary_factor", 1)
    share = config.get("rotary_pct", "partial_rotary_factor", default=share or 1)
    rope = Rope(int(head_dim * own.get("partial_rotary_factor", default=share)), base)

    key = "rope_type" if "rope_type" in own.values else "type"
    own.require(key, "default", "linear", "dynamic", "llama3", "yarn", "longrope")
    longest = config.get("max_position_embeddings")
    trained = own.get("original_max_position_embeddings", default=longest)
    trained = config.get("original_max_position_embeddings", default=trained)
    factor = own.get("factor", default=longest / trained)
    match own.get(key, default="default"):
        case "linear":
            return replace(rope, scaling=LinearScaling(factor))
        case "dynamic":
            own.require("alpha")
            return replace(rope, scaling=Dynamic(factor, longest))
        case "llama3":
            low, high = own.get("low_freq_factor"), own.get("high_freq_factor")
            return replace(rope, scaling=Llama3(factor, trained, low, high))
        case "yarn":
            beta_slow = own.get("beta_slow", default=0) or 1
            beta_fast = own.get("beta_fast", default=0) or 32
            scaling = Yarn(factor, trained, beta_slow, beta_fast, own.get("truncate", default=True))
            return replace(rope, scaling=scaling, amplitude=_yarn_amplitude(own, factor))
        case "longrope":
            own.require("short_mscale")
            short, long = tuple(own.get("short_factor")), tuple(own.get("long_factor"))
            usual = math.sqrt(1 + math.log(max(factor, 1), trained))
            amplitude = own.get("attention_factor", default=usual)
            return replace(rope, scaling=Long(short, long, trained), amplitude=amplitude)
    return rope


def _yarn_amplitude(own: Config, factor: float) -> float:
    """Returns the factor by which YaRN multiplies the cosines and sines."""
    mscale = own.get("mscale", default=0)
    mscale_all_dim = own.get("mscale_all_dim", default=0)
    if not (mscale and mscale_all_dim):
        mscale, mscale_all_dim = 1, 0
    log_factor = math.log(max(factor, 1))
    above = 1 + 0.1 * mscale * log_factor
    below = 1 + 0.1 * mscale_all_dim * log_factor
    return float(own.get("attention_factor", default=above / below))
