"""Has vLLM's scheduler apply our `TokenMask`, as its backend for structured output.

So grammars, bans and forced tokens mean here what they do on our own engine. vLLM's own lack some
of those, and more than 128 bad words or 1,024 allowed tokens would kill its GPU workers. All but
`MaskSpec` runs in the process of its engine core.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from rollserve.engine.constraint import Constraint
from rollserve.engine.grammar import MatcherBuilder, Vocabulary
from rollserve.engine.token_mask import TokenMask
from rollserve.engine.types import Request
from rollserve.errors import RequestError

_BITS = 32  # tokens in each number of vLLM's bitmask


class MaskSpec(msgspec.Struct):
    """What travels to the core, as JSON, in the place of a grammar's source."""

    request: Request
    matcher_key: str  # the same for requests that may share a compiled grammar
    replayed: Sequence[int]  # tokens that the reply must begin with


def scheduler(scheduler_class: Callable[..., Any], vocabulary: Path, **arguments: Any) -> Any:
    """Creates vLLM's scheduler, with our backend. The core calls this in place of the class."""
    created, manager = scheduler_class(**arguments), arguments["structured_output_manager"]

    def report(request_id: str, error: RequestError) -> None:
        created.requests[request_id].stop_reason = f"{error.cause} {error}"

    config = arguments["vllm_config"]
    sizes = config.model_config.get_vocab_size(), config.num_speculative_tokens
    manager.backend = _Backend(vocabulary, *sizes, report)
    manager.enable_in_reasoning = True  # a mask itself knows where a thought ends
    return created


def refusal_in(stop_reason: object) -> RequestError | None:
    """Returns the error with which a mask ended a request, given vLLM's last output for it."""
    if not isinstance(stop_reason, str):
        return None
    cause, _, message = stop_reason.partition(" ")
    return RequestError(message, "grammar" if cause == "grammar" else "bad_request")


class _SharedMatcher:
    def __init__(self) -> None:
        self.compiling = threading.Lock()
        self.compiled: Any = None


class _Backend:
    """vLLM's `StructuredOutputBackend`."""

    def __init__(
        self,
        vocabulary: Path,
        vocab_size: int,
        draft_length: int,
        report: Callable[[str, RequestError], None],
    ) -> None:
        self._builder = MatcherBuilder(
            lambda: msgspec.msgpack.decode(vocabulary.read_bytes(), type=Vocabulary)
        )
        self._vocab_size = vocab_size
        self._new_grammar = partial(_Grammar, draft_length=draft_length, report=report)
        self._finding = threading.Lock()
        self._matchers: WeakValueDictionary[str, _SharedMatcher] = WeakValueDictionary()

    def compile_grammar(self, kind: object, text: str, **_: object) -> "_Grammar":
        """Makes one request's grammar, on any of several threads."""
        spec, constraint = msgspec.json.decode(text, type=MaskSpec), None
        with self._finding:
            shared = self._matchers.setdefault(spec.matcher_key, _SharedMatcher())
        try:
            if grammar := spec.request.grammar:
                with shared.compiling:
                    shared.compiled = shared.compiled or self._builder.build(grammar.source)
                constraint = Constraint(shared.compiled, grammar)
            mask = TokenMask(spec.request, constraint, self._vocab_size)
        except RequestError as error:  # raised here, it would reach the caller with no message
            return self._new_grammar(_Position(error, ()), shared)
        return self._new_grammar(_Position(mask, spec.replayed), shared)

    def allocate_token_bitmask(self, num_rows: int) -> torch.Tensor:
        return torch.full((num_rows, -(-self._vocab_size // _BITS)), -1, dtype=torch.int32)

    def destroy(self) -> None:
        pass


class _Position:
    """A place in a reply, and the tokens that may come there."""

    def __init__(self, mask: TokenMask | RequestError, replayed: Sequence[int]) -> None:
        self._mask = mask
        self._replayed = replayed

    @cached_property
    def allowed(self) -> NDArray[np.bool_] | RequestError | None:
        """None if all tokens are, and an error if none is."""
        mask = self._mask
        if isinstance(mask, RequestError):
            return mask
        if mask.num_generated < len(self._replayed):
            return mask.only([self._replayed[mask.num_generated]])
        try:
            return mask.allowed()
        except RequestError as error:
            return error

    def after(self, token_id: int, is_final: bool) -> "_Position | RequestError":
        """Returns the next place. This one is of no more use, if the token `is_final`."""
        allowed = self.allowed
        if isinstance(allowed, RequestError):
            return allowed
        if allowed is not None and not allowed[token_id]:
            return RequestError("The model gives no chance to any token that is allowed")
        assert isinstance(self._mask, TokenMask)
        mask = self._mask if is_final else self._mask.copy()
        try:
            mask.push(token_id)
        except RequestError as error:
            return error
        return _Position(mask, self._replayed)


class _Grammar:
    """vLLM's `StructuredOutputGrammar`. It accepts draft tokens, and then rolls them back."""

    def __init__(
        self,
        start: _Position,
        shared: _SharedMatcher,
        draft_length: int,
        report: Callable[[str, RequestError], None],
    ) -> None:
        self._positions = deque([start], maxlen=1 + draft_length)  # the latest is the last
        self._shared = shared  # which is kept for as long as any request holds it
        self._is_final = not draft_length
        self._report = report

    def fill_bitmask(self, bitmask: torch.Tensor, row: int) -> None:
        allowed, bits = self._positions[-1].allowed, bitmask.numpy()[row].view(np.uint8)
        bits[:] = 255
        if isinstance(allowed, np.ndarray):  # after an error, any token ends the request
            packed = np.packbits(allowed, bitorder="little")
            bits[: len(packed)] = packed

    def accept_tokens(self, request_id: str, tokens: Sequence[int]) -> bool:
        for token_id in tokens:
            following = self._positions[-1].after(token_id, self._is_final)
            if isinstance(following, RequestError):
                self._report(request_id, following)
                return False
            self._positions.append(following)
        return True

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        """Returns as much of a draft as is allowed."""
        position = self._positions[-1]
        for count, token_id in enumerate(tokens):
            following = position.after(token_id, is_final=False)
            if isinstance(following, RequestError):
                return tokens[:count]
            position = following
        return tokens

    def rollback(self, num_tokens: int) -> None:
        for _ in range(num_tokens):
            self._positions.pop()

    def is_terminated(self) -> bool:
        return False  # a reply ends by its EOS token, which the mask allows when it may
