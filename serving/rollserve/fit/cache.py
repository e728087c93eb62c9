"""What a model's KV cache costs on one rank, and how much of it fits in some memory."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollserve.backends.native.layers.latent_attention import LatentAttentionSpec
from rollserve.backends.native.spec import ModelSpec
from rollserve.engine.cache.manager import blocks_for, most_blocks_held
from rollserve.engine.runner import PagedCache
from rollserve.kernels.base import BLOCK_SIZE

_STATE_ITEMSIZE = 4
_OWN_SLOTS = 2  # our engine keeps a snapshot beside each sequence's state
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


@dataclass(frozen=True)
class CacheCost:
    """The bytes of a token in each kind of cache, and of a sequence's recurrent state."""

    per_token: Mapping[PagedCache, int]
    state: int = 0

    @classmethod
    def of_spec(
        cls, spec: ModelSpec, itemsize: int, tp_size: int, num_stages: int, on_vllm: bool
    ) -> "CacheCost":
        per_token: Counter[PagedCache] = Counter()
        state = 0
        for layer in (branch.layer for block in spec.blocks for branch in block.branches):
            if isinstance(layer, LatentAttentionSpec) and not on_vllm:
                layer = layer.folded
            if layer.cache and layer.cache.is_recurrent:
                state += _STATE_ITEMSIZE * layer.cached_values(1, tp_size)
            elif layer.cache:
                per_token[layer.cache] += itemsize * layer.cached_values(1, tp_size)
        shares = {kind: size // num_stages for kind, size in per_token.items()}
        return cls(shares, state * (1 if on_vllm else _OWN_SLOTS) // num_stages)

    @classmethod
    def of_config(
        cls, config: Mapping[str, Any], itemsize: int, tp_size: int, num_stages: int
    ) -> "CacheCost | None":
        """Reads the usual keys, for a family that is not native. Returns None if they are absent.

        A layer has full attention unless `layer_types` says otherwise.
        """
        count = _number(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
        heads = _number(config, "num_attention_heads", "n_head", "n_heads", "num_heads")
        hidden = _number(config, "hidden_size", "n_embd", "d_model")
        if not (count and heads and hidden):
            return None
        kv_heads = _number(config, "num_key_value_heads", "num_kv_heads", "multi_query_group_num")
        kv_heads = kv_heads or (1 if config.get("multi_query") else heads)
        head_dim = _number(config, "head_dim", "kv_channels") or hidden // heads
        values = 2 * max(1, kv_heads // tp_size) * head_dim
        if rank := _number(config, "kv_lora_rank"):
            values = rank + _number(config, "qk_rope_head_dim")
        per_token: Counter[PagedCache] = Counter()
        for kind in config.get("layer_types") or ["attention"] * count:
            if "attention" in str(kind) and "linear" not in kind:
                window = _number(config, "sliding_window") if "sliding" in kind else 0
                per_token[PagedCache(window or None)] += itemsize * values // num_stages
        return cls(per_token) if per_token else None

    def of_sequence(self, length: int, max_chunk: int) -> int:
        """Returns the most bytes that one sequence holds, without its state."""
        return sum(
            most_blocks_held(kind, length, max_chunk, BLOCK_SIZE) * BLOCK_SIZE * size
            for kind, size in self.per_token.items()
        )

    def longest(self, memory: int, limit: int, batch_size: int, max_chunk: int) -> int:
        """Returns the longest context, up to `limit`, as `loading.memory.size_cache` finds it.

        The layers with a sliding window have room for the windows of `batch_size` sequences.
        """

        def size_of(num_blocks: int) -> int:
            total = 0
            for kind, size in self.per_token.items():
                most = num_blocks
                if kind.window:
                    windows = batch_size * (blocks_for(kind.window, BLOCK_SIZE) + 1)
                    most = windows + 2 * blocks_for(max_chunk, BLOCK_SIZE)
                total += min(num_blocks, most) * BLOCK_SIZE * size
            return total

        counts = range(blocks_for(limit, BLOCK_SIZE) + 1)
        return min(limit, max(0, bisect_right(counts, memory, key=size_of) - 1) * BLOCK_SIZE)


def trained_length(config: Mapping[str, Any]) -> int | None:
    return _number(config, *_LENGTH_KEYS) or None


def _number(config: Mapping[str, Any], *keys: str) -> int:
    """Returns the first of these keys' values that is a whole number, or else 0."""
    return next((config[key] for key in keys if isinstance(config.get(key), int)), 0)
