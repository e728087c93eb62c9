import json
import os
import shutil
import signal

import openai
import pytest

from tests.support import tiny
from tests.support.adapters import save_adapter
from tests.support.crowd import watched_folder
from tests.support.server import Server, at_once

PROMPT = tiny.TEXT[:90]  # longer than a block, so that the prefix cache has its say
HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
BODY = {"inputs": PROMPT, "parameters": {"max_new_tokens": 20}}


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    return watched_folder(tmp_path_factory.mktemp("lora"), f"option.model_id={tiny_llama}")


@pytest.fixture(scope="module")
def expected(tiny_llama, folder):
    places = {"red": "adapters/red", "blue": "adapters/blue", "spare": "spare"}
    oracles = {
        name: save_adapter(tiny_llama, folder / place, len(name)) for name, place in places.items()
    }
    texts = {name: oracle.text(PROMPT, 20) for name, oracle in oracles.items()}
    texts[""] = tiny.Oracle(tiny_llama).text(PROMPT, 20)
    assert len(set(texts.values())) == 4
    return texts


@pytest.fixture(scope="module")
def server(folder, expected):
    with Server(folder) as server:
        yield server


def text(server, name):
    reply = server.post(BODY | {"adapters": name}).json()
    return reply.get("generated_text") or reply["error"]


def test_adapters_and_the_base_model_share_a_batch(server, expected):
    names = ["red", "", "blue"] * 3
    assert at_once(lambda name: text(server, name), names, 0.005) == [expected[n] for n in names]
    assert server.post("largest batch").json() > 3
    replies = server.post(BODY | {"inputs": [PROMPT] * 9, "adapters": names}).json()
    assert [reply["generated_text"] for reply in replies] == [expected[name] for name in names]


def test_each_way_to_choose_one(server, expected):
    tgi = {"inputs": PROMPT, "parameters": {"max_new_tokens": 20, "adapter_id": "red"}}
    for response in (
        server.http.post("/invocations", json=BODY | {"adapters": "blue"}, headers={HEADER: "red"}),
        server.post(BODY, "/invocations?adapter=red"),
        server.post(tgi, "/generate"),
    ):
        assert response.json()["generated_text"] == expected["red"]
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    base, *adapters = (model.id for model in client.models.list())
    assert adapters == ["blue", "red"]
    for model, name in (("red", "red"), (base, ""), ("tgi", "")):
        reply = client.completions.create(model=model, prompt=PROMPT, max_tokens=20, temperature=0)
        assert (reply.choices[0].text, reply.model) == (expected[name], name or base)
    with pytest.raises(openai.NotFoundError, match="There are blue, red"):
        client.completions.create(model="rde", prompt=PROMPT)
    assert "There is no adapter 'rde'" in text(server, "rde")


def test_an_adapters_life(server, folder, expected):
    http, fields = server.http, {"name": "team/x", "src": str(folder / "spare")}
    assert http.post("/adapters", params=fields).json() == {"status": "Adapter team/x registered"}
    assert text(server, "team/x") == expected["spare"]
    assert http.post("/models/model/adapters", json=fields).status_code == 409
    assert http.get("/adapters/team/x").json() == fields | {"preload": True, "pin": False}

    failed = http.post("/adapters/team/x/update", json={"src": str(folder)})
    assert (failed.status_code, text(server, "team/x")) == (424, expected["spare"])
    assert "no adapter_config.json" in failed.json()["message"]
    http.post("/adapters/team/x/update", json={"src": str(folder / "adapters/red"), "pin": True})
    assert text(server, "team/x") == expected["red"]

    with http.stream(
        "POST", "/invocations", json=BODY | {"adapters": "team/x", "stream": True}
    ) as running:
        next(lines := running.iter_lines())
        assert http.delete("/adapters/team/x").json() == {"status": "Adapter team/x unregistered"}
        assert json.loads(list(lines)[-1])["generated_text"] == expected["red"]
    assert "There is no adapter" in text(server, "team/x")
    assert http.delete("/adapters/team/x").status_code == 404
    for bad in (
        {"name": "", "src": str(folder)},
        {"name": "y"},
        {"name": "y", "src": f"{folder}/no"},
    ):
        assert http.post("/adapters", json=bad).status_code == 400


def test_a_new_worker_gets_the_adapters_whose_files_are_still_there(server, folder, expected):
    shutil.copytree(folder / "spare", folder / "fleeting")
    for name in ("spare", "fleeting"):
        server.http.post("/adapters", json={"name": name, "src": str(folder / name)})
    server.http.delete("/adapters/blue")
    shutil.rmtree(folder / "fleeting")
    os.kill(server.worker_pid, signal.SIGKILL)
    server.wait_for_log("has taken over")
    assert [text(server, name) for name in ("red", "spare")] == [expected["red"], expected["spare"]]
    assert [a["name"] for a in server.http.get("/adapters").json()["adapters"]] == ["red", "spare"]
    assert "There is no adapter" in text(server, "fleeting")
