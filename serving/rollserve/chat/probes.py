"""The conversations by which a template's needs are learnt, and the repairs to try on each.

Every text that must show in the prompt is a word in capitals that ends in SHOWN.
"""

import json
from typing import Any

from rollserve.chat.repairs import Message

THOUGHT, ANSWER = "ATHOUGHT", "ANSWERSHOWN"
ARGUMENTS = {"city": 'CITYSHOWN "a"', "days": [1, 2], "exact": True}


def said(role: str, word: str) -> Message:
    return {"role": role, "content": f"{word}SHOWN"}


def with_thought(message: Message) -> Message:
    return message | dict.fromkeys(("reasoning", "reasoning_content", "thinking"), THOUGHT)


def calling(*numbers: int, content: str = "") -> Message:
    functions = {1: ("forecast", ARGUMENTS), 2: ("locate", {"city": "PLACESHOWN"})}
    calls = [
        {
            "id": f"call_of_some_length_{number}",
            "type": "function",
            "function": {"name": name, "arguments": json.dumps(arguments)},
        }
        for number in numbers
        for name, arguments in [functions[number]]
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(number: int) -> Message:
    word = ("FIRST", "SECOND")[number - 1]
    return said("tool", f"{word}RESULT") | {"tool_call_id": f"call_of_some_length_{number}"}


def _tool(name: str, **properties: Any) -> dict[str, Any]:
    described = {key: {"description": key, **schema} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": ["city"]}
    function = {"name": name, "description": f"{name.upper()}SHOWN", "parameters": parameters}
    return {"type": "function", "function": function}


_STRING, _NUMBERS = {"type": "string"}, {"type": "array", "items": {"type": "integer"}}
TOOLS = [
    _tool("forecast", city=_STRING, days=_NUMBERS, exact={"type": "boolean"}),
    _tool("locate", city=_STRING),
]
BARE_TOOLS = [{"type": "function", "function": {"name": "TOOLSHOWN"}}]

SYSTEM, USER, LATER = said("system", "SYSTEM"), said("user", "USER"), said("user", "LATER")
ASSISTANT, MORE = said("assistant", "ANSWER"), said("assistant", "MORE")

# A conversation, and sets of repairs. If it does not render whole, the first that mends it is kept.
Probe = tuple[list[Message], list[str]]
_DEVELOPER, _OTHER = said("developer", "DEVELOPER"), said("system", "OTHER")
OF_TURNS: list[Probe] = [
    ([SYSTEM, USER, ASSISTANT, LATER], ["no_system_message"]),
    ([SYSTEM, USER, ASSISTANT], ["system_needs_last_user"]),
    ([_DEVELOPER, USER], ["developer_as_system"]),
    ([SYSTEM, _OTHER, USER], ["one_system_message"]),
    ([SYSTEM, _DEVELOPER, USER], ["one_system_message"]),
    ([USER, LATER], ["roles_alternate"]),
    ([USER, ASSISTANT, MORE, LATER], ["roles_alternate"]),
    ([USER, ASSISTANT, SYSTEM, LATER], ["system_comes_first"]),
    ([SYSTEM, USER, ASSISTANT, _OTHER, LATER], ["system_comes_first"]),
    ([USER, SYSTEM, LATER], ["system_comes_first"]),
    ([USER, ASSISTANT, _DEVELOPER, LATER], ["system_comes_first"]),
    ([ASSISTANT, USER], ["user_comes_first"]),
    ([SYSTEM, ASSISTANT, USER], ["user_comes_first"]),
    ([SYSTEM], ["user_comes_first"]),
]
# The ways to give a template a call, most usual first.
WAYS_TO_CALL = [
    "",
    "short_ids",
    "null_content",
    "arguments_as_text",
    "arguments_as_text null_content",
]
_FIRST = [USER, calling(1), result(1)]
_WITH_TEXT = with_thought(calling(2, content="ASIDESHOWN"))
_APART = ["text_apart_from_calls", "text_apart_from_calls roles_alternate"]
OF_CALLS: list[Probe] = [
    ([*_FIRST, ASSISTANT, LATER], ["named_results", "results_as_user"]),
    ([USER, calling(1, 2), result(1), result(2)], ["one_call_a_message"]),
    ([*_FIRST, calling(2), result(2), ASSISTANT, LATER], []),
    ([USER, _WITH_TEXT, result(2), ASSISTANT, LATER], _APART),
    ([*_FIRST, _WITH_TEXT, result(2)], _APART),
    ([*_FIRST, SYSTEM, _WITH_TEXT, result(2)], ["system_comes_first"]),
    ([USER, MORE, calling(1), result(1), ASSISTANT, LATER], ["roles_alternate"]),
    ([*_FIRST, LATER], ["reply_after_results"]),
    ([*_FIRST, ASSISTANT, MORE, LATER], ["roles_alternate"]),
    ([SYSTEM, calling(1), result(1)], ["user_comes_first"]),
]
