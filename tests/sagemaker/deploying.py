"""Runs the real command line against moto, and reads back what it deployed."""

import os
import time
from functools import cache
from unittest import mock

import boto3
from typer.testing import CliRunner

from rollserve.cli import app
from tests.support.aws import BUCKET, REPOSITORY, ROLE

IMAGE, NEW_IMAGE, CUDA_IMAGE = (f"{REPOSITORY}:{t}" for t in ("0.1.0-cpu", "0.2.0-cpu", "1-cu130"))
CPU = ("--image", IMAGE, "--instance-type", "ml.c5.xlarge")
UPDATE = ("deploy", "--name", "chat", "--no-check")
DEPLOY = (*UPDATE, "--role", ROLE, "--bucket", BUCKET, *CPU)
_session = cache(boto3.Session)  # each new one would parse the services' models again


class Cli:
    """Runs commands in this process, for speed, and without their pauses."""

    def __init__(self, aws, caplog):
        self._aws, self._caplog = aws, caplog
        caplog.set_level("INFO", "rollserve")

    def __call__(self, *arguments, sleep=None):
        """`sleep` is the side effect of each pause, such as a KeyboardInterrupt."""
        self._caplog.clear()
        clock = mock.Mock(wraps=time, sleep=mock.Mock(side_effect=sleep))
        with (
            mock.patch("signal.signal"),
            mock.patch.dict(os.environ, self._aws.env),
            mock.patch("rollserve.sagemaker.resources.boto3", Session=_session),
            mock.patch("rollserve.sagemaker.resources.time", clock),
            mock.patch("rollserve.sagemaker.cloudwatch.time", clock),
        ):
            result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        result.log = self._caplog.text
        return result

    def succeeds(self, *arguments):
        result = self(*arguments)
        assert result.exit_code == 0, result.output
        return result

    def refuses(self, *arguments):
        """Returns the error message of a command that must fail, and leave all as it was."""
        before = self._aws.inventory()
        result = self(*arguments)
        assert (result.exit_code, self._aws.inventory()) == (1, before), result.output
        return result.stderr


def ctrl_c():
    """The side effects for pauses of which the first is interrupted."""
    return [KeyboardInterrupt, *[None] * 20]


def tags_of(aws, arn):
    return {tag["Key"]: tag["Value"] for tag in aws.sagemaker.list_tags(ResourceArn=arn)["Tags"]}


def deployed(aws, component=None, name="chat"):
    """The fields of the endpoint, its config, its variant and its model, in one dict."""
    endpoint = aws.sagemaker.describe_endpoint(EndpointName=name)
    config = aws.sagemaker.describe_endpoint_config(
        EndpointConfigName=endpoint["EndpointConfigName"]
    )
    fields = endpoint | config | endpoint["ProductionVariants"][0] | config["ProductionVariants"][0]
    if component:
        about = aws.sagemaker.describe_inference_component(InferenceComponentName=component)
        fields |= about | about["Specification"] | about["RuntimeConfig"]
    if "ModelName" in fields:
        model = aws.sagemaker.describe_model(ModelName=fields["ModelName"])
        fields |= model | model["PrimaryContainer"]
    return {k: v for k, v in fields.items() if k != "ResponseMetadata" and not k.endswith("Time")}


def scale(aws, count):
    """Sets the instance count, as autoscaling does."""
    variant = {"VariantName": deployed(aws)["VariantName"], "DesiredInstanceCount": count}
    aws.sagemaker.update_endpoint_weights_and_capacities(
        EndpointName="chat", DesiredWeightsAndCapacities=[variant]
    )
