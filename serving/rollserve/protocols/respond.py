"""From an Input to a deferred Output: pick the protocol, parse, submit, and write."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

from rollserve import framing
from rollserve.engine.client import EngineClient
from rollserve.engine.types import NO_TOKEN, TokenEvent
from rollserve.errors import GenerationError, RequestError
from rollserve.messages import Input, Output
from rollserve.messages.deferred import DeferredBody, EarlyFailureError, current_turn, out_of_turn
from rollserve.messages.formatters import Formatters
from rollserve.messages.input import ADAPTER, ROUTE
from rollserve.protocols.exchange import Exchange, Served
from rollserve.protocols.formatting import format_input, format_output
from rollserve.protocols.lines import answer_lines, is_lines
from rollserve.protocols.parse import protocol_of, read_body
from rollserve.protocols.trail import Trail

_QUICK_BYTES = 16 << 10  # a body that takes less to parse than a thread to start


class Responder:
    def __init__(self, served: Served, engine: EngineClient, formatters: Formatters) -> None:
        self._served = served
        self._engine = engine
        self._formatters = replace(formatters)

    def __call__(self, requests: list[Input]) -> list[Output]:
        return list(map(self._respond, requests))

    def _respond(self, inputs: Input) -> Output:
        turn, settings = current_turn.get(), self._served.settings
        call_id = (turn and turn.call_id) or inputs.get_property("requestId") or ""
        arrived = (turn and turn.arrived) or time.monotonic()
        until = settings.time_budget and arrived + settings.time_budget
        trail = Trail(call_id, turn.trail, turn.scheduled) if turn else Trail(call_id, None, ())
        start = partial(self._start, trail, count(), until)
        if is_lines(inputs):
            window = 2 * settings.max_rolling_batch_size
            return answer_lines(inputs, partial(start, may_stream=False), window)
        return start(inputs, may_stream=True)

    def _start(
        self,
        trail: Trail,
        lines: Iterator[int],
        until: float | None,
        inputs: Input,
        may_stream: bool,
    ) -> Output:
        line, route = next(lines), inputs.get_property(ROUTE) or "/invocations"
        # Formatters were written for LMI's one route. Other servers' clients need their own shapes.
        formatters = self._formatters if route == "/invocations" else Formatters()
        body: dict[str, Any] = {}

        def exchange_for(body: dict[str, Any]) -> Exchange:
            protocol = protocol_of(route, self._served.settings.profile, body)
            return protocol(self._served, route, _adapter_of(inputs), may_stream)

        exchange = exchange_for(body)
        try:
            if route == "/v1/embeddings":
                raise RequestError(
                    "This model generates text. To embed, set option.task=text-embedding"
                )
            data = inputs.get_as_bytes() or b""
            with out_of_turn() if len(data) > _QUICK_BYTES else nullcontext():
                if formatters.input:
                    body = format_input(formatters.input, inputs, self._served)
                else:
                    body = read_body(data, inputs._media_type == "text/plain")
                exchange = exchange_for(body)
                _parse(exchange, body)
            past, requests = trail.take_up(exchange, line)
        except (RequestError, GenerationError) as error:
            (refusal := Output())._fail(_failure(exchange, error, trail.call_id))
            return refusal

        stream = exchange.streams
        if formatters.output:  # which is told of every token, and may stream whatever was asked
            requests, stream = [replace(r, logprobs=True) for r in requests], may_stream
        report = trail.reporter(requests, exchange.created)
        generation = self._engine.submit(*requests, stream=stream, until=until, report=report)
        events = _begun_in_time(chain(past, generation))
        chunks = exchange.write(events)
        if formatters.output:
            chunks = format_output(formatters.output, exchange, inputs, body, events)
        chunks = _framed(exchange, chunks, generation.cancel, trail.call_id)
        output = Output._defer(DeferredBody(chunks, generation.cancel), stream)
        output.properties = exchange.headers
        return (
            output
            if formatters.output
            else output.add_property("Content-Type", exchange.content_type)
        )


def _adapter_of(inputs: Input) -> str | None:
    given = (key for key in ("adapter", "adapters") if inputs.contains_key(key))
    return inputs.get_property(ADAPTER) or next(map(inputs.get_as_string, given), None)


def _parse(exchange: Exchange, body: dict[str, Any]) -> None:
    try:
        exchange.parse(body)
    except RecursionError:
        raise RequestError("The body is nested too deeply. Flatten it") from None
    except UnicodeEncodeError:
        raise RequestError("The body has half of a surrogate pair. Send whole characters") from None


def _begun_in_time(events: Iterable[TokenEvent]) -> Iterator[TokenEvent]:
    """An empty text is no answer, and its caller should try again."""
    for index, event in enumerate(events):
        if index == 0 and event.token_id == NO_TOKEN:
            raise GenerationError(
                "option.time_budget ran out before the first token. Try later, or send less",
                "timeout",
            )
        yield event


def _framed(
    exchange: Exchange, chunks: Iterator[bytes], cancel: Callable[[], None], call_id: str
) -> Iterator[bytes]:
    begun = False
    try:
        for chunk in chunks:
            begun = True
            yield chunk
    except (GenerationError, RequestError) as error:
        cancel()
        if not begun:
            raise _failure(exchange, error, call_id) from None
        if turn := current_turn.get():
            turn.cause = error.cause
        framed_as = exchange.content_type if exchange.streams else framing.JSON_LINES
        yield framing.frame(exchange.error(error)[2] | _naming(call_id), framed_as, framing.COMPACT)


def _failure(
    exchange: Exchange, error: RequestError | GenerationError, call_id: str
) -> EarlyFailureError:
    code, content_type, record = exchange.error(error)
    if error.cause != "bad_request":
        record |= _naming(call_id)
    body = framing.frame(record, content_type, framing.COMPACT)
    return EarlyFailureError(code, body, content_type, error.cause)


def _naming(call_id: str) -> dict[str, str]:
    """In the body, since SageMaker drops our headers."""
    return {"request_id": call_id} if call_id else {}
