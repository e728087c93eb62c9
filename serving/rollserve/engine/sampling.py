"""From one row of logits to one token. Rows never meet, so batch mates cannot matter."""

import hashlib
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.runner import Logits
from rollserve.engine.types import Request, SamplingParams
from rollserve.errors import GenerationError

Scores = NDArray[np.floating]


class Sampler:
    """Adjusts in transformers' order: penalties, temperature, top-k, top-p, min-p."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._seen = set(request.context) if request.sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        self.num_generated = 0

    def sample(self, logits: Logits) -> tuple[int, float | None]:
        """The next token, and its log-probability if the request wants it."""
        token = int(logits.argmax())  # the first NaN, if there is one
        top = logits[token]
        if not np.isfinite(top):
            raise GenerationError(
                f"the model produced {top} among its logits. "
                "Check its weights, or try a wider option.dtype."
            )
        params = self._request.sampling
        with np.errstate(over="ignore"):  # extreme temperatures and penalties saturate
            scores = self._penalised(logits)
            if params.temperature:
                token = _draw(weights(scores, params), _uniform(params.seed, self.num_generated))
            elif scores is not logits:
                token = int(scores.argmax())
        self._counts[token] += 1
        self.num_generated += 1
        if not self._request.logprobs:
            return token, None
        return token, float(logits[token] - top - np.log(np.exp(logits - top).sum()))

    def _penalised(self, logits: Logits) -> Scores:
        request, params = self._request, self._request.sampling
        counted = params.presence_penalty or params.frequency_penalty
        too_short = self.num_generated < request.min_new_tokens
        if params.repetition_penalty == 1 and not (counted or too_short):
            return logits
        scores = logits.astype(np.float64)
        if (penalty := params.repetition_penalty) != 1:
            seen = list(self._seen.union(self._counts))
            old = scores[seen]
            scores[seen] = np.nan_to_num(np.where(old < 0, old * penalty, old / penalty))
        if self._counts and counted:
            counts = np.fromiter(self._counts.values(), np.float64)
            scores[list(self._counts)] -= (
                params.presence_penalty + params.frequency_penalty * counts
            )
        if too_short:
            scores[list(request.eos_token_ids | request.stop_token_ids)] = -np.inf
            if scores.max() == -np.inf:
                raise GenerationError("min_new_tokens and stop_token_ids leave no token to choose")
        return scores


def weights(scores: Scores, params: SamplingParams) -> Scores:
    """Unnormalised probabilities, with the likeliest token at 1. Tokens that tie stay together."""
    scores = scores.astype(np.float64, copy=False)
    result: Scores = np.exp((scores - scores.max()) / params.temperature)
    floor = params.min_p
    if 0 < params.top_k < len(result):
        result[scores < np.partition(scores, -params.top_k)[-params.top_k]] = 0
    if params.top_p < 1:
        # Tokens below the cut-off weigh less than 1 - top_p all together, so need no sorting.
        total = result.sum()
        likely = np.sort(result[result >= (1 - params.top_p) * total / len(result)])[::-1]
        last = np.searchsorted(likely.cumsum(), params.top_p * total)
        floor = max(floor, likely[min(last, len(likely) - 1)])
    if floor:
        result[result < floor] = 0
    return result


def _draw(weights: Scores, uniform: float) -> int:
    cumulative = weights.cumsum()
    return int(np.searchsorted(cumulative, uniform * cumulative[-1], side="right"))


def _uniform(seed: int, position: int) -> float:
    """A draw in [0, 1) with no generator state, so that a request can resume from its tokens."""
    digest = hashlib.blake2b(f"{seed}:{position}".encode(), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48
