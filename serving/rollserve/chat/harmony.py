"""A streaming parser of gpt-oss's replies, which are a run of messages in the Harmony format."""

import regex

from rollserve.chat.arguments import partial_length
from rollserve.chat.formats import HARMONY
from rollserve.chat.parser import Expected, Kind, Piece, ResponseParser

CALL_STARTS = ("<|channel|>commentary to=functions", " to=functions")

_STARTS = ("<|start|>", "<|channel|>")
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
# Such as `<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>`.
_HEADER = regex.compile(r"(?:(?:<\|(?:start|channel|constrain)\|>| to=)[^<]{0,200}+)+<\|message\|>")


class HarmonyParser:
    """It has ResponseParser's interface, and leaves a forced call in the answer to one of those."""

    markers = (*_STARTS, *_ENDS, "<|constrain|>", "<|message|>")

    def __init__(self, calls: Expected) -> None:
        self._calls = calls
        self._answer = ResponseParser(Expected() if calls.format is HARMONY else calls)
        self._text = ""  # what has been fed and not yet parsed
        self._kind: Kind | None = None  # of the message that is being read
        self._has_called = self._has_answered = False

    @property
    def has_called(self) -> bool:
        return self._has_called or self._answer.has_called

    def feed(self, text: str, is_last: bool) -> list[Piece]:
        self._text += text
        pieces: list[Piece] = []
        while self._text and (self._read_body if self._kind else self._read_header)(
            pieces, is_last
        ):
            pass
        if is_last and self._has_answered:
            pieces += self._answer.feed("", is_last)
        return pieces

    def _read_header(self, pieces: list[Piece], is_last: bool) -> bool:
        """Begins a message, or returns False to wait for more. One with no header is content."""
        header = _HEADER.match(self._text, partial=True)
        if header and header.partial and not is_last:
            return False
        if not header or header.partial:
            start = next((each for each in _STARTS if self._text.startswith(each)), "")
            self._kind, self._text = "content", self._text[len(start) :]
            return True
        self._text = self._text[header.end() :]
        self._kind = "reasoning" if "<|channel|>analysis" in header[0] else "content"
        to = regex.search(r" to=(?:functions\.)?([^\s<]+)", header[0])
        is_function = " to=functions." in header[0]
        if to and self._calls.format is HARMONY and self._calls.allows(to[1], is_function):
            self._kind, self._has_called = "arguments", False
            pieces.append(Piece("name", to[1]))
        return True

    def _read_body(self, pieces: list[Piece], is_last: bool) -> bool:
        text, kind, markers = self._text, self._kind, (*_STARTS, *_ENDS)
        assert kind
        end, found = min(((text.find(m), m) for m in markers if m in text), default=(-1, None))
        if found is None:
            end = len(text) - (0 if is_last else max(partial_length(text, m) for m in markers))
        if end and kind == "content":
            self._has_answered = True
            pieces += self._answer.feed(text[:end], False)
        elif end:
            pieces.append(Piece(kind, text[:end]))
        self._text = text[end + (len(found) if found in _ENDS else 0) :]
        if found:
            self._has_called |= kind == "arguments"
            self._kind = None
        return found is not None
