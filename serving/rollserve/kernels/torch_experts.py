"""The experts op in plain torch, which is the C++ kernel's reference."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rollserve.kernels.base import Linear, Routing


class Choices(NamedTuple):
    experts: Tensor  # [rows, top_k]
    weights: Tensor  # [rows, top_k]
    # [rows]: by how much the closest choice was won, in standard deviations of the row's scores.
    margins: Tensor


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> Choices:
    """Chooses each row's experts, and weighs them."""
    logits, is_sigmoid = logits.float(), routing.scoring == "sigmoid"
    weights = logits.sigmoid() if is_sigmoid else logits.softmax(1)
    scores = weights if is_sigmoid else logits
    if bias is not None:
        scores = scores + bias
    spread, group_margins = (scores - scores.mean(1, keepdim=True)).square().mean(1).sqrt(), None
    if routing.top_groups < routing.num_groups:
        grouped = scores.unflatten(1, (routing.num_groups, -1))
        best, group_margins = _top(grouped.topk(2).values.sum(2), routing.top_groups)
        penalties = torch.full_like(grouped[:, :, 0], -torch.inf).scatter(1, best, 0)
        scores = (grouped + penalties[:, :, None]).flatten(1)
    experts, margins = _top(scores, routing.top_k)
    if group_margins is not None:
        margins = margins.minimum(group_margins)
    weights = weights.gather(1, experts)
    if routing.renormalise:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return Choices(experts, weights * routing.scale, margins / spread)


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns each row's best indices, and the last one's lead. A tie goes to the first."""
    ranked, indices = scores.sort(dim=1, descending=True, stable=True)
    runner_up = ranked[:, count] if count < scores.shape[1] else -torch.inf
    return indices[:, :count], ranked[:, count - 1] - runner_up


@dataclass(frozen=True)
class TorchExperts:
    layers: Sequence[tuple[Linear, Linear]]
    routing: Routing
    bias: Tensor | None
    scales: Tensor | None

    def __call__(self, x: Tensor, logits: Tensor, residual: Tensor | None = None) -> Tensor:
        experts, weights, _ = route(logits, self.routing, self.bias)
        if self.scales is not None:
            weights = weights * self.scales[experts]
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in experts.unique().tolist():
            (up, down), (rows, ranks) = self.layers[expert], torch.where(experts == expert)
            weight = weights[rows, ranks, None]
            if self.routing.weighs_inputs:
                total[rows] += down(up((x[rows] * weight).to(x.dtype)))
            else:
                total[rows] += down(up(x[rows])) * weight
        return total.to(x.dtype) if residual is None else total.to(x.dtype) + residual
