"""The types of the JSON objects in replies. The API handlers build them, and OpenAPI lists them."""

from typing import Any, Generic, Literal, TypeVar

from typing_extensions import NotRequired

from rollserve.api_formats import Shape
from rollserve.engine.types import FinishReason


class LmiToken(Shape):
    id: int
    text: str
    log_prob: float | None
    special_token: NotRequired[bool]


class TgiToken(Shape):
    id: int
    text: str
    logprob: float | None
    special: NotRequired[bool]


AnyToken = LmiToken | TgiToken
OpenAiReason = Literal["stop", "length", "time_budget"]
ChatReason = FinishReason | Literal["stop", "tool_calls"]


class Details(Shape):
    """How a sequence ended. Its fields and kind of token depend on the route and the profile."""

    finish_reason: FinishReason | OpenAiReason | None
    generated_tokens: int
    generated_text: NotRequired[str]
    inputs: NotRequired[str]
    input_length: NotRequired[int]
    seed: NotRequired[int | None]
    tokens: NotRequired[list[AnyToken]]
    prefill: NotRequired[list[AnyToken]]
    top_tokens: NotRequired[list[list[AnyToken]]]
    best_of_sequences: NotRequired[list["Details"]]


class Generated(Shape):
    generated_text: str
    details: NotRequired[Details]
    finish_reason: NotRequired[Literal["time_budget"]]


class TokenRecord(Shape):
    """One record of a stream. The last has the whole text."""

    index: NotRequired[int]
    token: AnyToken
    top_tokens: NotRequired[list[AnyToken]]
    generated_text: NotRequired[str | None]
    details: NotRequired[Details | None]


class Outputs(Shape):
    outputs: list[str]
    finish_reason: NotRequired[Literal["time_budget"]]


class TokenSpan(Shape):
    id: int
    text: str
    start: int
    stop: int


class TokenizedChat(Shape):
    tokenize_response: list[TokenSpan]
    templated_text: str


class CachedTokens(Shape):
    cached_tokens: int


class Usage(Shape):
    prompt_tokens: int
    completion_tokens: NotRequired[int]
    total_tokens: int
    prompt_tokens_details: NotRequired[CachedTokens]


class CompletionLogprobs(Shape):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(Shape):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: OpenAiReason | None


class Logprob(Shape):
    token: str
    logprob: float
    bytes: list[int]
    top_logprobs: NotRequired[list["Logprob"]]


class ChatLogprobs(Shape):
    content: list[Logprob]


class FunctionCall(Shape):
    name: NotRequired[str]
    arguments: str


class ToolCall(Shape):
    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class AssistantMessage(Shape):
    role: NotRequired[Literal["assistant"]]
    content: NotRequired[str | None]
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]


class ChatChoice(Shape):
    """A whole reply has `message`, and a stream's chunk `delta`."""

    index: int
    message: NotRequired[AssistantMessage]
    delta: NotRequired[AssistantMessage]
    logprobs: ChatLogprobs | None
    finish_reason: ChatReason | None


OpenAiObject = Literal["text_completion", "chat.completion", "chat.completion.chunk"]
ChoiceT = TypeVar("ChoiceT")


class OpenAiReply(Shape, Generic[ChoiceT]):
    """A whole reply, or a chunk of a stream."""

    id: str
    object: OpenAiObject
    created: int
    model: str
    system_fingerprint: str
    choices: list[ChoiceT]
    usage: NotRequired[Usage]


Completion = OpenAiReply[CompletionChoice]
ChatCompletion = OpenAiReply[ChatChoice]


class Embedding(Shape):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class Embeddings(Shape):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


class Scores(Shape):
    """vLLM's reply to `/classify` and `/score`."""

    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[dict[str, Any]]
    usage: Usage


class Ranked(Shape):
    index: int
    document: dict[str, str]
    relevance_score: float


class Reranked(Shape):
    id: str
    model: str
    usage: Usage
    results: list[Ranked]
