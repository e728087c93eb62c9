"""Stateful sessions, and which replica a request goes to."""

import json
import os
import signal
from datetime import datetime, timezone

import pytest

from tests.support import tiny
from tests.support.server import Server, at_once, model_folder, wait_for

SESSION = "X-Amzn-SageMaker-Session-Id"
NEW, CLOSE = {"requestType": "NEW_SESSION"}, {"requestType": "CLOSE"}
# It tells which worker answers, and holds a request for as long as its file exists.
HANDLER = """
    import os, pathlib, time
    from djl_python import huggingface

    def handle(inputs):
        if inputs.is_empty():
            return huggingface.handle(inputs)
        if inputs.get_property("Hold"):
            while pathlib.Path("hold").exists():
                time.sleep(0.01)
        return huggingface.handle(inputs).add_property("pid", str(os.getpid()))
"""


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    properties = f"minWorkers=2\noption.model_id={tiny_llama}\noption.enable_stateful_sessions=true"
    folder = model_folder(tmp_path_factory.mktemp("replicas"), properties, HANDLER)
    with Server(folder, env={"CUDA_VISIBLE_DEVICES": ""}) as server:
        server.folder = folder
        yield server


def ask(server, prompt, **headers):
    """Returns the worker that answered, and how many of the prompt's tokens it had cached."""
    body = {"prompt": prompt, "max_tokens": 1}
    reply = server.http.post("/v1/completions", json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    return reply.headers["pid"], reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def while_held(server, prompts, action, **headers):
    """Runs `action` while requests for `prompts` wait. Returns their workers, and its result."""
    (server.folder / "hold").touch()

    def act():
        try:
            wait_for(lambda: server.metric("open_requests") == len(prompts))
            return action()
        finally:
            (server.folder / "hold").unlink()

    calls = [lambda p=prompt: ask(server, p, Hold="1", **headers)[0] for prompt in prompts]
    *held, result = at_once(lambda call: call(), [*calls, act])
    return held, result


def document(number):
    return f"{number}. {tiny.TEXT}"[:300]


def test_a_session_from_opening_to_closing_through_boto3(server):
    def invoke(body, session_id):
        return server.runtime.invoke_endpoint(
            EndpointName="e",
            ContentType="application/json",
            Body=json.dumps(body),
            SessionId=session_id,
        )

    session_id, expiry = invoke(NEW, "NEW_SESSION")["NewSessionId"].split("; Expires=")
    expires = datetime.strptime(expiry, "%Y-%m-%dT%H:%M:%S%z")
    assert 1100 < (expires - datetime.now(timezone.utc)).total_seconds() <= 1200
    assert "generated_text" in json.load(invoke({"inputs": "Gulls"}, session_id)["Body"])
    assert invoke(CLOSE, session_id)["ClosedSessionId"] == session_id
    for body in ({"inputs": "Gulls"}, CLOSE):
        with pytest.raises(server.runtime.exceptions.ModelError, match="no such session"):
            invoke(body, session_id)


def test_a_wrong_request_about_a_session(server):
    assert "is missing" in server.post(CLOSE).json()["message"]
    mixed = server.http.post("/invocations", json=NEW | {"a": 1}, headers={SESSION: "NEW_SESSION"})
    assert (mixed.status_code, "no other field" in mixed.json()["message"]) == (424, True)


@pytest.mark.parametrize("kind", ["question", "CLOSE", ["a"]])
def test_a_callers_own_request_type_is_no_sessions(server, kind):
    assert "generated_text" in server.post({"inputs": "Gulls", "requestType": kind}).json()


def test_a_session_stays_on_its_replica_though_that_is_the_busier(server):
    session = {SESSION: server.open_session()}
    own, _ = ask(server, "Gulls", **session)
    held, (other, _) = while_held(server, ["a"] * 6, lambda: ask(server, "Gulls"), **session)
    assert set(held) == {own} != {other}


def test_a_request_goes_to_the_replica_that_has_its_prefix(server):
    (first,), (second, _) = while_held(server, [document(1)], lambda: ask(server, document(2)))
    assert first != second
    for number, pid in ((2, second), (1, first), (2, second)):
        worker, num_cached = ask(server, f"{document(number)} And then?")
        assert (worker, num_cached > 0) == (pid, True)


def test_unless_that_replica_is_much_busier(server):
    holder, _ = ask(server, document(3))
    held, _ = while_held(server, [document(3)] * 6, lambda: None)
    assert held.count(holder) == 4


def test_a_session_outlives_its_worker(server):
    session = {SESSION: server.open_session()}
    before, _ = ask(server, "Gulls", **session)
    os.kill(int(before), signal.SIGKILL)
    server.wait_for_log("was killed by SIGKILL")
    assert ask(server, "Gulls", **session)[0] != before
    wait_for(lambda: server.info["replicas"] == ["serving", "serving"])


def test_sessions_expire_and_answer_as_the_vllm_container_does(tiny_llama):
    env = {
        "SM_VLLM_MAX_NUM_SEQS": "2",
        "SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true",
        "SAGEMAKER_SESSIONS_EXPIRATION": "1",
    }
    with Server(tiny_llama, env=env) as server:
        reply = server.post(NEW)
        session_id = reply.headers["X-Amzn-SageMaker-New-Session-Id"].partition(";")[0]
        assert reply.text == f"Session {session_id} created"

        def refusal():
            body = {"prompt": "a", "max_tokens": 1}
            reply = server.http.post("/invocations", json=body, headers={SESSION: session_id})
            return reply.status_code == 400 and reply.json()["error"]["message"]

        assert "has expired" in wait_for(refusal)


def test_a_wrapping_handler_says_how_to_get_sessions(folder):
    with Server(model_folder(folder, handler=HANDLER)) as server:
        assert "option.enable_stateful_sessions=true" in server.post(NEW).json()["error"]


OWN_SESSIONS = """
    import os
    from djl_python import Output, SessionManager

    def handle(inputs):
        global manager
        if inputs.is_empty():
            manager = SessionManager(inputs.get_properties())
            return None
        kind = inputs.get_as_json().get("requestType")
        if kind == "NEW_SESSION":
            new_id = manager.create_session().session_id
            return Output().add("").add_property("X-Amzn-SageMaker-New-Session-Id", new_id)
        session_id = inputs.get_property("X-Amzn-SageMaker-Session-Id")
        if kind == "CLOSE":
            manager.close_session(session_id)
            return Output().add("").add_property("X-Amzn-SageMaker-Closed-Session-Id", session_id)
        session = manager.get_session(session_id)
        session.put("count", session.get("count", 0) + 1)
        return Output().add_as_json([session.get("count"), os.getpid()])
"""


def test_a_handler_keeps_its_own_sessions(tmp_path):
    with Server(model_folder(tmp_path, "minWorkers=2", OWN_SESSIONS)) as server:

        def send(session_id, body=None):
            return server.http.post("/invocations", json=body or {}, headers={SESSION: session_id})

        ann, bob = server.open_session(), server.open_session()
        counts, pids = zip(*at_once(lambda _: send(ann).json(), range(8)), strict=True)
        assert (sorted(counts), len(set(pids))) == (list(range(1, 9)), 1)
        os.kill(pids[0], signal.SIGKILL)
        server.wait_for_log("was killed by SIGKILL")
        assert (send(ann).json()[0], send(bob).json()[0]) == (9, 1)
        assert send(ann, CLOSE).status_code == 200
        for unknown in (ann, "../" + bob):
            assert "session not found" in send(unknown).text
