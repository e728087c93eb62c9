"""The recurrent kernel and the small ops on rows, in each instruction set, against their twins."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollserve.kernels.base import Affine, RecurrentParams, StateSpan, on_tensors
from rollserve.kernels.cpu import instruction_sets
from tests.support.stepping import make_ops

pytestmark = pytest.mark.parametrize("name", instruction_sets())


def random_layer(is_delta=True, key_heads=1, key_dim=4, group=1, head_dim=4, taps=4):
    """Returns its parameters, and the width of its inputs."""
    heads = key_heads * group
    channels = 2 * key_heads * key_dim + heads * head_dim
    conv = Affine(torch.randn(channels, taps) / taps, None if is_delta else torch.randn(channels))
    vectors = (
        torch.rand(heads),
        torch.randn(heads),
        torch.randn(heads),
        torch.randn(heads * head_dim),
    )
    params = RecurrentParams(is_delta, key_heads, key_dim, heads, head_dim, conv, *vectors, 0.01)
    return params, channels + (1 + is_delta) * heads + heads * head_dim


def stepper(name, params, threads=3):
    ops = make_ops(name, threads)
    op = ops.recurrent(params)
    op.allocate(4)
    return lambda x, *spans: ops.tensor(op(ops.rows(x), StateSpan.table(spans))).clone()


@given(
    sizes=st.tuples(
        st.booleans(),
        st.integers(1, 3),
        st.integers(1, 40),
        st.integers(1, 3),
        st.integers(1, 80),
        st.integers(1, 5),
    ),
    cut=st.integers(1, 9),
    seed=st.integers(0, 2**16),
)
def test_chunks_snapshots_and_drafts_give_what_one_span_does(name, sizes, cut, seed):
    torch.manual_seed(seed)
    params, width = random_layer(*sizes)
    x, wrong, whole = torch.randn(20, width), torch.randn(3, width), StateSpan(0, 20, 0, -1, 0, 20)
    expected = stepper(name, params, threads=1)(x, whole)
    torch.testing.assert_close(expected, stepper("torch", params)(x, whole), rtol=1e-4, atol=1e-4)

    for each in (name, "torch"):
        step = stepper(each, params)
        # The second span goes on from the snapshot that the first takes.
        first = step(
            torch.cat([x[cut:12], x[:10]]),
            StateSpan(12 - cut, 10, 3, -1, 0, 10, (cut, 1, 0, 0)),
            StateSpan(0, 12 - cut, 2, 1, 0, 12 - cut),
        )
        drafted = step(torch.cat([x[12:15], wrong]), StateSpan(0, 6, 2, 2, 0, 1))[:3]
        uncommitted = step(x[15:17], StateSpan(0, 2, 2, 2, 2, 0))
        last = step(x[17:], StateSpan(0, 3, 2, 2, 4, 3))
        pieces = [first[12 - cut : 12], first[: 12 - cut], drafted, uncommitted, last]
        slack = 0 if each == name else 1e-4
        torch.testing.assert_close(torch.cat(pieces), expected, rtol=slack, atol=slack)


def test_nan_stays_in_its_sequence_and_not_in_its_slot(name):
    torch.manual_seed(0)
    params, width = random_layer()
    step, x = stepper(name, params), torch.randn(5, width)
    spans = StateSpan(0, 5, 0, -1, 0, 5), StateSpan(5, 5, 1, -1, 0, 5)
    spoilt, sound = step(torch.cat([x * torch.nan, x]), *spans).chunk(2)
    assert spoilt.isnan().all()
    assert sound.isfinite().all()
    assert torch.equal(step(x, spans[0]), sound)


@pytest.mark.parametrize(
    "span",
    [
        StateSpan(1, 17, 0, -1, 0, 17),
        StateSpan(0, 16, 0, -1, 0, 16),
        StateSpan(0, 17, 4, -1, 0, 17),
        StateSpan(0, 17, 0, 4, 0, 17),
        StateSpan(0, 17, 0, 0, 17, 17),
        StateSpan(0, 17, 0, 0, 0, 0),
        StateSpan(0, 17, 0, -1, 1, 17),
        StateSpan(0, 17, 0, -1, 0, 17, (18, 1, 0, 0)),
        StateSpan(0, 17, 0, -1, 0, 17, (0, 0, 3, -1)),
    ],
)
def test_a_span_that_would_stray_is_refused(name, span):
    params, width = random_layer()
    with pytest.raises(ValueError, match="must satisfy"):
        stepper(name, params)(torch.ones(17, width), span)


@given(
    sizes=st.tuples(st.integers(0, 9), st.integers(1, 4), st.integers(1, 70), st.integers(1, 70))
)
def test_the_ops_on_rows(name, sizes):
    torch.manual_seed(0)
    rows, blocks, width, depth = sizes
    weights, x = torch.randn(blocks, width, depth), torch.randn(rows, blocks * depth)
    factors = torch.randn(rows, 1), torch.randn_like(x)

    def results(ops):
        yield on_tensors(ops, ops.block_diagonal(weights))(x)
        yield on_tensors(ops, ops.multiply)(x, factors[0])
        yield on_tensors(ops, ops.multiply)(x, factors[1], x)
        yield on_tensors(ops, ops.multiply)(x, torch.full((1, 1), 3.0))
        yield on_tensors(ops, ops.columns)(x, depth // 2, depth)
        yield on_tensors(ops, lambda *parts: ops.concatenate(parts))(x, *factors)

    for ours, plain in zip(results(make_ops(name, 3)), results(make_ops("torch")), strict=True):
        torch.testing.assert_close(ours, plain, rtol=2e-5, atol=2e-5)
