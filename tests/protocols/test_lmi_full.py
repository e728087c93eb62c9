"""LMI's less common parameters, and the replies of its other modes and versions."""

import json

import numpy as np
import pytest

from tests.support import tiny
from tests.support.openapi import OpenApi, records_of
from tests.support.proving import ask, engine_for, responder_for

PROMPT = "The ferry left"
MESSAGES = [{"role": "user", "content": "Gulls?"}]


@pytest.fixture(scope="module")
def call(started, server):
    check = OpenApi(server).check

    def call(settings, inputs=PROMPT, stream=None, body=None, **parameters):
        parameters = {"max_new_tokens": 4, **parameters}
        body = body or {"inputs": inputs, "parameters": parameters, "stream": stream}
        return check(ask(responder_for(started, **settings), body))

    return call


def test_a_list_gets_a_list_even_if_it_is_longer_than_a_batch(server, oracle):
    prompts = [f"Buoy {n}" for n in range(40)]
    replies = server.generate(prompts, max_new_tokens=3)
    assert replies == [{"generated_text": oracle.text(prompt, 3)} for prompt in prompts]
    assert server.generate([PROMPT]) == [server.generate(PROMPT)]


def test_a_streamed_list_says_whose_each_token_is(server, oracle):
    texts = ["", ""]
    for record in server.stream([PROMPT, "Gulls"], max_new_tokens=5):
        texts[record["index"]] += record["token"]["text"]
    assert texts == [oracle.text(PROMPT, 5), oracle.text("Gulls", 5)]


@pytest.mark.parametrize(
    ("counts", "num_returned"), [({"n": 4}, 4), ({"best_of": 4}, 4), ({"n": 2, "best_of": 4}, 2)]
)
def test_the_best_sequences_come_first(server, counts, num_returned):
    parameters = {"do_sample": True, "max_new_tokens": 5}
    alone = [server.generate(PROMPT, seed=7 + i, details=True, **parameters) for i in range(4)]
    alone.sort(key=lambda reply: -sum(token["log_prob"] for token in reply["details"]["tokens"]))
    reply = server.generate(PROMPT, seed=7, **counts, **parameters)
    others = reply["details"]["best_of_sequences"]
    texts = [sequence["generated_text"] for sequence in (reply, *others)]
    assert texts == [reply["generated_text"] for reply in alone[:num_returned]]
    assert len(set(texts)) == num_returned
    keys = ["inputs", "finish_reason", "generated_tokens", "tokens", "best_of_sequences"]
    assert list(reply["details"]) == keys
    assert list(others[0]) == ["finish_reason", "generated_tokens", "tokens", "generated_text"]


def assert_scores(details, oracle, prompt):
    prompt_ids = oracle.tokenizer.encode(prompt)
    logprobs = oracle.logprobs(prompt_ids + [token["id"] for token in details["tokens"]])
    assert [token["id"] for token in details["prefill"]] == prompt_ids
    first, *rest = (token["log_prob"] for token in details["prefill"])
    assert first is None
    np.testing.assert_allclose(rest, logprobs[range(len(rest)), prompt_ids[1:]], atol=2e-4)
    top = logprobs[len(rest) : -1].topk(3)
    assert [[token["id"] for token in row] for row in details["top_tokens"]] == top.indices.tolist()
    found = [[token["log_prob"] for token in row] for row in details["top_tokens"]]
    np.testing.assert_allclose(found, top.values, atol=2e-4)


SCORED = {"max_new_tokens": 3, "decoder_input_details": True, "top_n_tokens": 3}


def test_a_long_prompts_scores_come_in_chunks_and_never_from_the_prefix_cache(server, oracle):
    server.generate(tiny.TEXT, max_new_tokens=1)
    for reply in server.generate([tiny.TEXT, tiny.TEXT], **SCORED):
        assert list(reply["details"])[3:] == ["tokens", "prefill", "top_tokens"]
        assert len(reply["details"]["prefill"]) > 64
        assert_scores(reply["details"], oracle, tiny.TEXT)


@pytest.mark.own_engine
@pytest.mark.parametrize("mode", ["in chunks", "at once", "uncached"])
def test_scores_on_the_transformers_backend(folder, oracle, mode):
    with engine_for(folder, rolling_batch="scheduler") as (started, _):
        started.runner.reads_in_chunks = mode == "in chunks"
        started.runner._cached = mode != "uncached"
        body = {"inputs": [tiny.TEXT, PROMPT], "parameters": SCORED}
        replies = ask(responder_for(started), body).json()
    for reply, prompt in zip(replies, body["inputs"], strict=True):
        assert_scores(reply["details"], oracle, prompt)


@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_size(server, oracle, size):
    bias = dict.fromkeys(range(70, 74), 9.0)  # so few favourites that it soon would repeat itself
    options = {"sequence_bias": {(token,): value for token, value in bias.items()}}
    expected = oracle.text("efef", 40, no_repeat_ngram_size=size, **options)
    assert expected != oracle.text("efef", 40, **options)
    reply = server.generate("efef", no_repeat_ngram_size=size, max_new_tokens=40, logit_bias=bias)
    assert reply["generated_text"] == expected


def test_max_length_counts_the_prompt(server, oracle):
    total = len(oracle.tokenizer.encode(PROMPT)) + 3
    assert server.generate(PROMPT, max_length=total)["generated_text"] == oracle.text(PROMPT, 3)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"inputs": []}, "inputs should have at least 1 item"),
        ({"inputs": ["a", ""]}, "inputs.1 should have at least 1 character"),
        ({"inputs": ["a", "word " * 99]}, "inputs.1 has"),
        ({"inputs": ["a"] * 3, "parameters": {"n": 99}}, "should be at most 256; got 297"),
        ({"inputs": "a", "parameters": {"n": 3, "best_of": 2}}, "best_of should be at least n"),
        ({"inputs": "a", "parameters": {"n": 2}, "stream": True}, "should be 1 in a stream"),
        ({"inputs": "a", "parameters": {"num_beams": 2}}, "beam search is not supported"),
        ({"inputs": "a", "parameters": {"max_length": 1}}, "leaves none"),
        ({"inputs": "a", "adapters": "x"}, "LoRA is not enabled"),
        ({"messages": []}, "messages should have at least 1 item"),
    ],
)
def test_a_bad_request(server, body, message):
    response = server.post(body)
    assert response.status_code == 424
    assert message in response.json()["error"]


def test_chat_on_invocations(server, oracle):
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 9}
    expected = oracle.text(oracle.chat_prompt(MESSAGES), 9)
    (choice,) = server.post(body).json()["choices"]
    assert choice["message"] == {"role": "assistant", "content": expected}

    response = server.post(body | {"stream": True, "stop": expected[-1]})
    assert response.headers["content-type"] == "application/jsonlines"
    choices = [chunk["choices"][0] for chunk in records_of(response)]
    assert "".join(c["delta"]["content"] for c in choices) == expected.partition(expected[-1])[0]
    assert choices[-1]["finish_reason"] == "stop_sequence"


def test_tgi_compat(call, oracle):
    (reply,) = call({"tgi_compat": True}).json()
    assert reply["generated_text"] == oracle.text(PROMPT, 4)
    assert list(reply["details"]["tokens"][0]) == ["id", "text", "logprob", "special"]
    assert "details" not in call({"tgi_compat": True}, details=False).json()[0]
    response = call({"tgi_compat": True}, stream=True)
    assert response.headers["content-type"] == "text/event-stream"
    assert [record["token"] for record in records_of(response)] == reply["details"]["tokens"]


def test_the_lines_of_0_23(call, oracle):
    response = call({"reply_profile": "0.23"}, max_new_tokens=30)
    assert response.text.startswith('{"outputs": ["')
    assert response.text.isascii()
    assert not (expected := oracle.text(PROMPT, 30)).isascii()
    assert (
        "".join(text for record in records_of(response) for text in record["outputs"]) == expected
    )


@pytest.mark.parametrize("settings", [{"rolling_batch": "disable"}, {"batch_size": 4}])
def test_dynamic_mode(call, oracle, settings):
    expected = [{"generated_text": p + oracle.text(p, 4)} for p in (PROMPT, "Gulls")]
    response = call(settings, temperature=5)
    assert response.text.startswith('[\n  {\n    "generated_text":"The ferry left')
    assert response.json() == expected[:1]
    assert call(settings, [PROMPT, "Gulls"]).json() == expected
    assert len(call(settings, num_return_sequences=3, do_sample=True).json()) == 3
    assert call(settings, "").json()["message"] == "invoke handler failure"


def test_dynamic_mode_with_enable_streaming(call, oracle):
    records = records_of(call({"enable_streaming": "huggingface"}, [PROMPT, "Gulls"]))
    texts = map("".join, zip(*(record["outputs"] for record in records), strict=True))
    assert list(texts) == [oracle.text(PROMPT, 4), oracle.text("Gulls", 4)]


ASYNC = {"rolling_batch": "disable", "async_mode": True}


def test_async_mode(call, oracle):
    text = oracle.text(PROMPT, 4)
    expected = json.dumps({"generated_text": text}, ensure_ascii=False) + "\n"
    assert call(ASYNC, do_sample=False).text == expected
    details = call(ASYNC, seed=3, details=True).json()["details"]
    assert list(details) == ["finish_reason", "generated_tokens", "seed", "prefill", "tokens"]
    assert (details["seed"], list(details["tokens"][0])) == (3, ["id", "text", "logprob"])
    assert call(ASYNC, "").json()["error"].startswith("Input parsing failed: inputs")


def test_async_modes_stream(call, oracle):
    *first, last = records_of(
        call(ASYNC, "Ends early", True, do_sample=False, details=True, max_new_tokens=9)
    )
    assert {(r["index"], r["generated_text"], r["details"]) for r in first} == {(0, None, None)}
    assert last["generated_text"] == oracle.text("Ends early", 9)
    length = len(oracle.tokenizer.encode("Ends early"))
    ending = {"finish_reason": "stop", "seed": None, "generated_tokens": 5, "input_length": length}
    assert last["details"] == ending


def test_async_modes_openai_replies(call):
    response = call(ASYNC, body={"prompt": "Ends early", "inputs": "x", "temperature": 0})
    assert response.text.endswith("}\n")
    assert response.json()["choices"][0]["finish_reason"] == "stop"
    chat = call(ASYNC, body={"messages": MESSAGES, "guided_choice": ["yes"]}).json()
    assert chat["choices"][0]["finish_reason"] == "stop"
