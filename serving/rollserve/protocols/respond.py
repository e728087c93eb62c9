"""From an Input to a deferred Output: pick the protocol, parse, submit, and write."""

import json
from collections.abc import Iterator
from typing import Any

from rollserve import framing
from rollserve.engine.client import EngineClient, Generation
from rollserve.engine.types import ModelCard
from rollserve.errors import GenerationError, RequestError
from rollserve.messages import Input, Output
from rollserve.messages.deferred import DeferredBody, EarlyFailureError
from rollserve.messages.input import ROUTE
from rollserve.protocols.base import Exchange
from rollserve.protocols.completions import CompletionExchange
from rollserve.protocols.lmi import LmiExchange

_EXAMPLE = '{"inputs": "Hello"}'


def respond(inputs: Input, model: ModelCard, engine: EngineClient) -> Output:
    route = inputs.get_property(ROUTE) or "/invocations"
    protocol: type[Exchange] = CompletionExchange if route == "/v1/completions" else LmiExchange
    try:
        body = _read_body(inputs)
        if "prompt" in body and body.get("inputs") is None:
            protocol = CompletionExchange
        exchange = protocol(body, route, model)
    except RequestError as error:
        code, record = protocol.error(error)
        refusal = Output(code, "Invalid request").add_property("Content-Type", framing.JSON)
        return refusal.add(framing.frame(record, framing.JSON, framing.COMPACT), key="data")

    stream = exchange.content_type != framing.JSON
    generation = engine.submit(exchange.request, stream)
    output = Output._defer(DeferredBody(_chunks(exchange, generation), generation.cancel), stream)
    return output.add_property("Content-Type", exchange.content_type)


def _read_body(inputs: Input) -> dict[str, Any]:
    data = inputs.get_as_bytes() or b""
    is_text = (inputs.get_property("Content-Type") or "").lower().startswith("text/plain")
    try:
        text = data.decode(json.detect_encoding(data))
        if is_text and not text.lstrip().startswith("{"):
            return {"inputs": text}
        body = json.loads(text)
    except UnicodeDecodeError as error:
        raise RequestError(f"The body is not UTF-8, at byte {error.start}. Encode it so") from None
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The body is not JSON: {error}. Send, say, {_EXAMPLE}") from None
    if not isinstance(body, dict):
        raise RequestError(f"The body should be a JSON object, such as {_EXAMPLE}")
    return body


def _chunks(exchange: Exchange, generation: Generation) -> Iterator[bytes]:
    begun = False
    try:
        for chunk in exchange.write(generation):
            begun = True
            yield chunk
    except GenerationError as error:
        code, record = exchange.error(error)
        if not begun:
            body = framing.frame(record, framing.JSON, framing.COMPACT)
            raise EarlyFailureError(code, body) from None
        yield framing.frame(record, exchange.content_type, framing.COMPACT)
