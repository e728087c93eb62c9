"""Checks the buckets that a deployment reads from, and uploads and deletes a model's archive."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from boto3.exceptions import S3UploadFailedError
from botocore.exceptions import ClientError

from rollserve.artifacts.locate import stage
from rollserve.artifacts.s3 import bucket_and_key
from rollserve.artifacts.scratch import Scratch
from rollserve.errors import ToolError
from rollserve.sagemaker.package import check_folder, package
from rollserve.sagemaker.resources import Resources

logger = logging.getLogger(__name__)

_TO_WRITE = (
    "You need s3:ListBucket and s3:PutObject on it, and kms:GenerateDataKey and kms:Decrypt on "
    "any key that encrypts it. A requester-pays bucket does not work."
)
_TO_READ = (
    "The role needs s3:GetObject and s3:ListBucket on the model, and kms:Decrypt on any key that "
    "encrypts it. If the bucket is requester-pays, copy the model to one of your own."
)


def check_bucket(resources: Resources, uri: str, *, to_write: bool) -> None:
    """Raises ToolError if SageMaker could not take a model from the URI's bucket."""
    bucket, _ = bucket_and_key(uri)
    try:
        reply = resources.client("s3").head_bucket(Bucket=bucket)["ResponseMetadata"]
    except ClientError as error:
        reply = error.response["ResponseMetadata"]
    status = reply["HTTPStatusCode"]
    region = reply["HTTPHeaders"].get("x-amz-bucket-region", resources.region)  # a 403 has it too
    if region != resources.region:
        cause = (
            f"it is in {region}, and SageMaker reads models only from the endpoint's region. Use "
            f"a bucket in {resources.region}, or --region {region}."
        )
    elif status == 404:
        cause = "there is no such bucket. Check its name."
    elif status == 403 and to_write:
        cause = f"access is denied. {_TO_WRITE}"
    elif status >= 400 and to_write:
        cause = f"S3 answers {status}. Check your credentials, and try again."
    else:
        if status == 403:  # it is the role that reads the model, and it may have more rights
            logger.warning("You may not read the bucket %s. %s", bucket, _TO_READ)
        return
    raise ToolError(f"Cannot use the bucket {bucket}: {cause}")


def advice_on_access(failure: str) -> str:
    """Returns advice to append if SageMaker could not read the model from S3, and else ""."""
    about_s3 = re.search(r"(could not access|failed to download) model data", failure, re.I)
    return f" {_TO_READ}" if about_s3 else ""


@contextmanager
def packed(source: Path, environment: Mapping[str, str]) -> Iterator[Path]:
    """Checks a model's folder or archive, and yields the archive to upload."""
    scratch = Scratch()
    try:
        if source.is_dir():
            archive = scratch.path / "model.tar.gz"
            package(source, archive, environment)
            source = archive
        elif unpacked := stage(str(source), Path.cwd(), scratch):
            check_folder(unpacked)
        yield source
    finally:
        scratch.remove()


def upload(resources: Resources, archive: Path | str, uri: str, kms_key: str | None) -> None:
    """Puts a local archive, or one that is on S3 already, at `uri`."""
    logger.info("Uploading to %s", uri)
    encryption = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key} if kms_key else {}
    s3 = resources.client("s3")
    try:
        if isinstance(archive, Path):
            s3.upload_file(str(archive), *bucket_and_key(uri), ExtraArgs=encryption)
        else:
            bucket, key = bucket_and_key(archive)
            s3.copy({"Bucket": bucket, "Key": key}, *bucket_and_key(uri), ExtraArgs=encryption)
    except (ClientError, S3UploadFailedError) as error:
        if re.search(r"AccessDenied|\(403\)", str(error)):
            raise ToolError(f"Cannot upload to {uri}: access is denied. {_TO_WRITE}") from None
        raise


def delete_upload(resources: Resources, uri: str) -> None:
    logger.info("Deleting %s", uri)
    bucket, key = bucket_and_key(uri)
    resources.client("s3").delete_object(Bucket=bucket, Key=key)
