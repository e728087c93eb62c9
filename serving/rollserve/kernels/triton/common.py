"""Functions that several kernels use."""

import triton
import triton.language as tl


@triton.jit
def tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def activation(x, KIND: tl.constexpr):
    if KIND == "silu":
        x *= tl.sigmoid(x)
    elif KIND == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        x *= tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    elif KIND == "relu":
        x = tl.where(x < 0, 0, x)
    return x
