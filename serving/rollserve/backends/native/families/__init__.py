"""The families that the native backend defines, each a mapping from its config to a spec."""

from collections.abc import Mapping
from typing import Any

from rollserve.backends.native.families import (
    deepseek,
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    granite,
    llama,
    llama4,
    megatron,
    moe,
    mpt,
    nemotron_h,
    olmo2,
    opt,
    qwen3_5,
    vision,
)
from rollserve.backends.native.families.base import Config, Family, as_written
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.reference_config import ReferenceConfig
from rollserve.errors import UnsupportedModelError, describe

_MODULES = (
    deepseek, gemma, gemma4, gpt2, gpt_oss, granite, llama, llama4, megatron, moe, mpt, nemotron_h,
    olmo2, opt, qwen3_5, vision,
)  # fmt: skip
FAMILIES = {
    model_type: family
    for module in _MODULES
    for family in module.FAMILIES
    for model_type in (family.name, *family.old_model_types)
}


def family_of(config: Mapping[str, Any]) -> Family | None:
    return FAMILIES.get(config.get("model_type", ""))


def spec_of(config: Mapping[str, Any]) -> ModelSpec:
    """Returns a config's spec, or raises UnsupportedModelError if we lack anything it asks for."""
    family = family_of(config)
    if family is None:
        raise UnsupportedModelError(
            f"its model_type is {config.get('model_type')!r}, not a native family"
        )
    if unknown := set(config.get("architectures") or ()) - set(family.architectures):
        raise UnsupportedModelError(
            f"its architecture is {', '.join(unknown)}, not {family.architectures[0]}"
        )
    try:
        spec = family.describe(Config(config))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedModelError(
            f"its config has a value of the wrong kind ({describe(error)})"
        ) from None
    if not any(layer.cache and not layer.cache.is_recurrent for layer in spec.layer_kinds):
        raise UnsupportedModelError("it has no attention layer")
    return spec


def text_config_of(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the config of a native model's text half, which for most is the whole."""
    family = family_of(config)
    return family.text_config(Config(config)).values if family and family.text_config else config


def reference_config_of(config: Mapping[str, Any]) -> ReferenceConfig:
    """Returns how to configure transformers' class so that it computes the true logits."""
    family = family_of(config)
    return (family.reference_config if family else as_written)(Config(config))
