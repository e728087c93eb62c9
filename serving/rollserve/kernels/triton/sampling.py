"""Samples tokens by the rules of `engine.host_sampling`, with a program for each row.

Nothing is sorted. Top-k, top-p and typical-p each keep the tokens on one side of a cut-off, which
a few passes over the row find.
"""

import triton
import triton.language as tl

_INF = tl.constexpr(float("inf"))
# What a cut-off ranks the tokens by, and what it adds up.
_TOP_K, _TOP_P, _TYPICAL_P = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@triton.jit
def _tile(row, start, size, TILE: tl.constexpr):
    ids = start + tl.arange(0, TILE)
    return tl.load(row + ids, ids < size, other=-_INF)


@triton.jit
def _extremes(row, size, TILE: tl.constexpr):
    """Returns the highest score, its first token, and the lowest finite one. NaN counts as inf."""
    highest, lowest = tl.full((TILE,), -_INF, tl.float32), tl.full((TILE,), _INF, tl.float32)
    starts = tl.zeros((TILE,), tl.int32)
    for start in tl.range(0, size, TILE, num_stages=3):
        x = _tile(row, start, size, TILE)
        x = tl.where(x != x, _INF, x)
        starts = tl.where(x > highest, start, starts)
        highest = tl.maximum(highest, x)
        lowest = tl.minimum(lowest, tl.where(x > -_INF, x, _INF))
    top = tl.max(highest)
    return top, tl.min(tl.where(highest == top, starts + tl.arange(0, TILE), size)), tl.min(lowest)


@triton.jit
def _weights(x, rule):
    """Returns unnormalised probabilities, and how far each score is from the typical one.

    The rule is the highest score, 1 / temperature, and the cut-offs that have been found so far.
    """
    top, sharpness, least_score, least_weight, typical, furthest = rule
    weights, distance = tl.exp((x - top) * sharpness), tl.abs(x - top - typical)
    is_kept = (x >= least_score) & (weights >= least_weight) & (distance <= furthest)
    return tl.where(is_kept, weights, 0), distance


@triton.jit
def _totals(row, size, rule, TILE: tl.constexpr):
    """Returns the sum of the weights, and the mean by them of the scores less the highest."""
    total, moment = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
    for start in tl.range(0, size, TILE, num_stages=3):
        x = _tile(row, start, size, TILE)
        weights, _ = _weights(x, rule)
        total += weights
        moment += weights * tl.where(weights > 0, x - rule[0], 0)
    return tl.sum(total), tl.sum(moment) / tl.sum(total)


@triton.jit
def _cut_off(row, size, rule, goal, low, high, KIND: tl.constexpr, TILE: tl.constexpr):
    """Returns the highest rank at which the tokens of that rank or more add up to `goal`.

    All ranks are from `low` to `high`. Each pass quarters that range, and shrinks it to the ranks
    that are in it, until only one is.
    """
    goal = tl.maximum(goal, 1e-30)
    above = -_INF  # the cut-off is higher than this
    while low < high:
        quarter = high / 4 - low / 4
        first, second, third = low + quarter, low + 2 * quarter, high - quarter
        first = tl.where(first < high, first, low)  # as it rounds up between adjacent floats
        over_first, over_second = tl.zeros((TILE,), tl.float32), tl.zeros((TILE,), tl.float32)
        over_third = tl.zeros((TILE,), tl.float32)
        lowest, highest = tl.full((TILE,), _INF, tl.float32), tl.full((TILE,), -_INF, tl.float32)
        for start in tl.range(0, size, TILE, num_stages=3):
            rank = _tile(row, start, size, TILE)
            if KIND == _TOP_K:
                amount = tl.full((TILE,), 1, tl.float32)
            else:
                amount, distance = _weights(rank, rule)
                rank = tl.where(amount > 0, -distance if KIND == _TYPICAL_P else rank, -_INF)
            over_first += tl.where(rank > first, amount, 0)
            over_second += tl.where(rank > second, amount, 0)
            over_third += tl.where(rank > third, amount, 0)
            lowest = tl.minimum(lowest, tl.where(rank > above, rank, _INF))
            highest = tl.maximum(highest, tl.where(rank <= high, rank, -_INF))
        low, high = tl.min(lowest), tl.max(highest)
        if tl.sum(over_first) < goal:
            high = tl.minimum(high, first)
        elif tl.sum(over_second) < goal:
            above, high = first, tl.minimum(high, second)
        elif tl.sum(over_third) < goal:
            above, high = second, tl.minimum(high, third)
        else:
            above = third
        low = tl.maximum(low, above)
    return high


@triton.jit
def _passing(weights, target):
    """Returns the index at which the running total passes `target`, and the total before it.

    Whatever the rounding, that index has some weight.
    """
    indices, totals = tl.arange(0, weights.shape[0]), tl.cumsum(weights)
    last = tl.max(tl.where(weights > 0, indices, 0))
    index = tl.min(tl.where((totals > target) & (weights > 0), indices, last))
    return index, tl.sum(tl.where(indices < index, weights, 0))


@triton.jit
def _draw(row, size, rule, uniform, TILE: tl.constexpr, TILES: tl.constexpr):
    """Chooses a tile by its weight, and then a token in it."""
    by_tile = tl.zeros((TILES,), tl.float64)
    for start in tl.range(0, size, TILE, num_stages=3):
        weights, _ = _weights(_tile(row, start, size, TILE), rule)
        by_tile = tl.where(tl.arange(0, TILES) == start // TILE, tl.sum(weights), by_tile)
    target = uniform * tl.sum(by_tile)
    tile, before = _passing(by_tile, target)
    weights, _ = _weights(_tile(row, tile * TILE, size, TILE), rule)
    index, _ = _passing(weights, (target - before).to(tl.float32))
    return tile * TILE + index


@triton.jit
def sample(
    logits,  # [any, size], in fp32
    adjusted,  # [any, size]: copies of the rows that have penalties or bans
    columns,  # [rows, 10], in fp64: what to sample and how, as read below
    tokens,  # [rows]
    logprobs,  # [rows]: NaN if the logits are broken, and otherwise 0 unless it is wanted
    size,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
):
    columns += tl.program_id(0) * 10
    raw, adjusted_row = logits + tl.load(columns).to(tl.int64) * size, tl.load(columns + 1)
    temperature, top_k = tl.load(columns + 2), tl.load(columns + 3).to(tl.float32)
    top_p, min_p = tl.load(columns + 4).to(tl.float32), tl.load(columns + 5).to(tl.float32)
    uniform, wants_logprob = tl.load(columns + 6), tl.load(columns + 7) != 0
    typical_p, given_token = tl.load(columns + 8).to(tl.float32), tl.load(columns + 9).to(tl.int32)

    raw_top, token, lowest = _extremes(raw, size, TILE)
    row, top = raw, raw_top
    if adjusted_row >= 0:
        row = adjusted + adjusted_row.to(tl.int64) * size
        top, token, lowest = _extremes(row, size, TILE)
    is_sound = (tl.abs(raw_top) < _INF) & (tl.abs(top) < _INF)

    if given_token >= 0:
        token = given_token
    elif is_sound & (temperature > 0):
        sharpness = 1 / tl.minimum(tl.maximum(temperature, 1e-30), 1e30).to(tl.float32)
        least, typical, furthest = -_INF, 0.0, _INF
        if (top_k > 0) & (top_k < size):
            rule = top, sharpness, least, 0.0, typical, furthest
            least = _cut_off(row, size, rule, top_k, lowest, top, _TOP_K, TILE)
        if top_p < 1:
            rule = top, sharpness, least, 0.0, typical, furthest
            total, _ = _totals(row, size, rule, TILE)
            low = tl.maximum(lowest, least)
            last = _cut_off(row, size, rule, top_p * total, low, top, _TOP_P, TILE)
            min_p = tl.maximum(min_p, tl.exp((last - top) * sharpness))
        if typical_p < 1:
            rule = top, sharpness, least, min_p, typical, furthest
            total, typical = _totals(row, size, rule, TILE)
            rule = top, sharpness, least, min_p, typical, furthest
            low = tl.maximum(tl.maximum(lowest, least) - top, -3e38) - 1
            goal, high = typical_p * total, tl.zeros_like(low)
            furthest = -_cut_off(row, size, rule, goal, low, high, _TYPICAL_P, TILE)
        rule = top, sharpness, least, min_p, typical, furthest
        token = _draw(row, size, rule, uniform, TILE, TILES)

    logprob = 0.0
    if is_sound & wants_logprob:
        total, _ = _totals(raw, size, (raw_top, 1.0, -_INF, 0.0, 0.0, _INF), TILE)
        logprob = tl.maximum(tl.load(raw + token) - raw_top - tl.log(total), -3e38)
    tl.store(tokens + tl.program_id(0), token)
    tl.store(logprobs + tl.program_id(0), tl.where(is_sound, logprob, float("nan")))
