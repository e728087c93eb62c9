"""The op set. Activations are [tokens, width]: the tokens of a step, packed without padding."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollserve.kernels.quantized_matrix import QuantizedMatrix
from rollserve.kernels.stream import Stream

BLOCK_SIZE = 16  # tokens in a block of the KV cache
MAX_UNCOMMITTED = 16  # draft tokens, whose inputs a recurrent layer keeps
_TABLE_STEP = 16  # blocks

# swiglu_oai is gpt-oss's. It clamps a gate and its value at 7, and adds 1 to the value.
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "swiglu_oai"]

# Activations in an op set's own form, which only its ops can read. They may not be computed yet.
Rows: TypeAlias = Any


class Span(NamedTuple):
    """Positions [start, end) of one sequence, whose earlier positions are in the cache."""

    start: int
    end: int
    block_table: Sequence[int]


class StateSpan(NamedTuple):
    """What a recurrent layer does with one sequence's rows of a step.

    A state cannot be wound back, so draft tokens are not committed to it. Their inputs are kept in
    the slot, and the next span replays those that were accepted.
    """

    row: int  # its first
    length: int
    slot: int  # the sequence's own
    source: int  # the slot to go on from: its own, a snapshot, or -1 for zeros
    num_replayed: int
    num_committed: int  # of its rows. With none, the replayed ones also stay as they were
    # Two snapshots to take: after how many of its rows, or 0 for none, and into which slot.
    snapshots: tuple[int, int, int, int] = (0, 0, 0, 0)

    @staticmethod
    def table(spans: Sequence["StateSpan"]) -> Tensor:
        """Returns them as [spans, 10]. Each must come after any whose snapshot is its source."""
        return torch.tensor([(*span[:-1], *span.snapshots) for span in spans], dtype=torch.int32)


@dataclass(frozen=True, eq=False)
class Batch:
    """Where a step's tokens belong. All tensors are int32."""

    # Each span's first position and its number of tokens, on the host. A graph's batch has no
    # starts, and its lengths say only how many spans may have several tokens, and whether any one.
    starts: Sequence[int]
    lengths: Sequence[int]
    positions: Tensor  # [tokens]
    rope_rows: Tensor  # [tokens]: each one's row of `Rotary.cos_sin`
    slot_mapping: Tensor  # [tokens]: block * BLOCK_SIZE + offset
    cu_seqlens_q: Tensor  # [sequences + 1]: the first row of each span, then the total
    block_tables: Tensor  # [sequences, most blocks], padded with zeros
    derived: dict[Any, Any] = field(default_factory=dict)  # by an op set, once for all the layers

    @classmethod
    def of(cls, spans: Sequence[Span], device: torch.device) -> "Batch":
        starts, lengths = [span.start for span in spans], [span.end - span.start for span in spans]
        return cls.from_columns(starts, lengths, [span.block_table for span in spans]).to(device)

    @classmethod
    def from_columns(
        cls,
        starts: Sequence[int],
        lengths: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        rope_offsets: Sequence[int] = (),
    ) -> "Batch":
        """Lays out a step on the host. `rope_offsets` has where each span's rotary table begins."""
        # In plain Python: NumPy's calls are slow once the weights have flushed the caches.
        ranges = [range(start, start + n) for start, n in zip(starts, lengths, strict=True)]
        positions = rope_rows = list(chain.from_iterable(ranges))
        if any(rope_offsets):
            rope_rows = [
                offset + p for offset, own in zip(rope_offsets, ranges, strict=True) for p in own
            ]
        slots = [
            table[p // BLOCK_SIZE] * BLOCK_SIZE + p % BLOCK_SIZE
            for table, own in zip(block_tables, ranges, strict=True)
            for p in own
        ]
        offsets = [0, *accumulate(lengths)]
        arrays = [np.array(values, np.int32) for values in (positions, rope_rows, slots, offsets)]
        tensors: list[Any] = list(map(torch.from_numpy, [*arrays, _padded(block_tables)]))
        return cls(starts, lengths, *tensors)

    def to(self, device: torch.device) -> "Batch":
        stream = Stream.of(device)
        tensors: list[Any] = [stream.upload(tensor, torch.int32) for tensor in self.tensors]
        return Batch(self.starts, self.lengths, *tensors)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (
            self.positions,
            self.rope_rows,
            self.slot_mapping,
            self.cu_seqlens_q,
            self.block_tables,
        )


def _padded(block_tables: Sequence[Sequence[int]]) -> NDArray[np.int32]:
    """Returns the tables as the rows of one array, with no Python work for each block."""
    # Rounded up, so that successive steps have the same shape and one can be replayed.
    width = -(-max(map(len, block_tables)) // _TABLE_STEP) * _TABLE_STEP
    flat, zeros = array("i"), array("i", [0]) * width
    for table in block_tables:
        flat.extend(table)  # a plain copy, as the scheduler's tables are such arrays too
        flat.extend(zeros[len(table) :])
    return np.frombuffer(flat, np.int32).reshape(len(block_tables), width)


class Affine(NamedTuple):
    """A weight, [out, in] for a linear and [width] for a norm, and its bias if it has one."""

    weight: Tensor
    bias: Tensor | None = None


class QuantizedAffine(NamedTuple):
    """A linear layer's weights as a quantised checkpoint has them, and its bias if it has one."""

    weight: QuantizedMatrix
    bias: Tensor | None = None


LinearParams: TypeAlias = Affine | QuantizedAffine


@dataclass(frozen=True)
class NormParams:
    affine: Affine
    eps: float
    centre: bool  # LayerNorm subtracts the mean; RMSNorm does not


@dataclass(frozen=True)
class Rotary:
    cos_sin: Tensor  # [rows, 2, pairs]; dimensions past 2 * pairs are not rotated
    interleaved: bool = False  # a pair is (2i, 2i + 1), not (i, i + pairs)


class Temperature(NamedTuple):
    """Sharpens later queries, by 1 + strength * log(1 + (position + offset) // period)."""

    strength: float
    period: int
    offset: int = 0


@dataclass(frozen=True)
class AttentionParams:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None = None
    alibi_slopes: Tensor | None = None  # [num_heads]
    # Falcon's ALiBi is slope * key position, each rounded to bf16, and is added before the scale.
    alibi_in_bf16: bool = False
    window: int | None = None  # how many positions a token sees, its own among them
    softcap: float | None = None
    # Before the rotation, queries, keys and values are clipped, and then the first two normalised:
    # each head by itself or all as one, as the norm's width says.
    clip: float | None = None
    query_norm: NormParams | None = None
    key_norm: NormParams | None = None
    sinks: Tensor | None = None  # [num_heads]: a score that joins the softmax, and has no value
    is_chunked: bool = False  # the window does not slide: it begins at a multiple of its length
    temperature: Temperature | None = None
    value_norm: NormParams | None = None
    # An earlier layer's op, whose cache this one reads. Its rows then have only the queries.
    shares_cache_of: Any = None


@dataclass(frozen=True)
class RecurrentParams:
    """A gated delta net, or Mamba-2, whose C, B, x and dt are named q, k, v and a here.

    A token's inputs are q, k, v, a, b (of a delta net) and z. The first three go through a causal
    convolution and SiLU. Then each head's state S, [key_dim, head_dim], goes on by

        S *= exp(-decay_rate * softplus(a + step_bias))
        S += outer(k, sigmoid(b) * (v - k S))     in a delta net, with q and k normalised
        S += outer(k, softplus(a + step_bias) v)  in Mamba-2

    Its output, q S + skip * v, is normalised and multiplied by SiLU(z). A delta net does so in that
    order, by head. Mamba-2 normalises last, over the heads that share a key.
    """

    is_delta: bool
    num_key_heads: int
    key_dim: int
    num_heads: int
    head_dim: int
    conv: Affine  # [channels, taps]
    decay_rates: Tensor  # [num_heads], as are the next two
    step_bias: Tensor
    skip: Tensor
    norm_weight: Tensor  # [num_heads * head_dim]
    eps: float


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose each token's experts, and weigh them."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True  # so that the chosen experts' weights add up to 1
    scale: float = 1  # of the weights, after that
    # Only the `top_groups` groups whose best two experts score highest may be chosen from.
    num_groups: int = 1
    top_groups: int = 1
    weighs_inputs: bool = False  # of the experts, in place of their outputs


class Linear(Protocol):
    def __call__(
        self, x: Rows, residual: Rows | None = None, lora_delta: Rows | None = None
    ) -> Rows:
        """activation(x W^T + b) + residual; with a gate, activation(gate(x)) * (x W^T + b).

        `lora_delta` is added to each row's sums. With a gate it has the gate's, then the others.
        """

    def embed(self, ids: Tensor) -> Rows:
        """Returns the rows W[ids]."""


class Norm(Protocol):
    def __call__(self, x: Rows, residual: Rows | None = None) -> Rows:
        """norm(x) + residual."""


class Experts(Protocol):
    def __call__(self, x: Rows, logits: Rows, residual: Rows | None = None) -> Rows:
        """The weighted sum of down(up(x)) over the experts that `logits` choose, + residual."""


class Cached(Protocol):
    """An op that has a cache, in whatever layout suits its kernel."""

    @property
    def bytes_per_block(self) -> int: ...

    def allocate(self, num_blocks: int) -> None:
        """Replaces the cache with an empty one of this size."""


class Recurrent(Cached, Protocol):
    """A recurrent layer. Each of its blocks is a slot for one state."""

    def __call__(self, x: Rows, spans: Tensor) -> Rows:
        """`spans` is a `StateSpan.table`."""


class Attention(Cached, Protocol):
    def __call__(self, qkv: Rows, batch: Batch) -> Rows:
        """Rotates, caches and attends. `qkv` is [tokens, queries + keys + values], and is changed.

        All spans are cached before any attends, so one may read blocks that another is filling.
        Blocks that are behind a span's window may hold anything, NaN included.
        """


class Ops(Protocol):
    """Builds ops from a checkpoint's tensors, in whatever layout suits the hardware."""

    name: str
    device: torch.device
    dtype: torch.dtype  # of activations

    def weight_bytes(self, stored: torch.dtype) -> int:
        """Returns the bytes that one weight of this type takes, once loaded."""

    def quantized_row_bytes(self, sample: QuantizedMatrix) -> int:
        """Returns the bytes that one row of such a matrix takes, once loaded."""

    def rows(self, tensor: Tensor) -> Rows: ...

    def tensor(self, rows: Rows) -> Tensor:
        """Returns the rows as a tensor, after running every op that has been called."""

    def logits(self, head: Any, x: Rows) -> Tensor:
        """Returns `head(x)` in fp32, for one of its linears. In bf16, Pythia's step by 4."""

    def scale_logits(self, logits: Tensor, scale: float, softcap: float | None) -> None:
        """Multiplies them by `scale`, and then takes softcap * tanh(x / softcap), in place."""

    def discard(self) -> None:
        """Forgets the ops that have been called and have not run."""

    def select(self, x: Rows, indices: Tensor) -> Rows: ...

    def zeros(self, count: int, width: int) -> Rows: ...

    def scatter(self, x: Rows, indices: Tensor, into: Rows) -> None:
        """into[indices] = x."""

    def multiply(self, x: Rows, factors: Rows, residual: Rows | None = None) -> Rows:
        """x * factors + residual. `factors` may have one row for all, or one column."""

    def columns(self, x: Rows, start: int, end: int) -> Rows: ...

    def concatenate(self, parts: Sequence[Rows]) -> Rows:
        """Joins rows side by side."""

    def linear(
        self,
        affine: LinearParams,
        activation: Activation | None = None,
        gate: LinearParams | None = None,
        bits: int | None = None,
    ) -> Linear:
        """Builds a linear op. With `bits`, dense weights are first quantised.

        If either of a gate and its value is already quantised, they must have the same layout.
        """

    def mlp(self, x: Rows, up: Linear, down: Linear, residual: Rows | None = None) -> Rows:
        """down(up(x)) + residual, exactly as two calls give it, but in one kernel if it can."""

    def block_diagonal(self, weights: Tensor) -> Callable[[Rows], Rows]:
        """Builds a linear op from [blocks, outputs, inputs], each block with its own inputs."""

    def recurrent(self, spec: RecurrentParams) -> Recurrent: ...

    def experts(
        self,
        layers: Sequence[tuple[Any, Any]],
        routing: Routing,
        bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Experts:
        """Builds a mixture from each expert's two linear ops, which this op set has built.

        `bias` is added to the scores. It changes which experts are chosen, but not their weights.
        Those are multiplied by `scales`.
        """

    def norm(self, spec: NormParams) -> Norm: ...

    def attention(self, spec: AttentionParams) -> Attention: ...


def on_tensors(ops: Ops, op: Callable[..., Rows]) -> Callable[..., Tensor]:
    """Wraps an op so that it takes and returns tensors, and not rows."""

    def call(*arguments: object) -> Tensor:
        given = (ops.rows(a) if isinstance(a, Tensor) and a.ndim == 2 else a for a in arguments)
        return ops.tensor(op(*given))

    return call
