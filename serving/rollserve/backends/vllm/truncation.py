"""Applies a temperature, top-k, top-p, min-p and typical-p to rows of logits, on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_TEMPERATURE, _GREATEST_TEMPERATURE = 1e-30, 1e30  # so that fp32 holds them
# Each logit takes about 46 bytes meanwhile, for which vLLM has set no memory aside.
_ROWS_AT_ONCE = 8


class Truncation(NamedTuple):
    temperature: float
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    typical_p: float


def truncate(logits: Tensor, by_row: Sequence[tuple[int, Truncation]]) -> Tensor:
    """Changes those rows in place, to be sampled from as they are. It never waits for a GPU."""
    for start in range(0, len(by_row), _ROWS_AT_ONCE):
        _truncate_some(logits, by_row[start : start + _ROWS_AT_ONCE])
    return logits


def _truncate_some(logits: Tensor, by_row: Sequence[tuple[int, Truncation]]) -> None:
    size = logits.shape[1]
    rows = torch.tensor([row for row, _ in by_row]).to(logits.device, non_blocking=True)
    columns = torch.tensor([each for _, each in by_row]).to(logits.device, non_blocking=True)
    temperature, top_k, top_p, min_p, typical_p = columns.float().t()[:, :, None]

    scores, order = logits[rows].float().sort(1, descending=True)  # [rows, vocabulary]
    last = torch.where(top_k > 0, top_k, size).clamp(max=size).long() - 1
    scores = scores.masked_fill(scores < scores.gather(1, last), -torch.inf)
    scores = (scores - scores[:, :1]) / temperature.clamp(_LEAST_TEMPERATURE, _GREATEST_TEMPERATURE)
    floor = scores.gather(1, _last_within(scores.softmax(1), top_p)).maximum(min_p.log())
    scores = scores.masked_fill(scores < floor, -torch.inf)

    shares = scores.softmax(1)
    distances = (shares.log() + torch.special.entr(shares).sum(1, keepdim=True)).abs()
    nearest_first, by_distance = distances.sort(1)
    farthest = nearest_first.gather(1, _last_within(shares.gather(1, by_distance), typical_p))
    scores = scores.masked_fill(distances > farthest, -torch.inf)
    logits[rows] = torch.empty_like(scores).scatter_(1, order, scores).to(logits.dtype)


def keep_one(logits: Tensor, uniform: float) -> None:
    """Samples from one row by a number in [0, 1), and bans the other tokens. NaN stays NaN."""
    sums = logits.double().softmax(0).cumsum(0)
    chosen = (sums <= uniform * sums[-1]).sum(0, keepdim=True)
    logits += torch.full_like(logits, -torch.inf).index_fill_(0, chosen, 0)


def _last_within(shares: Tensor, mass: Tensor) -> Tensor:
    """Returns the index at which each row's shares, in order, first add up to its `mass`."""
    is_short = (shares.cumsum(1) < mass) | (mass >= 1)
    return is_short.sum(1, keepdim=True).clamp(max=shares.shape[1] - 1)
