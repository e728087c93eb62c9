"""The image as SageMaker runs it: `serve`, a read-only model, and here no network at all."""

import json
import os
import shutil
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from rollserve.kernels.cpu import instruction_sets
from tests.support import falcon, tiny
from tests.support.aws import free_port
from tests.support.server import PATIENCE, at_once, model_folder, wait_for

ENGINE, IMAGE = os.environ["ENGINE"], os.environ["IMAGE"]
ROOT = Path(__file__).parents[2]
CONFINED = ["--network", "none", "--read-only", "--tmpfs", "/tmp:exec,mode=1777"]
CONFINED += ["--ulimit", "nofile=4096:4096", "--ulimit", "nproc=4096:4096"]


def engine(*arguments):
    done = subprocess.run(
        [ENGINE, *map(str, arguments)], capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + (done.stderr if arguments[0] == "logs" else "")


class Container:
    def __init__(self, name, port):
        self.name, self.port = name, port

    @property
    def log(self):
        return engine("logs", self.name)

    def ask(self, verb, *arguments):
        texts = (a if isinstance(a, str) else json.dumps(a) for a in arguments)
        return json.loads(
            engine("exec", self.name, "python", "/client.py", self.port, verb, *texts)
        )

    def stop(self):
        """As SageMaker does. Gives the exit status, which is 137 if it came to SIGKILL."""
        engine("stop", "--time", 30, self.name)
        return int(engine("wait", self.name))


@contextmanager
def running(mounts, *command, options=(), port=8080, until="Ready in"):
    mounts = mounts | {"/client.py": Path(__file__).with_name("client.py")}
    volumes = [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
    name = engine("run", "--detach", *CONFINED, *volumes, *options, IMAGE, *command).strip()
    try:
        container = Container(name, port)
        wait_for(lambda: until in container.log or "Error" in container.log)
        assert until in container.log, container.log
        yield container
    finally:
        engine("rm", "--force", name)


def test_the_falcon_reference_deployment(tmp_path):
    oracle = tiny.Oracle(falcon.cache_falcon(tmp_path / "hub"))
    (source := tmp_path / "falcon_src").mkdir()
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(model_folder(source, falcon.PROPERTIES), source.name)
    (tmp_path / "model").mkdir()
    subprocess.run(["tar", "-xf", tmp_path / "model.tar.gz", "-C", tmp_path / "model"], check=True)
    mounts = {"/opt/ml/model": tmp_path / "model", "/hub": tmp_path / "hub"}
    options = (
        "--env=HF_HUB_CACHE=/hub",
        "--env=HF_HUB_OFFLINE=1",
        "--env=SAGEMAKER_BIND_TO_PORT=9001",
    )
    with running(mounts, "serve", options=options, port=9001) as container:
        assert "Listening on http://0.0.0.0:9001" in container.log
        assert container.ask("get", "/ping") == {"model": {"status": "Healthy"}}
        info = container.ask("get", "/info")
        assert (info["backend"], info["kernels"]) == ("native", instruction_sets()[0])
        bodies = [
            {"inputs": text, "parameters": parameters} for text, parameters in falcon.REQUESTS
        ]
        expected = [oracle.text(text, **p) for text, p in falcon.REQUESTS]
        replies = at_once(lambda body: container.ask("invoke", body), bodies)
        assert replies == [{"generated_text": text} for text in expected]
        streams = at_once(lambda body: container.ask("stream", body | {"stream": True}), bodies)
        assert ["".join(r["token"]["text"] for r in stream) for stream in streams] == expected
        assert container.stop() == 0


@pytest.mark.parametrize(
    ("place", "command"),
    [
        ("/opt/ml/model", ["djl-serving", "-s", "/opt/ml/model/"]),
        ("/data/my model", ["--model-id", "/data/my model"]),
    ],
)
def test_the_sdks_command_and_tgis_flags_as_any_user(tiny_llama, tmp_path, place, command):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    with running({place: folder}, *command, options=["--user=4321"]) as container:
        reply = container.ask("post", "/predictions/model", {"inputs": "Gulls"})
        assert container.ask("get", "/info")["warnings"] == []  # as if it could write no cache
    assert reply == {"generated_text": tiny.Oracle(tiny_llama).text("Gulls", 30)}


def test_a_tgi_command_line_is_answered_on_tgis_port(tiny_llama):
    command = ["--model-id", "/data/model", "--num-shard", "1", "--max-total-tokens", "64"]
    with running({"/data/model": tiny_llama}, *command, port=80) as container:
        body = {"inputs": "Gulls", "parameters": {"max_new_tokens": 5}}
        reply = container.ask("post", "/generate", body)
    assert reply == {"generated_text": tiny.Oracle(tiny_llama).text("Gulls", 5)}


SLEEPER = """
import time
from djl_python import Output

def handle(inputs):
    if not inputs.is_empty():
        print("Sleeping")
        time.sleep(inputs.get_as_json()["seconds"])
        print("Rested")
    return Output().add_as_json("rested")
"""


@pytest.mark.parametrize("seconds", [3, 600])
def test_sigterm_lets_a_request_finish_but_never_waits_for_sigkill(tmp_path, seconds):
    mounts = {"/opt/ml/model": model_folder(tmp_path, handler=SLEEPER)}
    with running(mounts) as container, ThreadPoolExecutor() as pool:
        # The client dies with the container, so the handler's log stands witness.
        pool.submit(container.ask, "invoke", {"seconds": seconds})
        wait_for(lambda: "Sleeping" in container.log)
        assert container.stop() == 0
        assert ("Rested" in container.log) == (seconds == 3)


def test_a_multi_model_endpoint_with_requirements(tmp_path):
    (folder := tmp_path / "a1/model").mkdir(parents=True)
    model_folder(folder, handler=SLEEPER)
    (folder / "requirements.txt").write_text("torch\n")  # which pip must find that it has
    with running(
        {"/opt/ml/models": tmp_path}, "serve", options=["--env=SAGEMAKER_MULTI_MODEL=true"]
    ) as container:
        container.ask("post", "/models", {"model_name": "a1", "url": "/opt/ml/models/a1/model"})
        assert container.ask("post", "/models/a1/invoke", {"seconds": 0}) == "rested"
        assert "Installing /opt/ml/models/a1/model/requirements.txt" in container.log


def test_with_no_model_it_says_so_and_exits():
    with running({}, "serve", until="set HF_MODEL_ID") as container:
        assert int(engine("wait", container.name)) == 1


def test_its_labels_and_what_it_leaves_out():
    config = json.loads(engine("image", "inspect", IMAGE))[0]["Config"]
    for capability in "accept-bind-to-port", "multi-models":
        assert config["Labels"][f"com.amazonaws.sagemaker.capabilities.{capability}"] == "true"
    assert not [variable for variable in config["Env"] if variable.startswith("PIP_")]
    compilers = "for c in cc gcc g++ clang; do command -v $c; done; echo none"
    assert engine("run", "--rm", *CONFINED, IMAGE, "sh", "-c", compilers) == "none\n"


@pytest.mark.skipif(not shutil.which("docker-registry"), reason="needs Debian's docker-registry")
def test_make_push_sends_a_docker_v2_manifest(tmp_path):
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(tmp_path)}},
        "http": {"addr": address},
    }
    (tmp_path / "registry.yaml").write_text(json.dumps(settings))
    (tmp_path / "plain.conf").write_text(f'[[registry]]\nlocation="{address}"\ninsecure=true')
    tag, repository = IMAGE.partition(":")[2], f"{address}/rollserve"
    command, log = ["docker-registry", "serve", tmp_path / "registry.yaml"], tmp_path / "log"
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as registry,
    ):
        try:
            wait_for(lambda: "listening" in log.read_text())
            subprocess.run(
                [
                    "make",
                    "-C",
                    ROOT,
                    "push",
                    f"ENGINE={ENGINE}",
                    f"TAG={tag}",
                    f"REPOSITORY={repository}",
                ],
                env=os.environ | {"CONTAINERS_REGISTRIES_CONF": str(tmp_path / "plain.conf")},
                check=True,
            )
            docker_v2 = "application/vnd.docker.distribution.manifest.v2+json"
            accept = {"Accept": f"application/vnd.oci.image.manifest.v1+json, {docker_v2}"}
            manifest = httpx.get(
                f"http://{address}/v2/rollserve/manifests/{tag}", headers=accept, trust_env=False
            )
        finally:
            registry.terminate()
    engine("rmi", f"{repository}:{tag}")
    assert manifest.json()["mediaType"] == docker_v2
