"""DeepSeek's multi-head latent attention (MLA), whose heads are split among the ranks.

Every head's key and value are linear in one latent vector. Their matrices are folded into the
queries and the outputs, so the heads attend to the latent itself, as in multi-query attention. A
token's one cached key is its rotary part and then its latent, and so is its value.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from rollserve.backends.native.layers.attention import AttentionSpec
from rollserve.backends.native.layers.base import ForwardContext, LayerSpec, Loader, Synthetic
from rollserve.backends.native.layers.positions import Rope
from rollserve.backends.native.layers.weight_specs import LinearSpec, NormSpec, Part, WeightSpec
from rollserve.backends.native.shard import Shard
from rollserve.engine.runner import PagedCache
from rollserve.kernels.base import Rows

_NORM_EPS = 1e-6  # whatever the config gives the other norms


@dataclass(frozen=True)
class LatentAttentionSpec(LayerSpec):
    hidden_size: int
    num_heads: int
    query_rank: int | None  # of the queries' own latent, if they have one
    kv_rank: int
    plain_dim: int  # the part of a query or key that is not rotated
    value_dim: int
    rope: Rope
    scale: float
    bias: bool = False

    @property
    def folded(self) -> AttentionSpec:
        """The attention that is computed. Its modules are not used."""
        head_dim = self.rope.dim + self.kv_rank
        return AttentionSpec(
            self.hidden_size, self.num_heads, 1, head_dim, "", "", scale=self.scale, rope=self.rope
        )

    @property
    def cache(self) -> PagedCache:
        return self.folded.cache

    @property
    def lacks_on_gpu(self) -> str:
        return "latent attention"

    @property
    def long_rope_after(self) -> int | None:
        return self.folded.long_rope_after

    @property
    def query_latent(self) -> tuple[LinearSpec, NormSpec] | None:
        if not self.query_rank:
            return None
        parts = (Part.whole("self_attn.q_a_proj", self.query_rank),)
        norm = NormSpec(self.query_rank, _NORM_EPS, module="self_attn.q_a_layernorm")
        return LinearSpec(parts, self.hidden_size, self.bias), norm

    @property
    def kv_linears(self) -> list[LinearSpec]:
        """The projections to the latent, and to the key's rotary part."""
        height = self.kv_rank + self.rope.dim
        parts = (
            Part("self_attn.kv_a_proj_with_mqa", height, (rows,))
            for rows in (range(self.kv_rank), range(self.kv_rank, height))
        )
        return [LinearSpec((part,), self.hidden_size, self.bias) for part in parts]

    @property
    def kv_norm(self) -> NormSpec:
        return NormSpec(self.kv_rank, _NORM_EPS, module="self_attn.kv_a_layernorm")

    def cached_values(self, length: int, tp_size: int) -> int:
        """Counts each latent once, as vLLM keeps it on a GPU. On a CPU the cache is `folded`'s."""
        return length * self.folded.head_dim

    def query_linear(self, shard: Shard) -> LinearSpec:
        module = "self_attn.q_b_proj" if self.query_rank else "self_attn.q_proj"
        part = self._by_head(module, self.plain_dim + self.rope.dim, shard)
        return LinearSpec((part,), self.query_rank or self.hidden_size)

    def expansion(self, shard: Shard) -> LinearSpec:
        """Returns the matrix from the latent to each head's key and value."""
        part = self._by_head("self_attn.kv_b_proj", self.plain_dim + self.value_dim, shard)
        return LinearSpec((part,), self.kv_rank, role="folded")

    def out_linear(self, shard: Shard) -> LinearSpec:
        parts, width = (
            (Part.whole("self_attn.o_proj", self.hidden_size),),
            self.num_heads * self.value_dim,
        )
        return LinearSpec(parts, width, self.bias, split_inputs=shard.share_of(width))

    def weights(self, shard: Shard) -> list[WeightSpec]:
        linears = self.query_linear(shard), *self.kv_linears, self.expansion(shard)
        return [*linears, self.out_linear(shard), self.kv_norm, *(self.query_latent or ())]

    def build(self, loader: Loader) -> "LatentAttention":
        return LatentAttention(self, loader)

    def can_split(self, tp_size: int) -> bool:
        return self.num_heads % tp_size == 0

    def kernel_checks(self) -> Mapping[str, Callable[[Synthetic], list[Rows]]]:
        few_heads = replace(self.folded, num_heads=min(self.num_heads, 16))
        return {**few_heads.kernel_checks(), "block-diagonal linear": partial(_run_folded, self)}

    def fold(self, expansion: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each head's matrix from its query to the cached key's space, and back."""
        plain, rotary = self.plain_dim, self.rope.dim
        keys, values = expansion.unflatten(0, (-1, plain + self.value_dim)).split(
            [plain, self.value_dim], 1
        )
        queries = expansion.new_zeros(len(keys), rotary + self.kv_rank, plain + rotary)
        queries[:, :rotary, plain:] = torch.eye(rotary)
        queries[:, rotary:, :plain] = keys.mT
        return queries, functional.pad(values, (rotary, 0))

    def _by_head(self, module: str, head_dim: int, shard: Shard) -> Part:
        height = self.num_heads * head_dim
        return Part(module, height, (shard.share_of(height),))


class LatentAttention:
    def __init__(self, spec: LatentAttentionSpec, loader: Loader) -> None:
        ops, shard, low_rank = loader.ops, loader.shard, spec.query_latent
        self.query_latent = (
            (loader.linear(low_rank[0]), loader.norm(low_rank[1])) if low_rank else None
        )
        self.query = loader.linear(spec.query_linear(shard))
        self.latent, self.rotary_key = map(loader.linear, spec.kv_linears)
        self.norm = loader.norm(spec.kv_norm)
        folded = spec.fold(loader.matrix(spec.expansion(shard)))
        self.into_latent, self.from_latent = map(ops.block_diagonal, folded)
        self.attend = ops.attention(spec.folded.params(shard, ops, loader.rotary(spec.rope), None))
        self.out = loader.linear(spec.out_linear(shard))
        self.cache = spec.cache
        loader.register_cache(self.cache, self.attend)

    def __call__(self, x: Rows, context: ForwardContext, residual: Rows | None = None) -> Rows:
        all_rows, queries = context.all_rows, x
        if self.query_latent:
            project, norm = self.query_latent
            queries = norm(project(x, all_rows))
        queries = self.into_latent(self.query(queries, all_rows))
        key = [self.rotary_key(x, all_rows), self.norm(self.latent(x, all_rows))]
        attended = self.attend(
            context.ops.concatenate([queries, *key, *key]), context.batches[self.cache]
        )
        return self.out(self.from_latent(attended), context, residual)


def _run_folded(spec: LatentAttentionSpec, synthetic: Synthetic) -> list[Rows]:
    expansion = synthetic.tensor(3 * (spec.plain_dim + spec.value_dim), spec.kv_rank)
    into_latent, from_latent = map(synthetic.ops.block_diagonal, spec.fold(expansion))
    return [from_latent(into_latent(synthetic.inputs(5, 3 * (spec.plain_dim + spec.rope.dim))))]
