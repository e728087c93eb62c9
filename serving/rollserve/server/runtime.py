"""The SageMaker Runtime's invoke routes, so that boto3 can call this server as it would AWS."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from rollserve import framing
from rollserve.api_formats import V1_ROUTES
from rollserve.sagemaker import eventstream
from rollserve.server.errors import BrokenReplyError, RefusalError
from rollserve.server.invocation import Gateway, HttpReply, Invocation
from rollserve.server.middleware import RequestContext
from rollserve.server.models import Models

_SAGEMAKER = "x-amzn-sagemaker-"
TARGET_MODEL = f"{_SAGEMAKER}target-model"
_MAX_ORIGINAL_MESSAGE = 2048


def runtime_routes(models: Models) -> APIRouter:
    router = APIRouter(prefix="/endpoints/{endpoint}", tags=["SageMaker Runtime"])

    def invocation(request: Request, adapt: Gateway) -> Response:
        try:
            supervisor = models.find(request.headers.get(TARGET_MODEL))
        except RefusalError as refusal:
            context = RequestContext.of(request.scope)
            context.status, context.cause = refusal.code, refusal.cause
            return _model_error(HttpReply.refusing(refusal)).as_response()
        return Invocation(supervisor, "/invocations", _forwarded(request.headers), adapt)

    @router.post("/invocations")
    async def invoke_endpoint(endpoint: str, request: Request) -> Response:
        """Invokes the model. Any endpoint name will do, and the signature is not checked."""
        return invocation(request, _buffer)

    @router.post("/invocations-response-stream")
    async def invoke_endpoint_with_response_stream(endpoint: str, request: Request) -> Response:
        """The reply's chunks, in AWS's event-stream frames."""
        return invocation(request, _frame)

    @router.post("/openai/v1/{path:path}")
    async def invoke_as_openai(endpoint: str, path: str, request: Request) -> Response:
        """SageMaker's path for OpenAI's clients. The reply is that of the same path under `/v1`."""
        if (route := f"/v1/{path}") not in V1_ROUTES:
            message = f"The path should end in one of {', '.join(V1_ROUTES)}."
            raise RefusalError(404, "ResourceNotFoundException", message)
        return Invocation(models.find(), route, _forwarded(request.headers))

    @router.post("/inference-components/{component}/openai/v1/{path:path}")
    async def invoke_component_as_openai(
        endpoint: str, component: str, path: str, request: Request
    ) -> Response:
        """The same. Any component's name will do."""
        return await invoke_as_openai(endpoint, path, request)

    return router


def _forwarded(headers: Mapping[str, str]) -> dict[str, str]:
    """Returns only the headers that SageMaker passes on, so that what works here works there."""
    passed = {
        name: value
        for name, value in headers.items()
        if name in ("content-type", "accept") or name.startswith(_SAGEMAKER)
    }
    if accept := passed.get(f"{_SAGEMAKER}accept"):
        passed["accept"] = accept
    return passed


async def _buffer(reply: HttpReply) -> HttpReply:
    chunks = [reply.data]
    try:
        if reply.stream:
            chunks += [chunk async for chunk in reply.stream.rest()]
    except BrokenReplyError as error:
        return _model_error(HttpReply.refusing(error))
    if reply.code >= 400:
        return _model_error(HttpReply(reply.code, {}, b"".join(chunks)))
    return HttpReply(200, _returned(reply, "Content-Type"), b"".join(chunks))


async def _frame(reply: HttpReply) -> HttpReply:
    if reply.code >= 400:
        return await _buffer(reply)

    def frame_error(error: BrokenReplyError) -> bytes:
        return eventstream.stream_broken(f"{error} (request {error.request_id})")

    headers = _returned(reply, "X-Amzn-SageMaker-Content-Type")
    headers["Content-Type"] = eventstream.CONTENT_TYPE
    first = eventstream.payload_part(reply.data) if reply.data else b""
    return HttpReply(200, headers, first, reply.stream, eventstream.payload_part, frame_error)


def _returned(reply: HttpReply, content_type_header: str) -> dict[str, str]:
    headers = {k: v for k, v in reply.headers.items() if k.lower().startswith(_SAGEMAKER)}
    if content_type := reply.header("Content-Type"):
        headers[content_type_header] = content_type
    return {**headers, "x-Amzn-Invoked-Production-Variant": "AllTraffic"}


def _model_error(reply: HttpReply) -> HttpReply:
    """Wraps a container's error as SageMaker does: in a 424, on which boto3 raises ModelError."""
    original = reply.data.decode(errors="replace")[:_MAX_ORIGINAL_MESSAGE]
    server = reply.code >= 500
    body: dict[str, Any] = {
        "ErrorCode": "INTERNAL_FAILURE_FROM_MODEL" if server else "CLIENT_ERROR_FROM_MODEL",
        "Message": f"Received {'server' if server else 'client'} error ({reply.code}) "
        f'from primary with message "{original}".',
        "OriginalStatusCode": reply.code,
        "OriginalMessage": original,
    }
    headers = {"Content-Type": framing.JSON, "x-amzn-ErrorType": "ModelError"}
    return HttpReply(424, headers, json.dumps(body).encode())
