"""langchain-aws, over boto3, with content handlers as its users write them."""

import json

from langchain_aws import SagemakerEndpoint
from langchain_aws.chat_models.sagemaker_endpoint import (
    ChatModelContentHandler,
    ChatSagemakerEndpoint,
)
from langchain_aws.llms.sagemaker_endpoint import LLMContentHandler
from langchain_core.messages import AIMessage, AIMessageChunk


def read(output):
    return json.loads(output if isinstance(output, bytes) else output.read())


class Text(LLMContentHandler):
    content_type = accepts = "application/json"

    def transform_input(self, prompt, model_kwargs):
        return json.dumps({"inputs": prompt, **model_kwargs}).encode()

    def transform_output(self, output):
        record = read(output)
        return record["token"]["text"] if "token" in record else record["generated_text"]


class Chat(ChatModelContentHandler):
    content_type = accepts = "application/json"

    def transform_input(self, messages, model_kwargs):
        return json.dumps({"messages": messages, **model_kwargs}).encode()

    def transform_output(self, output):
        (choice,) = read(output)["choices"]
        if "delta" in choice:
            return AIMessageChunk(choice["delta"]["content"])
        return AIMessage(choice["message"]["content"])


def test_text(server, oracle):
    def model(stream):
        body = {"parameters": {"max_new_tokens": 9}, "stream": stream}
        options = {"content_handler": Text(), "model_kwargs": body, "streaming": stream}
        return SagemakerEndpoint(endpoint_name="local", client=server.runtime, **options)

    assert (
        model(False).invoke("Gulls")
        == "".join(model(True).stream("Gulls"))
        == oracle.text("Gulls", 9)
    )


def test_chat(server, oracle):
    def model(stream):
        body = {"max_tokens": 9, "temperature": 0, "stream": stream}
        options = {"content_handler": Chat(), "model_kwargs": body, "streaming": stream}
        return ChatSagemakerEndpoint(endpoint_name="local", client=server.runtime, **options)

    expected = oracle.text(oracle.chat_prompt([{"role": "user", "content": "Gulls?"}]), 9)
    assert model(False).invoke("Gulls?").content == expected
    assert "".join(chunk.content for chunk in model(True).stream("Gulls?")) == expected
