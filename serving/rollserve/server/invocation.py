"""One HTTP request's trip to the worker and back, abandoned as soon as its client is."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from rollserve import framing, wire
from rollserve.dialects import Dialect, dialect_of
from rollserve.messages.input import ROUTE
from rollserve.server.errors import RefusalError
from rollserve.server.replica import UnavailableError
from rollserve.server.supervisor import Supervisor
from rollserve.server.worker_process import BrokenReplyError, Messages

_CUSTOM_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f]")
_OUR_HEADERS = frozenset({"content-length", "transfer-encoding", "connection", "x-request-id"})


@dataclass
class Reply:
    code: int
    headers: dict[str, str]
    data: bytes  # the whole body, or a stream's first chunk
    rest: AsyncIterator[bytes] | None = None

    @classmethod
    def refusing(cls, refusal: RefusalError, dialect: Dialect = "rolling") -> "Reply":
        return cls(*refusal.written(dialect))

    def header(self, name: str) -> str | None:
        return next((v for k, v in self.headers.items() if k.lower() == name.lower()), None)

    def as_response(self) -> Response:
        return Response(self.data, self.code, self.headers)


Gateway = Callable[[Reply], Awaitable[Reply]]


class Invocation(Response):
    """`adapt` puts a gateway, such as SageMaker's runtime, between the reply and the client."""

    def __init__(
        self,
        supervisor: Supervisor,
        route: str,
        headers: Mapping[str, str],
        adapt: Gateway | None = None,
    ) -> None:
        super().__init__()
        self._supervisor = supervisor
        self._id = str(uuid4())
        self._properties = {**_as_properties(headers), "requestId": self._id, ROUTE: route}
        self._adapt = adapt
        self._dialect = dialect_of(route, supervisor.deployment.settings.profile)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await read_body(request, self._supervisor.deployment.settings.max_request_size)
        except ClientDisconnect:
            return
        except RefusalError as refusal:
            await self._send(Reply.refusing(refusal, self._dialect), send)
            return
        query = [(key, value.encode()) for key, value in request.query_params.multi_items()]
        call = wire.Call(self._id, self._properties, [*query, ("data", body)])

        # With the body read, the only thing left to receive is the client's departure.
        answer, departure = (
            asyncio.create_task(self._answer(call, send)),
            asyncio.ensure_future(receive()),
        )
        try:
            await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            departure.cancel()
        if answer.done() and not answer.cancelled():
            answer.result()

    async def _answer(self, call: wire.Call, send: Send) -> None:
        async with aclosing(self._supervisor.call(call)) as messages:
            try:
                reply = await first_reply(messages)
            except RefusalError as refusal:
                reply = Reply.refusing(refusal, self._dialect)
            await self._send(reply, send)

    async def _send(self, reply: Reply, send: Send) -> None:
        if self._adapt:
            reply = await self._adapt(reply)
        headers = [*_sendable(reply.headers.items()), (b"x-request-id", self._id.encode())]
        if reply.code in (204, 304):  # which HTTP forbids a body
            reply = Reply(reply.code, {}, b"")
        elif reply.rest is None:
            headers.append((b"content-length", b"%d" % len(reply.data)))
        await send({"type": "http.response.start", "status": reply.code, "headers": headers})

        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        if reply.rest is None:
            await write(reply.data, more=False)
            return
        await write(reply.data)
        last = b""
        try:
            async for chunk in reply.rest:
                await write(chunk)
        except BrokenReplyError as error:
            last = framing.stream_error(str(error), 500, reply.headers)
        await write(last, more=False)


async def first_reply(messages: Messages) -> Reply:
    try:
        head = await anext(messages)
    except UnavailableError as error:
        raise RefusalError(503, "WlmCapacityException", str(error)) from None
    except BrokenReplyError as error:
        raise RefusalError(500, "EngineException", str(error)) from None
    assert isinstance(head, wire.Head)
    rest = (part.data async for part in messages if part.data) if head.more else None
    return Reply(head.code, head.headers, head.data, rest)


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            message = f"The body is over the limit of {limit} bytes (max_request_size)."
            raise RefusalError(413, "BadRequestException", message)
    return bytes(body)


async def read_fields(request: Request) -> dict[str, Any]:
    """Of a management call, which LMI takes in the query and SageMaker sends as JSON."""
    try:
        return {**request.query_params, **json.loads(await read_body(request, 1 << 16) or "{}")}
    except (ValueError, TypeError, RecursionError):
        message = "Give the fields in the query, or as a JSON object."
        raise RefusalError(400, "BadRequestException", message) from None


def _as_properties(headers: Mapping[str, str]) -> dict[str, str]:
    """Headers in their usual capitals, which the HTTP server drops and handlers look them up by."""
    properties = {k.title().replace("Sagemaker", "SageMaker"): v for k, v in headers.items()}
    pairs = (item.partition("=") for item in properties.get(_CUSTOM_ATTRIBUTES, "").split(";"))
    return {key.strip(): value.strip() for key, equals, value in pairs if equals} | properties


def _sendable(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    """A handler may have put a user's text in a header, where a line break would forge others."""
    return [
        (name.encode(), _CONTROL_CHARACTERS.sub(" ", value).strip().encode())
        for name, value in headers
        if _HEADER_NAME.fullmatch(name) and name.lower() not in _OUR_HEADERS
    ]
