"""LoRA adapters. Each one's deltas, and any modules that it replaces, run on its own rows.

The other rows get a delta of zero, so a reply does not depend on which adapters share its batch.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rollserve.backends.native.layers.base import EMBEDDING, HEAD, LowRank, lora_key
from rollserve.backends.native.layers.weight_specs import LinearSpec
from rollserve.backends.native.lora_check import adaptable_linears, for_model, replaceable_norms
from rollserve.backends.native.model import Model
from rollserve.backends.peft import AdapterWeights, SavedModule, Update
from rollserve.kernels.base import Affine, Linear, Ops, Rows
from rollserve.kernels.stream import Stream
from rollserve.weights.matrix import take_rows


class Lora:
    """One adapter's ops, fused and sharded to match this rank's."""

    def __init__(self, adapter: AdapterWeights, model: Model) -> None:
        spec, ops = model.spec, model.ops
        adapter = for_model(adapter, spec)
        self.digest = adapter.digest()
        self.pairs: dict[Hashable, LowRank] = {}
        for prefix, linear in adaptable_linears(spec, model.shard):
            if pair := _fused(linear, prefix, adapter.updates):
                self.pairs[lora_key(prefix, linear)] = _low_rank(ops, *pair)
        # What takes the place of the model's own: norms by their names, EMBEDDING and HEAD.
        self.modules: dict[str, Any] = {
            name: ops.norm(norm.params(_affine(adapter.saved[name])))
            for name, norm in replaceable_norms(spec).items()
            if name in adapter.saved
        }
        self._adapt_vocabulary(adapter, model)

    def _adapt_vocabulary(self, adapter: AdapterWeights, model: Model) -> None:
        """Makes this adapter's own embedding and head, where it changes them in any way."""
        if not (model.embedding and model.head):  # which only the first rank has
            return
        spec, ops = model.spec, model.ops
        embedding_name = spec.embedding.tokens.parts[0].module
        head_name = spec.head.linear.parts[0].module
        is_tied = model.head.linear is model.embedding.tokens
        matrices = _saved_matrices(adapter, (embedding_name, head_name), is_tied, model)

        matrix, update = matrices.get(embedding_name), adapter.updates.get(embedding_name)
        if matrix or update:
            # A token looks its row up in the first of the pair, and the second widens that.
            pair = _low_rank(ops, update.b, update.a.t().float() * update.scale) if update else None
            self.modules[EMBEDDING] = model.embedding.adapted(matrix, pair)

        matrix, update = matrices.get(head_name), adapter.updates.get(head_name)
        norm = self.modules.pop(spec.head.norm.module, None) if spec.head.norm else None
        if matrix or update or norm:
            pair = _low_rank(ops, update.a, update.b.float() * update.scale) if update else None
            self.modules[HEAD] = model.head.adapted(norm, matrix, pair)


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

    @property
    def is_empty(self) -> bool:
        return not self._rows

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

    def replacements(self, name: str) -> Iterator[tuple[Any, Tensor]]:
        """Yields each adapter's own module of this name, with the rows that it is for."""
        for lora, rows in self._rows.items():
            if name in lora.modules:
                yield lora.modules[name], rows


def _saved_matrices(
    adapter: AdapterWeights, names: Sequence[str], is_tied: bool, model: Model
) -> dict[str, Linear]:
    """Returns an op for each of the embedding and the head that the adapter replaces whole."""
    ops: dict[str, Linear] = {}
    for name in filter(adapter.saved.__contains__, names):
        saved = adapter.saved[name]
        if name in ops and not saved.is_separate:
            continue  # the tied matrix, saved twice
        ops[name] = model.ops.linear(_affine(saved), bits=model.head_bits)
        if is_tied and not saved.is_separate:
            ops = dict.fromkeys(names, ops[name]) | ops
    return ops


def _affine(saved: SavedModule) -> Affine:
    return Affine(saved.tensors["weight"], saved.tensors.get("bias"))


def _low_rank(ops: Ops, first: Tensor, second: Tensor) -> LowRank:
    shrink, expand = (ops.linear(Affine(half.float().contiguous())) for half in (first, second))
    return LowRank(shrink, expand, len(second))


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
