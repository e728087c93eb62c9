"""Predicts how long a step takes from its number of tokens, by the steps that have run."""

import math

_FEW_TOKENS, _MANY_TOKENS = 4, 16
_TOKENS_FOR_FREE = 5  # assumed until a large step has been timed
_WEIGHT_OF_LATEST = 0.4


class StepTime:
    """A step reads the weights once, and computes each token. The two overlap only in part.

    Its time is taken to be the root of the sum of their squares. Small steps tell the first, and
    large ones the second.
    """

    def __init__(self) -> None:
        self._reading = 0.0
        self._per_token = 0.0
        self._tokens_per_second = 0.0  # of the latest large step

    def record(self, num_tokens: int, seconds: float) -> None:
        if num_tokens <= _FEW_TOKENS:
            reading = _remainder(seconds, self._per_token * num_tokens)
            self._reading = _smoothed(self._reading, reading)
        elif num_tokens >= _MANY_TOKENS:
            per_token = _remainder(seconds, self._reading) / num_tokens
            self._per_token = _smoothed(self._per_token, per_token)
            self._tokens_per_second = num_tokens / max(seconds, 1e-9)

    def seconds(self, num_tokens: int) -> float:
        per_token = self._per_token or self._reading / _TOKENS_FOR_FREE
        return math.hypot(self._reading, per_token * num_tokens)

    def tokens_within(self, seconds: float) -> int:
        """Returns how many tokens a step of that length can have, or 0 before any was timed."""
        # The rate is the latest step's, so the first chunk at a much longer context overshoots.
        # Where reading alone takes about that long, a step may as well use the arithmetic it hides.
        return int(max(seconds, 1.5 * self._reading) * self._tokens_per_second)


def _remainder(total: float, part: float) -> float:
    """Returns the other part of a step's time. An estimate of `part` may be stale, and too high."""
    return math.sqrt(max(total**2 - part**2, total**2 / 4))


def _smoothed(old: float, latest: float) -> float:
    """Returns a moving average, on which a step that was held up has little effect."""
    return old + _WEIGHT_OF_LATEST * (min(latest, 3 * old) - old) if old else latest
