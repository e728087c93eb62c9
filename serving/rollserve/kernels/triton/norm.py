"""The norm op on a GPU."""

import torch
from torch import Tensor
from triton import next_power_of_2

from rollserve.kernels.base import NormParams
from rollserve.kernels.torch_ops import TorchOps
from rollserve.kernels.triton import rowwise


class FusedNorm:
    def __init__(self, ops: TorchOps, spec: NormParams) -> None:
        self.affine = ops.place(spec.affine, torch.float32)
        self.eps, self.centre = spec.eps, spec.centre

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        out = torch.empty_like(x) if out is None else out
        pad = next_power_of_2(width := x.shape[1])
        rowwise.norm[(len(x),)](
            *(x, *self.affine, residual, out, width, x.stride(0), self.eps, self.centre, pad),
            num_warps=min(max(pad // 256, 1), 16),
        )
        return out
