"""The Responses and Messages APIs, through their own clients, from a scripted model."""

import json

import anthropic
import httpx2
import openai
import pydantic
import pytest

from rollserve.protocols.fields import BY_NAME
from tests.chat.templates import THINKS, template
from tests.support.field_table import unlisted
from tests.support.openapi import records_of

SOURCE = template(thought=THINKS)
SAYS = '<think>Hm.</think>On it.<tool_call>{"name": "go", "arguments": {"to": "A"}}</tool_call>'
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}}
SHOWN = json.dumps([{"type": "function", "function": {"name": "go", "parameters": SCHEMA}}])
_CHATS = {name for api, name in BY_NAME if api == "chat"}
HISTORY = (
    f"{SHOWN}<system>Be brief.</s><user>Go</s><assistant><think>Hm.</think>\n\nOn it."
    '<tool_call>{"name": "go", "arguments": {"to": "A"}}</tool_call></s><tool>Done</s><assistant>'
)


class Place(pydantic.BaseModel):
    to: str


def client_of(kind, model, base):
    http = httpx2.Client(transport=model.transport(httpx2))
    return kind(base_url=f"http://127.0.0.1{base}", api_key="none", max_retries=0, http_client=http)


class TestResponses:
    REQUEST = {  # noqa: RUF012
        "model": "any",
        "instructions": "Be brief.",
        "tools": [{"type": "function", "name": "go", "parameters": SCHEMA}],
    }

    @pytest.fixture
    def api(self, model):
        return client_of(openai.OpenAI, model.will_say(SOURCE, SAYS), "/v1").responses

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_thought_a_text_and_a_call_can_be_sent_back(self, model, api, stream):
        if stream:
            with api.stream(**self.REQUEST, input="Go") as events:
                reply = events.get_final_response()
        else:
            reply = api.create(**self.REQUEST, input="Go")
        thought, _, call = reply.output
        assert (thought.content[0].text, reply.output_text) == ("Hm.", "On it.")
        assert (call.name, call.arguments, reply.status) == ("go", '{"to": "A"}', "completed")
        assert 0 < reply.usage.output_tokens_details.reasoning_tokens < 6
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Done"}
        api.create(**self.REQUEST, input=[{"role": "user", "content": "Go"}, *reply.output, result])
        assert model.prompt == HISTORY

    def test_every_event_is_one_of_the_clients_own_types(self, model, api):
        body = self.REQUEST | {"input": "Go", "stream": True}
        records = records_of(model.post(body, "/v1/responses"))
        adapter = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
        events = list(map(adapter.validate_python, records))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        thought, text, call = events[-1].response.output
        for kind, whole in (
            ("reasoning_text", thought.content[0].text),
            ("output_text", text.content[0].text),
            ("function_call_arguments", call.arguments),
        ):
            assert "".join(e.delta for e in events if e.type == f"response.{kind}.delta") == whole

    def test_a_reply_that_is_cut_off_says_so(self, api):
        reply = api.create(**self.REQUEST, input="Go", max_output_tokens=45)
        assert (reply.status, reply.incomplete_details.reason) == (
            "incomplete",
            "max_output_tokens",
        )
        assert [item.status for item in reply.output] == ["completed", "completed", "incomplete"]

    def test_a_schema_and_a_forced_call(self, model, api):
        model.will_say(SOURCE, '{"to": "B"}')
        assert api.parse(model="any", input="Go", text_format=Place).output_parsed == Place(to="B")
        choice = {"type": "function", "name": "go"}
        (call,) = api.create(**self.REQUEST, input="Go", tool_choice=choice).output
        assert call.arguments == '{"to": "B"}'

    @pytest.mark.parametrize(
        ("fields", "message"),
        [
            ({"previous_response_id": "resp_1"}, "nothing is stored"),
            ({"tools": [{"type": "web_search"}]}, "tools.0.type should be 'function'"),
            ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0.type should be"),
            ({"extra_body": {"n": 2}}, "this API has one reply"),
        ],
    )
    def test_a_bad_request(self, api, fields, message):
        with pytest.raises(openai.BadRequestError, match=message):
            api.create(**{"model": "any", "input": "Go"} | fields)

    def test_the_table_of_fields_has_all_of_the_clients(self):
        names = openai.types.responses.response_create_params.ResponseCreateParamsBase
        assert unlisted("responses", names.__annotations__) <= _CHATS


class TestMessages:
    REQUEST = {  # noqa: RUF012
        "model": "any",
        "system": "Be brief.",
        "messages": [{"role": "user", "content": "Go"}],
        "tools": [{"name": "go", "input_schema": SCHEMA}],
    }

    @pytest.fixture
    def api(self, model):
        return client_of(anthropic.Anthropic, model.will_say(SOURCE, SAYS), "").messages

    def reply(self, api, stream, **fields):
        fields = self.REQUEST | {"max_tokens": 99} | fields
        if not stream:
            return api.create(**fields)
        with api.stream(**fields) as events:
            return events.get_final_message()

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_thought_a_text_and_a_call_can_be_sent_back(self, model, api, stream):
        reply = self.reply(api, stream)
        anthropic.types.Message.model_validate(reply.model_dump())
        thought, text, call = reply.content
        assert (thought.thinking, text.text, call.input) == ("Hm.", "On it.", {"to": "A"})
        assert reply.stop_reason == "tool_use"
        counted = api.count_tokens(**self.REQUEST).input_tokens
        assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Done"}
        later = [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]
        self.reply(api, stream, messages=self.REQUEST["messages"] + later)
        assert model.prompt == HISTORY

    @pytest.mark.parametrize("stream", [False, True])
    def test_each_way_to_stop(self, model, api, stream):
        assert self.reply(api, stream, max_tokens=2).stop_reason == "max_tokens"
        stopped = self.reply(api, stream, stop_sequences=["m.", " it"])
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " it")
        assert stopped.content[-1].text == "On"
        model.will_say(SOURCE, "Aye")
        assert self.reply(api, stream).stop_reason == "end_turn"

    def test_a_last_message_of_the_assistants_is_continued(self, model, api):
        messages = [*self.REQUEST["messages"], {"role": "assistant", "content": "Well,"}]
        self.reply(api, False, messages=messages)
        assert model.prompt.endswith("<assistant>Well,")

    def test_thinking_is_the_templates_switch(self, model, api):
        model.will_say(template(opening="{{ enable_thinking }}"), "Aye")
        self.reply(api, False, thinking={"type": "disabled"})
        assert model.prompt.endswith("False")

    def test_an_error_has_anthropics_shape_even_in_a_stream(self, model, api):
        with pytest.raises(anthropic.BadRequestError, match=r"tools\.0\.type should be") as error:
            self.reply(api, False, tools=[{"type": "web_search_20250305", "name": "web_search"}])
        assert error.value.body["error"]["type"] == "invalid_request_error"
        dead_end = {"guided_regex": "ab", "bad_words": ["b", "ab"]}
        with pytest.raises(anthropic.APIStatusError, match="leave no token"):
            self.reply(api, True, extra_body=dead_end, thinking={"type": "disabled"})

    def test_the_table_of_fields_has_all_of_the_clients(self):
        names = anthropic.types.message_create_params.MessageCreateParamsBase
        assert unlisted("messages", names.__annotations__) <= _CHATS
