"""Gives a model our paged attention, through transformers' attention and mask registries.

The model sees a step as one row of tokens, from any sequences, and has no cache. Each of its calls
to the registry is a layer here, which caches the keys and values that it is given.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from rollserve.backends.transformers import compat
from rollserve.engine.runner import PagedCache
from rollserve.errors import UnsupportedModelError
from rollserve.kernels.base import Attention, AttentionParams, Batch, Ops, Span

_IMPLEMENTATION = "rollserve"
# Arguments that reach the registry's function, and do not change its result at inference.
_IGNORED = ("dropout", "sliding_window", "position_ids", "cache_position", "logits_to_keep")

_current: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


@dataclass(frozen=True)
class _Mask:
    """Stands for a mask. It is no tensor, so a model that would change its mask raises."""

    function: Callable[..., Tensor]  # of the batch's, head's, query's and key's indices
    local_size: int | None

    def window(self, length: int) -> tuple[int | None, bool]:
        """Returns the window that it has within `length`, and whether that is chunked."""
        size, keys, zero = self.local_size or length, torch.arange(length), torch.tensor(0)
        queries = torch.tensor([0, 1, size - 1, size, size + 1, length // 2, length - 1])
        queries = queries.clamp(max=length - 1)[:, None]
        seen, causal = self.function(zero, zero, queries, keys), keys <= queries
        if torch.equal(seen, causal):
            return None, False
        if torch.equal(seen, causal & (keys > queries - size)):
            return size, False
        if torch.equal(seen, causal & (keys // size == queries // size)):
            return size, True
        raise UnsupportedModelError("its attention mask is not causal, sliding or chunked")


class PagedLayers:
    """The attention ops of a model, in the order in which it calls them."""

    def __init__(self, ops: Ops, max_model_len: int) -> None:
        self.params: list[AttentionParams] = []
        self.caches: defaultdict[PagedCache, list[Attention]] = defaultdict(list)
        self._ops, self._max_model_len = ops, max_model_len
        self._layers: list[tuple[Any, PagedCache, Attention]] = []  # each with its module
        self._window_of = cache(partial(_Mask.window, length=max_model_len))  # layers share masks

    @contextmanager
    def discovering(self, num_tokens: int) -> Iterator[None]:
        """Within the block, a pass over so many tokens makes a layer for each call."""
        batch = Batch.of([Span(0, num_tokens, [0])], self._ops.device)

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> Tensor:
            if (len(query), query.shape[2], key.shape[2]) != (1, num_tokens, num_tokens):
                raise UnsupportedModelError("it attends to other things than its tokens")
            params = self._describe(query, key, value, **rest)
            op, kind = self._ops.attention(params), PagedCache(params.window)
            op.allocate(1)
            self.params.append(params)
            self.caches[kind].append(op)
            self._layers.append((module, kind, op))
            return self._attend(op, batch, query, key, value)

        with _attending_by(attend):
            yield
        if not self._layers:
            raise UnsupportedModelError("it does not use transformers' attention registry")

    @contextmanager
    def stepping(self, batches: Mapping[PagedCache, Batch]) -> Iterator[None]:
        """Within the block, one pass of the model attends as `batches` say."""
        layers = iter(self._layers)

        def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
            expected, kind, op = next(layers)
            if module is not expected:
                raise UnsupportedModelError("its order of layers depends on its tokens")
            return self._attend(op, batches[kind], query, key, value)

        with _attending_by(attend):
            yield

    def _describe(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: object,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: object,
    ) -> AttentionParams:
        for name, given in others.items():
            if not (name in _IGNORED or given is None or isinstance(given, bool)):
                raise UnsupportedModelError(f"its attention takes {name}, and ours does not")
        if not isinstance(mask, _Mask):
            raise UnsupportedModelError("it makes its own attention mask")
        window, is_chunked = self._window_of(mask)
        return AttentionParams(
            num_heads=query.shape[1],
            num_kv_heads=key.shape[1],
            head_dim=max(key.shape[3], value.shape[3]),
            scale=query.shape[3] ** -0.5 if scaling is None else float(scaling),
            window=window,
            is_chunked=is_chunked,
            softcap=softcap,
            sinks=None if s_aux is None else s_aux.detach().flatten(),
        )

    def _attend(
        self, op: Attention, batch: Batch, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        """Takes [1, heads, tokens, dim], and returns [1, tokens, heads, dim]."""
        # The kernel has one size for keys and values, which in latent attention differ.
        dim = max(key.shape[3], value.shape[3])
        parts = [
            part if part.shape[3] == dim else functional.pad(part, (0, dim - part.shape[3]))
            for part in (query, key, value)
        ]
        qkv = torch.cat([part[0].transpose(0, 1) for part in parts], 1).flatten(1).contiguous()
        attended = self._ops.tensor(op(self._ops.rows(qkv), batch))
        return attended.view(1, len(qkv), -1, dim)[..., : value.shape[3]].contiguous()


@contextmanager
def paged_unless_it_raises(model: Any) -> Iterator[None]:
    """Switches a model to paged attention, and back to its own if the block raises."""
    transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    # Sub-configs are named so that each gets back its own, as a vision tower's may differ.
    config = model.config
    configs = {"": config} | {name: getattr(config, name) for name in config.sub_configs}
    own = {name: each._attn_implementation for name, each in configs.items() if each}
    try:
        _set_attention(model, _IMPLEMENTATION)
        yield
    except BaseException:
        _set_attention(model, own)
        raise


def _set_attention(model: Any, implementation: str | Mapping[str, str]) -> None:
    with compat.silenced():  # it warns of a model that cannot switch, which we find and report
        model.set_attn_implementation(implementation)


@contextmanager
def _attending_by(attend: Callable[..., Tensor]) -> Iterator[None]:
    token = _current.set(attend)
    try:
        yield
    finally:
        _current.reset(token)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    return _current.get()(module, query, key, value, mask=attention_mask, **options), None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size)
