"""What a family is, and the reading of config values that several have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollserve.backends.native.positions import Rope
from rollserve.backends.native.spec import DecoderSpec
from rollserve.errors import UnsupportedModelError
from rollserve.kernels.base import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_REQUIRED: Any = object()


class Config:
    """A config.json. Families state their own defaults, so no library release can move them."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def get(self, *keys: str, default: Any = _REQUIRED) -> Any:
        """The first of these spellings that is there and is not null."""
        for key in keys:
            if self.values.get(key) is not None:
                return self.values[key]
        if default is _REQUIRED:
            raise UnsupportedModelError(f"its config has no {keys[0]}")
        return default

    def require(self, key: str, *implemented: Any) -> None:
        """Decline unless the value is unset or one that we implement."""
        if (value := self.values.get(key)) is not None and value not in implemented:
            raise UnsupportedModelError(f"its config has {key}={value!r}, which is not implemented")

    def activation(self, key: str, default: str) -> Activation:
        self.require(key, *_ACTIVATIONS)
        return _ACTIVATIONS[self.get(key, default=default)]

    def rope(self, dim: int) -> Rope:
        # transformers 5 gathers in `rope_parameters` what earlier versions spread about.
        parameters = Config(self.get("rope_scaling", "rope_parameters", default={}))
        parameters.require("rope_type", "default")
        parameters.require("type", "default")
        base = self.get("rope_theta", default=10000)
        return Rope(dim, parameters.get("rope_theta", default=base))


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    architectures: tuple[str, ...]
    describe: Callable[[Config], DecoderSpec]
