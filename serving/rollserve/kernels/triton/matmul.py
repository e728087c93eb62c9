"""The product with int8 weights, which are widened in registers and so read at half the cost."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])
def linear_int8(
    x,  # [num_rows, depth]
    levels,  # [width, GROUPS * GROUP], int8
    scales,  # [width, GROUPS]
    bias,
    out,  # [num_rows, width]
    num_rows,
    width,
    depth,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTHS: tl.constexpr,
):
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, GROUPS * GROUP, DEPTHS):
        k = start + tl.arange(0, DEPTHS)
        a = tl.load(
            x + rows * depth + k[None, :], (rows < num_rows) & (k[None, :] < depth), other=0
        )
        inside = (columns < width) & (k[:, None] < GROUPS * GROUP)
        level = tl.load(levels + columns * (GROUPS * GROUP) + k[:, None], inside, other=0)
        scale = tl.load(scales + columns * GROUPS + k[:, None] // GROUP, inside, other=0)
        weights = (level.to(tl.float32) * scale.to(tl.float32)).to(a.dtype)
        sums = tl.dot(a, weights, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + columns, columns < width).to(tl.float32)
    tl.store(out + rows * width + columns, sums, (rows < num_rows) & (columns < width))
