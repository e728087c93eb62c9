"""The decoder. It knows nothing of batching: its rows are tokens, from whichever sequences."""

from functools import cache

from torch import Tensor

from rollserve.backends.native.positions import Rope
from rollserve.backends.native.spec import DecoderSpec, Role
from rollserve.backends.native.weights import Weights
from rollserve.kernels.base import AttentionSpec, Batch, Norm, Ops, Rotary
from rollserve.logs import progress


class Layer:
    def __init__(
        self, spec: DecoderSpec, index: int, weights: Weights, ops: Ops, rotary: Rotary | None
    ) -> None:
        layer = spec.layers[index]
        gate = weights.read("gate", index) if weights.has("gate") else None
        self.attention_norm = _norm(spec, weights, ops, "attention_norm", index)
        self.qkv = ops.linear(weights.read_qkv(index))
        self.attention = ops.attention(
            AttentionSpec(spec.num_heads, spec.num_kv_heads, spec.head_dim, layer.scale, rotary)
        )
        self.out = ops.linear(weights.read("out", index))
        self.mlp_norm = _norm(spec, weights, ops, "mlp_norm", index)
        self.up = ops.linear(weights.read("up", index), spec.activation, gate)
        self.down = ops.linear(weights.read("down", index))

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        attended = self.attention(self.qkv(self.attention_norm(hidden)), batch)
        hidden = self.out(attended, hidden)
        return self.down(self.up(self.mlp_norm(hidden)), hidden)


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: Weights, ops: Ops, max_model_len: int) -> None:
        @cache
        def rotary(rope: Rope | None) -> Rotary | None:
            return rope.table(max_model_len, ops.device) if rope else None

        self.device = ops.device
        self.embedding = ops.linear(weights.read("embed"))
        self.position_embedding = (
            ops.linear(weights.read("position_embed")) if weights.has("position_embed") else None
        )
        self.layers = [
            Layer(spec, index, weights, ops, rotary(spec.layers[index].rope))
            for index in progress(range(len(spec.layers)), "Loading layers")
        ]
        self.final_norm = _norm(spec, weights, ops, "final_norm")
        self.head = ops.linear(weights.read("head")) if weights.has("head") else self.embedding

    def __call__(self, token_ids: Tensor, batch: Batch, rows: Tensor) -> Tensor:
        """Run the tokens, caching their keys and values, and return the logits of some `rows`."""
        hidden = self.embedding.embed(token_ids)
        if self.position_embedding:
            hidden += self.position_embedding.embed(batch.positions)
        for layer in self.layers:
            hidden = layer(hidden, batch)
        return self.head(self.final_norm(hidden.index_select(0, rows)))


def _norm(spec: DecoderSpec, weights: Weights, ops: Ops, role: Role, layer: int = 0) -> Norm:
    return ops.norm(weights.read(role, layer), spec.norm_eps, centre=spec.norm == "layer")
