"""Who is sent, resumed and blamed, in the orders of events that a real server rarely gives."""

import asyncio
from types import SimpleNamespace

import pytest

from rollserve import wire
from rollserve.server.docket import Docket
from rollserve.server.errors import BrokenReplyError
from rollserve.server.job import Job
from rollserve.vitals import Advance


class Court:
    def __init__(self, *names):
        self.docket, self.jobs = Docket(), {name: Job(wire.Call(name, {}, [])) for name in names}
        self.restart()
        for job in self.jobs.values():
            self.docket.add(job)
        self.begin(*names)

    def restart(self):
        self.messages = []
        self.docket.open(SimpleNamespace(send=self.messages.append))

    def begin(self, *names):
        for name in names:
            self.docket.hear(wire.Begun(name))

    def step(self, *names, times=9):
        for _ in range(times):
            self.docket.hear(wire.Stepped([Advance(name, 1, 0, None, b"t") for name in names]))

    def die(self):
        self.docket.close("died", may_repeat=True)
        self.restart()

    @property
    def sent(self):
        return [message.id for message in self.messages if isinstance(message, wire.Call)]

    @property
    def refused(self):
        return [name for name, job in self.jobs.items() if job.cause]


def test_suspects_go_one_at_a_time_and_newcomers_wait():
    court = Court("a", "b")
    court.step("a", times=2)
    court.die()
    court.docket.add(Job(wire.Call("new", {}, [])))
    assert (court.sent, court.messages[0].trail) == (["a"], [b"t", b"t"])
    court.begin("a")
    court.step("a")
    assert court.sent == ["a", "b"]
    court.begin("b")
    court.die()
    assert (court.refused, court.sent) == (["b"], ["a"])
    court.step("a")
    assert court.sent == ["a", "new"]


def test_a_suspect_whose_client_leaves_does_not_pass_the_blame_on():
    court = Court("stalls", "innocent")
    court.die()
    court.begin("stalls")
    court.docket.withdraw(court.jobs["stalls"])
    assert [type(message) for message in court.messages] == [wire.Call]
    court.die()
    assert (court.refused, court.sent) == ([], ["innocent"])


def test_it_is_cancelled_once_it_has_passed():
    court = Court("a", "b")
    court.die()
    court.docket.withdraw(court.jobs["a"])
    court.step("a")
    assert (court.messages[1], court.sent) == (wire.Cancel("a"), ["a", "b"])


def test_jobs_that_keep_passing_their_trials_are_not_resumed_for_ever():
    court = Court("a", "b")
    for _ in range(8):
        assert not court.refused
        for name in "ab":
            court.begin(name)
            court.step(name)
        court.die()
    assert court.refused == ["a", "b"]


@pytest.mark.parametrize(
    ("again", "expected"),
    [
        ([b"1", b"2", b"3"], [b"2", b"3"]),
        ([b"1", b"X", b"3"], "could not resume"),
        ([b"1"], "could not resume"),
    ],
)
def test_a_stream_is_resumed_only_if_it_begins_as_it_did(again, expected):
    job = Job(wire.Call("a", {}, []))
    for first, *rest in ([b"1", b"2"], again):
        job.attempt()
        for chunk in (wire.Head("a", 200, {}, first, True), *(wire.Part("a", d) for d in rest)):
            job.put(chunk)
    job.put(wire.Part("a", b"", more=False))

    async def read():
        assert (await job.head()).data == b"1"
        return [data async for data in job.rest()]

    if isinstance(expected, list):
        assert asyncio.run(read()) == expected
    else:
        with pytest.raises(BrokenReplyError, match=expected):
            asyncio.run(read())
