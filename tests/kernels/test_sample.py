"""The sampling kernel on every instruction set, against its reference in NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve.engine.host_sampling import sample_rows_in_numpy, token_weights
from rollserve.engine.runner import SampleParams
from rollserve.kernels.cpu import instruction_sets
from tests.support.sampling import PARAMS, random_logits
from tests.support.stepping import make_ops


@pytest.fixture(params=instruction_sets(), scope="module")
def name(request):
    return request.param


@settings(max_examples=300)
@given(
    PARAMS,
    st.integers(0, 999),
    st.integers(1, 40) | st.integers(250, 5000),
    st.sampled_from(["plain", "ties", "masked"]),
)
def test_it_draws_the_token_that_the_random_number_names(name, params, seed, vocab_size, kind):
    logits = random_logits(seed, 1, vocab_size, kind)
    ((token, logprob),) = make_ops(name).sample_rows(logits, [0], [params])
    if not params.temperature:
        assert token == logits.argmax()
    else:
        # In fp32 a random number that is all but on the line between two tokens may get either.
        weights = token_weights(logits[0], params)
        shares = np.append(0, weights.cumsum()) / weights.sum()
        assert weights[token] > 0
        assert shares[token] - 1e-5 <= params.uniform <= shares[token + 1] + 1e-5
    shifted = logits[0].astype(np.float64) - logits.max()
    expected = shifted[token] - np.log(np.exp(shifted).sum()) if params.wants_logprob else 0
    assert logprob == pytest.approx(expected, abs=1e-5)


def test_a_row_is_sampled_alike_in_any_batch_and_on_any_number_of_threads(name):
    logits = random_logits(0, 24, 151_936, "plain")
    params = [SampleParams(0.8, row % 3 * 20, 0.9, 0, row / 24, True) for row in range(24)]
    alone = [make_ops(name, 1).sample_rows(logits, [row], [params[row]])[0] for row in range(24)]
    assert make_ops(name, 3).sample_rows(logits, range(24), params) == alone
    expected = sample_rows_in_numpy(logits, range(24), params)
    assert [token for token, _ in alone] == [token for token, _ in expected]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 255, 256, 598])
def test_a_broken_row_is_marked_and_spoils_no_other(name, bad, place):
    logits = random_logits(0, 2, 599, "plain")
    logits[0, place] = bad
    broken, sound = make_ops(name).sample_rows(logits, [0, 1], [SampleParams()] * 2)
    assert np.isnan(broken[1])
    assert sound == (logits[1].argmax(), 0)


@pytest.mark.parametrize("rows", [[2], [-1], [0, 1]])
def test_rows_that_are_not_there_are_an_error(name, rows):
    with pytest.raises(ValueError, match="kernel arguments"):
        make_ops(name).sample_rows(np.zeros((2, 5), np.float32), rows, [SampleParams()])
