"""The sampling kernel and the adjustments before it, against their reference in NumPy."""

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rollserve.backends.native.device_sampling import DeviceStep
from rollserve.engine.host_sampling import (
    HostStep,
    keep_typical,
    sample_rows_in_numpy,
    token_weights,
)
from rollserve.engine.runner import SampleExtras, SampleParams
from rollserve.kernels.triton.ops import TritonOps
from tests.gpu.conftest import DEVICE, ON_GPU
from tests.support.sampling import PARAMS, random_adjustment, random_logits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of overflow
SIZES = [1, 37, 5003, *([50_257, 151_936] if ON_GPU else [])]


def sample(logits, rows, params, extras):
    step = DeviceStep(torch.tensor(logits, device=DEVICE), TritonOps(DEVICE))
    return step.sample(rows, params, extras)()


@settings(max_examples=1500 if ON_GPU else 60, phases=[Phase.generate])
@given(
    PARAMS,
    st.just(1) | st.floats(0.05, 0.99),
    st.booleans(),
    st.integers(0, 999),
    st.sampled_from(SIZES),
    st.sampled_from(["plain", "ties", "masked"]),
)
def test_it_draws_the_token_that_the_random_number_names(
    params, typical_p, adjusts, seed, size, kind
):
    logits = random_logits(seed, 2, size, kind)
    if params.temperature > 3:  # at which rounding alone tells the tokens' surprises apart
        typical_p = 1
    adjustment = random_adjustment(seed, size) if adjusts else None
    ((token, logprob),) = sample(logits, [1], [params], {0: SampleExtras(adjustment, typical_p)})
    scores = adjustment.apply(logits[1]) if adjustment else logits[1]
    if not params.temperature:
        assert token == scores.argmax()
    else:
        weights = token_weights(scores, params)
        if typical_p < 1:
            keep_typical(weights, typical_p)
        # In fp32 a random number that is all but on the line between two tokens may get either.
        shares = np.append(0, weights.cumsum()) / weights.sum()
        assert weights[token] > 0
        assert shares[token] - 1e-5 <= params.uniform <= shares[token + 1] + 1e-5
    if params.wants_logprob:
        expected = torch.tensor(logits[1]).double().log_softmax(0)[token].clamp(min=-3e38)
        assert logprob == pytest.approx(float(expected), rel=1e-6, abs=1e-5)


def test_scores_and_the_likeliest_tokens():
    logits, params = random_logits(0, 3, 999, "plain"), [SampleParams(wants_logprob=True)] * 3
    extras = {0: SampleExtras(num_top=5), 2: SampleExtras(num_top=2, token_id=17)}
    expected = HostStep(logits, sample_rows_in_numpy).sample([2, 0, 1], params, extras)()
    for ours, theirs in zip(sample(logits, [2, 0, 1], params, extras), expected, strict=True):
        assert ours[:2] == pytest.approx(theirs[:2], abs=1e-5)
        assert dict(*ours[2:]) == pytest.approx(dict(*theirs[2:]), abs=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_broken_row_is_marked_even_under_a_mask_and_spoils_no_other(bad):
    logits = random_logits(0, 3, 599, "plain")
    logits[:2, 598] = bad
    hidden = random_adjustment(0, 599)._replace(allowed=np.arange(599) < 598)
    params = [SampleParams(1.0, top_p=0.5), SampleParams(), SampleParams()]
    *broken, sound = sample(logits, range(3), params, {1: SampleExtras(hidden)})
    assert [(0 <= token < 599, np.isnan(logprob)) for token, logprob in broken] == [
        (True, True)
    ] * 2
    assert sound == (logits[2].argmax(), 0)


def test_a_step_with_nothing_to_sample():
    assert sample(np.zeros((0, 599), np.float32), [], [], {}) == []
