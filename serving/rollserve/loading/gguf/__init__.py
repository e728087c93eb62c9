"""Lays a GGUF file out as a checkpoint's folder, without copying its matrices.

The folder has the config and the tokenizer that the file's metadata describes, its small tensors as
safetensors, links to the file, and an index of the matrices in it.
"""

import json
from pathlib import Path

import msgspec
from safetensors.torch import save_file

from rollserve.errors import StartupError, UnsupportedModelError, describe
from rollserve.files import writing
from rollserve.loading.gguf.config import read_config, read_generation_config
from rollserve.loading.gguf.file import GgufFile
from rollserve.loading.gguf.tensors import rename_tensors
from rollserve.loading.gguf.tokenizer import end_token_ids, write_chat_templates, write_tokenizer
from rollserve.weights.formats.gguf import INDEX


def write_gguf_folder(path: Path, needs_tokenizer: bool, into: Path) -> None:
    """`path` is the file, or the first of a split one."""
    try:
        file = GgufFile(path)
        config = read_config(file)
        small, index = rename_tensors(file, config)
        generation_config = read_generation_config(file) | {"eos_token_id": end_token_ids(file)}
        write_chat_templates(file, into)
        if needs_tokenizer:
            write_tokenizer(file, into)
    except UnsupportedModelError as error:
        raise StartupError(f"Cannot serve {path}: {error}.") from None
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise StartupError(
            f"Cannot serve {path}: its metadata does not fit its tensors ({describe(error)}). "
            "Convert the model again."
        ) from None
    for part in file.paths:
        (into / part.name).symlink_to(part.absolute())
    with writing(into):
        (into / "config.json").write_text(json.dumps(config))
        (into / "generation_config.json").write_text(json.dumps(generation_config))
        (into / INDEX).write_bytes(msgspec.json.encode(index))
        save_file(small, into / "model.safetensors")
