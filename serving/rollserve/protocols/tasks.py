"""Answers requests to a model that does not generate: embeddings, reranking and pipelines."""

import base64
import csv
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Protocol
from uuid import uuid4

from pydantic import AliasChoices, BeforeValidator, Field

from rollserve import framing
from rollserve.api_formats import POOLING_ROUTES, api_format_of, request_error, with_request_id
from rollserve.call_context import current_call_id
from rollserve.config.settings import Settings
from rollserve.engine.task_batcher import BatchedModel, Item, TaskBatcher, TaskRequest
from rollserve.errors import GenerationError, RequestError
from rollserve.messages import Input, Output
from rollserve.messages.deferred import DeferredBody, EarlyFailureError
from rollserve.messages.input import ROUTE
from rollserve.messages.output import as_json
from rollserve.protocols import scoring
from rollserve.protocols.completions import Prompts
from rollserve.protocols.fields import check_fields
from rollserve.protocols.lines import answer_lines, is_lines
from rollserve.protocols.parse import parsing, read_json
from rollserve.protocols.replies import Embedding, Embeddings, Usage
from rollserve.protocols.reply_size import check_size
from rollserve.protocols.schema import Integer, Positive, Schema, Text
from rollserve.protocols.scoring import MAX_ITEMS

_NUMBER_BYTES = {"float": 22, "base64": 6}  # in a reply, for each number of a vector
_SEND_FEWER = "Send fewer inputs at a time"


class TaskModel(BatchedModel, Protocol):
    name: str
    task: str
    width: int  # of an embedding

    @property
    def labels(self) -> list[str]: ...

    def tokenize(self, item: Any, truncate: bool, limit: int | None = None) -> Any:
        """Prepares a text, a pair of texts or token ids for `embed` or `rank`."""

    def prompted(self, item: Any, prompt_name: str | None) -> Any:
        """Returns a text behind the model's prompt of that name, or behind its default one."""

    def measure(self, item: Any, parameters: dict[str, Any]) -> tuple[int, int]:
        """Estimates the tokens that `predict` will compute for an input, and its result's bytes."""

    def embed(self, items: Sequence[Any]) -> list[list[float]]: ...

    def rank(self, items: Sequence[Any], raw_scores: bool = False) -> list[list[float]]: ...

    def predict(self, items: Sequence[Any], **parameters: Any) -> list[Any]: ...


class _Parsed(NamedTuple):
    request: TaskRequest
    write: Callable[[list[Any]], Any] = list  # from its results to the reply
    num_bytes: int = 0  # an estimate of the reply


_Few = Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)


class EmbedParameters(Schema):
    normalize: bool | None = Field(
        None, validation_alias=AliasChoices("normalize", "use_activation")
    )
    dimensions: Positive | None = None
    prompt_name: str | None = None


class EmbeddingBody(EmbedParameters):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = None


class EmbedBody(EmbedParameters):
    inputs: Prompts
    truncate: bool = True


def _items(inputs: Any) -> list[Any]:
    items = inputs if isinstance(inputs, list) else [inputs]
    if not all(item and isinstance(item, str | dict) for item in items[:MAX_ITEMS]):
        raise ValueError("Input should be a non-empty text or an object, or a list of those")
    return items


class PipelineBody(Schema):
    inputs: Annotated[list[Any], _Few, BeforeValidator(_items, str | dict[str, Any] | list[Any])]
    parameters: dict[str, Any] = {}  # noqa: RUF012


class Pair(Schema):
    text: Text = Field(validation_alias=AliasChoices("text", "key"))
    text_pair: Text = Field(validation_alias=AliasChoices("text_pair", "value"))


class _Pairs(Schema):
    pairs: Annotated[list[Pair], _Few]


class RerankBody(Schema):
    query: Text
    texts: Annotated[list[Text], _Few]
    top_n: Annotated[Integer, Field(ge=0)] | None = None  # 0 is all, as in vLLM
    truncate: bool = True
    raw_scores: bool = False
    return_text: bool = False


class TaskResponder:
    def __init__(self, model: TaskModel, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._batcher = TaskBatcher(model)

    def __call__(self, requests: list[Input]) -> list[Output]:
        return list(map(self._respond, requests))

    def _respond(self, inputs: Input) -> Output:
        start = partial(self._start, current_call_id() or uuid4().hex)
        if is_lines(inputs):
            return answer_lines(
                inputs,
                start,
                self._settings,
                self._settings.max_rolling_batch_size,
                are_exact=bool(self._model.width),
            )
        return start(inputs)

    def _start(self, group: str, inputs: Input) -> Output:
        try:
            with parsing(inputs.get_as_bytes() or b""):
                parsed = self._parse(inputs.get_property(ROUTE) or "/invocations", _read(inputs))
            check_size(parsed.num_bytes, self._settings, _SEND_FEWER)
        except RequestError as error:
            return Output._failed(self._failure(inputs, error))
        request = parsed.request
        request.group = group
        self._batcher.submit(request)

        def body() -> Iterator[bytes]:
            try:
                yield as_json(parsed.write(request.wait()), indent=None)
            except (RequestError, GenerationError, ValueError) as error:  # the last is for a NaN
                raise self._failure(inputs, error) from None

        deferred = DeferredBody(body(), request.cancel, len(request.inputs), parsed.num_bytes)
        return Output._defer(deferred, stream=False).add_property("Content-Type", framing.JSON)

    def _failure(self, request: Input, error: Exception) -> EarlyFailureError:
        api_format = api_format_of(request.get_property(ROUTE) or "", self._settings.profile)
        is_v1 = api_format in ("openai", "anthropic")
        code, record = request_error(api_format if is_v1 else "dynamic", error)
        if not isinstance(error, RequestError):
            record = with_request_id(record, request.get_property("requestId") or "")
        body = framing.frame(record, framing.JSON)
        return EarlyFailureError(code, body, framing.JSON, getattr(error, "cause", "generation"))

    def _tokenized(self, item: Any, truncate: bool, limit: int | None = None) -> Item:
        encoding = self._model.tokenize(item, truncate, limit)
        return Item(encoding, len(encoding["input_ids"]))

    def _parse(self, route: str, body: Any) -> _Parsed:
        task = self._model.task
        embeds = task == "text-embedding"
        if task == "text-classification":
            by_fields = scoring.route_for(body) if route == "/invocations" else None
            if (by_fields or route) in POOLING_ROUTES:
                return self._scoring(by_fields or route, body)
        if route not in ("/invocations", "/", "/v1/embeddings" if embeds else "/"):
            raise RequestError(
                f"This is a {task} model, which {route} cannot serve. Use /invocations"
            )
        if route == "/v1/embeddings" or (embeds and isinstance(body, dict) and "input" in body):
            embedding = EmbeddingBody.parse(body)
            check_fields("embeddings", body)
            return self._openai_embeddings(embedding)
        if task == "text-classification" and isinstance(body, dict) and "query" in body:
            check_fields("rerank", body)
            return self._reranking(RerankBody.parse(body))
        if task == "text-classification" and (pairs := _pairs(body)):
            return _Parsed(TaskRequest("rank", pairs, partial(self._tokenized, truncate=True)))
        is_whole = isinstance(body, list | str) or (isinstance(body, dict) and "question" in body)
        body = {"inputs": body} if is_whole else body
        if embeds:
            if isinstance(body, dict) and isinstance(body.get("parameters"), dict):
                body = body.pop("parameters") | body
            embed = EmbedBody.parse(body)
            check_fields("embed", body)
            return self._embeddings(embed, isinstance(body["inputs"], str))
        return self._prediction(PipelineBody.parse(body))

    def _prediction(self, body: PipelineBody) -> _Parsed:
        sizes = [self._model.measure(item, body.parameters) for item in body.inputs]
        items = [Item(item, tokens) for item, (tokens, _) in zip(body.inputs, sizes, strict=True)]
        request = TaskRequest("predict", items, lambda item: item, body.parameters)
        written = 0

        def check_result(result: Any) -> None:
            """Checks the reply's real size as it grows, since `measure` could only guess."""
            nonlocal written
            written += len(str(result))
            check_size(written, self._settings, _SEND_FEWER)

        request.check_result = check_result
        return _Parsed(request, num_bytes=sum(num_bytes for _, num_bytes in sizes))

    def _scoring(self, route: str, body: Any) -> _Parsed:
        parsed = scoring.parse(route, body, self._model.name, self._model.labels)
        prepare = self._keeping(parsed.body.truncate_prompt_tokens)
        options = {"raw_scores": not parsed.body.use_activation, "as_configured": True}
        request = TaskRequest("rank", parsed.items, prepare, options)
        return _Parsed(request, lambda rows: parsed.write(rows, _usage(request)))

    def _keeping(self, num_tokens: int | None) -> Callable[[Any], Item]:
        """Returns a function that tokenizes by `truncate_prompt_tokens`. -1 keeps all that fits."""
        limit = None if num_tokens == -1 else num_tokens
        return partial(self._tokenized, truncate=bool(num_tokens), limit=limit)

    def _reranking(self, body: RerankBody) -> _Parsed:
        def write(scores: list[list[float]]) -> Any:
            if body.top_n is None and not body.return_text:
                return scores
            # A selection must say which texts it has. Of two labels, the second is "relevant".
            ranks = [r[1] - r[0] if body.raw_scores and len(r) == 2 else r[-1] for r in scores]
            order = sorted(range(len(scores)), key=lambda index: -ranks[index])
            return [
                {"index": index, "score": ranks[index]}
                | ({"text": body.texts[index]} if body.return_text else {})
                for index in order[: body.top_n or None]
            ]

        pairs = [(body.query, text) for text in body.texts]
        prepare = partial(self._tokenized, truncate=body.truncate)
        return _Parsed(TaskRequest("rank", pairs, prepare, {"raw_scores": body.raw_scores}), write)

    def _embeddings(self, body: EmbedBody, is_one: bool) -> _Parsed:
        def write(vectors: list[list[float]]) -> Any:
            vectors = [self._shaped(vector, body) for vector in vectors]
            return vectors[0] if is_one and self._settings.profile != "async" else vectors

        texts = [self._model.prompted(item, body.prompt_name) for item in body.inputs]
        request = TaskRequest("embed", texts, partial(self._tokenized, truncate=body.truncate))
        return _Parsed(request, write, len(texts) * self._vector_bytes(body, "float"))

    def _openai_embeddings(self, body: EmbeddingBody) -> _Parsed:
        texts = [self._model.prompted(item, body.prompt_name) for item in body.input]
        request = TaskRequest("embed", texts, self._keeping(body.truncate_prompt_tokens))

        def entry(index: int, vector: list[float]) -> Embedding:
            embedding: Any = self._shaped(vector, body)
            if body.encoding_format == "base64":
                embedding = base64.b64encode(
                    struct.pack(f"<{len(embedding)}f", *embedding)
                ).decode()
            return {"object": "embedding", "index": index, "embedding": embedding}

        def write(vectors: list[list[float]]) -> Embeddings:
            data = [entry(*pair) for pair in enumerate(vectors)]
            usage = _usage(request)
            return {"object": "list", "data": data, "model": self._model.name, "usage": usage}

        return _Parsed(request, write, len(texts) * self._vector_bytes(body, body.encoding_format))

    def _vector_bytes(self, body: EmbedParameters, encoding: str) -> int:
        width = self._model.width
        return min(body.dimensions or width, width) * _NUMBER_BYTES[encoding]

    def _shaped(self, vector: list[float], body: EmbedParameters) -> list[float]:
        if body.dimensions and body.dimensions > len(vector):
            raise RequestError(f"dimensions should be at most {len(vector)}, got {body.dimensions}")
        vector = vector[: body.dimensions]
        normalize = self._settings.normalize if body.normalize is None else body.normalize
        length = math.hypot(*vector) if normalize else 1
        return [value / (length or 1) for value in vector]


def _usage(request: TaskRequest) -> Usage:
    return Usage(prompt_tokens=request.num_tokens, total_tokens=request.num_tokens)


def _read(request: Input) -> Any:
    if request._media_type != "text/csv":
        return read_json(request.get_as_bytes() or b"", request._media_type == "text/plain")
    try:
        rows = request._csv_inputs()
    except (ValueError, csv.Error) as error:
        raise RequestError(f"The CSV cannot be read: {error}") from None
    if not rows:
        raise RequestError("The CSV needs a header, such as `inputs`, and a row beneath it")
    return rows


def _pairs(body: Any) -> list[tuple[str, str]] | None:
    """Returns the body's pairs of texts, or None unless it is one or a list of them."""
    listed = body if isinstance(body, list) else [body]
    if not (listed and isinstance(listed[0], dict) and listed[0].keys() & {"text_pair", "value"}):
        return None
    return [(pair.text, pair.text_pair) for pair in _Pairs.parse({"pairs": listed}).pairs]
