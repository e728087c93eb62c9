"""A request to Anthropic's Messages API, and the chat that it stands for."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rollserve.protocols.schema import Positive, Schema, StopStrings
from rollserve.protocols.templates import MAX_MESSAGES
from rollserve.protocols.tools import MAX_TOOLS


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class ImageSource(Schema):
    type: Literal["base64", "url"] = "base64"
    data: str = ""
    url: str = ""

    def for_chat(self) -> dict[str, Any]:
        url = self.url if self.type == "url" else f"data:;base64,{self.data}"
        return {"type": "image_url", "image_url": url}


class TextOrImage(Schema):
    type: Literal["text", "image"]
    text: str = ""
    source: ImageSource = ImageSource()

    def for_chat(self) -> dict[str, Any]:
        if self.type == "image":
            return self.source.for_chat()
        return {"type": "text", "text": self.text}


_Blocks = Annotated[
    list[TextOrImage], Field(fail_fast=True), BeforeValidator(_as_blocks, str | list[TextOrImage])
]


class ContentBlock(Schema):
    """A text, an image, a thought, a call or its result. Each has only some of the fields."""

    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    source: ImageSource = ImageSource()
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}  # noqa: RUF012
    tool_use_id: str = ""
    content: _Blocks = []  # noqa: RUF012
    is_error: bool = False


class Turn(Schema):
    role: Literal["system", "user", "assistant"]
    content: Annotated[
        list[ContentBlock],
        Field(fail_fast=True),
        BeforeValidator(_as_blocks, str | list[ContentBlock]),
    ]

    def for_chat(self) -> Iterator[dict[str, Any]]:
        """Yields a message for each result of a call, and then one for all else."""
        parts, thoughts, calls = [], [], []
        for block in self.content:
            if block.type == "tool_result":
                said = [{"type": "text", "text": "Error:"}] * block.is_error
                said += [part.for_chat() for part in block.content]
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": said}
            elif block.type == "tool_use":
                arguments = json.dumps(block.input, ensure_ascii=False)
                calls.append(
                    {"id": block.id, "function": {"name": block.name, "arguments": arguments}}
                )
            elif block.type == "thinking":
                thoughts.append(block.thinking)
            elif block.type == "image":
                parts.append(block.source.for_chat())
            elif block.type == "text":
                parts.append({"type": "text", "text": block.text})
        if parts or thoughts or calls or not self.content:
            reasoning = "\n".join(thoughts) or None
            yield {"role": self.role, "content": parts, "reasoning": reasoning, "tool_calls": calls}


class AnthropicTool(Schema):
    type: Literal["custom"] = "custom"  # the others run on Anthropic's servers, or are its models'
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    def for_chat(self) -> dict[str, Any]:
        function = self.model_dump(include={"name", "description", "strict"}, exclude_none=True)
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class AnthropicChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> str | dict[str, Any]:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Schema):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(validation_alias="schema")


class OutputConfig(Schema):
    effort: str | None = None
    format: OutputFormat | None = None


class CountedBody(Schema):
    """The fields that make the prompt."""

    model: str = ""
    messages: Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: _Blocks = []  # noqa: RUF012
    tools: Annotated[list[AnthropicTool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []  # noqa: RUF012
    tool_choice: AnthropicChoice = AnthropicChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # its older place
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    def as_chat(self) -> dict[str, Any]:
        """Returns the fields of a chat that differ from these."""
        messages = [message for turn in self.messages for message in turn.for_chat()]
        if self.system:
            messages.insert(0, {"role": "system", "content": [t.for_chat() for t in self.system]})
        last = messages[-1] if messages else {}
        switch = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        fields = {
            "messages": messages,
            "tools": [tool.for_chat() for tool in self.tools],
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "chat_template_kwargs": switch | self.chat_template_kwargs,
        }
        if last.get("role") == "assistant" and last["content"] and not last["tool_calls"]:
            fields["continue_final_message"] = True
        if effort := self.output_config.effort:
            fields["reasoning_effort"] = effort
        if form := self.output_config.format or self.output_format:
            fields["response_format"] = {
                "type": "json_schema",
                "json_schema": {"schema": form.value},
            }
        return fields


class MessagesBody(CountedBody):
    max_tokens: Positive
    stream: bool = False
    stop_sequences: StopStrings = []  # noqa: RUF012

    def as_chat(self) -> dict[str, Any]:
        return super().as_chat() | ({"stop": self.stop_sequences} if self.stop_sequences else {})
