"""The failures that the front answers by itself, in the shape that a route's clients expect."""

import json
from typing import Any

from rollserve import framing
from rollserve.dialects import Dialect, openai_error, tgi_error

_TGI = {503: (429, "overloaded"), 500: (500, "incomplete_generation")}


class RefusalError(Exception):
    def __init__(self, code: int, kind: str, message: str) -> None:
        """`kind` is DJL's name for it."""
        super().__init__(message)
        self.code, self.kind = code, kind

    def written(self, dialect: Dialect = "rolling") -> tuple[int, dict[str, str], bytes]:
        """The status, headers and body."""
        code, message = self.code, str(self)
        record: dict[str, Any] = {"code": code, "type": self.kind, "message": message}
        if dialect == "openai":
            record = openai_error(code, message)
        elif dialect == "tgi":
            code, kind = _TGI.get(code, (code, "validation"))
            record = tgi_error(kind, message)
        retry = {"Retry-After": "1"} if self.code == 503 else {}
        body = json.dumps(record, indent=2) + "\n"
        return code, {"Content-Type": framing.JSON, **retry}, body.encode()
