"""The interface between the engine and a backend: a step's plan in, logits or tokens out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from rollserve.engine.adjustment import Adjustment

Logits = NDArray[np.float32]

PENDING = -1  # stands for a token that the previous step is still sampling


@dataclass(frozen=True)
class PagedCache:
    """A kind of KV cache. The layers of one kind form a cache group, with one block table."""

    window: int | None = None  # how many positions a token sees, its own among them
    is_recurrent: bool = False


# The kind of the recurrent layers, whose group comes last. Each of its blocks is a slot for a whole
# state, which a chunk names in its `state`, and not in a block table.
RECURRENT = PagedCache(is_recurrent=True)


class CacheGroup(NamedTuple):
    """The blocks that a runner has allocated for the layers of one kind."""

    num_blocks: int
    kind: PagedCache = PagedCache()


class StateSlots(Struct, frozen=True, array_like=True, gc=False):
    """The slots from which a chunk reads its recurrent state, and to which it writes it."""

    slot: int = 0  # the sequence's own
    restore_from: int | None = None  # after a prefix hit: the snapshot at the chunk's start
    snapshots: tuple[tuple[int, int], ...] = ()  # two at most, to take: a position and a slot


NO_STATE = StateSlots()


class Chunk(Struct, frozen=True, array_like=True, gc=False):
    """One sequence's tokens in a step: a piece of its prompt, or the token sampled last."""

    sequence_id: str
    token_ids: Sequence[int]
    start: int  # the position of the first; all before it are in the cache
    prompt_length: int  # for an encoder-decoder model, where the encoder's part ends
    # One for each group of attention. Entries that are behind a sliding window name blocks that
    # may now be another sequence's. These are the scheduler's arrays, valid until its next step.
    block_tables: Sequence[Sequence[int]]
    samples: bool  # it reaches the sequence's end, so its last token's logits are wanted
    num_drafted: int = 0  # draft tokens after that one, whose logits are wanted too
    num_scored: int = 0  # prompt tokens before it, whose logits are wanted too
    adapter: bytes = b""  # the digest of its LoRA weights, if it has any
    long_rope: bool = False  # its sequence is longer than the runner's `long_rope_after`
    state: StateSlots = NO_STATE

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def num_logits(self) -> int:
        """How many rows of logits it gets. They are always those of its last tokens."""
        return self.num_scored + self.samples + self.num_drafted


# One chunk for every running sequence. A sequence that is missing has ended or been preempted.
StepPlan = Sequence[Chunk]


class Runner(Protocol):
    """Runs a model on a step's tokens, and keeps their KV cache."""

    @property
    def block_size(self) -> int: ...

    @property
    def cache_groups(self) -> Sequence[CacheGroup]: ...

    @property
    def shares_blocks(self) -> bool:
        """Whether its cache really is the scheduler's blocks, as prefix hits and drafts need."""

    @property
    def long_rope_after(self) -> int | None:
        """The length past which dynamic RoPE or LongRoPE changes every key of a sequence."""

    def run(self, plan: StepPlan) -> Logits:
        """Returns logits as [rows, vocabulary], with `num_logits` rows for each chunk."""


@runtime_checkable
class ImageRunner(Protocol):
    """A runner that takes images. The engine keeps each sequence's in `images`, by its id."""

    images: dict[str, Any]


class SampleParams(NamedTuple):
    """How to sample one token from a row of logits."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.0  # the random number, in [0, 1)
    wants_logprob: bool = False


class SampleExtras(NamedTuple):
    """What a row needs beyond its SampleParams. Most rows have none of it."""

    adjustment: Adjustment | None = None
    typical_p: float = 1.0
    num_top: int = 0  # how many of the likeliest tokens to name
    token_id: int | None = None  # one to score, in place of sampling


# A token and its log-probability. That is NaN if the row has NaN or infinity, and otherwise may be
# 0 unless it was wanted. Then come the likeliest tokens with theirs, if `num_top` asked for any.
Sampled = tuple[int, float] | tuple[int, float, Sequence[tuple[int, float]]]


class Step(Protocol):
    """A step that has been submitted. Its logits stay where they are computed."""

    @property
    def runs_on_host(self) -> bool:
        """Whether it ran on the engine's own thread, so that no other work can overlap it."""

    def sample(
        self,
        rows: Sequence[int],
        params: Sequence[SampleParams],
        extras: Mapping[int, SampleExtras],
    ) -> Callable[[], Sequence[Sampled | Exception]]:
        """Starts to sample from these rows, and returns a function that waits for the tokens.

        A row that fails by itself gets its exception in place of a token.

        The keys of `extras` are indices into `rows`. In the next step, PENDING stands for the
        tokens of the last call.
        """


@runtime_checkable
class AsyncRunner(Protocol):
    """A runner that also samples. If that is on a device, a step can start before the last ends."""

    def submit(self, plan: StepPlan) -> Step: ...
