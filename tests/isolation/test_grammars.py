"""Schemas that crash their compiler, or take it minutes and gigabytes."""

import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import psutil
import pytest

from benchmarks.limit_cases import LINES, Sent, completion, send, word
from benchmarks.usage import Usage
from tests.support import hostile
from tests.support.server import Server, wait_for


def trials(server):
    """The processes in which schemas are being compiled."""
    helpers = psutil.Process(server.worker_pid).children()
    return [trial for helper in helpers for trial in helper.children()]


def assert_serves_a_schema(server, number):
    status, body = send(server.url, completion(guided_json={"const": number}, max_tokens=20))
    assert (status, json.loads(body)["choices"][0]["text"]) == (200, str(number))


def test_a_schema_that_overflows_the_stack_is_refused_and_a_stream_goes_on(server):
    parameters = {"max_new_tokens": 2000, "ignore_eos_token": True}
    body = {"inputs": "Gulls", "parameters": parameters, "stream": True}
    with server.http.stream("POST", "/invocations", json=body) as stream:
        for _ in range(4):
            status, refusal = send(server.url, hostile.DEEP_SCHEMA)
            assert (status, b"nested too deeply" in refusal) == (400, True), refusal
        last = json.loads(list(stream.iter_lines())[-1])
    assert last["generated_text"] == server.generate("Gulls", **parameters)["generated_text"]
    assert server.metric("worker_restarts_total") == 0


def test_a_schema_that_takes_too_much_is_refused(server):
    usage = Usage(server.process.pid)
    status, refusal = send(server.url, hostile.slow_schema(0))
    assert (status, b"to compile. Simplify it" in refusal) == (400, True), refusal
    assert usage.peak_growth < 30 << 20


def test_abandoned_schemas_stop_compiling(server):
    with ExitStack() as stack:
        for number in range(1, 5):
            connection = HTTPConnection(server.url.removeprefix("http://"))
            stack.enter_context(closing(connection)).request("POST", *hostile.slow_schema(number))
        wait_for(lambda: len(trials(server)) == 4)
        usage = Usage(server.process.pid)
    wait_for(lambda: not trials(server))
    assert usage.cpu_seconds < 4  # left alone, each would have run on to its limit of 2
    assert_serves_a_schema(server, 17)


def test_one_caller_compiles_one_schema_at_a_time(server):
    body = b"\n".join(hostile.slow_schema(number).body for number in range(10, 74))
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", *Sent("/v1/completions", body, {"Content-Type": LINES}))
        wait_for(lambda: trials(server))
        assert_serves_a_schema(server, 18)
        assert (len(trials(server)) <= 1, server.metric("open_requests")) == (True, 1)
    wait_for(lambda: not trials(server))


def test_a_compiler_that_was_killed_is_replaced(server):
    assert_serves_a_schema(server, 19)
    for helper in (helpers := psutil.Process(server.worker_pid).children()):
        helper.kill()
    wait_for(lambda: all(helper.status() == psutil.STATUS_ZOMBIE for helper in helpers))
    assert_serves_a_schema(server, 20)


@pytest.fixture
def fresh_server(model):
    """One whose heap no earlier test has shaped."""
    with Server(model) as server:
        yield server


def test_a_lexer_that_one_caller_wears_out_is_neither_shared_nor_kept(fresh_server):
    server = fresh_server

    def sent(number, **fields):
        return completion(guided_regex=f".*a.{{{200 + number}}}b.{{200}}", **fields)

    wearing = {"n": 32, "temperature": 1, "seed": 0, "max_tokens": 1500}
    assert b"too many states" in send(server.url, sent(0, **wearing))[1]
    assert send(server.url, sent(0))[0] == 200
    usage = Usage(server.process.pid)
    for number in range(1, 5):  # each of which grows by 90 MiB or more
        assert b"too many states" in send(server.url, sent(number, **wearing))[1]
    assert usage.peak_growth < 200 << 20


def test_a_wide_request_with_a_large_grammar_fills_the_batch_and_lets_another_in(server):
    def large(start, **fields):
        values = [word(start + i, 20) for i in range(20_000)]
        schema = {"type": "array", "items": {"enum": values}, "minItems": 500}
        return completion(guided_json=schema, temperature=1, **fields)

    wait_for(lambda: server.metric("batch_size") == 0)  # the gauge may still show an earlier batch
    with closing(HTTPConnection(server.url.removeprefix("http://"))) as connection:
        connection.request("POST", *large(0, n=32, max_tokens=7000))
        wait_for(lambda: server.metric("batch_size") == 32)
        assert send(server.url, large(1))[0] == 200
        assert server.metric("batch_size") >= 31
