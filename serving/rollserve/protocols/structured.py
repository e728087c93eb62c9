"""Structured output: the ways in which clients ask for it, each turned into a Lark grammar."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from llguidance import regex_to_lark
from pydantic import Field

from rollserve.engine.types import Grammar
from rollserve.errors import RequestError
from rollserve.protocols.schema import Schema, Text

MAX_GRAMMAR_LENGTH = 1 << 20

# A model that may put whitespace anywhere can go on doing so until it runs out of tokens.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_COMBINERS = {"anyOf", "oneOf", "$ref"}


class Format(Schema):
    """OpenAI's `response_format`, or TGI's `grammar`."""

    type: Literal["text", "json", "json_object", "json_schema", "regex"]
    value: Any = None
    json_schema: dict[str, Any] | None = None

    def rule(self) -> str | None:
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


class Structured(Schema):
    response_format: Format | None = None
    grammar: Format | None = None
    guided_json: Any = None
    guided_regex: Text | None = None
    guided_choice: Annotated[list[Text], Field(min_length=1, fail_fast=True)] | None = None

    def constraint(self) -> Grammar | None:
        rules = [
            self.response_format and self.response_format.rule(),
            self.grammar and self.grammar.rule(),
            self.guided_json is not None and json_rule(self.guided_json),
            self.guided_regex and _regex_rule(self.guided_regex),
            self.guided_choice and " | ".join(map(literal, self.guided_choice)),
        ]
        if len(given := list(filter(None, rules))) > 1:
            raise RequestError("Give only one of response_format, grammar and the guided_ fields")
        return grammar_of({"start": str(given[0])}) if given else None


def grammar_of(rules: Mapping[str, str]) -> Grammar:
    source = "".join(f"{name}: {rule}\n" for name, rule in rules.items())
    if len(source) > MAX_GRAMMAR_LENGTH:
        raise RequestError(f"A schema or pattern should be at most {MAX_GRAMMAR_LENGTH} characters")
    return Grammar(source)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_rule(schema: Any) -> str:
    try:  # a copy, since the chat template may yet show this one to the model
        schema = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
    except ValueError as error:
        raise RequestError(f"The schema is not JSON: {error}") from None
    if not (isinstance(schema, dict) and isinstance(options := schema.get("x-guidance", {}), dict)):
        raise RequestError('The schema should be an object, such as {"type": "object"}')
    _close_objects(schema)
    return f"%json {json.dumps(schema | {'x-guidance': _ONE_LINE | options})}"


def _regex_rule(pattern: Any) -> str:
    if not (pattern and isinstance(pattern, str)):
        raise RequestError("A regex format should have its pattern as its value")
    return f"/{regex_to_lark(pattern, '')}/"


def _close_objects(schema: dict[str, Any]) -> None:
    """JSON Schema allows unlisted properties unless told not to, and models then invent them.

    Not where one object is described in several places, each of which would bar the others'.
    """
    nodes = list(_nodes(schema))
    if any("allOf" in n or ("properties" in n and n.keys() & _COMBINERS) for n in nodes):
        return
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if isinstance(listed, dict) and isinstance(required, list) and listed:
            needs_more = any(str(name) not in listed for name in required)
            if not (needs_more or "minProperties" in node):
                node.setdefault("additionalProperties", False)


def _nodes(schema: Any) -> Iterator[dict[str, Any]]:
    """The schema, and those within it."""
    if isinstance(schema, list):
        for member in schema:
            yield from _nodes(member)
    elif isinstance(schema, dict):
        yield schema
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _nodes(schema.get(key))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(named := schema.get(key), dict):
                yield from _nodes(list(named.values()))
