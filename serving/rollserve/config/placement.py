"""Places replicas and ranks on cores and GPUs, and builds the command for a child process."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.resources import granted_cores

# Not `-m`, under which a `random.py` in the user's directory would shadow Python's.
_BOOTSTRAP = "import sys; sys.path[:] = filter(None, sys.path); from {} import main; main()"


class Placement(NamedTuple):
    """One rank's place in a tensor-parallel group, and where it finds rank 0."""

    rank: int
    tp_size: int
    local_rank: int
    num_local: int  # ranks on this host
    address: str  # of rank 0
    port: int

    @classmethod
    def from_launcher(cls, environ: Mapping[str, str]) -> "Placement | None":
        """Reads torchrun's variables, or returns None if it has not started several ranks.

        MASTER_PORT itself is torchrun's, so our ranks meet on the port after it.
        """
        if environ.get("WORLD_SIZE", "1") in ("", "1") or "RANK" not in environ:
            return None
        try:
            return cls(
                int(environ["RANK"]),
                int(environ["WORLD_SIZE"]),
                int(environ.get("LOCAL_RANK", 0)),
                int(environ.get("LOCAL_WORLD_SIZE", 1)),
                environ["MASTER_ADDR"],
                int(environ["MASTER_PORT"]) + 1,
            )
        except (KeyError, ValueError) as error:
            raise StartupError(
                "RANK and WORLD_SIZE make this one of several ranks, which needs them as numbers, "
                f"and MASTER_ADDR and MASTER_PORT too: {error!r}. Start it with torchrun."
            ) from None


def replica_environments(
    settings: Settings, num_ranks: int | None, gpus: Sequence[str]
) -> list[dict[str, str]]:
    """Returns each replica's variables, for its cores or GPUs. None for `num_ranks` is all GPUs."""
    own = settings.worker_environment
    if not gpus:
        count = settings.cpu_replicas
        threads = os.getenv("OMP_NUM_THREADS") or str(max(1, granted_cores() // count))
        share = {"OMP_NUM_THREADS": threads} if count > 1 else {}
        return [share | own] * count
    size = min(num_ranks or len(gpus), len(gpus))
    shares = [gpus[start : start + size] for start in range(0, len(gpus) - size + 1, size)]
    chosen = shares[: settings.max_workers]
    return [own | {"CUDA_VISIBLE_DEVICES": ",".join(share)} for share in chosen]


def python_command(python: str | Path, module: str, *arguments: str) -> list[str]:
    """Returns the command that runs a module's `main()`."""
    return [str(python), "-u", "-c", _BOOTSTRAP.format(module), *arguments]
