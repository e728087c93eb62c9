"""The families that the native backend defines, each a mapping from its config to a spec."""

from collections.abc import Mapping
from typing import Any

from rollserve.backends.native.families import gpt2, llama
from rollserve.backends.native.families.base import Config, Family
from rollserve.backends.native.spec import DecoderSpec
from rollserve.errors import UnsupportedModelError

FAMILIES = (*llama.FAMILIES, *gpt2.FAMILIES)


def recognise(config: Mapping[str, Any]) -> tuple[Family, DecoderSpec]:
    """Raises UnsupportedModelError unless we implement all that the config asks for."""
    model_type = config.get("model_type")
    family = next((f for f in FAMILIES if model_type in f.model_types), None)
    if family is None:
        raise UnsupportedModelError(
            f"its model_type is {model_type!r}, and the native families are "
            + ", ".join(family.name for family in FAMILIES)
        )
    if unknown := set(config.get("architectures") or ()) - set(family.architectures):
        raise UnsupportedModelError(
            f"its architecture is {', '.join(unknown)}, not {family.architectures[0]}"
        )
    reader = Config(config)
    reader.require("quantization_config", None)
    return family, family.describe(reader)
