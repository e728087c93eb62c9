"""Works out what a request's bias, penalties, bans and grammar do to its next token."""

from array import array
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.adjustment import Adjustment, TokenValues
from rollserve.engine.grammar import Constraint
from rollserve.engine.types import Request, TokenRules
from rollserve.errors import RequestError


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
        self._constraint = constraint
        self._vocab_size = vocab_size
        self._bias = None
        if bias := params.logit_bias:
            values = np.fromiter(bias.values(), np.float64)
            self._bias = TokenValues(np.fromiter(bias, np.int32), values)
        penalised = request.context if params.repetition_penalty != 1 else ()
        self._seen = array("i", set(penalised))  # a token may be in it twice, which does no harm
        # The reply's distinct tokens, how often each has come, and where each is in those two.
        self._distinct, self._counts = array("i"), array("i")
        self._index_of: dict[int, int] = {}
        self._ngrams = _Ngrams(request) if params.no_repeat_ngram_size else None
        self._bad_words = _BadWords(request) if request.rules.bad_words else None
        self._num_generated = 0
        for token_id in request.generated:
            self.push(token_id)

    def push(self, token_id: int) -> None:
        """Records a generated token."""
        if token_id not in self._index_of:
            self._index_of[token_id] = len(self._distinct)
            self._seen.append(token_id)
            self._distinct.append(token_id)
            self._counts.append(0)
        self._counts[self._index_of[token_id]] += 1
        self._num_generated += 1
        if self._ngrams:
            self._ngrams.push(token_id)
        if self._bad_words:
            self._bad_words.push(token_id)
        # A forced first token, such as a language's, comes before the text that a grammar holds.
        is_forced = self._num_generated == 1 and self._request.rules.forced_first is not None
        if self._constraint and not is_forced:
            self._constraint.push(token_id)

    def adjustment(self) -> Adjustment:
        """Returns the next token's. Raises RequestError if no token would be left."""
        if forced := self._forced():
            return Adjustment(allowed=self._only(forced), is_forced=True)
        params, repetition, occurrence = self._request.sampling, None, None
        if params.repetition_penalty != 1 and self._seen:
            penalties = np.full(len(self._seen), params.repetition_penalty, np.float64)
            repetition = TokenValues(np.array(self._seen), penalties)
        if self._counts and (params.presence_penalty or params.frequency_penalty):
            counts = np.array(self._counts, np.float64)
            penalties = params.presence_penalty + params.frequency_penalty * counts
            occurrence = TokenValues(np.array(self._distinct), -penalties)
        return Adjustment(self._bias, repetition, occurrence, self._allowed())

    def _allowed(self) -> NDArray[np.bool_] | None:
        """Returns which tokens may come next, or None if all may."""
        request, rules = self._request, self._request.rules
        bans = [rules.suppressed, self._bad_words.completions() if self._bad_words else ()]
        first_free_position = 0 if rules.forced_first is None else 1
        if self._num_generated == first_free_position:
            bans.append(rules.suppressed_first)
        # These two bans give way if the grammar allows nothing else.
        soft_bans = self._ngrams.repeats() if self._ngrams else []
        if self._num_generated < request.min_new_tokens:
            soft_bans += request.eos_token_ids | request.stop_token_ids
        if not (self._constraint or rules.allowed or any(bans) or soft_bans):
            return None

        allowed = self._only(rules.allowed) if rules.allowed else np.ones(self._vocab_size, bool)
        if self._constraint:
            self._constraint.mask(allowed)
        for token_ids in filter(None, bans):
            allowed[np.asarray(token_ids)] = False
        before = allowed[soft_bans]
        allowed[soft_bans] = False
        if self._constraint and not allowed.any():
            allowed[soft_bans] = before
        if not allowed.any():
            raise RequestError(
                f"{'The grammar' if self._constraint else 'min_new_tokens, no_repeat_ngram_size'} "
                "and the tokens that are banned or allowed leave no token to choose"
            )
        return allowed

    def _only(self, token_ids: Sequence[int]) -> NDArray[np.bool_]:
        allowed = np.zeros(self._vocab_size, bool)
        allowed[np.asarray(token_ids)] = True
        return allowed

    def _forced(self) -> Sequence[int]:
        """Returns the tokens of which the next must be one, if any are forced here."""
        request, rules = self._request, self._request.rules
        is_last = self._num_generated == request.max_new_tokens - 1
        if rules.forced_last and is_last and not self._constraint:
            return rules.forced_last
        if rules.forced_first is not None and not self._num_generated:
            return [rules.forced_first]
        return ()


class _BadWords:
    """Finds the tokens that would complete a banned run, which may have begun in the prompt."""

    def __init__(self, request: Request) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for *beginning, last in request.rules.bad_words:
            self._endings.setdefault(tuple(beginning), []).append(last)
        self._lengths = set(map(len, self._endings))
        self._recent = deque(request.context, maxlen=max(self._lengths))

    def push(self, token_id: int) -> None:
        self._recent.append(token_id)

    def completions(self) -> list[int]:
        recent = tuple(self._recent)
        tails = (recent[max(0, len(recent) - length) :] for length in self._lengths)
        return [token_id for tail in tails for token_id in self._endings.get(tail, ())]


class _Ngrams:
    """Finds the tokens that would repeat an n-gram that the prompt or the reply already has."""

    def __init__(self, request: Request) -> None:
        self._length = request.sampling.no_repeat_ngram_size - 1
        context = request.context
        num_early = max(0, len(context) - self._length)
        self._tokens = array("i", context[:num_early])
        # For each place: how many of the tokens just before it match the latest, up to n - 1.
        self._matches = np.zeros(num_early + 1, np.int8)
        for token_id in context[num_early:]:
            self.push(token_id)

    def push(self, token_id: int) -> None:
        self._tokens.append(token_id)
        longer = np.minimum(self._matches + 1, self._length)
        self._matches = np.insert(longer * (np.asarray(self._tokens) == token_id), 0, 0)

    def repeats(self) -> list[int]:
        followers = np.asarray(self._tokens)[self._matches[:-1] == self._length]
        return [int(token_id) for token_id in np.unique(followers)]
