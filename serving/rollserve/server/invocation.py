"""Sends an HTTP request to a worker and its reply to the client, or cancels it if that leaves."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from rollserve import framing
from rollserve.api_formats import V1_ROUTES, VLLM_ROUTES, ApiFormat, api_format_of
from rollserve.ipc import wire
from rollserve.messages.input import ROUTE
from rollserve.server.connection import WRITE_CHUNK
from rollserve.server.errors import BrokenReplyError, RefusalError
from rollserve.server.middleware import CUSTOM_ATTRIBUTES, RequestContext
from rollserve.server.pending_call import PendingCall
from rollserve.server.supervisor import Supervisor

logger = logging.getLogger(__name__)

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f]")
# SageMaker has only /invocations. As on AWS's vLLM container, a custom attribute names another.
_NAMED_ROUTE = re.compile(r"(?<![^\s,;])route=(/[^\s,;]*)")
_PING_SECONDS = 1  # of the two that SageMaker waits
_OUR_HEADERS = frozenset({"content-length", "transfer-encoding", "connection", "x-request-id"})


@dataclass
class HttpReply:
    code: int
    headers: dict[str, str]
    data: bytes  # the whole body, or a stream's first chunk
    stream: PendingCall | None = None  # which has the later chunks
    # A gateway's own framing: of each of those chunks, and of an error that ends them.
    frame_chunk: Callable[[bytes], bytes] = bytes
    frame_error: Callable[[BrokenReplyError], bytes] | None = None

    @classmethod
    def refusing(cls, refusal: RefusalError, api_format: ApiFormat = "rolling") -> "HttpReply":
        return cls(*refusal.written(api_format))

    def header(self, name: str) -> str | None:
        return next((v for k, v in self.headers.items() if k.lower() == name.lower()), None)

    def as_response(self) -> Response:
        return Response(self.data, self.code, self.headers)


Gateway = Callable[[HttpReply], Awaitable[HttpReply]]


class Invocation(Response):
    """The response to a call. `adapt` passes it through a gateway, such as SageMaker's runtime."""

    def __init__(
        self,
        supervisor: Supervisor,
        route: str,
        headers: Mapping[str, str],
        adapt: Gateway | None = None,
    ) -> None:
        super().__init__()
        self._supervisor = supervisor
        settings = supervisor.deployment.settings
        properties = _as_properties(headers)
        self._path, self._request_headers = route, dict(headers)
        named = _NAMED_ROUTE.search(properties.get(CUSTOM_ATTRIBUTES, ""))
        # In another container's deployment, any other path is left to the user's handler.
        if (
            route == "/invocations"
            and named
            and (named[1] in V1_ROUTES or settings.profile == "vllm")
        ):
            route = named[1]
        self._route = route
        self._properties = {**properties, ROUTE: route}
        self._adapt = adapt
        self._api_format = api_format_of(
            route if route in VLLM_ROUTES else self._path, settings.profile
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        RequestContext.of(scope).respond = self._respond

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        # Under Ray the connection is not ours, so every chunk goes by ASGI's `send`.
        self._write_chunk: Callable[[bytes], bool] = scope.get(WRITE_CHUNK, lambda chunk: False)
        context = self._context = RequestContext.of(scope)
        try:
            if self._route not in (self._path, *VLLM_ROUTES):
                message = f"route= should be one of {', '.join(VLLM_ROUTES)}."
                raise RefusalError(404, "ResourceNotFoundException", message)
            self._supervisor.check_room()  # now, to spare the client a body sent in vain
            async with self._supervisor.bodies.holding(request) as body:
                query = [(key, value.encode()) for key, value in request.query_params.multi_items()]
                properties = self._properties | {"requestId": context.id}
                content = [*query, ("data", body)]
                call = wire.Call(context.id, properties, content, arrived=context.arrived)
                call.path, call.headers = self._path, self._request_headers
                call.client = scope.get("client")
                if head := self._answer_about_a_session(call):
                    return await self._send(HttpReply(head.code, head.headers, head.data), send)
                context.pending = PendingCall(call)
                with self._supervisor.running(context.pending):
                    await self._answer_unless_disconnected(context.pending, receive, send)
        except RefusalError as refusal:
            context.cause = refusal.cause
            await self._send(HttpReply.refusing(refusal, self._api_format), send)

    def _answer_about_a_session(self, call: wire.Call) -> wire.Head | None:
        if self._supervisor.handler_has_sessions:
            return None
        return self._supervisor.sessions.answer(call, may_manage=self._route == "/invocations")

    async def _answer_unless_disconnected(
        self, pending: PendingCall, receive: Receive, send: Send
    ) -> None:
        # With the body read, the only thing left to receive is the client's disconnection.
        answer = asyncio.create_task(self._answer(pending, send))
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
            else:
                pending.cause = pending.cause or "disconnected"
        finally:
            answer.cancel()
            disconnect.cancel()

    async def _answer(self, pending: PendingCall, send: Send) -> None:
        try:
            head = await pending.head()
            if self._supervisor.handler_has_sessions:
                self._supervisor.sessions.learn(head.headers, pending.replica_index)
            reply = HttpReply(head.code, head.headers, head.data, pending if head.more else None)
        except RefusalError as refusal:
            reply = HttpReply.refusing(refusal, self._api_format)
        await self._send(reply, send)

    async def _send(self, reply: HttpReply, send: Send) -> None:
        self._context.status = reply.code  # which a gateway hides
        if self._adapt:
            reply = await self._adapt(reply)
        headers = _sendable(reply.headers.items())
        if self._context.status == 408:
            headers.append((b"connection", b"close"))
        if reply.code in (204, 304):  # which HTTP forbids a body
            reply = HttpReply(reply.code, {}, b"")
        elif reply.stream is None:
            headers.append((b"content-length", b"%d" % len(reply.data)))
        await send({"type": "http.response.start", "status": reply.code, "headers": headers})

        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        if reply.stream is None:
            await write(reply.data, more=False)
            return
        await write(reply.data)
        frame, last = reply.frame_chunk, b""

        def write_now(chunk: bytes) -> bool:
            return not chunk or self._write_chunk(frame(chunk))

        try:
            async for chunk in reply.stream.rest(write_now):
                await write(frame(chunk))
        except BrokenReplyError as error:
            if reply.frame_error:
                last = reply.frame_error(error)
            else:
                last = framing.last_record(error.last_record(self._api_format), reply.headers)
        await write(last, more=False)


async def ask_handler_for_health(supervisor: Supervisor, request: Request) -> Response | None:
    """Returns the answer of the user's ping handler, or None if that does not come in time."""
    context = RequestContext.of(request.scope)
    call = wire.Call(context.id, {ROUTE: "/ping"}, [("data", b"")], arrived=context.arrived)
    call.path, call.headers = "/ping", dict(request.headers)
    pending = PendingCall(call)
    try:
        with supervisor.running(pending):
            head = await asyncio.wait_for(pending.head(), _PING_SECONDS)
    except RefusalError:
        return None
    except asyncio.TimeoutError:
        logger.warning("The ping handler took over %d s, and was not waited for.", _PING_SECONDS)
        return None
    response = Response(head.data, head.code)
    response.raw_headers += _sendable(head.headers.items())
    return response


def _as_properties(headers: Mapping[str, str]) -> dict[str, str]:
    """Returns the headers in their usual capitals, by which handlers look them up."""
    properties = {k.title().replace("Sagemaker", "SageMaker"): v for k, v in headers.items()}
    pairs = (item.partition("=") for item in properties.get(CUSTOM_ATTRIBUTES, "").split(";"))
    return {key.strip(): value.strip() for key, equals, value in pairs if equals} | properties


def _sendable(headers: Iterable[tuple[str, str]]) -> list[tuple[bytes, bytes]]:
    """Returns the headers that are safe to send. A line break in a user's text would forge more."""
    return [
        (name.encode(), _CONTROL_CHARACTERS.sub(" ", value).strip().encode())
        for name, value in headers
        if _HEADER_NAME.fullmatch(name) and name.lower() not in _OUR_HEADERS
    ]
