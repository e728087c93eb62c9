"""LMI's schema, as its rolling batch speaks it since 0.29: `inputs` in, `generated_text` out."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from rollserve import framing
from rollserve.engine.types import ModelCard, TokenEvent
from rollserve.errors import RequestError
from rollserve.protocols.base import (
    Integer,
    One,
    Parameters,
    Schema,
    StopStrings,
    encode_prompt,
)

_CONTENT_TYPES = {"json": framing.JSON, "jsonlines": framing.JSON_LINES, "sse": framing.SSE}


class LmiParameters(Parameters):
    max_new_tokens: Annotated[Integer, Field(ge=1)] | None = None
    min_new_tokens: Annotated[Integer, Field(ge=0)] = 0
    do_sample: bool | None = None
    stop_sequences: StopStrings = []  # noqa: RUF012
    ignore_eos_token: bool = False
    truncate: Annotated[Integer, Field(ge=1)] | None = None
    return_full_text: bool = False
    details: bool = False
    output_formatter: Literal["json", "jsonlines", "sse", "none"] | None = None
    num_beams: One = 1


class LmiBody(Schema):
    inputs: Annotated[str, Field(min_length=1)]
    parameters: LmiParameters = LmiParameters()
    stream: bool = False


class LmiExchange:
    def __init__(self, body: dict[str, Any], route: str, model: ModelCard) -> None:
        self._body = LmiBody.parse(body)
        parameters = self._body.parameters
        by_stream = framing.JSON_LINES if self._body.stream else framing.JSON
        formatter = parameters.output_formatter or model.output_formatter
        self.content_type = _CONTENT_TYPES.get(formatter, by_stream)

        max_new_tokens = parameters.max_new_tokens or max(30, parameters.min_new_tokens)
        if parameters.min_new_tokens > max_new_tokens:
            raise RequestError(
                f"parameters.min_new_tokens should be at most max_new_tokens ({max_new_tokens}), "
                f"got {parameters.min_new_tokens}"
            )
        sample = parameters.do_sample
        self.request = parameters.build_request(
            model,
            encode_prompt("inputs", self._body.inputs, parameters.truncate, model),
            sample="temperature" in parameters.model_fields_set if sample is None else sample,
            max_new_tokens=max_new_tokens,
            min_new_tokens=parameters.min_new_tokens,
            ignore_eos=parameters.ignore_eos_token,
            logprobs=parameters.details or self.content_type != framing.JSON,
            more_stops=parameters.stop_sequences,
        )

    def write(self, events: Iterable[TokenEvent]) -> Iterator[bytes]:
        stream = self.content_type != framing.JSON
        so_far = []
        for event in events:
            so_far.append(event)
            record = {"token": _token(event)} if stream else {}
            if event.finish_reason:
                record |= self._summary(so_far, with_tokens=not stream)
            if record:
                yield framing.frame(record, self.content_type)

    def _summary(self, events: list[TokenEvent], with_tokens: bool) -> dict[str, Any]:
        inputs, parameters = self._body.inputs, self._body.parameters
        text = "".join(event.text for event in events)
        summary: dict[str, Any] = {
            "generated_text": inputs + text if parameters.return_full_text else text
        }
        if parameters.details:
            summary["details"] = {
                "finish_reason": events[-1].finish_reason,
                "generated_tokens": len(events),
                "inputs": inputs,
                **({"tokens": list(map(_token, events))} if with_tokens else {}),
            }
        return summary

    @staticmethod
    def error(error: Exception) -> tuple[int, dict[str, Any]]:
        stage = "Input Parsing failed" if isinstance(error, RequestError) else "Generation failed"
        return 424, {"error": f"{stage}. {error}", "code": 424}


def _token(event: TokenEvent) -> dict[str, Any]:
    token = {"id": event.token_id, "text": event.text, "log_prob": event.logprob}
    return {**token, "special_token": True} if event.special else token
