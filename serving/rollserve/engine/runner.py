"""What the engine asks of a backend: a step plan in, logits out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


@dataclass(frozen=True)
class Chunk:
    """The next tokens of one sequence: a piece of its prompt, or the token sampled last."""

    sequence_id: str
    token_ids: Sequence[int]
    start: int  # the position of the first; all before it are in the cache
    prompt_length: int  # for an encoder-decoder model, where the encoder's part ends
    block_table: Sequence[int]
    samples: bool  # it reaches the sequence's end, so its last token's logits are wanted

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


# One chunk for every running sequence. A sequence that is missing has ended or been preempted.
StepPlan = Sequence[Chunk]


class Runner(Protocol):
    @property
    def block_size(self) -> int: ...

    @property
    def num_blocks(self) -> int: ...

    @property
    def shares_blocks(self) -> bool:
        """Whether a block that one sequence filled can serve another, as a prefix hit needs."""

    def run(self, plan: StepPlan) -> Logits:
        """Logits as [chunks that sample, vocabulary]."""
