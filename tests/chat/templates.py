"""Small chat templates: one that writes calls in each format, and some with real ones' quirks."""

_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_VALUE = "{{ v if v is string else v | tojson }}"
_EACH = "{% for k, v in f.arguments.items() %}"
_DSML = (
    '<｜DSML｜invoke name="{{ f.name }}">' + _EACH + '<｜DSML｜parameter name="{{ k }}" '
    'string="{{ (v is string) | tojson }}">' + _VALUE + "</｜DSML｜parameter>{% endfor %}"
    "</｜DSML｜invoke>"
)
_KEYWORDS = "{{ f.name }}(" + _EACH + "{{ k }}={{ v | tojson }}, {% endfor %})"
_FUNCTION = "<function={{ f.name }}>" + _EACH + "<parameter={{ k }}>{{ '\\n' }}" + _VALUE
_FUNCTION += "{{ '\\n' }}</parameter>{% endfor %}</function>"
_GEMMA_VALUE = """{{ '<|"|>' ~ v ~ '<|"|>' if v is string else v | tojson }}"""

# How each format writes the call `call`, whose function is `f`.
CALLS = {
    "hermes": f"<tool_call>{_JSON}</tool_call>",
    "qwen3_xml": f"<tool_call>{_FUNCTION}</tool_call>",
    "seed_oss": f"<seed:tool_call>{_FUNCTION}</seed:tool_call>",
    "glm45": "<tool_call>{{ f.name }}" + _EACH + "<arg_key>{{ k }}</arg_key><arg_value>" + _VALUE
    + "</arg_value>{% endfor %}</tool_call>",
    "openai": "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
    "{{ f.arguments | tojson }}<|call|>",
    "gemma4": "<|tool_call>call:{{ f.name }}{{ '{' }}" + _EACH + "{{ k }}:" + _GEMMA_VALUE
    + "{{ ',' if not loop.last }}{% endfor %}}<tool_call|>",
    "kimi_k2": "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
    "{{ f.arguments | tojson }}<|tool_call_end|>",
    "deepseek_v3": "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
    "{{ f.arguments | tojson }}\n```<｜tool▁call▁end｜>",
    "deepseek_v31": "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}"
    "<｜tool▁call▁end｜>",
    "deepseek_v32": f"<｜DSML｜function_calls>{_DSML}</｜DSML｜function_calls>",
    "deepseek_v4": f"<｜DSML｜tool_calls>{_DSML}</｜DSML｜tool_calls>",
    "mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "llama3_json": _JSON.replace('"arguments"', '"parameters"'),
    "llama4_pythonic": f"[{_KEYWORDS}]",
    "lfm2": f"<|tool_call_start|>[{_KEYWORDS}]<|tool_call_end|>",
    "granite": f"<|tool_call|>[{_JSON}]",
    "jamba": f"<tool_calls>[{_JSON}]</tool_calls>",
    "cohere_command3": '<|START_ACTION|>[{"tool_call_id": "0", "tool_name": "{{ f.name }}", '
    '"parameters": {{ f.arguments | tojson }}}]<|END_ACTION|>',
    "gigachat3": f"<|function_call|>{_JSON}",
    "apertus": '<|tools_prefix|>[{"{{ f.name }}": {{ f.arguments | tojson }}}]<|tools_suffix|>',
    "functionary": "<function={{ f.name }}>{{ f.arguments | tojson }}</function>",
}  # fmt: skip

THINKS = "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{{ '\\n\\n' }}{% endif %}"
HARMONY = (
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant"
    "{% endif %}"
)


def template(
    call=CALLS["hermes"],
    *,
    tools="{{ tools | tojson if tools }}",
    check="",
    thought="",
    content="{{ m.content }}",
    calls="m.tool_calls",
    opening="",
):
    """`check` comes before each message `m`, and `opening` begins the reply."""
    return (
        f"{tools}{{% for m in messages %}}{check}<{{{{ m.role }}}}>{thought}{content}"
        f"{{% for call in {calls} %}}{{% set f = call.function %}}{call}{{% endfor %}}</s>"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<assistant>{opening}{{% endif %}}"
    )


def _refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('Not so') }}}}{{% endif %}}"


_IS_PLAIN_TURN = "(m.role == 'user') == (loop.index0 % 2 == 0) and m.role in ('user', 'assistant')"
_EMPTY_UNLESS = "{{ m.content if %s }}"

# Each with the repair that it must be found to need.
QUIRKS = {
    "parts_for": template(content="{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "one_system_message": template(check=_refusing("m.role == 'system' and not loop.first")),
    "system_comes_first": template(content=_EMPTY_UNLESS % "m.role != 'system' or loop.first"),
    "system_needs_last_user": template(
        content=_EMPTY_UNLESS % "m.role != 'system' or messages[-1].role == 'user'"
    ),
    "no_system_message": template(check=_refusing("m.role == 'system'")),
    "user_comes_first": template(
        check=_refusing("'user' not in messages[:2] | map(attribute='role')")
    ),
    "roles_alternate": template("", tools="", check=_refusing(f"not ({_IS_PLAIN_TURN})")),
    "tools_in_prompt": template(tools=""),
    "always_tools": template(tools="{% for tool in tools %}{{ tool | tojson }}{% endfor %}"),
    "whole_tools": template(
        tools="{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    ),
    "arguments_as_text": template(
        "<tool_call>{{ '{\"name\": \"' + f.name + '\", \"arguments\": ' + f.arguments + '}' }}"
    ),
    "null_content": template(calls="(m.tool_calls if m.content is none else [])"),
    "short_ids": template(_refusing("call.id | length != 9") + CALLS["mistral"]),
    "named_results": template(check="{{ m.name + ':' if m.role == 'tool' }}"),
    "one_call_a_message": template(calls="(m.tool_calls or [])[:1]"),
    "text_apart_from_calls": template(content=_EMPTY_UNLESS % "not m.tool_calls"),
    "reply_after_results": template(
        check=_refusing("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'")
    ),
    "calls_as_content": template(""),
    "results_as_user": template(content=_EMPTY_UNLESS % "m.role != 'tool'"),
}
