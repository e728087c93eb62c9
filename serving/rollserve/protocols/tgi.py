"""TGI's own API: generating, and tokenizing."""

import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, cast

from pydantic import AfterValidator, Field

from rollserve import framing
from rollserve.api_formats import ErrorBody
from rollserve.engine.tokenizer import BREAK
from rollserve.engine.types import TokenEvent
from rollserve.errors import RequestError
from rollserve.messages.request_io import Token
from rollserve.protocols.base import ApiHandler, Reply, best_first, token_of
from rollserve.protocols.chat import ChatBody
from rollserve.protocols.inputs import GenerateParameters, InputsHandler
from rollserve.protocols.parameters import NamesAdapters, Parameters
from rollserve.protocols.replies import (
    AnyToken,
    Details,
    Generated,
    TgiToken,
    TokenizedChat,
    TokenRecord,
    TokenSpan,
)
from rollserve.protocols.schema import Schema, Text

_MAX_TOKENIZED = 1 << 16  # tokens, or the context if that is longer


class TgiParameters(GenerateParameters):
    include_stop_str_in_output: bool = True
    n: Annotated[Any, AfterValidator(lambda _: None), Field(description="Ignored")] = None

    @property
    def samples(self) -> bool:
        narrowed = self.top_k > 0 or self.top_p < 1 or self.typical_p < 1
        return bool(self.do_sample or self.temperature != 1 or narrowed)


class _MayStream(Schema):
    stream: bool = False


class TgiBody(NamesAdapters, _MayStream):
    inputs: Text
    parameters: TgiParameters = TgiParameters(do_sample=True)


class TgiHandler(InputsHandler):
    api = "tgi"
    has_inline_images = True

    def parse(self, body: dict[str, Any]) -> None:
        self._began = time.monotonic()
        # `/` and `/invocations` stand in for the Hub's old API: lists, of texts with their prompts.
        self.echoes_by_default = self._listed = not self.route.startswith("/generate")
        if self.route == "/generate_stream" or (self._listed and _MayStream.parse(body).stream):
            self.stream_as(framing.SSE)  # before anything else can be refused
        parsed = TgiBody.parse(body)
        self.parameters = parameters = self.checked_parameters(body, parsed.parameters)
        if (parameters.best_of or 1) > 1 and not parameters.samples:
            raise RequestError("best_of above 1 needs sampling. Set do_sample")
        if parameters.decoder_input_details and self.streams:
            raise RequestError("decoder_input_details should be false in a stream")
        self._wants_details = bool(parameters.details or parameters.decoder_input_details)
        self.expect_replies(
            [parsed.inputs], parsed.adapters, parameters.samples, self._wants_details
        )
        self._parsed = time.monotonic()
        self.headers |= {
            "x-compute-type": "rollserve",
            "x-compute-characters": str(len(parsed.inputs)),
        }
        if self.streams:
            self.headers["X-Accel-Buffering"] = "no"

    def max_new_tokens(self, prompt_length: int) -> int | None:
        return self.parameters.max_new_tokens

    def error(self, error: Exception) -> tuple[int, str, ErrorBody]:
        """Gives a stream's errors with status 200, as TGI does and its clients expect."""
        code, _, record = super().error(error)
        return 200 if self.streams else code, self.content_type, record

    def write_event(self, reply: Reply, event: TokenEvent) -> Iterable[bytes]:
        record: TokenRecord = {"index": len(reply.events), "token": _token(token_of(event))}
        if self.parameters.top_n_tokens:
            record["top_tokens"] = _tokens(reply.top_tokens(event.score))
        record["generated_text"] = self.generated_text(reply) if event.finish_reason else None
        record["details"] = None
        if event.finish_reason and (self._wants_details or reply.was_cut):
            record["details"] = details = _ending(reply)
            details["input_length"] = len(reply.request.prompt)
        return (framing.frame(record, framing.SSE),)

    def write_end(self) -> Iterable[bytes]:
        if self.streams:
            return ()
        best, *others = best_first(self.replies, lambda reply: reply.mean_logprob)
        result = Generated(generated_text=self.generated_text(best))
        if self._wants_details or best.was_cut:
            result["details"] = details = self._details(best)
            if others:
                details["best_of_sequences"] = [
                    {"generated_text": self.generated_text(r), **self._details(r)} for r in others
                ]
        self._add_timing_headers(best)
        return (framing.frame([result] if self._listed else result, framing.JSON),)

    def _details(self, reply: Reply) -> Details:
        prompt = reply.prompt_tokens() if self.parameters.decoder_input_details else []
        details = _ending(reply)
        details["prefill"] = [TgiToken(id=t.id, text=t.text, logprob=t.log_prob) for t in prompt]
        details["tokens"] = _tokens(map(token_of, reply.events))
        if self.parameters.top_n_tokens:
            details["top_tokens"] = [_tokens(reply.top_tokens(e.score)) for e in reply.events]
        return details

    def _add_timing_headers(self, reply: Reply) -> None:
        total, inference = (1000 * (time.monotonic() - t) for t in (self._began, self._parsed))
        figures = {
            "compute-time": round(total / 1000, 3),
            "total-time": round(total),
            "validation-time": round(total - inference),
            "inference-time": round(inference),
            "time-per-token": round(inference / (len(reply.events) or 1)),
            "prompt-tokens": len(reply.request.prompt),
            "generated-tokens": len(reply.events),
        }
        self.headers |= {f"x-{name}": str(figure) for name, figure in figures.items()}


def _ending(reply: Reply) -> Details:
    count = len(reply.events)
    return {"finish_reason": reply.finish_reason, "generated_tokens": count, "seed": reply.seed}


def _token(token: Token) -> AnyToken:
    return cast(TgiToken, token.as_tgi_dict())


def _tokens(tokens: Iterable[Token]) -> list[AnyToken]:
    return list(map(_token, tokens))


class TokenizeHandler(ApiHandler):
    """Tokenizes a text or a chat. `write_end` does it, outside the handler lock."""

    _parameters: Parameters

    def parse(self, body: dict[str, Any]) -> None:
        self._is_chat = self.route == "/chat_tokenize"
        if self._is_chat:
            chat = self._parameters = ChatBody.parse(body)
            self._rendered = chat.render(self.served)
            self._text = self._rendered.text
            if self._rendered.image_urls:
                raise RequestError("Images have no offsets. Use /v1/messages/count_tokens")
        else:
            parsed = TgiBody.parse(body)
            self._text, self._parameters = parsed.inputs, parsed.parameters
        if not self.served.model_info.tokenizer.pretrained.is_fast:
            raise RequestError(
                "The model has no tokenizer.json, without which there are no offsets"
            )

    def write_end(self) -> Iterator[bytes]:
        model_info = self.served.model_info
        limit = max(_MAX_TOKENIZED, model_info.max_model_len)
        framed = self._parameters.add_special_tokens
        token_ids = model_info.tokenizer.encode(self._text, limit, framed)
        if token_ids is None or len(token_ids) > limit:
            raise RequestError(f"The text should have at most {limit} tokens. Send it in parts")
        marked = self._rendered.sanitized(token_ids) if self._is_chat else self._text
        text = marked.replace(BREAK, "")
        tokens = [
            TokenSpan(id=token_id, text=text[start:stop], start=start, stop=stop)
            for token_id, start, stop in model_info.tokenizer.spans(marked, framed)
        ][-(self._parameters.truncate_to or 0) :]
        chat = TokenizedChat(tokenize_response=tokens, templated_text=text)
        yield framing.frame(chat if self._is_chat else tokens, framing.JSON)
