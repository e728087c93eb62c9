"""The attention op on a GPU: one layer's KV cache, and the launches of its kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from rollserve.kernels.base import BLOCK_SIZE, AttentionParams, Batch
from rollserve.kernels.torch_ops import TorchOps
from rollserve.kernels.triton import attention, rowwise
from rollserve.kernels.triton.card import AttentionTile, Card
from rollserve.kernels.triton.norm import FusedNorm

_NO_WINDOW = 2**30
_HEADS_AT_ONCE = 8  # to rotate


class _Work(NamedTuple):
    """A batch's work, counted once for all the layers of a kind."""

    has_tokens: bool  # spans of one token
    num_prompts: int  # and longer ones
    cu_key_tiles: Tensor
    cu_query_tiles: Tensor


class PagedAttention:
    def __init__(self, ops: TorchOps, spec: AttentionParams) -> None:
        self._spec, self._card = spec, Card.of(ops.device)
        self._norms = [FusedNorm(ops, n) if n else None for n in (spec.query_norm, spec.key_norm)]
        self._slopes = None if spec.alibi_slopes is None else spec.alibi_slopes.float().contiguous()
        self._pad = max(16, next_power_of_2(spec.head_dim))
        self._group = spec.num_heads // spec.num_kv_heads
        self._window = spec.window or _NO_WINDOW
        self._prompt_tile = self._card.prompt_tile(self._pad, ops.dtype)
        self._token_tile = self._card.token_tile(self._pad, ops.dtype, self._group)
        block = (spec.num_kv_heads, 2, BLOCK_SIZE, spec.head_dim)
        self._cache = torch.empty((0, *block), device=ops.device, dtype=ops.dtype)
        self.bytes_per_block = torch.Size(block).numel() * ops.dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        self._cache = self._cache.new_empty((num_blocks, *self._cache.shape[1:]))

    def __call__(self, qkv: Tensor, batch: Batch) -> Tensor:
        work = self._work(batch)
        queries = self._rotate_and_cache(qkv, batch)
        out = torch.empty_like(queries)
        if work.num_prompts:
            tile = self._prompt_tile
            # Each prompt's last tile may be partly empty.
            most_tiles = len(queries) * self._group // tile.rows + work.num_prompts
            attention.attend_prompts[(most_tiles * self._spec.num_kv_heads,)](
                out, work.cu_query_tiles, **self._arguments(queries, batch, tile)
            )
        if work.has_tokens:
            self._attend_tokens(queries, batch, work, out)
        return out

    def _work(self, batch: Batch) -> _Work:
        key = self._window, self._group, self._prompt_tile.rows, self._token_tile.keys
        if key not in batch.derived:
            totals = torch.empty_like(batch.cu_seqlens_q), torch.empty_like(batch.cu_seqlens_q)
            attention.count_tiles[(1,)](
                *totals, batch.cu_seqlens_q, batch.positions, len(batch.block_tables), *key
            )
            num_tokens = batch.lengths.count(1)
            batch.derived[key] = _Work(num_tokens > 0, len(batch.lengths) - num_tokens, *totals)
        work: _Work = batch.derived[key]
        return work

    def _attend_tokens(self, queries: Tensor, batch: Batch, work: _Work, out: Tensor) -> None:
        spec, tile, num_sequences = self._spec, self._token_tile, len(batch.block_tables)
        per_share = spec.num_kv_heads * cdiv(self._group, tile.rows)  # programs
        num_shares = max(1, tile.per_processor * self._card.num_processors // per_share)
        shape = num_shares + num_sequences, spec.num_heads
        partial = queries.new_empty(*shape, spec.head_dim, dtype=torch.float32)
        splits = partial, partial.new_empty(shape), work.cu_key_tiles
        attention.attend_tokens[per_share, num_shares](
            *splits, **self._arguments(queries, batch, tile)
        )
        attention.combine_splits[num_sequences, spec.num_heads](
            *(out, *splits, batch.cu_seqlens_q, num_shares),
            HEADS=spec.num_heads,
            DIM=spec.head_dim,
            PAD=self._pad,
            num_warps=1,
        )

    def _arguments(self, queries: Tensor, batch: Batch, tile: AttentionTile) -> dict[str, Any]:
        """Returns the arguments that both attention kernels take."""
        spec = self._spec
        return {
            "queries": queries,
            "cache": self._cache,
            "cu_seqlens_q": batch.cu_seqlens_q,
            "positions": batch.positions,
            "block_tables": batch.block_tables,
            "table_width": batch.block_tables.stride(0),
            "num_sequences": len(batch.block_tables),
            "slopes": self._slopes,
            "scale": float(spec.scale),
            "softcap": float(spec.softcap or 0),
            "window": self._window,
            "KV_HEADS": spec.num_kv_heads,
            "GROUP": self._group,
            "DIM": spec.head_dim,
            "PAD": self._pad,
            "BLOCK": BLOCK_SIZE,
            "CAPS": bool(spec.softcap),
            "ALIBI_IN_BF16": spec.alibi_in_bf16,
            "ROWS": tile.rows,
            "KEYS": tile.keys,
            "num_warps": tile.warps,
            "num_stages": tile.stages,
        }

    def _rotate_and_cache(self, qkv: Tensor, batch: Batch) -> Tensor:
        spec, rotary, (query_norm, key_norm) = self._spec, self._spec.rotary, self._norms
        clip, sizes = spec.clip, [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        if any(norm and len(norm.affine.weight) != spec.head_dim for norm in self._norms):
            # Over all heads at once, which no one program of the fused kernel sees.
            parts = (qkv.clamp_(-clip, clip) if clip else qkv).split(
                [n * spec.head_dim for n in sizes], 1
            )
            for norm, part in zip(self._norms, parts, strict=False):
                if norm:
                    norm(part, out=part)
            clip = query_norm = key_norm = None
        queries, either = (
            qkv.new_empty(len(qkv), spec.num_heads * spec.head_dim),
            query_norm or key_norm,
        )
        num_tiles = cdiv(spec.num_heads, _HEADS_AT_ONCE) + cdiv(spec.num_kv_heads, _HEADS_AT_ONCE)
        rowwise.rotate_and_cache[len(qkv), num_tiles](
            *(qkv, queries, self._cache, batch.rope_rows, batch.slot_mapping),
            rotary.cos_sin if rotary else None,
            *(query_norm.affine if query_norm else (None, None)),
            *(key_norm.affine if key_norm else (None, None)),
            float(clip or 0),
            either.eps if either else 0.0,
            HEADS=spec.num_heads,
            KV_HEADS=spec.num_kv_heads,
            DIM=spec.head_dim,
            PAD=self._pad,
            BLOCK=BLOCK_SIZE,
            PAIRS=rotary.cos_sin.shape[2] if rotary else 0,
            INTERLEAVED=bool(rotary and rotary.interleaved),
            CLIPS=bool(clip),
            CENTRE=bool(either and either.centre),
            TILE=_HEADS_AT_ONCE,
        )
        return queries
