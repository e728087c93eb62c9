"""What a family is, and how it reads a config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.reference_config import ReferenceConfig
from rollserve.errors import UnsupportedModelError
from rollserve.kernels.base import Activation

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "relu2": "relu2",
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
        """Returns the value of the first of these keys that is present and not null."""
        for key in keys:
            if self.values.get(key) is not None:
                return self.values[key]
        if default is _REQUIRED:
            raise UnsupportedModelError(f"its config has no {keys[0]}")
        return default

    def section(self, *keys: str) -> "Config":
        return Config(self.get(*keys, default={}))

    def with_defaults(self, **defaults: Any) -> "Config":
        """Returns a copy with defaults for absent keys. A null stays, as it can mean "off"."""
        return Config({**defaults, **self.values})

    def require(self, key: str, *implemented: Any) -> None:
        """Raises UnsupportedModelError unless the key is unset or has an implemented value."""
        value = self.values.get(key)
        if value is not None and value not in implemented:
            raise UnsupportedModelError(f"its config has {key}={value!r}, which is not implemented")

    def activation(self, key: str, default: str) -> Activation:
        self.require(key, *_ACTIVATIONS)
        return _ACTIVATIONS[self.get(key, default=default)]


def as_written(config: Config) -> ReferenceConfig:
    return ReferenceConfig(config.values)


@dataclass(frozen=True)
class Family:
    """A model type: its name and architectures in config.json, and the function to its spec."""

    name: str
    architectures: tuple[str, ...]
    describe: Callable[[Config], ModelSpec]
    reference_config: Callable[[Config], ReferenceConfig] = as_written
    old_model_types: tuple[str, ...] = ()
    expert_size_key: str | None = None  # by which the proof makes the experts smaller
    # For the proof's slice: the keys that change if only these blocks are kept, other than lists.
    keys_for_blocks: Callable[[Config, Sequence[int]], Mapping[str, Any]] | None = None
    # Of a model that also sees or hears: returns the config of the text model alone.
    text_config: Callable[[Config], Config] | None = None
