"""The linear kernel on every form of quantised matrix, against that matrix dequantised."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollserve.kernels.base import QuantizedAffine, on_tensors
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.quantized_matrix import FP8, Factor, QuantizedMatrix
from tests.kernels.test_ops import SEEDS
from tests.support.stepping import make_ops

FACTOR_TYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int8, FP8, torch.uint8]
KINDS = [*range(2, 9), "integer table", "float table", "fp8"]


def random_factor(shape, span, dtype):
    shape = shape[0], -(-shape[1] // span)
    if dtype.is_floating_point:
        return Factor(torch.randn(shape).to(dtype), span)
    return Factor(
        torch.randint(*((-4, 5) if dtype.is_signed else (126, 130)), shape).to(dtype), span
    )


def random_codes(shape, kind):
    bits = kind if isinstance(kind, int) else 8 if kind == "fp8" else 4
    codes = torch.randint(1 << bits, shape, dtype=torch.uint8)
    if kind == "fp8":
        return {"codes": codes.masked_fill(codes & 127 == 127, 0).view(FP8), "bits": 8}
    if isinstance(kind, int):
        return {"codes": codes, "bits": bits, "zero": 1 << (bits - 1)}
    table = torch.randint(-128, 128, (16,)) if kind == "integer table" else torch.randn(16)
    return {"codes": codes, "bits": 4, "table": tuple(table.tolist())}


@st.composite
def matrices(draw):
    torch.manual_seed(draw(SEEDS))
    shape = draw(st.integers(1, 70)), draw(st.integers(1, 40) | st.integers(250, 700))
    span, kind = draw(st.sampled_from([16, 32, 48, 128, 1 << 30])), draw(st.sampled_from(KINDS))

    def factors():
        spans = [span, 256][: draw(st.integers(1, 2)) if 256 % span == 0 else 1]
        return tuple(random_factor(shape, n, draw(st.sampled_from(FACTOR_TYPES))) for n in spans)

    matrix = QuantizedMatrix(num_inputs=shape[1], scales=factors(), **random_codes(shape, kind))
    if matrix.has_integer_levels and draw(st.booleans()):
        matrix = replace(matrix, offsets=factors())
    return replace(matrix, inputs=torch.randperm(shape[1])) if draw(st.booleans()) else matrix


@pytest.mark.parametrize("name", instruction_sets())
@given(
    matrix=matrices(),
    rows=st.integers(0, 14) | st.integers(30, 40),
    gated=st.booleans(),
    mixed=st.booleans(),
)
def test_a_product_is_near_the_exact_one_and_the_same_in_any_batch(
    name, matrix, rows, gated, mixed
):
    ops, weight = make_ops(name, 3, mixed), matrix.dequantize().double()
    gate = QuantizedAffine(matrix) if gated else None
    linear = on_tensors(ops, ops.linear(QuantizedAffine(matrix), "relu" if gated else None, gate))
    x = torch.randn(rows, matrix.num_inputs)
    together, expected = linear(x), x.double() @ weight.t()
    # An activation moves by at most half a step, of 127 or of 32,767, or by bf16's rounding.
    bound = x.abs().amax(1, keepdim=True) * weight.abs().sum(1) / (254 if mixed else 30_000)
    if gated:
        expected, bound = expected.relu() * expected, bound * (2 * expected.abs() + bound)
    assert ((together - expected).abs() <= bound + 1e-3).all()
    for start, count in [(0, 1), (1, 2), (3, 5), (2, 17)]:
        assert torch.equal(linear(x[start : start + count]), together[start : start + count])


@pytest.mark.parametrize("name", instruction_sets())
@given(matrix=matrices())
def test_the_kernel_holds_exactly_the_stored_weights(name, matrix):
    ops = make_ops(name)
    rows = ops.linear(QuantizedAffine(matrix)).embed(torch.arange(len(matrix)).int())
    assert torch.equal(ops.tensor(rows), matrix.dequantize())


@pytest.mark.parametrize("name", instruction_sets())
@pytest.mark.parametrize("mixed", [False, True])
def test_every_fp8_code_and_every_power_of_two_is_exact(name, mixed):
    every = torch.arange(255).repeat_interleave(16).view(-1, 16).to(torch.uint8)
    ops, ones = make_ops(name, mixed=mixed), torch.full_like(every, 0x38).view(FP8)
    numbers = every.masked_fill(every == 127, 0).view(FP8)
    for codes, scales in [(numbers, ones), (ones, numbers), (ones, every)]:
        matrix = QuantizedMatrix(codes, 16, 8, (Factor(scales[:, :1], 16),))
        linear = on_tensors(ops, ops.linear(QuantizedAffine(matrix)))
        assert torch.equal(linear(torch.eye(16)).t(), matrix.dequantize())


@given(matrix=matrices(), data=st.data())
def test_any_run_of_inputs_can_be_selected_again_and_again(matrix, data):
    expected, ops = matrix.dequantize(), make_ops()
    for _ in range(2):
        start = data.draw(st.integers(0, matrix.num_inputs - 1))
        stop = data.draw(st.integers(start + 1, matrix.num_inputs))
        matrix, expected = matrix.select_inputs(range(start, stop)), expected[:, start:stop]
        assert torch.equal(matrix.dequantize(), expected)
        rows = ops.linear(QuantizedAffine(matrix)).embed(torch.arange(len(matrix)).int())
        assert torch.equal(ops.tensor(rows), expected)
