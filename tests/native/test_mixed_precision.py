"""Mixed precision on whole models, and the proof's stepping down from it."""

import numpy as np
import pytest
import torch

from rollserve.backends.native.runner import NativeRunner
from rollserve.kernels.cpu.ops import PackedLinear
from rollserve.proof import precision
from rollserve.proof.error import relative_error
from tests.support import tiny
from tests.support.crowd import rungs
from tests.support.proving import info_for
from tests.support.server import Server, model_folder
from tests.support.stepping import greedy, make_ops, mixed_kernels, native_runner, random_prompts

PROMPTS = random_prompts([3, 40, 17], tiny.VOCAB_SIZE)
WIDTHS = [bits for bits in (None, 8, 4) if mixed_kernels(bits)]
SETTINGS = [{"quantize": f"int{bits}"} if bits else {"dtype": "bf16"} for bits in WIDTHS]
EACH_SETTING = pytest.mark.parametrize("settings", SETTINGS, ids=str)


@pytest.fixture(autouse=True)
def _int4_has_four_bits(monkeypatch):
    """So narrow a model would get five, for which AVX2 has no mixed precision."""
    monkeypatch.setattr("rollserve.backends.native.bit_widths._NARROW", 0)


@pytest.fixture
def any_speed(monkeypatch):
    monkeypatch.setattr(precision, "_time_ratio", lambda first, second: 1.0)


@pytest.mark.parametrize("variant", ["llama-biased", "gpt2", "bloom", "gemma2", "bigcode"])
@pytest.mark.parametrize("bits", WIDTHS)
def test_logits_are_near_to_full_precision_and_the_same_in_any_batch(tmp_path, variant, bits):
    folder = tiny.save(variant, tmp_path)
    full = greedy(native_runner(folder, make_ops(), torch.bfloat16, bits), PROMPTS, 1).logits
    runner = native_runner(folder, make_ops(mixed=True), torch.bfloat16, bits)
    together = greedy(runner, PROMPTS, 5, every=1, budget=7, caching=True).logits
    # Rounding the activations should cost about as much as rounding the weights alike, or less.
    exact = greedy(native_runner(folder, make_ops(), torch.bfloat16 if bits else None), PROMPTS, 1)
    limit = 2 * max(map(relative_error, full, exact.logits))
    for prompt, logits, expected in zip(PROMPTS, together, full, strict=True):
        assert 0 < relative_error(logits[:1], expected) < limit
        np.testing.assert_array_equal(logits, greedy(runner, [prompt], 5).logits[0])


def precision_checks(info):
    (rung,) = info["rungs"]
    assert rung["result"] == "passed"
    return [(c["result"], c["detail"]) for c in rung["checks"] if c["step"] == "precision"]


@EACH_SETTING
def test_it_is_the_default_once_proved(tiny_llama, settings, any_speed):
    info = info_for(tiny_llama, **settings)
    assert (info["precision"], info["warnings"]) == ("mixed", [])
    assert [result for result, _ in precision_checks(info)] == ["passed"] * 3


@pytest.mark.parametrize("settings", [{}, {"dtype": "fp32", "quantize": "int4"}], ids=str)
def test_fp32_keeps_full_precision(tiny_llama, settings):
    info = info_for(tiny_llama, **settings)
    assert (info["precision"], precision_checks(info)) == ("full", [])


@EACH_SETTING
def test_a_wrong_tile_does_not_serve(tiny_llama, settings, any_speed, monkeypatch):
    call = PackedLinear.__call__

    def forgetting_the_residual(self, x, residual=None, lora_delta=None):
        return call(self, x, None if self._ops.mixed_precision else residual, lora_delta)

    monkeypatch.setattr(PackedLinear, "__call__", forgetting_the_residual)
    info = info_for(tiny_llama, fallback=False, **settings)
    assert (info["precision"], {result for result, _ in precision_checks(info)}) == (
        "full",
        {"failed"},
    )
    assert "against their reference ops" in info["warnings"][0]


@EACH_SETTING
def test_a_slow_tile_gives_way_to_the_next(tiny_llama, settings, monkeypatch):
    ratios = iter([2.0, 1.0])
    monkeypatch.setattr(precision, "_time_ratio", lambda first, second: next(ratios))
    info = info_for(tiny_llama, **settings)
    result, detail = precision_checks(info)[1]
    assert result == "failed"
    if detail.endswith("full precision"):
        assert info["precision"] == "full"
    else:
        assert (info["precision"], info["kernels"] != info["rungs"][0]["kernels"]) == (
            "mixed",
            True,
        )


@EACH_SETTING
def test_a_model_that_diverges_is_served_in_full_precision(
    tiny_llama, settings, any_speed, monkeypatch
):
    monkeypatch.setattr(precision, "MAX_DIVERGENCE", 1e-12)
    info = info_for(tiny_llama, **settings)
    assert info["precision"] == "full"
    assert "KL divergence" in info["warnings"][0]


@EACH_SETTING
def test_batching_that_fails_only_in_mixed_precision(tiny_llama, settings, any_speed, monkeypatch):
    run = NativeRunner.run

    def depending_on_the_batch(self, plan):
        logits = run(self, plan)
        logits[:, 0] += self.ops.mixed_precision * (len(plan) - 1)
        return logits

    monkeypatch.setattr(NativeRunner, "run", depending_on_the_batch)
    info = info_for(tiny_llama, fallback=False, **settings)
    assert (info["precision"], "against each alone" in info["warnings"][0]) == ("full", True)


CRASHING = """
import os
from djl_python.huggingface import handle
from rollserve.kernels.cpu.ops import PackedLinear

call = PackedLinear.__call__

def crashing(op, *arguments, **keywords):
    return os.abort() if op._ops.mixed_precision else call(op, *arguments, **keywords)

PackedLinear.__call__ = crashing
"""


@pytest.mark.parametrize("settings", SETTINGS[-1:], ids=str)
def test_a_tile_that_kills_the_worker_is_left_out_by_the_next(tiny_llama, tmp_path, settings):
    properties = [
        f"option.{key}={value}" for key, value in (settings | {"model_id": tiny_llama}).items()
    ]
    with Server(model_folder(tmp_path, "\n".join(properties), CRASHING)) as server:
        assert rungs(server.info) == ["native tuned crashed precision", "native tuned passed"]
        assert server.info["precision"] == "full"
