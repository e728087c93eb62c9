"""Completes FastAPI's OpenAPI document, for the routes whose bodies the front passes on unread.

The requests' schemas are the very classes that parse them in the worker.
"""

from typing import Any, NamedTuple

from fastapi import FastAPI
from pydantic import TypeAdapter

from rollserve import framing
from rollserve.api_formats import (
    POOLING_ROUTES,
    AnthropicError,
    LmiError,
    OpenAiError,
    TgiError,
    api_format_of,
)
from rollserve.config.settings import Settings

_REFERENCE = "#/components/schemas/{model}"
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}


class _Operation(NamedTuple):
    request: Any
    replies: dict[str, Any]  # by content type; of a stream, the shape of one record
    error: Any


def describe_bodies(app: FastAPI, settings: Settings) -> None:
    from_routes = app.openapi

    def openapi() -> dict[str, Any]:
        if app.openapi_schema is None:
            _complete(from_routes(), _operations(settings))  # which FastAPI has kept
        return from_routes()

    app.openapi = openapi  # type: ignore[method-assign]


def _operations(settings: Settings) -> dict[str, _Operation]:
    """Returns each route's bodies. It imports late, as only this page needs the protocols here."""
    from rollserve.protocols import replies as r
    from rollserve.protocols.chat import ChatBody
    from rollserve.protocols.completions import CompletionBody
    from rollserve.protocols.lmi import LmiBody
    from rollserve.protocols.messages_body import CountedBody, MessagesBody
    from rollserve.protocols.responses_body import ResponsesBody
    from rollserve.protocols.scoring import ClassifyBody, ScoreBody, VllmRerankBody
    from rollserve.protocols.tasks import EmbeddingBody, PipelineBody, RerankBody
    from rollserve.protocols.tgi import TgiBody
    from rollserve.server.adapters import AdapterFields
    from rollserve.server.management import ModelFields

    whole, lines, events = framing.JSON, framing.JSON_LINES, framing.SSE
    chunk = r.ChatCompletion | r.Completion | OpenAiError
    record = r.TokenRecord | r.Outputs | LmiError | TgiError | chunk
    pooled = r.Embeddings | r.Scores | r.Reranked
    invocation = _Operation(
        (TgiBody if settings.profile == "tgi" else LmiBody)
        | ChatBody
        | CompletionBody
        | EmbeddingBody
        | PipelineBody
        | RerankBody
        | ClassifyBody
        | ScoreBody
        | VllmRerankBody,
        {
            whole: r.Generated | r.ChatCompletion | r.Completion | pooled | list[Any],
            lines: record | r.Generated,
            events: record,
        },
        LmiError | TgiError | OpenAiError,
    )
    as_published = dict.fromkeys((whole, events), dict[str, Any])  # by OpenAI and by Anthropic
    token = {events: r.TokenRecord | TgiError}
    scoring = {"classify": ClassifyBody, "score": ScoreBody, "rerank": VllmRerankBody}
    adapter = _Operation(AdapterFields, {}, LmiError)
    return {
        **dict.fromkeys(
            ("/invocations", "/predictions/{model}", "/models/{name}/invoke"), invocation
        ),
        "/endpoints/{endpoint}/invocations": invocation._replace(error=dict[str, Any]),
        "/endpoints/{endpoint}/invocations-response-stream": _Operation(
            invocation.request, {"application/vnd.amazon.eventstream": bytes}, dict[str, Any]
        ),
        "/": _Operation(TgiBody, {whole: list[r.Generated], **token}, TgiError),
        "/generate": _Operation(TgiBody, {whole: r.Generated}, TgiError),
        "/generate_stream": _Operation(TgiBody, token, TgiError),
        "/tokenize": _Operation(TgiBody, {whole: list[r.TokenSpan]}, TgiError),
        "/chat_tokenize": _Operation(ChatBody, {whole: r.TokenizedChat}, TgiError),
        "/v1/chat/completions": _Operation(
            ChatBody,
            {whole: r.ChatCompletion, events: r.ChatCompletion | OpenAiError},
            OpenAiError,
        ),
        "/v1/completions": _Operation(
            CompletionBody,
            {whole: r.Completion, events: r.Completion | OpenAiError},
            OpenAiError,
        ),
        "/v1/responses": _Operation(ResponsesBody, as_published, OpenAiError),
        "/v1/messages": _Operation(MessagesBody, as_published, AnthropicError),
        "/v1/messages/count_tokens": _Operation(
            CountedBody, {whole: dict[str, int]}, AnthropicError
        ),
        "/v1/embeddings": _Operation(EmbeddingBody, {whole: r.Embeddings}, OpenAiError),
        **{
            route: _Operation(body, {whole: r.Scores | r.Reranked}, OpenAiError)
            for name, body in scoring.items()
            for route in POOLING_ROUTES
            if route.endswith(name)
        },
        **{
            f"/endpoints/{{endpoint}}{component}/openai/v1/{{path}}": _Operation(
                ChatBody, as_published, OpenAiError | AnthropicError
            )
            for component in ("", "/inference-components/{component}")
        },
        "/models": _Operation(ModelFields, {}, LmiError),
        **dict.fromkeys(("/adapters", "/models/{model}/adapters"), adapter),
    }


def _complete(document: dict[str, Any], operations: dict[str, _Operation]) -> None:
    errors = {"rolling": LmiError, "tgi": TgiError, "openai": OpenAiError}
    kinds = set(errors.values()) | {
        k for o in operations.values() for k in (o.request, o.error, *o.replies.values())
    }
    schemas, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds], ref_template=_REFERENCE
    )
    document["components"] = {"schemas": definitions["$defs"]}
    _rename_bounds(definitions)

    def content(kinds: dict[str, Any]) -> dict[str, Any]:
        return {
            "content": {t: {"schema": schemas[kind, "validation"]} for t, kind in kinds.items()}
        }

    for path, methods in document["paths"].items():
        for method, entry in methods.items():
            operation = operations.get(path) if method == "post" else None
            responses = entry["responses"]
            responses.pop("422", None)  # FastAPI's own, which we never give
            responses["default"] = {"description": "An error"}
            if operation:
                responses["default"] |= content({framing.JSON: operation.error})
            elif path != "/ping":
                responses["default"] |= content(
                    {framing.JSON: errors[api_format_of(path, "rolling")]}
                )
            if path.startswith("/models/{model}"):
                model = {
                    "name": "model",
                    "in": "path",
                    "required": True,
                    "schema": {"type": "string"},
                }
                entry.setdefault("parameters", []).insert(0, model)
            if operation:
                entry["requestBody"] = content({framing.JSON: operation.request})
            if operation and operation.replies:
                about = "The reply. A stream's schema is that of each record."
                responses["200"] = {"description": about, **content(operation.replies)}


def _rename_bounds(schema: Any) -> None:
    """Gives numeric bounds JSON Schema's names. Behind a validator, pydantic uses its own."""
    if isinstance(schema, dict):
        schema |= {_BOUNDS[name]: schema.pop(name) for name in _BOUNDS.keys() & schema.keys()}
        schema = list(schema.values())
    for member in schema if isinstance(schema, list) else ():
        _rename_bounds(member)
