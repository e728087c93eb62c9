"""The transformers backend against plain uncached passes, beyond the proof's probes."""

import numpy as np
import pytest
import torch

from rollserve.backends.transformers.forward import Forward
from rollserve.backends.transformers.loading import load_own_class
from rollserve.engine.runner import CacheGroup
from rollserve.engine.scheduler import Scheduler
from rollserve.engine.types import Request
from rollserve.errors import GenerationError
from rollserve.weights.checkpoint import Checkpoint
from tests.support import remote, tiny
from tests.support.proving import engine_for
from tests.support.stepping import random_prompts
from tests.support.variants import LLAMA, LONG, VARIANTS

T5 = {
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 2,
    "num_heads": 3,
    "decoder_start_token_id": 0,
}
BART = {"d_model": 32, "max_position_embeddings": 512, "forced_eos_token_id": None}
BART |= {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
LONGER = {"max_position_embeddings": 1024}
PHI3 = LLAMA | LONGER | {"original_max_position_embeddings": 64, "rope_scaling": LONG}

# A name, then the model, and how it should come to be batched.
MODELS = {
    "window": (("mistral", LLAMA | LONGER | {"sliding_window": 50}), "merged"),
    "soft cap": (("gemma2", VARIANTS["gemma2"][1] | LONGER), "merged"),
    "alibi": (VARIANTS["falcon-rw"], None),
    "experts": (("mixtral", LLAMA | LONGER | {"num_local_experts": 4}), "merged"),
    "state space": (
        ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
        "merged",
    ),
    "t5": (("t5", T5), "merged"),
    "bart": (("bart", BART | {"decoder_start_token_id": 2}), "one by one"),
    "no cache": (("openai-gpt", {"n_embd": 32, "n_head": 2, "n_layer": 1}), "uncached"),
    "fused": ("fused", "merged"),
    "folded": ("folded", "merged"),
}
pytestmark = pytest.mark.usefixtures("without_paged")  # which test_paged.py has
PROMPTS = random_prompts([70, 1, 45, 9, 400, 30], tiny.VOCAB_SIZE)
COUNTS = [8, 20, 14, 5, 4, 20]


def generate_together(started, prompts=PROMPTS):
    requests = [Request(p, count, logprobs=True) for p, count in zip(prompts, COUNTS, strict=False)]
    return [list(generation) for generation in [started.engine.submit(r) for r in requests]]


def assert_matches(oracle, prompts, replies):
    for prompt, events in zip(prompts, replies, strict=True):
        reply = [event.token_id for event in events]
        if getattr(oracle.model.config, "is_encoder_decoder", False):
            logits = oracle.decoder_logits(prompt, reply[:-1])
        else:
            logits = oracle.logits([*prompt, *reply[:-1]])[len(prompt) - 1 :]
        best = torch.from_numpy(logits).log_softmax(-1).max(-1)
        assert reply == best.indices.tolist()
        np.testing.assert_allclose([event.logprob for event in events], best.values, atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_requests_that_join_and_leave_get_their_own_logits(tmp_path, name):
    variant, batching = MODELS[name]
    source = remote if isinstance(variant, str) else tiny
    folder = source.save(variant, tmp_path)
    settings = {"rolling_batch": "scheduler", "trust_remote_code": True, "max_model_len": 420}
    settings |= {"max_rolling_batch_prefill_tokens": 32, "max_rolling_batch_size": 4}
    with engine_for(folder, **settings) as (started, info):
        assert batching in (None, info["rungs"][-1]["batching"])
        assert_matches(source.Oracle(folder), PROMPTS, generate_together(started))


@pytest.mark.parametrize("name", ["window", "t5", "state space"])
def test_a_preempted_request_is_computed_again(tmp_path, name, monkeypatch):
    monkeypatch.setattr("rollserve.loading.memory.size_cache", lambda *_: ([CacheGroup(5)], 80))
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda *given: preempted.append(preempt(*given)))
    folder = tiny.save(MODELS[name][0], tmp_path)
    prompts = random_prompts([30, 30, 14], tiny.VOCAB_SIZE)
    with engine_for(folder, rolling_batch="scheduler") as (started, _):
        preempted.clear()
        assert_matches(tiny.Oracle(folder), prompts, generate_together(started, prompts))
    assert preempted


def test_a_long_prompt_does_not_have_short_ones_padded_to_its_length(tmp_path, monkeypatch):
    masks, cached = [], Forward.cached

    def watched(self, sources, targets, state, num_cached, padding=None, *others):
        masks.extend([padding.target] if padding else [])
        return cached(self, sources, targets, state, num_cached, padding, *others)

    monkeypatch.setattr(Forward, "cached", watched)
    with engine_for(tiny.save(MODELS["window"][0], tmp_path), rolling_batch="scheduler") as (
        started,
        _,
    ):
        masks.clear()
        generate_together(started)
    assert max(len(mask) for mask in masks) > 2
    assert max(mask.shape[1] for mask in masks) > 400
    assert all(mask.shape[1] <= 2 * mask.sum(1).min() + 256 for mask in masks)


def test_a_prompt_that_breaks_the_model_fails_alone(tmp_path):
    """RoBERTa declares two positions more than it can use."""
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "is_decoder": True,
    }
    folder = tiny.save(
        ("roberta", sizes | {"intermediate_size": 32, "max_position_embeddings": 128}), tmp_path
    )
    with engine_for(folder) as (started, _):
        good, bad = (
            started.engine.submit(Request([5] * length, count, logprobs=True))
            for length, count in ((3, 100), (127, 1))
        )
        with pytest.raises(GenerationError):
            list(bad)
        assert_matches(tiny.Oracle(folder), [[5] * 3], [list(good)])


def test_own_code_in_16_bits_keeps_its_buffers_in_fp32(tmp_path):
    checkpoint = Checkpoint(remote.save("rw-7b", tmp_path))
    model = load_own_class(checkpoint, checkpoint.config, torch.bfloat16, torch.device("cpu")).model
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert torch.equal(
        model.transformer.h[0].speeds, remote.Oracle(tmp_path).model.transformer.h[0].speeds
    )


def test_recurrent_state_is_budgeted_and_bounds_the_batch(tmp_path, monkeypatch):
    folder = tiny.save(MODELS["state space"][0], tmp_path)
    # In each of 2 layers, 64 channels have 4 numbers of state and 4 of convolution; and a copy.
    state = 2 * 64 * (4 + 4) * 4 * 2
    with engine_for(folder, kv_cache_memory_bytes=7 * state) as (started, info):
        assert info["max_batch_size"] == 3
        assert 3 * state <= info["memory"]["kv_cache"] <= 7 * state
        sizes, run = [], started.runner.run
        monkeypatch.setattr(started.runner, "run", lambda p: sizes.append(len(p)) or run(p))
        assert_matches(tiny.Oracle(folder), PROMPTS, generate_together(started))
        assert max(sizes) == 3


def test_a_model_with_no_cache_gets_no_more_blocks_than_a_full_batch_needs(tmp_path):
    """Its blocks cost nothing, and the scheduler's list of a gigabyte's worth would not fit."""
    folder = tiny.save(MODELS["no cache"][0], tmp_path)
    settings = {"kv_cache_memory_bytes": "1MB", "max_model_len": 32, "max_rolling_batch_size": 3}
    with engine_for(folder, **settings) as (started, _):
        assert started.runner.cache_groups == [CacheGroup(6)]
