"""The checkpoints of NVIDIA's Model Optimizer, in NVFP4 or FP8."""

from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.formats.base import Found, Module, Settings, require_setting
from rollserve.weights.formats.fp8 import byte_matrix
from rollserve.weights.formats.nvfp4 import nvfp4_matrix

_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mixed_precision")


def find(checkpoint: Checkpoint, settings: Settings) -> Found:
    require_setting(settings.get("quantization", settings), "quant_algo", *_ALGORITHMS)
    for module in Module.having(checkpoint, "weight_scale"):
        name = f"{module.prefix}weight"
        if module.has("weight_scale_2"):
            yield name, nvfp4_matrix(module, "weight", "weight_scale_2", divides=False)
        else:
            yield name, byte_matrix(Module(checkpoint, name), "_scale", ())
