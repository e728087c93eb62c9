"""The `inputs` and `parameters` body, which LMI and TGI share and give different defaults."""

from abc import abstractmethod
from typing import Annotated, Any

from pydantic import Field

from rollserve.errors import RequestError
from rollserve.protocols.exchange import Exchange, Reply
from rollserve.protocols.parameters import Parameters, check_lengths
from rollserve.protocols.schema import Integer, NumTop, Positive, StopStrings


class GenerateParameters(Parameters):
    max_new_tokens: Positive | None = None
    min_new_tokens: Annotated[Integer, Field(ge=0)] = 0
    do_sample: bool | None = None
    stop_sequences: StopStrings = []  # noqa: RUF012
    ignore_eos_token: bool = False
    truncate: Positive | None = None
    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool = False
    top_n_tokens: NumTop = 0
    adapter_id: str | None = None


class InputsExchange(Exchange):
    parameters: GenerateParameters
    groups: list[list[Reply]]  # the replies to each prompt
    echoes_by_default = False

    @abstractmethod
    def max_new_tokens(self, prompt_length: int) -> int | None:
        """None is the rest of the context."""

    def expect_replies(
        self, prompts: list[str], adapters: list[str | None], sample: bool, logprobs: bool
    ) -> None:
        parameters = self.parameters
        least, most = parameters.min_new_tokens, parameters.max_new_tokens
        check_lengths("parameters.min_new_tokens", least, "max_new_tokens", most)
        if (count := parameters.num_sequences(len(prompts))) > 1 and self.streams:
            raise RequestError("n and best_of should be 1 in a stream")
        named = adapters or ([parameters.adapter_id] if parameters.adapter_id else [])
        fields: dict[str, Any] = {
            "sample": sample,
            "ignore_eos": parameters.ignore_eos_token,
            "grammar": parameters.constraint(),
            "more_stops": parameters.stop_sequences,
            "min_new_tokens": least,
            "logprobs": logprobs or count > 1 or self.streams,
            "top_logprobs": parameters.top_n_tokens,
            "prompt_logprobs": parameters.decoder_input_details,
        }
        self.groups = []
        for prompt, adapter in zip(prompts, self.adapters_for(len(prompts), named), strict=True):
            name = f"inputs.{len(self.groups)}" if len(prompts) > 1 else "inputs"
            token_ids = self.served.encode(name, prompt, parameters.truncate)
            fields |= {"max_new_tokens": self.max_new_tokens(len(token_ids)), "adapter": adapter}
            requests = parameters.requests(self.served, token_ids, count, **fields)
            self.groups.append(self.expect(prompt, requests))

    def generated_text(self, reply: Reply) -> str:
        echoes = self.parameters.return_full_text
        if echoes is None:
            echoes = self.echoes_by_default and reply.request.continues_prompt
        return reply.prompt + reply.text if echoes else reply.text
