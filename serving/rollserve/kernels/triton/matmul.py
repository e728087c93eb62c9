"""A linear layer in one kernel, for int8 weights."""

import triton
import triton.language as tl

from rollserve.kernels.triton.common import activation


@triton.jit
def _weights(weight, scales, columns, start, depth, GROUP: tl.constexpr, DEPTHS: tl.constexpr):
    """Returns a tile as [columns, DEPTHS]. It is widened in registers, to the scales' type."""
    k = start + tl.arange(0, DEPTHS)[None, :]
    num_groups = tl.cdiv(depth, GROUP)
    padded = num_groups * GROUP
    levels = tl.load(weight + columns[:, None] * padded + k, k < padded, other=0)
    groups = start // GROUP + tl.arange(0, DEPTHS // GROUP)[None, :]
    scale = tl.load(scales + columns[:, None] * num_groups + groups, groups < num_groups, other=0)
    grouped = tl.reshape(levels, (columns.shape[0], DEPTHS // GROUP, GROUP))
    return tl.reshape(grouped.to(scale.dtype) * scale[:, :, None], levels.shape)


@triton.jit
def _plus_bias(sums, bias, lora_delta, rows, columns, width):
    if bias is not None:
        sums += tl.load(bias + columns)[:, None].to(tl.float32)
    if lora_delta is not None:
        sums += tl.load(lora_delta + rows[None, :] * width + columns[:, None]).to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["num_rows"])
def linear(
    x,  # [num_rows, depth]
    weight,  # [width, depth]. If GATED, the gate's rows come before those
    scales,  # one for each GROUP of a row, which is padded to whole groups
    bias,
    lora_delta,  # [num_rows, the rows of `weight`]
    residual,
    out,  # [num_rows, width]
    num_rows,
    width,
    depth,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTHS: tl.constexpr,
):
    """Computes `Linear` on a grid of [tiles of rows, tiles of columns].

    It multiplies the transposes, W x^T, as a tensor core's narrow side suits the few rows.
    """
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    at = rows[None, :] * width + columns[:, None]
    wanted = (rows < num_rows)[None, :] & (columns < width)[:, None]
    is_real = rows < num_rows
    rows, columns = tl.minimum(rows, num_rows - 1), tl.minimum(columns, width - 1)

    sums, gated = tl.zeros((COLUMNS, ROWS), tl.float32), tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, depth, DEPTHS):
        k = start + tl.arange(0, DEPTHS)[:, None]
        inputs = tl.load(x + rows[None, :] * depth + k, is_real[None, :] & (k < depth), other=0)
        tile = _weights(weight, scales, columns, start, depth, GROUP, DEPTHS)
        sums = tl.dot(tile, inputs, sums, input_precision="ieee")
        if GATED:
            tile = _weights(weight, scales, width + columns, start, depth, GROUP, DEPTHS)
            gated = tl.dot(tile, inputs, gated, input_precision="ieee")

    num_sums = 2 * width if GATED else width
    y = activation(_plus_bias(sums, bias, lora_delta, rows, columns, num_sums), ACTIVATION)
    if GATED:
        y *= _plus_bias(gated, bias, lora_delta, rows, width + columns, num_sums)
    if residual is not None:
        y += tl.load(residual + at, wanted).to(tl.float32)
    tl.store(out + at, y, wanted)
