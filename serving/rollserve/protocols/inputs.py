"""The `inputs` and `parameters` body, which LMI and TGI share and give different defaults."""

import re
from abc import abstractmethod
from functools import partial
from typing import Annotated, Any, TypeVar

from pydantic import AliasChoices, Field

from rollserve.errors import RequestError
from rollserve.generation_keys import TOKEN_KEYS
from rollserve.protocols.base import ApiHandler, Reply
from rollserve.protocols.fields import Api, check_fields, log_ignored
from rollserve.protocols.identity import IDENTITY_FIELDS
from rollserve.protocols.parameters import Parameters, check_lengths
from rollserve.protocols.schema import Integer, NumTop, Positive, StopStrings

_BESIDE_PARAMETERS = (
    "inputs",
    "parameters",
    "stream",
    "adapter",
    "adapters",
    "model",
    *IDENTITY_FIELDS,
)
# TGI's syntax for an image in a prompt. It fetches a URL only for a model that takes images.
_IMAGE = re.compile(r"!\[\]\(((?:[^()]*\([^()]*\)){0,9}[^()]*)\)")


def _aliased(*names: str, default: Any = None) -> Any:
    """Returns a field that accepts vLLM's name too, since LMI passes its parameters on to vLLM."""
    return Field(default, validation_alias=AliasChoices(*names))


class GenerateParameters(Parameters):
    max_new_tokens: Positive | None = _aliased("max_new_tokens", "max_tokens")
    min_new_tokens: Annotated[Integer, Field(ge=0)] = _aliased(
        "min_new_tokens", "min_tokens", default=0
    )
    do_sample: bool | None = None
    stop_sequences: StopStrings = []  # noqa: RUF012
    ignore_eos_token: bool = _aliased("ignore_eos_token", "ignore_eos", default=False)
    truncate: Positive | None = None
    return_full_text: bool | None = _aliased("return_full_text", "echo")
    details: bool | None = None
    decoder_input_details: bool = False
    top_n_tokens: NumTop = 0
    adapter_id: str | None = None

    @property
    def truncate_to(self) -> int | None:
        return self.truncate or super().truncate_to


GenerateParametersT = TypeVar("GenerateParametersT", bound=GenerateParameters)


class InputsHandler(ApiHandler):
    """The base of the LMI and TGI handlers, whose bodies have `inputs` and `parameters`."""

    parameters: GenerateParameters
    groups: list[list[Reply]]  # the replies to each prompt
    echoes_by_default = False
    has_inline_images = False  # as in TGI
    api: Api
    default_keys: tuple[str, ...] = TOKEN_KEYS  # of the generation config

    @abstractmethod
    def max_new_tokens(self, prompt_length: int) -> int | None:
        """Returns the limit on new tokens. None means the rest of the context."""

    def min_new_tokens(self, prompt_length: int) -> int:
        return self.parameters.min_new_tokens

    def prompt_for(self, text: str) -> str:
        return text

    def checked_parameters(
        self, body: dict[str, Any], given: GenerateParametersT
    ) -> GenerateParametersT:
        """Checks a parsed body's other fields, and returns its parameters with their defaults."""
        check_fields(self.api, body.get("parameters") or {}, "parameters.")
        for name in body.keys() - _BESIDE_PARAMETERS:
            log_ignored(name)
        least, most = given.min_new_tokens, given.max_new_tokens
        check_lengths("parameters.min_new_tokens", least, "max_new_tokens", most)
        return given.with_defaults(self.served, self.default_keys, type(given))

    def _take_images(self, prompt: str) -> tuple[str, list[str]]:
        """Returns a prompt with a placeholder for each of its images, and their URLs."""
        takes_images = self.served.model_info.takes_images
        is_meant = self.has_inline_images or (takes_images and "![](data:image/" in prompt)
        urls = _IMAGE.findall(prompt) if is_meant else []
        if not any(takes_images or u.startswith("data:image/") for u in urls):
            return prompt, []
        inline = self.served.image_processor().inline
        return _IMAGE.sub(lambda _: inline, prompt), urls

    def expect_replies(
        self, prompts: list[str], adapters: list[str | None], sample: bool, logprobs: bool
    ) -> None:
        """Tokenizes each prompt, and makes its engine requests and the replies in `groups`."""
        parameters = self.parameters
        count = parameters.num_sequences(len(prompts))
        if count > 1 and self.streams:
            raise RequestError("n and best_of should be 1 in a stream")
        named = adapters or ([parameters.adapter_id] if parameters.adapter_id else [])
        fields: dict[str, Any] = {
            "sample": sample,
            "ignore_eos": parameters.ignore_eos_token,
            "grammar": parameters.constraint(),
            "more_stops": parameters.stop_sequences,
            "rules": parameters.token_rules(self.served),
            "shows_seed": logprobs,  # both are among the details
            "logprobs": logprobs or count > 1 or self.streams,
            "top_logprobs": parameters.top_n_tokens,
            "prompt_logprobs": parameters.decoder_input_details,
        }
        self.groups = []
        for prompt, adapter in zip(prompts, self.adapters_for(len(prompts), named), strict=True):
            name = f"inputs.{len(self.groups)}" if len(prompts) > 1 else "inputs"
            text, urls = self._take_images(self.prompt_for(prompt))
            encode = partial(parameters.encode, self.served, name)
            token_ids, images = self.served.with_images(text, urls, encode)
            fields |= {
                "images": images,
                "max_new_tokens": self.max_new_tokens(len(token_ids)),
                "min_new_tokens": self.min_new_tokens(len(token_ids)),
                "adapter": adapter,
            }
            requests = parameters.requests(self.served, token_ids, count, **fields)
            self.groups.append(self.expect(prompt, requests, self._echoes()))

    def generated_text(self, reply: Reply) -> str:
        return reply.prompt + reply.text if self._echoes() else reply.text

    def _echoes(self) -> bool:
        if self.parameters.return_full_text is None:
            return self.echoes_by_default and not self.served.model_info.encoder_decoder
        return self.parameters.return_full_text
