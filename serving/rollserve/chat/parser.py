"""A streaming parser that splits a reply into reasoning, content and tool calls.

The result is the same however the text is divided into tokens. Text that looks like a tool call
and proves not to be one comes out as content.
"""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Optional

import regex

from rollserve.chat.arguments import NotArgumentsError, Reader, partial_length, to_json
from rollserve.chat.formats import OBJECT_HEAD, CallFormat, ThoughtFormat

Kind = Literal["reasoning", "content", "name", "arguments"]
# A state reads what it can of the text, and returns the next state, or None to wait for more.
_State = Callable[[], Optional["_State"]]


class Piece(NamedTuple):
    """A fragment of the reply, and which part of the message it belongs to."""

    kind: Kind  # a name begins a call
    text: str


class Expected(NamedTuple):
    """The calls that a reply may make."""

    format: CallFormat | None = None  # in which to look for them
    schemas: Mapping[str, Mapping[str, Any]] = {}  # of the tools, by name
    forced: str | None = None  # the tool whose arguments the whole answer is
    is_closed: bool = False  # a call to any other tool is content

    def allows(self, name: str, is_marked: bool) -> bool:
        """Whether a name is a call's. With no opener before it, it has to be a tool's."""
        return name in self.schemas or (is_marked and not self.is_closed)


class _Patterns(NamedTuple):
    gap: Any  # what may come before a call, and between two
    head: Any
    tail: Any


@lru_cache
def _patterns(form: CallFormat) -> _Patterns:
    gaps = [*map(regex.escape, (*form.openers, *form.markers)), r"[\s\[\],;]"]
    return _Patterns(*map(regex.compile, (f"(?:{'|'.join(gaps)})*", form.head, form.tail)))


class ResponseParser:
    """A state machine over one reply's text. Each state is a method that returns the next."""

    def __init__(
        self, calls: Expected, thoughts: ThoughtFormat | None = None, is_thinking: bool = False
    ) -> None:
        """If it `is_thinking`, the prompt has already opened a thought."""
        self._calls = calls
        self._format = calls.format or CallFormat()
        self._patterns = _patterns(self._format)
        self._opener, self._closer = thoughts[:2] if thoughts else ("", "")
        self._state: _State = self._answer
        if thoughts:
            self._state = self._reasoning if is_thinking else self._start
        self._text = ""  # what has been fed and not yet parsed
        self._is_last = False
        self._pieces: list[Piece] = []
        self._num_calls = 0
        self._is_in_call = False

    @property
    def markers(self) -> list[str]:
        """The markup that it looks for, whose special tokens' text must be restored for it."""
        return [*self._format.openers, *self._format.markers, self._opener, self._closer]

    @property
    def has_called(self) -> bool:
        """Whether the reply has called a tool, and was not cut off inside the arguments."""
        return self._num_calls > 0 and not self._is_in_call

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        """Parses more text, and returns the pieces that are now certain."""
        self._text += text
        self._is_last = is_last
        self._pieces = []
        while state := self._state():
            self._state = state
        return self._pieces

    def _start(self) -> _State | None:
        text = self._text.lstrip()
        if text.startswith(self._opener):
            self._text = text[len(self._opener) :]
            return self._reasoning
        return None if self._opener.startswith(text) and not self._is_last else self._answer

    def _reasoning(self) -> _State | None:
        found = self._emit_until("reasoning", self._closer, *self._format.openers)
        if found == self._closer:
            self._text = self._text.lstrip()[len(found) :]
            return self._after_reasoning
        return self._call_in_reasoning if found else None

    def _call_in_reasoning(self) -> _State | None:
        """Holds the rest of a thought. A call in it is the reply's, unless an answer follows."""
        thought, _, answer = self._text.partition(self._closer)
        if not (answer.strip() or self._is_last):
            return None
        inner = ResponseParser(self._calls._replace(is_closed=True))
        pieces = [] if answer.strip() else inner.feed(thought, is_last=True)
        if inner.has_called:
            self._pieces += [
                p._replace(kind="reasoning") if p.kind == "content" else p for p in pieces
            ]
            self._num_calls += 1
        else:
            self._pieces.append(Piece("reasoning", thought.rstrip()))
        self._text = answer
        return self._after_reasoning

    def _after_reasoning(self) -> _State | None:
        self._text = self._text.lstrip()
        return self._answer if self._text else None

    def _answer(self) -> _State | None:
        if self._calls.forced:
            self._begin_call(self._calls.forced)
            return lambda: self._emit("arguments", len(self._text))
        return self._between_calls if self._format.bare_start else self._content

    def _content(self) -> _State | None:
        return self._between_calls if self._emit_until("content", *self._format.openers) else None

    def _between_calls(self) -> _State | None:
        """Decides whether a tool call starts here, waiting for more text if that is unclear."""
        form, text = self._format, self._text
        start = self._patterns.gap.match(text).end()
        gap, rest = text[:start], text[start:]
        is_marked = any(opener in gap for opener in form.openers)
        ends = (rest, gap[-1:] + rest)  # a marker may begin with a bracket
        markers = (*form.openers, *form.markers)
        if not self._is_last and any(each.startswith(end) for each in markers for end in ends):
            return None
        head = self._patterns.head.match(text, start, partial=not self._is_last)
        if head and head.partial:
            return None
        if head and self._calls.allows(head["name"], is_marked):
            return self._arguments(head["name"], start, head.end())
        if not head and rest.startswith("{") and OBJECT_HEAD in form.head:
            try:
                call, end = json.JSONDecoder().raw_decode(text, start)
                if self._whole_call(call, is_marked):
                    self._text = text[end:]
                    return self._between_calls
            except (ValueError, RecursionError):
                if not self._is_last:
                    return None
        return self._not_a_call(start)

    def _not_a_call(self, gap_length: int) -> _State:
        gap = self._text[:gap_length]
        if self._num_calls and not any(opener in gap for opener in self._format.openers):
            self._text = self._text[gap_length - gap.endswith("[") :]  # the last call's punctuation
        else:
            self._emit("content", gap_length)
        return self._content

    def _whole_call(self, call: dict[str, object], is_marked: bool) -> bool:
        """Emits a complete JSON object as a tool call, and returns whether it is one.

        This is for a call whose keys come in another order, so that it could not be streamed.
        """
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        is_call = call.keys() <= {"name", "arguments", "parameters", "id", "type"}
        is_call &= is_marked or arguments is not None
        if not (is_call and isinstance(name, str) and self._calls.allows(name, is_marked)):
            return False
        text = arguments if isinstance(arguments, str) else to_json(arguments or {})
        to_json([name, text])  # which raises for half of a surrogate pair
        self._begin_call(name)
        self._pieces.append(Piece("arguments", text))
        return True

    def _arguments(self, name: str, gap_length: int, start: int) -> _State:
        """Returns the state that reads a call's arguments. The call begins with their first."""
        reader: Reader = self._format.reader(self._calls.schemas.get(name, {}))

        def state() -> _State | None:
            offset = 0 if self._is_in_call else start
            try:
                text, length, is_done = reader.read(self._text[offset:], self._is_last)
            except NotArgumentsError:
                return self._not_a_call(gap_length)
            if text and not self._is_in_call:
                self._begin_call(name)
                self._is_in_call = True
            if self._is_in_call:
                self._pieces += [Piece("arguments", text)] if text else []
                self._text = self._text[offset + length :]
            self._is_in_call &= not is_done
            return self._tail if is_done else state if length else None

        return state

    def _tail(self) -> _State | None:
        tail = self._patterns.tail.match(self._text, partial=not self._is_last)
        if tail and tail.partial:
            return None
        self._text = self._text[tail.end() if tail else 0 :]
        return self._between_calls

    def _begin_call(self, name: str) -> None:
        self._num_calls += 1
        self._pieces.append(Piece("name", name))

    def _emit_until(self, kind: Kind, *markers: str) -> str | None:
        """Emits the text before the first of the markers, and returns that, if one was found.

        The marker, or a possible start of one, stays in the text with the whitespace before it.
        """
        text = self._text
        end, found = min(((text.find(m), m) for m in markers if m in text), default=(-1, None))
        if found is None and (self._is_last or not markers):
            self._emit(kind, len(text))
            return None
        if found is None:
            end = len(text) - max(partial_length(text, marker) for marker in markers)
        self._emit(kind, len(text[:end].rstrip()))
        return found

    def _emit(self, kind: Kind, length: int) -> None:
        if length:
            self._pieces.append(Piece(kind, self._text[:length]))
            self._text = self._text[length:]
