"""Reads a LoRA adapter as PEFT saves it, with any whole modules. It refuses LoRA's variants."""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from rollserve.backends.damage import refuse_zero_tail
from rollserve.errors import StartupError, some
from rollserve.files import read_json, reading

_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_EMBEDDING = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_embedding_([AB])(?:\.default)?")
_WHOLE = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?\.(weight|bias)")
_MERGE = "Merge it into its base model with PEFT's merge_and_unload(), and serve that"
# PEFT names its variants `use_...` or `..._config`. These few leave the mathematics as it is.
_HARMLESS = ("use_rslora", "eva_config", "megatron_config")
_ALSO_VARIANTS = ("alora_invocation_tokens", "layer_replication", "ensure_weight_tying")
_PLAIN_INITS = ("gaussian", "eva", "orthogonal")  # the others also change the base weights


class Update(NamedTuple):
    """LoRA's change to one matrix: W becomes W + scale * b @ a."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float


class SavedModule(NamedTuple):
    """A module that an adapter has whole."""

    tensors: dict[str, Tensor]  # its weight, and any bias
    # One of `modules_to_save` stands apart. PEFT loads any other over the base model's own weights,
    # and so also over those that are tied to them.
    is_separate: bool


class AdapterWeights(NamedTuple):
    """An adapter's changes, by the names of their modules."""

    updates: dict[str, Update]
    saved: dict[str, SavedModule]

    def digest(self) -> bytes:
        """Returns a hash of all of it, by which steps and the prefix cache name it."""
        digest = hashlib.sha256()
        updates = [(name, scale, (a, b)) for name, (a, b, scale) in sorted(self.updates.items())]
        saved = [
            (name, is_separate, [tensors[key] for key in sorted(tensors)])
            for name, (tensors, is_separate) in sorted(self.saved.items())
        ]
        for name, option, parts in [*updates, *saved]:
            for tensor in parts:
                digest.update(repr((name, option, tensor.shape, tensor.dtype)).encode())
                digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
        return digest.digest()


def require_targets(modules: Collection[str], targets: Sequence[str], described: str) -> None:
    """Raises StartupError unless every module with LoRA is among the model's `targets`."""
    strays = [module for module in modules if module not in targets]
    if len(strays) == len(modules):
        raise StartupError(
            f"It matches no layer of this model. It has {some(strays) or 'no LoRA weights'}, and "
            f"the model {targets[0]} and the like. Check its base model."
        )
    if strays:
        raise StartupError(
            f"It changes {some(strays)}. LoRA is served on {described}. Check its base model, or "
            "merge it into that."
        )


def require_shape(name: str, given: Sequence[int], expected: Sequence[int]) -> None:
    """Raises StartupError unless an adapter's tensor has the shape of the model's."""
    if list(given) != list(expected):
        raise StartupError(
            f"Its {name} is {list(given)}, and the model's {list(expected)}. Check its base model. "
            "If it adds tokens, merge it into that."
        )


def read_adapter(folder: Path) -> AdapterWeights:
    if not (folder / "adapter_config.json").is_file():
        raise StartupError(
            f"There is no adapter_config.json in {folder}. Give what save_pretrained() wrote."
        )
    config, tensors = read_json(folder / "adapter_config.json"), read_tensors(folder)
    if variants := _variants(config):
        raise StartupError(f"It is not plain LoRA: its config has {some(variants)}. {_MERGE}.")
    if targets := config.get("target_parameters"):
        raise StartupError(
            f"It has LoRA on {some(targets)}, which are parameters and not layers, as a router and "
            f'stacked experts are. PEFT includes those in "all-linear". {_MERGE}.'
        )
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise StartupError(f"It has NaN or infinity in {some(broken)}. Train it again.")
    halves: dict[tuple[str, str], Tensor] = {}  # by module, and A or B
    saved: dict[str, SavedModule] = {}
    for name, tensor in tensors.items():
        if match := _MATRIX.fullmatch(name):
            halves[match[1], match[2]] = tensor
        elif (match := _EMBEDDING.fullmatch(name)) and tensor.ndim == 2:
            halves[match[1], "B" if match[2] == "A" else "A"] = tensor.t()  # as for [tokens, width]
        elif match := _WHOLE.fullmatch(name):
            is_separate = match[1].endswith(tuple(config.get("modules_to_save") or ()))
            saved.setdefault(match[1], SavedModule({}, is_separate)).tensors[match[2]] = tensor
        else:
            raise StartupError(f"It has a tensor that is not LoRA's: {name}. {_MERGE}.")
    return AdapterWeights(_updates(halves, config, folder), saved)


def _updates(
    halves: Mapping[tuple[str, str], Tensor], config: Mapping[str, Any], folder: Path
) -> dict[str, Update]:
    updates = {}
    for module in sorted({module for module, _ in halves}):
        a, b = halves.get((module, "A")), halves.get((module, "B"))
        if a is None or b is None or not (a.ndim == b.ndim == 2 and 0 < len(a) == b.shape[1]):
            raise StartupError(f"Its lora_A and lora_B for {module} are not a pair. Save it again.")
        with reading(folder / "adapter_config.json", "Mend r, lora_alpha and their patterns."):
            rank = _setting_for(module, config, "rank_pattern", "r")
            alpha = _setting_for(module, config, "alpha_pattern", "lora_alpha")
        if rank != len(a):
            raise StartupError(
                f"Its config gives {module} a rank of {rank:g}, and its weights {len(a)}. "
                "Check that they belong together."
            )
        updates[module] = Update(a, b, alpha / (rank**0.5 if config.get("use_rslora") else rank))
    return updates


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Returns all the tensors in an adapter's safetensors file, or else in its pickle."""
    file = folder / "adapter_model.bin"
    if file.exists() and not file.with_suffix(".safetensors").exists():
        with reading(file):
            return dict(torch.load(file, "cpu", weights_only=True))
    file = folder / "adapter_model.safetensors"
    with reading(file), safe_open(file, "pt") as stored:
        # Copies, since an update may overwrite the file.
        tensors = {name: stored.get_tensor(name).clone() for name in stored.offset_keys()}
    refuse_zero_tail(file, reversed(tensors.items()))
    return tensors


def _variants(config: Mapping[str, Any]) -> list[str]:
    """Returns the config's entries that make it something other than plain LoRA."""
    found = [
        key
        for key, value in config.items()
        if value and key not in _HARMLESS
        if key.startswith("use_") or key.endswith("_config") or key in _ALSO_VARIANTS
    ]
    kind, start = config.get("peft_type", "LORA"), config.get("init_lora_weights")
    if kind != "LORA":
        found.append(f"peft_type={kind}")
    if isinstance(start, str) and start not in _PLAIN_INITS:
        found.append(f"init_lora_weights={start}")
    return found


def _setting_for(module: str, config: Mapping[str, Any], patterns: str, default: str) -> float:
    """Returns a module's rank or alpha, from the first pattern that matches or the default."""
    for pattern, value in (config.get(patterns) or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return float(value)
    return float(config.get(default, 8))
