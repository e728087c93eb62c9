"""Rotary position embeddings, as a table of cosines and sines."""

from dataclasses import dataclass

import torch

from rollserve.kernels.base import Rotary


@dataclass(frozen=True)
class Rope:
    dim: int
    base: float

    def table(self, max_model_len: int, device: torch.device) -> Rotary:
        # In fp32 and in this order, as the models were trained: at long range the rounding shows.
        frequencies = 1.0 / self.base ** (torch.arange(0, self.dim, 2).float() / self.dim)
        angles = torch.outer(torch.arange(max_model_len).float(), frequencies)
        return Rotary(torch.stack([angles.cos(), angles.sin()], dim=1).to(device))
