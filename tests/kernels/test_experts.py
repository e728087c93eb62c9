"""The experts kernel, in each instruction set, against its reference op and against itself."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from rollserve.kernels.base import Affine, Routing, on_tensors
from rollserve.kernels.cpu import instruction_sets
from rollserve.proof.error import relative_error
from tests.support.stepping import make_ops

pytestmark = pytest.mark.parametrize("name", instruction_sets())


@pytest.fixture(scope="module", autouse=True)
def _fewer_threads_afterwards():
    yield
    for name in instruction_sets():
        make_ops(name)


def mixture(ops, routing, count, width=32, inner=32, activation="silu", bits=None, bias=None):
    """Returns the same random experts for any ops."""
    generator = torch.Generator().manual_seed(0)

    def affine(height, depth):
        weight = torch.randn(height, depth + 1, generator=generator) * 4 / depth**0.5
        return Affine(weight[:, 1:].bfloat16(), weight[:, 0])

    layers = [
        (
            ops.linear(affine(inner, width), activation, affine(inner, width), bits),
            ops.linear(affine(width, inner), bits=bits),
        )
        for _ in range(count)
    ]
    return on_tensors(ops, ops.experts(layers, routing, bias))


@st.composite
def routings(draw):
    """Draws a routing, and the number of experts."""
    num_groups, size = draw(st.integers(1, 4)), draw(st.integers(1, 5))
    top_groups = draw(st.integers(1, num_groups))
    assume(size > 1 or top_groups == num_groups)
    top_k = draw(st.integers(1, min(4, size * top_groups)))
    scoring, renormalise = draw(st.sampled_from(["softmax", "sigmoid"])), draw(st.booleans())
    return Routing(top_k, scoring, renormalise, 1.5, num_groups, top_groups), num_groups * size


@given(
    routing=routings(),
    rows=st.integers(0, 9) | st.integers(60, 130),
    sizes=st.tuples(st.integers(8, 130), st.integers(1, 130) | st.just(64)),
    activation=st.sampled_from(["silu", "swiglu_oai"]),
    bits=st.sampled_from([None, 8, 4]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    seed=st.integers(0, 2**16),
)
def test_experts(name, routing, rows, sizes, activation, bits, flags, seed):
    torch.manual_seed(seed)
    (routing, count), (biased, with_residual, mixed) = routing, flags
    options = (routing, count, *sizes, activation, bits, torch.randn(count) / 4 if biased else None)
    inputs = [torch.randn(rows, width) for width in (sizes[0], count, sizes[0])]
    inputs = inputs[: 2 + with_residual]
    together = mixture(make_ops(name, threads=3), *options)(*inputs)
    expected = mixture(make_ops("torch"), *options)(*inputs)
    assert together.shape == expected.shape
    if rows:
        assert relative_error(together.numpy(), expected.numpy()) < (2e-3 if bits else 1e-4)

    experts = mixture(make_ops(name, threads=3, mixed=mixed), *options)
    together = experts(*inputs)
    make_ops(name, threads=1)
    for row in range(0, rows, 7):
        assert torch.equal(experts(*(each[row : row + 1] for each in inputs))[0], together[row])


def test_more_rows_than_it_sorts_at_once(name):
    torch.manual_seed(0)
    inputs = torch.randn(2100, 32), torch.randn(2100, 4), torch.randn(2100, 32)
    ours, plain = (mixture(make_ops(each), Routing(2), 4)(*inputs) for each in (name, "torch"))
    assert relative_error(ours.numpy(), plain.numpy()) < 1e-4


def test_a_tie_goes_to_the_first_expert(name):
    experts, x = mixture(make_ops(name), Routing(1), 3), torch.ones(1, 32)
    tied, won = torch.tensor([[0.0, 1, 1]]), torch.tensor([[0.0, 2, 1]])
    assert torch.equal(experts(x, tied), experts(x, won))


@pytest.mark.parametrize("routing", [Routing(2), Routing(2, "sigmoid", True, 1, 4, 2)])
def test_nan_spoils_its_own_row_alone(name, routing):
    torch.manual_seed(0)
    experts, x, logits = mixture(make_ops(name), routing, 8), torch.randn(5, 32), torch.randn(5, 8)
    expected = experts(x, logits)
    logits[1], x[3, 0] = torch.nan, torch.nan
    spoilt = experts(x, logits)
    assert spoilt[1::2].isnan().all()
    assert torch.equal(spoilt[::2], expected[::2])


def test_one_token_has_work_for_64_threads(name):
    """With Qwen3-30B-A3B's sizes."""
    ops = make_ops(name, 64)
    up, down = (
        Affine(torch.ones(*shape, dtype=torch.bfloat16)) for shape in [(768, 2048), (2048, 768)]
    )
    experts = ops.experts([(ops.linear(up, "silu", up), ops.linear(down))] * 128, Routing(8))
    ops.kernels.count_jobs(True)
    on_tensors(ops, experts)(torch.ones(1, 2048), torch.ones(1, 128))
    _, *products, _ = ops.kernels.count_jobs(False)
    assert products == [256, 256]


def test_wrong_arguments_are_refused(name):
    ops = make_ops(name)
    for routing in (Routing(0), Routing(5), Routing(1, num_groups=3), Routing(1, num_groups=4)):
        with pytest.raises(ValueError, match="must satisfy"):
            mixture(ops, routing, 4)
    for shapes in ([(2, 31), (2, 4)], [(2, 32), (2, 5)], [(2, 32), (1, 4)]):
        with pytest.raises(ValueError, match="must satisfy"):
            mixture(ops, Routing(2), 4)(*map(torch.ones, shapes))
