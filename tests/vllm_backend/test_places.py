"""How groups of sequences share vLLM's batch. `make test-scale` has the tests that need vLLM."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollserve.backends.vllm.places import Places


def settle(places, running):
    """Does what the engine does. `running` has each sequence's priority."""
    while True:
        if name := places.make_room():
            del running[name]
        if not (started := places.start_next()):
            return
        running[started[0]] = started[1]


@given(st.integers(1, 6), st.lists(st.sampled_from("aaabbcd") | st.integers(0, 99), max_size=60))
def test_no_place_is_idle_and_no_group_waits_on_one_that_has_two_more(num_places, actions):
    places, live, running = Places(num_places), [], {}
    for number, action in enumerate(actions):
        if isinstance(action, str):
            live.append(f"{action}{number}")
            places.add(live[-1], action)
        elif live:
            name = live.pop(action % len(live))
            places.remove(name, name[0])
            running.pop(name, None)
        settle(places, running)
        assert len(running) == min(num_places, len(live))
        assert places.num_waiting == len(live) - len(running)
        widths = Counter(name[0] for name in running)
        assert all(max(widths.values()) < widths[n[0]] + 2 for n in live if n not in running)


def test_where_vllm_has_blocks_for_one_a_wide_group_and_a_stream_of_newcomers_take_turns():
    places, running, order = Places(99), {}, ""
    for number in range(9):
        places.add(f"w{number}", "wide")
    for number in range(12):
        places.add(f"n{number}", f"n{number}")
        settle(places, running)
        first = min(running, key=running.get)
        places.has_run(running.pop(first))
        places.remove(first, "wide" if first[0] == "w" else first)
        order += first[0]
    assert order[:2] == "wn"  # and not after all nine
    assert order.count("w") >= 4


@pytest.mark.parametrize("max_adapters", [1, 2, 3])
def test_an_adapter_gets_its_turn_however_busy_the_others_stay(max_adapters):
    """Each busy adapter has three callers, who ask again as soon as they are answered."""
    places, running = Places(99, max_adapters), {}
    for name in [f"{adapter}{i}" for adapter in "abc"[:max_adapters] for i in range(3)]:
        places.add(name, name, name[0])
    settle(places, running)
    places.add("z", "z", "z")
    for _ in range(3 * max_adapters):
        settle(places, running)
        assert len({name[0] for name in running}) <= max_adapters
        del running[name := next(name for name in running if name != "z")]
        places.remove(name, name)
        places.add(name, name, name[0])
    settle(places, running)
    assert "z" in running
