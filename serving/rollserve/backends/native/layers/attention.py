"""Multi-head, grouped-query and multi-query attention. Its heads are split among the ranks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from rollserve.backends.native.layers.base import ForwardContext, LayerSpec, Loader, Synthetic
from rollserve.backends.native.layers.positions import Alibi, Dynamic, Long, Rope
from rollserve.backends.native.layers.weight_specs import (
    LinearSpec,
    NormSpec,
    Part,
    TensorSpec,
    WeightSpec,
)
from rollserve.backends.native.shard import WHOLE, Shard
from rollserve.engine.runner import PagedCache
from rollserve.kernels.base import (
    BLOCK_SIZE,
    AttentionParams,
    Batch,
    Ops,
    Rotary,
    Rows,
    Span,
    Temperature,
)


@dataclass(frozen=True)
class AttentionSpec(LayerSpec):
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv: tuple[str, str, str] | str  # three modules, or one that has all three matrices
    out: str
    qkv_by_group: bool = False  # that one has each KV head's queries, key and value in turn
    qkv_bias: bool = False
    out_bias: bool = False
    # Of the scores; by default head_dim ** -0.5. GPT-2's may follow the depth, which makes no kind.
    scale: float | None = field(default=None, compare=False)
    rope: Rope | None = None
    alibi: Alibi | None = None
    window: int | None = None
    softcap: float | None = None
    clip_qkv: float | None = None
    # For each head by itself, or for all of them at once, as its width says.
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    sinks: TensorSpec | None = None
    is_chunked: bool = False  # the window begins at a multiple of its length, and does not slide
    temperature: Temperature | None = None
    # After each head's query, its module has a gate for that head's output.
    is_gated: bool = False
    v_norm: NormSpec | None = None
    # It has no keys or values, and reads those of the last layer that has its kind of cache.
    shares_cache: bool = False

    @property
    def lacks_on_gpu(self) -> str | None:
        options = {
            "attention sinks": self.sinks,
            "chunked attention": self.is_chunked,
            "attention temperature": self.temperature,
            "gated attention": self.is_gated,
            "normalised values": self.v_norm,
            "shared KV cache": self.shares_cache,
        }
        return next((name for name, value in options.items() if value), None)

    @property
    def cache(self) -> PagedCache:
        return PagedCache(self.window or None)  # some configs give 0 for none

    @property
    def long_rope_after(self) -> int | None:
        scaling = self.rope and self.rope.scaling
        return scaling.trained if isinstance(scaling, Dynamic | Long) else None

    @property
    def _is_replicated(self) -> bool:
        """Whether every rank computes all of it, as a norm that spans the heads needs them all."""
        return self.q_norm is not None and self.q_norm.width != self.head_dim

    def cached_values(self, length: int, tp_size: int) -> int:
        if self.shares_cache:
            return 0
        _, kv_heads = self._heads_of(Shard(0, tp_size))
        return 2 * len(kv_heads) * self.head_dim * min(length, self.window or length)

    def weights(self, shard: Shard) -> list[WeightSpec]:
        norms = self.q_norm, self.k_norm, self.v_norm
        optional: list[WeightSpec | None] = [*norms, self.sinks, self.gate_linear(shard)]
        return [self.qkv_linear(shard), self.out_linear(shard), *filter(None, optional)]

    def build(self, loader: Loader) -> "Attention":
        return Attention(self, loader)

    def can_split(self, tp_size: int) -> bool:
        """Whether each rank's queries share their KV heads evenly. Ranks may hold the same ones."""
        if self._is_replicated:
            return True
        kv_heads_fit = self.num_kv_heads % tp_size == 0 or tp_size % self.num_kv_heads == 0
        return self.num_heads % tp_size == 0 and kv_heads_fit

    def qkv_linear(self, shard: Shard) -> LinearSpec:
        """Returns the projection to this rank's queries, then its keys, then its values."""
        num_heads, num_kv_heads = self.num_heads, self.num_kv_heads
        heads, kv_heads = self._heads_of(shard)
        if not isinstance(self.qkv, str):
            q, k, v = self.qkv
            parts = [
                self._gated_part(heads, 0) if self.is_gated else self._part(q, num_heads, [heads]),
                self._part(k, num_kv_heads, [kv_heads]),
                self._part(v, num_kv_heads, [kv_heads]),
            ]
            if self.shares_cache:
                return LinearSpec((parts[0],), self.hidden_size, self.qkv_bias)
            return LinearSpec(tuple(parts), self.hidden_size, self.qkv_bias, ends_with="values")
        if self.qkv_by_group:
            group = num_heads // num_kv_heads
            queries = [head + 2 * (head // group) for head in heads]
            keys = [kv_head * (group + 2) + group for kv_head in kv_heads]
            runs = [range(at, at + 1) for at in (*queries, *keys, *(key + 1 for key in keys))]
        else:
            starts = (num_heads, num_heads + num_kv_heads)
            runs = [heads, *(range(at + kv_heads.start, at + kv_heads.stop) for at in starts)]
        num_value_runs = len(kv_heads) if self.qkv_by_group else 1
        parts = [
            self._part(self.qkv, num_heads + 2 * num_kv_heads, own)
            for own in (runs[:-num_value_runs], runs[-num_value_runs:])
        ]
        return LinearSpec(tuple(parts), self.hidden_size, self.qkv_bias, ends_with="values")

    def gate_linear(self, shard: Shard) -> LinearSpec | None:
        if not self.is_gated:
            return None
        part = self._gated_part(self._heads_of(shard)[0], 1)
        return LinearSpec((part,), self.hidden_size, self.qkv_bias, "sigmoid")

    def out_linear(self, shard: Shard) -> LinearSpec:
        heads, _ = self._heads_of(shard)
        return LinearSpec(
            (Part.whole(self.out, self.hidden_size),),
            self.num_heads * self.head_dim,
            self.out_bias,
            split_inputs=None if self._is_replicated else self._rows_of(heads),
        )

    def params(
        self, shard: Shard, ops: Ops, rotary: Rotary | None, sinks: Tensor | None
    ) -> AttentionParams:
        """Returns the parameters of this rank's attention op, without the norms' weights."""
        heads, kv_heads = self._heads_of(shard)
        slopes = self.alibi.slopes(self.num_heads)[list(heads)] if self.alibi else None
        return AttentionParams(
            len(heads),
            len(kv_heads),
            self.head_dim,
            self.head_dim**-0.5 if self.scale is None else self.scale,
            rotary,
            alibi_slopes=None if slopes is None else slopes.to(ops.device),
            alibi_in_bf16=bool(self.alibi and self.alibi.in_bf16),
            window=self.window,
            softcap=self.softcap,
            clip=self.clip_qkv,
            sinks=None if sinks is None else sinks[list(heads)],
            is_chunked=self.is_chunked,
            temperature=self.temperature,
        )

    def kernel_checks(self) -> Mapping[str, Callable[[Synthetic], list[Rows]]]:
        if self.shares_cache:  # the kernel is checked for the layer that fills the cache
            return {}
        return {"attention": lambda synthetic: list(_run_kernel(self, synthetic))}

    def _heads_of(self, shard: Shard) -> tuple[range, range]:
        """Returns the query heads and the KV heads that a rank computes."""
        shard = WHOLE if self._is_replicated else shard
        return shard.share_of(self.num_heads), shard.share_of(self.num_kv_heads)

    def _part(self, module: str, num_heads: int, runs: list[range]) -> Part:
        return Part(module, num_heads * self.head_dim, tuple(map(self._rows_of, runs)))

    def _gated_part(self, heads: range, half: int) -> Part:
        runs = [range(2 * head + half, 2 * head + half + 1) for head in heads]
        return self._part(self.qkv[0], 2 * self.num_heads, runs)

    def _rows_of(self, heads: range) -> range:
        return range(heads.start * self.head_dim, heads.stop * self.head_dim)


class Attention:
    def __init__(self, spec: AttentionSpec, loader: Loader) -> None:
        rotary = loader.rotary(spec.rope) if spec.rope else None
        sinks = loader.tensor(spec.sinks) if spec.sinks else None
        params = replace(
            spec.params(loader.shard, loader.ops, rotary, sinks),
            query_norm=loader.norm_params(spec.q_norm) if spec.q_norm else None,
            key_norm=loader.norm_params(spec.k_norm) if spec.k_norm else None,
            value_norm=loader.norm_params(spec.v_norm) if spec.v_norm else None,
            shares_cache_of=loader.last_cached(spec.cache) if spec.shares_cache else None,
        )
        self.cache = spec.cache
        self.qkv = loader.linear(spec.qkv_linear(loader.shard))
        gate = spec.gate_linear(loader.shard)
        self.gate = loader.linear(gate) if gate else None
        self.attend = loader.ops.attention(params)
        self.out = loader.linear(spec.out_linear(loader.shard))
        loader.register_cache(self.cache, self.attend)

    def __call__(self, x: Rows, context: ForwardContext, residual: Rows | None = None) -> Rows:
        attended = self.attend(self.qkv(x, context.all_rows), context.batches[self.cache])
        if self.gate:
            attended = context.ops.multiply(attended, self.gate(x, context.all_rows))
        return self.out(attended, context, residual)


class _Case(NamedTuple):
    window: int
    num_blocks: int
    steps: list[list[Span]]


def _cases(ops: Ops) -> Iterator[_Case]:
    # Two prompts, in scattered blocks; then a token for one, and a chunk for the other.
    prompts = [Span(0, 18, [3, 1]), Span(0, 5, [0])]
    yield _Case(8, 4, [prompts, [Span(18, 19, [3, 1]), Span(5, 21, [0, 2])]])
    if ops.name == "triton" and ops.device.type == "cpu":
        return  # which its interpreter would take minutes over
    # A long prompt; a token after it, whose keys a GPU splits; and a great many such tokens.
    num_shared = 12  # blocks: more keys than any kernel takes at once
    shared, end = range(num_shared), num_shared * BLOCK_SIZE
    num_sequences = 600 if ops.device.type == "cuda" else 3
    tokens = [Span(end, end + 1, [*shared, num_shared + own]) for own in range(num_sequences)]
    yield _Case(150, num_shared + num_sequences, [[Span(0, end, shared)], tokens[:1], tokens])


def _run_kernel(spec: AttentionSpec, synthetic: Synthetic) -> Iterator[Rows]:
    ops, width = synthetic.ops, spec.qkv_linear(WHOLE).num_outputs
    rotary = spec.rope.table([256], ops.device) if spec.rope else None
    params = replace(
        spec.params(WHOLE, ops, rotary, synthetic.tensor(spec.num_heads) if spec.sinks else None),
        query_norm=synthetic.norm_params(spec.q_norm) if spec.q_norm else None,
        key_norm=synthetic.norm_params(spec.k_norm) if spec.k_norm else None,
        value_norm=synthetic.norm_params(spec.v_norm) if spec.v_norm else None,
    )
    if spec.temperature:
        params = replace(params, temperature=spec.temperature._replace(period=7))
    for window, num_blocks, steps in _cases(synthetic.under_test):
        attend = ops.attention(replace(params, window=spec.window and window))
        attend.allocate(num_blocks)
        for batch in (Batch.of(spans, ops.device) for spans in steps):
            yield attend(synthetic.inputs(len(batch.positions), width), batch)
