"""The parameters that every protocol spells alike, and the engine requests that they make."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from rollserve.engine.types import Grammar, Request, SamplingParams
from rollserve.errors import RequestError
from rollserve.protocols.exchange import Served
from rollserve.protocols.schema import (
    MAX_SEQUENCES,
    MAX_STOP_TOKENS,
    Integer,
    Names,
    Number,
    Positive,
    Schema,
    StopStrings,
    TokenIds,
)
from rollserve.protocols.structured import Structured

_Fraction = Annotated[Number, Field(gt=0, le=1)]
_Penalty = Annotated[Number, Field(ge=-2, le=2)]


class NamesAdapters(Schema):
    adapters: Names = Field([], validation_alias=AliasChoices("adapters", "adapter"))


class Parameters(Structured):
    temperature: Annotated[Number, Field(ge=0)] = 1.0
    top_p: _Fraction = 1.0
    top_k: Annotated[Integer, Field(ge=-1)] = 0
    min_p: Annotated[Number, Field(ge=0, le=1)] = 0.0
    typical_p: _Fraction = 1.0
    repetition_penalty: Annotated[Number, Field(gt=0)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    no_repeat_ngram_size: Annotated[Integer, Field(ge=0, le=64)] = 0
    logit_bias: Annotated[
        dict[int, Annotated[Number, Field(ge=-100, le=100)]], Field(max_length=MAX_STOP_TOKENS)
    ] = {}  # noqa: RUF012
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: StopStrings = []  # noqa: RUF012
    stop_token_ids: Annotated[TokenIds, Field(max_length=MAX_STOP_TOKENS)] = []  # noqa: RUF012
    include_stop_str_in_output: bool = False
    n: Positive | None = None
    best_of: Positive | None = None

    def num_sequences(self, num_prompts: int) -> int:
        """How many to generate for each prompt."""
        if self.n and self.best_of and self.best_of < self.n:
            raise RequestError(f"best_of should be at least n ({self.n}), got {self.best_of}")
        count = self.best_of or self.n or 1
        if count * num_prompts > MAX_SEQUENCES:
            raise RequestError(
                f"The prompts, times n or best_of, should be at most {MAX_SEQUENCES}; "
                f"got {count * num_prompts}. Send several requests"
            )
        return count

    def requests(
        self,
        served: Served,
        prompt: list[int],
        count: int,
        *,
        sample: bool,
        max_new_tokens: int | None,
        ignore_eos: bool,
        grammar: Grammar | None,
        more_stops: Iterable[str] = (),
        **fields: Any,
    ) -> list[Request]:
        """Each has the seed after the last one's, with which it can be had again alone."""
        card = served.card
        served.check_token_ids("stop_token_ids", self.stop_token_ids)
        served.check_token_ids("logit_bias", self.logit_bias)
        given = self.model_dump(include=set(SamplingParams.__annotations__), exclude_none=True)
        given["temperature"] = self.temperature if sample else 0.0
        sampling = SamplingParams(**given)
        stops = [stop for stop in (*self.stop, *more_stops) if stop]
        special = card.tokenizer.special_tokens  # which have no text for a stop string to match
        stop_token_ids = [*self.stop_token_ids, *(special[s] for s in stops if s in special)]
        room = card.max_model_len - len(prompt)
        return [
            Request(
                prompt,
                # A reply that reaches the end of the context ends there, for its length, as in LMI.
                min(max_new_tokens or room, room),
                replace(sampling, seed=(sampling.seed + index) % 2**64),
                eos_token_ids=frozenset() if ignore_eos and not grammar else card.eos_token_ids,
                stop_token_ids=frozenset(stop_token_ids),
                stop_strings=stops,
                include_stop=self.include_stop_str_in_output,
                grammar=grammar,
                continues_prompt=not card.encoder_decoder,
                **fields,
            )
            for index in range(count)
        ]


def check_lengths(least_name: str, least: int, most_name: str, most: int | None) -> None:
    if most and least > most:
        raise RequestError(f"{least_name} should be at most {most_name} ({most}), got {least}")
