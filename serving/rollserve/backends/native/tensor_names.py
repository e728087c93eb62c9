"""Finds a spec's tensors in a checkpoint, which may name them otherwise, or stack its experts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from rollserve.errors import UnsupportedModelError
from rollserve.weights.checkpoint import Entry
from rollserve.weights.matrix import Shape


class Stack(NamedTuple):
    """A tensor that has a matrix or a bias of every expert, along its first dimension."""

    ending: str  # of its name
    parts: tuple[str, ...]  # what replaces that for each of an expert's tensors. {} is its number
    transposed: bool = False  # an expert's matrix is [inputs, outputs]
    interleaved: bool = False  # the parts' outputs alternate, and do not follow each other


class Source(NamedTuple):
    """Where a tensor is: the whole of a stored one, or one expert's part of a stack."""

    stored_name: str
    shape: Shape
    stack: Stack | None = None
    expert: int = 0
    part: int = 0

    def take(self, stored: Tensor) -> Tensor:
        if not self.stack:
            return stored
        own, count = stored[self.expert], len(self.stack.parts)
        own = own.t() if self.stack.transposed else own
        return own[self.part :: count] if self.stack.interleaved else own.chunk(count)[self.part]

    def stored_rows(self, rows: range) -> slice:
        """Returns where these of its outputs are, among those of the stored matrix or expert."""
        count = len(self.stack.parts) if self.stack else 1
        if self.stack and self.stack.interleaved:
            return slice(rows.start * count + self.part, rows.stop * count, count)
        first = self.part * self.shape[0]
        return slice(first + rows.start, first + rows.stop)

    def stored_shape_for(self, shape: Shape, stored: Shape) -> Shape:
        """Returns what the stored tensor's shape would be if this one had `shape`."""
        if not self.stack:
            return shape
        own = (shape[0] * len(self.stack.parts), *shape[1:])
        return (stored[0], *(own[::-1] if self.stack.transposed else own))


@dataclass(frozen=True)
class Layouts:
    """The ways in which a family's checkpoints may differ from the names in its spec."""

    renames: tuple[tuple[str, str], ...] = ()  # parts of names, replaced in this order
    stacks: tuple[Stack, ...] = ()  # by their names after that
    # Beginnings of names, and what the text model alone has in their place. The first applies.
    wrappers: tuple[tuple[str, str], ...] = ()

    def unwrapped(self, stored_name: str) -> str:
        old, new = next((w for w in self.wrappers if stored_name.startswith(w[0])), ("", ""))
        return new + stored_name.removeprefix(old)

    def sources(self, entries: Mapping[str, Entry], prefix: str) -> dict[str, Source]:
        """Returns the stored tensors by the spec's names for them, which lack the `prefix`."""
        sources: dict[str, Source] = {}
        for stored_name, entry in entries.items():
            name = self.unwrapped(stored_name).removeprefix(prefix)
            for old, new in self.renames:
                name = name.replace(old, new)
            for own_name, source in self._unstacked(name, Source(stored_name, entry.shape)):
                if (other := sources.setdefault(own_name, source)) is not source:
                    raise UnsupportedModelError(
                        f"its tensors {other.stored_name} and {stored_name} are both {own_name}"
                    )
        return sources

    def _unstacked(self, name: str, whole: Source) -> Iterator[tuple[str, Source]]:
        stack = next((stack for stack in self.stacks if name.endswith(stack.ending)), None)
        own = whole.shape[:0:-1] if stack and stack.transposed else whole.shape[1:]
        if not (stack and own and own[0] % len(stack.parts) == 0):
            yield name, whole
            return
        shape, start = (own[0] // len(stack.parts), *own[1:]), name.removesuffix(stack.ending)
        for expert in range(whole.shape[0]):
            for part, ending in enumerate(stack.parts):
                source = Source(whole.stored_name, shape, stack, expert, part)
                yield start + ending.format(expert), source
