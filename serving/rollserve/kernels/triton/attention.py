"""Paged attention: one kernel for the chunks of prompts, and one for single tokens.

The kernels find their work from the batch's tensors, on the device. So their grids do not depend
on any sequence's length, and a CUDA graph suits every context.
"""

import triton
import triton.language as tl

from rollserve.kernels.triton.common import tanh

_SEQUENCES_AT_ONCE = tl.constexpr(256)
_SPLITS_AT_ONCE = tl.constexpr(16)


# A graph's inputs are aligned otherwise than an eager step's, and compiling again takes seconds.
@triton.jit(do_not_specialize=["cu_seqlens_q", "positions", "num_sequences", "window"])
def count_tiles(
    cu_key_tiles,  # [num_sequences + 1]: the running total of the single tokens' tiles of keys
    cu_query_tiles,  # and that of the prompts' tiles of queries
    cu_seqlens_q,
    positions,
    num_sequences,
    window,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Counts each sequence's work, in one program. A sequence that only pads has no tokens."""
    tl.store(cu_key_tiles, 0)
    tl.store(cu_query_tiles, 0)
    keys_before, queries_before = 0, 0
    for start in range(0, num_sequences, _SEQUENCES_AT_ONCE):
        sequences = start + tl.arange(0, _SEQUENCES_AT_ONCE)
        inside = sequences < num_sequences
        first = tl.load(cu_seqlens_q + sequences, inside, other=0)
        length = tl.load(cu_seqlens_q + sequences + 1, inside, other=0) - first
        position = tl.load(positions + first, length == 1, other=0)
        oldest = tl.maximum(position - window + 1, 0)
        key_tiles = tl.where(length == 1, position // KEYS - oldest // KEYS + 1, 0)
        query_tiles = tl.where(length > 1, tl.cdiv(length * GROUP, ROWS), 0)
        tl.store(cu_key_tiles + sequences + 1, keys_before + tl.cumsum(key_tiles), inside)
        tl.store(cu_query_tiles + sequences + 1, queries_before + tl.cumsum(query_tiles), inside)
        keys_before += tl.sum(key_tiles)
        queries_before += tl.sum(query_tiles)


@triton.jit
def _owner(cu_tiles, num_sequences, tile):
    """Returns the sequence that a tile belongs to."""
    earlier = tl.zeros((_SEQUENCES_AT_ONCE,), tl.int32)
    for start in range(0, num_sequences, _SEQUENCES_AT_ONCE):
        sequences = start + tl.arange(0, _SEQUENCES_AT_ONCE)
        ends = tl.load(cu_tiles + sequences + 1, sequences < num_sequences, other=2**31 - 1)
        earlier += (ends <= tile).to(tl.int32)
    return tl.sum(earlier)


@triton.jit
def _bf16(x):
    """Rounds to the nearest bf16, with integer ops, since a T4 has no such type."""
    bits = x.to(tl.uint32, bitcast=True)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _attend(
    query,  # [rows, PAD]
    position,  # [rows]
    slope,  # [rows], or None
    cache,  # at this KV head of the first block
    table,
    begin,  # a multiple of KEYS
    oldest,
    end,
    scale,
    softcap,
    window,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    CAPS: tl.constexpr,
    ALIBI_IN_BF16: tl.constexpr,
):
    """Attends to the keys from `begin` to `end`. Returns the outputs and the softmax's log totals.

    Blocks before `oldest` may have been released, and hold another sequence's NaN.
    """
    dims = tl.arange(0, query.shape[1])[None, :]
    peak = tl.full(position.shape, -1e30, tl.float32)  # not infinity, which less itself is NaN
    total, sums = tl.zeros(position.shape, tl.float32), tl.zeros(query.shape, tl.float32)
    for start in range(begin, end, KEYS):
        places = start + tl.arange(0, KEYS)
        blocks = tl.load(table + places // BLOCK, places < end, other=0).to(tl.int64)
        slots = blocks * (KV_HEADS * 2 * BLOCK) + places % BLOCK
        source = cache + slots[:, None] * DIM + dims
        present = ((places >= oldest) & (places < end))[:, None] & (dims < DIM)
        keys = tl.load(source, present, other=0)
        values = tl.load(source + BLOCK * DIM, present, other=0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if CAPS:
            scores = tanh(scores / softcap) * softcap
        distance = position[:, None] - places[None, :]
        if slope is not None:
            if ALIBI_IN_BF16:
                bias = _bf16(slope)[:, None] * _bf16(places.to(tl.float32))[None, :]
                scores += _bf16(bias) * scale
            else:
                scores -= slope[:, None] * distance
        # Unsigned, a key that is ahead is further than any window.
        scores = tl.where(distance.to(tl.uint32) < window.to(tl.uint32), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * decay[:, None], input_precision="ieee"
        )
        peak, total = higher, total * decay + tl.sum(weights, 1)
    total = tl.where(total == 0, 1, total)  # of a row that only pads the tile
    return sums / total[:, None], peak + tl.log(total)


_VARYING = ["cu_seqlens_q", "positions", "block_tables", "table_width", "num_sequences", "window"]


@triton.jit(do_not_specialize=_VARYING)
def attend_prompts(
    out,  # like `queries`
    cu_query_tiles,
    queries,  # [tokens, KV_HEADS * GROUP, DIM]
    cache,  # [blocks, KV_HEADS, 2, BLOCK, DIM]
    cu_seqlens_q,
    positions,
    block_tables,
    table_width,
    num_sequences,
    slopes,
    scale,
    softcap,
    window,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPS: tl.constexpr,
    ALIBI_IN_BF16: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attends for the spans of several tokens, on a grid of [tiles * KV heads].

    A tile is ROWS of a sequence's (token, head) pairs that share a KV head. So no tile is padded
    to a whole number of groups, even of Falcon's 71 heads.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    # Backwards, so that a prompt's last tiles, which have the most keys, start first.
    tile = tl.load(cu_query_tiles + num_sequences) - 1 - tl.program_id(0) // KV_HEADS
    if tile < 0:
        return
    sequence = _owner(cu_query_tiles, num_sequences, tile)
    rows = (tile - tl.load(cu_query_tiles + sequence)) * ROWS + tl.arange(0, ROWS)
    tokens = (tl.load(cu_seqlens_q + sequence) + rows // GROUP).to(tl.int64)
    is_real = tokens < tl.load(cu_seqlens_q + sequence + 1)
    heads, dims = kv_head * GROUP + rows % GROUP, tl.arange(0, PAD)[None, :]
    at = (tokens * KV_HEADS * GROUP + heads)[:, None] * DIM + dims
    wanted = is_real[:, None] & (dims < DIM)
    position = tl.load(positions + tokens, is_real, other=-1)
    last = tl.max(position)
    oldest = tl.maximum(tl.min(tl.where(is_real, position, last)) - window + 1, 0)
    attended, _ = _attend(
        tl.load(queries + at, wanted, other=0),
        position,
        None if slopes is None else tl.load(slopes + heads),
        cache + kv_head * 2 * BLOCK * DIM,
        block_tables + sequence.to(tl.int64) * table_width,
        oldest // KEYS * KEYS,
        oldest,
        last + 1,
        scale,
        softcap,
        window,
        KV_HEADS,
        DIM,
        BLOCK,
        KEYS,
        CAPS,
        ALIBI_IN_BF16,
    )
    tl.store(out + at, attended, wanted)


@triton.jit(do_not_specialize=_VARYING)
def attend_tokens(
    partial,  # [shares + num_sequences, KV_HEADS * GROUP, DIM], in fp32
    log_totals,  # [shares + num_sequences, KV_HEADS * GROUP]
    cu_key_tiles,
    queries,
    cache,
    cu_seqlens_q,
    positions,
    block_tables,
    table_width,
    num_sequences,
    slopes,
    scale,
    softcap,
    window,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAD: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPS: tl.constexpr,
    ALIBI_IN_BF16: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attends for the spans of one token, on a grid of [KV heads * tiles of a group, shares].

    The keys of all the sequences are laid end to end and cut into equal shares, so every program
    reads as much whatever the lengths. A split is where a share and a sequence overlap. The sum of
    their two indices differs for every split, and is its row in `partial`.
    """
    kv_head, share = tl.program_id(0) % KV_HEADS, tl.program_id(1)
    members = tl.program_id(0) // KV_HEADS * ROWS + tl.arange(0, ROWS)
    heads, dims = kv_head * GROUP + members, tl.arange(0, PAD)[None, :]
    wanted = (members < GROUP)[:, None] & (dims < DIM)
    num_tiles = tl.load(cu_key_tiles + num_sequences)
    share_size = tl.cdiv(num_tiles, tl.num_programs(1))
    tile, last_tile = share * share_size, tl.minimum((share + 1) * share_size, num_tiles)
    sequence = _owner(cu_key_tiles, num_sequences, tile)
    while tile < last_tile:
        own_first = tl.load(cu_key_tiles + sequence)
        next_tile = tl.minimum(tl.load(cu_key_tiles + sequence + 1), last_tile)
        token = tl.load(cu_seqlens_q + sequence).to(tl.int64)
        if next_tile > tile:  # or it is a prompt
            position = tl.load(positions + token)
            oldest = tl.maximum(position - window + 1, 0)
            begin = (oldest // KEYS + tile - own_first) * KEYS
            query = queries + (token * KV_HEADS * GROUP + heads)[:, None] * DIM + dims
            attended, log_total = _attend(
                tl.load(query, wanted, other=0),
                tl.full((ROWS,), position, tl.int32),
                None if slopes is None else tl.load(slopes + heads, members < GROUP, other=0),
                cache + kv_head * 2 * BLOCK * DIM,
                block_tables + sequence.to(tl.int64) * table_width,
                begin,
                oldest,
                tl.minimum(begin + (next_tile - tile) * KEYS, position + 1),
                scale,
                softcap,
                window,
                KV_HEADS,
                DIM,
                BLOCK,
                KEYS,
                CAPS,
                ALIBI_IN_BF16,
            )
            rows = (share + sequence).to(tl.int64) * KV_HEADS * GROUP + heads
            tl.store(partial + rows[:, None] * DIM + dims, attended, wanted)
            tl.store(log_totals + rows, log_total, members < GROUP)
        tile, sequence = next_tile, sequence + 1


@triton.jit(do_not_specialize=["cu_seqlens_q", "num_shares"])
def combine_splits(
    out,
    partial,
    log_totals,
    cu_key_tiles,
    cu_seqlens_q,
    num_shares,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAD: tl.constexpr,
):
    """Adds up the splits by their parts of the softmax, on a grid of [sequences, heads]."""
    sequence, head, dims = tl.program_id(0), tl.program_id(1), tl.arange(0, PAD)
    first, end = tl.load(cu_key_tiles + sequence), tl.load(cu_key_tiles + sequence + 1)
    share_size = tl.cdiv(tl.load(cu_key_tiles + tl.num_programs(0)), num_shares)
    token = tl.load(cu_seqlens_q + sequence).to(tl.int64)
    if first == end:
        return
    last_share = (end - 1) // share_size
    peak, total, sums = -1e30, 0.0, tl.zeros((PAD,), tl.float32)
    for start in range(first // share_size, last_share + 1, _SPLITS_AT_ONCE):
        shares = start + tl.arange(0, _SPLITS_AT_ONCE)
        rows, inside = (shares + sequence).to(tl.int64) * HEADS + head, shares <= last_share
        log_total = tl.load(log_totals + rows, inside, other=-float("inf"))
        wanted = inside[:, None] & (dims < DIM)[None, :]
        parts = tl.load(partial + rows[:, None] * DIM + dims[None, :], wanted, other=0)
        higher = tl.maximum(peak, tl.max(log_total))
        weights, decay = tl.exp(log_total - higher), tl.exp(peak - higher)
        sums = sums * decay + tl.sum(parts * weights[:, None], 0)
        peak, total = higher, total * decay + tl.sum(weights)
    tl.store(out + (token * HEADS + head) * DIM + dims, sums / total, dims < DIM)
