"""The built-in handler's requests, while their workers die, stall and fail."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollserve.sagemaker import records
from tests.faults.bodies import BODIES, lmi
from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.openapi import OpenApi, records_of
from tests.support.sabotage import chatty_folder, comparable, sabotaged
from tests.support.server import at_once, wait_for


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    properties = """
        option.enable_lora=true
        option.stall_timeout=5
        option.max_model_len=1024
        option.max_rolling_batch_prefill_tokens=32
    """
    return chatty_folder(tiny_llama, tmp_path_factory.mktemp("resume"), properties)


@pytest.fixture(scope="module")
def server(folder):
    with sabotaged(folder) as server:
        server.http.event_hooks["response"] = [OpenApi(server).check]
        yield server
        wait_for(lambda: server.metric("kv_blocks_used") == server.metric("open_requests") == 0)


@pytest.fixture(scope="module")
def oracle(folder):
    return tiny.Oracle(folder)


@pytest.fixture
def beside_others(server, folder, oracle):
    def ask(inputs, stream=False):
        """The reply to a request that starts together with three streams, which must not suffer."""
        prompts = ["The ferry", "A child", "Паром"]
        (folder / "gate").write_text(str(4 if isinstance(inputs, str) else 3 + len(inputs)))
        with ThreadPoolExecutor() as pool:
            long = {"max_new_tokens": 60, "min_new_tokens": 60}
            mates = [pool.submit(server.stream, prompt, **long) for prompt in prompts]
            reply = server.post(lmi(inputs, stream))
        for prompt, mate in zip(prompts, mates, strict=True):
            tokens = [record["token"]["id"] for record in mate.result()]
            assert tokens == oracle.tokens(prompt, 60, min_new_tokens=60)
        return reply

    return ask


def test_streams_go_on_where_they_broke(server, folder):
    save_adapter(folder, folder / "tuned")
    assert server.post({"name": "tuned", "src": str(folder / "tuned")}, "/adapters").is_success
    lines = "\n".join(json.dumps(lmi(prompt)) for prompt in ("One", "Two"))

    def by_boto3():
        call = server.runtime.invoke_endpoint_with_response_stream
        return json.dumps(list(records(call(EndpointName="e", Body=json.dumps(lmi())))))

    def as_lines():
        headers = {"Content-Type": "application/jsonlines"}
        return server.http.post("/invocations", content=lines, headers=headers).text

    def by_post(route, body):
        return lambda: server.post(body, route).text

    calls = [by_post(route, body) for route, body, _ in BODIES.values()]
    calls += [by_post("/invocations", lmi() | {"adapters": "tuned"}), by_boto3, as_lines]
    expected = [call() for call in calls]
    (folder / "fuse").touch()
    (folder / "gate").write_text(str(sum(count for *_, count in BODIES.values()) + 4))
    replies = at_once(lambda call: call(), calls)

    assert list(map(comparable, replies)) == list(map(comparable, expected))
    assert all(
        len(set(re.findall(r'"id":"\w*cmpl-\w{8}-|"created":\d+', r))) in (0, 2) for r in replies
    )
    assert server.metric("worker_restarts_total") == 1
    assert server.metric("resumed_requests_total") == len(calls)
    assert server.metric("errors_total") == 0


def test_a_request_that_kills_the_worker_twice_is_refused_alone(server, beside_others):
    """Its first sequence is well on its way before the second, with a long prompt, does so."""
    before = server.metric("worker_restarts_total")
    reply = beside_others(["A", "!kill " + 3 * tiny.TEXT])
    assert reply.status_code == 500
    end = "exited with status 1" if os.getenv("ON_VLLM") else "was killed by SIGABRT"
    assert f"died 2 times on this request, and the last {end}" in reply.text
    assert reply.json()["request_id"] == reply.headers["x-request-id"]
    assert server.metric("worker_restarts_total") == before + 2


def test_a_step_that_never_ends_costs_a_worker_and_no_other_request(server, oracle):
    with ThreadPoolExecutor() as pool:
        with server.raw_post(lmi("!hang on")) as client:
            assert b"200 OK" in client.recv(99)
            mate = pool.submit(server.generate, "The ferry", max_new_tokens=9)
            wait_for(lambda: server.metric("open_requests") == 2)
        assert mate.result()["generated_text"] == oracle.text("The ferry", 9)
    assert "was stuck in a step for 5 s" in server.log


@pytest.mark.own_engine
def test_an_engine_on_which_every_step_fails_is_replaced(server, oracle):
    with server.raw_post(lmi("!break all")):
        server.wait_for_log("Even one token fails")
    assert server.generate("A", max_new_tokens=9)["generated_text"] == oracle.text("A", 9)


def raising(*values):
    """An exception ends vLLM's core, so there it is as `!kill` is."""
    return pytest.param(*values, marks=pytest.mark.own_engine)


@pytest.mark.parametrize(
    ("prompt", "cause", "reason"),
    [
        raising("!raise it", "generation", "RuntimeError: planted"),
        ("!nan it", "generation", "NaN or infinity among its logits"),
        raising("!oom it", "out_of_memory", "MemoryError: planted. Send a shorter prompt"),
    ],
)
def test_a_fault_in_a_step_ends_its_own_stream_alone(server, beside_others, prompt, cause, reason):
    pid, before = server.worker_pid, server.metric("errors_total", cause=cause)
    reply = beside_others(prompt, stream=True)
    *tokens, last = records_of(reply)
    assert 0 < len(tokens) <= 3
    assert reason in last["error"]
    server.wait_for_log(f"Request {last['request_id']} failed")
    server.wait_for_log(f"200 request_id={reply.headers['x-request-id']} cause={cause}")
    assert (server.worker_pid, server.metric("errors_total", cause=cause)) == (pid, before + 1)
