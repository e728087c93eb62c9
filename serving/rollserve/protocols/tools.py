"""The tools that a chat offers, and how a reply is made to call them."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast

from pydantic import AliasChoices, Field, SkipValidation, field_validator

from rollserve.chat.formats import CALL_FORMATS, JSON_LIST
from rollserve.chat.parser import Expected
from rollserve.chat.template import ChatTemplate
from rollserve.engine.types import Grammar
from rollserve.errors import RequestError, some
from rollserve.protocols.schema import Schema
from rollserve.protocols.structured import (
    check_grammar_size,
    compact,
    grammar_of,
    json_rule,
    literal,
)

MAX_TOOLS = 512
_ANNOTATIONS = ("type", "title", "description")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(Schema):
    name: Annotated[str, Field(pattern=r"^[\w.:/ -]{1,128}$")]
    description: str = ""
    parameters: dict[str, Any] | None = Field(
        None,
        validation_alias=AliasChoices("parameters", "arguments"),  # the second is TGI's
    )
    strict: bool = False

    @property
    def arguments_schema(self) -> dict[str, Any]:
        parameters = self.parameters or {}
        takes_none = not any(value for key, value in parameters.items() if key not in _ANNOTATIONS)
        return _NO_PARAMETERS if takes_none else {"type": "object", **parameters}

    def rule(self) -> str:
        return json_rule(self.arguments_schema, is_lenient=not self.strict)


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


class _Tools(Schema):
    tools: Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


class _Name(Schema):
    name: str


class NamedChoice(Schema):
    function: _Name


class _Allowed(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedChoice], Field(max_length=MAX_TOOLS, fail_fast=True)]


class AllowedChoice(Schema):
    allowed_tools: _Allowed


@dataclass(frozen=True)
class ToolUse:
    """How a reply may call tools, and the grammar that makes it, if it must."""

    calls: Expected = Expected()  # noqa: RUF009
    grammar: Grammar | None = None  # whose first lines are the tools' schemas, in order

    def naming_the_tool(self, error: RequestError) -> RequestError:
        """Returns a grammar's refusal with the name of the tool whose line it is about."""
        line, names = re.search(r"\bat (\d+)\(", str(error)), list(self.calls.schemas)
        index = int(line[1]) - 1 if line else 0 if len(names) == 1 else len(names)
        if not (self.grammar and error.cause == "grammar" and index < len(names)):
            return error
        return RequestError(f"In the tool {names[index]}: {error}", error.cause)


class OffersTools(Schema):
    # Kept as they came, since a template prints them with their keys in that order.
    tools: SkipValidation[list[Tool]] = []  # noqa: RUF012
    tool_choice: NamedChoice | AllowedChoice | str = "auto"  # TGI takes a tool's bare name too
    parallel_tool_calls: bool = True

    @field_validator("tools")
    @classmethod
    def _valid(cls, tools: Any) -> Any:
        _Tools.parse({"tools": tools})
        return tools

    def shown_tools(self) -> list[dict[str, Any]]:
        """Returns those that the prompt lists: all of them, or those that are allowed."""
        tools, choice = cast(list[dict[str, Any]], self.tools), self.tool_choice
        if not isinstance(choice, AllowedChoice):
            return tools
        allowed = {tool.function.name for tool in choice.allowed_tools.tools}
        if unknown := allowed - {tool["function"]["name"] for tool in tools}:
            raise RequestError(f"allowed_tools has {some(unknown)[:200]}, which tools lacks")
        return [tool for tool in tools if tool["function"]["name"] in allowed]

    def tool_use(self, template: ChatTemplate) -> ToolUse:
        """Resolves `tool_choice`."""
        tools = _Tools.parse({"tools": self.shown_tools()}).tools
        functions = {tool.function.name: tool.function for tool in tools}
        schemas = {name: function.arguments_schema for name, function in functions.items()}
        given = self.tool_choice
        choice = given.allowed_tools.mode if isinstance(given, AllowedChoice) else given
        if choice == "none" or (choice == "auto" and not schemas):
            return ToolUse()
        if choice == "auto":
            if not template.call_format:
                raise RequestError(
                    'tool_choice "auto" needs a format for calls, and the chat template\'s is none '
                    f'of {", ".join(CALL_FORMATS)}. Choose "required" or a tool by name, or set '
                    "option.tool_call_parser"
                )
            is_closed = isinstance(given, AllowedChoice)
            return ToolUse(Expected(template.call_format, schemas, is_closed=is_closed))
        if choice == "required" and schemas:
            return ToolUse(Expected(JSON_LIST, schemas), self._list_of_calls(functions))
        name = choice if isinstance(choice, str) else choice.function.name
        if name not in schemas:
            offered = f"They are {some(schemas)}" if schemas else "There are none"
            raise RequestError(f"tool_choice={name[:128]!r} needs that among tools. {offered}")
        grammar = grammar_of({"start": functions[name].rule()})
        return ToolUse(Expected(schemas={name: schemas[name]}, forced=name), grammar)

    def _list_of_calls(self, functions: Mapping[str, Function]) -> Grammar:
        """Returns the grammar for `tool_choice="required"`: a JSON list of calls.

        Each tool's schema is a rule of its own, so that its `$ref`s still find their targets.
        """
        check_grammar_size(compact([each.arguments_schema for each in functions.values()]))
        heads = (literal(f'{{"name": {literal(name)}, "arguments": ') for name in functions)
        return grammar_of(
            {
                **{f"arguments{i}": each.rule() for i, each in enumerate(functions.values())},
                "start": '"[" call (", " call)* "]"'
                if self.parallel_tool_calls
                else '"[" call "]"',
                "call": " | ".join(f'{head} arguments{i} "}}"' for i, head in enumerate(heads)),
            }
        )


def call_digits(sequence_id: str, index: int) -> str:
    """Returns the unique part of a call's id. A worker that resumes a stream gets the same."""
    return hashlib.blake2b(f"{sequence_id}:{index}".encode(), digest_size=16).hexdigest()
