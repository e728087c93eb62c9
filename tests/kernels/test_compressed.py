"""Compressed bf16 weights must give the very bits that plain ones do."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollserve.kernels.base import Affine, on_tensors
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu.packing import pack_compressed
from tests.support.stepping import make_ops


@pytest.fixture(
    scope="module", params=[("avx2", False), ("avx512_bf16", False), ("avx512_bf16", True)], ids=str
)
def ops(request):
    name, mixed = request.param
    if name not in instruction_sets() or not make_ops(name).kernels.COMPRESSES_BF16:
        pytest.skip(f"this CPU has no {name}, or only its software model, which does not compress")
    return make_ops(name, threads=3, mixed=mixed)


def weights(width, depth):
    """Normal ones, and a few of any bits at all, which need escapes."""
    weight = (torch.randn(width, depth) / 50).bfloat16()
    strays = torch.randint(weight.numel(), (weight.numel() // 2000,))
    weight.view(torch.int16).view(-1)[strays] = torch.randint(-(2**15), 2**15, strays.shape).short()
    return weight


@given(
    st.integers(0, 26) | st.integers(90, 110),
    st.integers(1, 150),
    st.sampled_from([256, 288, 1024]),
    st.booleans(),
    st.integers(0, 999),
)
def test_products_and_lookups_are_bit_identical(ops, rows, width, depth, gated, seed):
    torch.manual_seed(seed)
    affine = Affine(weights(width, depth), torch.randn(width))
    arguments = (affine, "silu", Affine(weights(width, depth))) if gated else (affine,)
    compressed = ops.linear(*arguments)
    with mock.patch.object(ops.kernels, "COMPRESSES_BF16", False):
        plain = ops.linear(*arguments)
    given = torch.randn(rows, depth), torch.randn(rows, width)
    np.testing.assert_array_equal(*(on_tensors(ops, op)(*given) for op in (compressed, plain)))
    if not gated:
        found = ops.tensor(compressed.embed(torch.arange(width, dtype=torch.int32)))
        assert torch.equal(found.view(torch.int32), affine.weight.float().view(torch.int32))


@given(
    st.integers(0, 26) | st.integers(140, 160),
    st.sampled_from([256, 288, 1056]),
    st.sampled_from([256, 544]),
    st.sampled_from(["silu", "gelu_tanh"]),
    st.booleans(),
    st.integers(0, 999),
)
def test_an_mlp_gives_the_bits_of_its_two_layers(ops, rows, units, width, activation, gated, seed):
    torch.manual_seed(seed)
    up, gate, down = (
        Affine(weights(*shape).nan_to_num().clamp(-9, 9), torch.randn(shape[0]))
        for shape in [(units, width), (units, width), (width, units)]
    )
    for parts in ([gate, up] if gated else [up], [down]):  # or there would be nothing to fuse
        assert pack_compressed([part.weight for part in parts], ops.kernels, ops.arena) is not None
    up, down = ops.linear(up, activation, gate if gated else None), ops.linear(down)
    x, residual = (ops.rows(torch.randn(rows, width)) for _ in range(2))
    assert torch.equal(
        ops.tensor(ops.mlp(x, up, down, residual)), ops.tensor(down(up(x), residual))
    )


def test_trained_weights_shrink_by_nearly_a_quarter_and_arbitrary_bits_stay_as_they_are(ops):
    torch.manual_seed(0)
    weight = weights(160, 2048)
    assert pack_compressed([weight], ops.kernels, ops.arena).nbytes < 0.76 * weight.nbytes
    noise = torch.randint(-(2**15), 2**15, weight.shape).short().view(torch.bfloat16)
    assert pack_compressed([noise], ops.kernels, ops.arena) is None


def test_every_weight_of_a_group_may_need_an_escape(ops):
    torch.manual_seed(0)
    weight = weights(32, 2048)
    for first in (0, 4, 2044):  # neighbouring groups, and the last
        weight[:, first : first + 4] = torch.logspace(5, 30, 128).view(32, 4)
    assert pack_compressed([weight], ops.kernels, ops.arena) is not None
    found = ops.tensor(ops.linear(Affine(weight)).embed(torch.arange(32, dtype=torch.int32)))
    assert torch.equal(found.view(torch.int32), weight.float().view(torch.int32))


def test_a_panel_that_is_too_small_is_an_error(ops):
    count = 2 * ops.kernels.LANES * 256  # of the weights in a panel
    noise = np.random.default_rng(0).integers(256, size=(1, 2 * count), dtype=np.uint8)
    for size, problem in ((64, "kernel arguments"), (count * 3 // 2 + 64, "no room")):
        with pytest.raises(ValueError, match=problem):
            ops.kernels.compress(noise, np.zeros((1, size), np.uint8))
