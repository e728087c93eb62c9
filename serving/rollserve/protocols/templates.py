"""From a chat's messages to its prompt, by the tokenizer's own `apply_chat_template`."""

import contextlib
import inspect
import json
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from rollserve.errors import ChatTemplateError, RequestError, describe
from rollserve.protocols.exchange import Served
from rollserve.protocols.schema import Schema, Text

MAX_MESSAGES = 4096


def _text_of(content: Any) -> Any:
    """A text model's template takes a string, so a list of parts is joined as vLLM joins it."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case str(text) | {"type": "text", "text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case _:
                raise ValueError('Input should have only parts of {"type": "text", "text": ...}')
    return "\n".join(texts)


class Message(Schema):
    """Any other field goes to the template too."""

    model_config = ConfigDict(extra="allow")

    role: Text
    content: Annotated[str, BeforeValidator(_text_of, str | list[dict[str, Any]])] = ""
    tool_calls: list[dict[str, Any]] = []  # noqa: RUF012

    def for_template(self, template: str) -> dict[str, Any]:
        message = self.model_dump()
        if not self.tool_calls:  # templates ask whether the key is there
            del message["tool_calls"]
        for call in message.get("tool_calls", ()):  # and take arguments as an object, not its JSON
            with contextlib.suppress(KeyError, TypeError, ValueError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"] or "{}")
        if self.role == "developer" and "developer" not in template:
            message["role"] = "system"
        return message


@dataclass(frozen=True)
class Rendered:
    text: str
    template: str
    arguments: dict[str, Any]

    def encode(self, served: Served) -> list[int]:
        token_ids = served.encode("messages", self.text, framed=False)
        pretrained = served.card.tokenizer.pretrained
        if not getattr(pretrained, "sanitize_control_tokens", False):
            return token_ids
        # Then a special token's name in a message stays text, which `self.text` cannot show.
        encoded = pretrained.apply_chat_template(**self.arguments, return_dict=True)
        return served.encode("messages", list(encoded["input_ids"]), framed=False)


class Conversation(Schema):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    def render_with(self, served: Served, tools: list[dict[str, Any]] | None) -> Rendered:
        pretrained = served.card.tokenizer.pretrained
        if not getattr(pretrained, "chat_template", None):
            raise ChatTemplateError(
                "The model has no chat template. Send a prompt, or set option.chat_template"
            )
        ours = inspect.signature(pretrained.apply_chat_template).parameters.keys() - {"documents"}
        if reserved := ours & self.chat_template_kwargs.keys():
            raise RequestError(f"chat_template_kwargs should not have {min(reserved)}")
        prompts = self.add_generation_prompt
        try:
            template = pretrained.get_chat_template(tools=tools)
            arguments = self.chat_template_kwargs | {
                "conversation": [message.for_template(template) for message in self.messages],
                "tools": tools,
                "add_generation_prompt": not self.continue_final_message
                if prompts is None
                else prompts,
                "continue_final_message": self.continue_final_message,
            }
            text = pretrained.apply_chat_template(**arguments, tokenize=False)
            text.encode()  # which a lone surrogate fails
        except Exception as error:  # a template is a program, and may raise anything
            reason = str(error) if type(error).__name__ == "TemplateError" else describe(error)
            raise ChatTemplateError(
                f"The chat template refuses these messages: {reason[:500]}"
            ) from None
        return Rendered(text, template, arguments)
