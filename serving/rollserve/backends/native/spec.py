"""All that tells one decoder from another: its mathematics, and what its tensors are called."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rollserve.backends.native.positions import Rope
from rollserve.kernels.base import Activation

# The parts that a decoder may have. A family has those that it gives a name.
ModelRole = Literal["embed", "position_embed", "final_norm", "head"]
LayerRole = Literal["attention_norm", "q", "k", "v", "qkv", "out", "mlp_norm", "gate", "up", "down"]
Role = ModelRole | LayerRole


@dataclass(frozen=True)
class LayerSpec:
    scale: float  # of attention scores
    rope: Rope | None = None


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm: Literal["rms", "layer"]
    norm_eps: float
    activation: Activation
    tied_head: bool

    prefix: str  # of the body's names, which checkpoints may leave out
    layer_prefix: str  # followed by the layer's number
    names: Mapping[Role, str]
    biased: frozenset[Role] = frozenset()
    transposed: bool = False  # the layers' matrices are stored as [in, out]
    buffers: tuple[str, ...] = ()  # endings of stored tensors that merely follow from the config
