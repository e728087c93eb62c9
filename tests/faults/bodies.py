"""Requests of every kind that has state to rebuild, each with its route and its sequences."""

WEATHER = {
    "name": "weather",
    "parameters": {
        "properties": {"city": {"pattern": "^[a-z]{40}$", "type": "string"}},
        "required": ["city"],
    },
}
CHAT = {
    "messages": [{"role": "user", "content": "Hello"}],
    "stream": True,
    "seed": 1,
    "max_tokens": 60,
}
LONG = {"max_new_tokens": 30, "min_new_tokens": 30}
_SEEDED = {"stream": True, "seed": 4, "min_tokens": 30}
PENALISED = {
    "temperature": 1.5,
    "seed": 3,
    "frequency_penalty": 1,
    "repetition_penalty": 1.2,
    "no_repeat_ngram_size": 2,
}
# Whose beginnings are common, so that events are often held back.
STOPS = [letter + "zzz" for letter in "abcdefghijklmnopqrstuvwxyz "]


def lmi(inputs="The ferry", stream=True, **parameters):
    return {"inputs": inputs, "stream": stream, "parameters": LONG | parameters}


BODIES = {
    "greedy": ("/invocations", lmi(details=True), 1),
    "whole": ("/invocations", lmi(stream=False, decoder_input_details=True, top_n_tokens=2), 1),
    "penalised": ("/invocations", lmi(**PENALISED), 1),
    "held back": ("/invocations", lmi(temperature=1, seed=5, stop=STOPS), 1),
    "a list": ("/invocations", lmi(["The gulls", "Le café"]), 2),
    "pattern": ("/generate_stream", lmi(grammar={"type": "regex", "value": r"(\d\d-){30}"}), 1),
    "choices": ("/v1/chat/completions", CHAT | {"n": 2, "min_tokens": 30, "logprobs": True}, 2),
    "a tool": (
        "/v1/chat/completions",
        CHAT | {"tools": [{"function": WEATHER}], "tool_choice": "required"},
        1,
    ),
    "responses": ("/v1/responses", {"input": "Hello", "max_output_tokens": 40} | _SEEDED, 1),
    "messages": ("/v1/messages", CHAT | _SEEDED, 1),
    "echo": (
        "/v1/completions",
        {"prompt": "Nobody", "echo": True, "logprobs": 1, "stream": True, "seed": 2}
        | {"max_tokens": 30, "min_tokens": 30, "stream_options": {"include_usage": True}},
        1,
    ),
}
