"""Time limits, overload and dying workers, for a handler of the user's own."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.server import Server, model_folder, wait_for

HANDLER = """
    import os, time
    from pathlib import Path
    from djl_python import Output

    def chunks(size, pause):
        try:
            for _ in range(2000):
                yield "x" * size
                time.sleep(pause)
        finally:
            Path("closed").touch()

    def handle(inputs):
        if inputs.is_empty():
            return None
        with open("calls", "a") as calls:
            print(order := inputs.get_as_json(), file=calls)
        while order.startswith("wait") and Path("slow").exists():
            time.sleep(0.01)
        if order.startswith("fork") and not os.fork():
            os.setsid()
            while Path("slow").exists():
                time.sleep(0.01)
        if order.endswith("crash"):
            time.sleep(0.2)
            os._exit(3)
        if order in ("drip", "flood"):
            size, pause = (1, 0.1) if order == "drip" else (9999, 0)
            return Output().add_stream_content(chunks(size, pause))
        return Output().add(os.getpid())
"""


def serving(folder, properties=""):
    (folder / "slow").touch()
    (folder / "calls").touch()
    return Server(model_folder(folder, properties, HANDLER), env={"ON_VLLM": ""})  # it has no model


def calls(folder):
    return (folder / "calls").read_text().splitlines()


def test_a_deadline_drops_work_whether_running_queued_or_streaming(tmp_path):
    with serving(tmp_path, "option.predict_timeout=2") as server, ThreadPoolExecutor() as pool:
        running = pool.submit(server.post, "wait")
        wait_for(lambda: calls(tmp_path))
        queued = server.post("queued", "/v1/completions")
        assert (running.result().status_code, queued.status_code) == (504, 504)
        assert "raise option.predict_timeout" in queued.json()["error"]["message"]
        (tmp_path / "slow").unlink()

        reply = server.post("drip")
        last = json.loads(reply.text.splitlines()[-1])
        assert (last["code"], last["request_id"]) == (504, reply.headers["x-request-id"])
        wait_for((tmp_path / "closed").exists)
        assert calls(tmp_path) == ["wait", "drip"]
        assert server.metric("errors_total", cause="timeout") == 3
        assert server.metric("worker_restarts_total") == 0


def test_a_call_that_had_begun_is_not_made_again_and_those_behind_it_are_kept(tmp_path):
    with serving(tmp_path) as server, ThreadPoolExecutor() as pool:
        crashing = pool.submit(server.post, "wait, then crash")
        wait_for(lambda: calls(tmp_path))
        behind = pool.submit(server.post, "behind")
        wait_for(lambda: server.metric("open_requests") == 2)
        (tmp_path / "slow").unlink()
        assert "Your handler may have acted on it" in crashing.result().json()["message"]
        assert behind.result().status_code == 200
        assert calls(tmp_path) == ["wait, then crash", "behind"]


def test_a_child_that_keeps_the_socket_open_does_not_hide_a_death(tmp_path):
    with serving(tmp_path) as server:
        try:
            assert "exited with status 3" in server.post("fork and crash").text
            assert server.post("pid").status_code == 200
        finally:
            (tmp_path / "slow").unlink()


def test_a_few_calls_that_crash_do_not_take_the_model_down(tmp_path):
    with serving(tmp_path) as server:
        assert [server.post("crash").status_code for _ in range(4)] == [500] * 4
        assert server.post("pid").status_code == 200


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    with serving(folder := tmp_path_factory.mktemp("stalls"), "option.stall_timeout=2") as server:
        yield server, folder


def test_a_handler_that_is_stuck_is_replaced(impatient):
    server, _ = impatient
    assert "was stuck in its handler for 2 s" in server.post("wait").json()["message"]
    assert server.post("pid").json() == server.worker_pid


def test_a_worker_that_is_frozen_is_replaced(impatient):
    server, _ = impatient
    os.kill(frozen := server.post("pid").json(), signal.SIGSTOP)
    assert server.post("pid").json() != frozen
    assert "gave no sign of life for 2 s" in server.log


def test_a_long_stream_is_no_stall(impatient):
    server, _ = impatient
    with server.http.stream("POST", "/invocations", json="drip") as reply:
        lines = reply.iter_lines()
        assert {next(lines) for _ in range(35)} == {'{"outputs": "x"}'}


def test_clients_that_stall_lose_their_places(impatient):
    server, _ = impatient
    with server.raw_post("flood") as reading, server.raw_post("pid", claimed=99) as uploading:
        assert b"408 Request Timeout" in uploading.makefile("rb").read()  # to its end
        port, front = reading.getsockname()[1], psutil.Process(server.process.pid)
        wait_for(lambda: all(c.raddr[1:] != (port,) for c in front.net_connections()))
        wait_for(lambda: server.metric("errors_total", cause="slow_client") == 2)
        assert server.metric("open_requests") == 0


def test_the_bodies_of_abandoned_calls_are_not_kept(tmp_path):
    with serving(tmp_path) as server, server.raw_post("wait"):
        wait_for(lambda: calls(tmp_path))
        for count in range(1, 21):
            with server.raw_post("x" * 10_000_000):
                wait_for(lambda: server.metric("open_requests") == 2)
            wait_for(lambda: server.metric("errors_total") == count)  # noqa: B023
        assert psutil.Process(server.worker_pid).memory_info().rss < 150e6


def test_a_time_budget_that_no_worker_keeps_is_an_error_in_time(tmp_path):
    with serving(tmp_path, "option.time_budget=0.1") as server:
        reply = server.post("wait")
        assert (reply.status_code, "raise option.time_budget" in reply.text) == (504, True)


def test_an_async_handler_that_blocks_its_loop_after_a_stream_is_replaced(tmp_path):
    handler = """
        import time
        from djl_python import Output

        async def handle(inputs):
            if not inputs.is_empty():
                time.sleep(inputs.get_as_json())
                return Output().add_stream_content(letter for letter in "a")
    """
    with Server(model_folder(tmp_path, "option.stall_timeout=2", handler)) as server:
        assert server.post(0).status_code == 200
        assert "stuck in its handler" in server.post(600).text


def test_large_bodies_are_refused_before_they_are_read(impatient):
    server, _ = impatient
    with server.raw_post("pid", claimed=65 << 20) as client:
        assert b" 413 " in client.recv(999)
