"""SageMaker's stateful sessions. A session keeps no conversation: it keeps a caller on one replica.

The front opens and closes them, so they outlive a worker. A handler that has sessions of its own
gets their requests as they came, and the front learns the ids from its replies.
"""

import contextlib
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from cachetools import TTLCache

from rollserve import framing
from rollserve.config.settings import Settings
from rollserve.ipc import wire
from rollserve.messages.input import SESSION
from rollserve.server.errors import RefusalError, UnavailableError

MAX_SESSIONS = 100_000

_NEW, _CLOSE = "NEW_SESSION", "CLOSE"
_NEW_HEADER = "X-Amzn-SageMaker-New-Session-Id"
_CLOSED_HEADER = "X-Amzn-SageMaker-Closed-Session-Id"
_MAX_BODY_BYTES = 1024  # of a request that opens or closes one
_OPEN_ONE = f'Open one with the body {{"requestType": "{_NEW}"}}'


@dataclass
class Session:
    replica_index: int | None = None  # which its first request chooses


class Sessions:
    """One model's open sessions."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._open: TTLCache[str, Session] = TTLCache(MAX_SESSIONS, settings.sessions_expiration)

    def of(self, call: wire.Call) -> Session | None:
        return self._open.get(call.properties.get(SESSION, ""))

    def answer(self, call: wire.Call, may_manage: bool) -> wire.Head | None:
        """Returns the reply to a call that opens or closes a session, and None for any other.

        Raises RefusalError if the call names a session that is not open.
        """
        session_id = call.properties.get(SESSION)
        fields = _small_object(call.content[-1][1]) if may_manage else {}
        # Any other `requestType` is the caller's own field, as is one among others in no session.
        kind = fields.get("requestType")
        if kind not in (_NEW, _CLOSE) or (len(fields) > 1 and not session_id):
            kind = None
        if not (kind or session_id):
            return None
        if not self._settings.has_sessions:
            raise self._refusal("Sessions are off. Set SAGEMAKER_ENABLE_STATEFUL_SESSIONS=true")
        if kind and len(fields) > 1:
            raise self._refusal(f"A body with the requestType {kind} may have no other field")
        if kind == _NEW:
            return self._create(call)
        if session_id is None or session_id not in self._open:
            why = "It has expired, or was never opened" if session_id else f"{SESSION} is missing"
            raise self._refusal(f"There is no such session. {why}. {_OPEN_ONE}")
        if kind is None:
            return None
        del self._open[session_id]
        return self._reply(call, f"Session {session_id} closed", {_CLOSED_HEADER: session_id})

    def learn(self, headers: Mapping[str, str], replica_index: int | None) -> None:
        """Notes the session that a reply of the user's handler has opened or closed."""
        for name, value in headers.items():
            session_id = value.partition(";")[0].strip()
            if name.lower() in (_NEW_HEADER.lower(), SESSION.lower()):
                self._open.setdefault(session_id, Session(replica_index))
            elif name.lower() == _CLOSED_HEADER.lower():
                self._open.pop(session_id, None)

    def _create(self, call: wire.Call) -> wire.Head:
        if len(self._open) >= MAX_SESSIONS:  # to drop the oldest would end another caller's
            raise UnavailableError(f"{MAX_SESSIONS} sessions are open. Try later.", "overloaded")
        session_id = str(uuid4())
        self._open[session_id] = Session()
        expires = time.gmtime(time.time() + self._settings.sessions_expiration)
        value = f"{session_id}; Expires={time.strftime('%Y-%m-%dT%H:%M:%SZ', expires)}"
        names = [_NEW_HEADER] if self._settings.profile == "vllm" else [_NEW_HEADER, SESSION]
        return self._reply(call, f"Session {session_id} created", dict.fromkeys(names, value))

    def _reply(self, call: wire.Call, text: str, headers: dict[str, str]) -> wire.Head:
        """AWS's vLLM container answers in plain text, and LMI in JSON."""
        kind = "text/plain"
        if self._settings.profile != "vllm":
            kind, text = framing.JSON, json.dumps({"result": text}) + "\n"
        return wire.Head(call.id, 200, {"Content-Type": kind, **headers}, text.encode())

    def _refusal(self, message: str) -> RefusalError:
        code = 400 if self._settings.profile == "vllm" else 424
        return RefusalError(code, "BadRequestException", f"{message}.")


def _small_object(body: bytes) -> dict[str, Any]:
    """Returns the fields of a body that might open or close a session, and none of any other."""
    fields = None
    if len(body) <= _MAX_BODY_BYTES and b"requestType" in body:
        with contextlib.suppress(ValueError, RecursionError):
            fields = json.loads(body)
    return fields if isinstance(fields, dict) else {}
