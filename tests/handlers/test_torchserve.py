"""Model archives with handlers in each of TorchServe's styles."""

import importlib.util
import json
import shutil
import textwrap

import pytest
import torch

from tests.support.openapi import without_id
from tests.support.server import Server, at_once, refusal, wait_for


def archive(folder, handler, config="", **model):
    (folder / "MAR-INF").mkdir(parents=True)
    model = {"modelName": "boat", "modelVersion": "2.0", "handler": "own.py", **model}
    (folder / "own.py").write_text(textwrap.dedent(handler))
    if config:
        (folder / "model-config.yaml").write_text(textwrap.dedent(config))
        model["configFile"] = "model-config.yaml"
    (folder / "MAR-INF/MANIFEST.json").write_text(json.dumps({"runtime": "python", "model": model}))
    return folder


FUNCTION = """
    from ts.utils.util import PredictionException

    def entry(data, context):
        if data is None:
            context.started_in = context.system_properties["model_dir"]
            return None
        body = data[0].get("data") or data[0].get("body")
        if body == "teapot":
            raise PredictionException("short and stout", 418)
        if body == "broken":
            return "no list"
        context.metrics.add_counter("calls", 1)
        context.set_response_header(0, "X-Seen", context.get_request_header(0, "x-who") or "")
        context.set_response_status(201, "Made", 0)
        return [{"type": type(body).__name__, "keys": sorted(data[0]), "name": context.model_name}]
"""


def test_a_function_in_a_mar(tmp_path):
    folder = archive(tmp_path / "source", FUNCTION)
    manifest = folder / "MAR-INF/MANIFEST.json"
    manifest.write_text(manifest.read_text().replace("own.py", "own.py:entry"))
    mar = shutil.move(shutil.make_archive(tmp_path / "boat", "zip", folder), tmp_path / "boat.mar")
    with Server(mar) as server:

        def post(route="/predictions/boat", **options):
            return server.http.post(route, **options)

        assert server.http.get("/ping").json() == {"status": "Healthy"}
        response = post("/predictions/boat/2.0?q=1", json={"a": 1}, headers={"x-who": "me"})
        assert (response.status_code, response.headers["x-seen"]) == (201, "me")
        assert response.text == json.dumps(
            {"type": "dict", "keys": ["body", "q"], "name": "boat"}, indent=2
        )
        assert post(content="é", headers={"Content-Type": "text/plain"}).json()["type"] == "str"
        assert post("/invocations", content=b"\xff").json()["type"] == "bytearray"
        assert post(files={"data": b"x"}).json()["keys"] == ["data"]
        error = {"code": 418, "type": "InternalServerException", "message": "short and stout"}
        assert post(json="teapot").json() == error
        assert post(json="broken").status_code == 503
    assert importlib.util.find_spec("ts") is None


EAGER = """
    import torch
    from ts.handler_utils.timer import timed
    from ts.torch_handler.base_handler import BaseHandler

    class Classifier(BaseHandler):
        @timed
        def preprocess(self, data):
            return torch.tensor([row["body"] for row in data])

        def postprocess(self, output):
            unit = self.context.model_yaml_config["handler"]["unit"]
            labels = [self.mapping[str(int(row.argmax()))] for row in output]
            return [f"{label} of {len(output)} {unit}" for label in labels]
"""
NETWORK = """
import torch

class Network(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2, bias=False)
"""


def test_a_batched_class_that_extends_base_handler(tmp_path):
    config = "batchSize: 3\nmaxBatchDelay: 60000\nhandler:\n  unit: boats"
    archive(tmp_path, EAGER, config, modelFile="model.py", serializedFile="weights.pt")
    (tmp_path / "model.py").write_text(NETWORK)
    (tmp_path / "index_to_name.json").write_text('{"0": "port", "1": ["n1", "starboard"]}')
    torch.save({"weight": torch.eye(2).flip(0)}, tmp_path / "weights.pt")
    with Server(tmp_path) as server:
        replies = at_once(lambda row: server.post(row).text, [[0.0, 1], [1.0, 0], [0.0, 2]])
        assert replies == [f"{side} of 3 boats" for side in ("port", "starboard", "port")]
        replies = at_once(server.post, [[0.0, 1], "bad", [1.0, 0]])
        assert [reply.status_code for reply in replies] == [200, 503, 200]
        assert replies[2].text == "starboard of 1 boats"


STREAMING = """
    from ts.handler_utils.utils import send_intermediate_predict_response

    class Speller:
        def initialize(self, context):
            pass

        def handle(self, data, context):
            words = [row["body"] for row in data]
            for at in range(3):
                letters = [word[at] for word in words]
                send_intermediate_predict_response(letters, context.request_ids, "ok", 200, context)
            return ["." for _ in words]
"""


def test_streaming(tmp_path):
    with Server(archive(tmp_path, STREAMING, "batchSize: 2\nmaxBatchDelay: 60000")) as server:
        replies = at_once(server.post, ["sea", "sky"])
        assert [reply.text for reply in replies] == ["sea.", "sky."]
        assert "content-length" not in replies[0].headers
        for reply in at_once(server.post, ["se", "sk"]):
            assert json.loads(without_id(reply)[2:]) == {
                "error": "string index out of range",
                "code": 503,
            }


CONTINUOUS = """
    import time
    from ts.torch_handler.base_handler import BaseHandler

    class Speller(BaseHandler):
        def initialize(self, context):
            context.cache = {}

        def preprocess(self, data):
            cache, ids = self.context.cache, list(self.context.request_ids.values())
            for request_id, row in zip(ids, data):
                assert bool(row) == (request_id not in cache)
                cache.setdefault(request_id, list(row.get("body", "")))
            return [cache[request_id] for request_id in ids]

        def inference(self, batch):
            time.sleep(0.01)
            self.context.stopping_criteria = [lambda _, left=left: not left for left in batch]
            return [f"{left.pop(0)}{len(batch)}" for left in batch]

        def postprocess(self, results):
            return results
"""


def test_continuous_batching(tmp_path):
    config = "batchSize: 3\nmaxBatchDelay: 0\ncontinuousBatching: true"
    with Server(archive(tmp_path, CONTINUOUS, config)) as server:
        words = ["harbour" * 4, "ferry", "gulls" * 3, "lighthouse" * 2, "a"]
        replies = at_once(lambda word: server.post(word).text, words, 0.01)
        assert [reply[::2] for reply in replies] == words
        assert max("".join(reply[1::2] for reply in replies)) == "3"
        with server.http.stream("POST", "/invocations", json="x" * 10**5) as leaving:
            assert next(leaving.iter_bytes()).startswith(b"x1")
        wait_for(lambda: server.post("a").text == "a1")


@pytest.mark.parametrize(
    ("handler", "config", "message"),
    [
        (
            "import ts.torch_handler.vision_handler",
            "",
            "Of TorchServe there is only ts.context.Context",
        ),
        ("class A: pass\nclass B: pass", "", "exactly one class, and has A, B"),
        ("", "batchSize: many", "batch_size='many' (from batchSize in model-config.yaml)"),
        ("", "a: [", "Cannot read"),
    ],
)
def test_an_archive_that_cannot_serve_says_why(tmp_path, handler, config, message):
    assert message in refusal(archive(tmp_path, handler, config))
