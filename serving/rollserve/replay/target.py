"""Sends a captured request to a URL or a SageMaker endpoint, and returns the whole reply."""

from typing import NamedTuple

from botocore.exceptions import (
    ClientError,
    ConnectionClosedError,
    EndpointConnectionError,
    ParamValidationError,
    ReadTimeoutError,
)

from rollserve.config import API_KEY
from rollserve.errors import ToolError
from rollserve.replay.capture import Event
from rollserve.sagemaker.invoke import connect

_ABOUT_THE_CALL = (413, 424, 429)  # SageMaker's own statuses that the next call may not get


class Answer(NamedTuple):
    status: int | None  # the container's, or None if no reply came
    data: bytes


class Target:
    """The server under test. Threads may share it."""

    def __init__(
        self, name: str, region: str | None, connections: int, **routing: str | None
    ) -> None:
        self._name = name
        try:
            self._runtime, self._call = connect(name, region, connections, **routing)
        except ValueError as error:
            raise ToolError(f"Cannot call {name}: {error}") from None

    def send(self, event: Event) -> Answer:
        """Raises ToolError for a failure that every other request would meet too."""
        assert event.request
        call = dict(self._call, Body=event.request.data, ContentType=event.request.content_type)
        if event.custom_attributes:
            ours = self._call.get("CustomAttributes", "")  # the API key, if there is one
            call["CustomAttributes"] = f"{ours};{event.custom_attributes}".lstrip(";")
        # Accept is not captured. A reply in any but the usual types was probably asked for.
        kind = event.reply.content_type if event.reply else "json"
        if not any(usual in kind for usual in ("json", "event-stream", "octet-stream")):
            call["Accept"] = kind.partition(";")[0]
        try:
            return Answer(200, self._runtime.invoke_endpoint(**call)["Body"].read())
        except EndpointConnectionError:
            raise ToolError(f"Nothing answers at {self._name}. Is the server running?") from None
        except (ReadTimeoutError, ConnectionClosedError) as error:
            return Answer(None, str(error).encode())
        except ParamValidationError as error:
            raise ToolError(f"Cannot call {self._name}: {error}") from None
        except ClientError as error:
            return self._failure(error)

    def _failure(self, error: ClientError) -> Answer:
        response = error.response
        if "OriginalStatusCode" in response:
            message = response.get("OriginalMessage", "")
            return Answer(response["OriginalStatusCode"] or None, message.encode(errors="replace"))
        status = response["ResponseMetadata"]["HTTPStatusCode"]
        if response["Error"].get("Code") == "ThrottlingException":
            status = 429
        if status in _ABOUT_THE_CALL or status >= 500:
            return Answer(status, str(error).encode())
        remedy = f"Set {API_KEY}" if status == 401 else "Check --target, and your right to call it"
        raise ToolError(f"Cannot call {self._name}: {error}. {remedy}.")
