import subprocess
import sys
import tarfile
from unittest import mock

import pytest
from moto.sagemaker.models import SageMakerModelBackend
from typer.testing import CliRunner

from rollserve.cli import app
from rollserve.sagemaker.endpoints import Endpoints
from tests.support import tiny
from tests.support.aws import BUCKET, REPOSITORY, ROLE, free_port
from tests.support.server import Server, model_folder, run

CPU = ("--image", f"{REPOSITORY}:0.1.0-cpu", "--instance-type", "ml.c5.xlarge")
DEPLOY = ("deploy", "--name", "chat", "--role", ROLE, "--bucket", BUCKET, *CPU)


@pytest.fixture
def cli(aws):
    """In this process, for speed."""
    with mock.patch("signal.signal"), mock.patch("rollserve.sagemaker.endpoints.time.sleep"):
        yield lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), env=aws.env)


def test_from_a_folder_to_a_reply_and_back_to_nothing(aws, tiny_llama):
    with aws.hosting():
        deployed = run(*DEPLOY, tiny_llama, "--env", "OPTION_MAX_MODEL_LEN=50", env=aws.env)
        assert (deployed.returncode, deployed.stdout) == (0, "chat\n"), deployed.stderr
        expected = tiny.Oracle(tiny_llama).text("Gulls", 9)
        for target in "chat", f"127.0.0.1:{aws.port}/invocations":
            printed = run("invoke", target, "Gulls", "--max-new-tokens", 9, env=aws.env)
            assert printed.stdout.removesuffix("\n") == expected
        refused = run("invoke", "chat", "gull " * 60, env=aws.env)
        assert (refused.returncode, "max_model_len is 50" in refused.stderr) == (1, True)
    assert len(aws.inventory()) == 4
    assert run("delete", "chat", env=aws.env).returncode == 0
    assert aws.inventory() == []


def test_a_failed_endpoint_says_why_and_leaves_nothing(aws, cli, tmp_path):
    with aws.hosting():
        failed = cli(*DEPLOY, model_folder(tmp_path, handler="import nothing_at_all"))
    assert failed.exit_code == 1
    assert "did not pass the ping health check" in failed.stderr
    assert "No module named 'nothing_at_all'" in failed.stderr
    assert aws.inventory() == []


def test_a_refusal_halfway_leaves_nothing(aws, cli, tiny_llama):
    failed = cli(*DEPLOY, tiny_llama, "--instance-type", "ml.none.large")
    assert (failed.exit_code, "ml.none.large" in failed.stderr) == (1, True)
    assert aws.inventory() == []


def test_ctrl_c_waits_until_the_endpoint_can_be_deleted(aws, cli, tiny_llama):
    describe, statuses = SageMakerModelBackend.describe_endpoint, ["Creating"] * 3

    def slowly(backend, name):
        return describe(backend, name) | {
            "EndpointStatus": statuses.pop() if statuses else "InService"
        }

    with (
        mock.patch.object(SageMakerModelBackend, "describe_endpoint", slowly),
        mock.patch(
            "rollserve.sagemaker.endpoints.time.sleep", side_effect=[KeyboardInterrupt, 0, 0]
        ),
    ):
        assert cli(*DEPLOY, tiny_llama).exit_code == 130
    assert (statuses, aws.inventory()) == ([], [])


@pytest.mark.parametrize("step", ["model", "endpoint_config", "endpoint"])
def test_ctrl_c_before_a_creation_is_confirmed(aws, cli, tiny_llama, step):
    call = Endpoints._call

    def interrupted(self, verb, kind, *arguments, **options):
        reply = call(self, verb, kind, *arguments, **options)
        if (verb, kind) == ("create", step):
            raise KeyboardInterrupt
        return reply

    with mock.patch.object(Endpoints, "_call", interrupted):
        assert cli(*DEPLOY, tiny_llama).exit_code == 130
    assert aws.inventory() == []


def test_what_is_not_ours_is_never_replaced_or_deleted(aws, cli, tiny_llama):
    aws.sagemaker.create_model(ModelName="chat", ExecutionRoleArn=ROLE, PrimaryContainer={})
    assert "already a SageMaker model" in cli(*DEPLOY, tiny_llama).stderr
    assert "was not made by" in cli("delete", "chat").stderr
    assert "no endpoint named other" in cli("delete", "other").stderr
    assert aws.inventory() == ["chat"]


def test_each_source_and_kind_of_endpoint(aws, cli):
    def deployed(*arguments):
        result = cli(*DEPLOY, *arguments)
        assert result.exit_code == 0, result.output
        container = aws.sagemaker.describe_model(ModelName="chat")["PrimaryContainer"]
        config = aws.sagemaker.describe_endpoint_config(EndpointConfigName="chat")
        assert cli("delete", "chat").exit_code == 0
        return container | config | config["ProductionVariants"][0]

    aws.s3.put_object(Bucket=BUCKET, Key="m.tar.gz", Body=b"")
    assert deployed(f"s3://{BUCKET}/m.tar.gz")["ModelDataUrl"] == f"s3://{BUCKET}/m.tar.gz"
    assert aws.inventory() == ["m.tar.gz"]  # which we did not upload
    assert deployed("s3://b/m")["ModelDataSource"]["S3DataSource"]["S3Uri"] == "s3://b/m/"
    assert deployed("s3://b/many", "--multi-model")["Mode"] == "MultiModel"
    made = deployed("org/name", "--async-output", "s3://b/output", "--startup-timeout", 900)
    assert made["Environment"]["HF_MODEL_ID"] == "org/name"
    assert made["Environment"]["SAGEMAKER_MAX_PAYLOAD_IN_MB"] == "1024"
    assert made["AsyncInferenceConfig"]["OutputConfig"]["S3OutputPath"] == "s3://b/output"
    assert made["ContainerStartupHealthCheckTimeoutInSeconds"] == 900
    assert "InferenceAmiVersion" not in made
    for tag, ami in ("1-cu118", "gpu-2"), ("1-cu124", "3-1"), ("1-cu128", "4-1"), ("latest", "4-1"):
        gpu = "--image", f"{REPOSITORY}:{tag}", "--instance-type", "ml.g4dn.xlarge"
        assert deployed("org/name", *gpu)["InferenceAmiVersion"].endswith(ami)


def test_mistakes_are_found_before_anything_is_made(aws, cli, tiny_llama, tmp_path):
    (tmp_path / "junk.tar.gz").write_text("junk")
    (tmp_path / "requirements.txt").touch()
    (tmp_path / "code").mkdir()
    with tarfile.open(tmp_path / "typo.tgz", "w:gz") as archive:
        archive.add(model_folder(tmp_path / "code", "option.dtype=fp12"), "code")
    for arguments, reason in (
        ([tmp_path / "junk.tar.gz"], "not a whole tar archive"),
        ([tmp_path / "typo.tgz"], "option.dtype='fp12'"),
        ([tmp_path], "would not be installed"),
        (["s3://b/m.tar"], "is not a .tar.gz"),
        (["gpt2", "--image", "rollserve:0.1.0-cpu"], "is in no registry"),
        (["gpt2", "--instance-type", "ml.c7g.xlarge"], "PLATFORM=linux/arm64"),
        (["./missing"], "does not exist"),
        ([tiny_llama / "config.json"], "is not a .tar.gz"),
        ([tiny_llama, "--bucket", "nowhere"], "Cannot use the bucket"),
        ([tiny_llama, "--multi-model"], "takes the s3:// prefix"),
        (["gpt2", "--name", "my_model"], "letters, digits and inner hyphens"),
        (["gpt2", "--role", "serve"], "give its ARN"),
        (["gpt2", "--env", "OPTION_DTYPE=fp12"], "option.dtype='fp12'"),
        (["gpt2", "--instance-type", "ml.g5.xlarge"], "would leave the GPU"),
    ):
        failed = cli(*DEPLOY, *arguments)
        assert (failed.exit_code, reason in failed.stderr) == (1, True), failed.output
    assert aws.inventory() == []


def test_a_package_has_the_files_at_its_root_and_no_secrets(tiny_llama, tmp_path):
    folder = tmp_path / "model"
    (folder / "lib/__pycache__").mkdir(parents=True)
    for name in ".env", "lib/helper.py", "lib/__pycache__/helper.pyc":
        (folder / name).touch()
    (folder / "config.json").symlink_to(tiny_llama / "config.json")
    for name in "earlier.tar.gz", "model.tar.gz":
        assert run("package", ".", "-o", name, cwd=folder).stdout == f"{name}\n"
    with tarfile.open(folder / "model.tar.gz") as archive:
        assert [(m.name, m.isfile()) for m in archive] == [
            ("config.json", True),
            ("lib/helper.py", True),
        ]
    before = (folder / "model.tar.gz").read_bytes()
    assert (
        "option.dtype='fp12'"
        in run("package", model_folder(folder, "option.dtype=fp12"), cwd=folder).stderr
    )
    assert (folder / "model.tar.gz").read_bytes() == before


def test_invoke_prints_a_handlers_own_reply_and_explains_silence(tmp_path):
    handler = """
    from djl_python import Output

    def handle(inputs):
        return None if inputs.is_empty() else Output().add(inputs.get_as_bytes())
    """
    with Server(model_folder(tmp_path, handler=handler)) as server:
        for body in '{"answer": "é"}', "plain\n\nwords", "1\nand more", "{not JSON}":
            assert run("invoke", server.url, "--body", "-", input=body).stdout == body + "\n"
    assert "Nothing answers" in run("invoke", f"http://127.0.0.1:{free_port()}", "Hello").stderr


def test_help_and_the_stream_helper_import_nothing_heavy():
    code = "import sys, rollserve.cli, rollserve.sagemaker; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "transformers", "boto3", "fastapi", "pydantic"}.isdisjoint(loaded)
