"""From an Input to a deferred Output: pick the protocol, parse, submit, and write."""

from collections.abc import Iterator

from rollserve import framing
from rollserve.engine.client import EngineClient, Generation
from rollserve.engine.types import ModelCard
from rollserve.errors import GenerationError, RequestError
from rollserve.messages import Input, Output
from rollserve.messages.deferred import DeferredBody, EarlyFailureError
from rollserve.messages.input import ROUTE
from rollserve.protocols.base import Exchange
from rollserve.protocols.lines import Lines, is_lines
from rollserve.protocols.parse import protocol_of, read_body


def respond(inputs: Input, model: ModelCard, engine: EngineClient) -> Output:
    route = inputs.get_property(ROUTE) or "/invocations"
    data = inputs.get_as_bytes() or b""
    content_type = (inputs.get_property("Content-Type") or "").partition(";")[0].strip().lower()
    is_text = content_type == "text/plain"
    if is_lines(data, content_type):
        lines = Lines(data, is_text, route, model, engine)
        output = Output._defer(DeferredBody(lines.replies(), lines.cancel), stream=False)
        return output.add_property("Content-Type", framing.JSON_LINES)

    body = {}
    try:
        body = read_body(data, is_text)
        exchange = protocol_of(route, body)(body, route, model)
    except RequestError as error:
        code, record = protocol_of(route, body).error(error)
        refusal = Output(code, "Invalid request").add_property("Content-Type", framing.JSON)
        return refusal.add(framing.frame(record, framing.JSON, framing.COMPACT), key="data")

    stream = exchange.content_type != framing.JSON
    generation = engine.submit(exchange.request, stream)
    output = Output._defer(DeferredBody(_chunks(exchange, generation), generation.cancel), stream)
    return output.add_property("Content-Type", exchange.content_type)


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
