"""The scheduler and the block pool, against a cache that records what each slot was told."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollserve.backends.native.state_spans import StateTracker
from rollserve.engine.cache.block_pool import NO_SALT, BlockPool, CacheSalt
from rollserve.engine.cache.manager import most_blocks_held
from rollserve.engine.runner import RECURRENT, CacheGroup, PagedCache
from rollserve.engine.scheduler import Scheduler, SchedulerConfig

BLOCK = 4


@dataclass
class Case:
    tokens: list
    remaining: int
    arrives: int
    cancelled: int | None
    guess: list
    group: str = ""
    salt: CacheSalt = NO_SALT
    scoring: bool = False


# Two tokens only, so that prefixes often coincide.
CASES = st.builds(
    Case,
    tokens=st.lists(st.integers(0, 1), min_size=1, max_size=20)
    | st.lists(st.integers(0, 1), max_size=8).map(lambda end: [0] * 12 + end),
    remaining=st.integers(1, 12),
    arrives=st.integers(0, 15),
    cancelled=st.none() | st.integers(0, 40),
    guess=st.lists(st.integers(0, 1), max_size=5),
    group=st.sampled_from(["", "a", "a", "b"]),
    salt=st.builds(CacheSalt, st.sampled_from([b"", b"ann", b"bob"]), st.integers(0, 9)),
    scoring=st.sampled_from([False, False, True]),
)
GROUPS = st.builds(
    CacheGroup,
    st.integers(0, 16),  # to spare, beside those for the longest sequence
    st.builds(PagedCache, st.none() | st.integers(1, 12)),
)


def with_room_for_one(config, num_states):
    def least(kind):
        return most_blocks_held(kind, 32, config.token_budget, BLOCK)

    groups = [CacheGroup(spare + least(kind), kind) for spare, kind in config.cache_groups]
    return replace(
        config, cache_groups=groups + [CacheGroup(num_states, RECURRENT)] * bool(num_states)
    )


PAGED = st.builds(
    SchedulerConfig,
    cache_groups=st.lists(GROUPS, min_size=1, max_size=3),
    block_size=st.just(BLOCK),
    max_batch_size=st.integers(1, 8),
    token_budget=st.integers(1, 6) | st.integers(1, 40),
    prefix_caching=st.booleans(),
    long_rope_after=st.none() | st.integers(1, 30),
    draft_budget=st.integers(0, 20),
    score_budget=st.integers(1, 20),
)
CONFIGS = st.builds(with_room_for_one, PAGED, st.just(0) | st.integers(1, 12))


def run_on_cache(cache, group, window, plan, live, long_rope_after):
    """A slot's true content depends on all tokens up to its own, and on their rotary table.

    It also records its owner, so that reading another's is as wrong as reading other tokens.
    """

    def slot(chunk, position):
        return group, chunk.block_tables[group][position // BLOCK], position % BLOCK

    def known(chunk):
        drafted = chunk.token_ids[len(chunk.token_ids) - chunk.num_drafted :]
        return live[chunk.sequence_id].tokens + drafted

    def content(chunk, position):
        owner, num_shared = live[chunk.sequence_id].salt
        is_shared = (position // BLOCK + 1) * BLOCK <= num_shared
        return known(chunk)[: position + 1], chunk.long_rope, b"" if is_shared else owner

    writes = [(chunk, p) for chunk in plan for p in range(chunk.start, chunk.end)]
    assert len({slot(*write) for write in writes}) == len(writes), "two tokens share a slot"
    for chunk, position in writes:
        cache[slot(chunk, position)] = content(chunk, position)
    for chunk in plan:
        tokens = known(chunk)
        assert chunk.token_ids == tokens[chunk.start : chunk.end] != []
        assert chunk.samples == (chunk.end == len(tokens))
        for length in (len(tokens) - chunk.num_drafted, len(tokens)):
            assert chunk.long_rope == (length > (long_rope_after or length))
        for position in range(max(0, chunk.start - window + 1) if window else 0, chunk.end):
            assert cache.get(slot(chunk, position)) == content(chunk, position)


def run_on_states(states, tracker, plan, live):
    """A slot has the tokens that its state has seen, and the draft tokens that it has kept."""
    rows = [(chunk, token) for chunk in plan for token in chunk.token_ids]
    written = [s for c in plan for s in (c.state.slot, *(slot for _, slot in c.state.snapshots))]
    assert len(set(written)) == len(written), "two states share a slot"
    assert not {c.state.slot for c in plan} & {c.state.restore_from for c in plan}
    for row, length, slot, source, replayed, committed, *saves in tracker.spans_of(plan).tolist():
        chunk, (owner, num_shared) = rows[row][0], live[rows[row][0].sequence_id].salt

        def state(tokens, drafts=(), chunk=chunk, owner=owner, num_shared=num_shared):
            return tokens, list(drafts), chunk.long_rope, owner if len(tokens) > num_shared else b""

        seen, kept, *_ = found = states[source] if source >= 0 else state([])
        assert found == state(seen, kept)
        assert seen + kept[:replayed] == live[chunk.sequence_id].tokens[: chunk.start]
        seen, own = seen + kept[:replayed], list(chunk.token_ids)
        assert committed == length - chunk.num_drafted
        states[slot] = state(seen + own[:committed], own[committed:])
        for after, into in zip(saves[::2], saves[1::2], strict=True):
            assert 0 <= after <= committed
            if after:
                states[into] = state(seen + own[:after])
    assert all(start > c.start for c in plan for start, _ in c.state.snapshots)


@settings(max_examples=800)
@given(CONFIGS, st.lists(CASES, max_size=14), st.sets(st.integers(0, 30), max_size=2))
def test_no_leak_no_double_use_and_no_starvation(config, cases, failing_steps):
    scheduler, cache, live, tracker = Scheduler(config), {}, {}, StateTracker()
    paged, states = (
        [group for group in config.cache_groups if group.kind != RECURRENT],
        scheduler.cache.states,
    )
    # The oldest sequence gains a token in every step, which bounds the whole run.
    for step in range(
        16 + 32 * (len(cases) * (2 if config.long_rope_after else 1) + len(failing_steps))
    ):
        for name, case in enumerate(cases):
            if case.arrives == step:
                live[str(name)] = case
                scheduler.add(
                    str(name),
                    [*case.tokens],
                    scoring=case.scoring,
                    group=case.group,
                    salt=case.salt,
                )
            if case.cancelled == step:
                live.pop(str(name), None)
                scheduler.remove(str(name))
        plan = scheduler.schedule(timely_budget=[None, 0, 30][step % 3])

        assert bool(plan) == bool(live)
        assert len(plan) <= config.max_batch_size
        assert sum(len(chunk.token_ids) for chunk in plan) <= config.token_budget
        assert sum(chunk.num_scored for chunk in plan) <= config.score_budget + len(plan) + 2
        for group, (num_blocks, kind) in enumerate(paged):
            held = set()
            for chunk in plan:
                first = scheduler._running[chunk.sequence_id].num_released[group]
                held.update(own := chunk.block_tables[group][first:])
                assert len(own) <= most_blocks_held(kind, 32, config.token_budget, BLOCK)
            assert len(held) + scheduler.cache.pools[group].num_free == num_blocks

        if step in failing_steps:
            cache.clear()
            scheduler.rewind()
            continue
        for group, (_, kind) in enumerate(paged):
            run_on_cache(cache, group, kind.window, plan, live, config.long_rope_after)
        if states and plan:
            run_on_states(cache, tracker, plan, live)
        for chunk in (chunk for chunk in plan if chunk.samples):
            case = live[chunk.sequence_id]
            for guess in [*case.guess[: chunk.num_drafted], None]:
                case.remaining -= 1
                case.tokens.append(sum(case.tokens) % 2)
                scheduler.append(chunk.sequence_id, case.tokens[-1])
                if guess != case.tokens[-1]:
                    break
                scheduler.accept_draft(chunk.sequence_id)
            scheduler.propose(chunk.sequence_id, case.guess[: max(0, case.remaining - 1)])
            if not case.remaining:
                del live[chunk.sequence_id]
                scheduler.remove(chunk.sequence_id)
    assert not live
    scheduler.schedule()  # which lets go of the last step's snapshots
    pools = scheduler.cache.pools + ([states.pool] if states else [])
    for pool, (num_blocks, _) in zip(pools, config.cache_groups, strict=True):
        assert sorted(pool.take(num_blocks)) == list(range(num_blocks))


class Stepper:
    """Runs sequences that each generate a given number of tokens."""

    def __init__(self, config):
        self.scheduler, self.remaining, self.names = Scheduler(config), {}, count()

    def add(self, group, prompt, new_tokens, scoring=False):
        name = f"{group} {next(self.names)}"
        self.remaining[name] = new_tokens
        self.scheduler.add(name, prompt, scoring=scoring, group=group)

    def step(self):
        for chunk in (plan := self.scheduler.schedule()):
            if chunk.samples:
                self.scheduler.append(name := chunk.sequence_id, 0)
                self.remaining[name] -= 1
                if not self.remaining[name]:
                    del self.remaining[name]
                    self.scheduler.remove(name)
        return plan

    def has(self, group):
        return any(name.startswith(group) for name in self.remaining)


@settings(max_examples=400)
@given(
    st.builds(
        SchedulerConfig,
        # 64 blocks hold the two longest sequences.
        cache_groups=st.integers(64, 400).map(lambda num_blocks: [CacheGroup(num_blocks)]),
        block_size=st.just(BLOCK),
        max_batch_size=st.integers(2, 8),
        token_budget=st.integers(24, 64),
        prefix_caching=st.booleans(),
        score_budget=st.integers(24, 64),
    ),
    st.lists(st.tuples(st.integers(1, 200), st.integers(1, 40)), min_size=1, max_size=30),
    st.tuples(st.booleans(), st.booleans()),
    st.integers(0, 30),
    st.integers(1, 8),
)
def test_a_small_request_starts_at_once_beside_any_other(config, wide, scoring, delay, length):
    stepper = Stepper(config)
    for index, (prompt_length, new_tokens) in enumerate(wide):
        stepper.add("wide", [index % 3] * prompt_length, new_tokens, scoring[0])
    for _ in range(delay):
        stepper.step()
    stepper.add("small", [9] * length, 4, scoring[1])
    for _ in range(3 + 3):  # to its first token, and for the others
        stepper.step()
    assert not stepper.has("small")


def test_wide_requests_fill_the_batch_alone_and_halve_it_together():
    stepper = Stepper(SchedulerConfig([CacheGroup(999)], BLOCK, 8, 100))

    def widths():
        for _ in range(4):  # as a group that has no room gains a place in each
            stepper.step()
        return Counter(chunk.sequence_id.split()[0] for chunk in stepper.step())

    for group, expected in (("a", {"a": 8}), ("b", {"a": 4, "b": 4})):
        for _ in range(20):
            stepper.add(group, [1] * 6, 99)
        assert widths() == expected


@pytest.mark.parametrize("group", ["", "wide"])
def test_shorter_prompts_that_keep_coming_do_not_starve_a_long_one(group):
    stepper = Stepper(
        SchedulerConfig([CacheGroup(999)], BLOCK, 8, token_budget=20, prefix_caching=False)
    )
    for step in range(3 + 16):  # 100 tokens, at half of what decoding leaves
        stepper.add(group, [1] * 20, 1)
        stepper.add(group, [1] * 20, 1)
        if step == 1:
            stepper.add("long", [2] * 100, 1)
        stepper.step()
    assert not stepper.has("long")


def test_many_replies_to_a_long_prompt_cost_others_only_their_places():
    stepper = Stepper(SchedulerConfig([CacheGroup(300)], BLOCK, 8, 100))
    for index in range(8):
        stepper.add("a", [index] * 8, 60)
    stepper.step()
    for _ in range(4):
        stepper.add("b", [9] * 400, 60)
    for _ in range(20):
        plan = stepper.step()
    assert (len(plan), stepper.scheduler.stats().preemptions) == (8, 4)


def test_a_prompt_that_has_to_wait_preempts_nobody_and_lets_small_ones_by():
    stepper = Stepper(SchedulerConfig([CacheGroup(100)], BLOCK, 8, 100))
    for index in range(4):
        stepper.add("a", [index] * 8, 40)
    stepper.step()
    stepper.add("long", [9] * 395, 1)
    for _ in range(20):
        stepper.add("small", [8], 1)
        stepper.step()
        assert (stepper.has("small"), stepper.scheduler.stats().preemptions) == (False, 0)
    for step in range(40):  # but not for ever, though one is always running
        stepper.add(f"later{step}", [7] * 8, 4)
        stepper.step()
    assert not stepper.has("long")


def test_a_run_of_small_requests_costs_a_wide_one_a_single_preemption():
    stepper = Stepper(SchedulerConfig([CacheGroup(999)], BLOCK, 8, 100, prefix_caching=False))
    for _ in range(8):
        stepper.add("wide", [1] * 8, 300)
    for step in range(200):
        if step % 10 == 5:
            stepper.add("small", [2], 4)
        stepper.step()
    assert stepper.scheduler.stats().preemptions == 1
    assert max(len(stepper.step()) for _ in range(80)) == 8


def test_long_prompts_that_are_read_side_by_side_compute_their_common_prefix_once():
    stepper, computed = Stepper(SchedulerConfig([CacheGroup(999)], BLOCK, 8, token_budget=32)), 0
    stepper.add("first", [7] * 400 + [1] * 60, 1)
    stepper.add("second", [7] * 400 + [2], 1)
    while stepper.remaining:
        computed += sum(len(chunk.token_ids) for chunk in stepper.step())
    assert computed < 1.2 * 461  # as the block that each had begun is computed by both


def test_requests_that_arrive_together_compute_their_common_prefix_once():
    scheduler = Scheduler(SchedulerConfig([CacheGroup(32)], BLOCK, 8, 100))
    for last in range(3):
        scheduler.add(str(last), [7] * 12 + [last])
    assert [len(chunk.token_ids) for chunk in scheduler.schedule()] == [13, 1, 1]


def test_a_long_prompt_does_not_stall_a_stream():
    scheduler = Scheduler(SchedulerConfig([CacheGroup(32)], BLOCK, 8, token_budget=10))
    scheduler.add("stream", [1])
    scheduler.add("long", range(100))
    for _ in range(5):
        assert [(len(c.token_ids), c.samples) for c in scheduler.schedule()] == [
            (1, True),
            (9, False),
        ]
        scheduler.append("stream", 1)


def test_eviction_takes_blank_blocks_first_and_then_the_end_of_the_stalest_prefix():
    pool = BlockPool(5)
    stale, fresh = pool.take(2), pool.take(2)
    for block, digest in zip(stale + fresh, (b"a", b"b", b"c", b"d"), strict=True):
        pool.remember(block, digest)
    pool.release(stale)
    pool.release(fresh)
    assert pool.take(2) == [4, stale[1]]
    assert list(map(pool.find, [b"a", b"b", b"c", b"d"])) == [stale[0], None, *fresh]


def test_a_window_gives_its_old_blocks_back_and_a_later_turn_of_the_chat_still_hits():
    groups = [CacheGroup(120), CacheGroup(8, PagedCache(window=10))]
    stepper = Stepper(SchedulerConfig(groups, BLOCK, 8, token_budget=16))
    stepper.add("first", [7] * 300, 101)
    while stepper.remaining:
        stepper.step()
    stepper.add("second", [7] * 300 + [0] * 100 + [1, 2], 1)
    assert [(chunk.start, chunk.end) for chunk in stepper.step()] == [(400, 402)]
    # The full group still has this prefix, and the window's has long since reused its blocks.
    stepper.add("third", [7] * 100, 1)
    assert stepper.step()[0].start == 0


def test_long_prompts_do_not_evict_the_windows_from_which_chats_and_shared_prompts_go_on():
    groups = [CacheGroup(2000), CacheGroup(80, PagedCache(window=10))]
    stepper = Stepper(SchedulerConfig(groups, BLOCK, 8, token_budget=16))

    def skipped(prompt):
        stepper.add("request", prompt, 3)
        start = stepper.step()[0].start
        while stepper.remaining:
            stepper.step()
        return start

    chats = [[7] * 100 + [user] * 300 for user in range(10, 18)]
    assert list(map(skipped, chats))[2:] == [100] * 6
    assert [skipped([*chat, 1, 2, 3]) for chat in chats] == [400] * 8


def test_a_state_is_hit_by_a_chats_next_turn_by_other_replies_and_where_prompts_part():
    stepper = Stepper(SchedulerConfig([CacheGroup(999), CacheGroup(16, RECURRENT)], BLOCK, 8, 500))

    def skipped(prompt, replies=1):
        for _ in range(replies):
            stepper.add("request", prompt, 3)
        starts = [chunk.start for chunk in stepper.step()]
        while stepper.remaining:
            stepper.step()
        return starts

    chats = [[7] * 100 + [user] * 100 for user in range(10, 14)]
    assert list(map(skipped, chats)) == [[0], [0], [100], [100]]
    assert skipped([*chats[0][:-4], 1, 2, 3]) == [192]
    assert skipped([8] * 100, replies=3) == [0, 92, 92]
