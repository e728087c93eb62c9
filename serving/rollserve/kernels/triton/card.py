"""A GPU's limits, and the tiles that the kernels use on it.

None has been timed. `tests/gpu/compile.py` checks that each fits its card's shared memory.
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

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Whether Triton uses them. Without, a tile's operands are in registers, and may spill."""
        return self.capability >= 80 and dtype != torch.float32

    def prompt_tile(self, head_dim: int, dtype: torch.dtype) -> AttentionTile:
        if not self.has_tensor_cores(dtype):
            return AttentionTile(16, 16, 4 if head_dim <= 128 else 8, 1)
        if self.capability == 90 and head_dim <= 128:
            return AttentionTile(128, 64, 8, 3)
        return AttentionTile(64, 64 if head_dim <= 128 else 32, 4 if head_dim <= 128 else 8, 2)

    def token_tile(self, head_dim: int, dtype: torch.dtype, group: int) -> AttentionTile:
        if not self.has_tensor_cores(dtype):
            return self.prompt_tile(head_dim, dtype)._replace(per_processor=4)
        rows = min(max(16, next_power_of_2(group)), 64)
        return AttentionTile(rows, 64 if head_dim <= 128 else 32, 4, 3, 3)

    def int8_tile(self, num_rows: int, dtype: torch.dtype) -> LinearTile:
        if not self.has_tensor_cores(dtype):
            return LinearTile(16, 32, 32, 4, 1)
        return LinearTile(16 if num_rows <= 16 else 64, 64, 128, 4, 3)

    @property
    def sampling_tile(self) -> tuple[int, int]:
        """The logits that a program reads at once, and its warps."""
        return 4096, 16
