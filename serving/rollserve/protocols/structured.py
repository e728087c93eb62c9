"""Structured output: turns each way in which clients ask for it into a Lark grammar."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from llguidance import regex_to_lark
from pydantic import AliasChoices, AliasPath, Field, model_validator

from rollserve import framing
from rollserve.engine.types import Grammar
from rollserve.errors import RequestError
from rollserve.protocols.schema import Schema, Text

MAX_GRAMMAR_BYTES = 1 << 20
MAX_CHOICES = 4096

# A model that may put whitespace anywhere can go on doing so until it runs out of tokens.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bB]")  # look-around, and back-references
_COMBINERS = {"anyOf", "oneOf", "$ref"}
_OWN_CONSTRAINTS = {"properties", "required", "minProperties", "items", "prefixItems"}

# llguidance's own dates allow a year 0, and 29 February in any year.
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_FOURTH = "0[48]|[2468][048]|[13579][26]"
_LEAP_YEAR = f"[0-9][0-9]({_FOURTH})|({_FOURTH})00"
_REAL_DATE = f"^(({_YEAR})-(0[13-9]|1|02-[01]|02-2[0-8])|({_LEAP_YEAR})-02-29)"


class Format(Schema):
    """OpenAI's `response_format`, or TGI's `grammar`."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: Any = Field(None, validation_alias=AliasChoices("value", "schema"))
    json_schema: dict[str, Any] | None = None

    def rule(self) -> str | None:
        """Returns the body of the Lark rule for this format, or None for free text."""
        if self.type == "text":
            return None
        if self.type == "regex":
            return _regex_rule(self.value)
        if self.type != "json_schema":
            return json_rule({"type": "object"} if self.value is None else self.value)
        named = self.json_schema or self.value
        if not (isinstance(named, dict) and "schema" in named):
            raise RequestError('A json_schema format should have "json_schema": {"schema": {...}}')
        return json_rule(named["schema"])


def _guided(kind: str) -> Any:
    """Returns a field that accepts vLLM's `guided_KIND` and its newer `structured_outputs.KIND`."""
    newer = AliasPath("structured_outputs", kind)
    return Field(None, validation_alias=AliasChoices(f"guided_{kind}", newer))


_Choices = Annotated[list[Text], Field(min_length=1, max_length=MAX_CHOICES, fail_fast=True)]


class Structured(Schema):
    response_format: Format | None = None
    grammar: Format | None = None
    guided_json: Any = _guided("json")
    guided_regex: Text | None = _guided("regex")
    guided_choice: _Choices | None = _guided("choice")
    json_object: bool | None = Field(
        None, validation_alias=AliasPath("structured_outputs", "json_object")
    )

    @model_validator(mode="before")
    @classmethod
    def _outputs_are_an_object(cls, data: Any) -> Any:
        """Refuses a `structured_outputs` that is not an object, which would constrain nothing."""
        if isinstance(data, dict) and not isinstance(data.get("structured_outputs") or {}, dict):
            raise RequestError('structured_outputs should be an object, such as {"json": SCHEMA}')
        return data

    def constraint(self) -> Grammar | None:
        """Returns the grammar that the request asks for, if any. It may ask in only one way."""
        rules = [form.rule() for form in (self.response_format, self.grammar) if form]
        if self.guided_json is not None:
            rules.append(json_rule(self.guided_json))
        if self.json_object:
            rules.append(json_rule({"type": "object"}))
        if self.guided_regex:
            rules.append(_regex_rule(self.guided_regex))
        if self.guided_choice:
            rules.append(_choice_rule(self.guided_choice))
        given = [rule for rule in rules if rule]
        if len(given) > 1:
            raise RequestError(
                "Give only one of response_format, grammar, the guided_ fields and the "
                "keys of structured_outputs"
            )
        if self.guided_choice:  # as one terminal, since a rule has at most 2,000 alternatives
            return grammar_of({"start": "CHOICE", "CHOICE": given[0]})
        return grammar_of({"start": given[0]}) if given else None


def grammar_of(rules: Mapping[str, str]) -> Grammar:
    source = "".join(f"{name}: {rule}\n" for name, rule in rules.items())
    source.encode()  # raises on a lone surrogate
    return Grammar(source)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def compact(schema: Any) -> str:
    return json.dumps(schema, ensure_ascii=False, separators=framing.COMPACT)


def json_rule(schema: Any, is_lenient: bool = False) -> str:
    """Returns the body of a Lark rule that matches a JSON schema, given as an object or as text.

    If it `is_lenient`, what cannot be enforced is left out, and is not refused.
    """
    try:  # a copy, since the chat template may yet show this one to the model
        schema = json.loads(
            check_grammar_size(schema if isinstance(schema, str) else compact(schema))
        )
    except ValueError as error:
        raise RequestError(f"The schema is not JSON: {error}") from None
    options = schema.get("x-guidance", {}) if isinstance(schema, dict) else None
    if not isinstance(options, dict):
        raise RequestError('The schema should be an object, such as {"type": "object"}')
    _close_objects(schema)
    for node, _ in _nodes(schema, is_shared=False):
        if is_lenient and _NOT_REGULAR.search(str(node.get("pattern", ""))):
            del node["pattern"]
        if node.get("format") in ("date", "date-time"):
            node.setdefault("pattern", _REAL_DATE)
    options = {"lenient": True} | options if is_lenient else options
    return f"%json {json.dumps(schema | {'x-guidance': _ONE_LINE | options})}"


def _regex_rule(pattern: Any) -> str:
    if not (pattern and isinstance(pattern, str)):
        raise RequestError("A regex format should have its pattern as its value")
    check_grammar_size(pattern)
    num_trailing_backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if num_trailing_backslashes % 2:
        raise RequestError("The pattern ends in a lone backslash. Write it as two")
    return f"/{regex_to_lark(pattern, 'dws')}/"  # Unicode's classes soon make a lexer too large


def _choice_rule(choices: list[str]) -> str:
    check_grammar_size("".join(choices))
    return " | ".join(map(literal, choices))


def check_grammar_size(text: str) -> str:
    if len(text.encode()) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"A schema or pattern should be at most {MAX_GRAMMAR_BYTES} bytes")
    return text


def _close_objects(schema: dict[str, Any]) -> None:
    """Sets `additionalProperties: false` on objects that list their properties.

    JSON Schema allows unlisted properties by default, and models then invent them. A value that
    several schemas describe is left open, since each would forbid the others' properties.
    """
    nodes = list(_nodes(schema, is_shared=False))
    if any(is_shared and "$ref" in node for node, is_shared in nodes):
        return  # the reference may point at any of the other nodes
    for node, is_shared in nodes:
        listed = node.get("properties")
        required = node.get("required", [])
        if listed and isinstance(listed, dict) and isinstance(required, list) and not is_shared:
            needs_more = any(str(name) not in listed for name in required)
            if not (needs_more or "minProperties" in node):
                node.setdefault("additionalProperties", False)


def _nodes(schema: Any, is_shared: bool) -> Iterator[tuple[dict[str, Any], bool]]:
    """Yields the schema and each within it, with whether another describes the same value."""
    if isinstance(schema, list):
        for member in schema:
            yield from _nodes(member, is_shared)
    elif isinstance(schema, dict):
        parts = schema.get("allOf")
        num_sources = len(schema.keys() & _COMBINERS)
        if schema.keys() & _OWN_CONSTRAINTS:
            num_sources += 1
        if isinstance(parts, list):
            num_sources += len(parts)
        is_shared = is_shared or num_sources > 1
        yield schema, is_shared
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _nodes(schema.get(key), is_shared)
        for key in ("properties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _nodes(list(named.values()), is_shared)
