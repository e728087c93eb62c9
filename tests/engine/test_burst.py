"""An idle engine's wait for a burst of requests, with steps that claim to take a given time."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from rollserve.engine import burst
from rollserve.engine.client import EngineClient
from rollserve.engine.loop import RollingEngine
from rollserve.engine.runner import CacheGroup
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.step_time import StepTime
from rollserve.engine.types import Request
from tests.engine.test_loop import counting_model

FOR_EVER = 1e6  # seconds a step: a needless wait then hangs the test


@pytest.fixture
def after_a_step_of(monkeypatch):
    """Returns a client whose idle engine last ran that many sequences, and its later steps."""
    model, clients = counting_model(), []

    def start(count, step_seconds):
        monkeypatch.setattr(StepTime, "seconds", lambda *_: step_seconds)
        steps, running, queued = [], threading.Event(), threading.Event()

        def run(plan):
            running.set()
            queued.wait()
            steps.append(sorted(chunk.sequence_id for chunk in plan))
            return np.ones((sum(chunk.num_logits for chunk in plan), model.vocab_size), np.float32)

        scheduler = Scheduler(SchedulerConfig([CacheGroup(99)], 16, 8, 512))
        client = EngineClient(RollingEngine(SimpleNamespace(run=run), scheduler, model), 8)
        clients.append(client)
        first = client.submit(Request([1], 1))
        running.wait()
        others = client.submit(*(Request([1], 1) for _ in range(count)))
        queued.set()
        list(first), list(others)
        assert len(steps[-1]) == count
        steps.clear()
        return client, steps

    yield start
    for client in clients:
        client.close()


def test_clients_that_come_back_one_by_one_share_their_first_step(after_a_step_of):
    client, steps = after_a_step_of(3, FOR_EVER)
    generations = []
    for name in "abc":
        generations.append(client.submit(Request([1], 2, id=name)))
        time.sleep(0.02)
    assert [len(list(generation)) for generation in generations] == [2, 2, 2]
    assert steps == [["a", "b", "c"]] * 2


def test_a_lone_client_never_waits(after_a_step_of):
    client, steps = after_a_step_of(1, FOR_EVER)
    list(client.submit(Request([1], 1, id="a")))
    assert steps == [["a"]]


def test_a_request_starts_when_no_other_follows(after_a_step_of):
    client, steps = after_a_step_of(3, 0.1)
    list(client.submit(Request([1], 1, id="a")))
    assert steps == [["a"]]


def test_an_engine_that_is_waiting_closes(after_a_step_of):
    client, steps = after_a_step_of(3, FOR_EVER)
    client.submit(Request([1], 1))
    client.close()
    assert steps == []


def test_a_steady_trickle_cannot_prolong_the_wait(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(burst, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    waiting, arrived = burst.Burst(), 1
    waiting.end(256)
    waiting.begin(step_seconds=10)
    while seconds := waiting.seconds_to_wait(arrived):
        clock[0], arrived = clock[0] + seconds, arrived + 1
    assert (clock[0], arrived) == (105, 6)


def test_a_busy_engine_does_not_wait():
    waiting = burst.Burst()
    waiting.begin(FOR_EVER)
    waiting.end(8)
    assert waiting.seconds_to_wait(2) == 0
