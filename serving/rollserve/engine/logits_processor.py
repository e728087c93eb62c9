"""Works out what a request's bias, penalties, bans and grammar do to its next token."""

from array import array

import numpy as np

from rollserve.engine.adjustment import Adjustment, TokenValues
from rollserve.engine.constraint import Constraint
from rollserve.engine.token_mask import TokenMask
from rollserve.engine.types import Request, TokenRules


def always_adjusts_logits(request: Request) -> bool:
    """Whether every token of the request needs a LogitsProcessor."""
    params = request.sampling
    return bool(
        params.repetition_penalty != 1
        or params.presence_penalty
        or params.frequency_penalty
        or params.logit_bias
        or params.no_repeat_ngram_size
        or request.rules != TokenRules()
        or request.grammar
    )


class LogitsProcessor:
    """Follows one sequence's tokens. It never sees the logits, which may be on a device."""

    def __init__(self, request: Request, constraint: Constraint | None, vocab_size: int) -> None:
        params = request.sampling
        self._request = request
        self._mask = TokenMask(request, constraint, vocab_size)
        self._bias = None
        if bias := params.logit_bias:
            values = np.fromiter(bias.values(), np.float64)
            self._bias = TokenValues(np.fromiter(bias, np.int32), values)
        penalised = request.context if params.repetition_penalty != 1 else ()
        self._seen = array("i", set(penalised))  # a token may be in it twice, which does no harm
        # The reply's distinct tokens, how often each has come, and where each is in those two.
        self._distinct, self._counts = array("i"), array("i")
        self._index_of: dict[int, int] = {}
        for token_id in request.generated:
            self._count(token_id)

    def push(self, token_id: int) -> None:
        """Records a generated token."""
        self._count(token_id)
        self._mask.push(token_id)

    def adjustment(self) -> Adjustment:
        """Returns the next token's. Raises RequestError if no token would be left."""
        allowed = self._mask.allowed()
        if self._mask.forced():
            return Adjustment(allowed=allowed, is_forced=True)
        params, repetition, occurrence = self._request.sampling, None, None
        if params.repetition_penalty != 1 and self._seen:
            penalties = np.full(len(self._seen), params.repetition_penalty, np.float64)
            repetition = TokenValues(np.array(self._seen), penalties)
        if self._counts and (params.presence_penalty or params.frequency_penalty):
            counts = np.array(self._counts, np.float64)
            penalties = params.presence_penalty + params.frequency_penalty * counts
            occurrence = TokenValues(np.array(self._distinct), -penalties)
        return Adjustment(self._bias, repetition, occurrence, allowed)

    def _count(self, token_id: int) -> None:
        if token_id not in self._index_of:
            self._index_of[token_id] = len(self._distinct)
            self._seen.append(token_id)
            self._distinct.append(token_id)
            self._counts.append(0)
        self._counts[self._index_of[token_id]] += 1
