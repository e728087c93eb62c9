"""Answers generation requests: picks the API, parses the body, and submits it to the engine."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from rollserve.api_formats import POOLING_ROUTES
from rollserve.call_context import current_call, current_call_id
from rollserve.engine.client import EngineClient
from rollserve.engine.types import Adapter
from rollserve.errors import GenerationError, RequestError
from rollserve.messages import Input, Output
from rollserve.messages.deferred import DeferredBody
from rollserve.messages.formatters import Formatters
from rollserve.messages.input import ADAPTER, ROUTE, SESSION
from rollserve.protocols.base import ApiHandler, ServedModel
from rollserve.protocols.formatting import (
    OPT_IN_ROUTES,
    UNFORMATTED_ROUTES,
    adapters_in,
    content_type_of,
    format_input,
    format_output,
    original_body,
)
from rollserve.protocols.identity import cache_salt
from rollserve.protocols.lines import answer_lines, is_lines
from rollserve.protocols.parse import parsing, protocol_of, read_body
from rollserve.protocols.reply_writer import ReplyWriter, early_failure
from rollserve.protocols.resume_log import ResumeLog
from rollserve.protocols.startup import check_defaults

_OPENAI_FIELDS = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}


class _Loaded(NamedTuple):
    """The model and its adapters' formatters. Replaced whole, so that the two always match."""

    served: ServedModel
    formatters: Mapping[str, Formatters]  # of the adapters that have any


class Responder:
    """Turns each Input into a deferred Output, whose body the engine goes on to generate."""

    def __init__(self, served: ServedModel, engine: EngineClient, formatters: Formatters) -> None:
        check_defaults(served)
        self._loaded = _Loaded(served, {})
        self.engine = engine
        self._formatters = replace(formatters)

    @property
    def served(self) -> ServedModel:
        return self._loaded.served

    @property
    def adapters(self) -> Mapping[str, Adapter]:
        return self._loaded.served.adapters

    def add_adapter(self, name: str, weights: Adapter, formatters: Formatters) -> None:
        """Adds an adapter, in place of any that has this name."""
        served, others = self._without(name)
        served = replace(served, adapters={**served.adapters, name: weights})
        self._loaded = _Loaded(served, {**others, name: formatters} if formatters else others)

    def remove_adapter(self, name: str) -> None:
        self._loaded = self._without(name)

    def _without(self, name: str) -> _Loaded:
        served, formatters = self._loaded
        adapters = {other: each for other, each in served.adapters.items() if other != name}
        kept = {other: each for other, each in formatters.items() if other != name}
        return _Loaded(replace(served, adapters=adapters), kept)

    def __call__(self, requests: list[Input]) -> list[Output]:
        return list(map(self._respond, requests))

    def _respond(self, inputs: Input) -> Output:
        context, settings = current_call.get(), self._loaded.served.settings
        call_id = current_call_id() or inputs.get_property("requestId") or ""
        arrived = context.arrived if context and context.arrived else time.monotonic()
        until = arrived + settings.time_budget if settings.time_budget else None
        resume_log = ResumeLog(call_id, context.resume if context else None)
        start = partial(self._start, resume_log, count(), until)
        if is_lines(inputs):
            return answer_lines(
                inputs, partial(start, may_stream=False), settings, self.engine.max_batch_size
            )
        return start(inputs, may_stream=True)

    def _start(
        self,
        resume_log: ResumeLog,
        lines: Iterator[int],
        until: float | None,
        inputs: Input,
        may_stream: bool,
    ) -> Output:
        line, route = next(lines), inputs.get_property(ROUTE) or "/invocations"
        served, _ = loaded = self._loaded
        body: dict[str, Any] = {}

        def handler_for(body: dict[str, Any], route: str) -> ApiHandler:
            protocol = protocol_of(route, served.settings.profile, body)
            return protocol(served, route, _adapter_of(inputs), may_stream)

        handler = handler_for(body, route)
        try:
            if route == "/v1/embeddings":
                raise RequestError(
                    "This model generates text. To embed, set option.task=text-embedding"
                )
            if route in POOLING_ROUTES:
                raise RequestError(f"This model generates text, and {route} needs a classifier")
            data = inputs.get_as_bytes() or b""
            with parsing(data):
                choose = partial(self._formatters_for, route, loaded.formatters)
                formatters = choose(_adapters_named(inputs, loaded))
                if formatters.input:
                    body = format_input(formatters.input, inputs, served)
                    bodies = [original_body(inputs), body]
                    if route in _OPENAI_FIELDS and _OPENAI_FIELDS[route] not in body:
                        route = "/invocations"  # where the body picks the schema, as on all LMI's
                else:
                    body = read_body(data, inputs._media_type == "text/plain")
                    bodies = [body]
                handler = handler_for(body, route)
                _parse(handler, body)
                salt = cache_salt(handler, bodies, inputs.get_property(SESSION))
            if loaded.formatters and not all(
                any(choose([name]) == formatters for name in names)
                for names in _adapters_used(handler)
            ):
                raise RequestError(
                    "The adapter that would answer is not the one whose formatters were chosen. "
                    f"Name it once, in adapters or in the header {ADAPTER}"
                )
            past, requests = resume_log.resume(handler, line)
        except (RequestError, GenerationError) as error:
            return Output._failed(early_failure(handler, error, resume_log.call_id))

        stream, requests = handler.streams, [replace(r, salt=salt) for r in requests]
        if formatters.output:  # which is told of every token, and may stream whatever was asked
            requests, stream = [replace(r, logprobs=True) for r in requests], may_stream
        report = resume_log.reporter(requests, handler.created)
        generation = self.engine.submit(
            *requests, past=past, stream=stream, until=until, report=report
        )
        writer = ReplyWriter(handler, generation, resume_log.call_id)
        content_type: str | None = handler.content_type
        chunks = writer.all_chunks()
        if formatters.output:
            content_type = content_type_of(formatters.output, handler)
            formatted = format_output(formatters.output, handler, inputs, body, generation)
            chunks = writer.formatted_chunks(formatted)
        # One thread pushes all streams. The user's code, or a chunk that lists a whole prompt's
        # log-probabilities, would hold the others up, and so gets a thread of its own.
        is_quick = not (formatters.output or any(r.prompt_logprobs for r in requests))
        deferred = DeferredBody(
            chunks,
            generation.cancel,
            len(requests),
            handler.expected_bytes,
            push_source=writer if stream and is_quick else None,
        )
        output = Output._defer(deferred, stream)
        output.properties = handler.headers
        return output.add_property("Content-Type", content_type) if content_type else output

    def _formatters_for(
        self, route: str, of_adapters: Mapping[str, Formatters], names: list[str]
    ) -> Formatters:
        if route in UNFORMATTED_ROUTES:
            return Formatters()
        base = self._formatters.on(route)
        first, *others = [
            of_adapters.get(name, Formatters()).on(route).over(base) for name in names or [""]
        ]
        if any(other != first for other in others):
            raise RequestError(
                "adapters names some that have different formatters. Send a request for each"
            )
        used = filter(None, (first.input, first.output))
        if route in OPT_IN_ROUTES and not all(getattr(f, "formatted_routes", ()) for f in used):
            raise RequestError(
                f"The model has formatters that were not written for {route}. Use "
                "/v1/chat/completions, or give each formatter the routes that it is for"
            )
        return first


def _adapters_named(inputs: Input, loaded: _Loaded) -> list[str]:
    """Returns the adapters that a request names as it arrives. LMI chooses formatters by those."""
    if not loaded.formatters:  # then the body need not be read twice
        return []
    named = _adapter_of(inputs) or adapters_in(inputs, loaded.served.adapters) or []
    return list(set(map(str, named))) if isinstance(named, list) else [str(named)]


def _adapters_used(handler: ApiHandler) -> Iterator[list[str]]:
    """Yields the names of each sequence's adapter. Adapters with the same weights share them."""
    loaded = handler.served.adapters.items()
    for reply in handler.replies:
        yield [name for name, weights in loaded if weights is reply.request.adapter] or [""]


def _adapter_of(inputs: Input) -> str | None:
    given = (key for key in ("adapter", "adapters") if inputs.contains_key(key))
    return inputs.get_property(ADAPTER) or next(map(inputs.get_as_string, given), None)


def _parse(handler: ApiHandler, body: dict[str, Any]) -> None:
    try:
        handler.parse(body)
    except RecursionError:
        raise RequestError("The body is nested too deeply. Flatten it") from None
    except UnicodeEncodeError:
        raise RequestError("The body has half of a surrogate pair. Send whole characters") from None
