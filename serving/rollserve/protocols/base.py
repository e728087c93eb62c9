"""What the protocols share: reading a body, the common parameters, and building a request."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Protocol, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)

from rollserve.engine.types import ModelCard, Request, SamplingParams, TokenEvent
from rollserve.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_TOKENS = 1024
MAX_STOP_LENGTH = 1024


class Exchange(Protocol):
    """One request, parsed, and the writer of its reply."""

    request: Request
    content_type: str  # a stream's, unless it is plain JSON

    def __init__(self, body: dict[str, Any], route: str, model: ModelCard) -> None: ...

    def write(self, events: Iterable[TokenEvent]) -> Iterator[bytes]: ...

    @staticmethod
    def error(error: Exception) -> tuple[int, dict[str, Any]]:
        """The status and the record for a RequestError or a GenerationError."""


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _only_one(value: int) -> int:
    if value != 1:
        raise ValueError("Input should be 1, since a request makes one sequence")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_not_a_boolean)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_boolean)]
One = Annotated[Integer, AfterValidator(_only_one)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOP_STRINGS, fail_fast=True),
    BeforeValidator(_listed),
]
# Checked without a call to Python, or an error, for each: a body can hold millions.
TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]
SchemaT = TypeVar("SchemaT", bound="Schema")


class Schema(BaseModel):
    """Unknown fields are ignored, and null means unset."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data

    @classmethod
    def parse(cls: type[SchemaT], body: dict[str, Any]) -> SchemaT:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise RequestError("; ".join(map(_explain, error.errors()[:4]))) from None


def _explain(detail: Any) -> str:
    field = ".".join(map(str, detail["loc"]))
    if detail["type"] == "missing":
        return f"{field} is required"
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "model_type":
        message = "Input should be an object"
    given = detail["input"]
    given = json.dumps(given[:60] if isinstance(given, list | str) else given)
    given = given if len(given) <= 60 else given[:57] + "..."
    subject, _, rest = message.partition(" should ")
    return f"{field} should {rest}, got {given}" if rest else f"{field}: {subject}, got {given}"


class Parameters(Schema):
    """The parameters that LMI and OpenAI's servers spell alike."""

    temperature: Annotated[Number, Field(ge=0)] = 1.0
    top_p: Annotated[Number, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    min_p: Annotated[Number, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[Number, Field(gt=0)] = 1.0
    presence_penalty: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[Number, Field(ge=-2, le=2)] = 0.0
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: StopStrings = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_TOKENS)] = []
    include_stop_str_in_output: bool = False
    n: One = 1
    best_of: One = 1

    def build_request(
        self,
        model: ModelCard,
        prompt: list[int],
        *,
        sample: bool,
        max_new_tokens: int,
        min_new_tokens: int,
        ignore_eos: bool,
        logprobs: bool,
        more_stops: Iterable[str] = (),
    ) -> Request:
        check_token_ids("stop_token_ids", self.stop_token_ids, model)
        sampling = self.model_dump(include=set(SamplingParams.__annotations__), exclude_none=True)
        if not sample:
            sampling["temperature"] = 0.0
        stops = [stop for stop in (*self.stop, *more_stops) if stop]
        special = model.tokenizer.special_tokens  # which have no text for a stop string to match
        return Request(
            prompt,
            # A reply that reaches the end of the context ends there, for its length, as in LMI.
            min(max_new_tokens, model.max_model_len - len(prompt)),
            SamplingParams(**sampling),
            min_new_tokens,
            eos_token_ids=frozenset() if ignore_eos else model.eos_token_ids,
            stop_token_ids=frozenset(
                [*self.stop_token_ids, *(special[s] for s in stops if s in special)]
            ),
            stop_strings=stops,
            include_stop=self.include_stop_str_in_output,
            logprobs=logprobs,
            continues_prompt=not model.encoder_decoder,
        )


def encode_prompt(
    field: str, prompt: str | list[int], truncate: int | None, model: ModelCard
) -> list[int]:
    limit = model.max_model_len - 1
    if isinstance(prompt, list):
        token_ids: list[int] | None = prompt[-min(truncate, limit) :] if truncate else prompt
    elif truncate:
        token_ids = model.tokenizer.encode_tail(prompt, min(truncate, limit))
    else:
        token_ids = model.tokenizer.encode(prompt, limit)
    if token_ids is None or len(token_ids) > limit:
        count = f"{len(token_ids)} tokens" if token_ids else "too many tokens"
        raise RequestError(
            f"{field} has {count}; the limit is {limit}, since max_model_len is "
            f"{model.max_model_len} and the reply needs one. Shorten it, or have it truncated"
        )
    if not token_ids:
        raise RequestError(f"{field} has no tokens; it needs at least 1")
    check_token_ids(field, token_ids, model)
    return token_ids


def check_token_ids(field: str, token_ids: list[int], model: ModelCard) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < model.vocab_size:
            raise RequestError(
                f"{field} has token {token_id}; the model's run from 0 to {model.vocab_size - 1}"
            )
