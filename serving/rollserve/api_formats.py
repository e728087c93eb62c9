"""The APIs that a route may speak, and the body of every kind of error in each.

Both the front and the workers write errors, so this module imports neither.
"""

from typing import Any, Literal

from pydantic import ConfigDict, with_config
from typing_extensions import NotRequired, TypedDict

from rollserve.errors import ChatTemplateError, GenerationError, RequestError, UnknownAdapterError

# What `/invocations` stands in for: one of LMI's four modes, TGI, or AWS's vLLM container.
Profile = Literal["rolling", "0.23", "async", "dynamic", "tgi", "vllm"]
ApiFormat = Profile | Literal["openai", "anthropic"]
RequestFailure = RequestError | GenerationError

HANDLER_FAILURE = "invoke handler failure"  # LMI's words

_V1 = ("openai", "anthropic")
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
# The routes with a body that AWS's vLLM container has too, beside `/invocations`.
V1_ROUTES = (
    "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages",
    "/v1/messages/count_tokens",
)  # fmt: skip
POOLING_ROUTES = ("/classify", "/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank")
VLLM_ROUTES = V1_ROUTES + POOLING_ROUTES
TGI_ROUTES = ("/", "/generate", "/generate_stream", "/tokenize", "/chat_tokenize", "/health")
# For the front's own statuses: TGI's status, and its type of error.
_TGI_REFUSALS = {
    401: (401, "unauthorized"),
    500: (500, "incomplete_generation"),
    503: (429, "overloaded"),
    504: (504, "incomplete_generation"),
}


@with_config(ConfigDict(extra="forbid"))
class Shape(TypedDict):
    """The base of every JSON object that we write. The OpenAPI page is made from these types."""


class _Error(Shape):
    request_id: NotRequired[str]  # unless it only refuses what was sent


class LmiError(_Error):
    code: int
    error: NotRequired[str]
    type: NotRequired[str]
    message: NotRequired[str]


class TgiError(_Error):
    error: str
    error_type: str


class OpenAiError(_Error):
    error: dict[Literal["message", "type", "param", "code"], Any]


class AnthropicError(_Error):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


ErrorBody = LmiError | TgiError | OpenAiError | AnthropicError


def api_format_of(route: str, profile: Profile = "rolling") -> ApiFormat:
    route = route.partition("/openai")[2] if route.startswith("/endpoints/") else route
    if route.startswith("/v1/messages"):
        return "anthropic"
    if route.startswith("/v1/") or route in POOLING_ROUTES:
        return "openai"
    if route in TGI_ROUTES:
        return "tgi"
    return "openai" if profile == "vllm" else profile


def request_error(api_format: ApiFormat, error: Exception) -> tuple[int, ErrorBody]:
    """Returns the status and body for a request that the built-in handler refuses or fails."""
    refused = isinstance(error, RequestError)
    if api_format in _V1:
        code = 404 if isinstance(error, UnknownAdapterError) else 400 if refused else 500
        return code, _v1_error(api_format, code, str(error))
    if api_format == "tgi":
        if isinstance(error, ChatTemplateError):
            return 422, tgi_error("template_error", f"Template error: {error}")
        if refused:
            return 422, tgi_error("validation", f"Input validation error: {error}")
        return 424, tgi_error("generation", f"Request failed during generation: {error}")
    if api_format == "dynamic":
        return 424, handler_error(api_format, 424, str(error))
    stage = "Input parsing failed:" if api_format == "async" else "Input Parsing failed."
    return 424, stream_error(
        api_format, 424, f"{stage if refused else 'Generation failed.'} {error}"
    )


def handler_error(api_format: ApiFormat, code: int, reason: str) -> ErrorBody:
    """Returns the body for a handler that has raised before its reply began."""
    if api_format in (*_V1, "tgi"):
        return stream_error(api_format, code, reason)
    return LmiError(code=code, message=HANDLER_FAILURE, error=encodable(reason))


def stream_error(api_format: ApiFormat, code: int, reason: str) -> ErrorBody:
    """Returns the last record of a stream that has failed. Every client looks for its `error`."""
    if api_format in _V1:
        return _v1_error(api_format, code, reason)
    if api_format == "tgi":
        return tgi_error("generation", reason)
    return LmiError(error=encodable(reason), code=code)


def front_error(api_format: ApiFormat, code: int, kind: str, message: str) -> tuple[int, ErrorBody]:
    """Returns the status and body for a failure that the front answers. `kind` is DJL's name."""
    if api_format in _V1:
        return code, _v1_error(api_format, code, message)
    if api_format == "tgi":
        code, error_type = _TGI_REFUSALS.get(code, (code, "validation"))
        return code, tgi_error(error_type, message)
    return code, LmiError(code=code, type=kind, message=encodable(message))


def route_not_served(api_format: ApiFormat, reason: str) -> ErrorBody:
    """Returns the body of a 404 for another API's route that this model lacks."""
    is_v1 = api_format in _V1
    return _v1_error(api_format, 404, reason) if is_v1 else tgi_error("not_found", reason)


def with_request_id(body: ErrorBody, request_id: str) -> ErrorBody:
    """Adds the request's id, if it has one. It goes in the body, as SageMaker drops our headers."""
    if request_id:
        body["request_id"] = request_id
    return body


def tgi_error(kind: str, message: str) -> TgiError:
    return TgiError(error=encodable(message), error_type=kind)


def _v1_error(api_format: ApiFormat, code: int, message: str) -> OpenAiError | AnthropicError:
    if api_format == "anthropic":
        kind = _ANTHROPIC_KINDS.get(code, "invalid_request_error" if code < 500 else "api_error")
        return AnthropicError(type="error", error={"type": kind, "message": encodable(message)})
    kind = "invalid_request_error" if code < 500 else "server_error"
    return {"error": {"message": encodable(message), "type": kind, "param": None, "code": code}}


def encodable(message: str) -> str:
    """Escapes any half of a surrogate pair, which an error may quote from a request."""
    return message.encode(errors="backslashreplace").decode()
