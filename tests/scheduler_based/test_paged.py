"""transformers' classes on our paged cache: what they gain, and which of them are declined."""

import numpy as np
import pytest
import torch
import transformers

from rollserve.backends.transformers.packing import Packed
from rollserve.engine.runner import CacheGroup
from rollserve.engine.scheduler import Scheduler
from rollserve.kernels.cpu.ops import PagedAttention
from tests.scheduler_based.test_runner import (
    LONGER,
    PHI3,
    PROMPTS,
    assert_matches,
    generate_together,
)
from tests.support import tiny
from tests.support.crowd import rungs
from tests.support.proving import engine_for, info_for
from tests.support.stepping import greedy, random_prompts
from tests.support.variants import LLAMA, VARIANTS

IS_4 = transformers.__version__.startswith("4.")
ON_5 = pytest.mark.skipif(IS_4, reason="in transformers 4 this model is written otherwise")
NOT_NATIVE = "olmoe", LLAMA | LONGER | {"num_experts": 5, "num_experts_per_tok": 2}
if IS_4:  # whose OLMoE does not use the attention registry
    NOT_NATIVE = "olmo", LLAMA | LONGER
SETTINGS = {"rolling_batch": "scheduler", "max_model_len": 420}


def longer(name, **changes):
    return VARIANTS[name][0], VARIANTS[name][1] | LONGER | changes


MODELS = {
    "experts": NOT_NATIVE,
    "windows and soft cap": longer("gemma2", sliding_window=50),
    "a window that only the mask has": (
        "qwen2_moe",
        LLAMA
        | LONGER
        | {"num_experts": 4}
        | {"moe_intermediate_size": 24, "shared_expert_intermediate_size": 24}
        | {"use_sliding_window": True, "sliding_window": 50},
    ),
    "sinks and biased experts": longer("gpt_oss"),
    "latent attention": longer("deepseek_v3"),
    "shared keys and values": longer("gemma4"),
}


@pytest.mark.parametrize("name", MODELS)
def test_requests_that_join_and_leave_get_their_own_logits(tmp_path, name):
    if IS_4 and MODELS[name][0] == "qwen2_moe":
        pytest.skip("in transformers 4 it does not use the attention registry")
    folder = tiny.save(MODELS[name], tmp_path)
    limits = {"max_rolling_batch_prefill_tokens": 32, "max_rolling_batch_size": 4}
    with engine_for(folder, **SETTINGS, **limits) as (started, info):
        assert rungs(info) == ["paged tuned passed"]
        assert_matches(tiny.Oracle(folder), PROMPTS, generate_together(started))


def test_a_prefix_is_computed_once(tmp_path):
    folder = tiny.save(NOT_NATIVE, tmp_path)
    prompts = random_prompts([37], tiny.VOCAB_SIZE) * 2
    with engine_for(folder) as (started, info):
        assert rungs(info) == ["native tuned declined load", "paged tuned passed"]
        trace = greedy(started.runner, prompts, 1, every=1, caching=True)
    assert trace.first_starts == [0, 32]
    expected = tiny.Oracle(folder).logits(prompts[0])[-1:]
    np.testing.assert_allclose(trace.logits, [expected] * 2, atol=2e-4)


def test_a_preempted_request_is_computed_again(tmp_path, monkeypatch):
    monkeypatch.setattr("rollserve.loading.memory.size_cache", lambda *_: ([CacheGroup(5)], 80))
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *given: preempted.append(preempt(*given)))
    folder, prompts = tiny.save(NOT_NATIVE, tmp_path), random_prompts([30, 30, 14], tiny.VOCAB_SIZE)
    with engine_for(folder) as (started, _):
        assert_matches(tiny.Oracle(folder), prompts, generate_together(started, prompts))
    assert preempted


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ("bloom", "does not use transformers' attention registry"),
        pytest.param(
            (
                "lfm2",
                LLAMA
                | LONGER
                | {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2},
            ),
            "a state outside",
            marks=ON_5,
        ),
        (("phi3", PHI3), "LongRoPE"),
        # Its temperature first changes past the proof's probes.
        pytest.param(
            longer("llama4", floor_scale=100), "takes positions from its cache", marks=ON_5
        ),
    ],
    ids=["no registry", "convolution", "LongRoPE", "temperature"],
)
def test_a_model_that_would_be_served_wrongly_is_declined(tmp_path, variant, reason):
    folder = tiny.save(variant, tmp_path)
    with engine_for(folder, **SETTINGS, fallback=False) as (started, info):
        assert rungs(info) == ["paged tuned declined reference", "merged tuned passed"]
        assert reason in info["rungs"][0]["reason"]
        assert_matches(tiny.Oracle(folder), PROMPTS[:2], generate_together(started, PROMPTS[:2]))


def test_a_wrong_attention_kernel_never_serves(tmp_path, monkeypatch):
    attend = PagedAttention.__call__

    def wrong(self, *arguments):
        return self._ops.rows(self._ops.tensor(attend(self, *arguments)) * 1.01)

    monkeypatch.setattr(PagedAttention, "__call__", wrong)
    info = info_for(tiny.save(NOT_NATIVE, tmp_path), rolling_batch="scheduler")
    assert rungs(info) == ["paged tuned failed kernels", "merged torch passed"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_with_no_room_for_fp32_it_still_computes_in_fp32(tmp_path, monkeypatch, dtype):
    folder = tiny.save(NOT_NATIVE, tmp_path, dtype, intermediate_size=48)
    size = (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr("rollserve.loading.memory.available_memory", lambda: 2 * size)
    unpacked = []
    monkeypatch.setattr(Packed, "weight", property(unpacked.append))
    with engine_for(folder) as (started, info):
        assert rungs(info)[-1] == "paged tuned passed"
        assert info["memory"]["weights"] <= size
        assert_matches(tiny.Oracle(folder), PROMPTS[:2], generate_together(started, PROMPTS[:2]))
    assert not unpacked
