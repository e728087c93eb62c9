"""Run in .venv-tgi, with a server's URL. Prints what TGI's own client made of it, as JSON."""

import asyncio
import json
import sys

from text_generation import AsyncClient, Client, errors
from text_generation.types import Grammar, Message, Tool

client, prompt = Client(sys.argv[1], timeout=200), "The ferry left"
chat = {"messages": [Message(role="user", content="Gulls?")], "max_tokens": 6, "temperature": 0}
schema = {"properties": {"up": {"type": "boolean"}}, "required": ["up"]}
tools = {"tools": [Tool(type="function", function={"name": "go", "parameters": schema})]}
call = chat | tools | {"max_tokens": 30, "tool_choice": "go"}


def refusal(action):
    try:
        action()
    except errors.ValidationError as error:
        return str(error)


async def concurrently():
    client = AsyncClient(sys.argv[1], timeout=200)
    streamed = [event.token.text async for event in client.generate_stream(prompt)]
    return [(await client.generate(prompt)).generated_text, "".join(streamed)]


found = {
    "whole": client.generate(prompt, decoder_input_details=True, top_n_tokens=2).model_dump(),
    "stream": [event.model_dump() for event in client.generate_stream(prompt)],
    "async": asyncio.run(concurrently()),
    "best_of": client.generate(prompt, do_sample=True, best_of=2).model_dump(),
    "regex": client.generate(
        prompt, grammar=Grammar(type="regex", value="[0-9]{3}")
    ).generated_text,
    "chat": client.chat(**chat).choices[0].message.content,
    "chat stream": "".join(c.choices[0].delta.content for c in client.chat(**chat, stream=True)),
    "call": "".join(
        delta.function.arguments
        for chunk in client.chat(**call, stream=True)
        if (delta := chunk.choices[0].delta.tool_calls)
    ),
    "refusals": [
        refusal(lambda: client.generate("word " * 99)),
        refusal(lambda: list(client.generate_stream("word " * 99))),
    ],
}
print(json.dumps(found))
