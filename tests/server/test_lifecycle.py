"""Starting, failing to start, losing a worker, and stopping."""

import json
import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from botocore.exceptions import EventStreamError

from tests.support.server import Server, is_gone, model_folder, refusal, wait_for

# Files in its folder steer it: `slow` holds any call, and `broken` fails the warm-up.
HANDLER = """
    import os, time
    from pathlib import Path
    from djl_python import Output

    def last_words():
        yield "bye"
        time.sleep(0.2)
        os.abort()

    def handle(inputs):
        Path("entered").touch()
        while Path("slow").exists():
            time.sleep(0.01)
        if inputs.is_empty():
            return Output().error("no licence file") if Path("broken").exists() else None
        if inputs.get_as_json() == "crash":
            os._exit(3)
        if inputs.get_as_json() == "crash in a stream":
            return Output().add_stream_content(last_words())
        return Output().add(os.getpid())
"""


@pytest.fixture
def folder(tmp_path):
    return model_folder(tmp_path, "job_queue_size=1\noption.max_rolling_batch_size=1", HANDLER)


def hold_a_request(server, folder, pool):
    (folder / "slow").touch()
    (folder / "entered").unlink()
    held = pool.submit(server.post, "pid")
    wait_for((folder / "entered").exists)
    return held


def test_ping_answers_while_the_model_loads(folder):
    (folder / "slow").touch()
    with Server(folder, wait=False) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.http.get("/ping").status_code == 503
        assert "still loading" in server.post("pid").json()["message"]
        (folder / "slow").unlink()
        server.wait_for_log("Ready in")
        assert server.http.get("/ping").json() == {"model": {"status": "Healthy"}}
        assert server.http.post("/ping").status_code == 200


def test_a_dead_worker_is_replaced_and_requests_wait_for_the_next(folder):
    with Server(folder) as server, ThreadPoolExecutor() as pool:
        first = server.post("pid").json()
        response = server.post("crash")
        assert (response.status_code, response.json()["type"]) == (500, "EngineException")
        assert "exited with status 3" in response.json()["message"]
        second = server.post("pid").json()

        (folder / "slow").touch()
        os.kill(second, signal.SIGKILL)
        server.wait_for_log("killed by SIGKILL")
        waiting = pool.submit(server.post, "pid")
        assert server.http.get("/ping").status_code == 200
        (folder / "slow").unlink()
        assert len({first, second, waiting.result().json()}) == 3


def test_a_stream_says_that_its_worker_died(folder):
    with Server(folder) as server:
        _, last = server.post("crash in a stream").text.splitlines()
        assert "SIGABRT" in json.loads(last)["error"]
        reply = server.runtime.invoke_endpoint_with_response_stream(
            EndpointName="e", Body='"crash in a stream"'
        )
        with pytest.raises(EventStreamError, match=r"ModelStreamError.*SIGABRT"):
            list(reply["Body"])


def test_ping_fails_once_restarts_have(folder):
    with Server(folder) as server:
        (folder / "broken").touch()
        server.post("crash")
        assert server.post("pid").status_code == 503
        assert server.http.get("/ping").status_code == 503


def test_a_worker_that_keeps_dying_unasked_is_not_replaced_forever(tmp_path):
    handler = """
        import os, threading

        def handle(inputs):
            threading.Timer(0.3, os.abort).start()
    """
    with Server(model_folder(tmp_path, handler=handler)) as server:
        server.wait_for_log("No worker will stay up")
        assert server.log.count("has taken over") == 3
        assert server.http.get("/ping").status_code == 503


def test_a_full_queue_refuses_at_once(folder):
    with Server(folder) as server, ThreadPoolExecutor() as pool:
        held = hold_a_request(server, folder, pool)
        others = [pool.submit(server.post, "pid") for _ in range(2)]
        refused = wait_for(lambda: next((f for f in others if f.done()), None)).result()
        (folder / "slow").unlink()
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert sorted(f.result().status_code for f in (held, *others)) == [200, 200, 503]


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_requests_finish(folder, stop):
    with Server(folder) as server, ThreadPoolExecutor() as pool:
        held = hold_a_request(server, folder, pool)
        server.process.send_signal(stop)
        front = psutil.Process(server.process.pid)
        wait_for(lambda: all(c.status != psutil.CONN_LISTEN for c in front.net_connections()))
        (folder / "slow").unlink()
        assert held.result().status_code == 200
        assert server.exit_status() == 0
        assert is_gone(server.worker_pid)
        assert "Traceback" not in server.log


def test_nothing_outlives_a_front_that_is_killed_even_if_its_worker_is_frozen(tmp_path):
    handler = "import subprocess\ndef handle(inputs): subprocess.Popen(['sleep', '300'])"
    with Server(model_folder(tmp_path, handler=handler)) as server:
        family = psutil.Process(server.process.pid).children(recursive=True)
        assert "sleep" in [process.name() for process in family]
        os.kill(server.worker_pid, signal.SIGSTOP)
        server.process.kill()
        assert wait_for(lambda: all(is_gone(process.pid) for process in family))


@pytest.mark.parametrize(
    ("properties", "handler", "reason"),
    [
        (
            "option.dtype=fp12",
            HANDLER,
            "option.dtype='fp12' (from serving.properties) is not allowed",
        ),
        ("", "import wombat", "No module named 'wombat'"),
        ("", "import os; os.abort()", "killed by SIGABRT while it loaded"),
        ("", HANDLER.replace('Path("broken").exists()', "True"), "no licence file"),
        ("option.entryPoint=other.py", HANDLER, "'other.py' is neither a .py file"),
        ("option.handler=serve", HANDLER, "has no function 'serve'"),
        ("option.model_loading_timeout=1", "import time; time.sleep(99)", "did not load in 1 s"),
    ],
    ids=range(7),
)
def test_a_failed_start_ends_the_process_and_says_why(tmp_path, properties, handler, reason):
    assert reason in refusal(model_folder(tmp_path, properties, handler)).rpartition("Error: ")[2]


def test_paths_are_relative_to_where_the_user_stands_and_files_there_shadow_nothing(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "msgspec.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "where.py").write_text(
        "import os\n"
        "def handle(inputs): print('Found', inputs.get_property('model_id'), os.getenv('HF_HOME'))"
    )
    env = {"HF_MODEL_ID": "./weights", "HF_HOME": "hub", "DJL_ENTRY_POINT": f"{tmp_path}/where.py"}
    with Server(env=env, cwd=tmp_path) as server:
        assert f"Found {tmp_path}/weights {tmp_path}/hub" in server.log


def test_a_port_in_use(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in refusal(folder, "--port", taken.getsockname()[1])


def test_a_model_without_its_tokenizer(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "m", ignore=shutil.ignore_patterns("tok*"))
    assert "Save the model's tokenizer there" in refusal(folder)
