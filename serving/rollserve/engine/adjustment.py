"""The changes to one row of logits before it is sampled, as data that any device can apply."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LARGEST_SCORE = float(np.finfo(np.float32).max)


class TokenValues(NamedTuple):
    """A number for each of some tokens."""

    token_ids: NDArray[np.int32]
    values: NDArray[np.float64]


class Adjustment(NamedTuple):
    """The fields are in the order in which transformers applies them."""

    bias: TokenValues | None = None  # added
    repetition: TokenValues | None = None  # divides a positive logit, and multiplies any other
    occurrence: TokenValues | None = None  # added: the presence and frequency penalties
    allowed: NDArray[np.bool_] | None = None  # for the whole vocabulary. At least one token is
    is_forced: bool = False  # the allowed tokens are equally likely, whatever their logits

    def apply(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """Returns an adjusted copy."""
        scores = np.zeros_like(logits) if self.is_forced else logits.copy()
        if self.bias:
            scores[self.bias.token_ids] += self.bias.values
        if self.repetition:
            seen, penalty = self.repetition
            old = scores[seen].astype(np.float64)
            with np.errstate(over="ignore"):  # an extreme penalty saturates
                new = np.where(old < 0, old * penalty, old / penalty)
            scores[seen] = new.clip(-LARGEST_SCORE, LARGEST_SCORE)
        if self.occurrence:
            scores[self.occurrence.token_ids] += self.occurrence.values
        if self.allowed is not None:
            scores[~self.allowed] = -np.inf
        return scores
