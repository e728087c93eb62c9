"""The SageMaker Runtime's routes, through real boto3."""

import json

import pytest

from rollserve.sagemaker import eventstream, records

BODY = {"inputs": "The ferry left"}


def arguments(body):
    return {"EndpointName": "any", "ContentType": "application/json", "Body": json.dumps(body)}


@pytest.mark.parametrize("body", [BODY, BODY | {"stream": True}])
def test_both_calls_carry_either_kind_of_reply(server, body):
    direct = server.post(body)
    whole = server.runtime.invoke_endpoint(**arguments(body))
    streamed = server.runtime.invoke_endpoint_with_response_stream(**arguments(body))
    parts = [event["PayloadPart"]["Bytes"] for event in streamed["Body"]]
    assert whole["Body"].read() == b"".join(parts) == direct.content
    assert parts == direct.content.splitlines(keepends=True)
    assert whole["ContentType"] == streamed["ContentType"] == direct.headers["content-type"]
    assert whole["InvokedProductionVariant"] == "AllTraffic"


@pytest.mark.parametrize("call", ["invoke_endpoint", "invoke_endpoint_with_response_stream"])
def test_a_refusal_is_a_model_error(server, call):
    with pytest.raises(
        server.runtime.exceptions.ModelError, match=r"client error \(400\)"
    ) as error:
        getattr(server.runtime, call)(**arguments({"prompt": "a", "top_p": 2, "stream": True}))
    assert error.value.response["OriginalStatusCode"] == 400
    assert "top_p" in json.loads(error.value.response["OriginalMessage"])["error"]["message"]


def test_a_frame_is_byte_for_byte_as_aws_sends_it():
    frame = eventstream.payload_part(b"hi\n")
    assert (len(frame), frame[:12].hex(), frame[-4:].hex()) == (
        108,
        "0000006c000000592b57ac75",
        "1afd11e3",
    )


@pytest.mark.parametrize(
    ("route", "body", "last_event"),
    [
        ("/v1/responses", {"input": "Gulls?", "max_output_tokens": 3}, "response.incomplete"),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": "Gulls?"}], "max_tokens": 3},
            "message_stop",
        ),
    ],
)
def test_a_custom_attribute_names_another_route(server, route, body, last_event):
    call = {"EndpointName": "e", "CustomAttributes": f"a=b; route={route}"}
    whole = server.runtime.invoke_endpoint(**call, Body=json.dumps(body | {"temperature": 0}))
    assert json.load(whole["Body"])["usage"]["output_tokens"] == 3
    streamed = server.runtime.invoke_endpoint_with_response_stream(
        **call, Body=json.dumps(body | {"temperature": 0, "stream": True})
    )
    assert list(records(streamed))[-1]["type"] == last_event
