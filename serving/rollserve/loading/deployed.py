"""Turns the deployed folders into standard checkpoints, which any backend can read."""

import hashlib
import os
import re
from collections.abc import Callable, MutableMapping
from functools import cached_property, partial
from pathlib import Path
from tempfile import mkdtemp

from rollserve.artifacts.fetch import Sources
from rollserve.artifacts.gguf_files import parts_of
from rollserve.artifacts.scratch import Scratch
from rollserve.backends.damage import refuse_zero_tail
from rollserve.backends.native.families import spec_of
from rollserve.backends.native.lora_check import for_model
from rollserve.backends.peft import read_adapter
from rollserve.backends.standard_folder import (
    files_in,
    needs_rewriting,
    plain_config,
    tokenizer_in,
    write_folder,
)
from rollserve.config.adapters import ADAPTER_CONFIG
from rollserve.config.overrides import override_config
from rollserve.config.placement import Placement
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.files import read_json
from rollserve.resources import visible_gpus
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.decoded import decoded_if_possible, open_checkpoint

_scratch = Scratch()
# Not every file in the folder, since a handler may keep its own there.
_MODEL_FILES = re.compile(
    r".*\.(safetensors|bin|model|jinja|index\.json)|.*config\.json|(tokenizer|tekken)\.json"
)


def fingerprint_files(sources: Sources) -> str:
    """Returns a digest that changes whenever one of the model's files is written to or replaced."""
    marks = []
    for file in (file for source in sources if source for file in _model_files(source)):
        if file.is_file():
            stat = file.stat()
            marks.append((file.name, stat.st_size, stat.st_mtime_ns, stat.st_ino))
    return hashlib.sha256(repr(marks).encode()).hexdigest()[:16]


def _model_files(source: Path) -> list[Path]:
    if source.is_dir():
        return sorted(file for file in source.glob("*") if _MODEL_FILES.fullmatch(file.name))
    return [source.with_name(name) for name in parts_of(source.name)]


class Deployed:
    """The deployed model as checkpoints, with and without its fine-tune. Each is made on demand."""

    def __init__(
        self, sources: Sources, settings: Settings, prepared: MutableMapping[str, str]
    ) -> None:
        """`prepared` has the folders that an earlier worker made of these files, and gains ours."""
        self.sources = sources
        self._settings = settings
        self._prepared = prepared

    @cached_property
    def base(self) -> Checkpoint:
        """The checkpoint without the adapter's weights, but with its tokenizer and configs."""
        folder, adapter, tokenizer = self.sources
        if folder.is_file():
            from rollserve.loading.gguf import write_gguf_folder  # which few models need

            folder = self._folder("gguf", partial(write_gguf_folder, folder, tokenizer is None))
        stored = Checkpoint(folder)
        for file in stored.files:
            own = [name for name, entry in stored.entries.items() if entry.file == file]
            refuse_zero_tail(file, ((name, stored.read(name)) for name in reversed(own)))
        config = plain_config(override_config(stored.config, self._settings))
        overlays = [files_in(adapter)] if adapter else []
        if tokenizer:
            overlays.append(tokenizer_in(tokenizer))
        is_standard = config == stored.config and stored.is_indexed and not needs_rewriting(stored)
        if is_standard and not overlays:
            return decoded_if_possible(stored)
        return self._prepare("base", lambda into: write_folder(into, stored, config, overlays))

    @cached_property
    def whole(self) -> Checkpoint:
        """The checkpoint with any adapter merged into it."""
        adapter = self.sources.adapter
        if adapter is None:
            return self.base
        from rollserve.loading.merge import merge_adapter  # peft takes seconds to import

        base, trusted = self.base, self._settings.trust_remote_code
        return self._prepare("merged", lambda into: merge_adapter(base, adapter, trusted, into))

    @cached_property
    def unmerged_adapter(self) -> Path | None:
        """The adapter's folder, if the native backend should apply it as LoRA, without merging.

        That leaves 16-bit weights in 16 bits, and writes nothing. But it would cost a GPU its
        graphs, leave no place for a request's own adapter, and need one path on every host.
        """
        adapter, settings = self.sources.adapter, self._settings
        if adapter and settings.lora and (method := self.base.quantized_by):
            raise StartupError(
                f"With option.enable_lora, the adapter in {adapter} would have to be merged into "
                f"its base, which is in {method}. Remove that setting, or move the adapter to "
                "adapters/NAME/ and have requests name it."
            )
        if not adapter or visible_gpus() or settings.lora or Placement.from_launcher(os.environ):
            return None
        if read_json(adapter / ADAPTER_CONFIG).get("task_type") not in (None, "CAUSAL_LM"):
            return None
        base = self.base
        try:
            spec = spec_of(base.config)
            updates, saved = for_model(read_adapter(adapter), spec)
        except StartupError as error:  # then peft merges it, or says why it cannot
            if base.quantized_by:
                raise StartupError(
                    f"Cannot serve the adapter in {adapter} on a base in {base.quantized_by}: "
                    f"{error}\nSet option.model_id to the original base, so that it can be merged."
                ) from None
            return None
        if base.quantized_by:  # into which nothing can be merged
            return adapter
        # An adapter that skips layers may be for a smaller model. peft can tell from its config.
        blocks = tuple(map(spec.block_name, range(len(spec.blocks))))
        has_every_block = all(any(name.startswith(block) for name in updates) for block in blocks)
        # One that changes the vocabulary's matrices would have each step compute them twice.
        has_only_blocks = not saved and all(name.startswith(blocks) for name in updates)
        return adapter if has_every_block and has_only_blocks else None

    def _prepare(self, name: str, write: Callable[[Path], None]) -> Checkpoint:
        return open_checkpoint(self._folder(name, write))

    def _folder(self, name: str, write: Callable[[Path], None]) -> Path:
        """Has `write` fill a temporary folder, unless an earlier worker has left one."""
        if not (name in self._prepared and Path(self._prepared[name]).is_dir()):
            folder = Path(mkdtemp(prefix=f"{name}-", dir=_scratch.path))
            write(folder)
            self._prepared[name] = str(folder)
        return Path(self._prepared[name])
