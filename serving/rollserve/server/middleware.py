"""The middleware that gives each request an id, checks its API key, and logs and counts it."""

import hmac
import json
import logging
import time
from dataclasses import dataclass, field
from typing import Any, ClassVar
from uuid import uuid4

from fastapi import Response
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollserve.api_formats import api_format_of
from rollserve.config import API_KEY
from rollserve.errors import Cause
from rollserve.server.api_key import ApiKey
from rollserve.server.errors import RefusalError, UnavailableError
from rollserve.server.metrics import metrics
from rollserve.server.pending_call import PendingCall

logger = logging.getLogger("rollserve.requests")

CUSTOM_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"

_HEALTH = {("GET", "/ping"), ("POST", "/ping"), ("GET", "/health"), ("GET", "/")}
_SCRAPES = ("/metrics", "/server/metrics")
CROWDED = "rollserve.crowded"  # scope key: the request came when few connections were left
NO_REPLY = 499  # nginx's status for a client that left first


@dataclass
class RequestContext:
    """What is known about one HTTP request, for its log line and its metrics."""

    KEY: ClassVar = "rollserve.request_context"  # in the request's scope

    id: str = field(default_factory=lambda: str(uuid4()))
    arrived: float = field(default_factory=time.monotonic)
    status: int | None = None
    cause: Cause | None = None
    # The true status and cause, if we closed its connection. To the app, the client seems to leave.
    cut_off: tuple[int, Cause] | None = None
    pending: PendingCall | None = None
    # Sends the response once FastAPI's handlers have returned. Kept open under a long reply, their
    # frames would double what each full garbage collection has to walk.
    respond: ASGIApp | None = None

    @classmethod
    def of(cls, scope: Scope) -> "RequestContext":
        """Returns a request's context, which is made on first use."""
        if cls.KEY not in scope:
            scope[cls.KEY] = cls()
        context: RequestContext = scope[cls.KEY]
        return context


class RequestMiddleware:
    """Wraps every HTTP request. It refuses one with a bad key, or when connections run short."""

    def __init__(self, app: ASGIApp, api_key: ApiKey | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        context = RequestContext.of(scope)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_health = (scope["method"], path) in _HEALTH

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                context.status = context.status or message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", context.id.encode())]
            await send(message)

        app = self._app
        refusal = None
        key = self._api_key
        if key and path.startswith(key.guards) and not (is_health or _take_key(scope, key.values)):
            message = (
                "The API key is missing or wrong. Send it as Authorization: Bearer KEY; from boto3 "
                f"as CustomAttributes='api_key=KEY'; or for rollserve's commands, set {API_KEY}."
            )
            refusal = RefusalError(401, "UnauthorizedException", message, "unauthorized")
        elif scope.get(CROWDED) and not (is_health or path in _SCRAPES):
            message = "Too many requests are open for the server's limit on files. Try later."
            refusal = UnavailableError(message, "overloaded")
        if refusal:
            code, headers, body = refusal.written(api_format_of(path, "rolling"))
            app = Response(body, code, headers)
            context.cause = refusal.cause
        try:
            await app(scope, receive, send_with_id)
            if context.respond:
                await context.respond(scope, receive, send_with_id)
        except Exception:
            context.status = 500
            context.cause = "internal"
            raise
        finally:
            if not (is_health or (path in _SCRAPES and context.status == 200)):
                record_request(scope, context)
            # Or an idle connection would keep the call's body and resume log.
            context.pending = context.respond = None


def _take_key(scope: Scope, keys: tuple[str, ...]) -> bool:
    """Removes the API key from the request's headers, and returns whether it was right.

    It is removed because a handler may log its headers. boto3 sends it as a custom attribute.
    """
    given = Headers(scope=scope)
    scheme, _, token = given.get("authorization", "").partition(" ")
    offered = [token.strip()] if scheme.lower() == "bearer" else []
    offered += given.getlist("x-api-key")  # as Anthropic's clients send it
    others = []
    for attribute in given.get(CUSTOM_ATTRIBUTES, "").split(";"):
        name, _, value = attribute.partition("=")
        if name.strip() == "api_key":
            offered.append(value.strip())
        elif attribute:
            others.append(attribute)
    headers = MutableHeaders(scope=scope)
    del headers["authorization"], headers["x-api-key"], headers[CUSTOM_ATTRIBUTES]
    if others:
        headers[CUSTOM_ATTRIBUTES] = ";".join(others)
    return any(
        hmac.compare_digest(one.encode("latin-1"), key.encode()) for one in offered for key in keys
    )


def record_request(scope: Scope, context: RequestContext) -> None:
    """Updates the metrics for a request that has ended, and writes its log line."""
    pending = context.pending
    seconds = {"request": time.monotonic() - context.arrived}
    counts: dict[str, Any] = {}
    if context.cut_off:
        context.status, context.cause = context.cut_off
    context.status = context.status or NO_REPLY
    if pending and pending.began:
        seconds["queue"] = pending.began - context.arrived
    if pending and pending.first_token_at:
        seconds["first_token"] = pending.first_token_at - context.arrived
        counts = {"prompt_tokens": pending.prompt_tokens, "generated_tokens": pending.tokens}
        if span := pending.last_token_at - pending.first_token_at:
            seconds["per_token"] = span / (pending.tokens - 1)
    if pending and pending.deaths:
        counts["worker_deaths"] = pending.deaths
    if pending:
        for name, value in seconds.items():
            metrics.observe(f"{name}_seconds", value)

    route = getattr(scope.get("route"), "path", "other")
    metrics.count("requests", route=route, status=str(context.status))
    fields: dict[str, Any] = {"request_id": context.id}
    cause = context.cause or (pending.cause if pending else None)
    if cause:
        metrics.count("errors", cause=cause)
        fields["cause"] = cause
    fields |= counts
    fields |= {f"{name}_seconds": round(value, 4) for name, value in seconds.items()}

    # The query is left out, as it may hold a prompt. The path is untrusted text too.
    method, path = scope["method"], scope["path"][:200]
    logger.info(
        "%s %s %d %s",
        method,
        path if path.isprintable() and " " not in path else json.dumps(path),
        context.status,
        " ".join(f"{name}={value}" for name, value in fields.items()),
        extra={"fields": {"method": method, "path": path, "status": context.status, **fields}},
    )
