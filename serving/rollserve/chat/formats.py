"""The markup in which each family of models writes its thoughts and its tool calls.

A format is data. Its names are those of vLLM's parsers, where vLLM has one.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from rollserve.chat.arguments import GemmaReader, JsonReader, PythonReader, Reader, Tags


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    id: str = ""


class Spelling(NamedTuple):
    """How to write calls, for a template that cannot. Its strings are for the `%` operator."""

    call: str  # of `name`, `id`, and the arguments as `json` or as Python's `keywords`
    separator: str = ""
    block: str = "%s"

    def write(self, calls: Sequence[Call]) -> str:
        return self.block % self.separator.join(map(self._write_one, calls))

    def _write_one(self, call: Call) -> str:
        keywords = ", ".join(f"{key}={value!r}" for key, value in call.arguments.items())
        as_json = json.dumps(call.arguments, ensure_ascii=False)
        return self.call % {"name": call.name, "id": call.id, "json": as_json, "keywords": keywords}


# An object of a name and then arguments, and what follows those: perhaps an id, and a bracket.
OBJECT_HEAD = (
    r'\{\s*(?:"(?:type|id|tool_call_id)"\s*:\s*"[^"\\]*"\s*,\s*)*'
    r'"(?:tool_)?name"\s*:\s*"(?P<name>[^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
)
_OBJECT_TAIL = r'\s*(?:,\s*"id"\s*:\s*"[^"\\]*"\s*)?\}'
_OBJECT = '{"name": "%(name)s", "arguments": %(json)s}'


@dataclass(frozen=True)
class CallFormat:
    """A call is an opener, a head, arguments and a tail, with markers and punctuation around it."""

    openers: tuple[str, ...] = ()  # a model writes the first of these first
    markers: tuple[str, ...] = ()  # its other markup, any of which may be special tokens
    head: str = OBJECT_HEAD  # a pattern with the group `name`, which ends where arguments begin
    reader: Callable[[Mapping[str, Any]], Reader] = JsonReader  # given the tool's schema
    tail: str = _OBJECT_TAIL
    # If a reply may begin with a call and no opener: how that begins, with %s for the name.
    bare_start: str = ""
    spelling: Spelling | None = None
    ids: str = ""  # the form that its models expect of the ids in a history, if they read those


JSON_LIST = CallFormat(bare_start='[{"name": "%s')
HARMONY = CallFormat()  # which has a parser of its own

_FUNCTION_TAGS = CallFormat(
    head=r"<function=(?P<name>[^<>\n]+)>",
    reader=Tags(r"<parameter=(?P<key>[^<>\n]+)>", "</parameter>", "</function>", True),
    tail="",
)
_DEEPSEEK = CallFormat(
    ("<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"),
    ("<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>"),
)
_DEEPSEEK_BLOCK = "<｜tool▁calls▁begin｜>%s<｜tool▁calls▁end｜>"
_PYTHON = CallFormat(head=r"(?P<name>[\w.-]+)(?=\()", reader=PythonReader, tail="")

# In the order in which they are tried on a template.
CALL_FORMATS = {
    "hermes": CallFormat(
        ("<tool_call>",),
        ("</tool_call>",),
        spelling=Spelling(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n"),
    ),
    "qwen3_xml": replace(_FUNCTION_TAGS, openers=("<tool_call>",), markers=("</tool_call>",)),
    "seed_oss": replace(
        _FUNCTION_TAGS, openers=("<seed:tool_call>",), markers=("</seed:tool_call>",)
    ),
    "glm45": CallFormat(
        ("<tool_call>",),
        ("</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        r"(?P<name>[^\s<{]+)(?=\s*<(?:arg_key|/tool_call)>)",
        Tags(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>", "</arg_value>", "</tool_call>"),
        tail="",
    ),
    "openai": HARMONY,
    "gemma4": CallFormat(
        ("<|tool_call>",),
        ("<tool_call|>", GemmaReader.QUOTE),
        r"call:(?P<name>[^\s{]+)(?=\{)",
        GemmaReader,
        tail="",
    ),
    "kimi_k2": CallFormat(
        ("<|tool_calls_section_begin|>", "<|tool_call_begin|>"),
        ("<|tool_call_argument_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"),
        r"(?:functions\.)?(?P<name>[^\s<]+?):\d+\s*<\|tool_call_argument_begin\|>\s*(?=\{)",
        tail="",
        spelling=Spelling(
            "<|tool_call_begin|>%(id)s<|tool_call_argument_begin|>%(json)s<|tool_call_end|>",
            block="<|tool_calls_section_begin|>%s<|tool_calls_section_end|>",
        ),
        ids="functions.%(name)s:%(number)d",
    ),
    "deepseek_v3": replace(
        _DEEPSEEK,
        head=r"function<｜tool▁sep｜>(?P<name>[^\s<]+)\s*```json\s*(?=\{)",
        tail=r"\s*```",
        spelling=Spelling(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>%(name)s\n"
            "```json\n%(json)s\n```<｜tool▁call▁end｜>",
            "\n",
            _DEEPSEEK_BLOCK,
        ),
    ),
    "deepseek_v31": replace(
        _DEEPSEEK,
        head=r"(?P<name>[^\s<]+)<｜tool▁sep｜>\s*(?=\{)",
        tail="",
        spelling=Spelling(
            "<｜tool▁call▁begin｜>%(name)s<｜tool▁sep｜>%(json)s<｜tool▁call▁end｜>",
            block=_DEEPSEEK_BLOCK,
        ),
    ),
    **{
        name: CallFormat(
            (f"<｜DSML｜{block}>",),
            (f"</｜DSML｜{block}>",),
            r'<｜DSML｜invoke name="(?P<name>[^"]+)">',
            Tags(
                r'<｜DSML｜parameter name="(?P<key>[^"]+)" string="(?P<is_string>true|false)">',
                "</｜DSML｜parameter>",
                "</｜DSML｜invoke>",
            ),
            tail="",
        )
        for name, block in (("deepseek_v32", "function_calls"), ("deepseek_v4", "tool_calls"))
    },
    "mistral": CallFormat(
        ("[TOOL_CALLS]",),
        ("[ARGS]", "[CALL_ID]"),
        OBJECT_HEAD + r"|(?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*(?=\{)",
        spelling=Spelling("[TOOL_CALLS]%(name)s[ARGS]%(json)s"),
    ),
    "llama3_json": CallFormat(("<|python_tag|>",), bare_start='{"name": "%s'),
    "llama4_pythonic": replace(
        _PYTHON, openers=("<|python_start|>",), markers=("<|python_end|>",), bare_start="[%s"
    ),
    "lfm2": replace(
        _PYTHON,
        openers=("<|tool_call_start|>",),
        markers=("<|tool_call_end|>",),
        spelling=Spelling(
            "%(name)s(%(keywords)s)", ", ", "<|tool_call_start|>[%s]<|tool_call_end|>"
        ),
    ),
    "granite": CallFormat(
        ("<|tool_call|>",), spelling=Spelling(_OBJECT, ", ", "<|tool_call|>[%s]")
    ),
    "jamba": CallFormat(("<tool_calls>",), ("</tool_calls>",)),
    "cohere_command3": CallFormat(("<|START_ACTION|>",), ("<|END_ACTION|>",)),
    "gigachat3": CallFormat(("<|function_call|>",)),
    "apertus": CallFormat(
        ("<|tools_prefix|>",), ("<|tools_suffix|>",), r'\{\s*"(?P<name>[^"\\]+)"\s*:\s*(?=\{)'
    ),
    "functionary": CallFormat(
        ("<function=",), ("</function>",), r"(?P<name>[^\s<>]+)>\s*(?=\{)", tail=""
    ),
}
CALL_ALIASES = {
    **dict.fromkeys(("qwen3_coder", "step3p5"), "qwen3_xml"),
    "glm47": "glm45",
    "llama4_json": "llama3_json",
    "pythonic": "llama4_pythonic",
    "cohere_command4": "cohere_command3",
}


class ThoughtFormat(NamedTuple):
    opener: str
    closer: str
    # What comes before an answer or a call that follows a thought, unless it is only whitespace.
    next_message: str = ""
    answer: str = ""  # what comes before every answer


THOUGHT_FORMATS = {
    "openai_gptoss": ThoughtFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        "<|channel|>final<|message|>",
    ),
    "gemma4": ThoughtFormat("<|channel>thought\n", "<channel|>"),
    "seed_oss": ThoughtFormat("<seed:think>", "</seed:think>"),
    "mistral": ThoughtFormat("[THINK]", "[/THINK]"),
    "cohere_command3": ThoughtFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    "apertus": ThoughtFormat("<|inner_prefix|>", "<|inner_suffix|>"),
    "apriel": ThoughtFormat("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]"),
    "deepseek_r1": ThoughtFormat("<think>", "</think>"),
}
HARMONY_THOUGHTS = THOUGHT_FORMATS["openai_gptoss"]
THOUGHT_ALIASES = {
    **dict.fromkeys(("qwen3", "glm45", "glm47", "kimi_k2", "nemotron_v3"), "deepseek_r1"),
    **dict.fromkeys(("deepseek_v3", "deepseek_v4", "olmo3", "step3", "step3p5"), "deepseek_r1"),
    "cohere_command4": "cohere_command3",
}
