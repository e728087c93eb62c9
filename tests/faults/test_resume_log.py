"""A call that is taken over at any step is written again byte for byte, and one that runs out of
time ends well in every protocol."""

import json
import time
from contextvars import copy_context
from unittest import mock

import pytest

from rollserve.call_context import CallContext, HandlerLock, ResumeState, current_call
from rollserve.engine.client import Generation
from rollserve.framing import JSON_LINES
from rollserve.ipc.stats import monitor
from tests.faults.bodies import BODIES, CHAT, lmi
from tests.scheduler_based.test_runner import T5
from tests.support import tiny
from tests.support.openapi import records_of
from tests.support.proving import ask, engine_for, responder_for
from tests.support.sabotage import comparable


def attempt(responder, route, body, resume_log=(), age=0, kind="application/json", scheduled=()):
    """The reply, and the steps that the front would have heard of."""
    context, steps = CallContext(HandlerLock(), "call", time.monotonic() - age), []
    context.resume = None if resume_log is None else ResumeState(b"".join(resume_log), scheduled)
    (variables := copy_context()).run(current_call.set, context)
    with mock.patch.object(monitor, "publish", steps.extend):
        return variables.run(ask, responder, body, route, kind), steps


def assert_resumes_anywhere(responder, route, body, every=1):
    whole, steps = attempt(responder, route, body)
    assert whole.status_code == 200
    assert "error" not in records_of(whole)[-1]
    for count in range(1, len(steps) + 1, every):
        again, rest = attempt(responder, route, body, [step.resume_log for step in steps[:count]])
        assert comparable(again.text) == comparable(whole.text)
        assert again.text[:200] == whole.text[:200]  # with the id and the time
        assert sum(step.tokens for step in rest) == sum(step.tokens for step in steps[count:])
    return whole, steps


@pytest.mark.parametrize("name", BODIES)
def test_every_kind_of_reply(started, name):
    route, body, _ = BODIES[name]
    _, steps = assert_resumes_anywhere(responder_for(started), route, body)
    assert len(steps) > 8


@pytest.mark.own_engine
def test_a_seed_that_the_server_drew_is_kept(started):
    assert_resumes_anywhere(responder_for(started), "/invocations", lmi(temperature=2), every=7)


def test_a_stop_string_that_spans_the_break(started):
    responder, body = responder_for(started), lmi(temperature=1, seed=8, min_new_tokens=0)
    texts = [record["token"]["text"] for record in records_of(ask(responder, body))]
    body["parameters"]["stop"] = ["".join(texts[10:14])[1:]]
    whole, _ = assert_resumes_anywhere(responder, "/invocations", body)
    assert len(records_of(whole)) <= 14


@pytest.mark.own_engine
@pytest.mark.parametrize(
    ("family", "properties"),
    [
        ("llama", {"speculative_length": 4}),
        ("gpt2", {"rolling_batch": "scheduler"}),
        (("t5", T5), {}),
    ],
)
def test_other_backends(family, properties, tmp_path):
    with engine_for(tiny.save(family, tmp_path), **properties) as (started, _):
        body = lmi(stream=False, max_new_tokens=16, min_new_tokens=16)
        assert_resumes_anywhere(responder_for(started), "/invocations", body, every=5)


def test_a_prompt_that_has_changed_is_not_resumed(started):
    _, steps = attempt(responder := responder_for(started), "/invocations", lmi())
    reply, _ = attempt(responder, "/invocations", lmi("The gulls"), [steps[0].resume_log])
    assert "has changed since the reply began" in reply.json()["error"]


def test_a_call_is_past_once_the_sequences_that_were_running_are(started):
    responder, lines = responder_for(started), "\n".join([json.dumps(lmi())] * 99)
    _, steps = attempt(responder, "/invocations", lines, kind=JSON_LINES, scheduled=["call-1-0"])
    first = next(index for index, step in enumerate(steps) if step.is_past)
    assert (
        sum(step.resume_log.count(b'["call-1-0"') for step in steps[: first + 1]) == 1 + 4
    )  # its origin too


def test_a_line_that_is_now_refused_gives_no_other_line_its_tokens(started):
    def lines(first):
        bodies = (first, lmi(temperature=2, seed=1), lmi())
        return "\n".join(map(json.dumps, bodies))

    responder = responder_for(started)
    whole, steps = attempt(responder, "/invocations", lines(lmi()), kind=JSON_LINES)
    resume_log, changed = [step.resume_log for step in steps], lines(lmi() | {"adapters": "gone"})
    again, _ = attempt(responder, "/invocations", changed, resume_log, kind=JSON_LINES)
    assert again.text.splitlines()[1:] == whole.text.splitlines()[1:]


@pytest.fixture
def late(monkeypatch):
    """The budget runs out once there is a token."""
    wait, deliver, fed = Generation.wait, Generation.deliver, []

    def wait_too_long(generation):
        wait(generation)
        generation._is_late = True

    def first_only(generation, events):
        if not fed:
            fed.append(generation)
            deliver(generation, events[:1])
            generation._wakers.put(None)

    monkeypatch.setattr(Generation, "wait", wait_too_long)
    monkeypatch.setattr(Generation, "deliver", first_only)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "profile"),
    [
        *(("/invocations", lmi(), p) for p in ("rolling", "0.23", "async", "dynamic", "tgi")),
        ("/invocations", lmi(["The gulls", "Le café"], details=True, top_n_tokens=1), "rolling"),
        ("/v1/chat/completions", CHAT | {"logprobs": True}, "rolling"),
        ("/v1/chat/completions", CHAT | {"n": 2}, "rolling"),
        ("/v1/completions", BODIES["echo"][1] | {"n": 2}, "rolling"),
    ],
)
def test_a_reply_that_is_cut_says_so_unasked(started, late, route, body, profile, stream):
    responder = responder_for(started, time_budget=600, reply_profile=profile)
    reply = ask(responder, body | {"stream": stream}, route)
    assert reply.status_code == 200
    count = body.get("n") or (2 if isinstance(body.get("inputs"), list) else 1)
    assert json.dumps(records_of(reply)).count('"finish_reason": "time_budget"') == count
    if "messages" in body:
        assert reply.text.count('"role"') == count
    if "prompt" in body:
        assert reply.text.count('"text":"Nobody') == count


def test_a_budget_that_is_spent_before_the_first_token_is_an_error(started, monkeypatch):
    monkeypatch.setattr(Generation, "deliver", lambda self, events: None)
    reply, _ = attempt(responder_for(started, time_budget=5), "/invocations", lmi("A" * 99), age=6)
    assert "time_budget ran out before the first token" in reply.json()["error"]
    assert reply.json()["request_id"] == "call"
