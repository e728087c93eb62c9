"""Passes each call through the user's FastAPI app, which may hand it to the built-in handler."""

import asyncio
import importlib
import logging
from collections.abc import Iterator
from contextlib import aclosing
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollserve import framing
from rollserve.api import RollingBatch
from rollserve.api_formats import (
    TGI_ROUTES,
    VLLM_ROUTES,
    api_format_of,
    handler_error,
    route_not_served,
    with_request_id,
)
from rollserve.call_context import holding_handler_lock
from rollserve.config import hosting_standards
from rollserve.config.entry_point import BUILT_IN
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.logs import hide_secrets
from rollserve.messages import Input, Output
from rollserve.messages.deferred import EarlyFailureError
from rollserve.messages.input import ROUTE
from rollserve.worker.calls import WorkerCall, reason_of
from rollserve.worker.djl import DjlHandler
from rollserve.worker.hosting.apps import Apps, build_apps, invocation_route
from rollserve.worker.hosting.engine_client import EngineClient
from rollserve.worker.hosting.needs import require_what_the_code_uses
from rollserve.worker.hosting.threads import on_a_thread
from rollserve.worker.loading import Code

logger = logging.getLogger(__name__)


def load_handler(
    model_dir: Path, mark: str, settings: Settings, placement: dict[str, str]
) -> DjlHandler:
    """Returns the handler for a deployment that `mark` shows to follow the hosting standards."""
    if settings.entry_point or hosting_standards.skips_lmis_code(model_dir):
        other = f"option.entryPoint={settings.entry_point}" if settings.entry_point else "model.py"
        raise StartupError(
            f"{mark} is for AWS's vLLM container, and {other} for another. Remove one of them."
        )
    if (route := invocation_route()) and route not in ("/invocations", *VLLM_ROUTES):
        raise StartupError(
            f"{hosting_standards.INVOCATION_HANDLER}={route} is no route. "
            f"Use one of {', '.join(VLLM_ROUTES)}."
        )
    require_what_the_code_uses(model_dir)
    code = Code(importlib.import_module(BUILT_IN), "handler")
    if apps := build_apps(model_dir, _BuiltInResponse):
        logger.info("Handler: the handlers and middleware of %s, and the built-in one", mark)
        return HostingHandler(apps, code, settings, placement)
    logger.info("%s has no handler or middleware, so the built-in handler serves", mark)
    return DjlHandler(code, settings, placement)


class HostingHandler(DjlHandler):
    """The built-in handler, behind the user's FastAPI app. All calls are tasks of one loop."""

    def __init__(
        self, apps: Apps, code: Code, settings: Settings, placement: dict[str, str]
    ) -> None:
        super().__init__(code, settings, placement)
        self._apps = apps
        self.answers_ping = apps.ping is not None

    @property
    def is_ours(self) -> bool:
        return False

    @property
    def ends_in_built_in(self) -> bool:
        return not self._apps.answers_invocations

    def warm_up(self, properties: dict[str, str]) -> None:
        super().warm_up(properties)
        self.mode = "async"
        batch = self._module._service._batch
        responder = batch.responder if isinstance(batch, RollingBatch) else None
        self._apps.requests.state.engine_client = EngineClient(responder, batch.tokenizer)

    def invoke(self, call: WorkerCall) -> Any:
        message = call.message
        if message.function:  # on a thread, since loading an adapter would block the loop
            return asyncio.to_thread(super().invoke, call)
        route = message.properties[ROUTE]
        if route in TGI_ROUTES:  # which would get past middleware that goes by the path
            reason = f"There is no {route} beside code for AWS's vLLM container. Use /invocations."
            return _json_reply(404, route_not_served("tgi", reason))
        *query, (_, body) = message.content
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.1",
            "method": "GET" if route == "/ping" else "POST",
            "scheme": "http",
            "path": message.path,
            "query_string": urlencode(query).encode(),
            "headers": Headers(message.headers).raw,
            "client": message.client,
            "server": ("localhost", 8080),
            ROUTE: (route == "/invocations" and invocation_route()) or route,
        }
        app = self._apps.ping if route == "/ping" else self._apps.requests
        assert app
        return _answer(call, app, scope, body)

    def failure(self, call: WorkerCall, error: BaseException) -> Output:
        if call.message.function:
            return super().failure(call, error)
        logger.error("The handler failed on request %s", call.message.id, exc_info=error)
        api_format = api_format_of(call.message.properties[ROUTE], "vllm")
        reason = hide_secrets(reason_of(error))
        record = with_request_id(handler_error(api_format, 500, reason), call.message.id)
        output = _json_reply(500, record)
        output._reason = reason
        return output


async def _answer(call: WorkerCall, app: ASGIApp, scope: Scope, body: bytes) -> Output:
    """Calls an app, and writes its reply: whole, or if that is a stream, chunk by chunk.

    Returns the reply only if it is a server error. The app may go on to raise, with the cause.
    """
    unread, head, whole = [body], Output(), bytearray()

    async def receive() -> Message:
        if not unread:  # a client that leaves cancels the whole call
            await asyncio.Event().wait()
        return {"type": "http.request", "body": unread.pop()}

    async def send(message: Message) -> None:
        data, more = message.get("body", b""), message.get("more_body", False)
        if message["type"] == "http.response.start":
            headers = Headers(raw=message["headers"])
            head.code = message["status"]
            head.properties = {name: ", ".join(headers.getlist(name)) for name in headers}
        elif head.code < 400 and "content-length" not in head.properties:
            call.write(data, head, more)
        else:
            whole.extend(data)
            if not more and head.code < 500:  # now, as the app may have background tasks
                call.write(whole, head, more=False)

    await app(scope, receive, send)
    return Output() if call.begun else head.add(whole)


class _BuiltInResponse(Response):
    """The built-in handler's reply to a request, as the user's middleware has left that."""

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        inputs = Input()
        inputs.properties = {**self._request.headers, ROUTE: scope["path"]}
        for key, text in self._request.query_params.multi_items():
            if key != "data":
                inputs.content.add(key, text.encode())
        inputs.content.add("data", await self._request.body())
        async with aclosing(on_a_thread(lambda: _asgi_messages(inputs))) as messages:
            async for message in messages:
                await send(message)


def _asgi_messages(inputs: Input) -> Iterator[Message]:
    """Calls the built-in handler, and yields its reply. The status waits for the first chunk."""
    with holding_handler_lock():
        output = importlib.import_module(BUILT_IN).handle(inputs)
    chunks = iter(output.stream_content or ())
    try:
        first = output.read() if output.stream_content is None else next(chunks, b"")
    except EarlyFailureError as failure:
        output._fail(failure)
        first = output.read()
    is_stream = output.stream_content is not None
    headers = output.properties | ({} if is_stream else {"Content-Length": str(len(first))})
    yield {"type": "http.response.start", "status": output.code, "headers": Headers(headers).raw}
    yield {"type": "http.response.body", "body": first, "more_body": is_stream}
    if is_stream:
        for chunk in chunks:
            yield {"type": "http.response.body", "body": chunk, "more_body": True}
        yield {"type": "http.response.body", "body": b""}


def _json_reply(code: int, record: Any) -> Output:
    return Output(code).add_as_json(record).add_property("Content-Type", framing.JSON)
