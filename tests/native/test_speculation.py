"""Drafts save steps and change nothing."""

import itertools
import json
from unittest import mock

import pytest

from rollserve.backends.native.runner import NativeRunner
from rollserve.engine.runner import CacheGroup, SampleParams
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.speculation.draft_model import DraftModel, Query
from rollserve.engine.step_time import StepTime
from rollserve.engine.types import Request, SamplingParams
from rollserve.errors import SettingsError, StartupError
from tests.support import tiny
from tests.support.proving import engine_for, info_for, tokens_of
from tests.support.stepping import make_ops, native_runner, random_prompts

PASSAGE = (
    "The ferry left the harbour at seven, and the gulls followed it as far as the lighthouse. "
)
REQUESTS = [
    (PASSAGE * 2 + "The ferry", {}),
    (PASSAGE * 2 + "The ferry", {"stop_strings": ["gulls fol"]}),
    (PASSAGE * 3, {"sampling": SamplingParams(temperature=0.9, repetition_penalty=1.1, seed=3)}),
    ("Nothing here is", {}),
]


@pytest.fixture(autouse=True)
def _as_if_the_model_were_large(monkeypatch):
    """Drafts then always pay, however busy this machine is."""
    monkeypatch.setattr(StepTime, "seconds", lambda self, num_tokens: 100 + num_tokens)


@pytest.mark.parametrize("together", [False, True])
def test_replies_are_bit_identical_in_fewer_steps(tmp_path, monkeypatch, together):
    steps, run = [], NativeRunner.run
    monkeypatch.setattr(
        NativeRunner, "run", lambda self, plan: steps.append(plan) or run(self, plan)
    )

    def generate(length):
        with engine_for(tmp_path, model_id="distilbert/distilgpt2", speculative_length=length) as (
            started,
            _,
        ):
            steps.clear()
            encode = started.model_info.tokenizer.pretrained.encode
            requests = (
                Request(encode(p), 21, logprobs=True, id=str(i), **o)
                for i, (p, o) in enumerate(REQUESTS)
            )
            generations = map(started.engine.submit, requests)
            replies = [list(g) for g in (list(generations) if together else generations)]
        return replies, sum(map(len, steps))

    (plain, plain_chunks), (drafted, drafted_chunks) = generate(0), generate(None)
    assert drafted == plain
    assert drafted_chunks <= plain_chunks - 15


def test_the_transformers_backend_says_that_it_does_not_draft(tiny_llama):
    info = info_for(tiny_llama, rolling_batch="scheduler", speculative_length=4)
    assert "speculative_length has no effect" in info["warnings"][0]


def replies_and_stats(folder, **properties):
    """Greedy and seeded requests alone and together, some with prompts to catch up on."""
    sampling = SamplingParams(temperature=0.3, top_p=0.9, seed=5)
    with engine_for(folder, **properties) as (started, _):
        requests = [
            Request(prompt, 40, sampling if i % 2 else SamplingParams(), logprobs=True, id=str(i))
            for i, prompt in enumerate(random_prompts([3, 20, 280, 285], tiny.VOCAB_SIZE))
        ]
        alone = [list(started.engine.submit(request)) for request in requests]
        together = list(map(list, list(map(started.engine.submit, requests))))
        return alone + together, started.engine._engine.stats()


@pytest.mark.parametrize(
    ("served", "drafter"), [("llama", "llama"), ("llama", "mistral"), ("qwen3_5", "qwen3_5")]
)
def test_a_draft_model_changes_no_reply(tmp_path, served, drafter):
    """A model that drafts for itself is nearly always right. Others have a window, or a state."""
    folder, draft = tiny.save(served, tmp_path / "served"), tiny.save(drafter, tmp_path / "draft")
    for each in (folder, draft):
        tiny.edit_json(each / "config.json", max_position_embeddings=330)
    plain, _ = replies_and_stats(folder, speculative_length=0)
    drafted, stats = replies_and_stats(folder, speculative_draft_model=draft)
    assert drafted == plain
    assert stats.draft_tokens > 50
    assert (stats.accepted_tokens > 150) == (drafter == served)


def test_a_sequence_that_was_preempted_after_its_draft_is_not_drafted_for_again(tiny_llama):
    ops = make_ops()
    model = DraftModel(native_runner(tiny_llama, ops), ops.sample_rows, tiny.VOCAB_SIZE, 256)
    scheduler = Scheduler(SchedulerConfig([CacheGroup(9)], 16, 4, 64))
    scheduler.add("a", [5, 6, 7])
    scheduler.schedule()
    scheduler.append("a", 8)
    assert model.prepare(served := scheduler.only_decoding(), lambda _: 1) == {"a"}
    model.next_tokens([Query("a", [], SampleParams())])
    assert model.prepare(served, lambda _: 1) == set()


@pytest.mark.parametrize(("num_tokens", "is_drafted"), [(4, False), (40, True)])
def test_the_draft_model_reads_a_long_prompt_only_for_a_reply_that_repays_it(
    tmp_path, monkeypatch, num_tokens, is_drafted
):
    """By this clock a chunk takes 200, and a step of the served model 100."""
    clock = mock.Mock(monotonic=itertools.count(step=200).__next__)
    monkeypatch.setattr("rollserve.engine.speculation.draft_model.time", clock)
    monkeypatch.setattr(
        DraftModel,
        "_advance",
        advance := mock.create_autospec(DraftModel._advance, side_effect=DraftModel._advance),
    )
    folder = tiny.save("llama", tmp_path, max_position_embeddings=1024)
    with engine_for(folder, speculative_draft_model=folder) as (started, _):
        list(started.engine.submit(Request(random_prompts([900], tiny.VOCAB_SIZE)[0], num_tokens)))
        assert bool(started.engine._engine.stats().draft_tokens) == is_drafted
    assert (advance.call_count > 1) == is_drafted  # the first chunk tells what they cost


def test_a_draft_model_that_fails_costs_no_request(tiny_llama, monkeypatch, caplog):
    expected = tokens_of(tiny_llama, "The night train", 20)
    monkeypatch.setattr(DraftModel, "next_tokens", lambda *_: 1 / 0)
    assert (
        tokens_of(tiny_llama, "The night train", 20, speculative_draft_model=tiny_llama) == expected
    )
    assert caplog.text.count("The draft model failed") == 1


@pytest.mark.parametrize(
    ("config", "length", "has_model", "warning"),
    [
        ({"model": "DRAFT", "num_speculative_tokens": 3}, 3, True, ""),
        (
            {"method": "ngram", "num_speculative_tokens": 20, "model": "DRAFT"},
            15,
            False,
            "not the 20",
        ),
        ({"modle": "DRAFT"}, 8, False, "modle"),
        ({"method": "eagle", "model": "no/such"}, 8, False, "eagle"),
    ],
)
def test_vllms_config(tiny_llama, config, length, has_model, warning):
    text = json.dumps(config).replace("DRAFT", str(tiny_llama))
    info = info_for(tiny_llama, speculative_config=text)
    assert (info["speculative_length"], bool(info["draft_model"])) == (length, has_model)
    assert [warning in each for each in info["warnings"]] == [True] * bool(warning)


def test_a_draft_model_that_cannot_serve_is_refused_before_the_proof(tiny_llama, monkeypatch):
    monkeypatch.delattr("rollserve.dispatch.start.select_backend")
    with pytest.raises(StartupError, match=r"(?s)its tokenizer is not the served.*or remove it"):
        info_for(tiny_llama, speculative_draft_model="distilbert/distilgpt2")
    with pytest.raises(StartupError, match=r"speculative_draft_model=.* no folder"):
        info_for(tiny_llama, speculative_draft_model="/nowhere")
    with pytest.raises(SettingsError, match=r"speculative_config.*num_speculative_tokens"):
        info_for(tiny_llama, speculative_config='{"num_speculative_tokens": "many"}')
