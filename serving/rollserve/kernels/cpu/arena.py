"""Memory for packed weights, on huge pages where the system offers them.

Decoding streams every weight once a token, which on small pages is a TLB miss every 4 KiB. A small
model's matrices are smaller than a huge page, so they share slabs.
"""

import contextlib
import mmap

import torch
from torch import Tensor

_SLAB_BYTES = 64 << 20
_ALIGNMENT = 64


class Arena:
    """A slab goes back to the system when the last tensor in it does."""

    def __init__(self) -> None:
        self._unused = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > len(self._unused):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # not Linux, or turned off
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._unused = torch.frombuffer(slab, dtype=torch.uint8)
        taken, self._unused = self._unused[:size], self._unused[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
