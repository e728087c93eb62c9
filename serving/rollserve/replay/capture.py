"""Reads SageMaker's data capture files, from disk or from S3."""

import base64
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import boto3
from botocore.exceptions import ClientError

from rollserve import framing
from rollserve.artifacts.s3 import bucket_and_key
from rollserve.errors import ToolError

_SUFFIXES = (".jsonl", ".ndjson", ".json")


class Payload(NamedTuple):
    data: bytes
    content_type: str


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    event_id: str | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" + (f", event {self.event_id}" if self.event_id else "")


@dataclass(frozen=True)
class Event:
    """One captured call. The endpoint's CaptureOptions may have left either half out."""

    place: Place
    request: Payload | None
    reply: Payload | None
    custom_attributes: str = ""


class BadLine(NamedTuple):
    place: Place
    reason: str


class CaptureFile(NamedTuple):
    name: str
    read: Callable[[], bytes]


def find_files(locations: Iterable[str], region: str | None) -> tuple[list[CaptureFile], list[str]]:
    """Returns the capture files at these paths and S3 URIs, and the names of other files there.

    A file that is named outright counts whatever its suffix.
    """
    files: dict[str, CaptureFile] = {}
    others: list[str] = []
    for location in locations:
        on_s3 = location.startswith("s3://")
        location = location if on_s3 else str(Path(location))
        found = _on_s3(location, region) if on_s3 else _on_disk(Path(location))
        wanted = {
            file.name: file
            for file in found
            if file.name == location or file.name.lower().endswith(_SUFFIXES)
        }
        if not wanted:
            raise ToolError(
                f"There is no .jsonl file at {location}. Name a capture file, or a folder or "
                "prefix above some, such as the endpoint's DestinationS3Uri."
            )
        files |= wanted
        others += [file.name for file in found if file.name not in wanted]
    return list(files.values()), others


def _on_disk(path: Path) -> list[CaptureFile]:
    paths = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [CaptureFile(str(p), p.read_bytes) for p in paths if p.exists() and not p.is_dir()]


def _on_s3(uri: str, region: str | None) -> list[CaptureFile]:
    """Lists an object or a prefix. Objects are read into memory, so no prompt is left on disk."""
    client = boto3.Session(region_name=region).client("s3")
    bucket, key = bucket_and_key(uri)

    def read(name: str) -> bytes:
        return bytes(client.get_object(Bucket=bucket, Key=name)["Body"].read())

    if key.lower().endswith(_SUFFIXES):  # which needs no right to list the bucket
        return [CaptureFile(uri, partial(read, key))]
    try:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=key)
        names = [entry["Key"] for page in pages for entry in page.get("Contents", ())]
    except ClientError as error:
        raise ToolError(
            f"Cannot list {uri}: {error}. Check the name, and allow s3:ListBucket on it."
        ) from None
    # With the slash, or the endpoint `chat` would match `chat-v2` too.
    prefix = key.removesuffix("/") + "/" if key else ""
    return [
        CaptureFile(f"s3://{bucket}/{name}", partial(read, name))
        for name in names
        if (name == key or name.startswith(prefix)) and not name.endswith("/")
    ]


def read_events(files: Iterable[CaptureFile]) -> Iterator[Event | BadLine]:
    """Yields an event, or the reason why there is none, for each line that is not blank."""
    for file in files:
        try:
            data = file.read()
            # Bytes that are not text are kept as surrogates, and fail only their own line.
            text = data.decode(json.detect_encoding(data), "surrogateescape")
        except (OSError, UnicodeError, ClientError) as error:
            yield BadLine(Place(file.name, 1), f"the file cannot be read: {error}")
            continue
        # Not `splitlines`, which also cuts at characters that a JSON string may hold.
        for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
            if line := line.strip().lstrip("\ufeff"):  # files joined by `cat` keep their BOMs
                try:
                    yield _event(json.loads(line), file.name, number)
                except json.JSONDecodeError as error:
                    reason = f"it is cut short, or is not one JSON object (column {error.colno})"
                    yield BadLine(Place(file.name, number), reason)
                except (ValueError, RecursionError) as error:
                    yield BadLine(Place(file.name, number), str(error))


def _event(record: Any, file: str, line: int) -> Event:
    halves = record.get("captureData") if isinstance(record, dict) else None
    if not isinstance(halves, dict):
        raise ValueError("it has no captureData, so it is not from an endpoint's data capture")
    request, reply = (_payload(halves, name) for name in ("endpointInput", "endpointOutput"))
    if not (request or reply):
        raise ValueError("it has neither endpointInput nor endpointOutput")
    metadata = record.get("eventMetadata")
    metadata = metadata if isinstance(metadata, dict) else {}
    attributes = metadata.get("customAttributes") or ""
    if isinstance(attributes, list):
        attributes = ";".join(map(str, attributes))
    return Event(Place(file, line, metadata.get("eventId")), request, reply, str(attributes))


def _payload(halves: dict[str, Any], name: str) -> Payload | None:
    half = halves.get(name)
    if not half:
        return None
    if not (isinstance(half, dict) and isinstance(half.get("data"), str)):
        raise ValueError(f"{name}.data should be a string")
    encoding = str(half.get("encoding") or "BASE64").upper()
    if encoding not in ("BASE64", "JSON", "CSV"):
        raise ValueError(f"{name}.encoding should be BASE64, JSON or CSV")
    try:
        data = half["data"].encode()
        if encoding == "BASE64":
            data = base64.b64decode(b"".join(data.split()), validate=True)
    except UnicodeError:
        raise ValueError(f"{name}.data is not UTF-8. Save the file as UTF-8") from None
    except ValueError:
        raise ValueError(f"{name}.data is not base64, though its encoding says so") from None
    usual = "text/csv" if encoding == "CSV" else framing.JSON
    return Payload(data, str(half.get("observedContentType") or usual))
