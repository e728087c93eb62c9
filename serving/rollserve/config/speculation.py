"""Reads the settings for speculative decoding, under LMI's names or in vLLM's one object."""

from typing import Annotated, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rollserve.config.settings import Settings
from rollserve.errors import SettingsError

_LOOKUP_NAMES = ("ngram", "[ngram]")  # which vLLM takes in place of a model
_SAGEMAKERS_OWN = "sagemaker"  # a draft model that only LMI's image can fetch


class _VllmConfig(BaseModel):
    """The keys of vLLM's `speculative_config` that mean something here."""

    model_config = ConfigDict(extra="allow")

    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: Annotated[int | None, Field(ge=0)] = None


class Speculation(NamedTuple):
    length: int | None  # the most tokens in a draft, if that was set
    draft_model: str | None = None
    revision: str | None = None
    other_method: str | None = None  # one that vLLM has and we do not, such as eagle
    ignored_keys: tuple[str, ...] = ()  # of vLLM's object

    @classmethod
    def of(cls, settings: Settings) -> "Speculation":
        try:
            vllm = _VllmConfig.model_validate_json(settings.speculative_config or "{}")
        except ValidationError as error:
            detail = error.errors()[0]
            problem = ": ".join(map(str, [*detail["loc"], detail["msg"]]))
            raise SettingsError(f"option.speculative_config is not allowed. {problem}.") from None
        length = settings.speculative_length
        if length is None:
            length = vllm.num_speculative_tokens
        if vllm.method not in (None, "draft_model", *_LOOKUP_NAMES):
            return cls(length, other_method=vllm.method)
        model, revision = settings.speculative_draft_model, None
        if model == _SAGEMAKERS_OWN:
            return cls(length, other_method=model)
        if not model and vllm.method not in _LOOKUP_NAMES:
            model, revision = vllm.model, vllm.revision
        if vllm.method == "draft_model" and not model:
            raise SettingsError(
                'option.speculative_config asks for a draft model. Add its "model".'
            )
        model = None if model in _LOOKUP_NAMES else model
        return cls(length, model, revision, ignored_keys=tuple(vllm.model_extra or ()))
