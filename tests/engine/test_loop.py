"""The engine's thread and its client, on a runner that counts upwards."""

import gc
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest

from rollserve.engine.client import EngineClient
from rollserve.engine.grammar import MatcherBuilder
from rollserve.engine.loop import RollingEngine
from rollserve.engine.runner import CacheGroup
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.tokenizer import Tokenizer
from rollserve.engine.types import Grammar, ModelInfo, Request, SamplingParams
from rollserve.errors import CancelledError, GenerationError, RequestError
from tests.support import tiny

NAN_AFTER, RAISE_AFTER = 200, 380


class Counting:
    def run(self, plan):
        last = np.array([chunk.token_ids[-1] for chunk in plan if chunk.samples], int)
        if RAISE_AFTER in last:
            raise RuntimeError("a broken step")
        logits = np.eye(tiny.VOCAB_SIZE, dtype=np.float32)[np.where(last == 99, 2, last + 1)]
        logits[last == NAN_AFTER] = np.nan
        return logits


def counting_model():
    tokenizer = Tokenizer(tiny.byte_level_tokenizer())
    return ModelInfo("counting", tokenizer, tiny.VOCAB_SIZE, 10**8, frozenset([tiny.EOS]), False)


@pytest.fixture
def runner():
    return Counting


@pytest.fixture
def client(runner):
    scheduler = Scheduler(
        SchedulerConfig([CacheGroup(10**6)], 16, max_batch_size=2, token_budget=8)
    )
    client = EngineClient(RollingEngine(runner(), scheduler, counting_model()), max_batch_size=2)
    yield client
    client.close()
    assert scheduler.cache.num_free == 10**6


def tokens(generation):
    return [event.token_id for event in generation]


def test_nan_fails_its_own_request_alone(client):
    good, bad = client.submit(Request([10], 50)), client.submit(Request([NAN_AFTER - 2], 50))
    with pytest.raises(GenerationError, match="NaN"):
        tokens(bad)
    assert tokens(good) == list(range(11, 61))


def test_a_fault_in_sampling_one_row_disturbs_no_other(client, monkeypatch, caplog):
    monkeypatch.setattr("rollserve.engine.host_sampling.keep_typical", lambda *_: 1 / 0)
    good = client.submit(Request([10], 50))
    bad = client.submit(Request([10], 50, SamplingParams(temperature=1, typical_p=0.5)))
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        tokens(bad)
    assert tokens(good) == counted(50)
    assert "A step of" not in caplog.text


def test_the_engine_outlives_a_failed_step(client):
    with pytest.raises(GenerationError, match="RuntimeError: a broken step"):
        tokens(client.submit(Request([RAISE_AFTER], 5)))
    assert tokens(client.submit(Request([10], 3))) == [11, 12, 13]


@pytest.mark.parametrize("first", ["good", "bad"])
def test_a_request_that_breaks_a_step_fails_alone(client, first):
    requests = {"good": Request([10] * 20, 5000), "bad": Request([RAISE_AFTER - 90] * 11, 99)}
    generations = {
        name: client.submit(requests[name]) for name in sorted(requests, key=lambda n: n != first)
    }
    with pytest.raises(GenerationError, match="a broken step"):
        tokens(generations["bad"])
    assert tokens(generations["good"]) == [2 + (9 + i) % 98 for i in range(5000)]


def test_cancelling_frees_a_slot_and_wakes_the_reader(client):
    endless = [client.submit(Request([10], 10**7)) for _ in range(2)]
    waiting = client.submit(Request([10], 2))
    for generation in endless:
        generation.cancel()
    assert tokens(waiting) == [11, 12]
    with pytest.raises(CancelledError):
        tokens(endless[0])


def test_a_long_list_lets_later_callers_in(client):
    crowd = client.submit(*(Request([10], 10**7) for _ in range(50)))
    assert len(client._open) == 2
    crowd.cancel()
    assert client._open == {}
    assert tokens(client.submit(*(Request([10], 1) for _ in range(50)))) == [11] * 50


def test_a_grammar_compiles_while_others_generate(client, monkeypatch):
    go_on, compile_ = threading.Event(), MatcherBuilder._vocabulary
    monkeypatch.setattr(
        MatcherBuilder, "_vocabulary", lambda self: go_on.wait(240) and compile_(self)
    )
    request = Request([10], 9, grammar=Grammar('start: "ab"'), eos_token_ids={tiny.EOS})
    slow, abandoned = client.submit(request), client.submit(replace(request, id="other"))
    assert tokens(client.submit(Request([10], 3))) == [11, 12, 13]
    abandoned.cancel()
    go_on.set()
    assert "".join(event.text for event in slow) == "ab"


def test_a_resumed_request_that_no_longer_fits_is_refused_and_blocks_nobody():
    model_info = replace(counting_model(), max_model_len=32)
    client = EngineClient(
        RollingEngine(
            Counting(), Scheduler(SchedulerConfig([CacheGroup(2)], 16, 2, 8)), model_info
        ),
        2,
    )
    resumed = client.submit(Request([10] * 20, 12, generated=[11] * 13))
    behind = client.submit(Request([10], 2))
    with pytest.raises(GenerationError, match="memory for only 32 tokens"):
        tokens(resumed)
    assert tokens(behind) == [11, 12]
    client.close()


def test_a_bad_grammar_keeps_none_of_the_requests_that_used_it(client):
    def refused():
        request = Request([10], 9, grammar=Grammar("start: /((/"))
        with pytest.raises(RequestError, match="cannot be used"):
            tokens(client.submit(request))
        return weakref.ref(request)

    earlier = [refused() for _ in range(20)]
    tokens(client.submit(Request([10], 1)))
    gc.collect()
    assert [request for request in earlier if request()] == []


class Cramped(Counting):
    """It has memory for three tokens in a step, and for a context of 300."""

    def run(self, plan):
        if sum(len(chunk.token_ids) for chunk in plan) > 3 or any(c.end > 300 for c in plan):
            raise MemoryError
        return super().run(plan)


class OnlyAlone(Counting):
    def run(self, plan):
        if len(plan) > 1:
            raise RuntimeError("a fault of no one request")
        return super().run(plan)


def counted(count):
    return [2 + (9 + i) % 98 for i in range(count)]


@pytest.mark.parametrize("runner", [Cramped, OnlyAlone])
def test_steps_that_fail_for_their_size_are_made_smaller(client):
    generations = [client.submit(Request([10] * 20, 250)) for _ in range(5)]
    assert list(map(tokens, generations)) == [counted(250)] * 5


@pytest.mark.parametrize("runner", [Cramped])
def test_a_request_that_cannot_fit_is_refused_alone(client):
    good, bad = client.submit(Request([10], 250)), client.submit(Request([10] * 290, 50))
    with pytest.raises(GenerationError, match="MemoryError") as caught:
        tokens(bad)
    assert (caught.value.cause, tokens(good)) == ("out_of_memory", counted(250))
