"""The quantised formats, each of which finds its matrices among a checkpoint's tensors."""

from collections.abc import Callable

from rollserve.errors import UnsupportedModelError, describe
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.formats import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gguf,
    gptq,
    modelopt,
    mxfp4,
)
from rollserve.weights.formats.base import Found, Settings, unreadable
from rollserve.weights.matrix import StoredMatrix

# By `quant_method`. A module that a format does not find is a plain, unquantised one.
FORMATS: dict[str, Callable[[Checkpoint, Settings], Found]] = {
    "awq": awq.find,
    "bitsandbytes": bitsandbytes.find,
    "compressed-tensors": compressed_tensors.find,
    "fbgemm_fp8": fp8.find,
    "fp8": fp8.find,
    "gguf": gguf.find,
    "gptq": gptq.find,
    "modelopt": modelopt.find,
    "mxfp4": mxfp4.find,
}


def find_matrices(checkpoint: Checkpoint) -> dict[str, StoredMatrix]:
    """Returns them by their parameters' names, or raises UnsupportedModelError."""
    method = str(checkpoint.quantized_by).lower()
    if method not in FORMATS:
        raise unreadable(f"it is quantised by {checkpoint.quantized_by}")
    try:
        return dict(FORMATS[method](checkpoint, checkpoint.quantization))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnsupportedModelError(
            f"its tensors and its quantization_config are not {method}'s ({describe(error)})"
        ) from None
