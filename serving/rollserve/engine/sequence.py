"""What the scheduler knows of one sequence: its tokens, how far it is computed, and its blocks."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollserve.engine.cache.block_pool import CacheSalt, block_hash
from rollserve.engine.runner import NO_STATE, PENDING, StateSlots


@dataclass(eq=False, slots=True)
class SequenceState:
    id: str
    group: str
    prompt: Sequence[int]  # which the sequences of a group may share
    generated: "array[int]"
    num_tokens: int  # in those two
    adapter: bytes
    salt: CacheSalt
    scoring: bool  # every token's logits are wanted, until the first is sampled
    is_new: bool  # never preempted or resumed, so its prefix hits are worth counting
    queued_at: int  # when it came to the head of its group's queue, by the scheduler's counter
    images: Sequence[tuple[int, bytes]] = ()  # each one's first position, and its digest
    long_rope: bool = False  # for which its blocks were computed and hashed
    num_computed: int = 0
    draft: Sequence[int] = ()

    # The cache manager's. The first two have an entry for each cache group while it is running.
    block_tables: Sequence["array[int]"] = ()
    num_released: list[int] = field(default_factory=list)  # leading blocks, behind a window
    num_slots: int = 0  # the positions that have a block in every group
    num_published: int = 0  # leading blocks that have been offered to the prefix cache
    branches_at: int = 0  # where its prompt left the longest prefix that any group had cached
    block_hashes: list[bytes] = field(default_factory=list)
    state: StateSlots = NO_STATE  # for its next chunk

    @property
    def num_uncomputed(self) -> int:
        return self.num_tokens - self.num_computed

    @property
    def is_decoding(self) -> bool:
        return bool(self.generated) and self.num_tokens - self.num_computed == 1

    def token_ids(self, start: int, end: int) -> list[int]:
        offset = len(self.prompt)
        generated = self.generated[max(0, start - offset) : max(0, end - offset)]
        return [*self.prompt[start:end], *generated]

    def hash_blocks(self, num_tokens: int, size: int) -> int:
        """Hashes the full blocks among its first tokens, and returns how many those are."""
        if self.generated and self.generated[-1] == PENDING:
            num_tokens = min(num_tokens, self.num_tokens - 1)
        num_full = num_tokens // size
        # An adapter and the rotary frequencies each change every key, so they begin the chain.
        root = self.adapter + (b"long" if self.long_rope else b"")
        hashes = self.block_hashes
        for index in range(len(hashes), num_full):
            start, end = index * size, (index + 1) * size
            salt = self.salt.owner if end > self.salt.num_shared else b""
            salt += b"".join(digest for first, digest in self.images if start <= first < end)
            parent = hashes[-1] if hashes else root
            hashes.append(block_hash(parent + salt, self.token_ids(start, end)))
        return num_full
