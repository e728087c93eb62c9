"""The linear op on a GPU: our own kernel for int8 weights, and otherwise cuBLAS."""

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from rollserve.kernels.base import Activation, Affine
from rollserve.kernels.quantize import GROUP_SIZE, quantize
from rollserve.kernels.torch_ops import TorchOps, linear_in_fp32
from rollserve.kernels.triton import matmul, rowwise
from rollserve.kernels.triton.card import Card

_ROWS_AT_ONCE = 8192  # when quantising, which takes several fp32 copies
_ACTIVATED_AT_ONCE = 1024


class FusedLinear:
    """A linear op with any gate in the same matrix. With `bits` that is int8, with scales."""

    def __init__(
        self, ops: TorchOps, parts: list[Affine], activation: Activation | None, bits: int | None
    ) -> None:
        self._activation, self._gated, self._dtype = activation, len(parts) == 2, ops.dtype
        self._card = Card.of(ops.device)
        self._width, self._depth = parts[0].weight.shape
        self._bias = self._scales = None
        if any(bias is not None for _, bias in parts):
            biases = [torch.zeros(len(weight)) if bias is None else bias for weight, bias in parts]
            self._bias = torch.cat([bias.to(ops.device, ops.dtype) for bias in biases])
        if not bits:
            self._weight = torch.cat([weight.to(ops.device, ops.dtype) for weight, _ in parts])
            return
        rounded = [
            quantize(rows.to(ops.device), bits, rotated=False)
            for weight, _ in parts
            for rows in weight.split(_ROWS_AT_ONCE)
        ]
        self._weight = torch.cat([(each.codes ^ each.zero).view(torch.int8) for each in rounded])
        self._scales = torch.cat([each.scales[0].values.to(ops.dtype) for each in rounded])

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, lora_delta: Tensor | None = None
    ) -> Tensor:
        if self._scales is not None:
            return self._in_int8(x, residual, lora_delta, x.dtype)
        activates = self._gated or self._activation
        if residual is not None and self._bias is None and lora_delta is None and not activates:
            return torch.addmm(residual, x, self._weight.t())
        y = functional.linear(x, self._weight, self._bias)
        if lora_delta is not None:
            y += lora_delta
        if activates:
            sums, y = y, y.new_empty(len(y), self._width)
            rowwise.activate[len(y), cdiv(self._width, _ACTIVATED_AT_ONCE)](
                *(sums, y, self._width, self._activation or "", self._gated, _ACTIVATED_AT_ONCE),
            )
        return y if residual is None else y.add_(residual)

    def in_fp32(self, x: Tensor) -> Tensor:
        if self._scales is not None:
            return self._in_int8(x, None, None, torch.float32)
        return linear_in_fp32(x, self._weight, self._bias)

    def embed(self, ids: Tensor) -> Tensor:
        rows = functional.embedding(ids, self._weight)
        if self._scales is None:
            return rows
        scales = functional.embedding(ids, self._scales)[..., None]
        widened: Tensor = (rows.unflatten(1, (-1, GROUP_SIZE)) * scales).flatten(1)
        return widened[:, : self._depth].contiguous()

    def _in_int8(
        self, x: Tensor, residual: Tensor | None, lora_delta: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        tile = self._card.int8_tile(len(x), self._dtype)
        out = x.new_empty(len(x), self._width, dtype=dtype)
        matmul.linear[cdiv(len(x), tile.rows), cdiv(self._width, tile.columns)](
            *(x, self._weight, self._scales, self._bias, lora_delta, residual, out),
            *(len(x), self._width, self._depth),
            ACTIVATION=self._activation or "",
            GATED=self._gated,
            GROUP=GROUP_SIZE,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTHS=tile.depths,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out
