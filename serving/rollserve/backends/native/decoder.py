"""The decoder. It knows nothing of batching: its rows are tokens, from whichever sequences."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from rollserve.backends.native.positions import Rope
from rollserve.backends.native.spec import DecoderSpec, Role
from rollserve.backends.native.weights import Weights
from rollserve.kernels.base import AttentionSpec, Batch, Linear, Norm, Ops, Rotary
from rollserve.logs import progress


def _unchanged(x: Tensor) -> Tensor:
    return x


def attention_spec(spec: DecoderSpec, index: int, rotary: Rotary | None, ops: Ops) -> AttentionSpec:
    layer, alibi = spec.layers[index], spec.alibi
    return AttentionSpec(
        spec.num_heads,
        spec.num_kv_heads,
        spec.head_dim,
        layer.scale,
        rotary,
        alibi_slopes=alibi.slopes(spec.num_heads).to(ops.device) if alibi else None,
        alibi_in_bf16=bool(alibi and alibi.in_bf16),
        window=layer.window,
        softcap=spec.attention_softcap,
    )


@dataclass
class _Parts:
    """Builds ops from weights. A part that the family lacks is the identity."""

    spec: DecoderSpec
    weights: Weights
    ops: Ops
    max_model_len: int
    tables: dict[Rope, Rotary] = field(default_factory=dict)

    def linear(self, role: Role, layer: int = 0) -> Linear:
        return self.ops.linear(self.weights.read(role, layer), bits=self.weights.bits(role))

    def projection(self, role: Role) -> Callable[[Tensor], Tensor]:
        return self.linear(role) if self.weights.has(role) else _unchanged

    def norm(self, role: Role, layer: int = 0) -> Norm:
        if not self.weights.has(role):
            return _unchanged
        affine = self.weights.read(role, layer)
        if self.spec.norm == "rms_plus_one":
            affine = affine._replace(weight=affine.weight.float() + 1)
        return self.ops.norm(affine, self.spec.norm_eps, centre=self.spec.norm == "layer")

    def rotary(self, layer: int) -> Rotary | None:
        if (rope := self.spec.layers[layer].rope) is None:
            return None
        if rope not in self.tables:
            self.tables[rope] = rope.table(self.max_model_len, self.ops.device)
        return self.tables[rope]


class Layer:
    def __init__(self, parts: _Parts, index: int) -> None:
        spec, weights, ops = parts.spec, parts.weights, parts.ops
        self.spec = spec
        self.attention_norm = parts.norm("attention_norm", index)
        self.qkv = ops.linear(weights.read_qkv(index), bits=weights.bits("qkv"))
        self.qk_norms = [parts.norm(r, index) for r in ("q_norm", "k_norm") if weights.has(r)]
        self.attention = ops.attention(attention_spec(spec, index, parts.rotary(index), ops))
        self.out = parts.linear("out", index)
        self.out_norm = parts.norm("out_norm", index)
        self.mlp_norm = parts.norm("mlp_norm", index)
        up, gate = weights.read_up(index)
        self.up = ops.linear(up, spec.activation, gate, weights.bits("up"))
        self.down = parts.linear("down", index)
        self.down_norm = parts.norm("down_norm", index)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        """A linear's second argument is a residual, which it adds as it writes."""
        if self.spec.residual == "post_norm":
            hidden = self.attention_norm(self.out(self._attend(hidden, batch), hidden))
            return self.mlp_norm(self.down(self.up(hidden), hidden))
        normed = self.attention_norm(hidden)
        attended = self._attend(normed, batch)
        if self.spec.residual == "parallel":
            normed = normed if self.mlp_norm is _unchanged else self.mlp_norm(hidden)
            return self.down(self.up(normed), self.out(attended, hidden))
        if self.out_norm is not _unchanged:
            hidden = hidden + self.out_norm(self.out(attended))
            return hidden + self.down_norm(self.down(self.up(self.mlp_norm(hidden))))
        hidden = self.out(attended, hidden)
        return self.down(self.up(self.mlp_norm(hidden)), hidden)

    def _attend(self, x: Tensor, batch: Batch) -> Tensor:
        spec, qkv = self.spec, self.qkv(x)
        if spec.clip_qkv:
            qkv.clamp_(-spec.clip_qkv, spec.clip_qkv)
        start = 0
        for norm, num_heads in zip(
            self.qk_norms, (spec.num_heads, spec.num_kv_heads), strict=False
        ):
            part = qkv[:, start : (start := start + num_heads * spec.head_dim)]
            rows = part.reshape(-1, spec.head_dim) if spec.qk_norm_per_head else part
            part.copy_(norm(rows.contiguous()).view(part.shape))
        return self.attention(qkv, batch)


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: Weights, ops: Ops, max_model_len: int) -> None:
        parts = _Parts(spec, weights, ops, max_model_len)
        self.spec = spec
        self.device = ops.device
        # The largest matrices come first, while there is room for them twice over.
        self.embedding = parts.linear("embed")
        self.head = self.embedding if weights.head_is_embedding else parts.linear("head")
        self.project_in = parts.projection("project_in")
        self.position_embedding = (
            parts.linear("position_embed") if weights.has("position_embed") else None
        )
        self.embed_norm = parts.norm("embed_norm")
        self.layers = [Layer(parts, i) for i in progress(range(len(spec.layers)), "Loading layers")]
        self.final_norm = parts.norm("final_norm")
        self.project_out = parts.projection("project_out")

    def __call__(self, token_ids: Tensor, batch: Batch, rows: Tensor) -> Tensor:
        """Run the tokens, caching their keys and values, and return the logits of some `rows`."""
        spec = self.spec
        hidden = self.project_in(self.embedding.embed(token_ids))
        if spec.embed_scale:
            hidden *= spec.embed_scale
        if self.position_embedding:
            hidden += self.position_embedding.embed(batch.positions + spec.position_offset)
        hidden = self.embed_norm(hidden)
        for layer in self.layers:
            hidden = layer(hidden, batch)
        logits = self.head(self.project_out(self.final_norm(hidden.index_select(0, rows))))
        if spec.logit_scale:
            logits *= spec.logit_scale
        if spec.logit_softcap:
            for row in logits:  # singly, since torch may round the end of a buffer differently
                row.div_(spec.logit_softcap).tanh_().mul_(spec.logit_softcap)
        return logits
