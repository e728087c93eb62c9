"""Calls a SageMaker endpoint, or a local server, through boto3, and yields the reply as text."""

import codecs
import json
import os
import re
from collections.abc import Iterator
from itertools import chain, tee
from typing import Any

import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError, EndpointConnectionError

from rollserve import framing
from rollserve.config import API_KEY
from rollserve.errors import ToolError
from rollserve.sagemaker.stream import records

# A retry would generate the reply again, and SageMaker lets a stream run for eight minutes.
_CONFIG = Config(read_timeout=500, retries={"total_max_attempts": 1})


def connect(
    target: str, region: str | None, connections: int = 1, /, **routing: str | None
) -> tuple[Any, dict[str, Any]]:
    """Returns a runtime client for an endpoint's name or a URL, and the arguments of every call.

    `routing` is boto3's TargetModel or InferenceComponentName.
    """
    call = {name: value for name, value in routing.items() if value}
    config = _CONFIG.merge(Config(max_pool_connections=connections))
    if re.search(r"[:.]", target):  # a URL, since an endpoint's name has neither
        url = target if "://" in target else f"http://{target}"
        url = url.rstrip("/").removesuffix("/invocations")
        options = {"endpoint_url": url, "config": config.merge(Config(signature_version=UNSIGNED))}
        call["EndpointName"] = "local"
        region = "us-east-1"
        if key := os.getenv(API_KEY):
            call["CustomAttributes"] = f"api_key={key.strip()}"
    else:
        options = {"config": config}
        call["EndpointName"] = target
    return boto3.Session(region_name=region).client("sagemaker-runtime", **options), call


def invoke(
    target: str, body: bytes, content_type: str, region: str | None, **routing: str | None
) -> Iterator[str]:
    """Sends `body` to an endpoint's name or a URL, and yields the reply's text as it arrives."""
    try:
        runtime, call = connect(target, region, **routing)
        call |= {"Body": body, "ContentType": content_type}
        if "TargetModel" in call:  # SageMaker does not stream from multi-model endpoints
            chunks = iter([runtime.invoke_endpoint(**call)["Body"].read()])
        else:
            events = runtime.invoke_endpoint_with_response_stream(**call)["Body"]
            chunks = (event["PayloadPart"]["Bytes"] for event in events)
        yield from _texts(chunks) if content_type == framing.JSON else _raw(chunks)
    except EndpointConnectionError:
        raise ToolError(f"Nothing answers at {target}. Is the server running?") from None
    except ClientError as error:
        raise ToolError(error.response.get("OriginalMessage") or str(error)) from None
    except ValueError as error:
        raise ToolError(f"Cannot call {target}: {error}") from None


def _texts(chunks: Iterator[bytes]) -> Iterator[str]:
    """Yields the text of each JSON record, or the raw body if it does not hold JSON objects."""
    chunks, again = tee(chunks)
    parsed = records(chunks)
    try:
        first = next(parsed, None)
    except ValueError:
        first = None
    if isinstance(first, dict):
        yield from map(_text, chain([first], parsed))
    else:  # a user's handler may answer in any form
        yield from _raw(again)


def _raw(chunks: Iterator[bytes]) -> Iterator[str]:
    return codecs.iterdecode(chunks, "utf-8", "replace")


def _text(record: Any) -> str:
    match record:
        case {"error": {"message": message}} | {"error": message} if message:
            raise ToolError(str(message))
        case {"token": {"text": str(text)}} | {"choices": [{"text": str(text)}]}:
            return text
        case {"generated_text": str(text), **rest} if not rest:
            return text
    return json.dumps(record, ensure_ascii=False) + "\n"
