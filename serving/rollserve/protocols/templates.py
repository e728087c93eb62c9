"""Renders a chat's messages as a prompt, with the tokenizer's own `apply_chat_template`."""

import inspect
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Annotated, Any

from pydantic import AliasChoices, BeforeValidator, ConfigDict, Field

from rollserve.chat.repairs import IMAGE_MARK, SYSTEM_ROLES
from rollserve.chat.template import ChatTemplate, template_for
from rollserve.engine.tokenizer import BREAK, Tokenizer
from rollserve.errors import ChatTemplateError, RequestError
from rollserve.protocols.base import ServedModel
from rollserve.protocols.schema import Schema, Text

MAX_MESSAGES = 4096
# These roles are written by the application or the model. Any other may quote untrusted text.
_TRUSTED_ROLES = ("system", "developer", "assistant")
_THOUGHT_KEYS = ("reasoning", "reasoning_content", "thinking")  # each template reads one


def _text_of(content: Any) -> Any:
    """Joins a list of content parts as vLLM does. An image is its URL between two marks."""
    if not isinstance(content, list):
        return content
    pieces: list[str] = []
    for part in content:
        match part:
            case str(text) | {"type": "text", "text": str(text)} | {"refusal": str(text)}:
                pieces += ["\n", text] if pieces and pieces[-1] != IMAGE_MARK else [text]
            case {"image_url": {"url": str(url)} | str(url)}:
                pieces += IMAGE_MARK, url, IMAGE_MARK
            case _:
                raise ValueError("Input should have only parts of the types text and image_url")
    return "".join(pieces)


def _as_text(arguments: Any) -> Any:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


class PastFunction(Schema):
    name: str
    # Some clients send an object. `input` is a custom tool's.
    arguments: Annotated[str, BeforeValidator(_as_text, Any)] = Field(
        "{}", validation_alias=AliasChoices("arguments", "input")
    )


class PastCall(Schema):
    id: str | int = ""
    function: PastFunction = Field(validation_alias=AliasChoices("function", "custom"))

    def normalized(self) -> dict[str, Any]:
        return {"id": str(self.id), "type": "function", "function": self.function.model_dump()}


class Message(Schema):
    """One message of a chat. Any other field is passed to the template too."""

    model_config = ConfigDict(extra="allow")

    role: Text
    content: Annotated[str, BeforeValidator(_text_of, str | list[dict[str, Any]])] = ""
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] = []  # noqa: RUF012
    function_call: PastFunction | None = None

    def normalized(self) -> dict[str, Any]:
        """Returns it as a dict, without the older and rarer of OpenAI's ways to say a thing."""
        message = self.model_dump()
        calls = [call.normalized() for call in self.tool_calls]
        if self.function_call:
            calls.append(
                PastCall(id=self.function_call.name, function=self.function_call).normalized()
            )
        del message["tool_calls"], message["function_call"]  # templates ask whether a key is there
        if calls:
            message["tool_calls"] = calls
        if self.role == "function":
            message |= {"role": "tool", "tool_call_id": message.get("name")}
        if not self.content and isinstance(message.get("refusal"), str):
            message["content"] = message["refusal"]
        if thought := next(filter(None, map(message.get, _THOUGHT_KEYS)), None):
            message |= dict.fromkeys(_THOUGHT_KEYS, thought)
        return message


@dataclass(frozen=True)
class Rendered:
    """A chat's prompt, with the template and arguments that produced it."""

    served: ServedModel
    template: ChatTemplate
    arguments: dict[str, Any]
    text: str
    image_urls: list[str]  # in the prompt's order

    def sanitized(self, token_ids: Iterable[int]) -> str:
        """Returns the text with the control tokens in untrusted messages made harmless.

        A BREAK inside each one's name makes it tokenize as plain text. `token_ids` are those of
        the unsanitized text, and say which names to look for.
        """
        tokenizer = self.served.model_info.tokenizer
        if not self.served.settings.sanitize_control_tokens:
            return self.text
        control = _control_tokens(tokenizer, self.template.source)
        names = [control[token_id] for token_id in control.keys() & set(token_ids)]
        trusts_none = getattr(tokenizer.pretrained, "sanitize_control_tokens", False)
        of_images = []  # which would take an image's place, whoever wrote them
        if self.image_urls:
            processor = self.served.image_processor()
            of_images = [processor.placeholder, tokenizer.decode([processor.token_id])]
        messages = [
            _with_breaks(m, of_images if m["role"] in _TRUSTED_ROLES and not trusts_none else names)
            for m in self.arguments["messages"]
        ]
        quoted = {
            key: _with_breaks(self.arguments.get(key), names) for key in ("tools", "documents")
        }
        arguments = self.arguments | quoted | {"messages": messages}
        return self.text if arguments == self.arguments else self.template.render(**arguments)

    def preamble(self) -> str:
        """Returns the start of the prompt that precedes the user's text.

        It is the same in every chat with these tools and leading system messages.
        """
        leading = takewhile(lambda m: m["role"] in SYSTEM_ROLES, self.arguments["messages"])
        # A variable that is not a switch may be private to a caller, such as a name or documents.
        arguments = {
            name: value
            for name, value in self.arguments.items()
            if name in ("tools", "reasoning_effort") or isinstance(value, bool)
        }
        arguments = json.loads(self.served.settings.default_chat_template_kwargs) | arguments
        arguments["messages"] = [*leading, {"role": "user", "content": BREAK}]
        try:
            return self.template.render(**arguments).partition(BREAK)[0]
        except ChatTemplateError:
            return ""


class Conversation(Schema):
    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    documents: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    reasoning_effort: Annotated[str, Field(pattern=r"^[a-z]{1,16}$")] | None = None
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    def render_with(self, served: ServedModel, tools: list[dict[str, Any]] | None) -> Rendered:
        tokenizer = served.model_info.tokenizer
        template = template_for(tokenizer, served.settings, has_tools=bool(tools))
        parameters = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
        ours = {"messages", "self", *parameters} - {"documents"}
        if reserved := ours & self.chat_template_kwargs.keys():
            raise RequestError(f"chat_template_kwargs should not have {min(reserved)}")
        add_generation_prompt = self.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not self.continue_final_message
        messages = [message.normalized() for message in self.messages]
        if urls := _take_images(messages):
            served.image_processor()  # which raises, before a template can in other words
            urls = [urls[number] for number in template.image_order(messages)]
        arguments: dict[str, Any] = self._variables(served) | {
            "messages": messages,
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": self.continue_final_message,
        }
        return Rendered(served, template, arguments, template.render(**arguments), urls)

    def _variables(self, served: ServedModel) -> dict[str, Any]:
        """Returns the template's variables other than the messages, with vLLM's precedence."""
        effort = self.reasoning_effort
        return {
            "documents": None,
            **json.loads(served.settings.default_chat_template_kwargs),
            **({"enable_thinking": effort != "none"} if effort else {}),
            **self.chat_template_kwargs,
            **({"reasoning_effort": effort} if effort else {}),
            **({"documents": self.documents} if self.documents else {}),
        }


def _take_images(messages: list[dict[str, Any]]) -> list[str]:
    """Returns the images' URLs, and leaves each one's number in its place."""
    urls: list[str] = []
    for message in messages:
        pieces = message["content"].split(IMAGE_MARK)
        for index in range(1, len(pieces), 2):
            urls.append(pieces[index])
            pieces[index] = str(len(urls) - 1)
        message["content"] = IMAGE_MARK.join(pieces)
    return urls


@lru_cache(maxsize=16)
def _control_tokens(tokenizer: Tokenizer, template: str) -> dict[int, str]:
    """Returns, by id, the special tokens and the added tokens that the template uses as markup."""
    listed = getattr(tokenizer.pretrained, "chat_control_tokens", None) or ()
    markup = {
        token_id: name
        for token_id, name in tokenizer.added_tokens.items()
        if name in listed or (name in template and re.search(r"[<>\[\]]", name))
    }
    special = {token_id: name for name, token_id in tokenizer.special_tokens.items()}
    return {token_id: name for token_id, name in (markup | special).items() if len(name) > 1}


def _with_breaks(value: Any, names: list[str]) -> Any:
    """Returns a copy in whose strings each of `names` has a BREAK after its first character."""
    if isinstance(value, dict):
        return {
            _with_breaks(key, names): _with_breaks(inner, names) for key, inner in value.items()
        }
    if isinstance(value, list):
        return [_with_breaks(inner, names) for inner in value]
    if isinstance(value, str):
        for name in names:
            for _ in range(2):  # the second time for a name that overlaps itself
                value = value.replace(name, name[0] + BREAK + name[1:])
    return value
