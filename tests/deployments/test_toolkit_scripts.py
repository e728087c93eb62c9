"""Scripts for the inference toolkits of AWS's Hugging Face and PyTorch containers."""

import io
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from rollserve.artifacts.locate import Deployment
from rollserve.errors import StartupError
from rollserve.server.api_key import ApiKey, find_api_key
from tests.server.test_requirements import OFFLINE, add_wheel
from tests.support.server import Server, refusal, run, write

JSON, CSV, NPY = "application/json", "text/csv", "application/x-npy"
HANDLER = "from djl_python import Output\ndef handle(inputs): return Output().add('LMI')"
ECHO = "def model_fn(model_dir): return lambda inputs: inputs\n"


def send(server, content, kind, accept="*/*"):
    headers = {"Content-Type": kind, "Accept": accept}
    return server.http.post("/invocations", content=content, headers=headers)


def as_npy(array):
    np.save(data := io.BytesIO(), array)
    return data.getvalue()


def test_a_predict_fn_gets_the_pipeline_and_its_requirements_from_an_archive(tiny_llama, tmp_path):
    script = """
        import greeting
        from model import shout

        def predict_fn(data, pipeline):
            return shout(pipeline(data["prompt"], **data["options"])), greeting.VERSION
    """
    folder = shutil.copytree(tiny_llama, tmp_path / "folder")
    files = {
        "code/inference.py": script,
        "code/model.py": "def shout(replies): return replies[0]['generated_text'].upper()",
        "code/requirements.txt": "greeting",
        "requirements.txt": "only-for-training",
        "model.py": "raise SystemExit('this defines the network, and is no handler')",
    }
    add_wheel(write(folder, files) / "code", "greeting", "1.0")
    packed = run("package", folder, cwd=tmp_path)
    assert "code/inference.py will serve it" in packed.stderr
    options = {"max_new_tokens": 8, "do_sample": False}
    (expected,) = transformers.pipeline("text-generation", str(tiny_llama))("Gulls", **options)
    with Server(tmp_path / "model.tar.gz", env=OFFLINE) as server:
        body = {"prompt": "Gulls", "options": options}
        reply = server.runtime.invoke_endpoint(
            EndpointName="e", Body=json.dumps(body), ContentType=JSON
        )
        assert json.load(reply["Body"]) == [expected["generated_text"].upper(), "1.0"]
        assert server.post(body, "/predictions/model").status_code == 200
        failed = server.post({"inputs": "Gulls"})
        assert (failed.status_code, failed.json()["message"]) == (400, "'prompt'")
        for route in ("/v1/chat/completions", "/v1/completions", "/generate", "/", "/tokenize"):
            response = server.post(body, route)
            assert (response.status_code, "Use /invocations" in response.text) == (404, True)


def test_the_default_functions(tmp_path):
    script = """
        import numpy

        def model_fn(model_dir):
            def model(inputs, times=None):
                if times:
                    return numpy.array(inputs) * times
                return len(inputs) if isinstance(inputs, bytes) else inputs
            return model
    """
    write(tmp_path, {"code/inference.py": script, "adapters/a/adapter_config.json": "{}"})
    with Server(tmp_path) as server:
        scaled = '{"inputs": [1, 2], "parameters": {"times": 3}}'
        reply = send(server, scaled, JSON)
        assert (reply.text, reply.headers["content-type"]) == ("[3,6]", JSON)
        assert np.load(io.BytesIO(send(server, scaled, JSON, NPY).content)).tolist() == [3, 6]
        assert server.post({"é": 1}).text == '{"é":1}'
        assert send(server, 'inputs\na\n"b,c"', CSV).json() == ["a", "b,c"]
        table = "question,context\r\nWho?,Me\r\n"
        assert send(server, table, CSV, CSV).text == table
        assert send(server, b"RIFF\xff", "audio/wave").json() == 5
        Image.new("L", (3, 2), 7).save(picture := io.BytesIO(), "png")
        reply = send(server, picture.getvalue(), "image/x-image", "image/bmp")
        image = Image.open(io.BytesIO(reply.content))
        assert (image.format, image.getpixel((2, 1))) == ("BMP", (7, 7, 7))
        for response, reason in (
            (send(server, "a,b\n1,2", CSV), "header row"),
            (send(server, "a", "text/plain"), "text/plain is not supported"),
            (send(server, "{}", JSON, "text/html"), "text/html is not supported"),
            (send(server, '{"inputs": NaN}', JSON), "not JSON compliant"),
            (send(server, as_npy(np.array([{}])), NPY), "allow_pickle"),
        ):
            assert (response.status_code, reason in response.json()["message"]) == (400, True)


def test_every_function_with_context_and_the_toolkits_imports(tmp_path):
    script = """
        from sagemaker_huggingface_inference_toolkit import content_types, decoder_encoder

        def model_fn(model_dir, context):
            assert context.system_properties["model_dir"] == model_dir
            return open(f"{model_dir}/model.pth").read()

        def input_fn(data, content_type, context):
            if content_type == content_types.JSON:
                return type(data).__name__, decoder_encoder.decode(data, content_type)
            return type(data).__name__, context.get_request_header(0, "X-Colour")

        def predict_fn(data, model, context=None):
            context.set_response_header(0, "X-Id", context.get_request_id())
            return [*data, model]

        def output_fn(prediction, accept, context):
            return decoder_encoder.encode_json(prediction), accept
    """
    folder = write(tmp_path / "a", {"code/serve.py": script, "model.pth": "own"})
    other = write(tmp_path / "b", {"model.pth": "named"})
    environ = {"SAGEMAKER_PROGRAM": "serve.py", "HF_MODEL_ID": str(other)}
    with Server(folder, env=environ) as server:
        reply = server.post({"a": 1})
        assert reply.json() == ['["str",{"a":1},"named"]', JSON]  # this toolkit unpacks no pair
        assert reply.headers["x-id"] == reply.headers["x-request-id"]
        headers = {"X-Colour": "red", "Accept": "text/x-own"}
        reply = server.http.post("/invocations", content=b"\xff", headers=headers)
        assert reply.json()[0] == '["bytearray","red","named"]'
        assert reply.headers["content-type"] == "text/x-own"


PAIR = """
    def model_fn(model_dir): pass
    def transform_fn(model, data, content_type, accept): return data.upper(), "text/plain"
"""


def test_a_pair_that_either_container_might_be_given(tmp_path):
    write(tmp_path, {"model.py": PAIR, "config.json": "{}"})
    with Server(tmp_path) as server:
        assert send(server, "a", "text/x-bytes").text == "A"
        refused = server.post("a")
        assert (refused.status_code, "option.toolkit" in refused.text) == (400, True)
    with Server(tmp_path, env={"OPTION_TOOLKIT": "pytorch"}) as server:
        reply = server.post("a")
        assert (reply.text, reply.headers["content-type"]) == ('"A"', "text/plain")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_script_for_the_pytorch_container_gets_its_defaults(tmp_path):
    script = """
        from sagemaker_inference import decoder, default_inference_handler, encoder, errors, utils
        from ts.context import Context

        assert utils.parse_accept("a/b, c/d") == ["a/b", "c/d"]
        assert utils.retrieve_content_type_header({"content-type": "a/b"}) == "a/b"
        assert encoder.encode(decoder.decode("1,2", "text/csv"), "application/json") == "[1, 2]"

        def model_warmup_fn(model_dir, model):
            print("Warming", model.original_name)

        def predict_fn(data, model):
            if not data.any():
                raise errors.GenericInferenceToolkitError(422, "all zeros")
            return model.eval()(data)
    """
    network, rows = torch.nn.Linear(2, 3), torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    torch.jit.script(network).save(write(tmp_path, {"code/inference.py": script}) / "model.pth")
    expected = pytest.approx(network(rows).detach().numpy())
    with Server(tmp_path) as server:
        assert "Warming Linear" in server.log
        assert np.array(server.post([[1, 2], [3, 4]]).json()) == expected
        assert np.array(send(server, as_npy(rows.numpy()), NPY).json()) == expected
        lines = send(server, "1,2\n3,4", CSV, CSV).text.splitlines()
        assert np.loadtxt(lines, delimiter=",") == expected
        assert [server.post(bad).status_code for bad in ([0, 0], [1])] == [422, 500]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_pytorch_containers_default_prediction_is_in_eval_mode(tmp_path):
    network = torch.nn.Sequential(torch.nn.Linear(2, 50), torch.nn.Dropout())
    torch.jit.script(network).save(write(tmp_path, {"code/inference.py": ""}) / "model.pt")
    with Server(tmp_path) as server:
        reply = server.post([1, 2]).json()
    assert reply == pytest.approx(network.eval()(torch.tensor([1.0, 2.0])).tolist())


def test_a_repository_on_the_hub_takes_the_folders_place(tmp_path):
    script = "def model_fn(folder): return lambda name: open(f'{folder}/{name}').read()"
    files = {"code/inference.py": script, "extra/labels.bin": "from the Hub"}
    cached = write(tmp_path / "hub/models--owner--name", {"refs/main": "a" * 40})
    write(cached / "snapshots" / ("a" * 40), files)
    environ = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    environ |= {"HF_MODEL_ID": "owner/name"}
    local = write(tmp_path / "local", files | {"extra/labels.bin": "local"})
    bare = environ | {"HF_TASK": "text-classification"}
    assert "set HF_TRUST_REMOTE_CODE=true" in refusal(env=bare)
    for arguments, env in (([local], environ), ([], bare | {"HF_TRUST_REMOTE_CODE": "true"})):
        with Server(*arguments, env=env) as server:
            assert server.post({"inputs": "extra/labels.bin"}).json() == "from the Hub"


def test_hf_task_chooses_the_default_pipeline(tiny_llama, tmp_path):
    write(tmp_path, {"code/inference.py": "def output_fn(rows, accept): return rows[0][-1]"})
    environ = {"HF_MODEL_ID": str(tiny_llama), "HF_TASK": "feature-extraction"}
    expected = transformers.pipeline("feature-extraction", str(tiny_llama))("Gulls")[0][-1]
    with Server(tmp_path, env=environ) as server:
        assert server.post({"inputs": "Gulls"}).json() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("files", "environ", "folder", "script"),
    [
        (
            {"code/inference.py": "", "code/model.py": "class Net: ..."},
            {},
            ".",
            "code/inference.py",
        ),
        ({"outer/code/inference.py": ""}, {}, "outer", "code/inference.py"),
        ({"code/inference.py": "", "code/model.py": HANDLER}, {}, "code", None),
        ({"code/inference.py": "", "model.py": HANDLER}, {}, ".", None),
        (
            {"code/inference.py": "", "code/model.py": HANDLER, "config.json": ""},
            {},
            ".",
            "code/inference.py",
        ),
        ({"inference.py": ECHO}, {}, ".", "inference.py"),
        ({"inference.py": "print('a demonstration')", "config.json": ""}, {}, ".", None),
        ({"config.json": ""}, {"SAGEMAKER_PROGRAM": "inference.py"}, ".", None),
        ({"model.py": HANDLER}, {"SAGEMAKER_PROGRAM": "model.py"}, ".", None),
        ({"code/a/__init__.py": ""}, {"SAGEMAKER_PROGRAM": "a"}, ".", "code/a/__init__.py"),
        ({"code/inference.py": ""}, {"OPTION_ENTRYPOINT": "djl_python.huggingface"}, ".", None),
        (
            {"code/inference.py": "", "model.py": HANDLER},
            {"OPTION_ENTRYPOINT": "code/inference.py"},
            ".",
            "code/inference.py",
        ),
    ],
)
def test_whose_code_serves(tmp_path, monkeypatch, files, environ, folder, script):
    monkeypatch.setenv("SAGEMAKER_PROGRAM", environ.get("SAGEMAKER_PROGRAM", ""))
    deployment = Deployment.locate(str(write(tmp_path, files)), environ)
    assert deployment.model_dir == tmp_path / folder
    assert deployment.script == (script and tmp_path / folder / script)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"config.json": ""}, "SAGEMAKER_PROGRAM=serve.py is not in"),
        ({"code/serve.py": "", "model.py": HANDLER}, "Choose by setting option.entryPoint"),
    ],
)
def test_a_program_that_would_not_run_is_refused(tmp_path, monkeypatch, files, reason):
    monkeypatch.setenv("SAGEMAKER_PROGRAM", "serve.py")
    with pytest.raises(StartupError, match=reason):
        Deployment.locate(str(write(tmp_path, files)), {})


ASYNC_SERVICE = {"OPTION_ENTRYPOINT": "djl_python.lmi_vllm.vllm_async_service"}
REFUSED = {
    "both transform_fn and input_fn": (
        {"code/inference.py": "def transform_fn(a, b, c, d): ...\ndef input_fn(a, b): ..."},
        {},
    ),
    "predict_fn has 1 parameters": ({"code/inference.py": "def predict_fn(data): ..."}, {}),
    "Of the toolkits there is only": ({"code/inference.py": "import sagemaker_inference.x"}, {}),
    "keeps /": ({"code/inference.py": ECHO, "model.py": "import djl_python"}, {}),
    "defines model_fn, which djl_python": ({"model.py": ECHO}, ASYNC_SERVICE),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_code_that_would_be_skipped_stops_start_up(tmp_path, reason):
    files, environ = REFUSED[reason]
    assert reason in refusal(write(tmp_path, files), env=environ)


def test_check_loads_the_script(tmp_path):
    write(tmp_path, {"code/inference.py": "def model_fn(model_dir): raise OSError('no weights')"})
    verdict = json.loads(run("check", tmp_path, "--json").stdout)
    assert not verdict["ok"]
    assert verdict["findings"][-1]["message"] == "OSError: no weights"


@pytest.mark.parametrize(
    ("environ", "key"), [({}, None), ({"MAX_INPUT_TOKENS": "9"}, ApiKey(("k",)))]
)
def test_api_key_is_the_scripts_unless_the_deployment_is_tgis(tmp_path, environ, key):
    deployment = Deployment.locate(str(write(tmp_path, {"code/inference.py": ECHO})), environ)
    assert find_api_key(environ | {"API_KEY": "k"}, deployment) == key
