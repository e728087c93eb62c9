"""Creates and deletes an endpoint, with the config, the model and the upload that go with it.

All three bear one name, and a tag by which `delete` knows that they are ours.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from rollserve.config.locate import is_s3
from rollserve.errors import ToolError
from rollserve.sagemaker.package import package
from rollserve.sagemaker.plan import Plan

logger = logging.getLogger(__name__)

_OURS = {"Key": "created-by", "Value": "rollserve"}
_UPLOAD = "rollserve-upload"
# Each kind as boto3's methods and arguments spell it, in the order of deletion.
_KINDS = {"endpoint": "Endpoint", "endpoint_config": "EndpointConfig", "model": "Model"}
_UNSETTLED = ("Creating", "Updating", "SystemUpdating", "RollingBack", "Deleting")


class Endpoints:
    def __init__(self, region: str | None) -> None:
        config = Config(retries={"mode": "standard", "max_attempts": 8})
        self._client = partial(boto3.Session(region_name=region).client, config=config)
        self._sagemaker = self._client("sagemaker")

    def deploy(self, plan: Plan) -> None:
        """Returns once it is in service. On any failure, Ctrl-C too, removes what it made."""
        name, tags, began = plan.name, [_OURS], time.time()
        if taken := next((kind for kind in _KINDS if self._describe(kind, name)), None):
            raise ToolError(
                f"There is already a SageMaker {_spoken(taken)} named {name}. Choose another "
                f"--name, or run: rollserve delete {name}"
            )
        with _undoing(name) as on_failure:
            uri = plan.model if is_s3(plan.model) else None
            if plan.local and plan.bucket:
                bucket = plan.bucket.removeprefix("s3://").rstrip("/")
                uri = f"s3://{bucket}/rollserve/{name}/{uuid4().hex[:8]}/model.tar.gz"
                self._upload(plan.local, uri)
                on_failure(partial(self._delete_upload, uri))
                tags = [_OURS, {"Key": _UPLOAD, "Value": uri}]
            for kind, arguments in {
                "model": {"ExecutionRoleArn": plan.role, "PrimaryContainer": plan.container(uri)},
                "endpoint_config": plan.endpoint_config(),
                "endpoint": {"EndpointConfigName": name},
            }.items():
                logger.info("Creating the %s %s", _spoken(kind), name)
                self._call("create", kind, name, Tags=tags, **arguments)
                on_failure(partial(self._delete, kind, name))
            endpoint = self._settle(name)
            if (status := endpoint.get("EndpointStatus", "gone")) != "InService":
                reason = endpoint.get("FailureReason", "SageMaker gives no reason.")
                raise ToolError(f"{name} is {status}: {reason}{self._log_tail(name, began)}")
        logger.info("%s is in service. Try: rollserve invoke %s Hello", name, name)

    def delete(self, name: str) -> None:
        """Whichever parts are there, so that it also finishes a job that was cut short."""
        found = {kind: about for kind in _KINDS if (about := self._describe(kind, name))}
        if not found:
            region = self._sagemaker.meta.region_name
            raise ToolError(f"There is no endpoint named {name} in {region}. Check --region.")
        for kind, about in found.items():
            tags = self._sagemaker.list_tags(ResourceArn=about[f"{_KINDS[kind]}Arn"])["Tags"]
            if _OURS not in tags:
                raise ToolError(
                    f"The {_spoken(kind)} {name} was not made by `rollserve deploy`, so nothing "
                    "was deleted. Delete it with the tool that made it."
                )
        *others, last = found
        for kind in others:
            self._delete(kind, name)
        for uri in (tag["Value"] for tag in tags if tag["Key"] == _UPLOAD):
            self._delete_upload(uri)
        self._delete(last, name)  # whose tag is the only record of the upload

    def _call(self, verb: str, kind: str, name: str, **arguments: Any) -> Any:
        method = getattr(self._sagemaker, f"{verb}_{kind}")
        return method(**{f"{_KINDS[kind]}Name": name}, **arguments)

    def _describe(self, kind: str, name: str) -> dict[str, Any]:
        try:
            return dict(self._call("describe", kind, name))
        except ClientError as error:
            if "Could not find" in str(error):  # its code is that of any bad argument
                return {}
            raise

    def _settle(self, name: str) -> dict[str, Any]:
        began, pause = time.monotonic(), 1
        while (about := self._describe("endpoint", name)).get("EndpointStatus") in _UNSETTLED:
            minutes, seconds = divmod(int(time.monotonic() - began), 60)
            logger.info("%s is %s (%d:%02d)", name, about["EndpointStatus"], minutes, seconds)
            time.sleep(pause := min(2 * pause, 30))
        return about

    def _delete(self, kind: str, name: str) -> None:
        if kind == "endpoint" and not self._settle(name):  # SageMaker deletes none in mid-change
            return
        logger.info("Deleting the %s %s", _spoken(kind), name)
        self._call("delete", kind, name)
        if kind == "endpoint":  # until it has gone it needs its model's role, and holds its name
            self._settle(name)

    def _upload(self, source: Path, uri: str) -> None:
        s3, location = self._client("s3"), _location(uri)
        try:
            s3.head_bucket(Bucket=location["Bucket"])  # before minutes of packing
        except ClientError as error:
            raise ToolError(f"Cannot use the bucket {location['Bucket']}: {error}") from None
        with TemporaryDirectory(prefix="rollserve-") as scratch:
            if source.is_dir():
                package(source, source := Path(scratch, "model.tar.gz"))
            logger.info("Uploading to %s", uri)
            s3.upload_file(str(source), **location)

    def _delete_upload(self, uri: str) -> None:
        logger.info("Deleting %s", uri)
        self._client("s3").delete_object(**_location(uri))

    def _log_tail(self, name: str, since: float) -> str:
        """SageMaker's own reason is mostly that a ping failed. The container's says why."""
        with suppress(BotoCoreError, ClientError, IndexError):
            logs, group = self._client("logs"), {"logGroupName": f"/aws/sagemaker/Endpoints/{name}"}
            streams = logs.describe_log_streams(**group, orderBy="LastEventTime", descending=True)
            stream = streams["logStreams"][0]["logStreamName"]
            events = logs.get_log_events(
                **group, logStreamName=stream, startTime=int(since * 1000), limit=15
            )["events"]
            if events:
                return "\nIts log ends:\n" + "\n".join(event["message"] for event in events)
        return ""


@contextmanager
def _undoing(name: str) -> Iterator[Callable[[Callable[[], None]], None]]:
    steps: list[Callable[[], None]] = []
    try:
        yield steps.append
    except BaseException:
        if steps:
            logger.warning("Undoing. If this is cut short, finish with: rollserve delete %s", name)
        try:
            for step in reversed(steps):
                step()
        except (BotoCoreError, ClientError) as error:  # which must not hide the first failure
            logger.error(
                "%s. Part of it is left, and may be billed: rollserve delete %s", error, name
            )
        raise


def _location(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


def _spoken(kind: str) -> str:
    return kind.replace("_", " ")
