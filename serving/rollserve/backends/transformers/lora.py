"""LoRA adapters on a model's own modules. A pass of the model has one adapter, or none."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from rollserve.backends.peft import (
    SavedModule,
    Update,
    read_adapter,
    require_shape,
    require_targets,
)
from rollserve.backends.transformers.packing import LinearReplacement, is_transposed
from rollserve.errors import StartupError, is_fatal

_TARGETS = (nn.Linear, Conv1D, LinearReplacement, nn.Embedding)


@dataclass(frozen=True, eq=False)
class Lora:
    digest: bytes
    modules: Mapping[str, nn.Module]  # that take the place of the model's own, by name


class Adapters:
    """The adapters of one model, each kept for as long as anyone holds it."""

    def __init__(self, model: Any) -> None:
        self._device = model.device
        # A copy, since `applied` changes the model while another thread may be loading.
        self._modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._tied: list[str] = []  # the names of the embedding and the head, if they are one
        if getattr(model.config, "tie_word_embeddings", False):
            # Remote code may not say which they are. Then transformers could not tie them either.
            with suppress(NotImplementedError, AttributeError):
                ends = model.get_input_embeddings(), model.get_output_embeddings()
                self._tied = [name for name, module in self._modules.items() if module in ends]
        self._loaded: WeakValueDictionary[bytes, Lora] = WeakValueDictionary()

    def load(self, folder: Path) -> Lora:
        """Reads an adapter. Raises StartupError if any part of it does not fit the model."""
        adapter = read_adapter(folder)
        targets = [name for name, module in self._modules.items() if isinstance(module, _TARGETS)]
        require_targets(adapter.updates, targets, "the model's linear layers and embeddings")
        saved = self._with_tied(adapter.saved)
        modules = {name: self._replacement(name, own.tensors) for name, own in saved.items()}
        for name, update in adapter.updates.items():
            base = modules.get(name, self._modules[name])
            require_shape(name, (len(update.b), update.a.shape[1]), _shape(base))
            if not _is_plain_product(base):
                raise StartupError(
                    f"It changes {name}, which is a {type(base).__name__} and does more than "
                    "multiply by its matrix. Merge it into its base model, and serve that."
                )
            modules[name] = _Adapted(base, update, self._device)
        lora = Lora(adapter.digest(), modules)
        return self._loaded.setdefault(lora.digest, lora)

    @contextmanager
    def applied(self, digest: bytes) -> Iterator[None]:
        """Within the block, the model has this adapter's modules. An empty digest is none."""
        modules = self._loaded[digest].modules if digest else {}
        try:
            self._put(modules)
            yield
        finally:
            self._put({name: self._modules[name] for name in modules})

    def _put(self, modules: Mapping[str, nn.Module]) -> None:
        for name, module in modules.items():
            parent, _, child = name.rpartition(".")
            setattr(self._modules[parent], child, module)

    def _with_tied(self, saved: Mapping[str, SavedModule]) -> dict[str, SavedModule]:
        """Adds the modules that are tied to one which PEFT would load over the model's own."""
        for name, (tensors, is_separate) in saved.items():
            if name in self._tied and "weight" in tensors and not is_separate:
                shared = SavedModule({"weight": tensors["weight"]}, is_separate)
                return dict.fromkeys(self._tied, shared) | dict(saved)
        return dict(saved)

    def _replacement(self, name: str, tensors: Mapping[str, Tensor]) -> nn.Module:
        """Returns a module like the model's own, with these tensors."""
        if tensors.keys() == {"bias"}:
            raise StartupError(
                f"It has trained biases, such as {name}.bias, which are not served. "
                "Merge it into its base model, and serve that."
            )
        module = self._modules.get(name)
        if isinstance(module, LinearReplacement):
            module = _as_plain_linear(module)
        own = dict(module.named_parameters()) if module else {}
        is_whole = "weight" in tensors and tensors.keys() <= own.keys()
        if module is None or list(module.children()) or not is_whole:
            raise StartupError(
                f"It has its own {name}.{min(tensors)}, which is no whole module of the model's. "
                "Check its base model, or merge it into that."
            )
        copies: dict[int, Any] = {id(parameter): parameter for parameter in own.values()}
        for key, tensor in tensors.items():
            require_shape(f"{name}.{key}", tensor.shape, own[key].shape)
            copies[id(own[key])] = nn.Parameter(tensor.to(self._device, own[key].dtype))
        replacement: nn.Module = deepcopy(module, copies)  # which takes these as already copied
        return replacement


class _Adapted(nn.Module):
    """A linear layer or an embedding, plus LoRA's product."""

    def __init__(self, base: nn.Module, update: Update, device: torch.device) -> None:
        super().__init__()
        self.base = base
        self._a = update.a.float().to(device)
        self._b = update.b.float().to(device) * update.scale

    def __getattr__(self, name: str) -> Any:
        """Gives the base's attributes, as models read some, such as `weight.dtype`."""
        base = super().__getattr__("base")
        return base if name == "base" else getattr(base, name)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.base(x)
        if isinstance(self.base, nn.Embedding):
            delta = self._b[x] @ self._a * getattr(self.base, "embed_scale", 1)
        else:
            delta = functional.linear(functional.linear(x.float(), self._a), self._b)
        return y + delta.to(y.dtype)


@torch.no_grad()
def _is_plain_product(layer: Any) -> bool:
    """Tries a subclass, which may be a router or a table of positions, on its parent's input."""
    if isinstance(layer, LinearReplacement | Conv1D) or type(layer) in (nn.Linear, nn.Embedding):
        return True
    weight = layer.weight
    if isinstance(layer, nn.Embedding):
        x = torch.tensor([[len(weight) - 1]], device=weight.device)
        expected = weight[x] * getattr(layer, "embed_scale", 1)
    else:
        x = weight[None, :1].detach()
        expected = functional.linear(x, weight, layer.bias)
    try:
        torch.testing.assert_close(layer(x), expected, rtol=0.02, atol=1e-3)  # bf16's rounding
    except Exception as error:
        if is_fatal(error):
            raise
        return False
    return True


def _shape(module: Any) -> tuple[int, ...]:
    """Returns a linear layer's [out, in], or an embedding's [tokens, width]."""
    if isinstance(module, LinearReplacement):
        return module.out_features, module.in_features
    return tuple(module.weight.shape[:: -1 if is_transposed(module) else 1])


def _as_plain_linear(packed: LinearReplacement) -> nn.Module:
    """Returns the kind of layer that this stands in for, with its bias and no weights yet."""
    with torch.device("meta"):
        height, width = _shape(packed)
        layer = Conv1D(height, width) if packed.is_transposed else nn.Linear(width, height)
    layer.bias = None if packed.bias is None else nn.Parameter(packed.bias)
    return layer
