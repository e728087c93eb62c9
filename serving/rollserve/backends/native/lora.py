"""LoRA on the blocks' linear ops. Each adapter's delta is computed on its own rows.

The other rows get a delta of zero, so a reply does not depend on which adapters share its batch.
"""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollserve.backends.native.layers.weight_specs import LinearSpec
from rollserve.backends.native.shard import WHOLE, Shard
from rollserve.backends.native.spec import ModelSpec
from rollserve.backends.peft import Update
from rollserve.errors import StartupError, some
from rollserve.kernels.base import Affine, Linear, Ops, Rows
from rollserve.kernels.stream import Stream
from rollserve.weights.matrix import take_rows


def lora_key(prefix: str, spec: LinearSpec) -> Hashable:
    """Names one of a block's linear ops."""
    return prefix + spec.parts[0].module, spec.parts[0].rows[0].start  # a module may feed two


class _LowRank(NamedTuple):
    shrink: Linear
    expand: Linear
    num_outputs: int


class Lora:
    """One adapter's low-rank pairs, fused and sharded to match this rank's linear ops."""

    def __init__(
        self, updates: Mapping[str, Update], spec: ModelSpec, ops: Ops, shard: Shard
    ) -> None:
        check_updates(updates, spec)
        updates = {spec.own_name(module): update for module, update in updates.items()}
        digest = hashlib.sha256()
        # The digest is of the unsharded tensors, so that all ranks agree on it.
        for module, (a, b, scale) in sorted(updates.items()):
            digest.update(repr((module, a.shape, scale)).encode())
            digest.update(a.float().numpy().tobytes() + b.float().numpy().tobytes())
        self.digest = digest.digest()
        self.pairs: dict[Hashable, _LowRank] = {}
        for index, linear in _adaptable(spec, shard):
            prefix = spec.block_name(index)
            if pair := _fused(linear, prefix, updates):
                a, b = pair
                low_rank = _LowRank(ops.linear(Affine(a)), ops.linear(Affine(b)), len(b))
                self.pairs[lora_key(prefix, linear)] = low_rank


class LoraBatch:
    """The adapter, if any, of each row of a step."""

    def __init__(
        self, adapters: Sequence[Lora | None], ops: Ops, output_rows: Sequence[int] = ()
    ) -> None:
        self._adapters = adapters
        self._ops = ops
        self._output_rows = output_rows
        rows = defaultdict(list)
        for row, lora in enumerate(adapters):
            if lora:
                rows[lora].append(row)
        self._rows = {
            lora: Stream.of(ops.device).upload(indices, torch.int32)
            for lora, indices in rows.items()
        }

    def of_output_rows(self) -> "LoraBatch":
        if not self._rows:
            return self
        return LoraBatch([self._adapters[row] for row in self._output_rows], self._ops)

    def delta(self, key: Hashable, x: Rows) -> Rows | None:
        """Returns what the adapters add to one linear op's output, or None if none changes it."""
        ops = self._ops
        delta = None
        for lora, rows in self._rows.items():
            if pair := lora.pairs.get(key):
                if delta is None:
                    delta = ops.zeros(len(self._adapters), pair.num_outputs)
                ops.scatter(pair.expand(pair.shrink(ops.select(x, rows))), rows, delta)
        return delta


def check_updates(updates: Mapping[str, Update], spec: ModelSpec) -> set[int]:
    """Returns the indices of the blocks that the updates change.

    Raises StartupError if an update does not fit one of their matrices.
    """
    matrices = {
        spec.block_name(index) + part.module: (index, (part.height, linear.num_inputs))
        for index, linear in _adaptable(spec, WHOLE)
        for part in linear.all_parts
    }
    updates = {module: update for module, update in updates.items() if not spec.ignores(module)}
    strays = [module for module in updates if spec.own_name(module) not in matrices]
    if len(strays) == len(updates):
        raise StartupError(
            f"It matches no layer of this model. It has {some(strays) or 'no weights'}, and the "
            f"model {spec.prefix}{next(iter(matrices))} and the like. Check its base model."
        )
    if strays:
        raise StartupError(
            f"It changes {some(strays)}, and only the attention and MLP matrices of this model's "
            "layers can be adapted, and no router, routed expert or kv_b_proj. Check its base "
            "model, or merge it into that."
        )
    changed = set()
    for module, update in updates.items():
        index, shape = matrices[spec.own_name(module)]
        given = (len(update.b), update.a.shape[1])
        if given != shape:
            raise StartupError(
                f"Its {module} is {list(given)}, and the model's {list(shape)}. "
                "Check its base model."
            )
        changed.add(index)
    return changed


def _adaptable(spec: ModelSpec, shard: Shard) -> Iterator[tuple[int, LinearSpec]]:
    for index, weight in spec.block_weights(shard):
        if isinstance(weight, LinearSpec) and weight.role == "dense":
            yield index, weight


def _fused(
    linear: LinearSpec, prefix: str, updates: Mapping[str, Update]
) -> tuple[Tensor, Tensor] | None:
    """Returns one (A, B) for this rank's part of a fused op, or None if it has no update.

    The modules' A matrices are stacked, and their B matrices form a block diagonal to match.
    """
    modules = [part.module for part in linear.all_parts]
    own = {module: updates[prefix + module] for module in modules if prefix + module in updates}
    if not own:
        return None
    columns = slice(linear.columns.start, linear.columns.stop)
    a = torch.cat([update.a[:, columns].float() for update in own.values()])
    b = []
    for module, height, rows in linear.all_parts:
        blocks = [
            update.b.float() * update.scale
            if name == module
            else torch.zeros(height, len(update.a))
            for name, update in own.items()
        ]
        b.append(take_rows(torch.cat(blocks, dim=1), rows))
    return a, torch.cat(b)
