"""The feed-forward layer, gated or not. Its hidden units are split among the ranks."""

from dataclasses import dataclass

from rollserve.backends.native.layers.base import Layer, LayerSpec, Loader
from rollserve.backends.native.layers.weight_specs import LinearSpec, Part
from rollserve.backends.native.shard import Shard
from rollserve.kernels.base import Activation


@dataclass(frozen=True)
class MlpSpec(LayerSpec):
    hidden_size: int
    intermediate_size: int
    activation: Activation
    up: str
    down: str
    gate: str | None = None  # if it is the same module as `up`, its rows come first there
    bias: bool = False

    @property
    def lacks_on_gpu(self) -> str | None:
        return "squared ReLU" if self.activation == "relu2" else None

    def weights(self, shard: Shard) -> tuple[LinearSpec, LinearSpec]:
        size, units = self.intermediate_size, shard.share_of(self.intermediate_size)
        offset = size if self.gate == self.up else 0
        up = Part(self.up, offset + size, (range(offset + units.start, offset + units.stop),))
        gate = Part(self.gate, offset + size, (units,)) if self.gate else None
        down = Part.whole(self.down, self.hidden_size)
        return (
            LinearSpec((up,), self.hidden_size, self.bias, self.activation, gate),
            LinearSpec((down,), size, self.bias, split_inputs=units, ends_with="mlp output"),
        )

    def build(self, loader: Loader) -> Layer:
        return loader.mlp(*self.weights(loader.shard))

    def can_split(self, tp_size: int) -> bool:
        return tp_size <= self.intermediate_size
