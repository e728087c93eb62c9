"""What every rung of the ladder starts from, and what one that holds hands back."""

from dataclasses import dataclass
from typing import Protocol

from rollserve.backends.checkpoint import Checkpoint
from rollserve.config.settings import Settings
from rollserve.dispatch import budget
from rollserve.dispatch.hardware import Hardware
from rollserve.dispatch.proof import Proof
from rollserve.engine.runner import Runner
from rollserve.errors import StartupError
from rollserve.report import Attempt, Memory, Report


def lost_to_own_code(attempt: Attempt) -> bool:
    """Then the rung itself is not at fault, and gets another try without that code."""
    return attempt.result == "crashed" and attempt.step == "own code"


class SizedRunner(Runner, Protocol):
    bytes_per_block: int

    def allocate(self, num_blocks: int) -> None: ...


@dataclass(frozen=True)
class Task:
    checkpoint: Checkpoint
    settings: Settings
    hardware: Hardware
    probe_tokens: list[int]
    report: Report

    @property
    def why_not_own_code(self) -> str | None:
        """None if the checkpoint's code may run."""
        if not self.settings.trust_remote_code:
            return "needs option.trust_remote_code=true"
        return "killed a worker" if any(map(lost_to_own_code, self.report.rungs)) else None

    def reserve(self, weight_bytes: int) -> None:
        device = self.hardware.device
        self.report.memory = Memory(budget.free_memory(device), weight_bytes)
        budget.require_memory(weight_bytes, device)

    def allocate(self, runner: SizedRunner, max_model_len: int) -> int:
        """Give a runner its cache. Returns the longest sequence that can be promised."""
        num_blocks, max_model_len = budget.size_cache(
            self.settings,
            max_model_len,
            runner.block_size,
            runner.bytes_per_block,
            self.hardware.device,
        )
        runner.allocate(num_blocks)
        assert self.report.memory
        self.report.memory.kv_cache = num_blocks * runner.bytes_per_block
        return max_model_len

    def context_length(self, trained: int, limit: int | None) -> int:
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


@dataclass(frozen=True)
class Proved:
    runner: Runner
    vocab_size: int
    max_model_len: int
    encoder_decoder: bool = False
    bits: int | None = None  # of its weights, if they were quantised


class Backend(Protocol):
    def prove(self, proof: Proof) -> Proved:
        """Load the model in the way that `proof.attempt` says. Raises if that way is wrong."""
