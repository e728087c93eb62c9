"""One rank's share of a decoder: some of each layer's heads, and some of its MLP.

The matrices that begin attention and the MLP are cut by rows, and those that end them by columns.
So a rank computes a partial sum of each, and the ranks add those up.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rollserve.backends.native.spec import DecoderSpec, Role


def workable_degrees(spec: DecoderSpec) -> list[int]:
    """A rank's queries must share their KV heads evenly. Several ranks may hold a copy of one."""
    if "q_norm" in spec.names and not spec.qk_norm_per_head:
        return [1]
    heads, kv_heads = spec.num_heads, spec.num_kv_heads
    dividers = (degree for degree in range(1, heads + 1) if heads % degree == 0)
    return [degree for degree in dividers if kv_heads % degree == 0 or degree % kv_heads == 0]


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    degree: int = 1
    add_up: Callable[[Tensor], object] = id  # over the ranks, in place

    @property
    def leads(self) -> bool:
        """Only the first rank embeds, adds biases and residuals to a sum, and computes logits."""
        return self.rank == 0

    def heads(self, spec: DecoderSpec) -> range:
        return self._part(spec.num_heads)

    def local(self, spec: DecoderSpec) -> DecoderSpec:
        """The decoder that this rank's matrices would make by themselves."""
        if self.degree == 1:
            return spec
        return replace(
            spec,
            num_heads=len(self.heads(spec)),
            num_kv_heads=len(self._part(spec.num_kv_heads)),
            mlp_size=len(self._part(spec.mlp_size)),
            qkv_by_group=False,
        )

    def rows(self, spec: DecoderSpec, role: Role, tensor: Tensor) -> Tensor:
        """Its share of a matrix's outputs, or of their biases."""
        if self.degree == 1 or role not in ("q", "k", "v", "qkv", "gate", "up", "gate_up"):
            return tensor
        heads, kv_heads = self.heads(spec), self._part(spec.num_kv_heads)
        if role in ("gate", "up", "gate_up"):
            units, starts = self._part(spec.mlp_size), range(0, len(tensor), spec.mlp_size)
            return torch.cat([tensor[start:][units.start : units.stop] for start in starts])
        if role != "qkv":
            chosen = list(heads if role == "q" else kv_heads)
        elif spec.qkv_by_group:
            group = spec.num_heads // spec.num_kv_heads
            chosen = [head + 2 * (head // group) for head in heads]
            chosen += [head * (group + 2) + group + part for part in (0, 1) for head in kv_heads]
        else:
            starts = range(
                spec.num_heads, spec.num_heads + 2 * spec.num_kv_heads, spec.num_kv_heads
            )
            chosen = [*heads, *(start + head for start in starts for head in kv_heads)]
        return torch.unflatten(tensor, 0, (-1, spec.head_dim))[chosen].flatten(0, 1)

    def columns(self, spec: DecoderSpec, role: Role, matrix: Tensor) -> Tensor:
        """Its share of a matrix's inputs."""
        if role == "out":
            heads = self.heads(spec)
            return matrix[:, heads.start * spec.head_dim : heads.stop * spec.head_dim]
        units = self._part(spec.mlp_size)
        return matrix[:, units.start : units.stop] if role == "down" else matrix

    def _part(self, count: int) -> range:
        start, stop = (count * rank // self.degree for rank in (self.rank, self.rank + 1))
        return range(start, max(stop, start + 1))


WHOLE = Shard()
