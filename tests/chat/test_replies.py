"""Thoughts, tools, schemas and stop strings together, from a model that says what it is told."""

import pytest

from tests.chat.templates import CALLS, HARMONY, THINKS, template

TOOLS = [{"function": {"name": "go", "parameters": {"properties": {"to": {"const": "A"}}}}}]
SUM = {"type": "json_schema", "json_schema": {"schema": {"const": {"sum": 4}}}}
GO = '{"name": "go", "arguments": {"to": "A"}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
# A template, what the model says before its answer, and before a call.
THINKERS = {
    "opens it itself": (template(thought=THINKS), *["<think>Hm.</think>\n\n"] * 2),
    "opened for it": (template(thought=THINKS, opening="<think>"), *["Hm.</think>\n\n"] * 2),
    "harmony": (template(CALLS["openai"], thought=HARMONY), ANALYSIS + FINAL, ANALYSIS),
}


def essence(response):
    message = response.json()["choices"][0]["message"]
    assert message.get("reasoning") == message.get("reasoning_content")
    calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
    return message.get("reasoning"), message["content"], calls


@pytest.mark.parametrize("kind", THINKERS)
class TestAModelThatThinks:
    def test_its_thought_is_kept_apart_or_left_out(self, model, kind):
        source, thought, _ = THINKERS[kind]
        model.will_say(source, f"{thought}Four")
        assert essence(model.chat()) == ("Hm.", "Four", [])
        assert essence(model.chat(include_reasoning=False)) == (None, "Four", [])

    @pytest.mark.parametrize("wants_to_end", [False, True])
    def test_a_schema_comes_after_the_thought(self, model, kind, wants_to_end):
        source, thought, _ = THINKERS[kind]
        model.will_say(source, thought.replace("Hm.", "Hm." + "</s>" * wants_to_end) + "Four")
        assert essence(model.chat(response_format=SUM)) == ("Hm.", '{"sum": 4}', [])

    @pytest.mark.parametrize("choice", ["required", {"function": {"name": "go"}}])
    def test_a_forced_call_comes_after_the_thought(self, model, kind, choice):
        source, thought, _ = THINKERS[kind]
        model.will_say(source, thought + (f"[{GO}]" if choice == "required" else '{"to": "A"}'))
        reply = model.chat(tools=TOOLS, tool_choice=choice, response_format=SUM)
        assert essence(reply) == ("Hm.", None, [("go", '{"to": "A"}')])

    def test_with_tools_and_a_schema_it_may_still_call(self, model, kind):
        source, thought, before_call = THINKERS[kind]
        call = f"<tool_call>{GO}</tool_call>"
        if kind == "harmony":
            call = '<|channel|>commentary to=functions.go<|message|>{"to": "A"}<|call|>'
        called = model.will_say(source, before_call + call).chat(tools=TOOLS, response_format=SUM)
        assert essence(called) == ("Hm.", None, [("go", '{"to": "A"}')])
        answered = model.will_say(source, thought + "Four").chat(tools=TOOLS, response_format=SUM)
        assert essence(answered) == ("Hm.", '{"sum": 4}', [])

    def test_stop_strings_count_only_in_the_answer(self, model, kind):
        source, thought, _ = THINKERS[kind]
        model.will_say(source, thought.replace("Hm.", "Q: hm\nso") + "Four Q: more")
        assert essence(model.chat(stop=["Q:", "\n"])) == ("Q: hm\nso", "Four ", [])


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("hermes", f"<tool_call>{GO}</tool_call>"),
        ("llama3_json", GO),
        ("llama4_pythonic", '[go(to="A")]'),
        ("jamba", f"<tool_calls>[{GO}]</tool_calls>"),  # whose opener is several tokens
    ],
)
def test_tools_with_a_schema_give_a_call_or_content_that_fits(model, name, says):
    fields = {"tools": TOOLS, "response_format": SUM}
    source = template(CALLS[name])
    assert essence(model.will_say(source, says).chat(**fields))[2] == [("go", '{"to": "A"}')]
    assert essence(model.will_say(source, '{"sum": 5}').chat(**fields))[1] == '{"sum": 4}'


def test_a_schema_allows_no_thought_once_the_template_has_closed_one(model):
    model.will_say(template(thought=THINKS, opening="<think></think>"), "<think>Hm.</think>")
    assert essence(model.chat(response_format=SUM)) == (None, '{"sum": 4}', [])


def test_thoughts_can_be_left_in_the_content(model):
    model.will_say(template(opening="<seed:think>"), "Hm.</seed:think>4", reasoning_parser="none")
    assert essence(model.chat()) == (None, "Hm.</seed:think>4", [])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_template_that_ignores_tools_is_shown_them(model, choice):
    says = f"<tool_call>{GO}</tool_call>" if choice == "auto" else f"[{GO}]"
    reply = model.will_say(template("", tools=""), says).chat(tools=TOOLS, tool_choice=choice)
    assert essence(reply)[2] == [("go", '{"to": "A"}')]
    assert '{"name": "go", "arguments": {"to": {"const": "A"}}}' in model.prompt


def test_auto_is_refused_by_name_for_a_format_that_we_lack(model):
    model.will_say(template("CALL {{ f.name }} WITH {{ f.arguments | tojson }}"), f"[{GO}]")
    assert "option.tool_call_parser" in model.chat(tools=TOOLS).json()["error"]["message"]
    assert model.chat(tools=TOOLS, tool_choice="required").status_code == 200
    assert "no chat template" in model.will_say(None, "").chat().json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("parallel", [False, True])
def test_without_parallel_calls_only_the_first_is_made(model, stream, parallel):
    says = f"<tool_call>{GO}</tool_call><tool_call>{GO.replace('go', 'stop')}</tool_call>"
    reply = model.will_say(template(), says).chat(
        tools=TOOLS, stream=stream, parallel_tool_calls=parallel
    )
    assert ('"name":"go"' in reply.text, '"name":"stop"' in reply.text) == (True, parallel)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_shown_and_called(model, mode):
    tools = [*TOOLS, {"type": "function", "function": {"name": "halt"}}]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools[1:]}}
    model.will_say(template(), f"<tool_call>{GO}</tool_call>")
    calls = essence(model.chat(tools=tools, tool_choice=choice, parallel_tool_calls=False))[2]
    assert calls == ([] if mode == "auto" else [("halt", "{}")])
    assert ("halt" in model.prompt, '"go"' in model.prompt) == (True, False)
    assert "which tools lacks" in model.chat(tools=TOOLS, tool_choice=choice).text


@pytest.mark.parametrize(
    "awkward",
    [
        {"propertyNames": {"pattern": "^a"}},
        {"properties": {"a": {"type": "string", "pattern": "^(?!x)"}}},
        {"properties": {"a": {"type": "string", "format": "colour"}}},
    ],
)
def test_what_cannot_be_enforced_is_refused_only_in_a_strict_tool(model, awkward):
    model.will_say(template(), f"[{GO}]")
    for strict, code in ((False, 200), (True, 400)):
        odd = {"function": {"name": "odd", "parameters": awkward, "strict": strict}}
        reply = model.chat(tools=[*TOOLS, odd], tool_choice="required")
        assert reply.status_code == code, reply.text
    assert "In the tool odd:" in reply.text


def test_usage_counts_cached_tokens(model):
    model.will_say(template(), "Aye")
    messages = [{"role": "user", "content": "A new prompt, which is longer than two blocks." * 2}]
    first, second = (model.chat(messages=messages).json()["usage"] for _ in range(2))
    assert first["prompt_tokens_details"] == {"cached_tokens": 0}
    whole_blocks = (second["prompt_tokens"] - 1) // 16 * 16
    assert second["prompt_tokens_details"] == {"cached_tokens": whole_blocks}
