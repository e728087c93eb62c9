from tests.sagemaker.deploying import (
    CUDA_IMAGE,
    DEPLOY,
    NEW_IMAGE,
    UPDATE,
    ctrl_c,
    deployed,
    tags_of,
)
from tests.support.aws import BROKEN_IMAGE, NO_PING, REPOSITORY, ROLE

SMALL = ("--component", "small", "--cpus", 2, "--memory", 2048)


def test_components_share_an_endpoint_and_are_deleted_one_by_one(aws, cli, tiny_llama):
    aws.control_plane.polls = 1
    gpu = "--image", CUDA_IMAGE, "--instance-type", "ml.g5.12xlarge"
    vpc = "--subnet", "subnet-a", "--security-group", "sg-a"
    result = cli.succeeds(*DEPLOY, tiny_llama, *gpu, *vpc, "--component", "a", "--memory", 8192)
    assert "rollserve invoke chat Hello --component a" in result.log
    host = deployed(aws)
    assert (host["EndpointConfigName"], host["ExecutionRoleArn"]) == ("chat", ROLE)
    assert host["VpcConfig"] == {"Subnets": ["subnet-a"], "SecurityGroupIds": ["sg-a"]}
    assert host["ManagedInstanceScaling"] == {
        "Status": "ENABLED",
        "MinInstanceCount": 1,
        "MaxInstanceCount": 2,
    }
    assert deployed(aws, "a")["ComputeResourceRequirements"] == {
        "NumberOfAcceleratorDevicesRequired": 1,
        "MinMemoryRequiredInMb": 8192,
    }

    cli.succeeds(
        *(*UPDATE, "org/b", "--component", "b", "--image", f"{REPOSITORY}:1-cu124"),
        *("--gpus", 2, "--memory", 4096, "--copies", 3, "--tag", "team=b"),
    )
    assert deployed(aws) == host  # and so its driver, though b would run on an older one
    second = deployed(aws, "b")
    assert second["ComputeResourceRequirements"]["NumberOfAcceleratorDevicesRequired"] == 2
    assert (second["CurrentCopyCount"], second["Environment"]["HF_MODEL_ID"]) == (3, "org/b")
    model = aws.sagemaker.describe_model(ModelName=second["ModelName"])
    assert (model["VpcConfig"], model["ExecutionRoleArn"]) == (host["VpcConfig"], ROLE)
    assert tags_of(aws, second["InferenceComponentArn"])["team"] == "b"
    assert "team" not in tags_of(aws, host["EndpointArn"])

    cli.succeeds("delete", "chat", "--component", "a")
    assert aws.inventory() == ["chat", "chat", second["ModelName"], "b"]
    assert "has no component named a" in cli.refuses("delete", "chat", "--component", "a")
    assert "has no component named b" in cli.refuses("delete", "other", "--component", "b")
    cli.succeeds("delete", "chat")
    assert aws.inventory() == []


def test_a_component_is_updated_a_few_copies_at_a_time(aws, cli):
    cli.succeeds(*DEPLOY, "org/name", *SMALL, "--copies", 4, "--env", "A=1")
    cli.succeeds(*UPDATE, "--component", "small", "--image", NEW_IMAGE, "--memory", 4096)
    after = deployed(aws, "small")
    assert (after["Image"], after["CurrentCopyCount"], after["Environment"]["A"]) == (
        *(NEW_IMAGE, 4, "1"),
    )
    assert after["ComputeResourceRequirements"] == {
        "NumberOfCpuCoresRequired": 2,
        "MinMemoryRequiredInMb": 4096,
    }
    batch = after["LastDeploymentConfig"]["RollingUpdatePolicy"]["MaximumBatchSize"]
    assert batch == {"Type": "CAPACITY_PERCENT", "Value": 25}
    assert aws.inventory() == ["chat", "chat", after["ModelName"], "small"]

    cli.succeeds(*UPDATE, "--component", "small", "--copies", 6, "--instances", 3)
    after = deployed(aws, "small")
    assert (after["CurrentCopyCount"], after["CurrentInstanceCount"]) == (6, 3)
    assert after["ManagedInstanceScaling"]["MaxInstanceCount"] == 4
    assert aws.inventory() == ["chat", after["ModelName"], after["ModelName"], "small"]


def test_a_failed_or_interrupted_component_leaves_all_as_it_was(aws, cli):
    aws.control_plane.polls = 2
    error = cli.refuses(*DEPLOY, "org/name", *SMALL, "--image", BROKEN_IMAGE)
    assert f"small is Failed: {NO_PING}\nIts log ends:\nError: it is broken" in error

    cli.succeeds(*DEPLOY, "org/name", *SMALL, "--copies", 2)
    before, inventory = deployed(aws, "small"), aws.inventory()
    assert "other is Failed" in cli.refuses(
        *DEPLOY, "org/name", *SMALL, "--component", "other", "--image", BROKEN_IMAGE
    )
    assert "small was rolled back" in cli.refuses(
        *UPDATE, *SMALL, "--image", BROKEN_IMAGE, "--instances", 2
    )
    result = cli(*UPDATE, *SMALL, "--image", NEW_IMAGE, "--copies", 5, sleep=ctrl_c())
    assert (result.exit_code, aws.inventory()) == (130, inventory)
    after = deployed(aws, "small")
    assert after == before | {"LastDeploymentConfig": after["LastDeploymentConfig"]}


def test_mistakes_with_components(aws, cli):
    new = *DEPLOY, "org/name", "--component", "small"
    assert "needs --memory" in cli.refuses(*new, "--cpus", 1)
    assert "needs --cpus" in cli.refuses(*new, "--memory", 1024)
    assert "has no GPU" in cli.refuses(*new, "--memory", 1024, "--gpus", 1)
    assert "neither asynchronous" in cli.refuses(*new, "--async-output", "s3://b/out")
    assert "Add --component" in cli.refuses(*DEPLOY, "org/name", "--copies", 2)
    cli.succeeds(*new, *SMALL)
    assert "Say which, with --component" in cli.refuses(*UPDATE, "org/other")
    assert "is on the endpoint chat" in cli.refuses(*new, "--name", "other")
    assert "share its VPC" in cli.refuses(*new, "--subnet", "subnet-a", "--security-group", "sg-a")

    aws.sagemaker.create_inference_component(
        InferenceComponentName="lora",
        EndpointName="chat",
        VariantName="AllTraffic",
        Specification={"BaseInferenceComponentName": "small"},
    )
    assert "add --take-over" in cli.refuses(*UPDATE, "--component", "lora")
    assert "is an adapter" in cli.refuses(*UPDATE, "--component", "lora", "--take-over")
    for which in [], ["--component", "lora"]:
        assert "component lora was not made by" in cli.refuses("delete", "chat", *which)
