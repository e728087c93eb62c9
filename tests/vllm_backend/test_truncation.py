import numpy as np
import pytest
import torch

from rollserve.backends.vllm.truncation import Truncation, keep_one, truncate
from rollserve.engine.host_sampling import keep_typical, token_weights
from rollserve.engine.runner import SampleParams

CASES = [
    Truncation(0.7, 0, 1, 0, 1),
    Truncation(1, 0, 1, 0, 0.3),
    Truncation(5, 7, 1, 0, 0.9),
    Truncation(1.5, 40, 0.8, 0.02, 0.6),
    Truncation(1, 999, 1, 0.2, 1),
    Truncation(1, 0, 1e-9, 0, 1),
    Truncation(1e-300, 0, 1, 0, 0.5),
    Truncation(1e300, 3, 1, 0, 1),
]


@pytest.mark.parametrize("seed", range(5))
def test_each_row_gets_the_distribution_that_our_own_sampler_has(seed):
    logits = 3 * torch.randn(len(CASES) + 1, 200, generator=torch.Generator().manual_seed(seed))
    logits[:, ::7] = -torch.inf  # as a mask leaves them
    changed = truncate(logits.clone(), list(enumerate(CASES, 1)))
    assert changed[0].equal(logits[0])
    for row, case in enumerate(CASES, 1):
        weights = token_weights(logits[row].numpy(), SampleParams(*case[:4]))
        if case.typical_p < 1:
            keep_typical(weights, case.typical_p)
        np.testing.assert_allclose(changed[row].softmax(0), weights / weights.sum(), atol=1e-6)


def test_keeping_one_token_samples_each_by_its_share():
    shares, counts = torch.tensor([0, 0.25, 0, 0.5, 0.25, 0]), torch.zeros(6)
    for step in range(100):
        keep_one(logits := shares.log(), (step + 0.5) / 100)
        counts += logits.isfinite()
    assert counts.tolist() == [0, 25, 0, 50, 25, 0]
    keep_one(broken := torch.tensor([0, torch.nan]), 0.5)
    assert broken.isnan().any()
