"""Random cases for the sampling kernels."""

import numpy as np
from hypothesis import strategies as st

from rollserve.engine.adjustment import Adjustment, TokenValues
from rollserve.engine.runner import SampleParams

PARAMS = st.builds(
    SampleParams,
    st.just(0) | st.floats(0.1, 3) | st.sampled_from([5e-324, 1e308]),
    st.just(0) | st.integers(1, 30) | st.integers(-1, 6000),
    st.just(1) | st.floats(0.01, 0.99) | st.just(1e-300),
    st.just(0) | st.floats(0, 0.5) | st.just(1),
    st.integers(0, 2**48 - 1).map(lambda bits: bits / 2**48),
    st.booleans(),
)


def random_logits(seed, num_rows, vocab_size, kind):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 3, (num_rows, vocab_size)).astype(np.float32)
    if kind == "ties":
        logits = logits.round()
    elif kind == "masked":
        logits[:, 1:][rng.random((num_rows, vocab_size - 1)) < 0.99] = -np.inf
    return logits


def random_adjustment(seed, vocab_size):
    """Token 0, which `random_logits` never masks, is always allowed."""
    rng = np.random.default_rng(seed)

    def some(low, high):
        ids = rng.permutation(vocab_size)[:20].astype(np.int32)
        return (
            TokenValues(ids, rng.uniform(low, high, len(ids)).round(1))
            if rng.random() < 0.6
            else None
        )

    allowed = np.append(True, rng.random(vocab_size - 1) < 0.3) if rng.random() < 0.6 else None
    if allowed is not None and rng.random() < 0.1:
        return Adjustment(allowed=allowed, is_forced=True)
    return Adjustment(some(-9, 9), some(0.5, 2), some(-4, 4), allowed)
