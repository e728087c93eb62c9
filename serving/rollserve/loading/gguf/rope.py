"""Reads a GGUF file's RoPE, as the keys of a config.json."""

from rollserve.loading.gguf.keys import Config, Keys


def whole_rope(keys: Keys, config: Config, truncates: bool = True) -> Config:
    """Returns the RoPE's keys, for a model that rotates the whole of each head."""
    keys.require("rope.dimension_count", config["head_dim"])
    return rope_scaling(keys, config, truncates)


def rope_scaling(keys: Keys, config: Config, truncates: bool = True) -> Config:
    keys.require("rope.scaling.type", "none", "linear", "yarn", "longrope")
    keys("rope.scaling.finetuned", None)
    kind, factor = keys("rope.scaling.type", "linear"), keys("rope.scaling.factor", 1) or 1
    trained = keys("rope.scaling.original_context_length", config["max_position_embeddings"])
    scaling: Config | None = None
    if keys.has_tensor("rope_factors_long.weight"):
        scaling = _by_pair(keys, "rope_factors_short.weight", "rope_factors_long.weight", trained)
    elif keys.has_tensor("rope_freqs.weight"):
        # Llama 3's scaling, of which only the result is kept.
        longest = config["max_position_embeddings"]
        scaling = _by_pair(keys, "rope_freqs.weight", "rope_freqs.weight", longest)
    elif kind == "linear" and factor != 1:
        scaling = {"rope_type": "linear", "factor": factor}
    elif kind == "yarn":
        scaling = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": trained,
            "beta_fast": keys("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys("rope.scaling.yarn_truncate", truncates),
        }
        # llama.cpp passes over this. So does transformers where it came from `attn_factor`, as
        # DeepSeek's did, and the file does not say whether it came from that or `attention_factor`.
        keys("rope.scaling.yarn_attn_factor", None)
    return {"rope_theta": keys("rope.freq_base", 10000.0), "rope_scaling": scaling}


def _by_pair(keys: Keys, short: str, long: str, trained: int) -> Config:
    """Returns a LongRoPE scaling, which is the one that has a factor for each pair."""
    return {
        "rope_type": "longrope",
        "short_factor": keys.numbers(short),
        "long_factor": keys.numbers(long),
        "attention_factor": keys("rope.scaling.attn_factor", 1.0),
        "factor": keys("context_length") / trained,
        "original_max_position_embeddings": trained,
    }


def partial_rope(keys: Keys, config: Config) -> Config:
    share = keys("rope.dimension_count") / config["head_dim"]
    return {"partial_rotary_factor": share, **rope_scaling(keys, config)}
