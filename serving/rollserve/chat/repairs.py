"""Rewrites a conversation, with nothing lost, into a shape that a particular template can render.

Messages come in OpenAI's form, with text as their content and as a call's arguments. Each repair
leaves a conversation alone unless it has the shape that the repair is for.
"""

import hashlib
import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from rollserve.chat.formats import CALL_FORMATS, Call, CallFormat, Spelling

Message = dict[str, Any]
Tools = Sequence[Mapping[str, Any]]

SYSTEM_ROLES = ("system", "developer")
# In a message's content, an image is its number between two of these. No caller's text has one.
IMAGE_MARK = secrets.token_hex(8)
_BLANK = " "  # some templates refuse a message with nothing at all
_NO_PARAMETERS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class Needs:
    """The repairs that a template needs."""

    parts_for: frozenset[str] = frozenset()  # the roles whose content must be a list of parts
    developer_as_system: bool = False
    one_system_message: bool = False
    system_comes_first: bool = False  # so a later one becomes the user's
    system_needs_last_user: bool = False  # it is dropped unless the user has the last word
    no_system_message: bool = False
    user_comes_first: bool = False
    roles_alternate: bool = False
    tools_in_prompt: bool = False  # it does not show them, so we do
    always_tools: bool = False  # an empty list, if there are none
    whole_tools: bool = False  # each with a description and parameters
    arguments_as_text: bool = False
    null_content: bool = False  # beside calls
    short_ids: bool = False  # of nine letters and digits
    named_results: bool = False
    one_call_a_message: bool = False
    text_apart_from_calls: bool = False
    reply_after_results: bool = False  # before the user may speak again
    calls_as_content: bool = False
    results_as_user: bool = False

    def names(self) -> list[str]:
        return [name for name, is_needed in vars(self).items() if is_needed]


# These leave users and assistants in turn, with text alone, which every template can render.
PLAINEST = (
    "developer_as_system",
    "one_system_message",
    "system_comes_first",
    "no_system_message",
    "user_comes_first",
    "roles_alternate",
    "calls_as_content",
    "results_as_user",
)


def repair(
    given: Sequence[Message], tools: Tools | None, needs: Needs, form: CallFormat | None
) -> tuple[list[Message], Tools | None]:
    """Returns the messages and the tools for a template that has these needs and this format."""
    spelling = (form and form.spelling) or CALL_FORMATS["hermes"].spelling
    assert spelling
    messages = list(_with_ids(given, needs, form.ids if form else ""))
    if tools and needs.tools_in_prompt:
        messages, tools = _with_tool_prompt(messages, tools, spelling), None
    elif tools and needs.whole_tools:
        tools = [{**tool, "function": _whole(tool["function"])} for tool in tools]
    tools = tools or ([] if needs.always_tools else None)
    messages = _with_system_placed(messages, needs)
    if needs.one_call_a_message:
        messages = list(_one_call_each(messages))
    messages = [own for message in messages for own in _with_calls(message, needs, spelling)]
    if needs.results_as_user:
        messages = _joined(list(map(_result_as_user, messages)), "user")
    if needs.roles_alternate:
        messages = _joined(_joined(messages, "user"), "assistant")
    messages = list(_with_empty_turns(messages, needs))
    return [_with_parts(message, needs) for message in messages], tools


def _with_ids(messages: Sequence[Message], needs: Needs, form: str) -> Iterator[Message]:
    """Gives calls and their results ids of the right form, and results their tools' names."""
    latest: dict[str, tuple[str, str]] = {}  # by a call's own id: its new one, and its tool
    number = 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            name, own = call["function"]["name"], str(call.get("id", ""))
            new = form % {"name": name, "number": number} if form else own
            if needs.short_ids and not (len(new) == 9 and new.isalnum()):
                new = hashlib.sha256(f"{number} {own!a}".encode()).hexdigest()[:9]
            calls.append(call | {"id": new} if new != own else call)
            latest[own], number = (new, name), number + 1
        own = str(message.get("tool_call_id", ""))
        if message["role"] == "tool" and own in latest:
            new, name = latest[own]
            message = message | {"tool_call_id": new} if new != own else message
            message = {"name": name} | message if needs.named_results else message
        yield message | {"tool_calls": calls} if calls else message


def _with_tool_prompt(messages: list[Message], tools: Tools, spelling: Spelling) -> list[Message]:
    listed = "\n".join(
        json.dumps(_like_a_call(tool["function"]), ensure_ascii=False) for tool in tools
    )
    example = spelling.write([Call("NAME", {"ARGUMENT": "VALUE"}, "functions.NAME:0")])
    prompt = (
        f"You can call these tools. Each argument is described by a JSON schema.\n{listed}\n\n"
        f"To call one, write this and wait for its result:\n{example}\n"
        "Once you have what you need, answer in plain words."
    )
    first, *rest = messages
    if first["role"] in SYSTEM_ROLES:
        return [first | {"content": f"{first['content']}\n\n{prompt}"}, *rest]
    return [{"role": "system", "content": prompt}, *messages]


def _like_a_call(function: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a tool in a call's shape. Shown `properties`, a small model copies that word."""
    schema = function.get("parameters") or function.get("arguments") or {}
    rest = {key: schema[key] for key in schema if key not in ("type", "title", "properties")}
    named = {key: function[key] for key in ("name", "description") if function.get(key)}
    return named | {"arguments": schema.get("properties", {})} | ({"schema": rest} if rest else {})


def _whole(function: Mapping[str, Any]) -> dict[str, Any]:
    parameters = _NO_PARAMETERS | (function.get("parameters") or {})
    return {**function, "description": function.get("description") or "", "parameters": parameters}


def _with_system_placed(messages: list[Message], needs: Needs) -> list[Message]:
    if needs.developer_as_system:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    leading = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    rest = messages[len(leading) :]
    if needs.system_comes_first:
        rest = [m | {"role": "user"} if m["role"] in SYSTEM_ROLES else m for m in rest]
    would_be_lost = needs.system_needs_last_user and messages[-1]["role"] != "user"
    is_the_users = needs.no_system_message or would_be_lost
    if not (leading and (needs.one_system_message or is_the_users)):
        return leading + rest
    text = "\n\n".join(message["content"] for message in leading)
    if not is_the_users:
        return [leading[0] | {"content": text}, *rest]
    first = [{"role": "user", "content": text}, *rest[:1]]
    return _joined(first, "user") + rest[1:]


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Turns a message with several calls into a message for each, followed by its result."""
    moved: set[int] = set()
    for index, message in enumerate(messages):
        if len(calls := message.get("tool_calls", ())) < 2:
            if index not in moved:
                yield message
            continue
        following = takewhile(
            lambda i: messages[i]["role"] == "tool", range(index + 1, len(messages))
        )
        results = {str(messages[i].get("tool_call_id")): i for i in following}
        for call in calls:
            yield message | {"tool_calls": [call]}
            message = {"role": "assistant", "content": ""}
            if (place := results.pop(str(call.get("id")), None)) is not None:
                moved.add(place)
                yield messages[place]


def _with_calls(message: Message, needs: Needs, spelling: Spelling) -> Iterator[Message]:
    if not (calls := message.get("tool_calls")):
        yield message
        return
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    if needs.calls_as_content:
        written = spelling.write(list(map(_as_call, calls)))
        yield rest | {"content": "\n".join(filter(None, (message["content"], written)))}
        return
    if needs.text_apart_from_calls and message["content"]:
        yield {"role": message["role"], "content": message["content"]}
        rest["content"] = ""
    if needs.null_content:
        rest["content"] = rest["content"] or None
    if not needs.arguments_as_text:
        calls = [
            call | {"function": call["function"] | {"arguments": _as_call(call).arguments}}
            for call in calls
        ]
    yield rest | {"tool_calls": calls}


def _as_call(call: Mapping[str, Any]) -> Call:
    """Parses a call's arguments. Those that are no object, as when cut off, are kept as text."""
    text = call["function"]["arguments"]
    try:
        arguments = json.loads(text or "{}")
        json.dumps(arguments, ensure_ascii=False).encode()  # raises for half of a surrogate pair
    except (ValueError, RecursionError):
        arguments = None
    arguments = arguments if isinstance(arguments, dict) else {"arguments": text}
    return Call(call["function"]["name"], arguments, str(call.get("id", "")))


def _result_as_user(message: Message) -> Message:
    if message["role"] != "tool":
        return message
    return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}


def _joined(messages: list[Message], role: str) -> list[Message]:
    """Joins each run of that role's messages, but for those with calls."""
    joined: list[Message] = []
    for message in messages:
        pair = [*joined[-1:], message]
        if len(pair) == 2 and all(m["role"] == role and not m.get("tool_calls") for m in pair):
            joined[-1] = message | {"content": "\n\n".join(m["content"] for m in pair)}
        else:
            joined.append(message)
    return joined


def _with_empty_turns(messages: list[Message], needs: Needs) -> Iterator[Message]:
    """Adds an empty message wherever a template would miss one."""
    previous = "system"
    for message in messages:
        role = message["role"]
        is_first = previous == "system" and role not in SYSTEM_ROLES
        if (is_first and role != "user" and needs.user_comes_first) or (
            previous == role == "assistant" and needs.roles_alternate
        ):
            yield {"role": "user", "content": _BLANK}
        elif (previous, role) == ("tool", "user") and needs.reply_after_results:
            yield {"role": "assistant", "content": _BLANK}
        yield message
        previous = previous if role in SYSTEM_ROLES else role
    if previous == "system" and needs.user_comes_first:
        yield {"role": "user", "content": _BLANK}


def _with_parts(message: Message, needs: Needs) -> Message:
    """Makes a message's content a list of parts, if it has images or the template needs that."""
    text = message["content"]
    if text is None or not (IMAGE_MARK in text or message["role"] in needs.parts_for):
        return message
    parts = [
        {"type": "image", "number": int(piece)} if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(text.split(IMAGE_MARK))
        if piece or not text
    ]
    return message | {"content": parts}
