"""Each family's replies to images are those of transformers, in a batch with others."""

from dataclasses import replace

import pytest
import transformers

from tests.images.families import FAMILIES, NATIVE, VisionOracle, asking, picture
from tests.support.proving import ask, engine_for, responder_for
from tests.support.server import at_once

pytestmark = pytest.mark.skipif(transformers.__version__.startswith("4."), reason="they need 5")

RED, BLUE, TALL = picture(0), picture(1), picture(2, (64, 32))
PROMPTS = [
    (RED, "What is this?"),
    (BLUE, "What is this?"),  # the same tokens
    ("The ferry left the harbour at seven.",),
    ("Is ", TALL, " like ", RED, "?"),
]
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": True}


def assert_is_transformers(reply, expected):
    length, _, logprobs = expected
    assert "error" not in reply, reply
    scores = [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert (reply["usage"]["prompt_tokens"], scores) == (length, pytest.approx(logprobs, abs=2e-3))


@pytest.mark.parametrize(
    ("name", "rolling_batch"), [*((name, "auto") for name in FAMILIES), ("qwen3_5", "scheduler")]
)
def test_replies_are_those_of_transformers(name, rolling_batch, tmp_path):
    oracle = VisionOracle(name, tmp_path)
    expected = [oracle.reply(*parts) for parts in PROMPTS]
    assert expected[0][2] != pytest.approx(expected[1][2], abs=2e-2)
    settings = {"rolling_batch": rolling_batch, "max_rolling_batch_prefill_tokens": 19}
    with engine_for(tmp_path, **settings) as (started, info):
        is_native = name in NATIVE and rolling_batch == "auto"
        assert info["max_images"] == 16, info["warnings"]
        assert info["backend"] == ("native" if is_native else "transformers")
        responder = responder_for(started)

        def chat(parts):
            return ask(
                responder, GREEDY | {"messages": asking(*parts)}, "/v1/chat/completions"
            ).json()

        for replies in (at_once(chat, PROMPTS), map(chat, PROMPTS)):  # and then from any cache
            for reply, own in zip(replies, expected, strict=True):
                assert_is_transformers(reply, own)

        # As after a preemption or a worker's death.
        sent = {}
        submit = started.engine.submit
        started.engine.submit = lambda first, **rest: submit(sent.setdefault(0, first), **rest)
        chat(PROMPTS[3])
        tokens = expected[3][1]
        resumed = replace(sent[0], generated=tokens[:3], id="resumed")
        assert [event.token_id for event in submit(resumed)] == tokens[3:]
