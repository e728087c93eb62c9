"""The kernels in mixed precision, in each instruction set here that has it."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve.kernels.base import Affine, AttentionParams, Batch, Span, on_tensors
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.quantize import group_size
from rollserve.kernels.quantized_matrix import rotate
from tests.kernels.test_ops import (
    CPU,
    PLAIN,
    SEEDS,
    Eager,
    attend_in_chunks,
    attention_specs,
    close,
    random_affine,
)
from tests.support.stepping import make_ops, mixed_kernels

ROWS = st.integers(0, 40) | st.integers(90, 110)
ON_BF16 = pytest.mark.parametrize("name", mixed_kernels())
ON_BYTES = pytest.mark.parametrize(
    ("name", "bits"), [(name, bits) for bits in (8, 4) for name in mixed_kernels(bits)]
)


def mixed(name, threads=3):
    return Eager(make_ops(name, threads, mixed=True))


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_same_in_any_batch(linear, x, together):
    for start, count in [(0, 1), (1, 2), (3, 5), (2, 17)]:
        assert torch.equal(linear(x[start : start + count]), together[start : start + count])


@ON_BF16
@given(
    rows=ROWS, width=st.integers(1, 100), depth=st.integers(1, 600), gated=st.booleans(), seed=SEEDS
)
def test_a_bf16_product_is_that_of_the_rounded_activations(name, rows, width, depth, gated, seed):
    torch.manual_seed(seed)
    gate = random_affine(width, depth, torch.bfloat16, True) if gated else None
    arguments = (random_affine(width, depth, torch.bfloat16, True), "silu", gate)
    x, linear = torch.randn(rows, depth), mixed(name).linear(*arguments)
    close(together := linear(x), PLAIN.linear(*arguments)(x.bfloat16().float()))
    assert_same_in_any_batch(linear, x, together)


def rounded_to_bytes(x, bits):
    """Returns what the kernel multiplies by: the nearest multiples of each group's scale."""
    groups = rotate(x).double().unflatten(1, (-1, group_size(x.shape[1], bits)))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return rotate(((groups / scales).round() * scales).flatten(1).float()) / 64


@ON_BYTES
@given(rows=ROWS, width=st.integers(20, 100), slabs=st.integers(1, 22), seed=SEEDS)
def test_an_integer_product_is_that_of_the_rounded_activations(
    name, bits, rows, width, slabs, seed
):
    torch.manual_seed(seed)
    affine, x = (
        random_affine(width, 64 * slabs, torch.bfloat16, True),
        torch.randn(rows, 64 * slabs),
    )
    linear = mixed(name).linear(affine, bits=bits)
    together, expected = linear(x), PLAIN.linear(affine, bits=bits)(rounded_to_bytes(x, bits))
    # A value that is halfway between two levels may go either way, so a few rows are further off.
    assert ((together - expected).abs().amax(1) > 2e-5).sum() <= 1 + rows // 10
    torch.testing.assert_close(together, expected, rtol=0, atol=0.02)
    assert_same_in_any_batch(linear, x, together)


@ON_BYTES
@pytest.mark.parametrize("depth", [1, 45, 100, 704])
def test_ragged_depths_and_extreme_rows(name, bits, depth):
    torch.manual_seed(0)
    affine = Affine(torch.randn(70, depth).sign())  # the largest levels, which overflow soonest
    x = torch.randn(9, depth) * torch.tensor([1e-15, 1, 1e15] * 3)[:, None]
    x[6], x[7, 0], x[8, -1] = affine.weight[0], torch.nan, torch.inf
    actual, expected = mixed(name).linear(affine, bits=bits)(x), PLAIN.linear(affine, bits=bits)(x)
    assert max(map(distance, actual[:7], expected[:7])) < 0.015
    assert actual[7:].isnan().all()


@ON_BF16
@settings(max_examples=30)
@given(
    spec=attention_specs(),
    lengths=st.lists(st.integers(1, 40) | st.integers(240, 300), min_size=1, max_size=2),
    seed=SEEDS,
)
def test_attention(name, spec, lengths, seed):
    width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
    sequences, rng = [torch.randn(length, width) for length in lengths], random.Random(seed)
    actual = attend_in_chunks(mixed(name), spec, sequences, rng, 200)
    assert distance(actual, attend_in_chunks(PLAIN, spec, sequences, rng, 60)) < 0.008
    for threads, largest_chunk in [(8, 2), (1, 23)]:
        again = attend_in_chunks(mixed(name, threads), spec, sequences, rng, largest_chunk)
        assert torch.equal(again, actual)


@ON_BF16
def test_the_cache_is_half_the_size_and_a_nan_reaches_only_later_tokens(name):
    spec, qkv = AttentionParams(1, 1, 16, 1.0), torch.randn(5, 48)
    full, half = (
        make_ops(name, mixed=is_on).attention(spec).bytes_per_block for is_on in (False, True)
    )
    assert full == 2 * half
    attention = mixed(name).attention(spec)
    attention.allocate(1)
    qkv[3, -1] = torch.nan  # in a value, which shares its word with the token before
    out = attention(qkv, Batch.of([Span(0, 5, [0])], CPU))
    assert out.isnan().any(1).tolist() == [False, False, False, True, True]


@pytest.mark.parametrize("name", mixed_kernels(8))
@pytest.mark.parametrize("gated", [False, True])
def test_a_row_with_a_massive_value_keeps_16_bits_and_changes_no_other(name, gated):
    torch.manual_seed(0)
    ops, affine = make_ops(name, mixed=True), Affine(torch.randn(50, 1024) / 32)
    op = on_tensors(ops, ops.linear(affine, *(("silu", affine) if gated else ()), bits=8))
    x, others = torch.randn(30, 1024), (torch.randn(30, 50), torch.randn(30, 50 * (1 + gated)))
    ordinary, massive = op(x, *others), torch.arange(30) % 13 == 3
    x[massive, 700] = 5000
    mixed = op(x, *others)
    ops.mixed_precision = False
    full = op(x, *others)
    assert torch.equal(mixed[massive], full[massive])
    assert torch.equal(mixed[~massive], ordinary[~massive])
    assert not torch.equal(mixed[~massive], full[~massive])


@pytest.mark.parametrize("name", instruction_sets())
@pytest.mark.parametrize("group", [1, 3, 4])
def test_sequences_that_read_a_prefix_together_get_what_each_would_alone(name, group):
    torch.manual_seed(0)
    ops, kv_heads, trunk = mixed(name, 1), 6, list(range(40))
    slopes = torch.rand(kv_heads * group) / 100
    attention = ops.attention(AttentionParams(kv_heads * group, kv_heads, 32, 0.2, None, slopes))
    attention.allocate(70)
    width = kv_heads * (group + 2) * 32

    def run(spans, qkv=None):
        qkv = torch.randn(sum(s.end - s.start for s in spans), width) if qkv is None else qkv
        return attention(qkv.clone(), Batch.of(spans, CPU))

    run([Span(0, 640, trunk)])
    # Two whole segments, then one, then none; and a prompt's chunk in between.
    spans, blocks_shared = [], [33, 32, 20, 40, 16, 17, 15]
    for index, shared in enumerate(blocks_shared):
        tokens = 2 if index == 3 else 1
        blocks, start = [*trunk[:shared], 40 + 2 * index, 41 + 2 * index], 16 * shared
        run([Span(start, start + 1 + 3 * index, blocks)])
        spans.append(Span(start + 1 + 3 * index, start + 1 + 3 * index + tokens, blocks))
    qkv = torch.randn(8, width)
    rows = qkv.split([span.end - span.start for span in spans])
    alone = torch.cat([run([span], own) for span, own in zip(spans, rows, strict=True)])
    assert torch.equal(run(spans, qkv), alone)
