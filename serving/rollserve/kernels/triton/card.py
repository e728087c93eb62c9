"""A GPU's limits, and the tiles that the kernels use on it.

The tiles for 16 bits were chosen by timing an H100. Other cards get what fits their shared memory.
"""

from typing import Any, NamedTuple

import torch
from triton import next_power_of_2


class AttentionTile(NamedTuple):
    rows: int  # of queries
    keys: int
    warps: int
    stages: int  # tiles of keys that are on their way from memory at once
    per_processor: int = 0  # the programs among which single tokens' keys are shared out


class LinearTile(NamedTuple):
    rows: int
    columns: int
    depths: int
    warps: int
    stages: int
    prefetch: int = 0  # bytes of each row of weights


class Card(NamedTuple):
    capability: int  # 90 for sm_90
    num_processors: int
    shared_bytes: int  # that one program may have

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":  # under Triton's interpreter, which runs programs in turn
            return cls(80, 2, 163 << 10)
        found: Any = torch.cuda.get_device_properties(device)
        capability = 10 * found.major + found.minor
        return cls(capability, found.multi_processor_count, found.shared_memory_per_block_optin)

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def launch(self) -> dict[str, bool]:
        """The arguments for programmatic dependent launch, where that has been tested."""
        return {"PDL": self.is_hopper, "launch_pdl": self.is_hopper}

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether Triton uses them. Without, a tile's operands are in registers, and may spill."""
        return self.capability >= 80 and dtype != torch.float32

    def prompt_tile(self, head_dim: int, dtype: torch.dtype) -> AttentionTile:
        if not self.has_tensor_cores(dtype):
            return AttentionTile(16, 16, 4 if head_dim <= 128 else 8, 1)
        if self.is_hopper and head_dim <= 128:
            return AttentionTile(128, 64, 8, 3)
        return AttentionTile(64, 64 if head_dim <= 128 else 32, 4 if head_dim <= 128 else 8, 2)

    def token_tile(self, head_dim: int, dtype: torch.dtype, group: int) -> AttentionTile:
        if not self.has_tensor_cores(dtype):
            return self.prompt_tile(head_dim, dtype)._replace(per_processor=4)
        rows = min(max(16, next_power_of_2(group)), 64)
        return AttentionTile(rows, 64 if head_dim <= 128 else 32, 4, 3, 3)

    def linear_tile(
        self, num_rows: int, width: int, dtype: torch.dtype, is_int8: bool, is_gated: bool
    ) -> LinearTile | None:
        """Returns the tile for our own kernel, or None where cuBLAS is to multiply."""
        if not self.has_tensor_cores(dtype):
            return LinearTile(16, 32, 32, 4, 1) if is_int8 else None
        if is_int8:
            return LinearTile(16 if num_rows <= 16 else 64, 64, 128, 4, 3)
        if self.is_hopper and num_rows <= 16:
            return LinearTile(16, 32, 256, 4, 4)
        return None

    @property
    def sampling_tile(self) -> tuple[int, int]:
        """The logits that a program reads at once, and its warps."""
        return 4096, 16
