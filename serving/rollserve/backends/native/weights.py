"""Matches a checkpoint's tensors to a decoder's parts. Every tensor must be accounted for."""

from collections.abc import Callable, Iterator
from math import prod
from typing import get_args

import torch
from torch import Tensor

from rollserve.backends.checkpoint import Checkpoint
from rollserve.backends.native.shard import WHOLE, Shard
from rollserve.backends.native.spec import DecoderSpec, LayerRole, Role
from rollserve.errors import UnsupportedModelError, some
from rollserve.kernels.base import Affine, Ops
from rollserve.kernels.quantize import Bits, bytes_per_weight

_LAYER_ROLES = frozenset(get_args(LayerRole))


class Weights:
    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: DecoderSpec,
        dtype: torch.dtype | None = None,
        bits: Bits | None = None,
        shard: Shard = WHOLE,
    ) -> None:
        """`dtype` narrows the weights that are stored wider, and `bits` quantises the matrices."""
        self.shard = shard
        self._bits = bits
        self._checkpoint = checkpoint
        self._spec = spec
        self._dtype = dtype
        self._stored = {
            name.removeprefix(spec.prefix): name
            for name in checkpoint.entries
            if not name.endswith(spec.buffers)
        }
        self._expected = dict(self._expect())
        if spec.tied_head:
            self._tie()
        self._account()

    def num_bytes(self, ops: Ops, share: float = 1) -> int:
        """With that share of each layer."""
        total = 0.0
        for name, role in {
            self._stored[n]: role for n, (role, _) in self._expected.items()
        }.items():
            _, shape, dtype = self._checkpoint.entries[name]
            bits = self.bits(role) if len(shape) == 2 else None
            count = prod(shape) * (share if role in _LAYER_ROLES else 1)
            total += count * (
                bytes_per_weight(bits) if bits else ops.weight_bytes(self._narrowed(dtype))
            )
        return round(total)

    def bits(self, role: Role) -> Bits | None:
        """An error in the vocabulary's matrices goes straight to the logits, so they keep 8."""
        if role in ("embed", "head"):
            return self._bits and 8
        return self._bits if role in _LAYER_ROLES else None

    @property
    def dtype(self) -> torch.dtype:
        name = self._stored[f"{self._name('down', 0)}.weight"]
        return self._narrowed(self._checkpoint.entries[name].dtype)

    def has(self, role: Role) -> bool:
        return role in self._spec.names

    @property
    def head_is_embedding(self) -> bool:
        embed, head = (self._stored[f"{self._spec.names[r]}.weight"] for r in ("embed", "head"))
        return embed == head and "head" not in self._spec.biased

    def read(self, role: Role, layer: int = 0) -> Affine:
        """The file is mapped, so cutting a tensor before converting it leaves the rest unread."""
        name, spec, shard = self._name(role, layer), self._spec, self.shard
        weight = self._checkpoint.read(self._stored[f"{name}.weight"])
        weight = shard.columns(spec, role, weight.t() if self._is_transposed(role) else weight)
        has_bias = role in spec.biased and (shard.leads or role not in ("out", "down"))
        bias = self._checkpoint.read(self._stored[f"{name}.bias"]) if has_bias else None
        return _map(
            lambda tensor: shard.rows(spec, role, tensor).to(self._narrowed(tensor.dtype)),
            Affine(weight, bias),
        )

    def read_qkv(self, layer: int) -> Affine:
        return join_qkv(self.shard.local(self._spec), lambda role: self.read(role, layer))

    def read_up(self, layer: int) -> tuple[Affine, Affine | None]:
        return split_up(self.shard.local(self._spec), lambda role: self.read(role, layer))

    def _narrowed(self, stored: torch.dtype | None) -> torch.dtype:
        assert stored is not None
        return self._dtype if self._dtype and self._dtype.itemsize < stored.itemsize else stored

    def _name(self, role: Role, layer: int) -> str:
        name = self._spec.names[role]
        return f"{self._spec.layer_prefix}.{layer}.{name}" if role in _LAYER_ROLES else name

    def _is_transposed(self, role: Role) -> bool:
        return self._spec.transposed and role in _LAYER_ROLES

    def _expect(self) -> Iterator[tuple[str, tuple[Role, tuple[int, ...]]]]:
        for role in self._spec.names:
            shape = shape_of(self._spec, role)
            for layer in range(len(self._spec.layers) if role in _LAYER_ROLES else 1):
                name = self._name(role, layer)
                yield f"{name}.weight", (role, shape[::-1] if self._is_transposed(role) else shape)
                if role in self._spec.biased:
                    yield f"{name}.bias", (role, shape[:1])

    def _tie(self) -> None:
        """A tied matrix may be stored under either name, or both. Two that differ are not tied."""
        names = [f"{self._spec.names[role]}.weight" for role in ("embed", "head")]
        copies = [self._stored[name] for name in names if name in self._stored]
        if len(copies) == 1 or (copies and torch.equal(*map(self._checkpoint.read, copies))):
            self._stored.update(dict.fromkeys(names, copies[0]))

    def _account(self) -> None:
        if unknown := self._stored.keys() - self._expected.keys():
            raise UnsupportedModelError(f"it has tensors of unknown purpose: {some(unknown)}")
        if missing := self._expected.keys() - self._stored.keys():
            raise UnsupportedModelError(
                f"it lacks tensors that its config implies: {some(missing)}"
            )
        for name, (_, shape) in self._expected.items():
            entry = self._checkpoint.entries[self._stored[name]]
            if entry.dtype is None:
                raise UnsupportedModelError(f"its tensor {name} is quantised")
            if entry.shape != shape:
                raise UnsupportedModelError(
                    f"its tensor {name} is {list(entry.shape)}; its config implies {list(shape)}"
                )


def join_qkv(spec: DecoderSpec, read: Callable[[Role], Affine]) -> Affine:
    """One matrix: all queries, then all keys, then all values."""
    if "qkv" not in spec.names:
        weights, biases = zip(*(read(role) for role in ("q", "k", "v")), strict=True)
        return Affine(torch.cat(weights), None if biases[0] is None else torch.cat(biases))

    def ungroup(rows: Tensor) -> Tensor:
        groups = rows.unflatten(0, (spec.num_kv_heads, -1, spec.head_dim))
        parts = (groups[:, :-2], groups[:, -2:-1], groups[:, -1:])
        return torch.cat([part.flatten(0, 2) for part in parts])

    return _map(ungroup, read("qkv")) if spec.qkv_by_group else read("qkv")


def split_up(spec: DecoderSpec, read: Callable[[Role], Affine]) -> tuple[Affine, Affine | None]:
    """The MLP's first matrix, and its gate if it has one."""
    if "gate_up" not in spec.names:
        return read("up"), read("gate") if "gate" in spec.names else None
    fused, size = read("gate_up"), spec.mlp_size
    return _map(lambda rows: rows[size:], fused), _map(lambda rows: rows[:size], fused)


def shape_of(spec: DecoderSpec, role: Role) -> tuple[int, ...]:
    hidden, mlp, embed = spec.hidden_size, spec.mlp_size, spec.embed_size or spec.hidden_size
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    shapes: dict[Role, tuple[int, ...]] = {
        "embed": (spec.vocab_size, embed),
        "project_in": (hidden, embed),
        "position_embed": (spec.position_offset + spec.max_positions, hidden),
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "qkv": (queries + 2 * keys, hidden),
        "q_norm": (spec.head_dim if spec.qk_norm_per_head else queries,),
        "k_norm": (spec.head_dim if spec.qk_norm_per_head else keys,),
        "out": (hidden, queries),
        "gate": (mlp, hidden),
        "up": (mlp, hidden),
        "gate_up": (2 * mlp, hidden),
        "down": (hidden, mlp),
        "project_out": (embed, hidden),
        "head": (spec.vocab_size, embed),
    }
    return shapes.get(role, (hidden,))  # the rest are norms


def _map(function: Callable[[Tensor], Tensor], affine: Affine) -> Affine:
    return Affine(function(affine.weight), None if affine.bias is None else function(affine.bias))
