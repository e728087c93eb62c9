"""Loads LoRA adapters into vLLM, after the checks that it does not make.

It would pass over weights that match no layer, and pad those that are too small.
"""

import shutil
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, get_args

import torch
import transformers
from transformers.pytorch_utils import Conv1D
from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest

from rollserve.backends.peft import AdapterWeights, read_adapter, require_shape, require_targets
from rollserve.backends.vllm.environment import scratch
from rollserve.errors import SettingsError, StartupError, UnsupportedModelError, some
from rollserve.files import writing
from rollserve.weights.checkpoint import Checkpoint

_DEFAULT_RANK = 64
_ADAPTERS_IN_A_STEP = 4  # LMI's default. With vLLM's, which is 1, adapters would take turns
_ADAPTERS_IN_MEMORY = 64  # beyond which it reads them from our copies again

CallCore = Callable[[Callable[[Any], object]], "Future[object]"]


@dataclass(frozen=True, eq=False)
class VllmAdapter:
    digest: bytes
    request: Any  # by which vLLM knows it


class Adapters:
    """The adapters of one checkpoint, each kept in vLLM for as long as anyone holds it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._numbers = count(1)

    def engine_arguments(self, deployed: Iterable[Path], given: dict[str, Any]) -> dict[str, Any]:
        """Returns the defaults under which vLLM can serve the adapters that were deployed."""
        if "worker_extension_cls" in given:
            raise SettingsError(
                "With adapters, rollserve needs option.worker_extension_cls. Remove it."
            )
        rank = _DEFAULT_RANK
        for folder in deployed:
            try:
                adapter = read_adapter(folder)
            except StartupError:  # registering it will say so, with its name
                continue
            if whole := self._whole_modules(adapter):
                raise UnsupportedModelError(f"the adapter in {folder} has its own {some(whole)}")
            rank = max(rank, _rank(adapter))
        ranks = [each for each in get_args(MaxLoRARanks) if each >= rank]
        if not ranks:
            raise UnsupportedModelError(f"it takes no adapter of rank {rank}")
        in_memory = given.get("max_cpu_loras")
        in_a_step = given.get("max_loras") or min(_ADAPTERS_IN_A_STEP, in_memory or 2**31)
        return {
            "enable_lora": True,
            "worker_extension_cls": "rollserve.backends.vllm.plain_head.WorkerExtension",
            "max_lora_rank": min(ranks),
            "max_loras": in_a_step,
            "max_cpu_loras": max(_ADAPTERS_IN_MEMORY, in_a_step),
        }

    def load(self, folder: Path, lora_config: Any, call_core: CallCore) -> VllmAdapter:
        """Raises StartupError if any part of the adapter cannot be served."""
        if lora_config is None:
            raise StartupError("vLLM has to be started for adapters. Set option.enable_lora=true.")
        adapter, number = read_adapter(folder), next(self._numbers)
        self._check(adapter, lora_config)
        # vLLM reads the files again after it has evicted them, and dies if they have gone.
        copy = scratch.path / f"adapter-{id(self)}-{number}"
        loaded = VllmAdapter(adapter.digest(), LoRARequest(copy.name, number, str(copy)))

        def unload(client: Any) -> None:
            client.remove_lora(number)
            shutil.rmtree(copy, ignore_errors=True)

        weakref.finalize(loaded, call_core, unload)
        with writing(copy):
            copy.mkdir()
            for file in (folder / "adapter_config.json", *folder.glob("adapter_model.*")):
                shutil.copyfile(file, copy / file.name)
        request = loaded.request
        if error := call_core(lambda client: client.add_lora(request)).exception():
            raise StartupError(f"vLLM refuses it: {error}")
        return loaded

    def _check(self, adapter: AdapterWeights, lora_config: Any) -> None:
        require_targets(adapter.updates, list(self._shapes), "linear layers and embeddings")
        if wanted := lora_config.target_modules:  # vLLM would pass over the others in silence
            names = [name for name in self._shapes if name.rpartition(".")[2] in wanted]
            require_targets(adapter.updates, names, "layers of option.lora_target_modules")
        for name, update in adapter.updates.items():
            require_shape(name, (len(update.b), update.a.shape[1]), self._shapes[name])
        if whole := self._whole_modules(adapter):
            raise StartupError(
                f"It has its own {some(whole)}, which vLLM cannot serve. Merge it into its base "
                "model, or set option.rolling_batch=native."
            )
        if (rank := _rank(adapter)) > (max_rank := lora_config.max_lora_rank):
            raise StartupError(
                f"Its rank is {rank}, and vLLM was started for up to {max_rank}. "
                "Raise option.max_lora_rank."
            )

    def _whole_modules(self, adapter: AdapterWeights) -> list[str]:
        """Returns those that it replaces, and the head if it changes that at all.

        PEFT saves an embedding that has LoRA whole as well, but unchanged.
        """

        def is_unchanged(name: str, tensor: torch.Tensor) -> bool:
            stored = self._checkpoint.read(name) if name in self._checkpoint.entries else None
            return stored is not None and stored.to(tensor.dtype).equal(tensor)

        return [name for name in adapter.updates if "lm_head" in name] + [
            module
            for module, (tensors, _) in adapter.saved.items()
            if module not in adapter.updates
            or not all(is_unchanged(f"{module}.{key}", own) for key, own in tensors.items())
        ]

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Each matrix's [out, in], by its names in the checkpoint and in transformers' class."""
        shapes: dict[str, tuple[int, ...]] = {
            name.removesuffix(".weight"): entry.shape
            for name, entry in self._checkpoint.entries.items()
            if name.endswith(".weight") and len(entry.shape) == 2
        }
        names = self._checkpoint.config.get("architectures") or [""]
        if model_class := getattr(transformers, names[0], None):
            with torch.device("meta"):
                model = model_class(model_class.config_class.from_dict(self._checkpoint.config))
            for name, module in model.named_modules(remove_duplicate=False):
                if isinstance(module, torch.nn.Linear | torch.nn.Embedding | Conv1D):
                    shapes[name] = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
        return shapes


def _rank(adapter: AdapterWeights) -> int:
    return max((len(update.a) for update in adapter.updates.values()), default=0)
