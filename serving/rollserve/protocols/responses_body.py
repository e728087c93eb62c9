"""A request to OpenAI's Responses API, and the chat that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from rollserve.errors import RequestError
from rollserve.protocols.schema import Positive, Schema
from rollserve.protocols.templates import MAX_MESSAGES
from rollserve.protocols.tools import MAX_TOOLS


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesPart(Schema):
    type: Literal[
        "input_text",
        "input_image",
        "output_text",
        "text",
        "reasoning_text",
        "summary_text",
        "refusal",
    ]
    image_url: str = ""
    text: str = ""
    refusal: str = ""

    def for_chat(self) -> dict[str, Any]:
        if self.type == "input_image":
            if not self.image_url:
                raise RequestError(
                    "An input_image needs an image_url, as no file_id is stored here"
                )
            return {"type": "image_url", "image_url": self.image_url}
        return {"type": "text", "text": self.text or self.refusal}


_Parts = Annotated[
    list[ResponsesPart],
    Field(fail_fast=True),
    BeforeValidator(_as_parts, str | list[ResponsesPart]),
]


class Item(Schema):
    """A message, a thought, a call or a call's result. Each has only some of the fields."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: _Parts = []  # noqa: RUF012
    summary: _Parts = []  # noqa: RUF012
    call_id: str = ""
    name: str = ""
    arguments: str = "{}"
    output: _Parts = []  # noqa: RUF012


class FlatTool(Schema):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_chat(self) -> dict[str, Any]:
        return {
            "type": "function",
            "function": self.model_dump(exclude={"type"}, exclude_none=True),
        }


class FlatChoice(Schema):
    type: Literal["function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[FlatTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []  # noqa: RUF012

    def for_chat(self) -> dict[str, Any]:
        if self.type == "function":
            return {"function": {"name": self.name}}
        return {"allowed_tools": {"mode": self.mode, "tools": [t.for_chat() for t in self.tools]}}


class TextFormat(Schema):
    model_config = ConfigDict(extra="allow")  # a schema's name, and the schema

    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Schema):
    format: TextFormat = TextFormat()


class ReasoningOptions(Schema):
    effort: str | None = None


class ResponsesBody(Schema):
    input: Annotated[
        list[Item],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items, str | list[Item]),
    ]
    model: str = ""
    stream: bool = False
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Annotated[list[FlatTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []  # noqa: RUF012
    tool_choice: Literal["auto", "required", "none"] | FlatChoice = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = {}  # noqa: RUF012

    def as_chat(self) -> dict[str, Any]:
        """Returns the fields of a chat that differ from these."""
        choice, form = self.tool_choice, self.text.format
        fields = {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.for_chat(),
            "reasoning_effort": self.reasoning.effort,
            "truncate_prompt_tokens": -1 if self.truncation == "auto" else None,
        }
        if form.type == "json_schema" and "schema" not in (form.model_extra or {}):
            raise RequestError("text.format.schema is required")
        if form.type != "text":
            fields["response_format"] = {"type": form.type, "json_schema": form.model_extra}
        return {name: value for name, value in fields.items() if value is not None}

    def _messages(self) -> list[dict[str, Any]]:
        """Joins a thought, a text and calls that follow each other into one assistant's message."""
        messages: list[dict[str, Any]] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for own in self._fragments():
            last = messages[-1] if messages else {}
            is_one_turn = last.get("role") == own["role"] == "assistant"
            if is_one_turn and "tool_calls" in own:
                last.setdefault("tool_calls", []).extend(own["tool_calls"])
            elif (
                is_one_turn and "content" in own and ("tool_calls" in last or "content" not in last)
            ):
                last.setdefault("content", []).extend(own["content"])
            else:
                messages.append(own)
        return messages

    def _fragments(self) -> Iterator[dict[str, Any]]:
        for item in self.input:
            if item.type == "message":
                if "content" not in item.model_fields_set:
                    raise RequestError("Each item of input needs content, or a type")
                yield {"role": item.role, "content": [part.for_chat() for part in item.content]}
            elif item.type == "reasoning":
                thought = "\n".join(part.text for part in item.content or item.summary)
                yield {"role": "assistant", "reasoning": thought}
            elif item.type == "function_call":
                function = {"name": item.name, "arguments": item.arguments}
                yield {
                    "role": "assistant",
                    "tool_calls": [{"id": item.call_id, "function": function}],
                }
            else:
                content = [part.for_chat() for part in item.output]
                yield {"role": "tool", "tool_call_id": item.call_id, "content": content}
