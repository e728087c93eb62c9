"""The interface by which the fallback loop loads and proves a backend."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from rollserve.engine.host_sampling import SampleRows, sample_rows_in_numpy
from rollserve.engine.runner import Runner
from rollserve.engine.types import Adapter, Engine
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.proof.record import Proof

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Proved:
    """A generating model that is loaded, and has passed its proof."""

    runner: Runner | Engine  # the latter if the backend schedules for itself
    vocab_size: int
    max_model_len: int
    encoder_decoder: bool = False
    bits: int | None = None  # of its weights, if they were quantised
    tp_size: int = 1
    cpu_ops: CpuOps | None = None  # if it is the native backend on the CPU kernels
    token_budget: int | None = None  # of a step, if the backend has its own default
    sample_rows: SampleRows = sample_rows_in_numpy  # for the tokens that the host samples
    load_adapter: Callable[[Path], Adapter] | None = None  # if its runner does not do that itself
    passed_on: frozenset[str] = frozenset()  # the keys that are not ours, and that it has taken
    option_names: frozenset[str] = frozenset()  # all such keys that it would take


class Backend(Protocol[T_co]):
    """Loads and proves the candidates of one backend, which may share work between them."""

    def prove(self, proof: Proof) -> T_co:
        """Loads and checks the model as `proof.attempt` says. Raises if that candidate fails."""

    def close(self) -> None:
        """Frees the memory and the processes that another backend would need."""
