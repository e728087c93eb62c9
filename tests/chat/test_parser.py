"""Splitting a reply into thoughts, content and calls, in each family's format."""

import json
import os
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve.chat.formats import CALL_FORMATS, HARMONY, THOUGHT_FORMATS
from rollserve.chat.harmony import HarmonyParser
from rollserve.chat.parser import Expected, ResponseParser
from tests.chat.templates import CALLS, template
from tests.support.openapi import records_of

ARGUMENTS = '{"to": "a \\"}\\" b", "via": {"x": [1]}}'
GO, STOP = ("go", ARGUMENTS), ("stop", "{}")


def call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def hermes(text):
    return f"<tool_call>\n{text}\n</tool_call>"


# A format, a reply, and the prose and the calls that it holds.
CASES = [
    (
        "hermes",
        f"Let me see.\n{hermes(call(*GO))}\n{hermes(call(*STOP))}",
        "Let me see.",
        [GO, STOP],
    ),
    (
        "hermes",
        hermes('{"arguments": {"a": 1}, "name": "go"}') + "\n[Done]",
        "[Done]",
        [("go", '{"a": 1}')],
    ),
    ("hermes", hermes('{"name": "stop"}'), "", [STOP]),
    ("hermes", f"<tool_call>{call(*GO)}", "", [GO]),
    ("hermes", "a < b, <tool, and so on \n", "a < b, <tool, and so on \n", []),
    ("hermes", f"See {hermes('{not JSON}')}", f"See {hermes('{not JSON}')}", []),
    ("hermes", call(*GO), call(*GO), []),
    ("llama3_json", call(*GO, "parameters"), "", [GO]),
    (
        "llama3_json",
        f"<|python_tag|>{call(*GO, 'parameters')}; {call(*STOP, 'parameters')}",
        "",
        [GO, STOP],
    ),
    ("llama3_json", call("Ann", "{}", "parameters"), call("Ann", "{}", "parameters"), []),
    ("llama3_json", '{"name": "go", "age": 3}', '{"name": "go", "age": 3}', []),
    ("llama3_json", " [1] Plain prose", " [1] Plain prose", []),
    ("mistral", f'[TOOL_CALLS] [{call(*GO)[:-1]}, "id": "{{"}}, {call(*STOP)}]', "", [GO, STOP]),
    ("mistral", f"Aye[TOOL_CALLS]go[ARGS]{ARGUMENTS}[TOOL_CALLS]stop{{}}", "Aye", [GO, STOP]),
    ("mistral", "[TOOL_CALLS] no call, really", "[TOOL_CALLS] no call, really", []),
    ("hermes", f"<tool_call>{call(*GO)[:-1]}</tool_call> Done", "Done", [GO]),
    (
        "qwen3_xml",
        "On it.\n\n<tool_call>\n<function=go>\n<parameter=to>\n\n42 </p>\n\n</parameter>\n"
        "<parameter=via>\n{'x': [True]}\n</parameter>\n<parameter=n>\n7\n</parameter>\n"
        "<parameter=or>\nNone\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=stop>\n</function>\n</tool_call>",
        "On it.",
        [("go", '{"to": "\\n42 </p>\\n", "via": {"x": [true]}, "n": 7, "or": null}'), STOP],
    ),
    ("qwen3_xml", "<tool_call><function=go>Nay", "<tool_call><function=go>Nay", []),
    (
        "qwen3_xml",
        "<tool_call><function=go><parameter=n>seven</parameter>Oops</function>",
        "Oops</function>",
        [("go", '{"n": "seven"}')],
    ),
    (
        "glm45",
        "<tool_call>go\n<arg_key>to</arg_key>\n<arg_value>[1]</arg_value>\n<arg_key>or</arg_key>"
        "<arg_value>2</arg_value></tool_call><tool_call>stop</tool_call>",
        "",
        [("go", '{"to": "[1]", "or": "2"}'), STOP],
    ),
    (
        "gemma4",
        '<|tool_call>call:go{to:<|"|>a "}" {b:1<|"|>,via:{x y:[1,null,<|"|><|"|>]}}<tool_call|>'
        "<|tool_call>call:stop{}<tool_call|>",
        "",
        [("go", '{"to": "a \\"}\\" {b:1", "via": {"x y": [1, null, ""]}}'), STOP],
    ),
    ("gemma4", "<|tool_call>call:go{to:Oslo}", "<|tool_call>call:go{to:Oslo}", []),
    (
        "kimi_k2",
        "Aye<|tool_calls_section_begin|><|tool_call_begin|>functions.go:0"
        f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
        "Aye",
        [GO],
    ),
    (
        "deepseek_v3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>go\n```json\n{ARGUMENTS}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "",
        [GO],
    ),
    (
        "deepseek_v4",
        '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="go">\n'
        '<｜DSML｜parameter name="n" string="true">1</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="to" string="false">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="stop">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>',
        "",
        [("go", '{"n": "1", "to": 1}'), STOP],
    ),
    (
        "llama4_pythonic",
        """[go(to='a ")', via={"x": [true, None]}), stop()]""",
        "",
        [("go", '{"to": "a \\")", "via": {"x": [true, null]}}'), STOP],
    ),
    ("llama4_pythonic", "go(home) now", "go(home) now", []),
    ("llama4_pythonic", "[print(a=1)]", "[print(a=1)]", []),
]
SCHEMA = {
    "properties": {
        "to": {"type": "string"},
        "n": {"type": "integer"},
        "or": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    }
}


def read(name, chunks):
    expected = Expected(CALL_FORMATS[name], {"go": SCHEMA, "stop": {}})
    parser = ResponseParser(expected, THOUGHT_FORMATS["deepseek_r1"])
    parser = HarmonyParser(expected) if expected.format is HARMONY else parser
    texts, calls = {"reasoning": "", "content": ""}, []
    for index, chunk in enumerate(chunks, 1):
        for kind, text in parser.feed(chunk, is_last=index == len(chunks)):
            if kind == "name":
                calls.append((text, ""))
            elif kind == "arguments":
                calls[-1] = (calls[-1][0], calls[-1][1] + text)
            else:
                texts[kind] += text
    return *texts.values(), calls


@pytest.mark.parametrize(("name", "text", "prose", "calls"), CASES)
def test_a_reply_whole_and_letter_by_letter(name, text, prose, calls):
    assert read(name, [text]) == read(name, list(text)) == ("", prose, calls)
    thoughtful = f"<think>Hm, {hermes('x')}\n</think>\n\n{text}"
    assert read(name, list(thoughtful)) == (f"Hm, {hermes('x')}", prose.lstrip(), calls)


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", ("Hm.", "", [GO])),
        (" So.</think>\n", ("Hm.So.", "", [GO])),
        ("</think>No need.", (f"Hm. {hermes(call(*GO))}", "No need.", [])),
        (f"</think>{hermes(call(*STOP))}", (f"Hm. {hermes(call(*GO))}", "", [STOP])),
    ],
)
def test_a_call_in_a_thought_is_made_unless_an_answer_follows(ending, expected):
    text = f"<think>Hm. {hermes(call(*GO))}{ending}"
    assert read("hermes", [text]) == read("hermes", list(text)) == expected


_ANALYSIS = "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{_ANALYSIS}<|channel|>final<|message|>Four<|return|>", ("Add them.", "Four", [])),
        (
            f"{_ANALYSIS}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.go <|constrain|>json"
            f"<|message|>{ARGUMENTS}<|call|>",
            ("Add them.", "Wait.", [GO]),
        ),
        (" to=functions.stop<|channel|>commentary json<|message|>{}", ("", "", [STOP])),
        ("<|channel|>analysis to=python<|message|>1 + 1<|call|>", ("1 + 1", "", [])),
        ("No header, < nor an end", ("", "No header, < nor an end", [])),
    ],
)
def test_harmony(text, expected):
    assert read("openai", [text]) == read("openai", list(text)) == expected


def fragments(name):
    """The pieces of a format's own calls, with other markup and with words."""
    own = [case[1] for case in CASES if case[0] == name] + [
        re.sub("{[{%].*?[%}]}", "go", CALLS[name])
    ]
    pieces = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", " ".join(own), re.DOTALL)
    return sorted({*pieces, *own, "<think>", "</think>", "\n", "WORD"})


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_any_text_reads_the_same_however_it_is_cut_and_none_is_lost(name):
    damage = st.tuples(st.integers(0, 300), st.integers(0, 9), st.sampled_from(fragments(name)))

    @settings(max_examples=60 * int(os.getenv("FUZZ_EFFORT", 1)))
    @given(
        st.lists(st.sampled_from(fragments(name))), st.lists(damage), st.sets(st.integers(0, 99))
    )
    def check(parts, edits, cuts):
        text = "".join(parts[:6])
        for place, length, inserted in edits[:3]:
            place %= len(text) + 1
            text = text[:place] + inserted + text[place + length :]
        chunks = [text[a:b] for a, b in pairwise([0, *sorted(cuts), None])]
        whole = read(name, [text])
        assert read(name, chunks) == read(name, [*text, ""]) == whole
        # But for those in a header of Harmony's, or in the id of a call.
        kept = re.sub(r'(<\|(start|channel|constrain)\|>| to=)[^<]*|id": "[^"]*', "", text)
        assert json.dumps(whole).count("WORD") >= kept.count("WORD")

    check()


TOOLS = [{"function": {"name": "go", "parameters": SCHEMA}}, {"function": {"name": "stop"}}]


@pytest.mark.parametrize(("name", "text", "prose", "calls"), CASES)
def test_through_the_engine_with_no_setting(model, name, text, prose, calls):
    model.will_say(template(CALLS[name]), text)
    (choice,) = model.chat(tools=TOOLS).json()["choices"]
    made = choice["message"].get("tool_calls", [])
    assert [tuple(call["function"].values()) for call in made] == calls
    assert (choice["message"]["content"] or "") == prose
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")

    chunks = records_of(model.chat(tools=TOOLS, stream=True))
    deltas = [call for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", ())]
    for index, (_, arguments) in enumerate(calls):
        first, *rest = own = [delta for delta in deltas if delta["index"] == index]
        assert ("id" in first, any("id" in delta for delta in rest)) == (True, False)
        assert "".join(delta["function"]["arguments"] for delta in own) == arguments
        assert len(own) > 5 or len(arguments) < 30 or name in ("gemma4", "llama4_pythonic")


@pytest.mark.parametrize(("name", "text", "prose", "calls"), CASES)
def test_whatever_comes_back_can_be_sent_back_even_if_cut_off(model, name, text, prose, calls):
    model.will_say(template(CALLS[name]), text)
    for length in (9, 30, 400):
        message = model.chat(tools=TOOLS, max_tokens=length).json()["choices"][0]["message"]
        made = message.get("tool_calls", [])
        results = [{"role": "tool", "tool_call_id": c["id"], "content": "Done"} for c in made]
        again = [{"role": "user", "content": "Go"}, message, *results]
        assert model.chat(messages=again, tools=TOOLS, max_tokens=1).status_code == 200
        assert model.prompt.count("Done") >= len(made)
