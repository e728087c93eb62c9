"""Bridges the versions of transformers, and the older API that checkpoints' own code calls."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
import transformers
import transformers.modeling_rope_utils
from torch import Tensor

from rollserve.weights.checkpoint import Checkpoint

VERSION: str = transformers.__version__
_IS_4 = VERSION.startswith("4.")
OTHER_VERSION = "" if _IS_4 else ". Try transformers 4.57, which rollserve also supports"

# What a cache has been called, as an argument and as an output.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state", "past")

# Every config had these until version 5.
_OLD_DEFAULTS = {
    "add_cross_attention": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "is_decoder": False,
    "pad_token_id": None,
    "tie_word_embeddings": True,
    "torchscript": False,
}


def forbid_hub_kernels() -> None:
    """Keeps version 5 from fetching and running compiled kernels from the Hub as a model loads.

    The library's own classes do that too: GPT-Neo's as it is imported, whatever the variable says.
    This changes the library for the whole process, so it is called only when we load a model.
    """
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    import_utils = transformers.utils.import_utils
    import_utils.is_flash_attn_kernel_fallback_available = lambda fa_version: False


@contextmanager
def silenced() -> Iterator[None]:
    """Within the block, transformers logs only errors."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def for_this_version(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a config that this version reads. Version 4 ignores version 5's `rope_parameters`."""
    values = dict(config)
    if not _IS_4:
        return values
    rope = dict(values.pop("rope_parameters", None) or {})
    if not rope:
        return values
    if local := rope.get("sliding_attention"):
        values["rope_local_base_freq"] = local.get("rope_theta")
        rope = dict(rope["full_attention"])
    if "rope_theta" in rope:
        values["rope_theta"] = values["rotary_emb_base"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        values["partial_rotary_factor"] = values["rotary_pct"] = rope.pop("partial_rotary_factor")
    scaled = rope.get("rope_type", "default") != "default"
    if rope.get("rope_type") == "longrope":  # Phi-3 takes exactly these three keys
        rope = {"type": "longrope", **{k: rope[k] for k in ("short_factor", "long_factor")}}
    return values | {"rope_scaling": rope if scaled else None}


def cache_offset(config: Any) -> int:
    """Returns the first cache position. Version 4's Mamba counts from its convolution's width."""
    return int(getattr(config, "conv_kernel", 0)) if _IS_4 else 0


def keep_stored_head(model: Any, checkpoint: Checkpoint) -> None:
    """Restores a stored head that differs from a "tied" embedding, which version 4 discards."""
    head, name = getattr(model, "lm_head", None), "lm_head.weight"
    if _IS_4 and head and model.config.tie_word_embeddings and name in checkpoint.entries:
        stored = checkpoint.read(name).to(head.weight, copy=True)
        if not torch.equal(stored, head.weight):
            head.weight = torch.nn.Parameter(stored)


def old_config(config_class: Any, values: Mapping[str, Any]) -> Any:
    """Builds a checkpoint's own config class as the transformers of its time would have."""
    config = config_class.from_dict(dict(values))
    for name, default in _OLD_DEFAULTS.items():
        if not hasattr(config, name):
            setattr(config, name, default)
    # Version 5 makes an unset `rope_scaling` a dict, in which old code then looks for a `type`.
    if not (_IS_4 or values.get("rope_scaling") or values.get("rope_parameters")):
        config.rope_parameters = None
    if not hasattr(config, "rope_theta") and "rope_theta" in values:
        config.rope_theta = values["rope_theta"]
    return config


def build_uninitialised(model_class: Any, config: Any) -> Any:
    """Builds a model with the buffers that its own code computes, and no random weights."""
    module = import_module("transformers." + ("modeling_utils" if _IS_4 else "initialization"))
    for owner in vars(sys.modules[model_class.__module__]).values():
        # Version 5 fails on these as a list. We tie the head ourselves.
        if not _IS_4 and isinstance(getattr(owner, "__dict__", {}).get("_tied_weights_keys"), list):
            owner._tied_weights_keys = None
    with module.no_init_weights():
        return model_class(config)


def restore_old_api() -> None:
    """Puts back what checkpoints' own code still calls. Nothing that exists is replaced."""
    for owner, old in (
        (transformers.PreTrainedModel, _OldModel),
        (transformers.DynamicCache, _OldCache),
        (transformers.utils.import_utils, _OldUtils),
        (transformers.utils, _OldUtils),
    ):
        for name, value in vars(old).items():
            if not (name.startswith("__") or hasattr(owner, name)):
                setattr(owner, name, value)
    transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS.setdefault("default", _unscaled_rope)


def _unscaled_rope(config: Any, device: Any = None, *_: Any, **__: Any) -> tuple[Tensor, float]:
    """Returns plain RoPE's inverse frequencies and attention factor, as version 4's "default"."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    settings = {**vars(config), **(config.rope_parameters or {})}
    rotary_dim = int(head_dim * settings.get("partial_rotary_factor", 1))
    exponents = torch.arange(0, rotary_dim, 2, device=device).float() / rotary_dim
    return settings["rope_theta"] ** -exponents, 1.0


class _OldModel:
    """Methods that PreTrainedModel has lost."""

    def get_head_mask(self: Any, head_mask: None, num_hidden_layers: int, *_: Any) -> list[None]:
        return [None] * num_hidden_layers  # we never pass one

    def invert_attention_mask(self: Any, mask: Tensor) -> Tensor:
        """Turns a mask of 1 and 0, as [batch, (queries,) keys], into a bias for the scores."""
        mask = mask[:, None] if mask.ndim == 3 else mask[:, None, None]
        return (1 - mask.to(self.dtype)) * torch.finfo(self.dtype).min

    def get_extended_attention_mask(
        self: Any, attention_mask: Tensor, input_shape: tuple[int, int], *_: Any, **__: Any
    ) -> Tensor:
        if attention_mask.ndim == 2 and self.config.is_decoder:
            queries, keys = input_shape[1], attention_mask.shape[1]
            causal = attention_mask.new_ones(queries, keys).tril(keys - queries)
            attention_mask = attention_mask[:, None] * causal
        return _OldModel.invert_attention_mask(self, attention_mask)


class _OldCache:
    """Methods that DynamicCache has lost."""

    @classmethod
    def from_legacy_cache(cls: Any, past_key_values: Any = None) -> Any:
        cache = cls()
        for index, (keys, values) in enumerate(past_key_values or ()):
            cache.update(keys, values, index)
        return cache

    def to_legacy_cache(self: Any) -> tuple[tuple[Tensor, Tensor], ...]:
        return tuple((layer.keys, layer.values) for layer in self.layers)

    def get_usable_length(self: Any, new_seq_length: int, layer_idx: int = 0) -> int:
        return int(self.get_seq_length(layer_idx))

    @property
    def seen_tokens(self: Any) -> int:
        return int(self.get_seq_length())


class _OldUtils:
    """Functions that `transformers.utils` has lost."""

    @staticmethod
    def is_torch_fx_available() -> bool:
        return False
