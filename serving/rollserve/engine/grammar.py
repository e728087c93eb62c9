"""Holds a reply to a grammar, by llguidance. Grammars are compiled off the engine's thread."""

import re
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from rollserve.engine.types import Grammar, ModelCard
from rollserve.errors import GenerationError, RequestError


class Constraint:
    """One reply's place in its grammar. An EOS token is allowed just where the grammar may end."""

    def __init__(self, matcher: LLMatcher, after: int | None) -> None:
        self._matcher = matcher
        self._waiting_for = after

    def mask(self, scores: NDArray[np.floating]) -> None:
        if self._waiting_for is None:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
            self._check()
            scores[allowed[: len(scores)] == 0] = -np.inf

    def push(self, token_id: int) -> None:
        if self._waiting_for is None:
            self._matcher.consume_token(token_id)
            self._check()
        elif token_id == self._waiting_for:
            self._waiting_for = None

    def _check(self) -> None:
        if self._matcher.is_error():
            raise GenerationError(f"the grammar could not be followed: {_reason(self._matcher)}")


class Compiler:
    def __init__(self, model: ModelCard) -> None:
        self._model = model
        self._pool = ThreadPoolExecutor(2, "grammar")  # so that a slow one holds up no other
        self._compiled = lru_cache(maxsize=32)(self._compile)
        self._loading = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def submit(self, grammar: Grammar) -> Future[Constraint]:
        return self._pool.submit(
            lambda: Constraint(self._compiled(grammar.source).deep_copy(), grammar.after)
        )

    def _compile(self, source: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary(), source, log_level=0)
        matcher.compute_bitmask()  # the lexer is built lazily, so the first mask is the dear one
        if matcher.is_error():
            raise RequestError(f"The schema or pattern cannot be used: {_reason(matcher)}")
        return matcher

    def _vocabulary(self) -> LLTokenizer:
        """Made on first use, since it takes tens of megabytes that most servers never need."""
        model, pretrained = self._model, self._model.tokenizer.pretrained
        with self._loading:
            if self._tokenizer is None:
                if not (model.eos_token_ids and hasattr(pretrained, "backend_tokenizer")):
                    raise RequestError("Structured output needs a tokenizer.json and an EOS token")
                try:
                    self._tokenizer = LLTokenizer(
                        pretrained.backend_tokenizer.to_str(),
                        n_vocab=max(model.vocab_size, len(pretrained)),
                        eos_token=sorted(model.eos_token_ids),
                    )
                except ValueError as error:
                    reason = str(error)[:300]
                    raise RequestError(
                        f"Structured output cannot read this tokenizer: {reason}"
                    ) from None
            return self._tokenizer


def _reason(matcher: LLMatcher) -> str:
    """Without the listing of the grammar, and of the parser's state, that comes with it."""
    message = matcher.get_error().partition("<state>")[0]
    lines = (line.strip() for line in message.splitlines() if not re.match(r" *(\d+ \||\^)", line))
    return " ".join(filter(None, lines))[:400]
