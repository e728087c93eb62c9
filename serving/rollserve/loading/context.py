"""The inputs that every candidate backend loads from, and the sizing that they share."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from rollserve.config.placement import Placement
from rollserve.config.settings import Settings
from rollserve.engine.runner import RECURRENT, CacheGroup, PagedCache, Runner
from rollserve.engine.tokenizer import Tokenizer
from rollserve.errors import StartupError
from rollserve.loading import memory
from rollserve.loading.hardware import Hardware
from rollserve.report import Report
from rollserve.weights.checkpoint import Checkpoint, eos_ids_in

_SLOTS_PER_SEQUENCE = 2  # for its recurrent state, and for a snapshot


class SizedRunner(Runner, Protocol):
    """A runner that knows what its cache costs, and is told how large to make it."""

    bytes_per_sequence: int  # for recurrent state that it keeps outside its cache groups

    @property
    def bytes_per_block(self) -> dict[PagedCache, int]:
        """For each cache group, over all its layers."""

    def allocate(self, cache_groups: Sequence[CacheGroup]) -> None: ...


@dataclass(frozen=True)
class LoadContext:
    """What a backend needs to load a generating model, and the report that it writes to."""

    checkpoint: Checkpoint
    settings: Settings
    hardware: Hardware
    tokenizer: Tokenizer
    probe_tokens: list[int]
    report: Report
    model_dir: Path
    # Set if `checkpoint` is the base of an unmerged fine-tune, which only the native backend can
    # apply. It returns the merged checkpoint, for the other backends.
    merged: Callable[[], Checkpoint] | None = None

    @property
    def why_not_own_code(self) -> str | None:
        """The reason that the checkpoint's own code may not run, or None if it may."""
        if not self.settings.trust_remote_code:
            return "needs option.trust_remote_code=true"
        if any(attempt.crashed_in_own_code for attempt in self.report.rungs):
            return "killed a worker"
        return None

    @property
    def wants_images(self) -> bool:
        """Whether our own engine should serve the checkpoint's images, which it can on a CPU."""
        is_wanted = self.checkpoint.has_image_processor and self.settings.max_images > 0
        return is_wanted and self.hardware.device.type == "cpu" and not self.merged

    def eos_token_ids(self, vocab_size: int) -> frozenset[int]:
        """Returns those of the configs and of the tokenizer that the model can generate."""
        ids = self.checkpoint.eos_token_ids | eos_ids_in(self.report.generation_defaults)
        ids |= {self.tokenizer.pretrained.eos_token_id} - {None}
        return frozenset(i for i in ids if 0 <= i < vocab_size)

    def tp_size(self, workable: Sequence[int] | None = None, num_stages: int = 1) -> int:
        """Returns the number of ranks that torchrun or the settings ask for.

        If neither does, it is the largest of the `workable` sizes for which there are GPUs, in
        each of a pipeline's stages.
        """
        asked, num_gpus = self.settings.tensor_parallel_degree, torch.cuda.device_count()
        launched = Placement.from_launcher(os.environ)
        if launched:
            if asked not in (None, launched.tp_size):
                raise StartupError(
                    f"option.tensor_parallel_degree is {asked}, and torchrun started "
                    f"{launched.tp_size} ranks. Make them agree, or leave it out."
                )
            tp_size, num_local = launched.tp_size, launched.num_local
        elif asked is not None:
            tp_size = num_local = asked
        else:
            fitting = [size for size in workable or [num_gpus] if 0 < size * num_stages <= num_gpus]
            tp_size = num_local = max(fitting, default=1)
        if 0 < num_gpus < num_local * num_stages:
            stages = f" in each of {num_stages} stages" if num_stages > 1 else ""
            raise StartupError(
                f"A tensor_parallel_degree of {tp_size}{stages} needs a GPU for each rank, and "
                f"this host has {num_gpus}. Lower it, or span hosts with torchrun."
            )
        return tp_size

    def reserve(self, weight_bytes: int) -> None:
        memory.reserve_weights(self.report, weight_bytes, self.hardware.device)

    def allocate(self, runner: SizedRunner, max_model_len: int, step_bytes: int = 0) -> int:
        """Gives a runner its cache, and returns the longest sequence that fits in it."""
        device, bytes_per_block = self.hardware.device, dict(runner.bytes_per_block)
        slot_bytes = bytes_per_block.pop(RECURRENT, 0)
        state = runner.bytes_per_sequence + _SLOTS_PER_SEQUENCE * slot_bytes
        batch_size = memory.size_batch(self.settings, state, device)
        groups, max_model_len = memory.size_cache(
            self.settings,
            max_model_len,
            runner.block_size,
            bytes_per_block,
            device,
            batch_size * state,
            step_bytes,
            runner.shares_blocks,
        )
        slots = [CacheGroup(_SLOTS_PER_SEQUENCE * batch_size, RECURRENT)] if slot_bytes else []
        runner.allocate(groups + slots)
        assert self.report.memory
        self.report.memory.kv_cache = (
            memory.cache_bytes(groups, bytes_per_block) + batch_size * state
        )
        self.report.max_batch_size = batch_size
        return max_model_len

    def context_length(self, trained: int, limit: int | None) -> int:
        """Returns `max_model_len`, for a model with these trained and greatest lengths."""
        wanted = self.settings.max_model_len or trained
        if limit and wanted > limit:
            raise StartupError(
                f"option.max_model_len={wanted} is more than the model's {limit} positions. "
                "Lower it, or leave it out."
            )
        if wanted > trained:
            self.report.warn(
                f"option.max_model_len={wanted} is more than the {trained} positions that the "
                "model's config declares. Replies may degrade beyond those."
            )
        return wanted
