"""Which drafts are proposed, for steps whose times are given."""

import random
from itertools import islice

import pytest

from rollserve.engine.runner import CacheGroup
from rollserve.engine.scheduler import Scheduler, SchedulerConfig
from rollserve.engine.speculation.lookup import PromptLookup
from rollserve.engine.speculation.speculator import Speculator
from rollserve.engine.step_time import StepTime
from rollserve.engine.types import Request


def looked_up(token_ids, count):
    lookup = PromptLookup()
    lookup.extend(token_ids)
    return [token_id for token_id, _ in islice(lookup.continuation(), count)]


def test_a_lookup_follows_the_longest_and_latest_match():
    assert looked_up([1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 8], 3) == []
    assert looked_up([1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 8, 2, 3], 3) == [6, 7, 8]
    assert looked_up([1, 2, 3, 4, 5, 9, 2, 3, 6, 1, 2, 3], 2) == [4, 5]
    assert looked_up([9, 0xD800, 262_000, 0xD800, 262_000], 3) == [0xD800, 262_000, 0xD800]


def time_to_write(prompt, reply, per_token):
    """Returns a reply's time with drafts over that without. Reading the weights takes 1."""
    step_time, speculator, elapsed, done = StepTime(), Speculator(8), 0, 1
    step_time._reading, step_time._per_token = 1, per_token
    scheduler = Scheduler(SchedulerConfig([CacheGroup(99)], 16, 4, 512))
    request = Request(prompt, len(reply), id="a")
    scheduler.add("a", prompt)
    scheduler.schedule()
    scheduler.append("a", reply[0])
    while done < len(reply):
        decoding = [(sequence, request) for sequence in scheduler.only_decoding()]
        scheduler.propose("a", speculator.propose(decoding, 16, step_time)["a"])
        (chunk,) = scheduler.schedule()
        assert done + chunk.num_drafted < len(reply)
        elapsed += step_time.seconds(len(chunk.token_ids))
        for drafted in [*chunk.token_ids[1:], None]:
            scheduler.append("a", reply[done])
            done += 1
            if drafted != reply[done - 1]:
                break
            scheduler.accept_draft("a")
    return elapsed / ((len(reply) - 1) * step_time.seconds(1))


def test_drafts_pay_on_a_copy_and_cost_next_to_nothing_where_they_mislead():
    rng = random.Random(0)
    text, noise = rng.sample(range(999), 300), rng.choices(range(20), k=800)
    assert time_to_write(text, text, per_token=0.2) < 0.3
    assert time_to_write(noise[:400], noise[400:], per_token=0.3) < 1.02
    assert time_to_write(noise[:400], noise[400:], per_token=5) == pytest.approx(1)
