"""Says how each of a sequence's tokens is to be sampled, and checks what comes back."""

import hashlib
import math

from rollserve.engine.constraint import Constraint
from rollserve.engine.logits_processor import LogitsProcessor, always_adjusts_logits
from rollserve.engine.runner import Sampled, SampleExtras, SampleParams
from rollserve.engine.types import Request, Score
from rollserve.errors import GenerationError

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Sampler:
    """One sequence's sampling state. The runner does the sampling, for a whole batch at once."""

    def __init__(
        self, request: Request, vocab_size: int, constraint: Constraint | None = None
    ) -> None:
        self.num_generated = len(request.generated)  # counting one that is being sampled
        self._request = request
        self._greedy = SampleParams(wants_logprob=request.logprobs)
        self._extras = SampleExtras(None, request.sampling.typical_p, request.top_logprobs)
        # How many of the first tokens need the processor, and how many any extras.
        self._num_adjusted = math.inf if always_adjusts_logits(request) else request.min_new_tokens
        self.num_with_extras = self._num_adjusted if self._extras == SampleExtras() else math.inf
        self._processor = None
        if self._num_adjusted:
            self._processor = LogitsProcessor(request, constraint, vocab_size)

    def params(self) -> SampleParams:
        if not self._request.sampling.temperature:
            return self._greedy
        return sample_params(self._request, self.num_generated)

    def extras(self) -> SampleExtras:
        """Returns the next token's. The token before it must have been accepted."""
        if self._processor and self.num_generated < self._num_adjusted:
            return self._extras._replace(adjustment=self._processor.adjustment())
        return self._extras

    def accept(self, sampled: Sampled) -> Score | None:
        """Takes the runner's token, and returns its score if the request wants that."""
        if not math.isfinite(sampled[1]):
            raise broken_logits()
        if self._processor and self.num_generated < self._num_adjusted:
            self._processor.push(sampled[0])
        return score_of(sampled) if self._request.logprobs else None


def score_of(sampled: Sampled | Exception) -> Score:
    if isinstance(sampled, Exception):
        raise sampled
    if not math.isfinite(sampled[1]):
        raise broken_logits()
    top = sampled[2] if len(sampled) == 3 else ()
    ranked = sorted((-max(logprob, LEAST_LOGPROB), token_id) for token_id, logprob in top)
    return Score(max(sampled[1], LEAST_LOGPROB), tuple((i, -surprise) for surprise, i in ranked))


def sample_params(request: Request, position: int) -> SampleParams:
    """Returns how to sample the token at that position of a request's reply."""
    sampling = request.sampling
    return SampleParams(
        sampling.temperature,
        min(sampling.top_k, 2**31),
        sampling.top_p,
        sampling.min_p,
        uniform(sampling.seed, position),
        request.logprobs,
    )


def broken_logits() -> GenerationError:
    return GenerationError(
        "the model produced NaN or infinity among its logits. "
        "Check its weights, or try a wider option.dtype."
    )


def uniform(seed: int, position: int) -> float:
    """Returns a random number in [0, 1). It has no state, so a reply can resume from its tokens."""
    digest = hashlib.blake2b(b"%d:%d" % (seed, position), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48
