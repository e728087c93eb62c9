"""The base of every API: ApiHandler, which parses one body and writes its reply."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from rollserve import framing
from rollserve.api_formats import ApiFormat, ErrorBody, api_format_of, request_error
from rollserve.call_context import handler_lock_released
from rollserve.config.settings import Settings
from rollserve.engine.tokenizer import Tokenizer
from rollserve.engine.types import (
    NO_TOKEN,
    Adapter,
    FinishReason,
    ImageProcessor,
    ModelInfo,
    PromptImages,
    Request,
    Score,
    TokenEvent,
)
from rollserve.errors import RequestError, UnknownAdapterError, some
from rollserve.images.prompt import with_images
from rollserve.messages.request_io import Token
from rollserve.protocols import reply_size
from rollserve.protocols.replies import OpenAiReason

_ASK_FOR_LESS = "Ask for fewer sequences, tokens or log-probabilities, or for no echo of the prompt"
_PLACEHOLDERS = ("", "model", "lmi", "tgi", "dummy")  # what clients send for want of a name


@dataclass(frozen=True)
class ServedModel:
    """The model, its settings and its adapters: all that an ApiHandler knows of the server."""

    model_info: ModelInfo
    settings: Settings
    adapters: Mapping[str, Adapter]

    @property
    def prompt_limit(self) -> int:
        longest = self.model_info.max_model_len - 1
        return min(self.settings.max_input_tokens or longest, longest)

    def names_an_adapter(self, model: str) -> bool:
        """Whether a body's `model` is meant as an adapter's name.

        Without LoRA it can be anything. With LoRA, a misspelt name must not get the base model.
        """
        is_base = model in (*_PLACEHOLDERS, self.model_info.name, self.settings.model_id)
        return model in self.adapters or (self.settings.lora and not is_base and "://" not in model)

    def adapter(self, name: str | None) -> Adapter | None:
        if not name:
            return self.model_info.adapter
        if (adapter := self.adapters.get(name)) is None:
            known = f"There are {some(list(self.adapters))}" if self.adapters else "None is loaded"
            why = known if self.settings.lora else "LoRA is not enabled (option.enable_lora)"
            base = f". The base model is {self.model_info.name!r}" if self.settings.lora else ""
            raise UnknownAdapterError(f"There is no adapter {name[:100]!r}. {why}{base}")
        return adapter

    def encode(
        self, field: str, prompt: str | list[int], truncate: int | None = None, framed: bool = True
    ) -> list[int]:
        limit, tokenizer = self.prompt_limit, self.model_info.tokenizer
        if isinstance(prompt, list):
            token_ids: list[int] | None = prompt[-min(truncate, limit) :] if truncate else prompt
        elif truncate:
            token_ids = tokenizer.encode_tail(prompt, min(truncate, limit), framed)
        else:
            token_ids = tokenizer.encode(prompt, limit, framed)
        if token_ids is None or len(token_ids) > limit:
            count = f"{len(token_ids)} tokens" if token_ids else "too many tokens"
            why = f"since max_model_len is {self.model_info.max_model_len} and the reply needs one"
            why = "by max_input_tokens" if limit == self.settings.max_input_tokens else why
            remedy = "Shorten it, or set truncate_prompt_tokens to -1 to keep its end"
            raise RequestError(f"{field} has {count}; the limit is {limit}, {why}. {remedy}")
        if not token_ids:
            raise RequestError(f"{field} has no tokens; it needs at least 1")
        self.check_token_ids(field, token_ids)
        return token_ids

    def image_processor(self) -> ImageProcessor:
        if not (processor := self.model_info.image_processor):
            raise RequestError(f"The request has an image. {self.model_info.why_no_images}")
        return processor

    def with_images(
        self, text: str, urls: Sequence[str], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], PromptImages | None]:
        """Returns a prompt's tokens, and its images if it has any."""
        if not urls:
            return encode(text), None
        with handler_lock_released():
            return with_images(text, urls, self.image_processor(), self.settings, encode)

    def check_token_ids(self, field: str, token_ids: Iterable[int]) -> None:
        last = self.model_info.vocab_size - 1
        for token_id in token_ids:
            if not 0 <= token_id <= last:
                raise RequestError(
                    f"{field} has token {token_id}; the model's run from 0 to {last}"
                )


@dataclass
class Reply:
    """One sequence's request, and the events that it has had so far."""

    request: Request
    prompt: str
    index: int  # among all of its handler's
    tokenizer: Tokenizer
    events: list[TokenEvent] = field(default_factory=list)  # those that have a token
    finish_reason: FinishReason | None = None
    has_just_begun: bool = False  # its latest event, with a token or not, is its first

    @cached_property
    def bytes_per_token(self) -> int:
        return reply_size.bytes_per_token(self.request)

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events)

    @property
    def openai_reason(self) -> OpenAiReason | None:
        """Its finish reason, by names that do not tell EOS from a stop string."""
        reason = self.finish_reason
        return "stop" if reason == "eos_token" or reason == "stop_sequence" else reason

    @property
    def num_cached(self) -> int:
        """How many of its prompt's tokens were in the prefix cache."""
        return self.events[0].num_cached if self.events else 0

    @property
    def was_cut(self) -> bool:
        """Whether its time ran out. A reply always says so, or half would pass for the whole."""
        return self.finish_reason == "time_budget"

    @property
    def logprob(self) -> float:
        return sum(event.logprob or 0 for event in self.events)

    @property
    def mean_logprob(self) -> float:
        return self.logprob / len(self.events) if self.events else -math.inf

    @property
    def seed(self) -> int | None:
        sampling = self.request.sampling
        return sampling.seed if sampling.temperature and sampling.is_seed_known else None

    @property
    def prompt_scores(self) -> list[Score | None]:
        """A score for each prompt token: None for the first, and for any that an encoder reads."""
        scores = self.events[0].prompt_scores if self.events else ()
        return [*[None] * (len(self.request.prompt) - len(scores)), *scores]

    def prompt_tokens(self) -> list[Token]:
        return [
            Token(token_id, self.tokenizer.spell(token_id), score.logprob if score else None)
            for token_id, score in zip(self.request.prompt, self.prompt_scores, strict=True)
        ]

    def top_tokens(self, score: Score | None) -> list[Token]:
        spell, special = self.tokenizer.spell, self.tokenizer.special_ids
        return [Token(i, spell(i), p, i in special) for i, p in (score.top if score else ())]


def best_first(replies: Iterable[Reply], score: Callable[[Reply], float]) -> list[Reply]:
    """Sorts whole replies by score, and then those that ran out of time by how far they got."""
    return sorted(replies, key=lambda r: (r.was_cut, -len(r.events) * r.was_cut, -score(r)))


def token_of(event: TokenEvent) -> Token:
    return Token(event.token_id, event.text, event.logprob, event.special)


class ApiHandler(ABC):
    """One request in one API. `parse` makes its sequences, and the `write` methods its chunks.

    A handler keeps no state that parsing and the events do not give, so any worker can resume it.
    """

    def __init__(
        self, served: ServedModel, route: str, adapter: str | None = None, may_stream: bool = True
    ) -> None:
        """`adapter` is one that was named outside the body, and wins."""
        self.served = served
        self.route = route
        self.adapter = adapter
        self.may_stream = may_stream
        self.api_format: ApiFormat = api_format_of(route, served.settings.profile)
        self.replies: list[Reply] = []
        self.expected_bytes = 0  # an estimate of the whole reply
        self._num_bytes = 0  # so far: what repeats or scores the prompts, and each token
        self._reply_of: dict[str, Reply] = {}  # by request id
        self.created = int(time.time())
        self.content_type = framing.JSON
        self.streams = False  # in any content type but that
        self.headers: dict[str, str] = {}  # which an unstreamed reply may add to until it is whole

    @abstractmethod
    def parse(self, body: dict[str, Any]) -> None:
        """Validates a body and calls `expect` for each prompt, or raises a RequestError."""

    def write_event(self, reply: Reply, event: TokenEvent) -> Iterable[bytes]:
        """Returns a stream's chunks for one event, which `reply` already has. It must be quick."""
        return ()

    @abstractmethod
    def write_end(self) -> Iterable[bytes]:
        """Returns the whole reply or, in a stream, whatever follows its last token."""

    def error(self, error: Exception) -> tuple[int, str, ErrorBody]:
        """Returns the status, content type and record for a failure before the first byte."""
        code, record = request_error(self.api_format, error)
        return code, framing.JSON, record

    def stream_as(self, content_type: str) -> None:
        self.content_type = content_type if self.may_stream else framing.JSON
        self.streams = self.content_type != framing.JSON

    def expect(self, prompt: str, requests: Sequence[Request], echoes: bool) -> list[Reply]:
        """Adds the replies to one prompt, which each repeat it if `echoes`."""
        model_info, first, request = self.served.model_info, len(self.replies), requests[0]
        if request.images and request.adapter:  # which may have weights for the vision tower
            raise RequestError("Images cannot be sent to an adapter. Merge it into its base model")
        if request.images and request.prompt_logprobs:
            raise RequestError("A prompt with images has no log-probabilities. Do not ask for them")
        repeated = reply_size.prompt_score_bytes(request)
        repeated += reply_size.text_bytes(prompt) if echoes else 0
        num_tokens = reply_size.expected_tokens(request, model_info.max_model_len)
        generated = num_tokens * reply_size.bytes_per_token(request)
        self._num_bytes += len(requests) * repeated
        self.expected_bytes += len(requests) * (repeated + generated)
        reply_size.check_size(self.expected_bytes, self.served.settings, _ASK_FOR_LESS)
        self.replies += [
            Reply(r, prompt, i, model_info.tokenizer) for i, r in enumerate(requests, first)
        ]
        return self.replies[first:]

    def num_shared_tokens(self) -> int:
        """Returns how many leading prompt tokens are the application's, and not its caller's."""
        return 0

    def adapters_for(self, count: int, named: Sequence[str | None]) -> list[Adapter | None]:
        """Returns the adapters of `count` prompts, from one name for all or one for each."""
        names = [self.adapter] if self.adapter else named or [""]
        if len(names) not in (1, count):
            raise RequestError(f"adapters should have one name, or {count}; got {len(names)}")
        return list(map(self.served.adapter, names)) * (count // len(names))

    def record(self, event: TokenEvent) -> Reply:
        """Adds an event to its reply, and returns that."""
        if not self._reply_of:  # only now, as the requests get their ids after parsing
            self._reply_of = {reply.request.id: reply for reply in self.replies}
        reply = self._reply_of[event.request_id]
        self._num_bytes += reply.bytes_per_token
        if self._num_bytes > self.expected_bytes:  # which is within the limit
            reply_size.check_size(self._num_bytes, self.served.settings, _ASK_FOR_LESS)
        reply.finish_reason = event.finish_reason
        reply.has_just_begun = not reply.events
        if event.token_id != NO_TOKEN:
            reply.events.append(event)
        return reply
