"""A model folder's config and tensors, read without running any of its code."""

import hashlib
import json
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from rollserve.errors import StartupError

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_DOWNLOAD_AGAIN = "If it is cut short, or is a Git LFS pointer, download it again."


class Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None unless it is a floating-point type of 16 bits or more


class Checkpoint:
    is_view = False  # whether it shows something other than the files in its folder

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = read_json(folder / "config.json")

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """Chat models list their end-of-turn tokens in the generation config alone."""
        path = self.folder / "generation_config.json"
        generation = read_json(path) if path.exists() else {}
        for config in (generation, self.config, self.config.get("text_config") or {}):
            if (ids := config.get("eos_token_id")) is not None:
                return frozenset(ids if isinstance(ids, list) else [ids])
        return frozenset()

    @cached_property
    def entries(self) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        for file in self._files():
            with reading(file):
                entries.update(_list_tensors(self._mappable(file)))
        return entries

    @property
    def num_parameters(self) -> int:
        shapes = (entry.shape for entry in self.entries.values())
        return sum(prod(shape) for shape in shapes if shape[:2] != (1, 1))  # those are causal masks

    @cached_property
    def fingerprint(self) -> str:
        """Of its config, its shapes and a few of its weights: enough to tell fine-tunes apart."""
        names = sorted(self.entries)
        shapes = [self.entries[name].shape for name in names]
        digest = hashlib.sha256(json.dumps([self.config, names, shapes], sort_keys=True).encode())
        for name in [name for name in names if len(self.entries[name].shape) == 2][-8:]:
            digest.update(self.read(name)[0].float().numpy().tobytes())
        return digest.hexdigest()

    @property
    def quantized_by(self) -> str | None:
        settings = self.config.get("quantization_config")
        return str(settings.get("quant_method", "an unnamed method")) if settings else None

    def read(self, name: str) -> Tensor:
        # The file is mapped afresh for each tensor, so pages already copied leave our memory.
        file = self.entries[name].file
        with reading(file):
            if file.suffix != ".safetensors":
                return _unpickle(file)[name]
            with safe_open(file, framework="pt") as tensors:
                tensor: Tensor = tensors.get_tensor(name)
                return tensor

    def _mappable(self, file: Path) -> Path:
        """torch's format before 1.6 can only be read whole, so it is rewritten once, on disk."""
        if file.suffix == ".safetensors" or zipfile.is_zipfile(file):
            return file
        copy = Path(self._scratch.name, file.name)
        torch.save(torch.load(file, "cpu", weights_only=True), copy)
        return copy

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="rollserve-")

    def _files(self) -> list[Path]:
        for name in _WEIGHT_FILES:
            if (self.folder / name).exists():
                return [self.folder / name]
            if (index := self.folder / f"{name}.index.json").exists():
                shards = set(read_json(index).get("weight_map", {}).values())
                return [self.folder / shard for shard in sorted(shards)]
        raise StartupError(
            f"There are no weights in {self.folder}: "
            f"expected {' or '.join(_WEIGHT_FILES)}, or an index of their shards."
        )


def _list_tensors(file: Path) -> Iterator[tuple[str, Entry]]:
    if file.suffix != ".safetensors":
        for name, tensor in _unpickle(file).items():
            dtype = tensor.dtype if tensor.dtype in _DTYPES.values() else None
            yield name, Entry(file, tuple(tensor.shape), dtype)
        return
    with safe_open(file, framework="pt") as tensors:
        for name in tensors.keys():  # noqa: SIM118 (it is no dict)
            header = tensors.get_slice(name)
            yield name, Entry(file, tuple(header.get_shape()), _DTYPES.get(header.get_dtype()))


def _unpickle(file: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = torch.load(file, "cpu", weights_only=True, mmap=True)
    return tensors


def read_json(path: Path, kind: type = dict) -> Any:
    with reading(path, "Mend its JSON."):
        return kind(json.loads(path.read_bytes()))


@contextmanager
def reading(file: Path, remedy: str = _DOWNLOAD_AGAIN) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if not file.exists():
            raise StartupError(f"{file} is missing. Download the whole model again.") from None
        raise StartupError(f"Cannot read {file}: {error}. {remedy}") from None
