import json
from itertools import pairwise

import numpy as np
import openai
import pytest

PROMPT = "The ferry left"
GREEDY = {"model": "any", "prompt": PROMPT, "temperature": 0}


@pytest.fixture
def completions(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0).completions


def test_a_completion(completions, oracle):
    reply = completions.create(**GREEDY, max_tokens=7)
    num_prompt = len(oracle.tokenizer.encode(PROMPT))
    assert (reply.object, reply.model) == ("text_completion", "tiny-llama")
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (
        oracle.text(PROMPT, 7),
        "length",
    )
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (num_prompt, num_prompt + 7)


def test_a_stream_with_usage(completions, oracle):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, usage = completions.create(**GREEDY, max_tokens=7, echo=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == PROMPT + oracle.text(PROMPT, 7)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * 6 + ["length"]
    assert (usage.choices, usage.usage.completion_tokens) == ([], 7)


def test_ignore_eos(completions):
    early = GREEDY | {"prompt": "Ends early"}
    assert completions.create(**early).choices[0].finish_reason == "stop"
    assert (
        completions.create(**early, extra_body={"ignore_eos": True}).usage.completion_tokens == 16
    )


def test_a_prompt_in_any_of_its_forms(completions, oracle):
    ids = oracle.tokenizer.encode(PROMPT)
    for prompt in ([PROMPT], ids, [ids]):
        reply = completions.create(**GREEDY | {"prompt": prompt})
        assert reply.choices[0].text == oracle.text(PROMPT, 16)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": [-1]}, "prompt has token -1"),
        ({"prompt": []}, "prompt has no tokens"),
        ({"prompt": [5] * 256}, "prompt has 256 tokens; the limit is 255"),
        ({"presence_penalty": 3}, "presence_penalty should be less than or equal to 2"),
    ],
)
def test_a_bad_request(completions, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        completions.create(**GREEDY | fields, stream=True)


def test_on_invocations_the_body_picks_the_schema_and_a_stream_is_json_lines(server, oracle):
    response = server.post(GREEDY | {"stream": True})
    assert response.headers["content-type"] == "application/jsonlines"
    texts = [json.loads(line)["choices"][0]["text"] for line in response.text.splitlines()]
    assert "".join(texts) == oracle.text(PROMPT, 16)


def test_several_prompts_each_with_n_choices(completions, oracle):
    request = GREEDY | {"prompt": [PROMPT, "Gulls"], "n": 2, "max_tokens": 4}
    expected = [oracle.text(prompt, 4) for prompt in request["prompt"] for _ in range(2)]
    reply = completions.create(**request)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert reply.usage.prompt_tokens == sum(
        len(oracle.tokenizer.encode(p)) for p in request["prompt"]
    )
    texts = [""] * 4
    for chunk in completions.create(**request, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


def test_best_of_keeps_the_likeliest(completions):
    winners = set()
    for seed in range(4):
        request = GREEDY | {"temperature": 1, "seed": seed, "logprobs": 0}
        all_four = completions.create(**request, n=4).choices
        best = max(all_four, key=lambda choice: np.mean(choice.logprobs.token_logprobs))
        (kept,) = completions.create(**request, best_of=4).choices
        assert kept.text == best.text
        winners.add(best.index)
    assert len(winners) > 1


def test_an_echo_with_logprobs_scores_the_prompt(server, completions, oracle):
    request = GREEDY | {"echo": True, "logprobs": 1, "max_tokens": 3}
    found = server.post(request, "/v1/completions").json()["choices"][0]["logprobs"]
    ids = oracle.tokenizer.encode(PROMPT) + oracle.tokens(PROMPT, 3)
    expected = oracle.logprobs(ids)[:-1]
    assert (found["token_logprobs"][0], found["top_logprobs"][0]) == (None, None)
    np.testing.assert_allclose(
        found["token_logprobs"][1:], expected[range(len(ids) - 1), ids[1:]], atol=2e-4
    )
    np.testing.assert_allclose(
        [max(top.values()) for top in found["top_logprobs"][1:]], expected.amax(1), atol=2e-4
    )
    for token, offset in list(zip(found["tokens"], found["text_offset"], strict=True))[1:-3]:
        assert PROMPT[offset:].startswith(token)
    chunks = completions.create(**request, stream=True)
    assert [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset] == found[
        "text_offset"
    ]


def test_a_prompt_is_scored_alone_and_its_offsets_are_in_the_text_that_is_echoed(completions):
    for fields in ({"prompt": "The</s> gulls"}, {"extra_body": {"truncate_prompt_tokens": 3}}):
        reply = completions.create(**GREEDY | fields, echo=True, logprobs=0, max_tokens=0)
        (choice,) = reply.choices
        assert (reply.usage.completion_tokens, len(choice.logprobs.tokens)) == (
            0,
            reply.usage.prompt_tokens,
        )
        ends = [*choice.logprobs.text_offset[1:], None]
        assert [choice.text[a:b] for a, b in pairwise(ends)] == choice.logprobs.tokens[1:]
