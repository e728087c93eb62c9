"""Calls a user's formatters, in whichever of LMI's signatures they were written."""

import inspect
import json
import logging
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from rollserve import framing
from rollserve.call_context import current_call_id, holding_handler_lock
from rollserve.config.settings import Settings
from rollserve.engine.types import TokenEvent
from rollserve.errors import GenerationError, RequestError, describe
from rollserve.messages import Input
from rollserve.messages.formatters import Formatter
from rollserve.messages.output import as_bytes
from rollserve.messages.request_io import Sequence, TextGenerationOutput, TextInput
from rollserve.protocols.base import ApiHandler, ServedModel, best_first, token_of
from rollserve.protocols.completions import CompletionHandler
from rollserve.protocols.openai import OpenAiHandler
from rollserve.protocols.parse import read_body
from rollserve.protocols.replies import OpenAiReply

logger = logging.getLogger(__name__)

# These generate nothing. On every other route a formatter runs, since it may be a guard.
UNFORMATTED_ROUTES = ("/tokenize", "/chat_tokenize", "/v1/messages/count_tokens")
# A formatter that was written for other bodies would let these pass unseen, so it must name them.
OPT_IN_ROUTES = ("/v1/responses", "/v1/messages")


def configs_of(settings: Settings) -> SimpleNamespace:
    """Returns the settings, as LMI's handlers name them."""
    return SimpleNamespace(**dict(settings), model_id_or_path=settings.model_id or ".")


def format_input(formatter: Formatter, inputs: Input, served: ServedModel) -> dict[str, Any]:
    """Calls an input formatter, and returns the body that its result stands for."""
    pretrained = served.model_info.tokenizer.pretrained
    offered = {
        "tokenizer": pretrained,
        "configs": configs_of(served.settings),
        "rolling_batch": SimpleNamespace(get_tokenizer=lambda: pretrained),
        "is_rolling_batch": True,
    }
    first, *others = inspect.signature(formatter).parameters.values()
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in others):
        offered = {p.name: offered[p.name] for p in others if p.name in offered}
    if first.annotation is first.empty:
        takes_dict = "payload" in first.name or served.settings.profile == "async"
    else:
        takes_dict = "Input" not in str(first.annotation)
    given = read_body(inputs.get_as_bytes() or b"", is_text=False) if takes_dict else inputs
    with _calling("input", RequestError):
        result = formatter(given, **offered)
        if isinstance(result, dict):
            return keeping_adapters(result, inputs, served.adapters)
        if not isinstance(result, TextInput):
            raise TypeError(f"it should return a TextInput or a dict, not {type(result).__name__}")
        chosen = {"output_formatter": result.output_formatter}
        parameters = dict(result.parameters) | (
            chosen if isinstance(result.output_formatter, str) else {}
        )
    body = {
        "inputs": result.input_text,
        "parameters": parameters,
        "stream": parameters.get("stream"),
        **({"adapters": result.adapters} if result.adapters else {}),
    }
    return keeping_adapters(body, inputs, served.adapters)


def keeping_adapters(body: dict[str, Any], inputs: Input, loaded: Container[str]) -> dict[str, Any]:
    """Puts back the request's adapters, if a formatter that knows nothing of them dropped them."""
    named = adapters_in(inputs, loaded)
    is_said = "adapters" in body or "adapter" in body or _named(body, loaded) not in (None, named)
    return body if is_said or not named else body | {"adapters": named}


def adapters_in(inputs: Input, loaded: Container[str]) -> Any:
    """Returns the adapter name, or list of names, in a body that no formatter has yet seen."""
    return _named(original_body(inputs), loaded)


def original_body(inputs: Input) -> dict[str, Any]:
    """Returns the request's JSON object, or {} for another body, which a formatter may take."""
    try:
        return read_body(inputs.get_as_bytes() or b"", is_text=False)
    except RequestError:
        return {}


def _named(body: dict[str, Any], loaded: Container[str]) -> Any:
    parameters, model = body.get("parameters"), body.get("model")
    by_id = parameters.get("adapter_id") if isinstance(parameters, dict) else None
    by_model = model if isinstance(model, str) and model in loaded else None
    return body.get("adapters") or body.get("adapter") or by_id or by_model


def format_output(
    formatter: Formatter,
    handler: ApiHandler,
    inputs: Input,
    body: dict[str, Any],
    events: Iterable[TokenEvent],
) -> Iterator[bytes]:
    if (write := _writer(formatter)) is None:
        yield from _by_record(formatter, handler, events)
        return
    for output in _outputs(handler, inputs, body, events):
        with _calling("output", GenerationError):
            chunk = as_bytes(write(output) or "")
        if chunk:
            yield chunk


def content_type_of(formatter: Formatter, handler: ApiHandler) -> str | None:
    """Returns a formatted reply's content type. LMI gives one only in async mode."""
    if _writer(formatter):
        return None
    return framing.JSON_LINES if handler.streams else framing.JSON


def _writer(formatter: Formatter) -> "_ByOutput | None":
    """Adapts a formatter by its signature. Returns None for one in async mode's style."""
    first, *others = parameters = list(inspect.signature(formatter).parameters.values())
    annotation = str(first.annotation)
    if "RequestOutput" in annotation or "TextGenerationOutput" in annotation:
        return _ByOutput(formatter)
    if len(others) >= 4:
        return _ByOutput(_by_token(formatter, len(parameters)))
    return _ByOutput(formatter) if first.name == "request_output" else None


@contextmanager
def _calling(which: str, failure: type[RequestError | GenerationError]) -> Iterator[None]:
    with holding_handler_lock():
        try:
            yield
        except Exception as error:
            logger.exception("The %s formatter failed on request %s", which, current_call_id())
            raise failure(f"The {which} formatter failed: {describe(error)}", "formatter") from None


def _outputs(
    handler: ApiHandler, inputs: Input, body: dict[str, Any], events: Iterable[TokenEvent]
) -> Iterator[TextGenerationOutput]:
    """Yields the formatter's argument after each token: the same object, updated."""
    first, given = handler.replies[0], body.get("parameters")
    parameters = dict(given if isinstance(given, dict) else {} if "inputs" in body else body)
    request_id = inputs.get_property("requestId") or first.request.id
    request = TextInput(
        request_id,
        request_id,
        parameters=parameters | {"stream": bool(body.get("stream"))},
        server_parameters=parameters,
        tgi_compat=handler.served.settings.tgi_compat,
        input_text=body.get("inputs") or first.prompt,
        input_ids=list(first.request.prompt),
        adapters=handler.adapter or body.get("adapters"),
        tokenizer=first.tokenizer.pretrained,
    )
    sequences = {reply.index: Sequence() for reply in handler.replies}
    output = TextGenerationOutput(request_id, request, sequences=sequences)
    for event in events:
        reply = handler.record(event)
        sequence, token = sequences[reply.index], token_of(event)
        token.request_id = request_id
        sequence.tokens.append(token)
        sequence.cumulative_log_prob += event.logprob or 0
        sequence.finish_reason = event.finish_reason
        if reply.request.top_logprobs:
            sequence.top_tokens.append(reply.top_tokens(event.score))
        if reply.request.prompt_logprobs and not output.prompt_tokens_details:
            output.prompt_tokens_details = reply.prompt_tokens()
        if all(sequence.finish_reason for sequence in sequences.values()):
            ranked = [r.index for r in best_first(handler.replies, lambda r: r.logprob)]
            output.best_sequence_index, *output.other_sequences_indices = ranked
            output.finished = True
        # Until then there is no telling which of several sequences is the best.
        if output.finished or len(sequences) == 1:
            yield output


class _ByOutput:
    def __init__(self, formatter: Formatter) -> None:
        self._formatter = formatter

    def __call__(self, output: TextGenerationOutput) -> Any:
        """Calls the formatter, whether it unpacks `get_next_token()` to three values or to four.

        LMI 0.29 gave three, and later versions four. Only a failure to unpack tells which.
        """
        read = [sequence._tokens_read for sequence in output.sequences.values()]
        try:
            return self._formatter(output)
        except ValueError as error:
            if not str(error).startswith("too many values to unpack (expected 3"):
                raise
        for sequence, count in zip(output.sequences.values(), read, strict=True):
            sequence._tokens_read, sequence._gives_index = count, False
        return self._formatter(output)


def _by_token(formatter: Formatter, num_arguments: int) -> Formatter:
    def write(output: TextGenerationOutput) -> bytes:
        sequence, chunks = output.sequences[output.best_sequence_index], []
        while sequence.has_next_token():
            token, _, is_first, is_last = sequence.get_next_token()
            text, details = "", {}
            if is_last:
                text = "".join(token.text for token in sequence.tokens)
            if is_last and output.input.parameters.get("details"):
                details = {
                    "finish_reason": sequence.finish_reason,
                    "tokens": output.get_tokens_as_dict(output.best_sequence_index),
                    "generated_tokens": len(sequence.tokens),
                    "inputs": output.input.input_text,
                    "parameters": output.input.parameters,
                    "prompt_tokens": len(output.input.input_ids),
                }
            arguments = (token, is_first, is_last, details, text, output.request_id)
            chunks.append(as_bytes(formatter(*arguments[:num_arguments]) or ""))
        return b"".join(chunks)

    return write


def _by_record(
    formatter: Formatter, handler: ApiHandler, events: Iterable[TokenEvent]
) -> Iterator[bytes]:
    """Calls an async-mode formatter with OpenAI's whole reply, or each line of its stream."""
    writer = (
        handler if isinstance(handler, OpenAiHandler) else CompletionHandler.in_place_of(handler)
    )

    def records() -> Iterator[OpenAiReply[Any]]:
        for event in events:
            reply = writer.record(event)
            if writer.streams:
                yield from writer.event_records(reply, event)
        yield from writer.end_records()

    def arguments() -> Iterator[Any]:
        for record in records():
            text = json.dumps(record, ensure_ascii=False, separators=framing.COMPACT)
            yield f"data: {text}\n\n" if writer.streams else json.loads(text, object_hook=_Model)
        if writer.streams:
            yield "data: [DONE]\n\n"

    for argument in arguments():
        with _calling("output", GenerationError):
            result = formatter(argument)
            if hasattr(result, "model_dump_json"):
                result = result.model_dump_json()
            elif result and not isinstance(result, str | bytes):
                result = json.dumps(result, ensure_ascii=False)
            chunk = as_bytes(result or "")
        if chunk:
            yield chunk + b"\n"


class _Model(dict[str, Any]):
    """A dict that acts as a pydantic model. LMI passes the latter and documents the former."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def model_dump(self, **_: Any) -> Any:
        return json.loads(self.model_dump_json())

    def model_dump_json(self, **_: Any) -> str:
        return json.dumps(self, ensure_ascii=False, separators=framing.COMPACT)
