"""The small kernels. Each reads its rows once, computes in fp32, and writes them once."""

import triton
import triton.language as tl

from rollserve.kernels.triton.common import activation


@triton.jit
def _normalised(x, inside, weight, bias, columns, width, eps, CENTRE: tl.constexpr):
    """Normalises along the last axis of `x`, which is zero where it is not `inside`."""
    if CENTRE:
        x = tl.where(inside, x - tl.sum(x, -1, keep_dims=True) / width, 0)
    x *= tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / width + eps)
    x *= tl.load(weight + columns, columns < width, other=0)
    if bias is not None:
        x += tl.load(bias + columns, columns < width, other=0)
    return x


@triton.jit
def norm(
    x,
    weight,
    bias,
    residual,
    out,
    width,
    stride,
    eps,
    CENTRE: tl.constexpr,
    PAD: tl.constexpr,
):
    """Normalises rows, a program for each. Rows lie `stride` apart, and `out` may be `x`."""
    columns = tl.arange(0, PAD)
    inside, at = columns < width, tl.program_id(0).to(tl.int64) * stride + columns
    y = tl.load(x + at, inside, other=0).to(tl.float32)
    y = _normalised(y, inside, weight, bias, columns, width, eps, CENTRE)
    if residual is not None:
        y += tl.load(residual + at, inside).to(tl.float32)
    tl.store(out + at, y, inside)


@triton.jit
def activate(sums, out, width, KIND: tl.constexpr, GATED: tl.constexpr, TILE: tl.constexpr):
    """Applies the activation to `sums`, [rows, width]. If gated, the gate's columns come first."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, at = columns < width, row * width * (2 if GATED else 1) + columns
    x = activation(tl.load(sums + at, inside).to(tl.float32), KIND)
    if GATED:
        x *= tl.load(sums + at + width, inside).to(tl.float32)
    tl.store(out + row * width + columns, x, inside)


@triton.jit
def _head(source, inside, dims, clip, CLIPS: tl.constexpr):
    x = tl.load(source + dims, inside, other=0).to(tl.float32)
    return tl.where(tl.abs(x) > clip, tl.where(x < 0, -clip, clip), x) if CLIPS else x


@triton.jit
def _rotated(
    source,
    inside,
    dims,
    angles,
    weight,
    bias,
    clip,
    eps,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CLIPS: tl.constexpr,
    CENTRE: tl.constexpr,
):
    """Returns heads clipped, normalised and rotated. Each dimension's partner is read again."""
    if INTERLEAVED:
        pair, is_first, partners = dims // 2, dims % 2 == 0, dims ^ 1
    else:
        is_first = dims < PAIRS
        pair, partners = (
            tl.where(is_first, dims, dims - PAIRS),
            tl.where(is_first, dims + PAIRS, dims - PAIRS),
        )
    is_rotated = dims < 2 * PAIRS
    partners = tl.where(is_rotated, partners, dims)
    x, other = (
        _head(source, inside, dims, clip, CLIPS),
        _head(source, inside, partners, clip, CLIPS),
    )
    if weight is not None:
        x = _normalised(x, inside, weight, bias, dims, DIM, eps, CENTRE)
        other = _normalised(other, inside, weight, bias, partners, DIM, eps, CENTRE)
    if PAIRS > 0:
        cos, sin = (
            tl.load(angles + pair, is_rotated, other=1),
            tl.load(angles + PAIRS + pair, is_rotated, other=0),
        )
        x = x * cos + tl.where(is_first, -other, other) * sin
    return x


@triton.jit(do_not_specialize=["rope_rows", "slots"])
def rotate_and_cache(
    qkv,  # [tokens, HEADS + 2 * KV_HEADS, DIM]
    queries,  # [tokens, HEADS, DIM]
    cache,  # [blocks, KV_HEADS, 2, BLOCK, DIM]: keys, then values
    rope_rows,
    slots,  # below zero for a row that only pads the batch
    cos_sin,  # [rows, 2, PAIRS]
    query_weight,
    query_bias,
    key_weight,
    key_bias,
    clip,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    CLIPS: tl.constexpr,
    CENTRE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Rotates and caches, on a grid of [tokens, tiles of the query heads and then of KV heads]."""
    token, dims = tl.program_id(0).to(tl.int64), tl.arange(0, PAD)[None, :]
    heads = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    source, angles = qkv + token * (HEADS + 2 * KV_HEADS) * DIM, cos_sin
    if PAIRS > 0:
        angles += tl.load(rope_rows + token).to(tl.int64) * 2 * PAIRS
    if tl.program_id(1) * TILE < HEADS:
        inside = (heads < HEADS) & (dims < DIM)
        query = _rotated(
            source + heads * DIM,
            inside,
            dims,
            angles,
            query_weight,
            query_bias,
            clip,
            eps,
            DIM,
            PAIRS,
            INTERLEAVED,
            CLIPS,
            CENTRE,
        )
        tl.store(queries + (token * HEADS + heads) * DIM + dims, query, inside)
    else:
        kv_heads = heads - tl.cdiv(HEADS, TILE) * TILE
        inside, own = (kv_heads < KV_HEADS) & (dims < DIM), source + (HEADS + kv_heads) * DIM
        key = _rotated(
            own,
            inside,
            dims,
            angles,
            key_weight,
            key_bias,
            clip,
            eps,
            DIM,
            PAIRS,
            INTERLEAVED,
            CLIPS,
            CENTRE,
        )
        value = _head(own + KV_HEADS * DIM, inside, dims, clip, CLIPS)
        slot = tl.load(slots + token).to(tl.int64)
        pages = (slot // BLOCK * KV_HEADS + kv_heads) * 2 * BLOCK
        target = cache + (pages + slot % BLOCK) * DIM + dims
        tl.store(target, key, inside & (slot >= 0))
        tl.store(target + BLOCK * DIM, value, inside & (slot >= 0))
