"""OpenAI's completions, with the extra parameters that vLLM made customary."""

import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, ValidationError, field_validator

from rollserve import framing
from rollserve.engine.types import ModelCard, TokenEvent
from rollserve.errors import RequestError
from rollserve.protocols.base import Integer, Parameters, Schema, TokenIds, encode_prompt

_FINISH_REASONS = {"length": "length", "eos_token": "stop", "stop_sequence": "stop", None: None}
_Prompt = Annotated[str, Field(min_length=1)] | TokenIds
_PROMPT: TypeAdapter[str | list[int]] = TypeAdapter(_Prompt)


class StreamOptions(Schema):
    include_usage: bool = False


class CompletionBody(Parameters):
    prompt: _Prompt
    max_tokens: Annotated[Integer, Field(ge=1)] = 16
    min_tokens: Annotated[Integer, Field(ge=0)] = 0
    ignore_eos: bool = False
    truncate_prompt_tokens: Annotated[Integer, Field(ge=1)] | None = None
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, value: Any) -> str | list[int]:
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list):
            value = value[0]
        try:
            return _PROMPT.validate_python(value)
        except ValidationError:
            raise ValueError("Input should be one non-empty text, or its token ids") from None


class CompletionExchange:
    def __init__(self, body: dict[str, Any], route: str, model: ModelCard) -> None:
        self._body = parsed = CompletionBody.parse(body)
        self._model = model
        self._created = int(time.time())
        # SageMaker's stream clients read lines of JSON; OpenAI's read server-sent events.
        streamed = framing.SSE if route.startswith("/v1/") else framing.JSON_LINES
        self.content_type = streamed if parsed.stream else framing.JSON
        if parsed.min_tokens > parsed.max_tokens:
            raise RequestError(
                f"min_tokens should be at most max_tokens ({parsed.max_tokens}), "
                f"got {parsed.min_tokens}"
            )
        self.request = parsed.build_request(
            model,
            encode_prompt("prompt", parsed.prompt, parsed.truncate_prompt_tokens, model),
            sample=True,
            max_new_tokens=parsed.max_tokens,
            min_new_tokens=parsed.min_tokens,
            ignore_eos=parsed.ignore_eos,
            logprobs=False,
        )

    def write(self, events: Iterable[TokenEvent]) -> Iterator[bytes]:
        text, count = self._echo(), 0
        for count, event in enumerate(events, 1):  # noqa: B007
            text += event.text
            if self._body.stream:
                yield self._record([_choice(text, event)])
                text = ""
        if not self._body.stream:
            yield self._record([_choice(text, event)], count)
            return
        if self._body.stream_options.include_usage:
            yield self._record([], count)
        if self.content_type == framing.SSE:
            yield b"data: [DONE]\n\n"

    def _echo(self) -> str:
        prompt = self._body.prompt if self._body.echo else ""
        return prompt if isinstance(prompt, str) else self._model.tokenizer.decode(prompt)

    def _record(self, choices: list[dict[str, Any]], num_generated: int | None = None) -> bytes:
        record: dict[str, Any] = {
            "id": f"cmpl-{self.request.id}",
            "object": "text_completion",
            "created": self._created,
            "model": self._model.name,
            "choices": choices,
        }
        if num_generated is not None:
            record["usage"] = {
                "prompt_tokens": len(self.request.prompt),
                "completion_tokens": num_generated,
                "total_tokens": len(self.request.prompt) + num_generated,
            }
        return framing.frame(record, self.content_type, framing.COMPACT)

    @staticmethod
    def error(error: Exception) -> tuple[int, dict[str, Any]]:
        refused = isinstance(error, RequestError)
        code, kind = (400, "invalid_request_error") if refused else (500, "server_error")
        return code, {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def _choice(text: str, event: TokenEvent) -> dict[str, Any]:
    reason = _FINISH_REASONS[event.finish_reason]
    return {"index": 0, "text": text, "logprobs": None, "finish_reason": reason}
