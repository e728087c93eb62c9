"""Steps that are sized by their time, on a clock that the runner advances."""

from threading import Semaphore
from types import SimpleNamespace

import numpy as np
import pytest

from rollserve.engine import loop
from rollserve.engine.client import EngineClient
from rollserve.engine.host_sampling import HostStep, sample_rows_in_numpy
from rollserve.engine.runner import CacheGroup
from rollserve.engine.scheduler import MIN_PREFILL_TOKENS, Scheduler, SchedulerConfig
from rollserve.engine.step_time import StepTime
from rollserve.engine.types import Request
from tests.engine.test_loop import counting_model


@pytest.mark.parametrize(("reading", "per_token"), [(0.1, 0.004), (0.1, 0.05), (0.01, 0.0001)])
def test_a_long_prompt_holds_a_stream_up_for_about_the_target(monkeypatch, reading, per_token):
    model, clock, steps = counting_model(), [0.0], []
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def run(plan):
        sizes = {chunk.sequence_id: len(chunk.token_ids) for chunk in plan}
        clock[0] += (seconds := max(reading, per_token * sum(sizes.values())))
        steps.append((sizes, seconds))
        if len(steps) == 3:
            generations.append(client.submit(Request([1] * 2000, 1, id="long")))
        return np.ones((sum(chunk.num_logits for chunk in plan), model.vocab_size), np.float32)

    scheduler = Scheduler(SchedulerConfig([CacheGroup(999)], 16, 4, 512))
    engine = loop.RollingEngine(SimpleNamespace(run=run), scheduler, model, target_step_seconds=0.5)
    client, generations = EngineClient(engine, 4), []
    list(client.submit(Request([2], 200, id="stream")))
    list(generations[0])
    list(client.submit(Request([3] * 600, 1, id="alone")))
    client.close()

    shared = [seconds for sizes, seconds in steps if len(sizes) == 2]
    least = per_token * (MIN_PREFILL_TOKENS + 2)  # each sequence is sure of one more
    assert max(shared) < max(0.5, least) + 1e-9
    assert shared[-2] > min(0.45, per_token * 511)  # and no smaller than they need be
    assert steps[-2][0] == {"alone": 512}


def test_a_step_that_a_stop_token_left_on_the_device_is_timed_at_once(monkeypatch):
    """Were it timed when the next request came, it would seem to take all the idle time."""
    model, timed = counting_model(), Semaphore(0)
    monkeypatch.setattr(StepTime, "record", lambda *_: timed.release())

    def submit(plan):
        logits = np.zeros((len(plan), model.vocab_size), np.float32)  # of which token 0 wins
        return HostStep(logits, sample_rows_in_numpy, runs_on_host=False)

    scheduler = Scheduler(SchedulerConfig([CacheGroup(9)], 16, 4, 512))
    client = EngineClient(loop.RollingEngine(SimpleNamespace(submit=submit), scheduler, model), 4)
    assert len(list(client.submit(Request([2], 9, stop_token_ids=frozenset([0]))))) == 1
    assert [timed.acquire(timeout=10) for _ in range(2)] == [True, True]
    client.close()
