"""Tool loops by the agent SDKs, with a real model on a real server. `make test-agents` has them."""

import asyncio
import json

import agents
import anthropic
import openai
import pytest
import strands
from strands.models.sagemaker import SageMakerAIModel

from tests.support.server import Server

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CITIES = {"Oslo": "17", "Lima": "23"}
ABOUT = "Get the current temperature in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

pytestmark = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server():
    """It is greedy, so that clients can keep their defaults."""
    greedy = json.dumps({"temperature": 0, "max_new_tokens": 80})
    with Server(MODEL, env={"OPTION_OVERRIDE_GENERATION_CONFIG": greedy}) as server:
        yield server


@pytest.fixture
def asked():
    return []


@pytest.fixture
def get_temperature(asked):
    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        asked.append(city)
        return f"It is {CITIES[city]} degrees in {city}."

    return get_temperature


def converse(answer, asked):
    """Each of two questions needs a call, and its answer what that call returned."""
    for city, degrees in CITIES.items():
        assert degrees in answer(f"What is the current temperature in {city}?")
    assert asked == list(CITIES)


def test_openai(server, stream, asked, get_temperature):
    chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
    function = {"name": "get_temperature", "description": ABOUT, "parameters": SCHEMA}
    messages = []
    request = {"model": "any", "tools": [{"type": "function", "function": function}]}

    def answer(question):
        messages.append({"role": "user", "content": question})
        for _ in range(3):
            if stream:
                state = openai.lib.streaming.chat.ChatCompletionStreamState()
                for chunk in chat.create(**request, messages=messages, stream=True):
                    state.handle_chunk(chunk)
                message = state.current_completion_snapshot.choices[0].message
            else:
                message = chat.create(**request, messages=messages).choices[0].message
            messages.append(message)
            for call in message.tool_calls or ():
                result = get_temperature(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            if not message.tool_calls:
                return message.content
        return ""

    converse(answer, asked)


def test_anthropic(server, stream, asked, get_temperature):
    api, messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages, []
    tools = [{"name": "get_temperature", "description": ABOUT, "input_schema": SCHEMA}]
    request = {"model": "any", "max_tokens": 80, "tools": tools}

    def answer(question):
        messages.append({"role": "user", "content": question})
        for _ in range(3):
            if stream:
                with api.stream(**request, messages=messages) as events:
                    reply = events.get_final_message()
            else:
                reply = api.create(**request, messages=messages)
            messages.append({"role": "assistant", "content": reply.content})
            if reply.stop_reason != "tool_use":
                return reply.content[-1].text
            results = [
                {"type": "tool_result", "tool_use_id": c.id, "content": get_temperature(**c.input)}
                for c in reply.content
                if c.type == "tool_use"
            ]
            messages.append({"role": "user", "content": results})
        return ""

    converse(answer, asked)


def test_openai_agents(server, stream, asked, get_temperature):
    agents.set_tracing_disabled(True)
    agent, history = agents.Agent("Forecaster", tools=[agents.function_tool(get_temperature)]), []

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
            if not stream:
                return await agents.Runner.run(agent, history, run_config=config)
            result = agents.Runner.run_streamed(agent, history, run_config=config)
            assert len([event async for event in result.stream_events()]) > 20
            return result

    def answer(question):
        history.append({"role": "user", "content": question})
        result = asyncio.run(run())
        history[:] = result.to_input_list()
        return result.final_output

    converse(answer, asked)


def test_strands(server, stream, asked, get_temperature, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME", server.url)
    model = SageMakerAIModel(
        {"endpoint_name": "local", "region_name": "us-east-1"}, {"max_tokens": 80, "stream": stream}
    )
    format_request, numbers = model.format_request, iter(range(6))

    def bounded(*arguments, **options):
        assert next(numbers, None) is not None, "the model goes on calling"
        return format_request(*arguments, **options)

    model.format_request = bounded
    agent = strands.Agent(model, tools=[strands.tool(get_temperature)], callback_handler=None)
    converse(lambda question: str(agent(question)), asked)
