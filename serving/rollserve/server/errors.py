"""The failures that the front answers by itself, in the shape that a route's clients expect."""

import json

from rollserve import framing
from rollserve.api_formats import ApiFormat, ErrorBody, front_error, stream_error, with_request_id
from rollserve.errors import Cause


class RefusalError(Exception):
    def __init__(self, code: int, kind: str, message: str, cause: Cause = "bad_request") -> None:
        """`kind` is DJL's name for it."""
        super().__init__(message)
        self.code, self.kind, self.cause = code, kind, cause
        self.headers = {"WWW-Authenticate": "Bearer"} if code == 401 else {}

    def record(self, api_format: ApiFormat) -> tuple[int, ErrorBody]:
        return front_error(api_format, self.code, self.kind, str(self))

    def written(self, api_format: ApiFormat = "rolling") -> tuple[int, dict[str, str], bytes]:
        """Returns the status, headers and body."""
        code, record = self.record(api_format)
        body = json.dumps(record, indent=2) + "\n"
        return code, {"Content-Type": framing.JSON, **self.headers}, body.encode()


class UnavailableError(RefusalError):
    def __init__(self, message: str, cause: Cause = "unavailable") -> None:
        super().__init__(503, "WlmCapacityException", message, cause)
        self.headers["Retry-After"] = "1"


class BrokenReplyError(RefusalError):
    """A request was accepted, and the rest of its reply will never come."""

    def __init__(self, request_id: str, message: str, cause: Cause) -> None:
        code, kind = (504, "TimeoutException") if cause == "timeout" else (500, "EngineException")
        super().__init__(code, kind, message, cause)
        self.request_id = request_id

    def record(self, api_format: ApiFormat) -> tuple[int, ErrorBody]:
        code, record = super().record(api_format)
        return code, with_request_id(record, self.request_id)

    def last_record(self, api_format: ApiFormat) -> ErrorBody:
        """Returns the record that ends a stream which has begun."""
        if api_format in ("openai", "anthropic", "tgi"):
            return self.record(api_format)[1]
        return with_request_id(stream_error(api_format, self.code, str(self)), self.request_id)
