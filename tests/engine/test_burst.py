"""An idle engine's wait for a burst of requests, with steps that claim to take a given time."""

import time
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from rollserve.engine import burst, threaded
from rollserve.engine.client import EngineClient
from rollserve.engine.loop import RollingEngine
from rollserve.engine.runner import CacheGroup
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.step_time import StepTime
from rollserve.engine.types import Request
from tests.engine.test_loop import counting_model


@pytest.fixture
def idle_after(monkeypatch):
    """Starts an engine whose last step had that many sequences. Logs its later steps and waits."""
    model, clients, steps, waits = counting_model(), [], [], []
    queued_during_a_step = []

    class LoggingQueue(SimpleQueue):
        def get(self, timeout=None):
            if timeout:
                waits.append(timeout)
            return super().get(timeout=timeout)

    def run(plan):
        while queued_during_a_step:
            queued_during_a_step.pop()()
        steps.append("".join(sorted(chunk.sequence_id for chunk in plan)))
        return np.ones((sum(chunk.num_logits for chunk in plan), model.vocab_size), np.float32)

    def start(count, step_seconds=100):
        monkeypatch.setattr(threaded, "SimpleQueue", LoggingQueue)
        monkeypatch.setattr(StepTime, "seconds", lambda _, tokens: step_seconds * tokens)
        scheduler = Scheduler(SchedulerConfig([CacheGroup(99)], 16, 8, 512))
        client = EngineClient(RollingEngine(SimpleNamespace(run=run), scheduler, model), 8)
        clients.append(client)
        together = []

        def submit_together():
            together.append(client.submit(*(Request([1], 1, id=str(i)) for i in range(count))))

        queued_during_a_step.append(submit_together)
        list(client.submit(Request([1], 1)))
        list(together[0])
        assert len(steps[-1]) == count
        steps.clear()
        return SimpleNamespace(
            client=client, steps=steps, waits=waits, during_a_step=queued_during_a_step.append
        )

    yield start
    for client in clients:
        client.close()


def test_clients_that_come_back_one_by_one_share_their_first_step(idle_after):
    engine, generations = idle_after(3), []
    for name in "abc":
        generations.append(engine.client.submit(Request([1], 2, id=name)))
        time.sleep(0.02)
    assert [len(list(generation)) for generation in generations] == [2, 2, 2]
    assert engine.steps == ["abc", "abc"]
    assert engine.waits == [10, 10]


def test_nothing_waits_after_a_step_of_one_sequence(idle_after):
    engine = idle_after(1)
    list(engine.client.submit(Request([1], 1, id="a")))
    assert (engine.steps, engine.waits) == (["a"], [])


def test_a_request_starts_when_no_other_follows(idle_after):
    engine = idle_after(3, step_seconds=2)
    list(engine.client.submit(Request([1], 1, id="a")))
    assert (engine.steps, engine.waits) == (["a"], [0.2])


def test_a_busy_engine_does_not_wait(idle_after):
    engine, late = idle_after(3), []
    engine.during_a_step(lambda: late.append(engine.client.submit(Request([1], 1, id="d"))))
    lengths = {"a": 1, "b": 1, "c": 2}
    list(engine.client.submit(*(Request([1], n, id=name) for name, n in lengths.items())))
    list(late[0])
    assert (engine.steps, engine.waits) == (["abc", "cd"], [10, 10])


def test_an_engine_that_is_waiting_closes(idle_after):
    engine = idle_after(3)
    engine.client.submit(Request([1], 1))
    engine.client.close()
    assert engine.steps == []


def test_a_steady_trickle_cannot_prolong_the_wait(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(burst, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    waiting, arrived = burst.Burst(), 1
    waiting.end(256)
    waiting.begin(step_seconds=10)
    while seconds := waiting.seconds_to_wait(arrived):
        clock[0], arrived = clock[0] + seconds, arrived + 1
    assert (clock[0], arrived) == (105, 6)
