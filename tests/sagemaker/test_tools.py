import json
import subprocess
import sys
import tarfile
from unittest import mock

import pytest
from moto.s3.responses import S3Response
from moto.sagemaker.exceptions import ValidationError

from rollserve.sagemaker.resources import Resources
from tests.sagemaker.deploying import CPU, CUDA_IMAGE, DEPLOY, ctrl_c
from tests.support import tiny
from tests.support.aws import BUCKET, REPOSITORY, ROLE, free_port
from tests.support.server import Server, model_folder, run

CHECKED = ("deploy", "--name", "chat", "--role", ROLE, "--bucket", BUCKET, *CPU)


def test_from_a_folder_to_a_reply_and_back_to_nothing(aws, tiny_llama):
    with aws.hosting():
        deployed = run(*CHECKED, tiny_llama, "--env", "OPTION_MAX_MODEL_LEN=50", env=aws.env)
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
    aws.control_plane.polls = 3
    assert cli(*DEPLOY, tiny_llama, sleep=ctrl_c()).exit_code == 130
    assert aws.inventory() == []


@pytest.mark.parametrize("step", ["model", "endpoint_config", "endpoint"])
def test_ctrl_c_before_a_creation_is_confirmed(aws, cli, tiny_llama, step):
    call = Resources.call

    def interrupted(self, verb, kind, *arguments, **options):
        reply = call(self, verb, kind, *arguments, **options)
        if (verb, kind) == ("create", step):
            raise KeyboardInterrupt
        return reply

    with mock.patch.object(Resources, "call", interrupted):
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
    assert deployed("s3://models/m")["ModelDataSource"]["S3DataSource"]["S3Uri"] == "s3://models/m/"
    assert deployed("s3://models/many", "--multi-model")["Mode"] == "MultiModel"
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
    aws.s3.create_bucket(
        Bucket="far", CreateBucketConfiguration={"LocationConstraint": "eu-west-1"}
    )
    cuda = "gpt2", "--image", CUDA_IMAGE, "--instance-type"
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
        ([*cuda, "ml.p3.2xlarge"], "CUDA 13 dropped the GPU"),
        ([*cuda, "ml.p2.xlarge"], "CUDA 12 dropped the GPU"),
        ([*cuda, "ml.c7g.xlarge"], "PLATFORM=linux/arm64"),
        ([*cuda, "ml.g5.xlarge", "--volume-size", 100], "Leave out --volume-size"),
        ([tiny_llama, "--bucket", "far"], "it is in eu-west-1"),
        (["s3://far/model"], "Use a bucket in us-east-1"),
        (["s3://nowhere/model"], "there is no such bucket"),
        (["gpt2", "--subnet", "subnet-a"], "needs both --subnet and --security-group"),
        (["gpt2", "--subnet", "subnet-a,subnet-b"], "repeat the option"),
        (["gpt2", "--tag", "rollserve-upload=s3://b/k"], "are reserved"),
        (["gpt2", "--tag", "a=b;c"], "use letters, digits"),
        (["gpt2", "--env", "A=" + "a" * 1025], "A is longer than the 1024 bytes"),
        (["gpt2", "--env", "A=1", "--unset", "A"], "both --env and --unset"),
    ):
        failed = cli(*DEPLOY, *arguments)
        assert (failed.exit_code, reason in failed.stderr) == (1, True), failed.output
    assert not [name for name in aws.control_plane.calls if name.startswith("create")]
    assert aws.inventory() == []


def test_a_model_that_does_not_fit_is_refused_before_the_upload(aws, cli, tiny_llama, tmp_path):
    (tmp_path / "config.json").write_text((tiny_llama / "config.json").read_text())
    rows, size = 2**28, 2**35  # 32 GiB of weights, in a sparse file
    tensor = {"dtype": "BF16", "shape": [rows, 64], "data_offsets": [0, size]}
    header = json.dumps({"model.layers.0.mlp.up_proj.weight": tensor}).encode()
    with (tmp_path / "model.safetensors").open("wb") as weights:
        weights.write(len(header).to_bytes(8, "little") + header)
        weights.truncate(8 + len(header) + size)
    with mock.patch("rollserve.sagemaker.uploads.packed", side_effect=AssertionError):
        error = cli.refuses(*CHECKED, tmp_path)
    assert ("ml.c5.xlarge" in error, "give --no-check" in error) == (True, True), error
    assert not [name for name in aws.control_plane.calls if name.startswith("create")]


def test_the_fit_check_gets_what_is_inherited_and_a_components_share(aws, cli):
    gpu = "--image", CUDA_IMAGE, "--instance-type", "ml.g5.12xlarge"
    with mock.patch("rollserve.fit.require_fit") as require_fit:
        cli.succeeds(*CHECKED, "s3://models/many", "--multi-model", "--name", "many")
        cli.succeeds(*DEPLOY, "s3://models/m", "--volume-size", 90)
        cli.succeeds("deploy", "--name", "chat", "--env", "OPTION_QUANTIZE=int8")
        share = "--component", "a", "--gpus", 2, "--memory", 1024
        cli.succeeds(*CHECKED, "org/a", "--name", "shared", *gpu, *share)
    variables, region = {"MODEL_LOADING_TIMEOUT": "1200"}, "us-east-1"
    assert require_fit.call_args_list == [
        mock.call(
            *("s3://models/m/", "ml.c5.xlarge", variables | {"OPTION_QUANTIZE": "int8"}),
            gpus=None,
            cpus=None,
            memory_bytes=None,
            volume_gb=90,
            region=region,
        ),
        mock.call(
            *("org/a", "ml.g5.12xlarge", variables | {"HF_MODEL_ID": "org/a"}),
            gpus=2,
            cpus=None,
            memory_bytes=2**30,
            volume_gb=None,
            region=region,
        ),
    ]


def _forbidden(*_):
    return 403, {}, ""


def test_a_refusal_by_s3_names_the_usual_causes(aws, cli, tiny_llama):
    for operation in "head_bucket", "put_object":
        with mock.patch.object(S3Response, operation, _forbidden):
            error = cli.refuses(*DEPLOY, tiny_llama)
        assert ("kms:GenerateDataKey" in error, "requester-pays" in error) == (True, True), error
    # Only the role needs to read a model that is already on S3, and SageMaker checks that.
    unreadable = ValidationError(message="Could not access model data at s3://models/m/.")
    with (
        mock.patch.object(S3Response, "head_bucket", _forbidden),
        mock.patch.object(aws.control_plane, "create_model", side_effect=unreadable),
    ):
        error = cli.refuses(*DEPLOY, "s3://models/m")
    assert "s3://models/m/. The role needs s3:GetObject" in error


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
