"""What a model's config and headers say of it, and the memory that its weights take."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollserve.artifacts.gguf_files import parts_of
from rollserve.backends.native.families import spec_of
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.native.weights import Weights
from rollserve.backends.standard_folder import plain_config
from rollserve.config.overrides import override_config
from rollserve.config.settings import Settings
from rollserve.errors import StartupError, UnsupportedModelError
from rollserve.fit.folders import REQUESTS_AT_ONCE, Header, Outline
from rollserve.fit.locate import Place
from rollserve.kernels.quantize import Bits, bytes_per_weight
from rollserve.kernels.torch_ops import TorchOps
from rollserve.loading.task import task_of
from rollserve.report import GENERATION
from rollserve.weights.checkpoint import Checkpoint, Entry

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

_STORED = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CPU = torch.device("cpu")


class _Headers(Checkpoint):
    """A checkpoint whose tensors have names and shapes, and no values."""

    def __init__(self, folder: Path, config: dict[str, Any], tensors: Header) -> None:
        self.folder, self.config = folder, config
        self.entries = {
            name: Entry(folder, own.shape, _STORED.get(own.dtype)) for name, own in tensors.items()
        }

    def read(self, name: str) -> Tensor:
        return torch.empty(0)  # so a head and an embedding that the config ties count as equal


class _CpuSizes(TorchOps):
    """Sizes weights as the CPU kernels do, which need not have been compiled here."""

    def weight_bytes(self, stored: torch.dtype) -> int:
        return min(stored.itemsize, 4)


class Model:
    """A checkpoint's config and sizes. Pickles and GGUF files count by their size on disk."""

    def __init__(self, place: Place, settings: Settings) -> None:
        self.is_gguf = not place.path.is_dir()
        self._tensors: Header = {}
        if self.is_gguf:
            files = [place.path.with_name(name) for name in parts_of(place.path.name)]
            config = {} if isinstance(place.folder, Outline) else _gguf_config(place.path)
        elif (place.path / "config.json").is_file():
            stored = Checkpoint(place.path)
            files, config = stored.files, stored.config
        else:
            raise StartupError(
                f"There is no config.json in {place.path}, so the model's size is unknown. If a "
                "handler loads a model from elsewhere, check that model."
            )
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            self.file_bytes = sum(pool.map(place.folder.size, files))
            if all(file.suffix == ".safetensors" for file in files):
                for header in pool.map(place.folder.header, files):
                    self._tensors |= header
        self.config = plain_config(override_config(config, settings))
        self.checkpoint = _Headers(place.path, self.config, self._tensors)
        self.is_quantized = self.is_gguf or bool(self.checkpoint.quantized_by)
        self.generates = self.is_gguf or task_of(self.checkpoint, settings) == GENERATION
        self._loads_tower = self.checkpoint.has_image_processor and settings.max_images > 0
        self._native_sizes: dict[tuple[object, ...], int] = {}

    @property
    def text_config(self) -> Mapping[str, Any]:
        return self.config.get("text_config") or self.config.get("llm_config") or self.config

    @cached_property
    def spec(self) -> ModelSpec | None:
        """Its layers, if it is of a native family."""
        try:
            return spec_of(self.config)
        except UnsupportedModelError:
            return None

    @cached_property
    def is_native(self) -> bool:
        """Whether the native backend would accept it, as far as names and shapes can show."""
        if self.spec and self._tensors and not self.is_quantized:
            try:
                Weights(self.checkpoint, self.spec)
            except UnsupportedModelError:
                return False
        return self.generates and (self.is_gguf or self.spec is not None)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type of its largest floating-point tensor."""
        floats = [own for own in self._tensors.values() if own.dtype in _STORED]
        if floats:
            return _STORED[max(floats, key=lambda own: own.num_bytes).dtype]
        named = self.config.get("dtype") or self.config.get("torch_dtype")
        return {"float32": torch.float32, "float16": torch.float16}.get(named or "", torch.bfloat16)

    @property
    def has_sure_size(self) -> bool:
        """False of a pickle, which may be wider than its config says, or hold a trainer's state."""
        return bool(self._tensors) or self.is_gguf

    def native_bytes(self, settings: Settings, bits: Bits | None, gpus: int) -> int:
        """Returns the memory of the weights on the native backend: on a CPU, or the first GPU."""
        itemsize = 4 if settings.dtype == "fp32" else 2
        if self.is_quantized:
            return self.loaded_bytes(itemsize)
        if not (self.spec and self._tensors):
            if not gpus and settings.dtype not in ("fp16", "bf16"):
                itemsize = self.dtype.itemsize
            return self.loaded_bytes(itemsize, bits and bytes_per_weight(bits)) // max(gpus, 1)
        key = settings.dtype, bits, gpus
        if key not in self._native_sizes:  # a large mixture of experts takes a second
            dtype = DTYPES.get(settings.dtype)
            ops = TorchOps(_CPU, dtype or torch.bfloat16) if gpus else _CpuSizes(_CPU)
            weights = Weights(self.checkpoint, self.spec, dtype, bits)
            self._native_sizes[key] = weights.num_bytes(ops, 1 / max(gpus, 1))
        return self._native_sizes[key]

    def loaded_bytes(self, itemsize: int, in_blocks: float | None = None) -> int:
        """Returns the memory of the weights, with floating-point ones of this size.

        `in_blocks` is the size of those that are quantised as they load: all but the vocabulary's.
        """
        if self.is_quantized:
            return self._totals[0] or self.file_bytes
        count, outer = self._totals[1:]
        count = count or self.file_bytes // self.dtype.itemsize
        return round(outer * itemsize + (count - outer) * (in_blocks or itemsize))

    @cached_property
    def _totals(self) -> tuple[int, int, int]:
        """The bytes and the values of the tensors that are loaded, and the vocabulary's values."""
        used = [own for name, own in self._tensors.items() if self._is_loaded(name)]
        vocabulary = (self.text_config.get("vocab_size"),)
        outer = sum(prod(own.shape) for own in used if own.shape[:1] == vocabulary)
        return sum(own.num_bytes for own in used), sum(prod(own.shape) for own in used), outer

    def _is_loaded(self, name: str) -> bool:
        if self.spec is None or not self.generates:
            return True
        if self.spec.head.tied and name == "lm_head.weight":
            return not any("embed" in other or "wte" in other for other in self._tensors)
        # A spec ignores the layers for multi-token prediction, and also a vision tower.
        is_tower = self._loads_tower and ("vision" in name or "visual" in name)
        return is_tower or not self.spec.ignores(name)


def _gguf_config(path: Path) -> dict[str, Any]:
    from rollserve.loading.gguf.config import read_config  # which few models need
    from rollserve.loading.gguf.file import GgufFile

    try:
        return read_config(GgufFile(path))
    except UnsupportedModelError as error:
        raise StartupError(f"Cannot serve {path}: {error}.") from None
