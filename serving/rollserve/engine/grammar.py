"""Constrains a reply to a grammar, with llguidance."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.tokenizer import Tokenizer
from rollserve.errors import RequestError

if TYPE_CHECKING:  # it is imported with the first grammar, so that the engine runs without it
    from llguidance import LLMatcher, LLTokenizer


class Vocabulary(NamedTuple):
    """What compiling a grammar needs of a model, in a form that can go to another process."""

    tokenizer_json: str | None
    added_tokens: list[str]
    size: int
    eos_token_ids: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer, size: int, eos_token_ids: Collection[int]) -> Vocabulary:
        pretrained = tokenizer.pretrained
        backend = getattr(pretrained, "backend_tokenizer", None)
        return cls(
            backend.to_str() if backend else None,
            list(pretrained.get_added_vocab()),
            max(size, len(pretrained)),
            sorted(eos_token_ids),
        )


class Constraint:
    """One sequence's state in its grammar. EOS is allowed only where the grammar may end."""

    def __init__(self, compiled: LLMatcher, after: int | None) -> None:
        """With `after`, the grammar applies only once that token has been generated."""
        self._matcher = compiled.deep_copy()
        self._waiting_for = after

    def copy(self) -> Constraint:
        return Constraint(self._matcher, self._waiting_for)

    def mask(self, allowed: NDArray[np.bool_]) -> None:
        """Clears the tokens that the grammar does not allow next."""
        if self._waiting_for is None:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check()
            allowed &= np.unpackbits(bits, count=len(allowed), bitorder="little").view(bool)

    def push(self, token_id: int) -> None:
        if self._waiting_for is None:
            self._matcher.consume_token(token_id)
            self._check()
        elif token_id == self._waiting_for:
            self._waiting_for = None

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher)


class MatcherBuilder:
    """Compiles grammars for one model's vocabulary, from any thread."""

    def __init__(self, describe: Callable[[], Vocabulary]) -> None:
        self._describe = describe
        self._added_tokens: list[str] = []
        self._loading = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def build(self, source: str) -> LLMatcher:
        from llguidance import LLMatcher

        tokenizer, plain = self._vocabulary(), source.replace("\\", "")
        if any(name in plain for name in self._added_tokens):
            # Text that the grammar forces is tokenized as usual, which models know best. But for
            # the likes of `<think>` that gives a token which llguidance then rejects.
            source = '%llguidance {"no_forcing": true}\n' + source
        matcher = LLMatcher(tokenizer, source, log_level=0)
        matcher.compute_bitmask()  # the lexer is built lazily, so the first mask is the slow one
        if matcher.is_error():
            raise _refusal(matcher)
        return matcher

    def _vocabulary(self) -> LLTokenizer:
        """Returns llguidance's tokenizer.

        It is built on first use, since it takes tens of megabytes that most servers never need.
        """
        from llguidance import LLTokenizer

        with self._loading:
            if self._tokenizer is None:
                tokenizer_json, self._added_tokens, size, eos_ids = self._describe()
                if not (eos_ids and tokenizer_json):
                    raise RequestError("Structured output needs a tokenizer.json and an EOS token")
                try:
                    self._tokenizer = LLTokenizer(tokenizer_json, n_vocab=size, eos_token=eos_ids)
                except ValueError as error:
                    reason = str(error)[:300]
                    raise RequestError(
                        f"Structured output cannot read this tokenizer: {reason}"
                    ) from None
            return self._tokenizer


def _refusal(matcher: LLMatcher) -> RequestError:
    """Turns a matcher's error into a RequestError, without its dump of the grammar and state."""
    message = matcher.get_error().partition("<state>")[0]
    lines = (line.strip() for line in message.splitlines() if not re.match(r" *(\d+ \||\^)", line))
    reason = " ".join(filter(None, lines))[:400]
    if "NoExtension" in reason:
        reason = "no text fits it"
    remedy = ". Use fewer or smaller repetitions" if "too many" in reason.lower() else ""
    if "Unimplemented keys" in reason:
        remedy = '. To have them ignored, put "x-guidance": {"lenient": true} in the schema'
    return RequestError(f"The schema or pattern cannot be used: {reason}{remedy}", "grammar")
