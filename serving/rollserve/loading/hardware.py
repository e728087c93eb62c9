"""Detects the device, and the kernels that may run on it."""

import logging
import os
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from torch.torch_version import TorchVersion

from rollserve.config import SAGEMAKER_MODEL_DIR
from rollserve.config.settings import Settings
from rollserve.errors import StartupError
from rollserve.kernels.base import Ops
from rollserve.kernels.cpu import instruction_sets
from rollserve.kernels.cpu.ops import CpuOps
from rollserve.kernels.torch_ops import TorchOps
from rollserve.resources import granted_cores, nvidia_driver, visible_gpus

logger = logging.getLogger(__name__)

TRITON = "triton"

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_CPU_ON_PURPOSE = "To serve on the CPU on purpose, set CUDA_VISIBLE_DEVICES= (empty)."


@dataclass(frozen=True)
class Hardware:
    """The device and dtype that a rank computes with, its threads, and its tuned kernels."""

    torch_ops: TorchOps
    tuned: str | None  # the name of the tuned kernels, if there are any to try
    num_threads: int
    requested_dtype: torch.dtype | None

    @classmethod
    def detect(cls, settings: Settings, local_rank: int = 0) -> "Hardware":
        """Chooses a GPU if there is one, and else the CPU. It also sets torch's thread count."""
        requested = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(requested) if requested.isdigit() and int(requested) else granted_cores()
        torch.set_num_threads(threads)
        dtype = _DTYPES.get(settings.dtype)
        require_working_cuda()
        if torch.cuda.is_available():
            if TorchVersion(torch.__version__) < "2.8":  # which first gives fp32 logits from bf16
                raise StartupError(
                    f"A GPU needs torch 2.8 or later, and this is {torch.__version__}. Upgrade it."
                )
            device = torch.device("cuda", local_rank)
            if local_rank:  # it makes a CUDA context, which would take memory from vLLM's processes
                torch.cuda.set_device(device)
            best = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
            if dtype == torch.bfloat16 and best != torch.bfloat16:
                logger.warning("option.dtype=bf16 is served as fp16, since this GPU has no bf16")
                dtype = best
            name = TRITON if find_spec("triton") and not settings.disable_custom_kernels else None
            logger.info(
                "Kernels: %s on %s", name or "plain torch ops", torch.cuda.get_device_name()
            )
            return cls(TorchOps(device, dtype or best), name, threads, dtype)
        if visible_gpus():
            _report_cpu_build()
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
        return cls(TorchOps(torch.device("cpu")), tuned, threads, dtype)

    def shared_by(self, num_ranks: int) -> "Hardware":
        """Returns this hardware with one rank's share of the cores, and limits torch to those."""
        threads = max(1, self.num_threads // num_ranks)
        torch.set_num_threads(threads)
        return replace(self, num_threads=threads)

    @property
    def device(self) -> torch.device:
        return self.torch_ops.device

    def ops(self, name: str, among_torch_ops: bool = False) -> Ops:
        """Returns the ops of this name: "torch", "triton" or a CPU's instruction set."""
        if name == TRITON:
            from rollserve.kernels.triton.ops import TritonOps

            return TritonOps(self.device, self.torch_ops.dtype)
        if name == self.torch_ops.name:
            return self.torch_ops
        return CpuOps(name, self.num_threads, among_torch_ops)


def require_working_cuda() -> None:
    """Raises StartupError if there is a GPU, and torch is a CUDA build that cannot use it."""
    if not (visible_gpus() and torch.version.cuda) or torch.cuda.is_available():
        return
    reason = "it finds no device"
    try:
        torch.cuda.init()  # raises with the reason, where is_available() at most warns
    except RuntimeError as error:
        reason = " ".join(str(error).split()).removesuffix(".")
    raise StartupError(
        f"This host has a GPU, with NVIDIA driver {nvidia_driver() or 'of unknown version'}, and "
        f"torch {torch.__version__} for CUDA {torch.version.cuda} cannot use it: {reason}.\n"
        "On SageMaker, ask for a host with a newer driver: "
        "InferenceAmiVersion=al2023-ami-sagemaker-inference-gpu-4-1 for an endpoint, or "
        "TransformAmiVersion=al2-ami-sagemaker-batch-gpu-580 for Batch Transform. "
        f"Elsewhere, install a driver for CUDA {torch.version.cuda}. {_CPU_ON_PURPOSE}"
    )


def _report_cpu_build() -> None:
    """Reports that torch has no CUDA for this host's GPU. In a container, that is an error.

    A laptop has its GPU whether or not it is wanted. A container has one only if it was given it,
    and on SageMaker is billed for it. Both our images and SageMaker make the model's folder.
    """
    problem = f"This host has a GPU, and torch {torch.__version__} was built without CUDA"
    if SAGEMAKER_MODEL_DIR.is_dir():
        raise StartupError(
            f"{problem}. Use the CUDA image (make image DEVICE=cuda), or an instance with no GPU. "
            f"{_CPU_ON_PURPOSE}"
        )
    logger.warning("%s, so the CPU serves. Install a CUDA build of torch to use the GPU.", problem)
