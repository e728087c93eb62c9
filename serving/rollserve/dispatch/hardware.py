"""The device, and the op sets that may run on it."""

import logging
import os
from dataclasses import dataclass

import torch

from rollserve.config.settings import Settings
from rollserve.kernels.base import Ops
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.plain import PlainOps
from rollserve.resources import granted_cores

logger = logging.getLogger(__name__)

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Hardware:
    plain: PlainOps
    tuned: str | None  # the name of the tuned kernels, if there are any to try
    num_threads: int
    requested_dtype: torch.dtype | None

    @classmethod
    def detect(cls, settings: Settings) -> "Hardware":
        requested = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(requested) if requested.isdigit() and int(requested) else granted_cores()
        torch.set_num_threads(threads)
        dtype = _DTYPES.get(settings.dtype)
        if torch.cuda.is_available():
            best = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
            logger.info("Kernels: plain torch ops on %s", torch.cuda.get_device_name())
            return cls(PlainOps(torch.device("cuda"), dtype or best), None, threads, dtype)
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

    @property
    def device(self) -> torch.device:
        return self.plain.device

    def ops(self, name: str, among_torch_ops: bool = False) -> Ops:
        return (
            self.plain
            if name == self.plain.name
            else CpuOps(name, self.num_threads, among_torch_ops)
        )
