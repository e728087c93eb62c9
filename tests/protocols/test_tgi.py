import json
import re
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import InferenceClient, errors

from tests.support.openapi import OpenApi, records_of
from tests.support.server import PATIENCE, Server

PROMPT = "The ferry left"
MESSAGES = [{"role": "user", "content": "Gulls?"}]
TGI_PYTHON = Path(__file__).parents[2] / ".venv-tgi/bin/python"


def post(server, route="/generate", inputs=PROMPT, stream=False, **parameters):
    body = {"inputs": inputs, "parameters": {"max_new_tokens": 5, **parameters}, "stream": stream}
    return server.post(body, route)


def test_generate_gives_an_object_and_the_root_a_list_with_the_prompt(server, oracle):
    text = oracle.text(PROMPT, 5)
    response = post(server, num_beams=4, n=3, stream=True, model_id="a stray key")
    assert response.json() == {"generated_text": text}
    assert response.headers["x-generated-tokens"] == "5"
    assert int(response.headers["x-prompt-tokens"]) == len(oracle.tokenizer.encode(PROMPT))
    assert post(server, "/").json() == [{"generated_text": PROMPT + text}]


def test_details(server):
    details = post(server, inputs="Ends early", details=True).json()["details"]
    assert list(details) == ["finish_reason", "generated_tokens", "seed", "prefill", "tokens"]
    assert list(details.values())[:4] == ["eos_token", 5, None, []]
    assert list(details["tokens"][0]) == ["id", "text", "logprob", "special"]
    sampled = post(server, details=True, do_sample=True).json()
    assert (
        post(server, details=True, do_sample=True, seed=sampled["details"]["seed"]).json()
        == sampled
    )


@pytest.mark.parametrize("route", ["/generate_stream", "/"])
def test_a_stream(server, oracle, route):
    response = post(server, route, stream=int(route == "/"), details=True, return_full_text=False)
    *first, last = events = records_of(response)
    assert "[DONE]" not in response.text
    assert [event["index"] for event in events] == [1, 2, 3, 4, 5]
    assert {(event["generated_text"], event["details"]) for event in first} == {(None, None)}
    assert (
        "".join(e["token"]["text"] for e in events)
        == last["generated_text"]
        == oracle.text(PROMPT, 5)
    )
    assert list(last["details"]) == ["finish_reason", "generated_tokens", "seed", "input_length"]


@pytest.mark.parametrize(
    ("parameters", "greedy"),
    [
        ({"temperature": 0, "do_sample": True}, True),
        ({"temperature": 1, "top_p": 1, "typical_p": 1}, True),
        ({"temperature": 3, "do_sample": False}, False),
        ({"top_k": 99}, False),
        ({"typical_p": 0.5}, False),
    ],
)
def test_when_a_request_samples(server, parameters, greedy):
    assert (post(server, seed=1, **parameters).json() == post(server).json()) == greedy


def test_with_no_parameters_it_samples_and_with_no_limit_it_fills_the_context(server):
    assert len({server.post({"inputs": PROMPT}, "/generate").text for _ in range(2)}) == 2
    headers = post(server, max_new_tokens=None, ignore_eos_token=True).headers
    assert int(headers["x-prompt-tokens"]) + int(headers["x-generated-tokens"]) == 256


def test_a_stop_string_is_kept(server, oracle):
    text = oracle.text(PROMPT, 30)
    stop = next(letter for letter in text[3:] if letter.isalpha())
    assert (
        post(server, stop=[stop], max_new_tokens=30).json()["generated_text"]
        == text[: text.index(stop) + 1]
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"top_p": 2}, "top_p should be less than or equal to 1"),
        ({"best_of": 2}, "needs sampling"),
        ({"watermark": True}, "watermarks are not supported"),
        ({"adapter_id": "x"}, "There is no adapter 'x'"),
        ({"grammar": {"type": "regex", "value": "(a"}}, "unclosed group"),
    ],
)
def test_a_refusal_has_a_status_unless_it_is_in_a_stream(server, parameters, message):
    whole, streamed = (
        post(server, route, **parameters) for route in ("/generate", "/generate_stream")
    )
    assert (whole.status_code, streamed.status_code) == (422, 200)
    (event,), error = records_of(streamed), whole.json()
    assert event | {"request_id": ""} == error | {"request_id": ""}
    assert error["error_type"] == "validation"
    assert re.match(f"Input validation error: .*{message}", error["error"])


def test_the_fronts_own_errors_take_the_routes_shape(server):
    assert server.post("a" * 2**26, "/generate").json()["error_type"] == "validation"
    response = server.post({}, "/v1/completions?model_name=other")
    assert (response.status_code, response.json()["error"]["code"]) == (404, 404)


def test_tokenize(server, oracle):
    tokens = server.post({"inputs": "Le café"}, "/tokenize").json()
    assert [token["id"] for token in tokens] == oracle.tokenizer.encode("Le café")
    assert all(token["text"] == "Le café"[token["start"] : token["stop"]] for token in tokens)
    assert tokens[-1]["stop"] == 7
    assert server.post({"inputs": "1" * 10**6}, "/tokenize").status_code == 422
    chat = server.post({"messages": MESSAGES}, "/chat_tokenize").json()
    assert chat["templated_text"] == "<s>[user] Gulls?[assistant]"
    assert [token["id"] for token in chat["tokenize_response"]] == oracle.chat_prompt(MESSAGES)
    odd = {"messages": MESSAGES, "continue_final_message": True, "add_generation_prompt": True}
    assert server.post(odd, "/chat_tokenize").json()["error_type"] == "template_error"


def test_the_hubs_client(server, oracle):
    client, text = (
        InferenceClient(server.url, provider="hf-inference", token="unused"),
        oracle.text(PROMPT, 8),
    )
    options = {"max_new_tokens": 8, "return_full_text": False}
    assert client.text_generation(PROMPT, **options) == text
    assert "".join(client.text_generation(PROMPT, **options, stream=True)) == text
    assert client.text_generation(PROMPT, **options, details=True).details.generated_tokens == 8
    *_, last = client.text_generation(PROMPT, **options, details=True, stream=True)
    assert (last.generated_text, last.details.finish_reason) == (text, "length")
    with pytest.raises(errors.ValidationError, match="the limit is 255"):
        client.text_generation("word " * 99)
    with pytest.raises(errors.ValidationError, match="the limit is 255"):
        list(client.text_generation("word " * 99, stream=True))

    chat, said = {"max_tokens": 8, "temperature": 0}, oracle.text(oracle.chat_prompt(MESSAGES), 8)
    assert client.chat_completion(MESSAGES, **chat).choices[0].message.content == said
    chunks = client.chat_completion(MESSAGES, **chat, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == said
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [[1], [2]]}}}
    assert client.chat_completion(MESSAGES, response_format=form).choices[0].message.content in (
        "[1]",
        "[2]",
    )

    assert client.health_check()
    info = client.get_endpoint_info()
    assert (info["max_input_tokens"], info["max_total_tokens"]) == (255, 256)
    assert info["model_pipeline_tag"] == "text-generation"


def test_tgis_own_client(server, oracle):
    assert TGI_PYTHON.exists(), "run `make test`, which installs it"
    command = [TGI_PYTHON, "-I", Path(__file__).with_name("tgi_client.py"), server.url]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    found, text = json.loads(result.stdout), oracle.text(PROMPT, 20)
    assert found["whole"]["generated_text"] == found["stream"][-1]["generated_text"] == text
    assert found["async"] == [text, text]
    details = found["whole"]["details"]
    assert [token["id"] for token in details["prefill"]] == oracle.tokenizer.encode(PROMPT)
    assert [row[0]["id"] for row in details["top_tokens"]] == oracle.tokens(PROMPT, 20)
    assert len(found["best_of"]["details"]["best_of_sequences"]) == 1
    assert re.fullmatch("[0-9]{3}", found["regex"])
    assert found["chat"] == found["chat stream"] == oracle.text(oracle.chat_prompt(MESSAGES), 6)
    assert found["call"] in ('{"up": true}', '{"up": false}')
    assert ["the limit is 255" in refusal for refusal in found["refusals"]] == [True, True]


def test_a_deployment_written_for_tgi_gets_its_replies_on_invocations(tiny_llama, oracle, tmp_path):
    env = {"HF_MODEL_ID": str(tiny_llama), "SM_NUM_GPUS": "1", "MAX_TOTAL_TOKENS": "64"}
    flags = [
        "--max-input-length=20",
        "--hostname",
        "127.0.0.1",
        "--max-best-of",
        4,
        "--json-output",
        "--disable-grammar-support",
    ]
    with Server(
        *flags, env=env | {"OPTION_CHAT_TEMPLATE": "Q # {{ messages[0].content }}"}, cwd=tmp_path
    ) as server:
        server.http.event_hooks["response"] = [OpenApi(server).check]
        assert post(server, "/invocations").json() == [
            {"generated_text": PROMPT + oracle.text(PROMPT, 5)}
        ]
        assert len(records_of(post(server, "/invocations", stream=True))) == 5
        response = post(server, "/invocations", "word " * 9)
        assert response.status_code == 422
        assert "the limit is 20, by max_input_tokens" in response.json()["error"]
        response = server.post(
            {"messages": MESSAGES, "stream": True, "temperature": 0, "max_tokens": 3}
        )
        assert response.text.endswith("data: [DONE]\n\n")
        said = "".join(chunk["choices"][0]["delta"]["content"] for chunk in records_of(response))
        assert said == oracle.text(oracle.tokenizer.encode("Q # Gulls?")[1:], 3)
        assert server.info["max_total_tokens"] == 64
        assert (
            "option.disable_grammar_support (from the command line) is not supported" in server.log
        )
