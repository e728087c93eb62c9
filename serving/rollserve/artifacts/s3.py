"""Downloads an S3 prefix or archive into a cache. A folder gets its name only once it is whole."""

import hashlib
import logging
import os
import shutil
import threading
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import boto3
from boto3.s3.transfer import ProgressCallbackInvoker, TransferConfig, create_transfer_manager
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from filelock import FileLock
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

from rollserve.artifacts.archive import is_archive, unpack
from rollserve.artifacts.gguf_files import is_gguf, parts_of
from rollserve.errors import StartupError
from rollserve.logs import ProgressLog
from rollserve.resources import format_bytes

logger = logging.getLogger(__name__)

_CONNECTIONS = 16


class _Object(NamedTuple):
    name: str  # within the prefix
    key: str
    size: int
    etag: str


def bucket_and_key(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def download(uri: str) -> Path:
    """Returns the local folder for a URI. It is fetched again only if the objects have changed."""
    bucket, key = bucket_and_key(uri)
    try:
        config = Config(retries={"mode": "standard", "max_attempts": 5}, max_pool_connections=32)
        client = boto3.Session(region_name=default_region()).client("s3", config=config)
        objects = list_objects(client, bucket, key)
        folder = _cache() / hashlib.sha256(repr((bucket, objects)).encode()).hexdigest()[:16]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if folder.is_dir():
                logger.info("%s is already in %s", uri, folder)
                return folder
            partial = folder.with_suffix(".partial")
            _copy(client, bucket, objects, partial)
            if list_objects(client, bucket, key) != objects:
                shutil.rmtree(partial)
                raise SourceError("it changed during the download. Try again")
            if is_archive(key):
                unpacked = folder.with_suffix(".unpacking")
                shutil.rmtree(unpacked, ignore_errors=True)
                unpack(partial / objects[0].name, unpacked)
                unpacked.rename(folder)
                shutil.rmtree(partial)
            else:
                partial.rename(folder)
            return folder
    except SourceError as error:
        remedy = str(error)
    except NoCredentialsError:
        remedy = "there are no AWS credentials. Set AWS_PROFILE, or the AWS_ACCESS_KEY variables"
    except ClientError as error:
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        remedy = {
            403: "access is denied. Allow s3:GetObject and s3:ListBucket on it, and kms:Decrypt on "
            "any key that encrypts it. A requester-pays bucket does not work",
            404: "there is no such bucket or object. Check the name",
        }.get(status, str(error))
    except RetriesExceededError as error:
        remedy = f"{error.last_exception}. Try again: the files that are whole are kept"
    except (BotoCoreError, S3DownloadFailedError) as error:
        remedy = str(error)
    except OSError as error:
        remedy = f"{error}. Set SERVING_DOWNLOAD_DIR to a writable folder with room"
    raise StartupError(f"Cannot fetch {uri}: {remedy}.")


class SourceError(Exception):
    """The objects cannot be a model. The message has the cause and the remedy."""


def default_region() -> str | None:
    """Returns the region to ask S3 in, from more variables than boto3's AWS_DEFAULT_REGION.

    With none, boto3 takes the global endpoint, which is wrong in GovCloud and in China.
    """
    return (
        os.getenv("AWS_REGION")
        or boto3.Session().region_name
        or os.getenv("SAGEMAKER_REGION")
        or None
    )


def _cache() -> Path:
    root = os.getenv("SERVING_DOWNLOAD_DIR") or os.getenv("XDG_CACHE_HOME") or "~/.cache"
    return Path(root).expanduser().absolute() / "rollserve" / "s3"


def list_objects(client: Any, bucket: str, key: str) -> list[_Object]:
    """Returns the archive or GGUF file that a key names, or the objects under it as a prefix."""
    if is_archive(key) or is_gguf(key):
        heads = {part: client.head_object(Bucket=bucket, Key=part) for part in parts_of(key)}
        return [
            _Object(PurePosixPath(part).name, part, head["ContentLength"], head["ETag"])
            for part, head in heads.items()
        ]
    # With the slash, or `model` would match `model-v2` too.
    prefix = key.removesuffix("/") + "/" if key else ""
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
    objects = [
        _Object(
            entry["Key"].removeprefix(prefix).lstrip("/"),
            entry["Key"],
            entry["Size"],
            entry["ETag"],
        )
        for page in pages
        for entry in page.get("Contents", ())
        if not entry["Key"].endswith("/")
    ]
    # Some tools mark a folder with an empty object that has its name.
    folders = {str(parent) for found in objects for parent in PurePosixPath(found.name).parents}
    objects = [found for found in objects if found.size or found.name not in folders]
    if not objects:
        raise SourceError("nothing is under that prefix. Name a model's folder, or a .tar.gz")
    for found in objects:
        if ".." in PurePosixPath(found.name).parts:
            raise SourceError(f"the key {found.key} reaches outside the prefix. Remove it")
    return objects


def _copy(client: Any, bucket: str, objects: list[_Object], folder: Path) -> None:
    """Downloads the objects that `folder` lacks.

    boto3 names a file only once it is whole, so the files of an earlier try can be kept.
    """
    paths = {folder / found.name: found for found in objects}
    for stray in [path for path in folder.rglob("*") if path.is_file() and path not in paths]:
        stray.unlink()
    missing = {path: found for path, found in paths.items() if not path.exists()}
    total = sum(found.size for found in missing.values())
    logger.info("Downloading %d files, %s, from S3", len(missing), format_bytes(total))
    progress = [ProgressCallbackInvoker(_Progress(total))]
    with create_transfer_manager(client, TransferConfig(max_concurrency=_CONNECTIONS)) as manager:
        transfers = []
        for path, found in missing.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            transfers.append(manager.download(bucket, found.key, str(path), subscribers=progress))
        for transfer in transfers:
            transfer.result()


class _Progress:
    """Adds up the bytes that boto3's threads report, and logs the total."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._lock = threading.Lock()
        self._log = ProgressLog()

    def __call__(self, count: int) -> None:
        with self._lock:
            self._done += count
        self._log.update(f"Downloaded {format_bytes(self._done)} of {format_bytes(self._total)}")
