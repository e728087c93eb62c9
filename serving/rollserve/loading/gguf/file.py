"""Reads the metadata of a GGUF file, and where its tensors are, with the `gguf` package."""

from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from rollserve.artifacts.gguf_files import parts_of
from rollserve.backends.damage import refuse_zero_tail
from rollserve.errors import StartupError, UnsupportedModelError
from rollserve.files import reading
from rollserve.kernels.quantized_matrix import dense
from rollserve.weights.formats.gguf import GgufTensor


class _Reader(gguf.GGUFReader):
    """The package's reader, without a `memmap` for every token, which is slow and large."""

    def _get(
        self, offset: int, dtype: DTypeLike, count: int = 1, override_order: Any = None
    ) -> NDArray[Any]:
        return np.frombuffer(self.data, dtype, int(count), int(offset))

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, (number,), _ = field.parts
            if number not in gguf.GGML_QUANT_SIZES:
                raise unreadable_type(field.name, f"numbered {number}")
        super()._build_tensors(start_offs, fields)


def unreadable_type(tensor: str, type_name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"its tensor {tensor} is of the type {type_name}, which rollserve cannot read. "
        "Choose another quantisation, such as Q4_K_M"
    )


class GgufFile:
    """A file, or all the parts of a split one."""

    def __init__(self, path: Path) -> None:
        self.paths = [path.with_name(name) for name in parts_of(path.name)]
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, GgufTensor] = {}
        for part in self.paths:
            with reading(part):
                metadata, tensors = _read(part)
            last_first = sorted(tensors.items(), key=lambda pair: -pair[1].offset)
            refuse_zero_tail(part, ((n, self.bytes_of(t)) for n, t in last_first))
            self.metadata = metadata | self.metadata  # of which only the first part has much
            self.tensors |= tensors
        count = self.metadata.get("split.count") or 1
        if count != len(self.paths):
            raise StartupError(
                f"{path} is one of {count} parts. Give them all the names that llama-gguf-split "
                f"did, from NAME-00001-of-{count:05}.gguf."
            )

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def bytes_of(self, tensor: GgufTensor) -> Tensor:
        return tensor.map(self.paths[0].parent).flatten(-2)

    def values_of(self, tensor: GgufTensor) -> Tensor:
        """Reads a small tensor, in fp32."""
        blocks = self.bytes_of(tensor).view(prod(tensor.shape[:-1]), *tensor.blocks)
        return dense(tensor.decode(blocks)).float().reshape(tensor.shape).clone()


def _read(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    reader, tensors = _Reader(path), {}
    if reader.byte_order != "I":
        raise ValueError("it is for a big-endian machine")
    for tensor in reader.tensors:
        shape = tuple(reversed(tensor.shape.tolist()))
        length, size = gguf.GGML_QUANT_SIZES[tensor.tensor_type]
        blocks = shape[-1] // length, size
        tensors[tensor.name] = GgufTensor(
            path.name, int(tensor.data_offset), tensor.tensor_type.name, shape, blocks
        )
    return {key: field.contents() for key, field in reader.fields.items()}, tensors
