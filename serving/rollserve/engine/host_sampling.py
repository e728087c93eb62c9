"""Samples on the host, for runners that only return logits."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.adjustment import LARGEST_SCORE
from rollserve.engine.runner import Logits, Runner, Sampled, SampleExtras, SampleParams, StepPlan


class SampleRows(Protocol):
    def __call__(
        self, logits: Logits, rows: Sequence[int], params: Sequence[SampleParams], /
    ) -> list[tuple[int, float]]:
        """Samples a token from each of the `rows`. No row's result depends on another."""


class HostStep(NamedTuple):
    logits: Logits
    sample_rows: SampleRows
    runs_on_host: bool = True

    def sample(
        self,
        rows: Sequence[int],
        params: Sequence[SampleParams],
        extras: Mapping[int, SampleExtras],
    ) -> Callable[[], Sequence[Sampled | Exception]]:
        plain_rows = [row for index, row in enumerate(rows) if index not in extras]
        plain = [each for index, each in enumerate(params) if index not in extras]
        results: list[Sampled | Exception] = (
            [*self.sample_rows(self.logits, plain_rows, plain)] if plain else []
        )
        for index, own in sorted(extras.items()):
            try:
                sampled = self._with_extras(self.logits[rows[index]], params[index], own)
            except Exception as error:
                results.insert(index, error)
            else:
                results.insert(index, sampled)
        return lambda: results

    def _with_extras(self, logits: Logits, params: SampleParams, extras: SampleExtras) -> Sampled:
        # Normalised by the function that scores the plain rows, so that both round alike.
        likeliest, top_logprob = self._one(logits, SampleParams(wants_logprob=params.wants_logprob))
        if math.isnan(top_logprob):  # which a mask could hide
            return 0, math.nan

        def logprob(token_id: int) -> float:
            return max(float(logits[token_id] - logits[likeliest]), -LARGEST_SCORE) + top_logprob

        token_id = extras.token_id
        if token_id is None:
            scores = extras.adjustment.apply(logits) if extras.adjustment else logits
            token_id, check = self._one(scores, params._replace(wants_logprob=False))
            if math.isnan(check):
                return 0, math.nan
            if params.temperature and extras.typical_p < 1:
                weights = token_weights(scores, params)
                keep_typical(weights, extras.typical_p)
                token_id = draw(weights, params.uniform)
        if not (num_top := min(extras.num_top, len(logits))):
            return token_id, logprob(token_id)
        top = np.argpartition(logits, -num_top)[-num_top:].tolist()
        return token_id, logprob(token_id), [(i, logprob(i)) for i in top]

    def _one(self, logits: Logits, params: SampleParams) -> tuple[int, float]:
        return self.sample_rows(logits[None], [0], [params])[0]


class HostSamplingRunner:
    """Makes an AsyncRunner of a Runner. Its steps have finished when `submit` returns."""

    def __init__(self, runner: Runner, sample_rows: SampleRows) -> None:
        self._runner = runner
        self._sample_rows = sample_rows

    def submit(self, plan: StepPlan) -> HostStep:
        return HostStep(self._runner.run(plan), self._sample_rows)


def sample_rows_in_numpy(
    logits: Logits, rows: Sequence[int], params: Sequence[SampleParams]
) -> list[tuple[int, float]]:
    """The reference for the sampling kernel, and the fallback where there are no kernels."""
    return [_sample_row(logits[row], each) for row, each in zip(rows, params, strict=True)]


def _sample_row(logits: Logits, params: SampleParams) -> tuple[int, float]:
    token_id = int(logits.argmax())  # the first NaN, if there is one
    top = logits[token_id]
    if not np.isfinite(top):
        return 0, np.nan
    if params.temperature:
        token_id = draw(token_weights(logits, params), params.uniform)
    if not params.wants_logprob:
        return token_id, 0.0
    shifted = logits - top
    return token_id, float(shifted[token_id]) - float(np.log(np.exp(shifted).sum()))


def token_weights(logits: NDArray[np.floating], params: SampleParams) -> NDArray[np.float64]:
    """Returns unnormalised probabilities after temperature, top-k, top-p and min-p.

    The likeliest token has weight 1. Tokens that tie are kept or cut together.
    """
    scores = logits.astype(np.float64, copy=False)
    with np.errstate(over="ignore"):  # an extreme temperature saturates
        weights: NDArray[np.float64] = np.exp((scores - scores.max()) / params.temperature)
    floor = params.min_p
    if 0 < params.top_k < len(weights):
        weights[scores < np.partition(scores, -params.top_k)[-params.top_k]] = 0
    if params.top_p < 1:
        # Tokens below the cut-off weigh less than 1 - top_p all together, so need no sorting.
        total = weights.sum()
        likely = np.sort(weights[weights >= (1 - params.top_p) * total / len(weights)])[::-1]
        last = np.searchsorted(likely.cumsum(), params.top_p * total)
        floor = max(floor, likely[min(last, len(likely) - 1)])
    if floor:
        weights[weights < floor] = 0
    return weights


def keep_typical(weights: NDArray[np.float64], mass: float) -> None:
    """Keeps the tokens whose surprise is nearest to the entropy, until they make up `mass`."""
    alive = np.flatnonzero(weights)
    total = weights.sum()
    shares, logs = weights[alive] / total, np.log(weights[alive]) - np.log(total)
    distances = np.abs(logs - shares @ logs)
    order = distances.argsort()
    last = min(int(np.searchsorted(shares[order].cumsum(), mass)), len(order) - 1)
    weights[alive[distances > distances[order[last]]]] = 0


def draw(weights: NDArray[np.float64], uniform: float) -> int:
    """Returns the token at which the cumulative weight passes that fraction of the total."""
    cumulative = weights.cumsum()
    return int(np.searchsorted(cumulative, uniform * cumulative[-1], side="right"))
