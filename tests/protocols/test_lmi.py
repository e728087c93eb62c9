import json
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.server import at_once

PROMPT = "The ferry left"
ENDLESS = {"ignore_eos_token": True}


def text_of(records):
    return "".join(record["token"]["text"] for record in records)


@pytest.mark.parametrize("route", ["/invocations", "/predictions/model", "/predictions/tiny_llama"])
def test_a_plain_reply(server, oracle, route):
    response = server.post({"inputs": PROMPT}, route)
    assert response.json() == {"generated_text": oracle.text(PROMPT, 30)}
    assert response.text.startswith('{"generated_text": "')
    assert response.text.endswith('"}')
    assert response.headers["content-type"] == "application/json"
    assert response.headers["content-length"] == str(len(response.content))
    assert response.headers["x-request-id"]


def test_details(server, oracle):
    reply = server.generate(PROMPT, max_new_tokens=6, details=True)
    details, expected = reply["details"], oracle.tokens(PROMPT, 6)
    assert list(details) == ["finish_reason", "generated_tokens", "inputs", "tokens"]
    assert list(details.values())[:3] == ["length", 6, PROMPT]
    assert [token["id"] for token in details["tokens"]] == expected
    assert "".join(token["text"] for token in details["tokens"]) == reply["generated_text"]
    logits = torch.tensor(oracle.logits(oracle.tokenizer.encode(PROMPT) + expected[:-1])[-6:])
    log_probs = [token["log_prob"] for token in details["tokens"]]
    np.testing.assert_allclose(log_probs, logits.log_softmax(1).amax(1), atol=1e-4)


def test_json_lines(server):
    parameters = {"max_new_tokens": 40, "details": True, **ENDLESS}
    *first, last = records = server.stream(PROMPT, **parameters)
    whole = server.generate(PROMPT, **parameters)
    assert all(list(record) == ["token"] for record in first)
    assert [record["token"] for record in records] == whole["details"].pop("tokens")
    assert last == {"token": last["token"], **whole}


def test_server_sent_events(server):
    response = server.post({"inputs": PROMPT, "parameters": {"output_formatter": "sse"}})
    assert response.headers["content-type"] == "text/event-stream"
    *events, rest = response.text.split("\n\n")
    assert rest == ""
    assert all(event.startswith("data: ") for event in events)
    assert [json.loads(event[6:]) for event in events] == server.stream(PROMPT)


def test_every_eos_ends_a_reply_unless_held_off(server, oracle):
    def run(**parameters):
        details = server.generate("Ends early", details=True, **parameters)["details"]
        return [token["id"] for token in details["tokens"]], details["finish_reason"]

    assert run() == (oracle.tokens("Ends early", 5), "eos_token")
    assert run(min_new_tokens=9)[0] == oracle.tokens("Ends early", 30, min_new_tokens=9)
    assert len(run(ignore_eos_token=True)[0]) == 30


@pytest.mark.parametrize("key", ["stop", "stop_sequences"])
def test_a_stop_string_across_tokens_never_reaches_the_stream(server, key):
    parameters = {"max_new_tokens": 100, "details": True, **ENDLESS}
    texts = [record["token"]["text"] for record in server.stream(PROMPT, **parameters)]
    pairs = pairwise(texts[5:])
    stop = next(a[-1] + b[0] for a, b in pairs if len(a) > 1 and b and "\ufffd" not in a + b)
    whole = "".join(texts)
    records = server.stream(PROMPT, **parameters, **{key: [stop]})
    assert text_of(records) == records[-1]["generated_text"] == whole[: whole.index(stop)]
    assert records[-1]["details"]["finish_reason"] == "stop_sequence"


def test_a_stop_string_may_name_a_special_token(server):
    others = list(range(1, tiny.VOCAB_SIZE))  # forbidden at first, which leaves only BOS to choose
    parameters = {
        "stop_token_ids": others,
        "min_new_tokens": 1,
        "max_new_tokens": 1,
        "details": True,
    }
    assert server.generate(PROMPT, **parameters)["details"]["tokens"][0]["id"] == tiny.BOS
    response = server.post({"inputs": PROMPT, "parameters": parameters | {"stop": "<s>"}})
    assert "leave no token to choose" in response.json()["error"]


def test_repetition_penalty(server, oracle):
    expected = oracle.text(tiny.TEXT[:150], 30, repetition_penalty=1.8)
    assert expected != oracle.text(tiny.TEXT[:150], 30)
    assert server.generate(tiny.TEXT[:150], repetition_penalty=1.8)["generated_text"] == expected


def test_truncate_and_return_full_text(server, oracle):
    long = tiny.TEXT * 500
    kept = [tiny.BOS, *oracle.tokenizer.encode(long)[-19:]]
    reply = server.generate(long, truncate=20, return_full_text=True)
    assert reply["generated_text"] == long + oracle.text(kept, 30)


def test_a_reply_ends_with_the_context(server, oracle):
    details = server.generate(PROMPT, max_new_tokens=10**12, details=True, **ENDLESS)["details"]
    assert details["generated_tokens"] == 256 - len(oracle.tokenizer.encode(PROMPT))
    assert details["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("parameters", "greedy"),
    [
        ({"top_p": 0.9}, True),
        ({"temperature": 2, "do_sample": False}, True),
        ({"temperature": 0, "do_sample": True}, True),
        ({"temperature": 2, "top_k": 1}, True),
        ({"temperature": None, "max_new_tokens": None, "stop": None, "wombat": 3}, True),
        ({"temperature": 2}, False),
        ({"do_sample": True}, False),
    ],
)
def test_when_a_request_samples(server, parameters, greedy):
    assert (server.generate(PROMPT, seed=1, **parameters) == server.generate(PROMPT)) == greedy


def test_seeded_replies_repeat_beside_unseeded_ones(server):
    def sample(seed):
        return server.generate(PROMPT, do_sample=True, top_p=0.95, seed=seed, **ENDLESS)[
            "generated_text"
        ]

    alone = [sample(seed) for seed in range(8)]
    crowd = at_once(sample, [seed for pair in enumerate([None] * 8) for seed in pair], 0.002)
    assert crowd[::2] == alone
    assert len(set(crowd)) == 16


BAD_REQUESTS = [
    ({"inputs": "a", "parameters": {"stop_token_ids": [2] * 10**5}}, "at most 1024 items"),
    ({"inputs": "a", "parameters": {"stop_token_ids": ["x"] * 999}}, "stop_token_ids.0 should be"),
    ({}, "inputs is required"),
    ({"inputs": ""}, "inputs should have at least 1 character"),
    ({"inputs": 5}, "inputs should be a valid string, or a list of them, got 5"),
    ({"inputs": "\ud800"}, "inputs should be a valid string"),
    ({"inputs": "word " * 100}, "tokens; the limit is 255"),
    ({"inputs": "word " * 10**6}, "inputs has too many tokens; the limit is 255"),
    ({"inputs": "a", "parameters": []}, "parameters should be an object"),
    ({"inputs": "a", "stream": "often"}, "stream should be a valid boolean"),
    (["a"], "should be a JSON object"),
    *(
        ({"inputs": "a", "parameters": parameters}, message)
        for parameters, message in [
            ({"temperature": -1}, "temperature should be greater than or equal to 0, got -1"),
            ({"temperature": float("nan")}, "temperature should be a finite number"),
            ({"top_p": 1.5}, "top_p should be less than or equal to 1"),
            ({"max_new_tokens": 0}, "max_new_tokens should be greater than or equal to 1"),
            ({"max_new_tokens": True}, "max_new_tokens should be a number"),
            ({"max_new_tokens": 2, "min_new_tokens": 3}, "min_new_tokens should be at most"),
            ({"seed": 2**64}, "seed should be less than"),
            ({"stop": [1]}, "stop.0 should be a valid string"),
            ({"stop_token_ids": [10**9]}, "stop_token_ids has token 1000000000"),
            ({"num_beams": 4}, "num_beams should be 1"),
        ]
    ),
]


@pytest.mark.parametrize(("body", "message"), BAD_REQUESTS, ids=[m for _, m in BAD_REQUESTS])
def test_a_bad_request_is_told_why(server, body, message):
    response = server.post(body)
    assert response.status_code == response.json()["code"] == 424
    assert response.text.startswith('{"error":"Input Parsing failed. ')
    assert message in response.json()["error"]


def test_bad_requests_disturb_nobody(server):
    good = [
        {"inputs": PROMPT[:n], "parameters": {"max_new_tokens": 150, **ENDLESS}}
        for n in range(1, 7)
    ]
    alone = [server.post(body).text for body in good]
    crowd = at_once(server.post, good + [body for body, _ in BAD_REQUESTS])
    assert [response.text for response in crowd[:6]] == alone
    assert {response.status_code for response in crowd[6:]} == {424}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_as_files_and_curl_send_it(server, encoding):
    body = '{\r\n "inputs": "café"\r\n}\r\n'.encode(encoding)
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.http.post(
        "/invocations", content=body, headers=headers
    ).json() == server.generate("café")


def test_plain_text_is_a_prompt(server):
    response = server.http.post(
        "/invocations", content=PROMPT, headers={"Content-Type": "text/plain"}
    )
    assert response.json() == server.generate(PROMPT)


@pytest.mark.parametrize("body", [b"", b"{", b'{"inputs": "caf\xe9"}', b"[" * 99], ids=len)
def test_a_body_that_is_not_json(server, body):
    response = server.http.post("/invocations", content=body)
    assert response.status_code == 424
    assert "The body is not" in response.json()["error"]


def test_the_fronts_own_errors(server):
    for response, code, kind in (
        (server.post({}, "/predictions/other"), 404, "ModelNotFoundException"),
        (server.post({}, "/nowhere"), 404, "ResourceNotFoundException"),
        (server.http.get("/invocations"), 405, "MethodNotAllowedException"),
        (server.post("a" * 2**26), 413, "BadRequestException"),
    ):
        assert (response.status_code, response.json()["type"]) == (code, kind)
