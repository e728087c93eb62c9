"""What the formats share: access to a module's tensors, and the unpacking of bits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rollserve.errors import UnsupportedModelError
from rollserve.kernels.quantized_matrix import MIN_SPAN, Factor, QuantizedMatrix
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.matrix import Shape, StoredMatrix

Settings = Mapping[str, Any]  # a config's `quantization_config`
Found = Iterator[tuple[str, StoredMatrix]]  # each after the name of the parameter that it was

# Twice the values of FP4's codes, which makes them integers.
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def unreadable(what: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{what}, which rollserve cannot read. Serve the original checkpoint, with "
        "option.quantize, or one in another format; or install vLLM"
    )


def require_setting(settings: Settings, key: str, *readable: object) -> None:
    """Raises UnsupportedModelError unless the setting is absent or has one of these values."""
    value = settings.get(key)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in readable:
        raise unreadable(f"its quantization_config has {key}={value!r}")


@dataclass(frozen=True)
class Module:
    """The tensors whose names have one beginning."""

    checkpoint: Checkpoint
    prefix: str

    @classmethod
    def having(cls, checkpoint: Checkpoint, ending: str) -> Iterator["Module"]:
        names = (name for name in checkpoint.entries if name.endswith(ending))
        return (cls(checkpoint, name.removesuffix(ending)) for name in names)

    def has(self, ending: str) -> bool:
        return self.prefix + ending in self.checkpoint.entries

    def names(self, *endings: str) -> tuple[str, ...]:
        """Returns the whole names of those that it has."""
        return tuple(self.prefix + ending for ending in filter(self.has, endings))

    def shape(self, ending: str) -> Shape:
        if not self.has(ending):
            raise UnsupportedModelError(f"it lacks the tensor {self.prefix}{ending}")
        return self.checkpoint.entries[self.prefix + ending].shape

    def dtype(self, ending: str) -> torch.dtype | None:
        return self.checkpoint.entries[self.prefix + ending].stored_dtype

    def require(self, ending: str, shape: Shape, *dtypes: torch.dtype) -> None:
        """Raises UnsupportedModelError unless a tensor has this shape, and one of any `dtypes`."""
        if self.shape(ending) != shape or (dtypes and self.dtype(ending) not in dtypes):
            raise self.unreadable(ending)

    def require_span(self, span: int, num_inputs: int) -> None:
        if span <= 0 or (span < num_inputs and span % MIN_SPAN):
            raise unreadable(f"its {self.prefix.rstrip('.')} has a scale for every {span} weights")

    def unreadable(self, ending: str) -> UnsupportedModelError:
        dtype = str(self.dtype(ending) or "an unknown type").removeprefix("torch.")
        shape = list(self.shape(ending))
        return unreadable(f"its tensor {self.prefix}{ending} is {shape} of {dtype}")

    def read(self, ending: str, expert: int | None = None) -> Tensor:
        tensor = self.checkpoint.read(self.prefix + ending)
        return tensor if expert is None else tensor[expert]


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """Returns the first `count` fields of each row, as uint8. They are packed lowest first."""
    stream = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    if 8 % bits == 0:
        fields = [stream >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return torch.stack(fields, -1).flatten(-2)[..., :count]
    starts, pairs = torch.arange(count) * bits, functional.pad(stream, (0, 1)).short()
    both = pairs[..., starts // 8] | pairs[..., starts // 8 + 1] << 8  # a field may span two bytes
    return (both >> (starts % 8).short() & (1 << bits) - 1).to(torch.uint8)


def grouped(values: Tensor, span: int) -> Factor:
    """Makes a factor of [rows, groups], where a lone group may have any length."""
    return Factor.of_rows(values, len(values)) if values.shape[1] == 1 else Factor(values, span)


def with_zero_points(matrix: QuantizedMatrix, zero_points: Tensor) -> QuantizedMatrix:
    """Gives each group its own zero. The offset that stands for it is exact with 16-bit scales."""
    (scale,) = matrix.scales
    offsets = (matrix.zero - zero_points.float()) * scale.values.float()
    return replace(matrix, offsets=(scale._replace(values=offsets),))


def in_groups(matrix: QuantizedMatrix, module: Module, ending: str) -> QuantizedMatrix:
    """Applies a module's tensor of each input's group, if it has one that is not the usual."""
    if not module.has(ending):
        return matrix
    groups, (values, span) = module.read(ending).long(), matrix.scales[0]
    if torch.equal(groups, torch.arange(matrix.num_inputs) // span):
        return matrix
    if groups.shape != (matrix.num_inputs,) or groups.min() < 0 or groups.max() >= values.shape[1]:
        raise unreadable(f"its tensor {module.prefix}{ending} has groups that it has no scales for")
    return matrix.regrouped(groups * span)
