"""Measures how far two sets of logits differ, and says how far they may."""

import numpy as np
import torch

from rollserve.engine.runner import Logits


def tolerance(dtype: torch.dtype) -> float:
    """Returns the largest error that passes. docs/models.md has errors measured on either side."""
    return 1e-3 if dtype == torch.float32 else 5e-2


def divergence(actual: Logits, expected: Logits) -> float:
    """Returns the mean KL divergence of the rows' probabilities from the expected, in nats."""

    def of_row(*both: Logits) -> torch.Tensor:  # one at a time, as a vocabulary may be large
        ours, theirs = (torch.tensor(row).double().log_softmax(-1) for row in both)
        return torch.where(theirs.exp() > 0, theirs.exp() * (theirs - ours), 0).sum()

    rows = [of_row(*both) for both in zip(actual, expected, strict=True)]
    return float(torch.stack(rows).mean().nan_to_num(np.inf, np.inf))


def relative_error(actual: Logits, expected: Logits) -> float:
    """Returns the worst row's RMS difference, as a share of that row's standard deviation.

    Rows are centred first, since adding a constant to logits changes no probability.
    """
    banned = expected < -1e4  # some models rule tokens out, with values that would swamp the rest
    if actual.shape != expected.shape or (actual[banned] > -1e3).any():
        return np.inf
    ours, theirs = (np.where(banned, 0, rows).astype(np.float64) for rows in (actual, expected))
    errors = (ours - theirs).std(axis=-1) / np.maximum(theirs.std(axis=-1), 1e-30)
    return float(errors.max()) if np.isfinite(errors).all() else np.inf
