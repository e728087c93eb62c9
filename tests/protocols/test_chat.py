import json

import numpy as np
import openai
import openapi_spec_validator
import pydantic
import pytest
from jsonschema import Draft202012Validator

from tests.support import tiny

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Gulls?"}]
GREEDY = {"model": "any", "messages": MESSAGES, "temperature": 0, "max_tokens": 12}


class Heading(pydantic.BaseModel):
    port: bool


class Course(pydantic.BaseModel):
    first: Heading


def tool(name, parameters):
    return {"type": "function", "function": {"parameters": parameters, "name": name}}


STEER = tool("steer", Heading.model_json_schema())


@pytest.fixture
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def both_ways(client, **request):
    """The choices of a whole reply, having checked that a stream adds up to the same."""
    whole = client.chat.completions.create(**request).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(chunk)

    def essence(choice):
        calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]
        return choice.message.role, choice.message.content or "", calls, choice.finish_reason

    assert list(map(essence, state.current_completion_snapshot.choices)) == list(
        map(essence, whole)
    )
    return whole


def test_a_reply_has_one_bos_and_is_that_of_transformers(client, oracle):
    prompt = oracle.chat_prompt(MESSAGES)
    assert prompt.count(tiny.BOS) == 1
    (choice,) = both_ways(client, **GREEDY)
    assert (choice.message.content, choice.finish_reason) == (oracle.text(prompt, 12), "length")
    *chunks, last = client.chat.completions.create(
        **GREEDY, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == (
        [],
        len(prompt),
        12,
    )
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}


def test_the_shapes_are_those_of_the_clients_own_types(server):
    body = GREEDY | {"logprobs": True, "top_logprobs": 2}
    openai.types.chat.ChatCompletion.model_validate(
        server.post(body, "/v1/chat/completions").json()
    )
    *events, done, _ = server.post(body | {"stream": True}, "/v1/chat/completions").text.split(
        "\n\n"
    )
    assert done == "data: [DONE]"
    for event in events:
        openai.types.chat.ChatCompletionChunk.model_validate_json(event.removeprefix("data: "))


def test_a_whole_conversation_renders_as_in_transformers(server, oracle):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "steer", "arguments": '{"port":true}'},
    }
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    sent = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Aye", "tool_call_id": "1"},
    ]
    meant = [
        {"role": "system", "content": "One\ntwo"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "steer", "arguments": {"port": True}}}],
        },
        sent[2],
    ]
    body = {"messages": sent, "tools": [STEER], "chat_template_kwargs": {"opening": "Well,"}}
    tokens = server.post(body, "/chat_tokenize").json()["tokenize_response"]
    assert [token["id"] for token in tokens] == oracle.chat_prompt(
        meant, tools=[STEER], opening="Well,"
    )


def test_logprobs_and_their_bytes(client, oracle):
    (choice,) = client.chat.completions.create(**GREEDY, logprobs=True, top_logprobs=3).choices
    prompt, entries = oracle.chat_prompt(MESSAGES), choice.logprobs.content
    top = oracle.logprobs(prompt + oracle.tokens(prompt, 12))[len(prompt) - 1 : -1].topk(3).values
    np.testing.assert_allclose(
        [[t.logprob for t in e.top_logprobs] for e in entries], top, atol=2e-4
    )
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in entries)
    chunks = client.chat.completions.create(**GREEDY, logprobs=True, top_logprobs=3, stream=True)
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries

    reply = client.chat.completions.create(
        **GREEDY, logprobs=True, extra_body={"guided_choice": ["鷗"]}
    )
    pieces = [bytes(entry.bytes) for entry in reply.choices[0].logprobs.content[:-1]]
    assert (len(pieces), b"".join(pieces).decode()) == (3, "鷗")


def test_n_choices_differ_and_are_each_a_seeds(client):
    sampled = GREEDY | {"temperature": 1.5}
    texts = [choice.message.content for choice in both_ways(client, **sampled, n=3, seed=5)]
    assert len(set(texts)) == 3
    assert texts[2] == client.chat.completions.create(**sampled, seed=7).choices[0].message.content


def test_logit_bias(client, oracle):
    letter = oracle.tokenizer.convert_tokens_to_ids("z")
    reply = client.chat.completions.create(**GREEDY, logit_bias={str(letter): 100})
    assert reply.choices[0].message.content == "z" * 12


def test_the_clients_own_parsing_of_structured_output(client):
    request = GREEDY | {"max_tokens": 99, "temperature": 2, "n": 4}
    choices = client.chat.completions.parse(**request, response_format=Course).choices
    assert all(isinstance(choice.message.parsed, Course) for choice in choices)


def test_a_named_tool(client):
    named = {"type": "function", "function": {"name": "steer"}}
    (choice,) = both_ways(client, **GREEDY | {"max_tokens": 40}, tools=[STEER], tool_choice=named)
    (call,) = choice.message.tool_calls
    assert (call.function.name, choice.message.content, choice.finish_reason) == (
        "steer",
        None,
        "stop",
    )
    Heading.model_validate_json(call.function.arguments)


def test_a_required_tool_may_be_any_and_have_references(client):
    nested = {
        "$defs": {"a": {"enum": [1, 2]}},
        "properties": {"b": {"$ref": "#/$defs/a"}},
        "required": ["b"],
    }
    request = {"messages": MESSAGES[1:], "max_tokens": 60, "temperature": 9, "n": 32, "seed": 0}
    tools = [{"type": "function", "function": {"name": "halt"}}, tool("plot", nested)]
    choices = both_ways(
        client, **GREEDY | request, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    assert {choice.finish_reason for choice in choices} == {"tool_calls"}
    calls = {
        (c.function.name, c.function.arguments)
        for choice in choices
        for c in choice.message.tool_calls
    }
    assert calls == {("halt", "{}"), ("plot", '{"b": 1}'), ("plot", '{"b": 2}')}


def test_a_call_that_the_model_chooses_to_make(client):
    said = 'Aye.\n<tool_call>\n{"name": "go", "arguments": {"a": "}"}}\n</tool_call>'
    request = GREEDY | {"messages": MESSAGES[1:], "max_tokens": 99, "tools": [tool("go", {})]}
    (choice,) = both_ways(client, **request, extra_body={"guided_choice": [said]})
    (call,) = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == ("Aye.", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("go", {"a": "}"})
    (choice,) = both_ways(
        client, **request, tool_choice="none", extra_body={"guided_choice": [said]}
    )
    assert (choice.message.content, choice.message.tool_calls) == (said, None)


@pytest.mark.parametrize("text", ["<s>", "a</s>b", 'a\x7f\u2028"\\🙂'])
def test_a_choice_may_be_any_text(client, text):
    reply = client.chat.completions.create(
        **GREEDY | {"max_tokens": 40}, extra_body={"guided_choice": [text]}
    )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (text, "stop")


@pytest.mark.parametrize(
    ("date", "is_real"),
    [
        ("2024-02-29", True),
        ("2000-02-29", True),
        ("0476-09-04", True),
        ("2023-12-31", True),
        ("2023-02-29", False),
        ("1900-02-29", False),
        ("0000-01-01", False),
    ],
)
def test_a_date_is_one_that_exists(server, date, is_real):
    body = GREEDY | schema({"type": "string", "format": "date", "const": date})
    assert server.post(body, "/v1/chat/completions").status_code == (200 if is_real else 400)


ONE = {"const": 1}


@pytest.mark.parametrize(
    ("value", "start"),
    [
        ({"type": "object", "properties": {"a": {"allOf": [ONE]}}, "required": ["a"]}, '{"a": 1}'),
        ({"type": "object", "required": ["a"], "anyOf": [{"properties": {"b": ONE}}]}, '{"'),
        (
            {
                "type": "object",
                "required": ["a"],
                "$ref": "#/$defs/b",
                "$defs": {"b": {"properties": {"b": ONE}}},
            },
            '{"',
        ),
    ],
)
def test_an_object_is_closed_where_that_bars_nothing_that_it_needs(client, oracle, value, start):
    reluctant = {str(oracle.tokenizer.convert_tokens_to_ids("}")): -100}
    reply = client.chat.completions.create(**GREEDY, **schema(value), logit_bias=reluctant)
    assert reply.choices[0].message.content.startswith(start)


def test_a_tool_may_have_a_modes_name_and_a_call_that_is_cut_off_is_no_call(client):
    request = GREEDY | {"max_tokens": 60, "tools": [tool("none", {"required": ["port"]})]}
    (choice,) = both_ways(client, **request, tool_choice={"function": {"name": "none"}})
    assert choice.message.tool_calls[0].function.arguments.startswith('{"port"')
    (choice,) = both_ways(client, **request, tool_choice="required", stop="port")
    assert choice.finish_reason == "stop"


def schema(value):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}
    }


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"chat_template_kwargs": {"opening": "\ud800"}}, "The chat template refuses"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only parts of"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages"),
        (
            {"messages": [{"role": "user", "content": "word " * 10**5}]},
            "messages has too many tokens",
        ),
        ({"messages": [{"content": "a"}]}, "messages.0.role is required"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "should not have chat_template"),
        ({"logit_bias": {"389": 1}}, "logit_bias has token 389"),
        ({"top_logprobs": 21}, "top_logprobs should be less than or equal to 20"),
        ({"tools": [{"function": {}}]}, "tools.0.function.name is required"),
        ({"tools": [STEER], "tool_choice": {"function": {"name": "sink"}}}, "They are steer"),
        ({"tool_choice": "required"}, "There are none"),
        (schema({"type": "wombat"}), "Invalid type: wombat"),
        (schema({"type": "array", "uniqueItems": True}), "lenient"),
        (schema([]), "The schema should be an object"),
        (schema({"const": "a" * 2**20}), "should be at most 1048576 bytes"),
        (schema(json.loads('{"items":' * 900 + "{}" + "}" * 900)), ""),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one of"),
        ({"structured_outputs": {"regex": "(?=a)"}}, "look-around"),
        ({"guided_regex": "a\\"}, "lone backslash"),
        ({"response_format": {"type": "regex", "value": "\ud800"}}, "surrogate"),
        ({"guided_choice": ["a"] * 5000}, "at most 4096 items"),
        ({"guided_grammar": "root ::= a"}, "only schemas and patterns"),
        ({"functions": []}, "tools has replaced it"),
        (schema({"$ref": "#"}), "no text fits it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request(server, fields, message, stream):
    response = server.post(GREEDY | fields | {"stream": stream}, "/v1/chat/completions")
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_the_list_of_models_and_what_this_one_cannot_do(client):
    assert [model.id for model in client.models.list()] == ["tiny-llama"]
    assert client.models.retrieve("tiny-llama").id == "tiny-llama"
    with pytest.raises(openai.NotFoundError, match="There is no GET") as error:
        client.get("/nowhere", cast_to=object)
    assert error.value.type == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match="This model generates text"):
        client.embeddings.create(model="any", input="Gulls")


def test_the_openapi_page(server):
    assert "/openapi.json" in server.http.get("/docs").text
    document = server.http.get("/openapi.json").json()
    openapi_spec_validator.validate(document)
    content = document["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]
    requests = Draft202012Validator(
        content["application/json"]["schema"] | {"components": document["components"]}
    )
    requests.validate(GREEDY | schema({}) | {"tools": [STEER], "stop": "a"})
    for bad in (
        {"messages": []},
        {"top_p": 2},
        {"n": 0},
        {"temperature": -1},
        {"top_k": -2},
        {"tools": [{}]},
    ):
        assert not requests.is_valid(GREEDY | bad), bad
        assert server.post(GREEDY | bad, "/v1/chat/completions").status_code == 400
