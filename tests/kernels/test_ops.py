"""Each C++ kernel, in each instruction set that this CPU runs, against its reference op."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve.kernels.base import (
    BLOCK_SIZE,
    Affine,
    AttentionParams,
    Batch,
    NormParams,
    Rotary,
    Span,
    on_tensors,
)
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu import ops as cpu_ops
from rollserve.kernels.quantize import quantize
from tests.support.stepping import make_ops

PLAIN = make_ops("torch")
CPU = torch.device("cpu")
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "relu"]
SEEDS = st.integers(0, 2**16)


class Eager:
    """An op set whose ops take and give tensors."""

    def __init__(self, ops):
        self.queued = ops

    def linear(self, *arguments, **keywords):
        op = self.queued.linear(*arguments, **keywords)
        call = on_tensors(self.queued, op)
        call.embed = on_tensors(self.queued, op.embed)
        return call

    def norm(self, spec):
        return on_tensors(self.queued, self.queued.norm(spec))

    def attention(self, spec):
        op = self.queued.attention(spec)
        call = on_tensors(self.queued, op)
        call.allocate = op.allocate
        return call


@pytest.fixture(params=instruction_sets(), scope="module")
def ops(request):
    return Eager(make_ops(request.param, threads=3))


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-5)


def random_affine(width, depth, dtype, bias):
    weight = (torch.randn(width, depth) / depth**0.5).to(dtype)
    return Affine(weight, torch.randn(width).to(dtype) if bias else None)


def test_the_kernels_were_built():
    assert "baseline" in instruction_sets(), "install a C++ compiler, then `make clean install`"


@given(
    shape=st.tuples(
        st.integers(0, 14) | st.integers(90, 210), st.integers(1, 300), st.integers(1, 130)
    ),
    dtype=DTYPES,
    activation=st.sampled_from([None, *ACTIVATIONS]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    seed=SEEDS,
)
def test_linear(ops, shape, dtype, activation, flags, seed):
    torch.manual_seed(seed)
    (rows, width, depth), (bias, gated, with_residual, shifted) = shape, flags
    gate = random_affine(width, depth, dtype, bias) if gated else None
    arguments = (random_affine(width, depth, dtype, bias), activation, gate)
    x, residual = torch.randn(rows, depth), torch.randn(rows, width) if with_residual else None
    linear = ops.linear(*arguments)
    given = (x, residual, torch.randn(rows, width * (1 + gated)) if shifted else None)
    together = linear(*given)
    close(together, PLAIN.linear(*arguments)(*given))
    for row in range(0, rows, 7):
        alone = linear(*(None if part is None else part[row : row + 1] for part in given))
        assert torch.equal(alone[0], together[row])


@given(
    shape=st.tuples(
        st.integers(0, 14) | st.integers(90, 110), st.integers(1, 200), st.integers(1, 130)
    ),
    bits=st.integers(4, 8),
    gated=st.booleans(),
    seed=SEEDS,
)
def test_quantised_linear(ops, shape, bits, gated, seed):
    torch.manual_seed(seed)
    rows, width, depth = shape
    gate = random_affine(width, depth, torch.bfloat16, False) if gated else None
    arguments = (random_affine(width, depth, torch.bfloat16, True), "relu", gate, bits)
    x, residual = torch.randn(rows, depth), torch.randn(rows, width)
    linear, reference = ops.linear(*arguments), PLAIN.linear(*arguments)
    together = linear(x, residual)
    # Rounding to 16 bits moves an output of unit variance by 0.00002 RMS, and a gate adds its own.
    torch.testing.assert_close(together, reference(x, residual), rtol=2e-4, atol=5e-4)
    for row in range(0, rows, 7):
        assert torch.equal(linear(x[row : row + 1], residual[row : row + 1])[0], together[row])
    if not gated:
        ids = torch.randint(width, (9,)).int()
        close(linear.embed(ids), reference.embed(ids))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_linear_rounds_each_row_by_its_own_scale(ops, bits):
    torch.manual_seed(0)
    affine = random_affine(2500, 100, torch.float32, False)  # enough to be packed in batches
    affine.weight[7] = 0
    x = torch.randn(6, 100) * torch.tensor([0, 1e-20, 1, 1e20, 1, 1])[:, None]
    x[4, 99], x[5, 0] = torch.nan, torch.inf
    actual, reference = ops.linear(affine, bits=bits)(x), PLAIN.linear(affine, bits=bits)
    errors = (actual - reference(x))[:4].double().norm(dim=1)
    assert (errors <= 4e-5 * reference(x)[:4].double().norm(dim=1)).all()
    assert actual[4:].isnan().all()


@pytest.mark.parametrize(("bits", "limit"), [(8, 0.0072), (6, 0.019), (5, 0.0375), (4, 0.074)])
def test_quantising_loses_no_more_than_it_should(bits, limit):
    """For normal weights in 4 bits, scaling by each group's largest alone would lose 0.086."""
    weight = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    assert (quantize(weight, bits).dequantize() - weight).norm() / weight.norm() < limit


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_hold_at_the_extremes(ops, activation):
    extremes = torch.tensor([-1e30, -1e4, -88.5, 88.5, 1e4, 1e30, 0, torch.nan])
    x = torch.cat([torch.linspace(-30, 30, 2001), extremes])[:, None]
    arguments = (Affine(torch.ones(1, 1)), activation)
    actual, expected = ops.linear(*arguments)(x), PLAIN.linear(*arguments)(x)
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=2e-6, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_widens_exactly(ops, dtype):
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 64)
    rows = ops.linear(Affine(table)).embed(torch.arange(len(table), dtype=torch.int32))
    torch.testing.assert_close(rows, table.float(), rtol=0, atol=0, equal_nan=True)


@given(width=st.integers(1, 200), depth=st.integers(1, 70), dtype=DTYPES, seed=SEEDS)
def test_embed(ops, width, depth, dtype, seed):
    torch.manual_seed(seed)
    table, ids = random_affine(width, depth, dtype, False), torch.randint(width, (9,)).int()
    assert torch.equal(ops.linear(table).embed(ids), PLAIN.linear(table).embed(ids))


@given(st.integers(0, 70), st.integers(3, 600), st.booleans(), st.booleans(), SEEDS)
def test_norm(ops, rows, width, centre, bias, seed):
    torch.manual_seed(seed)
    spec = NormParams(
        Affine(torch.randn(width), torch.randn(width) if bias else None), 1e-3, centre
    )
    x = torch.randn(rows, width) * 3 + 1
    for residual in (None, torch.randn(rows, width)):
        close(ops.norm(spec)(x, residual), PLAIN.norm(spec)(x, residual))


@st.composite
def attention_specs(draw):
    torch.manual_seed(draw(SEEDS))
    kv_heads, head_dim = draw(st.integers(1, 3)), draw(st.sampled_from([2, 7, 20, 64, 80, 136]))
    heads = kv_heads * draw(st.sampled_from([1, 2, 3, 7, 8, 12, 13]))
    angles = torch.randn(300, draw(st.integers(1, head_dim // 2))) * 3
    rotary = Rotary(torch.stack([angles.cos(), angles.sin()], 1), draw(st.booleans()))

    def norm(count):
        width = draw(st.sampled_from([None, head_dim, count * head_dim]))
        return width and NormParams(Affine(torch.rand(width), torch.rand(width)), 0.1, count > 2)

    return AttentionParams(
        heads,
        kv_heads,
        head_dim,
        scale=head_dim**-0.5,
        rotary=draw(st.sampled_from([None, rotary])),
        alibi_slopes=torch.rand(heads) if draw(st.booleans()) else None,
        alibi_in_bf16=draw(st.booleans()),
        window=draw(st.none() | st.integers(1, 70) | st.integers(120, 200)),
        softcap=draw(st.sampled_from([None, 2.0, 50.0])),
        clip=draw(st.sampled_from([None, 1.5])),
        query_norm=norm(heads),
        key_norm=norm(kv_heads),
    )


def attend_in_chunks(ops, spec, sequences, rng, largest_chunk):
    """Each sequence's outputs, from scattered blocks of a cache that is otherwise full of NaN."""
    per_sequence = -(-max(map(len, sequences)) // BLOCK_SIZE)
    blocks = list(range(per_sequence * len(sequences)))
    attention = ops.attention(spec)
    attention.allocate(len(blocks))
    poison = Batch.of([Span(0, BLOCK_SIZE, [block]) for block in blocks], CPU)
    attention(torch.full((len(blocks) * BLOCK_SIZE, sequences[0].shape[1]), torch.nan), poison)

    rng.shuffle(blocks)
    done, outputs = [0] * len(sequences), [[] for _ in sequences]
    while live := [i for i, sequence in enumerate(sequences) if done[i] < len(sequence)]:
        ends = {i: min(len(sequences[i]), done[i] + rng.randint(1, largest_chunk)) for i in live}
        spans = [Span(done[i], ends[i], blocks[i :: len(sequences)]) for i in live]
        qkv = torch.cat([sequences[i][done[i] : ends[i]] for i in live])
        rows = attention(qkv, Batch.of(spans, CPU)).split([s.end - s.start for s in spans])
        for i, chunk in zip(live, rows, strict=True):
            outputs[i].append(chunk)
            done[i] = ends[i]
    return torch.cat([chunk for chunks in outputs for chunk in chunks])


@settings(max_examples=60)
@given(
    attention_specs(),
    st.lists(st.integers(1, 40) | st.integers(240, 300), min_size=1, max_size=3),
    SEEDS,
)
def test_attention(ops, spec, lengths, seed):
    width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
    sequences, rng = [torch.randn(length, width) for length in lengths], random.Random(seed)
    actual = attend_in_chunks(ops, spec, sequences, rng, 200)
    close(actual, attend_in_chunks(PLAIN, spec, sequences, rng, 60))
    for largest_chunk in (1, 23):
        assert torch.equal(attend_in_chunks(ops, spec, sequences, rng, largest_chunk), actual)


def test_a_later_nan_does_not_reach_earlier_tokens(ops):
    attention = ops.attention(AttentionParams(1, 1, 8, 1.0))
    attention.allocate(1)
    qkv = torch.randn(4, 24)
    qkv[3] = torch.nan
    out = attention(qkv, Batch.of([Span(0, 4, [0])], CPU))
    assert out.isnan().any(1).tolist() == [False, False, False, True]


@given(st.lists(st.tuples(st.sampled_from("lnsrf"), SEEDS), max_size=40))
def test_queued_ops_give_what_they_would_one_at_a_time(ops, program):
    """Whatever is dropped or read on the way, no buffer is reused while a kernel still needs it."""
    torch.manual_seed(0)
    affine, spec = (
        random_affine(8, 8, torch.float32, True),
        NormParams(Affine(torch.ones(8)), 1, False),
    )

    def run(queued, after):
        live, read = [queued.rows(torch.eye(4, 8) + i) for i in range(3)], []
        for action, seed in program:
            to, x, residual = random.Random(seed).choices(range(3), k=3)
            if action == "l":  # the op too is dropped before it has run
                live[to] = after(queued.linear(affine)(live[x], live[residual]))
            elif action == "n":
                live[to] = after(queued.norm(spec)(live[x], live[residual]))
            elif action == "s":
                live[to] = after(queued.select(live[x], torch.tensor([3, 0, 0, 1]).int()))
            elif action == "f":
                live[to] = queued.rows(torch.full((4, 8), seed / 1e4))
            else:
                read.append(queued.tensor(live[x]))
        return torch.stack([*read, *map(queued.tensor, live)])

    queued = ops.queued
    assert torch.equal(
        run(queued, lambda x: x), run(queued, lambda x: queued.rows(queued.tensor(x)))
    )


def test_large_activations_are_not_reused_while_anything_holds_them(ops):
    queued, rng, held = ops.queued, random.Random(0), {}
    for value in range(40):  # of 0.5 to 6 MiB, most of which come from a pool
        rows = queued.rows(torch.full((rng.randint(128, 1536), 1024), float(value)))
        held[value] = queued.tensor(queued.multiply(rows, queued.rows(torch.ones(1, 1024))))
        if len(held) > 4:
            del held[rng.choice(list(held))]
        assert all((tensor == its_value).all() for its_value, tensor in held.items())


def test_indices_out_of_range_are_errors_and_not_stray_accesses(ops):
    table = ops.linear(Affine(torch.randn(5, 4)))
    attention = ops.attention(AttentionParams(1, 1, 8, 1.0))
    attention.allocate(2)
    for mistake in (
        lambda: table.embed(torch.tensor([5], dtype=torch.int32)),
        lambda: table.embed(torch.tensor([-1], dtype=torch.int32)),
        lambda: ops.queued.select(ops.queued.rows(torch.ones(2, 2)), torch.tensor([2]).int()),
        lambda: table(torch.randn(2, 3)),
        lambda: table(torch.randn(2, 4), torch.randn(1, 5)),
        lambda: attention(torch.randn(1, 24), Batch.of([Span(0, 1, [2])], CPU)),
        lambda: attention(torch.randn(1, 24), Batch.of([Span(16, 17, [9, 0])], CPU)),
    ):
        with pytest.raises(ValueError, match="kernel arguments"):
            mistake()


def test_an_activation_that_the_kernels_lack_is_an_error_and_not_another_one(ops, monkeypatch):
    monkeypatch.setattr(cpu_ops, "_ACTIVATIONS", (*cpu_ops._ACTIVATIONS, "mish"))
    with pytest.raises(ValueError, match="kernel arguments"):
        ops.linear(Affine(torch.randn(5, 4)), "mish")(torch.randn(2, 4))


@pytest.mark.parametrize("length", [40, 200])
def test_blocks_behind_the_window_may_hold_anything(ops, length):
    qkv, table = torch.randn(length + 3, 24), list(range(1, 14))
    for each in (ops, PLAIN):
        attention = each.attention(AttentionParams(1, 1, 8, 1.0, window=9))
        attention.allocate(14)
        attention(torch.full((16, 24), torch.nan), Batch.of([Span(0, 16, [0])], CPU))
        attention(qkv[:length].clone(), Batch.of([Span(0, length, table)], CPU))
        num_released = (length - 8) // 16
        kept, released = (
            attention(qkv[length:].clone(), Batch.of([Span(length, length + 3, blocks)], CPU))
            for blocks in (table, [0] * num_released + table[num_released:])
        )
        assert torch.equal(released, kept)


@pytest.mark.parametrize("softcap", [None, 30.0])
def test_scaling_logits(ops, softcap):
    logits = 200 * torch.randn(3, 9001, generator=torch.Generator().manual_seed(0))
    expected = softcap * torch.tanh(logits / 8 / softcap) if softcap else logits / 8
    for each in (ops, PLAIN):
        scaled = logits.clone()
        getattr(each, "queued", each).scale_logits(scaled, 1 / 8, softcap)
        torch.testing.assert_close(scaled, expected, atol=1e-5, rtol=0)
