"""What OpenAI's chat and completions share, with the parameters that vLLM made customary."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.metadata import version
from typing import Annotated, Any, Generic, TypeVar

from pydantic import Field

from rollserve import framing
from rollserve.engine.types import TokenEvent
from rollserve.errors import RequestError
from rollserve.generation_keys import TOKEN_KEYS, VLLM_KEYS
from rollserve.protocols.base import ApiHandler, Reply, best_first
from rollserve.protocols.fields import Api, check_fields, log_ignored
from rollserve.protocols.identity import IDENTITY_FIELDS
from rollserve.protocols.parameters import NamesAdapters, Parameters, check_lengths
from rollserve.protocols.replies import ChoiceT, OpenAiObject, OpenAiReply, Usage
from rollserve.protocols.schema import Integer, Positive, Schema

_FINGERPRINT = f"rollserve-{version('rollserve')}"


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiBody(Parameters, NamesAdapters):
    model: str = ""
    max_tokens: Positive | None = None
    min_tokens: Annotated[Integer, Field(ge=0)] = 0
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


BodyT = TypeVar("BodyT", bound=OpenAiBody)


class OpenAiHandler(ApiHandler, Generic[ChoiceT]):
    api: Api
    body: OpenAiBody
    groups: list[list[Reply]]  # the replies to each prompt
    id_prefix: str
    whole_object: OpenAiObject
    chunk_object: OpenAiObject
    says_done = True  # at the end of a stream of server-sent events
    # Whether the chunks between a sequence's first and last differ only in their token's text.
    chunks_are_text_alone = False
    _has_opened = False

    @abstractmethod
    def choice(self, reply: Reply, index: int) -> ChoiceT:
        """Returns a sequence's choice in a whole reply."""

    @abstractmethod
    def choice_in_chunk(self, reply: Reply, event: TokenEvent) -> ChoiceT: ...

    def openings(self) -> list[ChoiceT]:
        """Returns the choices with which a stream begins."""
        return []

    def read(self, schema: type[BodyT], body: dict[str, Any]) -> BodyT:
        """Returns the validated body, with the generation config's defaults."""
        parsed = schema.parse(body)
        fields = dict(body)
        if isinstance(body.get("parameters"), dict):  # where a caller may be named on any route
            for name in fields.pop("parameters").keys() - IDENTITY_FIELDS:
                log_ignored(f"parameters.{name}")
        check_fields(self.api, fields)
        parsed = parsed.with_defaults(self.served, TOKEN_KEYS + VLLM_KEYS, Parameters)
        self.open(parsed)
        return parsed

    def open(self, body: OpenAiBody) -> None:
        self.body, self.groups = body, []
        self._templates: dict[int, framing.TextTemplate] = {}  # by sequence
        if body.stream:
            # SageMaker's clients for LMI read lines of JSON; all others read server-sent events.
            self.stream_as(framing.SSE if self._is_sse() else framing.JSON_LINES)
        named = [body.model] if self.served.names_an_adapter(body.model) else []
        self._adapter_names = body.adapters or [*named]

    def expect_replies(
        self, prompts: list[tuple[str, list[int]]], echoes: bool = False, **fields: Any
    ) -> None:
        body = self.body
        check_lengths("min_tokens", body.min_tokens, "max_tokens", fields["max_new_tokens"])
        count = body.num_sequences(len(prompts))
        ranks = count > (body.n or 1)  # by their log-probabilities
        if ranks and self.streams:
            raise RequestError("best_of should equal n in a stream")
        fields |= {"sample": True, "min_new_tokens": body.min_tokens, "ignore_eos": body.ignore_eos}
        fields["logprobs"] |= ranks
        fields["rules"] = body.token_rules(self.served)
        adapters = self.adapters_for(len(prompts), self._adapter_names)
        for (text, token_ids), adapter in zip(prompts, adapters, strict=True):
            requests = body.requests(self.served, token_ids, count, adapter=adapter, **fields)
            self.groups.append(self.expect(text, requests, echoes))

    def write_event(self, reply: Reply, event: TokenEvent) -> Iterable[bytes]:
        if self.chunks_are_text_alone and not (event.finish_reason or reply.has_just_begun):
            template = self._templates.get(reply.index) or self._make_template(reply)
            return (template.frame(event.text),)
        return [framing.frame(each, self.content_type) for each in self.event_records(reply, event)]

    def _make_template(self, reply: Reply) -> framing.TextTemplate:
        event = TokenEvent(reply.request.id, 0, framing.TextTemplate.PLACEHOLDER)
        record = self._record([self.choice_in_chunk(reply, event)])
        self._templates[reply.index] = framing.TextTemplate(
            framing.frame(record, self.content_type)
        )
        return self._templates[reply.index]

    def write_end(self) -> Iterator[bytes]:
        ending = b"\n" if self.served.settings.profile == "async" and not self.streams else b""
        for record in self.end_records():
            yield framing.frame(record, self.content_type) + ending
        if self.content_type == framing.SSE and self.says_done:
            yield b"data: [DONE]\n\n"

    def event_records(self, reply: Reply, event: TokenEvent) -> list[OpenAiReply[ChoiceT]]:
        """Returns a stream's records for one event."""
        record = self._record([self.choice_in_chunk(reply, event)])
        options = self.body.stream_options
        if options.include_usage and options.continuous_usage_stats:
            record["usage"] = self._usage()
        if self._has_opened:
            return [record]
        self._has_opened = True  # only with a token, since the status waits for the first chunk
        return [*(self._record([choice]) for choice in self.openings()), record]

    def end_records(self) -> list[OpenAiReply[ChoiceT]]:
        """Returns the whole reply or, in a stream, any record of usage that follows the tokens."""
        if self.streams and not self.body.stream_options.include_usage:
            return []
        chosen = [] if self.streams else [r for group in self.groups for r in self._best(group)]
        record = self._record([self.choice(reply, index) for index, reply in enumerate(chosen)])
        record["usage"] = self._usage()
        return [record]

    def _is_sse(self) -> bool:
        return self.route != "/invocations" or self.served.settings.profile in ("tgi", "vllm")

    def _best(self, group: list[Reply]) -> list[Reply]:
        if len(group) == (count := self.body.n or 1):
            return group
        return best_first(group, lambda reply: reply.mean_logprob)[:count]

    def _record(self, choices: list[ChoiceT]) -> OpenAiReply[ChoiceT]:
        return {**self._envelope, "choices": choices}

    @cached_property
    def _envelope(self) -> OpenAiReply[ChoiceT]:
        """The fields that every record repeats. Resuming changes some after parsing."""
        named = self._adapter_names[0] if self._adapter_names else None
        return {
            "id": f"{self.id_prefix}-{self.replies[0].request.id}",
            "object": self.chunk_object if self.streams else self.whole_object,
            "created": self.created,
            "model": self.adapter or named or self.served.model_info.name,
            "system_fingerprint": _FINGERPRINT,
            "choices": [],
        }

    def _usage(self) -> Usage:
        prompt_tokens = sum(len(group[0].request.prompt) for group in self.groups)
        generated = sum(len(reply.events) for reply in self.replies)
        # With max_tokens=0, one token was generated all the same.
        completion_tokens = 0 if self.body.max_tokens == 0 else generated
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(g[0].num_cached for g in self.groups)},
        }
