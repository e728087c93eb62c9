"""Sampling, with transformers' logits processors as the oracle."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from rollserve.engine.host_sampling import (
    HostStep,
    keep_typical,
    sample_rows_in_numpy,
    token_weights,
)
from rollserve.engine.runner import SampleExtras, SampleParams
from rollserve.engine.sampling import Sampler
from rollserve.engine.types import Request, SamplingParams
from rollserve.errors import GenerationError
from tests.support.stepping import make_ops


@pytest.fixture(params=["kernel", "numpy"], scope="module")
def draws(request):
    sample_rows = make_ops().sample_rows if request.param == "kernel" else sample_rows_in_numpy

    def draws(logits, count, prompt=(0,), request=None, **sampling):
        request = Request(prompt, count, SamplingParams(**sampling), **(request or {}))
        sampler, tokens = Sampler(request, len(logits)), []
        step = HostStep(np.array([logits], np.float32), sample_rows)
        for _ in range(count):
            (sampled,) = step.sample([0], [sampler.params()], {0: sampler.extras()})()
            sampler.num_generated += 1
            sampler.accept(sampled)
            tokens.append(sampled[0])
        return tokens

    return draws


@given(
    st.integers(0, 999),
    st.floats(0.1, 3),
    st.integers(1, 600),
    st.floats(0.01, 1),
    st.floats(0, 0.5),
    st.floats(0.01, 0.99) | st.just(1),
)
def test_the_distribution_is_that_of_transformers(
    seed, temperature, top_k, top_p, min_p, typical_p
):
    scores = np.random.default_rng(seed).normal(size=500) * 3
    expected = torch.tensor(scores)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
        *([transformers.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []),
    ):
        expected = warper(None, expected)
    actual = token_weights(scores, SampleParams(temperature, top_k, top_p, min_p))
    if typical_p < 1:
        keep_typical(actual, typical_p)
    np.testing.assert_allclose(actual / actual.sum(), expected.softmax(1)[0], atol=1e-12)


def test_draws_follow_the_distribution(
    draws,
):
    probabilities = [0.5, 0.3, 0.15, 0.05]
    counts = Counter(draws(np.log(probabilities), 5000, temperature=1, seed=1))
    assert [counts[i] / 5000 for i in range(4)] == pytest.approx(probabilities, abs=0.02)


def test_a_seed_repeats_and_no_seed_does_not(
    draws,
):
    flat = [0.0] * 100
    assert draws(flat, 20, temperature=1, seed=5) == draws(flat, 20, temperature=1, seed=5)
    assert draws(flat, 20, temperature=1, seed=5) != draws(flat, 20, temperature=1, seed=6)
    assert draws(flat, 20, temperature=1) != draws(flat, 20, temperature=1)


def test_presence_and_frequency_count_the_reply_alone(
    draws,
):
    assert draws([3.0, 2.5, 0], 4, presence_penalty=1) == [0, 1, 0, 0]
    assert draws([3.0, 2.5, 1.2], 5, frequency_penalty=1) == [0, 1, 0, 1, 2]


def test_min_new_tokens_holds_back_every_kind_of_stop_token(
    draws,
):
    request = {"min_new_tokens": 2, "eos_token_ids": {0}, "stop_token_ids": {1}}
    assert draws([3.0, 2, 1], 3, request=request) == [2, 2, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [5e-324, 1, 1e308])
@pytest.mark.parametrize("penalty", [5e-324, 1e308])
def test_extreme_parameters_still_give_a_token(draws, temperature, penalty):
    sampling = {"temperature": temperature, "repetition_penalty": penalty, "top_p": 1e-300}
    assert set(draws([9.0, -9, 1], 5, prompt=(0, 1), **sampling)) <= {0, 1, 2}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_broken_logits_are_an_error_and_not_a_token(draws, bad):
    with pytest.raises(GenerationError, match="logits"):
        draws([1.0, bad], 1)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=30), st.integers(1, 6))
def test_banned_ngrams_are_those_of_transformers(draws, prompt, size):
    logits, tokens = np.linspace(1, 0, 40, dtype=np.float32), list(prompt)
    ban = transformers.NoRepeatNGramLogitsProcessor(size)
    for _ in range(20):
        tokens.append(int(ban(torch.tensor([tokens]), torch.tensor(logits[None])).argmax()))
    assert draws(logits, 20, prompt, no_repeat_ngram_size=size) == tokens[len(prompt) :]


@given(st.integers(0, 999), st.sampled_from([0, 0.7, 5]), st.integers(0, 20))
def test_extras_change_neither_a_token_nor_its_score(seed, temperature, top_k):
    logits = np.random.default_rng(seed).normal(0, 3, (1, 700)).astype(np.float32)
    params = [SampleParams(temperature, top_k, 0.9, 0, seed / 1000, wants_logprob=True)] * 2
    for sample_rows in (make_ops().sample_rows, sample_rows_in_numpy):
        step = HostStep(logits, sample_rows)
        with_extras, plain = step.sample([0, 0], params, {0: SampleExtras(num_top=2)})()
        assert with_extras[:2] == plain
