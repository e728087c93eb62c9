"""Holds one reply to its grammar, after any thought, unless it calls a tool instead."""

from __future__ import annotations

from copy import copy
from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.grammar import refusal
from rollserve.engine.types import Grammar, Starts, Thought

if TYPE_CHECKING:
    from llguidance import LLMatcher

_Part = Literal["thought", "answer", "call"]


class Constraint:
    """One sequence's state in its grammar. EOS is allowed only where the grammar may end.

    Where a reply may go several ways, it follows them all until its tokens have ruled some out.
    """

    def __init__(self, compiled: LLMatcher, grammar: Grammar) -> None:
        self._compiled = compiled
        self._grammar = grammar
        self._free_in: _Part | None = None  # a thought or a call, to which no grammar applies
        self._matcher: LLMatcher | None = None  # once the answer may have begun
        self._ways: list[tuple[tuple[int, ...], _Part]] = []  # the tokens left to each part
        self._offer(grammar.starts, grammar.thought)

    def copy(self) -> Constraint:
        twin = copy(self)
        twin._matcher = self._matcher.deep_copy() if self._matcher else None
        return twin

    def mask(self, allowed: NDArray[np.bool_]) -> None:
        """Clears the tokens that may not come next."""
        if self._free_in == "thought":
            allowed[list(self._grammar.banned_in_thought)] = False
        if self._free_in:
            return
        if self._matcher:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            _check(self._matcher)
            own = np.unpackbits(bits, count=len(allowed), bitorder="little").view(bool)
        else:
            own = np.zeros_like(allowed)
        if self._ways:
            own[[tokens[0] for tokens, _ in self._ways]] = True
        allowed &= own

    def push(self, token_id: int) -> None:
        thought = self._grammar.thought
        if thought and self._free_in == "thought" and (token_id,) == thought.closer:
            self._offer(self._grammar.starts_after_thought, None)
        elif not self._free_in:
            ways = [(tokens[1:], part) for tokens, part in self._ways if tokens[0] == token_id]
            if self._matcher and ways and not self._matcher.validate_tokens([token_id]):
                self._matcher = None
            elif self._matcher:
                self._matcher.consume_token(token_id)
                _check(self._matcher)
            self._follow(ways)

    def _offer(self, starts: Starts, thought: Thought | None) -> None:
        ways: list[tuple[tuple[int, ...], _Part]] = [(starts.answer, "answer")]
        ways += [(tokens, "call") for tokens in starts.calls]
        self._follow([*ways, (thought.opener, "thought")] if thought else ways)

    def _follow(self, ways: list[tuple[tuple[int, ...], _Part]]) -> None:
        reached = [part for tokens, part in ways if not tokens]
        self._ways = [(tokens, part) for tokens, part in ways if tokens]
        self._free_in = next((part for part in reversed(reached) if part != "answer"), None)
        if self._free_in:
            self._matcher = None
        elif reached:
            self._matcher = self._compiled.deep_copy()


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise refusal(matcher)
