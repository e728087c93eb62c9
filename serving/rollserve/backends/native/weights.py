"""Matches a checkpoint's tensors to a decoder's parts. Every tensor must be accounted for."""

from collections.abc import Collection, Iterator
from math import prod
from typing import get_args

import torch
from torch import Tensor

from rollserve.backends.checkpoint import Checkpoint
from rollserve.backends.native.spec import DecoderSpec, LayerRole, Role
from rollserve.errors import UnsupportedModelError
from rollserve.kernels.base import Affine, Ops

_LAYER_ROLES = frozenset(get_args(LayerRole))


class Weights:
    def __init__(
        self, checkpoint: Checkpoint, spec: DecoderSpec, dtype: torch.dtype | None = None
    ) -> None:
        """`dtype` narrows the weights that are stored wider."""
        self._checkpoint = checkpoint
        self._spec = spec
        self._dtype = dtype
        self._stored = {
            name.removeprefix(spec.prefix): name
            for name in checkpoint.entries
            if not name.endswith(spec.buffers)
        }
        self._expected = dict(self._expect())
        self._tied = spec.tied_head and self._tie()
        self._account()

    def num_bytes(self, ops: Ops) -> int:
        entries = (self._checkpoint.entries[self._stored[name]] for name in self._expected)
        return sum(prod(e.shape) * ops.weight_bytes(self._narrowed(e.dtype)) for e in entries)

    def has(self, role: Role) -> bool:
        return role in self._spec.names and not (role == "head" and self._tied)

    def read(self, role: Role, layer: int = 0) -> Affine:
        name = self._name(role, layer)
        weight = self._tensor(f"{name}.weight")
        bias = self._tensor(f"{name}.bias") if role in self._spec.biased else None
        return Affine(weight.t() if self._is_transposed(role) else weight, bias)

    def read_qkv(self, layer: int) -> Affine:
        """One matrix: all queries, then all keys, then all values."""
        if self.has("qkv"):
            return self.read("qkv", layer)
        weights, biases = zip(*(self.read(role, layer) for role in ("q", "k", "v")), strict=True)
        return Affine(torch.cat(weights), None if biases[0] is None else torch.cat(biases))

    def _tensor(self, name: str) -> Tensor:
        tensor = self._checkpoint.read(self._stored[name])
        return tensor.to(self._narrowed(tensor.dtype))

    def _narrowed(self, stored: torch.dtype | None) -> torch.dtype:
        assert stored is not None
        return self._dtype if self._dtype and self._dtype.itemsize < stored.itemsize else stored

    def _name(self, role: Role, layer: int) -> str:
        name = self._spec.names[role]
        return f"{self._spec.layer_prefix}.{layer}.{name}" if role in _LAYER_ROLES else name

    def _is_transposed(self, role: Role) -> bool:
        return self._spec.transposed and role in _LAYER_ROLES

    def _expect(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        shapes = _shapes(self._spec)
        for role in self._spec.names:
            shape = shapes[role]
            for layer in range(len(self._spec.layers) if role in _LAYER_ROLES else 1):
                name = self._name(role, layer)
                yield f"{name}.weight", shape[::-1] if self._is_transposed(role) else shape
                if role in self._spec.biased:
                    yield f"{name}.bias", shape[:1]

    def _tie(self) -> bool:
        """A tied matrix may be stored under either name, or both. Two that differ are not tied."""
        embed, head = (f"{self._spec.names[role]}.weight" for role in ("embed", "head"))
        if head in self._stored:
            self._stored.setdefault(embed, self._stored[head])
            if not torch.equal(*(self._checkpoint.read(self._stored[n]) for n in (embed, head))):
                return False
            del self._stored[head]
        del self._expected[head]
        return True

    def _account(self) -> None:
        if unknown := self._stored.keys() - self._expected.keys():
            raise UnsupportedModelError(f"it has tensors of unknown purpose: {_some(unknown)}")
        if missing := self._expected.keys() - self._stored.keys():
            raise UnsupportedModelError(
                f"it lacks tensors that its config implies: {_some(missing)}"
            )
        for name, shape in self._expected.items():
            entry = self._checkpoint.entries[self._stored[name]]
            if entry.dtype is None:
                raise UnsupportedModelError(f"its tensor {name} is quantised")
            if entry.shape != shape:
                raise UnsupportedModelError(
                    f"its tensor {name} is {list(entry.shape)}; its config implies {list(shape)}"
                )


def _shapes(spec: DecoderSpec) -> dict[Role, tuple[int, ...]]:
    hidden, mlp = spec.hidden_size, spec.mlp_size
    queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    return {
        "embed": (spec.vocab_size, hidden),
        "position_embed": (spec.max_positions, hidden),
        "attention_norm": (hidden,),
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "qkv": (queries + 2 * keys, hidden),
        "out": (hidden, queries),
        "mlp_norm": (hidden,),
        "gate": (mlp, hidden),
        "up": (mlp, hidden),
        "down": (hidden, mlp),
        "final_norm": (hidden,),
        "head": (spec.vocab_size, hidden),
    }


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(sorted(names)[:3]) + more
