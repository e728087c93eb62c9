import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rollserve.resources import available_memory
from rollserve.sagemaker.package import package
from tests.support import tiny
from tests.support.server import Server, at_once, model_folder, run, wait_for

ECHO = """
import os, time
from pathlib import Path
from djl_python import Output

def handle(inputs):
    if not inputs.is_empty() and inputs.get_as_json().get("slow"):
        Path("busy").touch()
        time.sleep(1)
    return Output().add_as_json({"pid": os.getpid()})
"""


OF_THE_FIRST_MODEL = (
    "HF_REVISION", "OPTION_REVISION", "OPTION_revision", "REVISION", "OPTION_LORA_ADAPTERS",
    "LORA_ADAPTERS", "OPTION_S3URL", "OPTION_served_model_name",
)  # fmt: skip


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(root):
    env = {"SAGEMAKER_MULTI_MODEL": "true", "HF_MODEL_ID": "not/this-one"}
    env |= dict.fromkeys(OF_THE_FIRST_MODEL, "not-inherited")
    with Server("--model-root", root, env=env) as server:
        yield server


def add(root, name, handler=ECHO):
    (folder := root / name / "model").mkdir(parents=True)
    return model_folder(folder, handler=handler)


def load(server, name, url):
    return server.post({"model_name": name, "url": str(url)}, "/models")


def listed(server):
    return [model["modelName"] for model in server.http.get("/models").json()["models"]]


def test_two_models_answer_each_as_itself_and_leave_no_memory(server, root, tiny_llama, tmp_path):
    assert server.http.get("/ping").status_code == 200
    folders = {"llama": tiny_llama, "team/falcon.tar.gz": tiny.save("falcon-7b", tmp_path)}
    package(tmp_path, root / "falcon.tar.gz")
    urls = shutil.copytree(tiny_llama, root / "llama"), root / "falcon.tar.gz"
    for name, url in zip(folders, urls, strict=True):
        assert load(server, name, url).status_code == 200
    first = server.http.get("/models?limit=1").json()
    last = server.http.get(f"/models?limit=1&next_page_token={first['nextPageToken']}").json()
    assert [model["modelName"] for model in first["models"] + last["models"]] == list(folders)
    assert "nextPageToken" not in last
    assert "not-inherited" not in server.log
    (workflow,) = server.http.get("/models/llama").json()  # as DJL's own tests read it
    (model,) = workflow["models"]
    assert (workflow["workflowName"], model["modelUrl"]) == ("llama", str(urls[0]))
    assert (model["status"], model["loadedAtStartup"]) == ("Healthy", False)
    assert [worker["status"] for worker in model["workerGroups"][0]["workers"]] == ["READY"]
    for name, folder in folders.items():
        expected = {"generated_text": tiny.Oracle(folder).text("Gulls", 30)}
        assert server.post({"inputs": "Gulls"}, f"/models/{name}/invoke").json() == expected
        reply = server.runtime.invoke_endpoint(
            EndpointName="e", TargetModel=name, Body='{"inputs": "Gulls"}'
        )
        assert json.load(reply["Body"]) == expected
    printed = run("invoke", server.url, "Gulls", "--target-model", "llama", "--max-new-tokens", 3)
    assert printed.stdout == tiny.Oracle(tiny_llama).text("Gulls", 3) + "\n"

    front = psutil.Process(server.process.pid)
    assert len([child for child in front.children(recursive=True) if child.name() != "sh"]) == 2
    for name in folders:
        assert server.http.delete(f"/models/{name}").status_code == 200
    assert front.children(recursive=True) == []
    assert listed(server) == []


def test_404_409_and_an_unload_that_waits_for_its_requests(server, root):
    folder = add(root, "echo")
    assert sorted(r.status_code for r in at_once(lambda _: load(server, "echo", folder), "ab")) == [
        200,
        409,
    ]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(server.post, {"slow": True}, "/models/echo/invoke")
        wait_for((folder / "busy").exists)
        assert server.http.delete("/models/echo").status_code == 200
        assert not psutil.pid_exists(running.result().json()["pid"])
    for method, route in ("GET", ""), ("DELETE", ""), ("POST", "/invoke"):
        assert server.http.request(method, f"/models/echo{route}").status_code == 404
    assert "No model was named" in server.post({}).text


def test_507_for_want_of_memory_and_400_for_a_broken_model(server, root, tiny_llama):
    greedy = model_folder(
        shutil.copytree(tiny_llama, root / "greedy"), "option.kv_cache_memory_bytes=100TB"
    )
    for folder, status, reason in (
        (greedy, 507, "is free after the weights"),
        (add(root, "huge", "bytearray(1 << 60)"), 507, "MemoryError"),
        (add(root, "killed", "import os; os.kill(os.getpid(), 9)"), 507, "SIGKILL"),
        (add(root, "broken", "import nothing_at_all"), 400, "nothing_at_all"),
    ):
        reply = load(server, "m", folder)
        assert (reply.status_code, reason in reply.text) == (status, True), reply.text
    assert listed(server) == []
    assert psutil.Process(server.process.pid).children() == []


def test_caches_that_could_not_all_fill_are_not_all_admitted(server, root, tiny_llama):
    over_half = f"option.kv_cache_memory_bytes={int(0.6 * available_memory())}"
    folder = model_folder(shutil.copytree(tiny_llama, root / "roomy"), over_half)
    assert [load(server, name, folder).status_code for name in "ab"] == [200, 507]
    assert server.post({"inputs": "Gulls"}, "/models/a/invoke").status_code == 200
    server.http.delete("/models/a")


def test_only_paths_under_the_root_are_loaded(server, root, tmp_path):
    handler = f"open({str(tmp_path / 'ran')!r}, 'w')"
    outside, sibling = (
        add(tmp_path, "outside", handler),
        add(root.parent, f"{root.name}-2", handler),
    )
    (root / "door").symlink_to(outside)
    sneaking = f"{root}/../{sibling.relative_to(root.parent)}"
    for url in outside, sibling, sneaking, root / "door", f"file://{outside}", "s3://b/m", "gpt2":
        assert load(server, "m", url).status_code == 403, url
    assert not (tmp_path / "ran").exists()
    assert load(server, "m", root / "missing").status_code == 404
    for body in [], {}, {"model_name": 1, "url": str(root)}, {"model_name": "\ud800", "url": "/"}:
        assert server.post(body, "/models").status_code == 400


def test_a_server_with_no_root_loads_and_unloads_nothing(root):
    with Server(folder := add(root, "alone")) as server:
        assert "--model-root" in load(server, "other", folder).text
        assert server.http.delete("/models/model").status_code == 403
        assert listed(server) == ["model"]
        assert server.post({}, "/models/model/invoke").status_code == 200


def test_sigterm_lets_requests_finish_and_ends_every_worker(root):
    with Server("--model-root", root) as server, ThreadPoolExecutor() as pool:
        load(server, "last", folder := add(root, "last"))
        running = pool.submit(server.post, {"slow": True}, "/models/last/invoke")
        wait_for((folder / "busy").exists)
        server.process.terminate()
        assert server.exit_status() == 0
        assert not psutil.pid_exists(running.result().json()["pid"])
