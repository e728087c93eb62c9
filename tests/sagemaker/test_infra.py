import re
from pathlib import Path

import pytest
import yaml
from moto.cloudformation.models import cloudformation_backends
from moto.cloudformation.parsing import clean_json
from moto.core import DEFAULT_ACCOUNT_ID

from tests.support import tiny
from tests.support.aws import REPOSITORY, ROLE
from tests.support.server import run

ROOT = Path(__file__).parents[2]


def create_stack(aws, name, template, **parameters):
    formation = aws.client("cloudformation")
    formation.create_stack(
        StackName=name,
        TemplateBody=(ROOT / "infra" / template).read_text(),
        Parameters=[{"ParameterKey": k, "ParameterValue": v} for k, v in parameters.items()],
        Capabilities=["CAPABILITY_IAM"],
    )
    (stack,) = formation.describe_stacks(StackName=name)["Stacks"]
    assert stack["StackStatus"] == "CREATE_COMPLETE"
    return {output["OutputKey"]: output["OutputValue"] for output in stack["Outputs"]}


def properties_in(stack):
    """Returns a function for a resource's properties, also of the types that moto skips."""
    formation = cloudformation_backends[DEFAULT_ACCOUNT_ID]["us-east-1"]
    resources = formation.get_stack(stack).resource_map
    return lambda key: clean_json(resources._resource_json_map[key]["Properties"], resources)


def resolved(aws, template, **parameters):
    name = f"stack{len(aws.inventory())}"
    create_stack(aws, name, template, Image=REPOSITORY, Role=ROLE, ModelId="a/b", **parameters)
    return properties_in(name)


def test_the_templates_deploy_an_endpoint_that_answers(aws, cli, tiny_llama):
    made = create_stack(aws, "rollserve", "foundation.yaml")
    for path in tiny_llama.iterdir():
        aws.s3.upload_file(str(path), made["Bucket"], f"llama/{path.name}")
    with aws.hosting():
        outputs = create_stack(
            *(aws, "chat", "endpoint.yaml"),
            Image=f"{made['Repository']}:cpu",
            Role=made["Role"],
            ModelId=f"s3://{made['Bucket']}/llama",
            InstanceType="ml.c5.xlarge",
            Variables='{"OPTION_MAX_MODEL_LEN": 50}',
        )
        assert "max_model_len is 50" in cli.refuses("invoke", outputs["EndpointName"], "gull " * 60)
        printed = run(
            "invoke", outputs["EndpointName"], "Gulls", "--max-new-tokens", 5, env=aws.env
        )
    assert printed.stdout.removesuffix("\n") == tiny.Oracle(tiny_llama).text("Gulls", 5)


@pytest.mark.parametrize(
    ("parameters", "ami"),
    [
        ({"InstanceType": "ml.g4dn.xlarge"}, "al2023-ami-sagemaker-inference-gpu-4-1"),
        ({"InstanceType": "ml.p5.48xlarge"}, "al2023-ami-sagemaker-inference-gpu-4-1"),
        ({"InstanceType": "ml.g4dn.xlarge", "InferenceAmiVersion": "chosen"}, "chosen"),
        ({"InstanceType": "ml.g4dn.xlarge", "InferenceAmiVersion": ""}, None),
        ({"InstanceType": "ml.c5.xlarge"}, None),
    ],
)
def test_the_template_names_an_ami_on_gpu_instances_only(aws, parameters, ami):
    made = create_stack(
        aws, "chat", "endpoint.yaml", Image=REPOSITORY, Role=ROLE, ModelId="a/b", **parameters
    )
    name = aws.sagemaker.describe_endpoint(EndpointName=made["EndpointName"])["EndpointConfigName"]
    config = aws.sagemaker.describe_endpoint_config(EndpointConfigName=name)
    (variant,) = config["ProductionVariants"]
    assert variant.get("InferenceAmiVersion") == ami


@pytest.mark.parametrize("template", ["endpoint.yaml", "component.yaml"])
def test_the_templates_pass_on_each_option_only_if_it_is_given(aws, template):
    def options(properties):
        config = properties("Config")
        return {
            "variables": properties("Model")["PrimaryContainer"]["Environment"],
            "vpc": properties("Model").get("VpcConfig"),
            "host's vpc": config.get("VpcConfig"),
            "key": config.get("KmsKeyId"),
            "volume": config["ProductionVariants"][0].get("VolumeSizeInGB"),
            "retain": properties("Endpoint").get("RetainAllVariantProperties"),
            "metric": properties("LatencyAlarm")["MetricName"],
        }

    given = resolved(
        *(aws, template),
        Variables='{"A": "1"}',
        Subnets="subnet-a,subnet-b",
        SecurityGroups="sg-a",
        KmsKey="alias/k",
        VolumeSizeInGB="100",
        KeepInstanceCount="true",
        LatencyMetric="FirstChunkModelLatency",
    )
    vpc = {"Subnets": ["subnet-a", "subnet-b"], "SecurityGroupIds": ["sg-a"]}
    assert options(given) == {
        "variables": {"HF_MODEL_ID": "a/b", "ROLLSERVE_VARIABLES": '{"A": "1"}'},
        "vpc": vpc,
        "host's vpc": vpc if template == "component.yaml" else None,
        "key": "alias/k",
        "volume": 100,
        "retain": True,
        "metric": "FirstChunkModelLatency",
    }
    defaults = {k: v for k, v in options(resolved(aws, template)).items() if v is not None}
    assert defaults == {"variables": {"HF_MODEL_ID": "a/b"}, "metric": "ModelLatency"}


def test_a_component_asks_for_gpus_or_else_for_cores(aws):
    for parameters, expected in (
        ({"Gpus": "4"}, {"NumberOfAcceleratorDevicesRequired": 4}),
        ({"Gpus": "0"}, {"NumberOfCpuCoresRequired": 2}),
        ({"InstanceType": "ml.c6i.8xlarge", "Cpus": "8"}, {"NumberOfCpuCoresRequired": 8}),
    ):
        specification = resolved(aws, "component.yaml", **parameters)("Component")["Specification"]
        share = specification["ComputeResourceRequirements"]
        assert share == expected | {"MinMemoryRequiredInMb": 16384}


def test_the_role_may_use_a_vpc_or_a_key_only_if_asked(aws):
    def policies(stack, **parameters):
        made = create_stack(aws, stack, "foundation.yaml", RepositoryName=stack, **parameters)
        role = made["Role"].rpartition("/")[2]
        return set(aws.client("iam").list_role_policies(RoleName=role)["PolicyNames"])

    assert policies("plain") == {"serve"}
    key = "arn:aws:kms:us-east-1:123456789012:key/1234abcd"
    assert policies("more", AllowVpc="true", KmsKeyArn=key) == {"serve", "vpc", "kms"}
    vpc, kms = (properties_in("more")(f"{name}Policy")["PolicyDocument"] for name in ("Vpc", "Kms"))
    assert "ec2:CreateNetworkInterface" in vpc["Statement"][0]["Action"]
    assert "kms:Decrypt" in kms["Statement"][0]["Action"]
    assert {statement["Resource"] for statement in kms["Statement"]} == {key}


def test_the_image_and_the_compose_file_keep_up_with_the_project():
    def lines(path):
        return {line for line in (ROOT / path).read_text().splitlines() if line[0] != "#"}

    project = (ROOT / "pyproject.toml").read_text()
    pins, cuda_pins = (
        {line.partition("==")[0].replace("_", "-"): line for line in lines(f"container/{name}")}
        for name in ("requirements.txt", "requirements-cuda.txt")
    )
    needed = re.findall(r'"([\w-]+)', re.search(r"(?s)\ndependencies = \[(.*?)\n\]", project)[1])
    assert {name.replace("_", "-") for name in needed} <= pins.keys() & cuda_pins.keys()
    assert {cuda_pins["torch"], cuda_pins["vllm"]} <= lines("constraints.txt")
    assert all(pins.get(line.partition("==")[0], line) == line for line in lines("constraints.txt"))
    version = re.search(r'\nversion = "(.*)"', project)[1]
    service = yaml.safe_load((ROOT / "infra/compose.yaml").read_text())["services"]["rollserve"]
    assert f"{version}-cpu" in service["image"]
