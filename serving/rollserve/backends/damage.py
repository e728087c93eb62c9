"""Finds weight files that were not written to their end.

A download that reserves its file's size first, or a copy that a crash cut short, leaves a valid
header and then zeros, which safetensors reads without complaint.
"""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from rollserve.errors import StartupError

_WEIGHTS = ("weight", "weight_packed", "_blocks", "_scales")  # and not masks or zero points
_FEWEST_ZEROS = 32  # a pruned matrix may end in a few by chance


def refuse_zero_tail(file: Path, last_first: Iterable[tuple[str, Tensor]]) -> None:
    """Raises if a file ends in zeros that its model cannot have meant.

    It takes the file's tensors last first, and usually reads one number. Intended zeros fill whole
    rows, as a padded vocabulary's do, or whole tensors, as an unused bias or one muted matrix does.
    Those of an unfinished file begin anywhere.
    """
    num_matrices = 0
    for name, tensor in last_first:
        num_zeros = _trailing_zeros(tensor.flatten())
        if name.endswith(_WEIGHTS) and tensor.ndim and num_zeros >= _FEWEST_ZEROS:
            num_matrices += tensor.ndim > 1
            if num_zeros % tensor.shape[-1] or num_matrices > 1:
                raise StartupError(
                    f"{file} is half-written: it has only zeros from {name}, or earlier, to its "
                    "end. Download or copy it again."
                )
        if num_zeros < tensor.numel():
            return


def _trailing_zeros(values: Tensor) -> int:
    """Counts the zeros at a vector's end, reading ever larger pieces backwards."""
    end, size = len(values), 1
    while end:
        start = max(0, end - size)
        found = values[start:end].float().nonzero()
        if len(found):
            return len(values) - (start + int(found[-1]) + 1)
        end, size = start, min(64 * size, 1 << 22)
    return len(values)
