"""Readers of a tool call's arguments, one for each syntax. All give JSON, as the text arrives."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import regex

_UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
_JSON_WORDS = {"true": True, "false": False, "null": None}


class NotArgumentsError(Exception):
    """The text is not arguments. A reader raises this only before it has given any JSON."""


class Read(NamedTuple):
    json: str = ""
    length: int = 0  # of the text that it has used
    is_done: bool = False


class Reader(Protocol):
    def read(self, text: str, is_last: bool) -> Read:
        """Reads on from the text that it has not yet used. It is called until it uses none."""


class JsonReader:
    """Passes a JSON object on as it was written."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._brackets = _Brackets("{}", '"')

    def read(self, text: str, is_last: bool) -> Read:
        length = self._brackets.scan(text)
        return Read(text[:length], length, self._brackets.are_closed)


class PythonReader:
    """Reads keyword arguments in brackets, such as `(city='Oslo', days=[1, 2])`."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._brackets = _Brackets("()", "\"'")
        self._length = 0  # scanned so far

    def read(self, text: str, is_last: bool) -> Read:
        self._length += self._brackets.scan(text[self._length :])
        if not (self._brackets.are_closed or is_last):
            return Read()
        try:
            call = ast.parse(f"f{text[: self._length]}", mode="eval").body
            if not isinstance(call, ast.Call) or call.args or not all(k.arg for k in call.keywords):
                raise NotArgumentsError
            values = {keyword.arg: _literal(keyword.value) for keyword in call.keywords}
            return Read(to_json(values), self._length, True)
        except _UNREADABLE:
            raise NotArgumentsError from None


class GemmaReader:
    """Reads Gemma 4's objects, whose keys are bare and whose strings lie between two QUOTEs."""

    QUOTE = '<|"|>'
    _BARE_KEY = regex.compile(r"(?<=[{,]\s*)[^\s{}\[\],:][^{}\[\],:]*?(?=\s*:)")

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._brackets = _Brackets("{}", "")
        self._parts: list[str] = []  # as JSON
        self._length = 0  # of the text that they came from

    def read(self, text: str, is_last: bool) -> Read:
        while True:
            bare, quote, rest = text[self._length :].partition(self.QUOTE)
            string, closing, _ = rest.partition(self.QUOTE)
            brackets = self._brackets.copy()
            length = brackets.scan(bare)
            if brackets.are_closed:
                whole = "".join([*self._parts, self._with_keys_quoted(bare[:length])])
                try:
                    return Read(to_json(json.loads(whole)), self._length + length, True)
                except _UNREADABLE:
                    raise NotArgumentsError from None
            if not closing:
                if is_last:
                    raise NotArgumentsError
                return Read()
            self._brackets = brackets
            self._parts += self._with_keys_quoted(bare), to_json(string)
            self._length += len(bare + quote + string + closing)

    def _with_keys_quoted(self, text: str) -> str:
        return str(self._BARE_KEY.sub(lambda key: to_json(key[0].strip('"')), text))


@dataclass(frozen=True)
class Tags:
    """A syntax with tags around each value, in which a string is written as it is."""

    opening: str  # a pattern with the group `key`, and perhaps `is_string`, which is true or false
    closing: str
    end: str  # of all the arguments
    has_own_lines: bool = False  # a newline on either side of a value is no part of it

    def __call__(self, schema: Mapping[str, Any]) -> "TagsReader":
        return TagsReader(self, schema)


class TagsReader:
    """Gives a string as it comes, and any other value once it is whole. The schema says which."""

    def __init__(self, tags: Tags, schema: Mapping[str, Any]) -> None:
        self._tags = tags
        self._next = regex.compile(rf"\s*(?:{tags.opening}|(?P<end>{regex.escape(tags.end)}))")
        properties = schema.get("properties")
        self._properties = properties if isinstance(properties, dict) else {}
        self._num_values = 0
        self._types: set[str] | None = None  # of the value that is being read
        self._is_at_start = False

    def read(self, text: str, is_last: bool) -> Read:
        if self._types is None:
            return self._between_values(text, is_last)
        if self._is_at_start and text:
            self._is_at_start = False
            if self._tags.has_own_lines and text[0] == "\n":
                return Read("", 1)
        value, closing, _ = text.partition(self._tags.closing)
        length, is_string = len(value + closing), self._types == {"string"}
        if not (closing or is_last):
            if not is_string:
                return Read()
            value = value[: length - partial_length(value, self._tags.closing)]
            length = len(value.removesuffix("\n"))  # which may prove to be the tag's
            return Read(to_json(value[:length])[1:-1], length)
        if not closing:  # it was cut off, and so stays unclosed
            return Read(to_json(value)[1:-1] if is_string else value, length)
        value = value.removesuffix("\n") if self._tags.has_own_lines else value
        written = to_json(value)[1:] if is_string else _typed(value, self._types)
        self._types = None
        return Read(written, length)

    def _between_values(self, text: str, is_last: bool) -> Read:
        found = self._next.match(text, partial=not is_last)
        if found and found.partial:
            return Read()
        if not found and not self._num_values:
            raise NotArgumentsError
        if not found:  # what follows is no part of the call, unless the reply was cut off here
            is_cut = self._next.match(text, partial=True)
            return Read() if is_cut else Read("}", 0, True)
        if found["end"]:
            return Read("}" if self._num_values else "{}", found.end(), True)
        key, is_string = found["key"], found.groupdict().get("is_string")
        declared = _types_in(self._properties.get(key))
        self._types = {"true": {"string"}, "false": set()}.get(is_string or "", declared)
        self._num_values += 1
        self._is_at_start = True
        before, quote = "{" if self._num_values == 1 else ", ", '"' * (self._types == {"string"})
        return Read(f"{before}{to_json(key)}: {quote}", found.end())


def to_json(value: Any) -> str:
    """Raises ValueError for what JSON cannot hold: NaN, or half of a surrogate pair."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    text.encode()
    return text


def partial_length(text: str, marker: str) -> int:
    """Returns the length of the longest beginning of `marker` with which `text` ends."""
    sizes = range(min(len(marker), len(text)), 0, -1)
    return next((size for size in sizes if text.endswith(marker[:size])), 0)


def _types_in(schema: Any) -> set[str]:
    """Returns the JSON types that a schema names. It is empty if any may do."""
    if not isinstance(schema, dict):
        return set()
    declared, choices = schema.get("type"), schema.get("anyOf") or schema.get("oneOf")
    if declared:
        return set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    if isinstance(values := schema.get("enum"), list) and all(isinstance(v, str) for v in values):
        return {"string"}
    each = list(map(_types_in, choices)) if isinstance(choices, list) else []
    return set().union(*each) if all(each) else set()


def _typed(text: str, types: set[str]) -> str:
    """Returns a value as JSON. Templates print some as Python does, and models follow them."""
    names = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
    for parse in (json.loads, lambda text: _literal(ast.parse(text.strip(), mode="eval").body)):
        try:
            value = parse(text)
            name = "null" if value is None else names.get(type(value))
            if "string" not in types or name in types or (name == "integer" and "number" in types):
                return to_json(value)
        except _UNREADABLE:
            continue
    return to_json(text)


class _WithJsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(_WithJsonWords().visit(node))


@dataclass
class _Brackets:
    """Finds where a bracket closes, in text that comes in pieces and begins with that bracket."""

    pair: str
    quotes: str
    depth: int = 0
    open_quote: str = ""
    is_escaped: bool = False
    are_closed: bool = False

    def copy(self) -> "_Brackets":
        return _Brackets(**vars(self))

    def scan(self, text: str) -> int:
        """Returns how many characters of the next piece are within the brackets."""
        for index, letter in enumerate(text):
            if self.is_escaped:
                self.is_escaped = False
            elif self.open_quote:
                self.is_escaped = letter == "\\"
                self.open_quote = "" if letter == self.open_quote else self.open_quote
            elif letter in self.quotes:
                self.open_quote = letter
            elif letter in self.pair:
                self.depth += 1 if letter == self.pair[0] else -1
                if not self.depth:
                    self.are_closed = True
                    return index + 1
        return len(text)
