"""A checkpoint's tensors, by the names that a model's spec gives them."""

import torch
from torch import Tensor

from rollserve.backends.native.spec import ModelSpec
from rollserve.errors import UnsupportedModelError, some
from rollserve.weights.checkpoint import Checkpoint
from rollserve.weights.matrix import Matrix, Shape, StoredMatrix, join_rows, take_rows


class StoredTensors:
    def __init__(self, checkpoint: Checkpoint, spec: ModelSpec) -> None:
        self._checkpoint = checkpoint
        self._sources = spec.sources(checkpoint.entries)

    def dtype(self, name: str) -> torch.dtype:
        dtype = self._checkpoint.entries[self._sources[name].stored_name].dtype
        assert dtype
        return dtype

    def matrix(self, name: str) -> StoredMatrix | None:
        """Returns the matrix that a tensor is, or is a part of, if a format stores it."""
        return self._checkpoint.matrices.get(self._sources[name].stored_name)

    def read(self, name: str) -> Tensor:
        source = self._sources[name]
        return source.take(self._checkpoint.read(source.stored_name))

    def read_rows(self, name: str, rows: tuple[range, ...], is_transposed: bool) -> Matrix:
        """Returns these runs of a matrix's outputs, as it is stored: dense or quantised."""
        stored, source = self.matrix(name), self._sources[name]
        if stored is None:
            return take_rows(self.read(name).t() if is_transposed else self.read(name), rows)
        first, end = min(run.start for run in rows), max(run.stop for run in rows)
        expert = source.expert if source.stack else None
        covering = stored.read(expert, source.stored_rows(range(first, end)))
        return join_rows([covering[run.start - first : run.stop - first] for run in rows])

    def tie(self, names: tuple[str, str]) -> bool:
        """Points both names at one stored matrix, and returns whether it did.

        A tied matrix may be stored under either name, or both. Two that differ are not tied.
        """
        copies = [name for name in names if name in self._sources]
        if len(copies) == 2 and any(map(self.matrix, copies)):
            return False
        if len(copies) == 1 or (copies and torch.equal(*map(self.read, copies))):
            self._sources.update(dict.fromkeys(names, self._sources[copies[0]]))
            return True
        return False

    def require(self, expected: dict[str, Shape], transposed: set[str]) -> None:
        """Raises UnsupportedModelError unless these are all the tensors, and can be read."""
        stored = self._sources.keys()
        if unknown := [name for name in stored - expected.keys() if not self._is_filler(name)]:
            raise UnsupportedModelError(f"it has tensors of unknown purpose: {some(unknown)}")
        if missing := expected.keys() - stored:
            raise UnsupportedModelError(
                f"it lacks tensors that its config implies: {some(missing)}"
            )
        for name, shape in expected.items():
            source = self._sources[name]
            if source.shape != shape:
                raise UnsupportedModelError(
                    f"its tensor {name} is {list(source.shape)}; its config implies {list(shape)}"
                )
            if self._checkpoint.entries[source.stored_name].dtype is None:
                raise UnsupportedModelError(
                    f"its tensor {name} is quantised, and its config does not say how"
                )
            is_transposed = name in transposed or bool(source.stack and source.stack.transposed)
            if (matrix := self.matrix(name)) and matrix.is_transposed != is_transposed:
                raise UnsupportedModelError(
                    f"its {name} is {matrix.kind}, which is not read for this family's transposed "
                    "matrices. Serve the original checkpoint, with option.quantize"
                )

    def _is_filler(self, name: str) -> bool:
        """Whether it is a bias of zeros, which AutoGPTQ gives to a layer that has none."""
        weight = name.removesuffix("bias") + "weight"
        return weight in self._sources and bool(self.matrix(weight)) and not self.read(name).any()
