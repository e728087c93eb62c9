"""The parameters that have the same name in every API, and the engine requests made from them."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, AliasChoices, Field

from rollserve.engine.types import Grammar, Request, SamplingParams, TokenRules
from rollserve.errors import RequestError
from rollserve.protocols.base import ServedModel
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
from rollserve.protocols.token_rules import OneOrMore, TokenFields

_Fraction = Annotated[Number, Field(gt=0, le=1)]
_Penalty = Annotated[Number, Field(ge=-2, le=2)]
ParametersT = TypeVar("ParametersT", bound="Parameters")


def _not_zero(count: int) -> int:
    if not count:
        raise ValueError("Input should be at least 1, or -1")
    return count


class NamesAdapters(Schema):
    adapters: Names = Field([], validation_alias=AliasChoices("adapters", "adapter"))


class Parameters(Structured, TokenFields):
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
    eos_token_id: OneOrMore | None = None
    skip_special_tokens: bool = True
    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1), AfterValidator(_not_zero)] | None = (
        None
    )
    n: Positive | None = None
    best_of: Positive | None = None

    def with_defaults(
        self: ParametersT, served: ServedModel, keys: Sequence[str], schema: "type[Parameters]"
    ) -> ParametersT:
        """Returns a copy whose unset fields are filled from the generation config.

        Only its `keys` are used, and they are parsed by `schema`.
        """
        config = served.model_info.generation_config
        chosen = {key: config[key] for key in keys if key in config}
        if not chosen:
            return self
        saved = schema.parse(chosen)
        unset = saved.model_fields_set - self.model_fields_set
        return self.model_copy(update={name: getattr(saved, name) for name in unset})

    @property
    def truncate_to(self) -> int | None:
        """How many of a prompt's last tokens to keep, if it is to be truncated."""
        return sys.maxsize if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens

    @property
    def kept_stops(self) -> list[str]:
        """Further stop strings, which are kept in the text as `generate` keeps its own."""
        return []

    def encode(self, served: ServedModel, field: str, prompt: str | list[int]) -> list[int]:
        return served.encode(field, prompt, self.truncate_to, self.add_special_tokens)

    def num_sequences(self, num_prompts: int) -> int:
        """Returns how many sequences to generate for each prompt, checking the limit on all."""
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
        served: ServedModel,
        prompt: list[int],
        count: int,
        *,
        sample: bool,
        max_new_tokens: int | None,
        ignore_eos: bool,
        grammar: Grammar | None,
        rules: TokenRules,
        more_stops: Iterable[str] = (),
        shows_seed: bool = False,
        **fields: Any,
    ) -> list[Request]:
        """Returns `count` engine requests for one prompt.

        Their seeds are consecutive, so that any one of them can be reproduced alone.
        """
        model_info = served.model_info
        served.check_token_ids("stop_token_ids", self.stop_token_ids)
        served.check_token_ids("logit_bias", self.logit_bias)
        given = self.model_dump(include=set(SamplingParams.__annotations__), exclude_none=True)
        given["temperature"] = self.temperature if sample else 0.0
        sampling = SamplingParams(**given, is_seed_known=shows_seed or self.seed is not None)
        stops = [stop for stop in (*self.stop, *more_stops, *self.kept_stops) if stop]
        # A special token has no text for a stop string to match, so it stops by its id.
        special = model_info.tokenizer.special_tokens
        stop_ids = frozenset([*self.stop_token_ids, *(special[s] for s in stops if s in special)])
        # `generate` forces the BOS token only at position 1.
        if len(prompt) > 1 and not model_info.encoder_decoder:
            rules = replace(rules, forced_first=None)
        served.check_token_ids("eos_token_id", self.eos_token_id or ())
        eos_ids = (
            model_info.eos_token_ids if self.eos_token_id is None else frozenset(self.eos_token_id)
        )
        if grammar:  # a grammar can end only with one of the model's own EOS tokens
            eos_ids |= model_info.eos_token_ids
        elif ignore_eos:
            eos_ids = frozenset()
        shows_eos = self.include_stop_str_in_output and not self.skip_special_tokens
        room = model_info.max_model_len - len(prompt)
        return [
            Request(
                prompt,
                # As in LMI, a reply that reaches the end of the context finishes with `length`.
                min(max_new_tokens or room, room),
                replace(sampling, seed=(sampling.seed + index) % 2**64),
                eos_token_ids=eos_ids,
                stop_token_ids=stop_ids,
                stop_strings=stops,
                kept_stop_strings=self.kept_stops,
                include_stop=self.include_stop_str_in_output,
                # `generate` keeps the text of a caller's own EOS, such as a full stop.
                include_eos=shows_eos or self.eos_token_id is not None,
                skip_special_tokens=self.skip_special_tokens,
                rules=rules,
                grammar=grammar,
                continues_prompt=not model_info.encoder_decoder,
                **fields,
            )
            for index in range(count)
        ]


def check_lengths(least_name: str, least: int, most_name: str, most: int | None) -> None:
    if most and least > most:
        raise RequestError(f"{least_name} should be at most {most_name} ({most}), got {least}")
