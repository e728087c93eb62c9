"""LMI's API, as its rolling batch has had it since 0.29: `inputs` in, `generated_text` out."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, cast

from pydantic import AliasChoices, Field

from rollserve import framing
from rollserve.engine.types import TokenEvent
from rollserve.errors import RequestError
from rollserve.messages.request_io import Token
from rollserve.protocols.base import Reply, best_first, token_of
from rollserve.protocols.inputs import GenerateParameters, InputsHandler
from rollserve.protocols.parameters import NamesAdapters
from rollserve.protocols.replies import AnyToken, Details, Generated, TokenRecord
from rollserve.protocols.schema import Integer, Positive, StopStrings, Texts

_CONTENT_TYPES = {"json": framing.JSON, "jsonlines": framing.JSON_LINES, "sse": framing.SSE}
_DEFAULT_NEW_TOKENS = 30


class LmiParameters(GenerateParameters):
    n: Positive | None = Field(None, validation_alias=AliasChoices("n", "num_return_sequences"))
    max_length: Positive | None = None
    min_length: Annotated[Integer, Field(ge=0)] = 0
    # The second name is that of transformers' pipeline.
    stop_strings: StopStrings = Field(
        [], validation_alias=AliasChoices("stop_strings", "stop_sequence")
    )
    output_formatter: Literal["json", "jsonlines", "sse", "none"] | None = None

    @property
    def kept_stops(self) -> list[str]:
        return self.stop_strings


class LmiBody(NamesAdapters):
    inputs: Texts
    parameters: LmiParameters = LmiParameters()
    stream: bool = False


class LmiHandler(InputsHandler):
    parameters: LmiParameters
    api = "lmi"

    def parse(self, body: dict[str, Any]) -> None:
        if body.keys() == {"requestType"}:  # the front has left it to the user's `handle`
            raise RequestError(
                "This handler opens no sessions. Set option.enable_stateful_sessions=true"
            )
        parsed = LmiBody.parse(body)
        self.parameters = parameters = self.checked_parameters(body, parsed.parameters)
        self.is_list = isinstance(body["inputs"], list)
        self.tgi_compat = self.served.settings.tgi_compat and self.api_format == "rolling"
        self.has_inline_images = self.tgi_compat
        self.wants_details = bool(
            (self.tgi_compat if parameters.details is None else parameters.details)
            or parameters.decoder_input_details
            or parameters.top_n_tokens
        )
        self.stream_as(self.choose_content_type(parsed.stream))
        sample = self.samples_by_default() if parameters.do_sample is None else parameters.do_sample
        model = body.get("model")  # by which vLLM chooses an adapter
        is_adapter = isinstance(model, str) and self.served.names_an_adapter(model)
        named = [model] if is_adapter and not parameters.adapter_id else []
        self.expect_replies(parsed.inputs, parsed.adapters or named, sample, self.wants_details)

    def prompt_for(self, text: str) -> str:
        prefix = self.served.model_info.prompt_prefix
        return text if text.startswith(prefix) else prefix + text

    def samples_by_default(self) -> bool:
        is_usual = self.served.settings.decoding_strategy == "sampling"
        return is_usual or "temperature" in self.parameters.model_fields_set

    def choose_content_type(self, stream: bool) -> str:
        streamed = framing.SSE if self.tgi_compat else framing.JSON_LINES
        formatter = self.parameters.output_formatter or self.served.settings.output_formatter
        return _CONTENT_TYPES.get(formatter, streamed if stream else framing.JSON)

    def max_new_tokens(self, prompt_length: int) -> int:
        parameters = self.parameters
        if parameters.max_new_tokens or not parameters.max_length:
            least = self.min_new_tokens(prompt_length)
            return parameters.max_new_tokens or max(_DEFAULT_NEW_TOKENS, least)
        if self.served.model_info.encoder_decoder:
            return max(1, parameters.max_length - 1)
        if parameters.max_length <= prompt_length:
            raise RequestError(
                f"max_length, from the parameters or the generation config, counts the prompt's "
                f"{prompt_length} tokens, so {parameters.max_length} leaves none. "
                "Give max_new_tokens"
            )
        return parameters.max_length - prompt_length

    def min_new_tokens(self, prompt_length: int) -> int:
        """Returns the minimum. `min_length` counts the prompt, or a decoder's start token."""
        counted = 1 if self.served.model_info.encoder_decoder else prompt_length
        return self.parameters.min_new_tokens or max(0, self.parameters.min_length - counted)

    def write_event(self, reply: Reply, event: TokenEvent) -> Iterable[bytes]:
        return (framing.frame(self.line(reply, event), self.content_type, spaced=True),)

    def write_end(self) -> Iterable[bytes]:
        if self.streams:
            return ()
        return (self.document([self.result(self.best(group)) for group in self.groups]),)

    def best(self, group: list[Reply]) -> list[Reply]:
        return best_first(group, lambda reply: reply.logprob)[: self.parameters.n]

    def document(self, results: list[Any]) -> bytes:
        """Returns the unstreamed body, from the result for each prompt."""
        listed = self.is_list or self.tgi_compat
        return framing.frame(results if listed else results[0], framing.JSON, spaced=True)

    def line(self, reply: Reply, event: TokenEvent) -> TokenRecord:
        token = self.token(token_of(event))
        line: TokenRecord = (
            {"index": reply.index, "token": token} if self.is_list else {"token": token}
        )
        if self.parameters.top_n_tokens:
            line["top_tokens"] = self.tokens(reply.top_tokens(event.score))
        if event.finish_reason:
            line["generated_text"] = self.generated_text(reply)
            if self.wants_details or reply.was_cut:
                line["details"] = details = _ending(reply)
                details["inputs"] = reply.prompt
                if self.parameters.decoder_input_details:
                    details["prefill"] = self.tokens(reply.prompt_tokens())
        return line

    def result(self, replies: list[Reply]) -> Any:
        """Returns the result for one prompt, from its replies with the best first."""
        best, *others = replies
        result = Generated(generated_text=self.generated_text(best))
        if len(self.groups[0]) > 1:
            result["details"] = {"inputs": best.prompt, **_ending(best)}
            self.add_tokens(result["details"], best)
            result["details"]["best_of_sequences"] = list(map(self._other_sequence, others))
        elif self.wants_details:
            result["details"] = {**_ending(best), "inputs": best.prompt}
            self.add_tokens(result["details"], best)
        elif best.was_cut:
            result["details"] = _ending(best)
        return result

    def token(self, token: Token) -> AnyToken:
        return cast(AnyToken, token.as_tgi_dict() if self.tgi_compat else token.as_dict())

    def tokens(self, tokens: Iterable[Token]) -> list[AnyToken]:
        return list(map(self.token, tokens))

    def add_tokens(self, details: Details, reply: Reply) -> None:
        """Adds the lists of tokens that the request has asked for."""
        details["tokens"] = self._generated_tokens(reply)
        if self.parameters.decoder_input_details:
            details["prefill"] = self.tokens(reply.prompt_tokens())
        if self.parameters.top_n_tokens:
            details["top_tokens"] = [self.tokens(reply.top_tokens(e.score)) for e in reply.events]

    def _generated_tokens(self, reply: Reply) -> list[AnyToken]:
        return self.tokens(map(token_of, reply.events)) if reply.request.logprobs else []

    def _other_sequence(self, reply: Reply) -> Details:
        details = _ending(reply)
        details["tokens"] = self._generated_tokens(reply)
        details["generated_text"] = self.generated_text(reply)
        return details


def _ending(reply: Reply) -> Details:
    return {"finish_reason": reply.finish_reason, "generated_tokens": len(reply.events)}
