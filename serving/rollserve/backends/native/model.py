"""The model: an embedding, a list of blocks and a head. Its rows are tokens, of any sequences."""

from collections.abc import Mapping
from copy import copy
from dataclasses import replace

from torch import Tensor

from rollserve.backends.native.image_inputs import ImageRows
from rollserve.backends.native.layers.base import (
    EMBEDDING,
    HEAD,
    ForwardContext,
    LoraDeltas,
    LowRank,
)
from rollserve.backends.native.loader import ModelLoader
from rollserve.backends.native.spec import (
    EmbeddingSpec,
    LmHeadSpec,
    ModelSpec,
    PerLayerEmbeddingSpec,
)
from rollserve.backends.native.weights import Weights
from rollserve.engine.runner import PagedCache
from rollserve.kernels.base import Batch, Linear, Norm, Ops, Rows
from rollserve.kernels.cpu.host import return_freed_memory
from rollserve.logs import progress


class PerLayerEmbedding:
    def __init__(self, spec: PerLayerEmbeddingSpec, loader: ModelLoader) -> None:
        self._spec, self._ops = spec, loader.ops
        self._tokens, self._projection = map(loader.linear_op, (spec.tokens, spec.projection))
        self._norm = loader.norm(spec.norm)

    def __call__(self, token_ids: Tensor, x: Rows) -> Rows:
        ops, width = self._ops, self._spec.norm.width
        projected = ops.tensor(self._projection(x)) * self._spec.projection.num_inputs**-0.5
        normed = ops.tensor(self._norm(ops.rows(projected.view(-1, width)))).view_as(projected)
        return ops.rows(
            (normed + ops.tensor(self._tokens.embed(token_ids)) * width**0.5) * 0.5**0.5
        )


class Embedding:
    def __init__(self, spec: EmbeddingSpec, loader: ModelLoader) -> None:
        self._spec, self._ops = spec, loader.ops
        self.tokens = loader.linear_op(spec.tokens)
        self._projection = loader.linear_op(spec.projection) if spec.projection else None
        self._positions = loader.linear_op(spec.positions) if spec.positions else None
        self._norm = loader.norm(spec.norm) if spec.norm else None
        self._per_layer = PerLayerEmbedding(spec.per_layer, loader) if spec.per_layer else None
        self._lora: LowRank | None = None

    def adapted(self, tokens: Linear | None, lora: LowRank | None) -> "Embedding":
        own = copy(self)
        own.tokens, own._lora = tokens or self.tokens, lora
        return own

    def __call__(
        self, token_ids: Tensor, positions: Tensor, images: ImageRows | None = None
    ) -> Rows:
        spec, ops = self._spec, self._ops
        if images:
            token_ids = token_ids.index_fill(0, images.rows.long(), images.pad_token_id)
        x = self.tokens.embed(token_ids)
        if self._lora:
            x = self._lora.expand(self._lora.shrink.embed(token_ids), x)
        if self._projection:
            x = self._projection(x)
        if spec.scale:
            x = ops.rows(ops.tensor(x) * spec.scale)
        if images:
            ops.scatter(ops.rows(images.embeddings), images.rows, x)
        if self._positions:
            learned = self._positions.embed(positions + spec.position_offset)
            x = ops.rows(ops.tensor(x) + ops.tensor(learned))
        if self._norm:
            x = self._norm(x)
        return ops.concatenate([x, self._per_layer(token_ids, x)]) if self._per_layer else x


class LmHead:
    def __init__(self, spec: LmHeadSpec, loader: ModelLoader, embedding: Embedding) -> None:
        self._spec, self._ops = spec, loader.ops
        self._norm = loader.norm(spec.norm) if spec.norm else None
        self._projection = loader.linear_op(spec.projection) if spec.projection else None
        self.linear = embedding.tokens
        if not loader.weights.head_is_embedding:
            self.linear = loader.linear_op(spec.linear)
        self._lora: LowRank | None = None

    def adapted(self, norm: Norm | None, linear: Linear | None, lora: LowRank | None) -> "LmHead":
        own = copy(self)
        own._norm, own.linear, own._lora = norm or self._norm, linear or self.linear, lora
        return own

    def __call__(self, x: Rows) -> Tensor:
        if self._norm:
            x = self._norm(x)
        if self._projection:
            x = self._projection(x)
        logits = self._ops.logits(self.linear, x)
        if self._lora:
            logits += self._ops.logits(self._lora.expand, self._lora.shrink(x))
        if self._spec.scale or self._spec.softcap:
            self._ops.scale_logits(logits, self._spec.scale or 1, self._spec.softcap)
        return logits


class Model:
    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops, max_model_len: int) -> None:
        self.spec = spec
        self.ops = ops
        self.shard = weights.shard
        self.head_bits = weights.head_bits
        self.long_rope_after = short = spec.long_rope_after(max_model_len)
        loader = ModelLoader(weights, ops, [short, max_model_len] if short else [max_model_len])
        # The largest matrices come first, while there is room for them twice over.
        self.embedding = Embedding(spec.embedding, loader) if self.shard.is_first else None
        self.head = LmHead(spec.head, loader, self.embedding) if self.embedding else None
        self.blocks = []
        for index in progress(range(len(spec.blocks)), "Loading layers"):
            loader.block_index = index
            self.blocks.append(spec.blocks[index].build(loader))
            return_freed_memory()
        self.mrope = next((pair for pair in loader.rotary_tables.items() if pair[0].axes), None)
        # The ops that have a cache, by its kind, in the order of the cache groups.
        self.caches = dict(sorted(loader.caches.items(), key=lambda pair: pair[0].is_recurrent))

    def __call__(
        self,
        token_ids: Tensor,
        batches: Mapping[PagedCache, Batch],
        lora: LoraDeltas,
        output_rows: Tensor,
        state_spans: Tensor | None = None,
        images: ImageRows | None = None,
    ) -> Tensor:
        """Runs the tokens, caching their keys and values, and returns the output rows' logits.

        Ranks other than the first return none.
        """
        x = self.embed(token_ids, next(iter(batches.values())).positions, lora, images)
        x = self.run_blocks(x, ForwardContext(self.ops, batches, lora, output_rows, state_spans))
        logits = self.logits(x)
        for head, rows in lora.of_output_rows().replacements(HEAD):
            logits[rows] = head(self.ops.select(x, rows))
        return logits

    def embed(
        self,
        token_ids: Tensor,
        positions: Tensor,
        lora: LoraDeltas | None = None,
        images: ImageRows | None = None,
    ) -> Rows:
        if self.embedding:
            x = self.embedding(token_ids, positions, images)
            for embedding, rows in lora.replacements(EMBEDDING) if lora else ():
                self.ops.scatter(embedding(token_ids[rows], positions[rows]), rows, x)
        else:
            x = self.ops.zeros(len(token_ids), self.spec.embedded_size)
        return self.shard.sum_over_ranks(x, self.ops)

    def run_blocks(self, x: Rows, context: ForwardContext) -> Rows:
        """Returns the hidden states of the context's output rows."""
        if self.spec.embedding.per_layer:
            hidden, whole = self.spec.hidden_size, self.spec.embedded_size
            context = replace(context, per_layer_inputs=self.ops.columns(x, hidden, whole))
            x = self.ops.columns(x, 0, hidden)
        all_rows = context.all_rows
        for block in self.blocks[:-1]:
            x = block(x, all_rows)
        return self.blocks[-1](x, context)

    def logits(self, x: Rows) -> Tensor:
        return self.head(x) if self.head else self.ops.tensor(x)[:0]
