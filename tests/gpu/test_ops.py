"""Each Triton kernel against its reference in plain torch, in fp32 on the CPU."""

from dataclasses import replace

import pytest
import torch

from rollserve.kernels.base import Affine, AttentionParams, Batch, NormParams, Rotary, Span
from rollserve.kernels.torch_ops import TorchOps
from rollserve.kernels.triton.card import Card
from rollserve.kernels.triton.ops import TritonOps
from tests.gpu.conftest import DEVICE, ON_GPU

PLAIN = TorchOps(torch.device("cpu"))
# The interpreter's products in bf16 are garbage. Each limit is a few roundings of an output near 4.
LIMITS = {torch.float32: 3e-5, torch.float16: 1e-2}
if ON_GPU and torch.cuda.is_bf16_supported(False):
    LIMITS[torch.bfloat16] = 8e-2


@pytest.fixture(params=[*LIMITS, *(["an A10G's tiles"] if ON_GPU else [])], ids=str)
def ops(request, monkeypatch):
    torch.manual_seed(0)
    if request.param in LIMITS:
        return TritonOps(DEVICE, request.param)
    if Card.of(DEVICE).capability < 80:
        pytest.skip("this card has less shared memory")
    monkeypatch.setattr(Card, "of", lambda device: Card(86, 80, 99 << 10))
    return TritonOps(DEVICE, torch.float16)


def draw(ops, *shape, spread=1.0):
    """Values that the type holds exactly."""
    return (spread * torch.randn(shape)).to(ops.dtype).float()


def assert_same(ops, ours, reference, *tensors):
    placed = [t if t is None else t.to(DEVICE, ops.dtype, copy=True) for t in tensors]
    limit = LIMITS[ops.dtype]
    torch.testing.assert_close(
        ours(*placed).float().cpu(), reference(*tensors), rtol=limit, atol=limit
    )


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    ("rows", "activation", "gated", "biased"),
    [
        (1, None, False, False),
        (70, "silu", True, False),
        (3, "gelu", False, True),
        (17, "gelu_tanh", True, True),
        (2, "relu", False, True),
        (0, "silu", True, False),
    ],
)
def test_linear(ops, bits, rows, activation, gated, biased):
    def affine():
        return Affine(draw(ops, 75, 150, spread=0.08), draw(ops, 75) if biased else None)

    arguments = (affine(), activation, affine() if gated else None, bits)
    ours, reference = ops.linear(*arguments), PLAIN.linear(*arguments)
    x, residual, lora_delta = (
        draw(ops, rows, 150),
        draw(ops, rows, 75),
        draw(ops, rows, 75 * (1 + gated)),
    )
    for given in ((x,), (x, residual), (x, residual, lora_delta)):
        assert_same(ops, ours, reference, *given)
    if not gated:
        ids = torch.tensor([74, 0], dtype=torch.int32)
        assert_same(ops, lambda: ours.embed(ids.to(DEVICE)), lambda: reference.embed(ids))


@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("width", [64, 4544])
def test_norm(ops, centre, width):
    spec = NormParams(Affine(draw(ops, width), draw(ops, width) if centre else None), 1e-5, centre)
    assert_same(ops, ops.norm(spec), PLAIN.norm(spec), draw(ops, 3, width) + 1, draw(ops, 3, width))


def rotary(pairs, interleaved=False):
    angles = torch.arange(600)[:, None] * 0.7 ** torch.arange(pairs)
    return Rotary(torch.stack([angles.cos(), angles.sin()], 1), interleaved)


def norms(query_width, key_width, centre):
    def norm(width):
        weight, bias = torch.linspace(0.5, 1.5, width), torch.linspace(-1, 1, width)
        return NormParams(Affine(weight, bias if centre else None), 1e-5, centre)

    return {"query_norm": norm(query_width), "key_norm": norm(key_width)}


ATTENTIONS = {
    "qwen3": AttentionParams(4, 2, 128, 0.09, rotary(64), **norms(128, 128, False)),
    "falcon": AttentionParams(71, 1, 64, 0.125, rotary(32)),
    "bigcode": AttentionParams(48, 1, 16, 0.25),
    "phi": AttentionParams(2, 2, 80, 0.11, rotary(16), **norms(80, 80, True)),
    "gptj": AttentionParams(1, 1, 256, 0.06, rotary(32, interleaved=True)),
    "gemma2": AttentionParams(2, 1, 24, 0.9, rotary(12), window=21, softcap=3),
    "bloom": AttentionParams(3, 3, 8, 0.35, alibi_slopes=torch.tensor([0.3, 0.07, 0.004])),
    "falcon-rw": AttentionParams(
        2, 2, 8, 0.35, alibi_slopes=torch.tensor([0.3, 0.07]), alibi_in_bf16=True
    ),
    "mpt": AttentionParams(2, 1, 12, 0.3, clip=1.1, **norms(24, 12, True)),
    "clipped": AttentionParams(1, 1, 12, 0.3, rotary(6), clip=1.1),
}


def on_device(spec):
    slopes = None if spec.alibi_slopes is None else spec.alibi_slopes.to(DEVICE)
    turns = spec.rotary and replace(spec.rotary, cos_sin=spec.rotary.cos_sin.to(DEVICE))
    return replace(spec, alibi_slopes=slopes, rotary=turns)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(ops, name):
    """Prompts in scattered blocks; then tokens, whose keys are split, beside a chunk."""
    spec = ATTENTIONS[name]
    length = 300 if spec.num_heads < 4 else 35
    ours, reference, blocks = (
        ops.attention(on_device(spec)),
        PLAIN.attention(spec),
        torch.randperm(24).tolist(),
    )
    ours.allocate(24), reference.allocate(24)
    ours._cache.fill_(torch.nan)
    a, b, c = blocks[:20], blocks[20:22], blocks[22:]
    for spans in (
        [Span(0, length, a), Span(0, 3, b)],
        [Span(length, length + 1, a), Span(3, 18, b), Span(0, 1, c)],
    ):
        there, here = Batch.of(spans, DEVICE), Batch.of(spans, PLAIN.device)
        qkv = draw(
            ops, len(here.positions), (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
        )
        assert_same(
            ops,
            lambda x, batch=there: ours(x, batch),
            lambda x, batch=here: reference(x, batch),
            qkv,
        )


def test_blocks_behind_the_window_may_hold_anything(ops):
    attention = ops.attention(AttentionParams(1, 1, 8, 1.0, window=9))
    attention.allocate(4)
    attention._cache.fill_(torch.nan)
    qkv = draw(ops, 41, 24).to(DEVICE, ops.dtype)
    attention(qkv[:40].clone(), Batch.of([Span(0, 40, [1, 2, 3])], DEVICE))
    kept, released = (
        attention(qkv[40:].clone(), Batch.of([Span(40, 41, table)], DEVICE))
        for table in ([1, 2, 3], [0, 0, 3])
    )
    assert torch.equal(released, kept)
