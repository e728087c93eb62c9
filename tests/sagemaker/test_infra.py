import re
from pathlib import Path

import pytest
import yaml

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


def test_the_templates_deploy_an_endpoint_that_answers(aws, tiny_llama):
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
        )
        printed = run(
            "invoke", outputs["EndpointName"], "Gulls", "--max-new-tokens", 5, env=aws.env
        )
    assert printed.stdout.removesuffix("\n") == tiny.Oracle(tiny_llama).text("Gulls", 5)


@pytest.mark.parametrize(
    ("parameters", "ami"),
    [
        ({"InstanceType": "ml.g4dn.xlarge"}, "al2023-ami-sagemaker-inference-gpu-4-1"),
        ({"InstanceType": "ml.p3.2xlarge"}, "al2023-ami-sagemaker-inference-gpu-4-1"),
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
