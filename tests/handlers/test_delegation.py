"""A model.py that hands requests to the built-in handler, and the deferred Output that it gets."""

import json

import httpx
import pytest

from tests.support import tiny
from tests.support.openapi import without_id
from tests.support.server import Server, at_once, model_folder, wait_for

# It spies on the runner, and slows it, so that a test can see the batch and act within a reply.
HANDLER = """
    import json, os, time
    from djl_python import Output, huggingface
    from rollserve.backends.native.runner import NativeRunner

    stats = {"steps": 0, "largest": 0, "inside": 0, "overlaps": 0, "hold_for": 0, "fail_at": -1}
    real_run = NativeRunner.run

    def run(self, plan):
        stats["steps"] += 1
        stats["largest"] = max(stats["largest"], len(plan))
        if stats["steps"] == stats["fail_at"]:
            raise RuntimeError("a broken step")
        time.sleep(0.05 if stats["largest"] < stats["hold_for"] else 0)
        return real_run(self, plan)

    NativeRunner.run = run
    if os.getenv("ON_VLLM"):
        import only_vllm

        only_vllm.spy(stats)

    def own_work():
        stats["inside"] += 1
        time.sleep(0.002)
        stats["overlaps"] += stats["inside"] - 1
        stats["inside"] -= 1

    def handle(inputs):
        if inputs.is_empty():
            return huggingface.handle(inputs)
        body = inputs.get_as_json()
        if "set" in body:
            stats.update(body["set"])
            return Output().add(stats)
        own_work()
        output = huggingface.handle(inputs)
        match body.get("then"):
            case "shout":
                reply = json.loads(output.content.value_at(0))
                own_work()
                return Output().add_as_json({"shouted": reply.get("generated_text", "").upper()})
            case "number":
                lines = (b"%d %s" % pair for pair in enumerate(output.stream_content))
                return Output().add_stream_content(lines, None)
            case "drop":
                return Output().add("dropped")
        return output.add_property("X-Wrapped", "yes")
"""
LONG = {"inputs": "Go", "parameters": {"max_new_tokens": 250, "ignore_eos_token": True}}


@pytest.fixture(scope="module")
def running(tiny_llama, tmp_path_factory):
    properties = f"option.model_id={tiny_llama}\noption.max_rolling_batch_size=16"
    with Server(model_folder(tmp_path_factory.mktemp("wrapper"), properties, HANDLER)) as server:
        yield server


@pytest.fixture
def server(running):
    stats(running, steps=0, largest=0, hold_for=0, fail_at=-1)
    return running


def stats(server, **values):
    return server.post({"set": values}).json()


def test_a_wrapper_that_edits_the_reply_still_batches_16_callers(server, tiny_llama):
    stats(server, hold_for=16)
    prompts = [tiny.TEXT[i : i + 9] for i in range(16)]
    replies = at_once(lambda p: server.post(LONG | {"inputs": p, "then": "shout"}).json(), prompts)
    assert (stats(server)["largest"], stats(server)["overlaps"]) == (16, 0)
    alone = [server.post(LONG | {"inputs": prompt}).json()["generated_text"] for prompt in prompts]
    assert replies == [{"shouted": text.upper()} for text in alone]


def test_headers_can_be_added_and_the_stream_still_flows(server):
    stats(server, hold_for=99)
    with server.http.stream("POST", "/invocations", json=LONG | {"stream": True}) as response:
        lines = response.iter_lines()
        assert "token" in json.loads(next(lines))
        assert stats(server, hold_for=0)["steps"] < 250
        assert (response.headers["x-wrapped"], len(list(lines))) == ("yes", 249)


def test_a_wrapper_can_rewrite_a_stream(server):
    plain = server.post(LONG | {"stream": True}).text.splitlines()
    numbered = server.post(LONG | {"stream": True, "then": "number"}).text.splitlines()
    assert numbered == [f"{index} {line}" for index, line in enumerate(plain)]


def leave_a_stream(server, then):
    body = LONG | {"stream": True, "then": then}
    with server.http.stream("POST", "/invocations", json=body) as response:
        next(response.iter_lines())


def give_up_waiting(server, then):
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/invocations", json=LONG | {"then": then}, timeout=0.5)


@pytest.mark.parametrize(
    ("abandon", "then"),
    [
        (leave_a_stream, None),
        (leave_a_stream, "number"),
        (give_up_waiting, None),
        (give_up_waiting, "shout"),
        (lambda server, then: server.post(LONG | {"then": then}), "drop"),
    ],
)
def test_an_abandoned_request_frees_its_slot(server, abandon, then):
    stats(server, hold_for=99)
    abandon(server, then)

    def runs_alone():
        stats(server, largest=0)
        server.generate("Go", max_new_tokens=1)
        return stats(server)["largest"] == 1

    wait_for(runs_alone)
    assert stats(server)["steps"] < 250


@pytest.mark.own_engine
def test_a_failure_before_the_first_chunk_has_a_status_and_a_later_one_is_framed(server):
    error = {"error": "Generation failed. RuntimeError: a broken step", "code": 424}
    for body, fail_at in ((LONG, 20), (LONG | {"stream": True}, 1)):
        stats(server, steps=0, fail_at=fail_at)
        response = server.post(body)
        assert (response.status_code, json.loads(without_id(response))) == (424, error)
    stats(server, steps=0, fail_at=20)
    *tokens, last = server.stream("Go", **LONG["parameters"])
    assert tokens
    assert last == error | {"request_id": last["request_id"]}
