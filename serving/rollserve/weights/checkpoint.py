"""Reads a model folder's config and tensors, without running any of its code."""

import hashlib
import json
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from rollserve.errors import StartupError, some
from rollserve.files import read_json, reading
from rollserve.kernels.quantized_matrix import FP8, dense
from rollserve.weights.matrix import StoredMatrix

_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES = _FLOATS | {"F8_E4M3": FP8, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8}
# Early compressed-tensors checkpoints have the second.
QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# Where some tools put what others put in the config's `quantization_config`.
_QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_NESTED_UNDER = ("state_dict", "model_state_dict", "module", "model")  # in trainers' own pickles


class Entry(NamedTuple):
    """Where a tensor is stored, and its shape and type."""

    file: Path
    shape: tuple[int, ...]
    stored_dtype: torch.dtype | None  # None if no format that we read has it

    @property
    def dtype(self) -> torch.dtype | None:
        """Its type, if that is floating-point of 16 bits or more."""
        return self.stored_dtype if self.stored_dtype in _FLOATS.values() else None


class Checkpoint:
    """A model folder. Its tensors are listed on first use, and read one at a time."""

    is_view = False  # true of a subclass whose tensors are not just those in its folder
    matrices: Mapping[str, StoredMatrix] = {}  # of a view: the entries that a format stores

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config: dict[str, Any] = read_json(folder / "config.json")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The generation config or, before 2023, the model's config, which then held its keys."""
        path = self.folder / "generation_config.json"
        return dict(read_json(path)) if path.exists() else self.config

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The EOS ids of every config. A chat model's end of turn is often in only one of them."""
        configs = (self.generation_config, self.config, self.config.get("text_config") or {})
        return frozenset(i for config in configs for i in eos_ids_in(config))

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """Every tensor by name. Those of each file are in the order in which it stores them."""
        entries: dict[str, Entry] = {}
        for file in self.files:
            with reading(file):
                found = dict(_list_tensors(self._mappable(file)))
            twice = entries.keys() & found.keys()
            if twice and not self.is_indexed:
                raise StartupError(
                    f"{file} and {entries[min(twice)].file.name} both hold {some(twice)}. "
                    "Keep one copy of the weights in the folder."
                )
            entries |= found
        return entries

    @property
    def num_parameters(self) -> int:
        shapes = (entry.shape for entry in self.entries.values())
        return sum(prod(shape) for shape in shapes if shape[:2] != (1, 1))  # those are causal masks

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the config, the shapes and a few weights: enough to tell fine-tunes apart."""
        names = sorted(self.entries)
        shapes = [self.entries[name].shape for name in names]
        digest = hashlib.sha256(json.dumps([self.config, names, shapes], sort_keys=True).encode())
        for name in [name for name in names if len(self.entries[name].shape) == 2][-8:]:
            matrix = self.matrices.get(name)
            row = dense(matrix.first_rows(1)) if matrix else self.read(name)[0]
            digest.update(row.float().numpy().tobytes())
        return digest.hexdigest()

    @property
    def takes_images(self) -> bool:
        return "vision_config" in self.config

    @property
    def has_image_processor(self) -> bool:
        names = "preprocessor_config.json", "processor_config.json"
        return self.takes_images and any((self.folder / name).exists() for name in names)

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """The settings of the format that its matrices are in. Plain ones have none."""
        configs = self.config, self.config.get("text_config") or {}
        found = (own.get(key) for own in configs for key in QUANTIZATION_KEYS)
        given: Any = next(filter(None, found), {})
        settings = given if isinstance(given, dict) else {"quant_method": given}
        for name, method in _QUANTIZATION_FILES.items():
            if "quant_method" not in settings and (self.folder / name).exists():
                settings = {"quant_method": method} | read_json(self.folder / name) | settings
        return settings

    @property
    def quantized_by(self) -> str | None:
        settings = self.quantization
        return str(settings.get("quant_method", "an unnamed method")) if settings else None

    @property
    def quantized_kinds(self) -> list[str]:
        """The kinds of its quantised matrices, such as Q4_K. Only a view has any."""
        return sorted({matrix.kind for matrix in self.matrices.values() if not matrix.dtype})

    def read(self, name: str) -> Tensor:
        # The file is mapped afresh for each tensor, so pages already copied leave our memory.
        file = self.entries[name].file
        with reading(file):
            if file.suffix != ".safetensors":
                return unpickle(file)[0][name]
            with safe_open(file, framework="pt") as tensors:
                tensor: Tensor = tensors.get_tensor(name)
                return tensor

    def _mappable(self, file: Path) -> Path:
        """Returns the file, or a copy in today's format if it is a pickle from before torch 1.6.

        The old format cannot be mapped, so each tensor would cost a read of the whole file.
        """
        if file.suffix == ".safetensors" or zipfile.is_zipfile(file):
            return file
        copy = Path(self._scratch.name, file.name)
        torch.save(torch.load(file, "cpu", weights_only=True), copy)
        return copy

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="rollserve-")

    @property
    def is_indexed(self) -> bool:
        """Whether its files have the names, or the index, by which transformers finds them."""
        return bool(self._indexed_files)

    @cached_property
    def files(self) -> list[Path]:
        """The weight files: the standard ones, or else any safetensors in the folder."""
        others = sorted(self.folder.glob("[!.]*.safetensors"))
        not_ours = ("adapter_", "consolidated")  # the latter are in Mistral's own layout
        if files := self._indexed_files or [f for f in others if not f.name.startswith(not_ours)]:
            return files
        raise StartupError(
            f"There are no weights in {self.folder}: expected *.safetensors or pytorch_model.bin, "
            "as save_pretrained() writes them."
        )

    @cached_property
    def _indexed_files(self) -> list[Path]:
        for name in _WEIGHT_FILES:
            whole, index = self.folder / name, self.folder / f"{name}.index.json"
            listed = read_json(index).get("weight_map", {}).values() if index.exists() else ()
            shards = [self.folder / shard for shard in sorted(set(listed))]
            if whole.exists() and shards and whole not in shards and all(map(Path.exists, shards)):
                # transformers would load the one, and vLLM the other.
                raise StartupError(
                    f"{self.folder} has two sets of weights: {name}, and the shards of "
                    f"{index.name}. Remove the one that is out of date."
                )
            if whole.exists() and whole not in shards:
                return [whole]
            if shards:
                return shards
        return []


def _list_tensors(file: Path) -> Iterator[tuple[str, Entry]]:
    if file.suffix != ".safetensors":
        for name, tensor in unpickle(file)[0].items():
            yield name, Entry(file, tuple(tensor.shape), tensor.dtype)
        return
    with safe_open(file, framework="pt") as tensors:
        for name in tensors.offset_keys():
            header = tensors.get_slice(name)
            yield name, Entry(file, tuple(header.get_shape()), _DTYPES.get(header.get_dtype()))


def eos_ids_in(config: Mapping[str, Any]) -> frozenset[int]:
    """Returns a config's `eos_token_id`, which may be one id or a list."""
    ids = config.get("eos_token_id")
    return frozenset(i for i in (ids if isinstance(ids, list) else [ids]) if isinstance(i, int))


def unpickle(file: Path) -> tuple[dict[str, Tensor], bool]:
    """Returns a pickle's tensors, and whether it holds anything else, such as a trainer's state."""
    stored = torch.load(file, "cpu", weights_only=True, mmap=True)
    nested = (stored[key] for key in _NESTED_UNDER if isinstance(stored.get(key), dict))
    tensors = {k: v for k, v in next(nested, stored).items() if isinstance(v, Tensor)}
    return tensors, tensors.keys() != stored.keys()
