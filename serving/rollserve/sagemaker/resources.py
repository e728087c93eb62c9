"""Describes, tags, waits for and deletes SageMaker's resources, by kind and name."""

import logging
import time
from functools import partial
from typing import Any, Literal

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

from rollserve.errors import ToolError

logger = logging.getLogger(__name__)

Kind = Literal["endpoint", "endpoint_config", "model", "inference_component"]
Json = dict[str, Any]

# The tags by which `deploy` and `delete` recognise their own work.
CREATED_BY_TAG = "created-by"
OUR_TAGS = "rollserve-"
ENDPOINT_TAG, COMPONENT_TAG = f"{OUR_TAGS}endpoint", f"{OUR_TAGS}component"
ATTEMPT_TAG, UPLOAD_TAG = f"{OUR_TAGS}attempt", f"{OUR_TAGS}upload"

IN_TRANSITION = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


class Resources:
    """SageMaker's control plane in one region."""

    def __init__(self, region: str | None) -> None:
        config = Config(retries={"mode": "standard", "max_attempts": 8})
        self.client = partial(boto3.Session(region_name=region).client, config=config)
        self.sagemaker = self.client("sagemaker")
        self.region: str = self.sagemaker.meta.region_name

    def call(self, verb: str, kind: Kind, name: str, **arguments: Any) -> Json:
        method = getattr(self.sagemaker, f"{verb}_{kind}")
        return dict(method(**{f"{_api_name(kind)}Name": name}, **arguments))

    def describe(self, kind: Kind, name: str | None) -> Json:
        """Returns SageMaker's description of the resource, or {} if it does not exist."""
        try:
            return self.call("describe", kind, name) if name else {}
        except ClientError as error:
            if "could not find" in str(error).lower():  # the code is that of any bad argument
                return {}
            raise

    def arguments_of(self, kind: Kind, about: Json) -> Json:
        """Returns the arguments that would create a described resource again, but for its name."""
        operation = self.sagemaker.meta.service_model.operation_model(f"Create{_api_name(kind)}")
        names = operation.input_shape.members.keys() - {f"{_api_name(kind)}Name"}
        return {name: value for name, value in about.items() if name in names and value}

    def names(self, kind: Kind, **filters: str) -> list[str]:
        pages = self.sagemaker.get_paginator(f"list_{kind}s").paginate(**filters)
        key = _api_name(kind)
        return [item[f"{key}Name"] for page in pages for item in page[f"{key}s"]]

    def components(self, endpoint: str) -> list[str]:
        return sorted(self.names("inference_component", EndpointNameEquals=endpoint))

    def tags(self, kind: Kind, about: Json) -> dict[str, str]:
        if not about:
            return {}
        pages = self.sagemaker.get_paginator("list_tags").paginate(ResourceArn=arn_of(kind, about))
        return {tag["Key"]: tag["Value"] for page in pages for tag in page["Tags"]}

    def add_tags(self, kind: Kind, about: Json, tags: dict[str, str]) -> None:
        self.sagemaker.add_tags(ResourceArn=arn_of(kind, about), Tags=tag_list(tags))

    def is_ours(self, kind: Kind, about: Json, endpoint: str) -> bool:
        """Whether `deploy` made the resource for that endpoint, or took it over."""
        tags = self.tags(kind, about)
        if ENDPOINT_TAG in tags:
            return tags[ENDPOINT_TAG] == endpoint
        # Earlier versions set only this tag, and gave every resource the endpoint's name.
        return tags.get(CREATED_BY_TAG) == "rollserve" and name_of(kind, about) == endpoint

    def wait(self, kind: Kind, name: str) -> Json:
        """Polls a resource until it stops changing. Returns its description, or {} if gone."""
        began = time.monotonic()
        pause = 1
        while (status := status_of(about := self.describe(kind, name))) in IN_TRANSITION:
            minutes, seconds = divmod(int(time.monotonic() - began), 60)
            logger.info("%s is %s (%d:%02d)", name, status, minutes, seconds)
            pause = min(2 * pause, 30)
            time.sleep(pause)
        return about

    def delete(self, kind: Kind, name: str) -> None:
        """Deletes a resource if it exists, and returns once it has gone."""
        if not self.wait(kind, name):  # SageMaker refuses to delete one that is changing
            return
        logger.info("Deleting the %s %s", display_name(kind), name)
        self.call("delete", kind, name)
        # Until it has gone, an endpoint or a component needs its model's role, and holds its name.
        if kind in ("endpoint", "inference_component") and (about := self.wait(kind, name)):
            raise ToolError(f"{name} was not deleted: {failure_of(about)}")

    def no_such_endpoint(self, name: str) -> ToolError:
        return ToolError(f"There is no endpoint named {name} in {self.region}. Check --region.")


def name_of(kind: Kind, about: Json) -> str:
    return str(about[f"{_api_name(kind)}Name"])


def arn_of(kind: Kind, about: Json) -> str:
    return str(about[f"{_api_name(kind)}Arn"])


def status_of(about: Json) -> str:
    return str(about.get("EndpointStatus") or about.get("InferenceComponentStatus") or "gone")


def failure_of(about: Json) -> str:
    return str(about.get("FailureReason") or "SageMaker gives no reason.")


def container_of(model: Json) -> Json:
    """Returns a model's first container, which SageMaker keeps under either of two keys."""
    return dict(model.get("PrimaryContainer") or next(iter(model.get("Containers", ())), {}))


def model_data_of(container: Json) -> str | None:
    """Returns the S3 URI that SageMaker copies to /opt/ml/model, if there is one."""
    source = container.get("ModelDataSource", {}).get("S3DataSource", {})
    uri: str | None = container.get("ModelDataUrl") or source.get("S3Uri")
    return uri


def tag_list(tags: dict[str, str]) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def name_prefix(endpoint: str) -> str:
    """Returns how `{name}-{attempt}` begins. It leaves 12 of a name's 63 characters."""
    return endpoint[:50].rstrip("-")


def display_name(kind: Kind) -> str:
    return kind.replace("_", " ")


def _api_name(kind: Kind) -> str:
    return kind.title().replace("_", "")
