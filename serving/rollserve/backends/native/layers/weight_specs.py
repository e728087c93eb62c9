"""How a layer says which of a checkpoint's tensors it reads, and which part is this rank's.

From these alone follow the check that every tensor is accounted for, the memory that the weights
take, where a LoRA adapter's updates go, and the shapes on which the kernels are proved.
"""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from rollserve.kernels.base import Activation, Affine, NormParams


class Part(NamedTuple):
    """Some rows of the matrix that one module stores."""

    module: str
    height: int  # of the whole matrix
    rows: tuple[range, ...]

    @classmethod
    def whole(cls, module: str, height: int) -> "Part":
        return cls(module, height, (range(height),))


@dataclass(frozen=True)
class LinearSpec:
    """One linear op, whose outputs are those of its parts, one after another."""

    parts: tuple[Part, ...]
    num_inputs: int
    bias: bool = False
    activation: Activation | None = None
    gate: Part | None = None  # with one, the result is activation(gate(x)) * parts(x)
    split_inputs: range | None = None  # this rank's, if the ranks' results have to be summed
    # Only dense ones take LoRA. A router is never rounded, as that would change its choices. A
    # folded one is not quantised: its layer makes other matrices of it.
    role: Literal["dense", "expert", "router", "folded"] = "dense"
    # What its last part gives, if that is something for which int4 has more bits.
    ends_with: Literal["values", "mlp output"] | None = None

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each module's whole matrix, as [out, in]."""
        return {part.module: (part.height, self.num_inputs) for part in self.all_parts}

    @property
    def all_parts(self) -> tuple[Part, ...]:
        return (self.gate, *self.parts) if self.gate else self.parts

    @property
    def columns(self) -> range:
        return self.split_inputs or range(self.num_inputs)

    @property
    def num_outputs(self) -> int:
        return sum(len(run) for part in self.parts for run in part.rows)


@dataclass(frozen=True)
class NormSpec:
    """RMSNorm or LayerNorm. Gemma's RMSNorm stores each scale less one.

    One that is not named has no weights.
    """

    width: int
    eps: float
    kind: Literal["rms", "rms_plus_one", "layer"] = "rms"
    bias: bool = False
    module: str = ""

    def named(self, module: str, width: int | None = None) -> "NormSpec":
        return replace(self, module=module, width=width or self.width)

    def params(self, stored: Affine) -> NormParams:
        """Returns the op's parameters, from the weights as a checkpoint has them."""
        weight = stored.weight.float() + 1 if self.kind == "rms_plus_one" else stored.weight
        return NormParams(Affine(weight, stored.bias), self.eps, centre=self.kind == "layer")


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that belongs to no linear op or norm. It is used in fp32."""

    name: str
    shape: tuple[int, ...]


WeightSpec = LinearSpec | NormSpec | TensorSpec
