import re
from unittest import mock

import pytest
from botocore.exceptions import ClientError
from moto.cloudformation.responses import CloudFormationResponse
from moto.core.responses import ActionResult

from rollserve.artifacts.s3 import bucket_and_key
from rollserve.sagemaker import uploads
from rollserve.sagemaker.resources import Resources
from tests.sagemaker.deploying import (
    CPU,
    CUDA_IMAGE,
    DEPLOY,
    IMAGE,
    NEW_IMAGE,
    UPDATE,
    ctrl_c,
    deployed,
    scale,
    tags_of,
)
from tests.support.aws import BROKEN_IMAGE, BUCKET, NO_PING, ROLE
from tests.support.server import model_folder

VPC = ("--subnet", "subnet-a", "--subnet", "subnet-b", "--security-group", "sg-a")
CAPTURE = {
    "EnableCapture": True,
    "InitialSamplingPercentage": 20,
    "DestinationS3Uri": f"s3://{BUCKET}/capture",
    "CaptureOptions": [{"CaptureMode": "Input"}],
}
LMI = {
    "Image": "763104351884.dkr.ecr.us-east-1.amazonaws.com/djl-inference:0.33.0-lmi15.0.0-cu128",
    "Environment": {"OPTION_MODEL_ID": "org/old", "OPTION_MAX_MODEL_LEN": "2048"},
}


def create_by_hand(aws, name="chat", tags=None, variants=({},), container=LMI):
    """Makes an endpoint as a team that uses LMI would have."""
    tags = [{"Key": key, "Value": value} for key, value in (tags or {}).items()]
    aws.sagemaker.create_model(
        ModelName=name, ExecutionRoleArn=ROLE, Containers=[container], EnableNetworkIsolation=True
    )
    usual = {"ModelName": name, "InstanceType": "ml.g5.xlarge", "InitialInstanceCount": 2}
    aws.sagemaker.create_endpoint_config(
        EndpointConfigName=name,
        ProductionVariants=[usual | {"VariantName": "blue"} | variant for variant in variants],
        DataCaptureConfig=CAPTURE,
    )
    aws.sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=name, Tags=tags)


def test_an_update_changes_what_answers(aws, cli, tmp_path):
    handler = """
    from djl_python import Output

    def handle(inputs):
        return None if inputs.is_empty() else Output().add({!r})
    """
    with aws.hosting():
        for command, reply in (DEPLOY, "the old model"), (UPDATE, "the new model"):
            cli.succeeds(*command, model_folder(tmp_path, handler=handler.format(reply)))
            assert cli.succeeds("invoke", "chat", "Gulls").stdout == f"{reply}\n"
    name = deployed(aws)["ModelName"]
    attempt = re.fullmatch("chat-([0-9a-f]{12})", name)[1]
    assert aws.inventory() == ["chat", name, name, f"rollserve/chat/{attempt}/model.tar.gz"]


def test_an_update_inherits_all_that_is_left_out(aws, cli, tiny_llama):
    cli.succeeds(
        *(*DEPLOY, tiny_llama, *VPC, "--kms-key", "alias/k", "--tag", "team=search"),
        *("--env", "A=1", "--env", "B=2", "--volume-size", 100, "--startup-timeout", 900),
        *("--async-output", f"s3://{BUCKET}/output"),
    )
    scale(aws, 4)
    before = deployed(aws)
    assert before["VpcConfig"] == {
        "Subnets": ["subnet-a", "subnet-b"],
        "SecurityGroupIds": ["sg-a"],
    }
    assert (before["KmsKeyId"], before["VolumeSizeInGB"]) == ("alias/k", 100)
    assert before["AsyncInferenceConfig"]["OutputConfig"]["KmsKeyId"] == "alias/k"
    upload = aws.inventory()[-1]
    assert aws.s3.head_object(Bucket=BUCKET, Key=upload)["SSEKMSKeyId"] == "alias/k"

    aws.control_plane.polls = 2
    cli.succeeds(*UPDATE, "--image", NEW_IMAGE, "--env", "C=3", "--unset", "A", "--tag", "v=2")
    after = deployed(aws)
    assert {key for key in before | after if before.get(key) != after.get(key)} == {
        *("Image", "Environment", "PrimaryContainer", "InitialInstanceCount", "ProductionVariants"),
        *("ModelName", "ModelArn", "EndpointConfigName", "EndpointConfigArn"),
    }
    assert (after["Image"], after["DesiredInstanceCount"]) == (NEW_IMAGE, 4)
    assert after["Environment"] == {
        "B": "2",
        "C": "3",
        "MODEL_LOADING_TIMEOUT": "900",
        "PREDICT_TIMEOUT": "3600",
        "SAGEMAKER_MAX_PAYLOAD_IN_MB": "1024",
    }
    for kind in "Endpoint", "EndpointConfig", "Model":
        assert tags_of(aws, after[f"{kind}Arn"]).items() >= {"team": "search", "v": "2"}.items()
    assert aws.inventory() == ["chat", after["ModelName"], after["ModelName"], upload]
    cli.succeeds("delete", "chat")
    assert aws.inventory() == []


def test_a_count_that_autoscaling_sets_during_the_upload_is_kept(aws, cli, tiny_llama):
    cli.succeeds(*DEPLOY, "org/name")
    with mock.patch.object(uploads, "upload", side_effect=lambda *_: scale(aws, 5)):
        cli.succeeds(*UPDATE, tiny_llama, "--bucket", BUCKET)
    assert deployed(aws)["DesiredInstanceCount"] == 5
    cli.succeeds(*UPDATE, "--instances", 2)
    assert deployed(aws)["DesiredInstanceCount"] == 2


def test_a_new_model_drops_the_variables_that_name_the_old_one(aws, cli):
    def variables(*arguments):
        cli.succeeds(*UPDATE, *arguments)
        found = deployed(aws)["Environment"]
        assert (found.pop("MODEL_LOADING_TIMEOUT"), found.pop("HF_TOKEN")) == ("1200", "t")
        return found

    cli.succeeds(*DEPLOY, "org/a", "--env", "HF_REVISION=v1", "--env", "HF_TOKEN=t")
    assert variables("org/a") == {"HF_MODEL_ID": "org/a", "HF_REVISION": "v1"}
    assert "would leave no model" in cli.refuses(*UPDATE, "--unset", "HF_MODEL_ID")
    variables("--env", "OPTION_MODEL_ID=org/b", "--env", "SM_VLLM_MODEL=org/b")
    replies = {"OPTION_REPLY_PROFILE": "vllm"}  # which SM_VLLM_MODEL had chosen
    assert variables(f"s3://{BUCKET}/c") == replies
    assert variables("org/d") == replies | {"HF_MODEL_ID": "org/d"}
    assert "ModelDataSource" not in deployed(aws)


def test_another_endpoints_upload_outlives_that_endpoint(aws, cli, tiny_llama):
    cli.succeeds(*DEPLOY, tiny_llama)
    staged = deployed(aws)["ModelDataUrl"]
    cli.succeeds("deploy", staged, "--name", "prod", "--role", ROLE, "--no-check", *CPU)
    cli.succeeds("delete", "chat")
    bucket, key = bucket_and_key(deployed(aws, name="prod")["ModelDataUrl"])
    assert aws.s3.head_object(Bucket=bucket, Key=key)["ContentLength"] > 0


def test_the_ami_and_the_volume_follow_the_instance_type(aws, cli):
    cli.succeeds(*DEPLOY, "org/name", "--volume-size", 100)
    cli.succeeds(*UPDATE, "--instance-type", "ml.g6e.xlarge", "--image", CUDA_IMAGE)
    assert deployed(aws)["InferenceAmiVersion"] == "al2023-ami-sagemaker-inference-gpu-4-1"
    assert "VolumeSizeInGB" not in deployed(aws)
    cli.succeeds(*UPDATE, "--instance-type", "ml.c6i.xlarge", "--image", IMAGE)
    assert "InferenceAmiVersion" not in deployed(aws)


@pytest.mark.parametrize("new_model", [True, False])
def test_a_failed_update_leaves_the_old_deployment_and_nothing_new(aws, cli, tiny_llama, new_model):
    cli.succeeds(*DEPLOY, tiny_llama)
    # An old instance, which is still logging once the new one has failed.
    aws.write_log("/aws/sagemaker/Endpoints/chat", "AllTraffic/old", ["200 OK"], seconds_ago=-60)
    before = deployed(aws)
    aws.control_plane.polls = 2
    error = cli.refuses(*UPDATE, "--image", BROKEN_IMAGE, *[tiny_llama] * new_model)
    assert f"chat was rolled back, and serves as before: {NO_PING}" in error
    assert error.endswith("Its log ends:\nError: it is broken\n")
    assert deployed(aws) == before | {"FailureReason": NO_PING}


def test_ctrl_c_reverses_an_update_that_sagemaker_goes_on_to_finish(aws, cli, tiny_llama):
    cli.succeeds(*DEPLOY, tiny_llama)
    scale(aws, 3)
    before, inventory = deployed(aws), aws.inventory()
    aws.control_plane.polls = 2
    for more in [], ["--instances", 1]:
        result = cli(*UPDATE, tiny_llama, "--image", NEW_IMAGE, *more, sleep=ctrl_c())
        assert (result.exit_code, deployed(aws), aws.inventory()) == (130, before, inventory)
        assert "rollserve delete" not in result.log


def test_what_is_in_use_survives_a_failed_undo_and_delete_finds_the_rest(aws, cli, tiny_llama):
    cli.succeeds(*DEPLOY, tiny_llama)
    aws.control_plane.polls = 2
    aws.control_plane.start = lambda _, container: container["Image"] == NEW_IMAGE
    result = cli(*UPDATE, tiny_llama, "--image", NEW_IMAGE, sleep=ctrl_c())
    assert (result.exit_code, "still runs the new deployment" in result.log) == (130, True)
    assert (deployed(aws)["Image"], len(aws.inventory())) == (NEW_IMAGE, 7)
    cli.succeeds("delete", "chat")
    assert aws.inventory() == []


def test_a_failure_to_tidy_up_does_not_undo_the_update(aws, cli):
    cli.succeeds(*DEPLOY, "org/name")
    denied = ClientError({"Error": {"Code": "AccessDeniedException"}}, "DeleteEndpointConfig")
    with mock.patch.object(Resources, "delete", side_effect=denied):
        assert "is updated and in service, but" in cli(*UPDATE, "--image", NEW_IMAGE).stderr
    assert deployed(aws)["Image"] == NEW_IMAGE


def test_a_deployment_made_during_the_upload_is_not_overwritten(aws, cli, tiny_llama):
    cli.succeeds(*DEPLOY, "org/name")
    create_by_hand(aws, "theirs", variants=[{"VariantName": "AllTraffic"}])

    def theirs(*_):
        aws.sagemaker.update_endpoint(EndpointName="chat", EndpointConfigName="theirs")

    with mock.patch.object(uploads, "upload", theirs):
        assert "Someone else has just changed chat" in cli.refuses(*DEPLOY, tiny_llama)
    assert aws.sagemaker.describe_endpoint(EndpointName="chat")["EndpointConfigName"] == "theirs"


def test_taking_over_keeps_the_settings_and_leaves_the_old_resources(aws, cli):
    create_by_hand(aws, tags={"created-by": "alice"})
    assert "add --take-over" in cli.refuses(*UPDATE, "--image", CUDA_IMAGE)
    assert "was not made by" in cli.refuses("delete", "chat")
    cli.succeeds(*UPDATE, "--image", CUDA_IMAGE, "--take-over")
    after = deployed(aws)
    assert (after["Image"], after["VariantName"], after["DesiredInstanceCount"]) == (
        *(CUDA_IMAGE, "blue", 2),
    )
    assert after["Environment"] == LMI["Environment"] | {"MODEL_LOADING_TIMEOUT": "1200"}
    assert (after["DataCaptureConfig"], after["EnableNetworkIsolation"]) == (CAPTURE, True)
    assert after["InferenceAmiVersion"] == "al2023-ami-sagemaker-inference-gpu-4-1"
    assert tags_of(aws, after["EndpointArn"])["created-by"] == "alice"

    # It is now ours, and the canary of a later update by hand is used again.
    canary = {"TrafficRoutingConfiguration": {"Type": "CANARY", "WaitIntervalInSeconds": 60}}
    policy = {"BlueGreenUpdatePolicy": canary}
    aws.sagemaker.update_endpoint(
        EndpointName="chat", EndpointConfigName="chat", DeploymentConfig=policy
    )
    cli.succeeds(*UPDATE, "--image", CUDA_IMAGE)
    assert deployed(aws)["LastDeploymentConfig"] == policy
    cli.succeeds("delete", "chat")
    assert aws.inventory() == ["chat", "chat"]  # their config and their model


def test_an_endpoint_of_an_earlier_version_is_ours(aws, cli):
    create_by_hand(aws)
    aws.s3.put_object(Bucket=BUCKET, Key="old.tar.gz", Body=b"")
    tags = {"created-by": "rollserve", "rollserve-upload": f"s3://{BUCKET}/old.tar.gz"}
    for kind in "endpoint", "endpoint-config", "model":
        aws.sagemaker.add_tags(
            ResourceArn=f"arn:aws:sagemaker:us-east-1:123456789012:{kind}/chat",
            Tags=[{"Key": key, "Value": value} for key, value in tags.items()],
        )
    cli.succeeds(*UPDATE, "org/new")
    name = deployed(aws)["ModelName"]
    assert aws.inventory() == ["chat", name, name]


def test_long_names_that_begin_alike_do_not_delete_each_other(aws, cli):
    first, second = ("a" * 62 + end for end in "12")
    for name in first, second, first, second:
        cli.succeeds(*DEPLOY, "org/name", "--name", name)
    cli.succeeds("delete", first)
    kept = deployed(aws, name=second)["ModelName"]
    assert (aws.inventory(), len(kept)) == ([second, kept, kept], 63)


def test_endpoints_that_cannot_be_updated_safely_are_refused(aws, cli):
    def refusal(name, *more):
        return cli.refuses(*UPDATE, "--name", name, "--take-over", *more)

    create_by_hand(aws, "tagged", tags={"aws:cloudformation:stack-name": "prod"})
    assert "CloudFormation stack prod" in refusal("tagged")
    create_by_hand(aws, "plain")

    def stack_of(response):  # moto looks a stack up only by its name
        assert response._get_param("PhysicalResourceId").endswith(":endpoint/plain")
        return ActionResult({"StackResources": [{"StackName": "untagged"}]})

    with mock.patch.object(CloudFormationResponse, "describe_stack_resources", stack_of):
        assert "CloudFormation stack untagged" in refusal("plain")
    assert "is a real-time endpoint" in refusal("plain", "--async-output", "s3://b/out")
    assert "serves one model" in refusal("plain", f"s3://{BUCKET}/many", "--multi-model")
    assert "cannot take inference components" in refusal("plain", "--component", "a")
    aws.client("application-autoscaling").register_scalable_target(
        ServiceNamespace="sagemaker",
        ResourceId="endpoint/plain/variant/blue",
        ScalableDimension="sagemaker:variant:DesiredInstanceCount",
    )
    assert "Deregister the scalable target" in refusal("plain", "--instance-type", "ml.g6.xlarge")
    create_by_hand(aws, "split", variants=[{}, {"VariantName": "green"}])
    assert "several variants (blue, green)" in refusal("split")
    create_by_hand(aws, "failed", container={"Image": BROKEN_IMAGE})
    assert f"failed is Failed, and so cannot be updated: {NO_PING}" in refusal("failed")
    aws.control_plane.polls = 5
    create_by_hand(aws, "busy")
    assert "busy is Creating. Try again" in refusal("busy")
    assert "Give MODEL, --image, --role, --instance-type" in refusal("mistyped")
