"""The metadata of a GGUF file's architecture.

As with tensors, every key must be accounted for, since an unknown one may change the model.
"""

from typing import Any

from rollserve.errors import UnsupportedModelError
from rollserve.loading.gguf.file import GgufFile

Config = dict[str, Any]
REMEDY = "Serve the model's safetensors instead"

_REQUIRED: Any = object()
# These repeat what the tensors' shapes say, or concern only images or training.
_HARMLESS = {
    "attention.value_length", "attention.value_length_swa", "rope.dimension_sections",
    "rope.scaling.original_context_length", "vocab_size", "expert_shared_feed_forward_length",
    "ssm.conv_kernel", "ssm.group_count", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank",
}  # fmt: skip


class Keys:
    """Returns a key's value when it is called, and remembers which have been read."""

    def __init__(self, file: GgufFile) -> None:
        self.file, prefix = file, f"{file.architecture}."
        self._values = {
            key.removeprefix(prefix): value
            for key, value in file.metadata.items()
            if key.startswith(prefix)
        }
        self.unread = self._values.keys() - _HARMLESS

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if default is _REQUIRED and key not in self._values:
            raise UnsupportedModelError(f"its metadata has no {key}. Convert the model again")
        return self._values.get(key, default)

    def require(self, key: str, *implemented: Any) -> None:
        if (value := self(key, implemented[0])) not in implemented:
            raise UnsupportedModelError(f"its {key}={value!r} is not implemented. {REMEDY}")

    def has_tensor(self, name: str) -> bool:
        return name in self.file.tensors

    def numbers(self, name: str) -> list[float]:
        return self.file.values_of(self.file.tensors[name]).tolist()
