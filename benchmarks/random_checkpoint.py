"""Writes a checkpoint that is too large to hold in memory, a layer at a time."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from benchmarks.servers import SMOLLM, Model


def save_by_layer(
    folder: Path,
    config: Mapping[str, object],
    outer: dict[str, Tensor],
    layers: Iterable[Mapping[str, Tensor]],
) -> None:
    """Saves the tensors outside the layers, then each layer's, and SmolLM2's tokenizer."""
    save_file(outer, folder / "outer.safetensors")
    for index, layer in enumerate(layers):
        named = {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
        save_file(named, folder / f"layer-{index}.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    for file in Model.fetch(SMOLLM).folder.glob("tokenizer*"):
        shutil.copy(file, folder)
