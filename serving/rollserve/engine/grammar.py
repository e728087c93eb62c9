"""Compiles grammars for a model's vocabulary, with llguidance."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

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
            source += '\n%llguidance {"no_forcing": true}'
        matcher = LLMatcher(tokenizer, source, log_level=0)
        matcher.compute_bitmask()  # the lexer is built lazily, so the first mask is the slow one
        if matcher.is_error():
            raise refusal(matcher)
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


def refusal(matcher: LLMatcher) -> RequestError:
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
