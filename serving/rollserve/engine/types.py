"""The requests that go into an engine, and the events that come out."""

import hashlib
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, runtime_checkable
from uuid import uuid4

from msgspec import Struct

from rollserve.engine.cache.block_pool import NO_SALT, CacheSalt
from rollserve.engine.tokenizer import Tokenizer
from rollserve.errors import Cause
from rollserve.ipc.stats import EngineStats

FinishReason = Literal["length", "eos_token", "stop_sequence", "time_budget"]

NO_TOKEN = -1  # in an event that only ends a reply


class ImageProcessor(Protocol):
    """Says how a model's prompt holds an image."""

    placeholder: str  # what a chat template writes for one
    inline: str  # that, with any markers that it needs in a prompt that has no template
    token_id: int  # whose embedding a part of the image replaces

    def expand(self, data: bytes) -> tuple[str, int]:
        """Returns the text that takes a placeholder's place, and how often it has that token."""


class PromptImage(NamedTuple):
    data: bytes  # its file. Pixels would take too much memory, in a request that waits
    digest: bytes
    start: int  # the position of its first token


class PromptImages(NamedTuple):
    images: tuple[PromptImage, ...]
    unexpanded: Sequence[int]  # the prompt, with only a placeholder for each


@dataclass(frozen=True)
class ModelInfo:
    """The model's tokenizer, sizes and defaults, by which requests are parsed and checked."""

    name: str
    tokenizer: Tokenizer
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]
    encoder_decoder: bool
    takes_images: bool = False  # the checkpoint has a vision tower
    image_processor: ImageProcessor | None = None  # if that is served
    why_no_images: str = "This model takes only text"
    generation_config: Mapping[str, Any] = field(default_factory=dict)  # the keys that may apply
    prompt_prefix: str = ""  # that its task needs, such as T5's "summarize: "
    adapter: "Adapter | None" = None  # a fine-tune that is part of the model
    fingerprint: str = ""  # of its files


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    typical_p: float = 1.0
    no_repeat_ngram_size: int = 0  # 0 is off
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: secrets.randbits(64))
    is_seed_known: bool = False  # its caller gave it or is told it, so it must decide the reply


@dataclass(frozen=True)
class TokenRules:
    """The tokens that a reply must not have, and those that it must."""

    allowed: Sequence[int] = ()  # if there are any, no others
    suppressed: Sequence[int] = ()
    bad_words: Sequence[Sequence[int]] = ()  # runs of tokens that are never completed
    suppressed_first: Sequence[int] = ()  # from the first place that is not forced
    forced_first: int | None = None
    forced_last: Sequence[int] = ()  # one of which ends a reply that reaches its length


@dataclass(frozen=True)
class Thought:
    """The tokens around the reasoning with which a reply may begin."""

    opener: tuple[int, ...]  # empty if the prompt has opened it
    closer: tuple[int, ...]


@dataclass(frozen=True)
class Starts:
    """The token prefixes that may begin a reply's answer, or a tool call in its place."""

    answer: tuple[int, ...] = ()  # after which the grammar applies
    calls: tuple[tuple[int, ...], ...] = ()  # after any of which the reply is free


@dataclass(frozen=True)
class Grammar:
    source: str  # in any form that llguidance reads
    starts: Starts = Starts()
    # With a thought, whose closer must be one token, the reply may think first.
    thought: Thought | None = None
    starts_after_thought: Starts = Starts()
    banned_in_thought: tuple[int, ...] = ()  # so that it cannot end there

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.source.encode()).digest()


class Adapter(Protocol):
    """A handle on LoRA weights. The runner keeps them, by digest, while anyone holds it."""

    @property
    def digest(self) -> bytes: ...


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    min_new_tokens: int = 0
    eos_token_ids: frozenset[int] = frozenset()
    stop_token_ids: frozenset[int] = frozenset()
    stop_strings: Sequence[str] = ()
    kept_stop_strings: Sequence[str] = ()  # those of them whose text is always kept
    thought: Thought | None = None  # in which stop strings do not count
    include_stop: bool = False  # keep the text of the stop string or stop token
    include_eos: bool = False  # and that of the EOS token
    skip_special_tokens: bool = True
    rules: TokenRules = TokenRules()
    logprobs: bool = False
    top_logprobs: int = 0  # how many of the likeliest tokens to name in each Score
    prompt_logprobs: bool = False
    grammar: Grammar | None = None
    adapter: Adapter | None = None
    images: PromptImages | None = None
    continues_prompt: bool = True  # an encoder-decoder model's reply is a sequence of its own
    is_message: bool = False  # a chat's reply, whose text does not follow on from the prompt's
    generated: Sequence[int] = ()  # by an earlier engine. The events begin after these
    id: str = field(default_factory=lambda: uuid4().hex)
    caller: str = ""  # the HTTP request's id
    salt: CacheSalt = NO_SALT

    @property
    def group(self) -> str:
        """Its scheduling group. The requests of a group get one share of the engine together."""
        return self.caller or self.id

    @property
    def image_digests(self) -> list[tuple[int, bytes]]:
        """Each image's first position and digest. Its tokens are the same as any other's."""
        return [(image.start, image.digest) for image in self.images.images] if self.images else []

    @property
    def context(self) -> Sequence[int]:
        """The tokens that the reply follows on from."""
        return self.prompt if self.continues_prompt else ()


class Score(Struct, frozen=True, array_like=True, gc=False):
    """Log-probabilities under the model's own distribution, before any adjustment."""

    logprob: float
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens in that place, best first


# Replies keep their events until they end. With gc=False the collector does not walk them all.
class TokenEvent(Struct, frozen=True, array_like=True, gc=False):
    """One generated token. The texts of a request's events join up to exactly its reply."""

    request_id: str
    token_id: int
    text: str
    score: Score | None = None
    special: bool = False
    finish_reason: FinishReason | None = None  # set on a request's last event
    prompt_scores: Sequence[Score] = ()  # on its first, for each prompt token but the first
    num_cached: int = 0  # on its first: the prompt's tokens that were in the prefix cache
    stop_string: str = ""  # on its last, if one ended it

    @property
    def logprob(self) -> float | None:
        return self.score.logprob if self.score else None


@dataclass(frozen=True)
class ErrorEvent:
    """The last event of a request that failed."""

    request_id: str
    message: str
    refused: bool = False  # the fault is in the request
    cause: Cause = "generation"
    finish_reason: ClassVar[str] = "error"  # so that any event says whether it is the last


Event = TokenEvent | ErrorEvent


@runtime_checkable
class Engine(Protocol):
    def add(self, request: Request) -> None: ...

    def cancel(self, request_id: str) -> None:
        """Stops work on a request, if it is still there."""

    def events(self) -> list[Event] | None:
        """Waits for the next step's events. None once the engine is closed."""

    def stats(self) -> EngineStats:
        """Returns its statistics. Safe from any thread, even while a step is stuck."""

    def close(self) -> None: ...
