"""The device, and the op sets that may run on it."""

import logging
import os
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch

from rollserve.config.settings import Settings
from rollserve.kernels.base import Ops
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.plain import PlainOps
from rollserve.resources import granted_cores

logger = logging.getLogger(__name__)

TRITON = "triton"

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Hardware:
    plain: PlainOps
    tuned: str | None  # the name of the tuned kernels, if there are any to try
    num_threads: int
    requested_dtype: torch.dtype | None

    @classmethod
    def detect(cls, settings: Settings, local_rank: int = 0) -> "Hardware":
        requested = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(requested) if requested.isdigit() and int(requested) else granted_cores()
        torch.set_num_threads(threads)
        dtype = _DTYPES.get(settings.dtype)
        if torch.cuda.is_available():
            torch.cuda.set_device(device := torch.device("cuda", local_rank))
            best = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
            if dtype == torch.bfloat16 != best:
                logger.warning("option.dtype=bf16 is served as fp16, since this GPU has no bf16")
                dtype = best
            name = TRITON if find_spec("triton") and not settings.disable_custom_kernels else None
            logger.info(
                "Kernels: %s on %s", name or "plain torch ops", torch.cuda.get_device_name()
            )
            return cls(PlainOps(device, dtype or best), name, threads, dtype)
        tuned = None
        if settings.disable_custom_kernels:
            logger.info("Kernels: plain torch ops, as option.disable_custom_kernels asks")
        elif tuned := next(iter(instruction_sets()), None):
            logger.info("Kernels: %s on %d threads", tuned, threads)
        else:
            logger.warning(
                "Kernels: plain torch ops, which are slower, because rollserve was installed "
                "without a C++ compiler. Install g++ or clang++ and Python's headers, then "
                "reinstall it."
            )
        return cls(PlainOps(torch.device("cpu")), tuned, threads, dtype)

    def shared_by(self, num_ranks: int) -> "Hardware":
        """One rank's share of the cores, to which torch is then held too."""
        torch.set_num_threads(threads := max(1, self.num_threads // num_ranks))
        return replace(self, num_threads=threads)

    @property
    def device(self) -> torch.device:
        return self.plain.device

    def ops(self, name: str, among_torch_ops: bool = False) -> Ops:
        if name == TRITON:
            from rollserve.kernels.triton.ops import TritonOps

            return TritonOps(self.device, self.plain.dtype)
        return (
            self.plain
            if name == self.plain.name
            else CpuOps(name, self.num_threads, among_torch_ops)
        )
