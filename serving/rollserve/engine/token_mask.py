"""Works out which tokens a request's grammar, bans and forced tokens allow next."""

from array import array
from collections import deque
from collections.abc import Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.constraint import Constraint
from rollserve.engine.types import Request
from rollserve.errors import RequestError


class TokenMask:
    """Follows one sequence's tokens, from those that an earlier engine generated."""

    def __init__(self, request: Request, constraint: Constraint | None, vocab_size: int) -> None:
        self.num_generated = 0
        self._request = request
        self._constraint = constraint
        self._vocab_size = vocab_size
        self._ngrams = _Ngrams(request) if request.sampling.no_repeat_ngram_size else None
        self._bad_words = _BadWords(request) if request.rules.bad_words else None
        for token_id in request.generated:
            self.push(token_id)

    def copy(self) -> "TokenMask":
        twin = copy(self)
        twin._constraint = self._constraint.copy() if self._constraint else None
        twin._ngrams = self._ngrams.copy() if self._ngrams else None
        twin._bad_words = self._bad_words.copy() if self._bad_words else None
        return twin

    def push(self, token_id: int) -> None:
        """Records a generated token."""
        self.num_generated += 1
        if self._ngrams:
            self._ngrams.push(token_id)
        if self._bad_words:
            self._bad_words.push(token_id)
        # A forced first token, such as a language's, comes before the text that a grammar holds.
        is_forced = self.num_generated == 1 and self._request.rules.forced_first is not None
        if self._constraint and not is_forced:
            self._constraint.push(token_id)

    def allowed(self) -> NDArray[np.bool_] | None:
        """Returns which tokens may come next, or None if all may. Raises if none may."""
        if forced := self.forced():
            return self.only(forced)
        request, rules = self._request, self._request.rules
        bans = [rules.suppressed, self._bad_words.completions() if self._bad_words else ()]
        first_free_position = 0 if rules.forced_first is None else 1
        if self.num_generated == first_free_position:
            bans.append(rules.suppressed_first)
        # These two bans give way if the grammar allows nothing else.
        soft_bans = self._ngrams.repeats() if self._ngrams else []
        if self.num_generated < request.min_new_tokens:
            soft_bans += request.eos_token_ids | request.stop_token_ids
        if not (self._constraint or rules.allowed or any(bans) or soft_bans):
            return None

        allowed = self.only(rules.allowed) if rules.allowed else np.ones(self._vocab_size, bool)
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

    def only(self, token_ids: Sequence[int]) -> NDArray[np.bool_]:
        allowed = np.zeros(self._vocab_size, bool)
        allowed[np.asarray(token_ids)] = True
        return allowed

    def forced(self) -> Sequence[int]:
        """Returns the tokens of which the next must be one, if any are forced here."""
        request, rules = self._request, self._request.rules
        is_last = self.num_generated == request.max_new_tokens - 1
        if rules.forced_last and is_last and not self._constraint:
            return rules.forced_last
        if rules.forced_first is not None and not self.num_generated:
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

    def copy(self) -> "_BadWords":
        twin = copy(self)
        twin._recent = self._recent.copy()
        return twin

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

    def copy(self) -> "_Ngrams":
        twin = copy(self)
        twin._tokens = self._tokens[:]
        return twin

    def push(self, token_id: int) -> None:
        self._tokens.append(token_id)
        longer = np.minimum(self._matches + 1, self._length)
        self._matches = np.insert(longer * (np.asarray(self._tokens) == token_id), 0, 0)

    def repeats(self) -> list[int]:
        followers = np.asarray(self._tokens)[self._matches[:-1] == self._length]
        return [int(token_id) for token_id in np.unique(followers)]
