"""Each notebook from top to bottom, in a kernel that has the real SageMaker SDK."""

import json
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from rollserve.artifacts.fetch import fetch_model
from rollserve.config.settings import Settings
from tests.support import falcon, tiny
from tests.support.aws import BUCKET, REPOSITORY, ROLE, free_port
from tests.support.server import PATIENCE

ROOT = Path(__file__).parents[2]
NO_TELEMETRY = {
    "SchemaVersion": "1.0",
    "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}},
}


@pytest.fixture
def execute(aws, tmp_path, monkeypatch):
    (tmp_path / "sdk.yaml").write_text(json.dumps(NO_TELEMETRY))
    variables = aws.env | {
        "SAGEMAKER_USER_CONFIG_OVERRIDE": tmp_path / "sdk.yaml",
        "JUPYTER_PATH": tmp_path,
        "IPYTHONDIR": tmp_path,
        "HF_HUB_OFFLINE": 1,
        "HF_HUB_CACHE": tmp_path / "hub",
        "IMAGE": f"{REPOSITORY}:0.1.0-cu130",
        "ROLE": ROLE,
        "BUCKET": BUCKET,
        "INSTANCE_TYPE": "ml.g5.2xlarge",
        "PORT": free_port(),
    }

    def execute(notebook, sdk=3, **more):
        """Gives what each cell of code printed."""
        for name, value in (variables | more).items():
            monkeypatch.setenv(name, str(value))
        python = str(ROOT / f".venv-sdk{sdk}/bin/python")
        (kernel := tmp_path / "kernels/sdk").mkdir(parents=True)
        argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        (kernel / "kernel.json").write_text(
            json.dumps({"argv": argv, "display_name": "sdk", "language": "python"})
        )
        with aws.hosting():
            NotebookClient(notebook, kernel_name="sdk", timeout=PATIENCE).execute(cwd=tmp_path)
        cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
        return [
            "".join(out.text for out in cell.outputs if out.get("name") == "stdout")
            for cell in cells
        ]

    return execute


def read(name):
    return nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)


def test_local(execute, tiny_llama):
    printed, oracle = (
        execute(notebook := read("1-local"), MODEL=tiny_llama),
        tiny.Oracle(tiny_llama),
    )
    assert oracle.text("The capital of France is", 2) + "\n" in printed
    assert oracle.text("Once upon a time", 60) in printed
    assert any(
        "image/png" in out.get("data", ()) for c in notebook.cells for out in c.get("outputs", ())
    )


def test_images(execute):
    folder = fetch_model(Settings(model_id="HuggingFaceTB/SmolVLM-256M-Instruct"), ROOT)
    assert "a tie" in "".join(execute(notebook := read("4-images"), MODEL=folder)).lower()
    assert "image/png" in notebook.cells[5].outputs[0].data


def test_falcon(execute, aws, tmp_path):
    expected = tiny.Oracle(falcon.cache_falcon(tmp_path / "hub")).text(
        "A falcon differs from a hawk in", 40
    )
    printed = execute(read("2-deploy-falcon"))
    assert (tmp_path / "falcon_src/serving.properties").read_text() == falcon.PROPERTIES
    assert expected + "\n" in printed
    assert expected in printed
    assert aws.inventory() == []


def test_falcon_by_version_2_of_the_sdk(execute, aws, tmp_path):
    expected = tiny.Oracle(falcon.cache_falcon(tmp_path / "hub")).text(
        "A falcon differs from a hawk in", 30
    )
    notebook = read("2-deploy-falcon")
    setting_up, packaging = [cell for cell in notebook.cells if cell.cell_type == "code"][:2]
    setting_up.source = re.sub("from (sagemaker|rollserve).*", "", setting_up.source)
    lines = re.search("(?s)```python(.*?)```", "".join(cell.source for cell in notebook.cells))[1]
    notebook.cells = [setting_up, packaging, nbformat.v4.new_code_cell(lines)]
    assert json.loads(execute(notebook, sdk=2)[-1].splitlines()[-1].lstrip("-!")) == {
        "generated_text": expected
    }
    assert [name for name in aws.inventory() if not name.endswith(".tar.gz")] == []


def test_own_handler(execute, aws, tiny_llama):
    prompt = "Answer in one sentence.\nQuestion: Why is the sky blue?\nAnswer:"
    expected = tiny.Oracle(tiny_llama).text(prompt, 40).partition("\n")[0].strip()
    assert expected
    assert json.dumps({"answer": expected}) + "\n" in execute(
        read("3-own-handler"), MODEL=tiny_llama
    )
    assert aws.inventory() == []


@pytest.mark.parametrize("endpoint", ["", "lmi"])
def test_replay(execute, aws, tiny_llama, tmp_path, endpoint):
    sample = ROOT / "notebooks/5-replay.jsonl"
    if endpoint:  # moto captures nothing, so the sample is put where SageMaker would put it
        container = {"Image": REPOSITORY, "Environment": {"HF_MODEL_ID": str(tiny_llama)}}
        aws.sagemaker.create_model(
            ModelName="lmi", ExecutionRoleArn=ROLE, PrimaryContainer=container
        )
        variant = {"VariantName": "AllTraffic", "ModelName": "lmi", "InitialInstanceCount": 1}
        aws.sagemaker.create_endpoint_config(
            EndpointConfigName="lmi", ProductionVariants=[variant | {"InstanceType": "ml.m5.large"}]
        )
        aws.sagemaker.create_endpoint(EndpointName="lmi", EndpointConfigName="lmi")
        aws.s3.upload_file(str(sample), BUCKET, "capture/lmi/AllTraffic/2026/01/31/12/a.jsonl")
    else:
        shutil.copy(sample, tmp_path)
    folder = fetch_model(Settings(model_id="HuggingFaceTB/SmolLM2-135M-Instruct"), ROOT)
    *_, before, after = execute(read("5-replay"), MODEL=folder, ENDPOINT=endpoint)
    assert "Set this, and replay again:\n  option.reply_profile=dynamic\n" in before
    assert "8 compared in full" in after
    verdict = "No differences. 1 call could be compared by shape only."
    assert after.endswith(f"{verdict}\n\nExit status: 0\n")
    if endpoint:
        name = aws.sagemaker.describe_endpoint(EndpointName="lmi")["EndpointConfigName"]
        config = aws.sagemaker.describe_endpoint_config(EndpointConfigName=name)
        assert config["DataCaptureConfig"]["DestinationS3Uri"] == f"s3://{BUCKET}/capture"
