"""Shares vLLM's batch among groups of sequences, since its own scheduler knows of no groups."""

from collections import Counter, deque
from dataclasses import dataclass, field


@dataclass
class _Group:
    waiting: deque[str] = field(default_factory=deque)
    running: dict[str, None] = field(default_factory=dict)  # oldest first
    priority: int = 0  # of the sequence that it started last


class Places:
    """Decides which sequences vLLM has, and their order in its queue.

    As in our own scheduler, a place goes to the waiting group with the fewest running, and a group
    that has two more than that one gives up its newest.

    vLLM may have KV blocks for fewer than it was given, and starts the rest by priority, lowest
    first. A group's sequences get consecutive priorities, and a newcomer the one after the latest
    to have run. So groups take turns there too, and none can starve.

    vLLM runs only `max_adapters` different adapters at once, and would keep another waiting for as
    long as those were busy. So while one waits, the least used gets no new sequences.
    """

    def __init__(self, num_places: int, max_adapters: int = 1) -> None:
        self.num_waiting = 0
        self._num_free = num_places
        self._groups: dict[str, _Group] = {}
        self._with_waiting: dict[str, _Group] = {}  # in the order of their turns
        self._latest_to_run = 0
        self._max_adapters = max_adapters
        self._adapter_of: dict[str, str] = {}  # for the sequences that have one
        self._running_adapters: Counter[str] = Counter()

    def add(self, name: str, group_name: str, adapter: str = "") -> None:
        if adapter:
            self._adapter_of[name] = adapter
        group = self._groups.setdefault(group_name, _Group())
        group.waiting.append(name)
        self._with_waiting[group_name] = group
        self.num_waiting += 1

    def remove(self, name: str, group_name: str) -> None:
        group = self._groups[group_name]
        if name in group.running:
            self._stop(name, group)
        else:
            group.waiting.remove(name)
            self.num_waiting -= 1
        self._adapter_of.pop(name, None)
        if not group.waiting:
            self._with_waiting.pop(group_name, None)
            if not group.running:
                del self._groups[group_name]

    def make_room(self) -> str | None:
        """Sends back to wait, and returns, a sequence that must give up its place, if any must."""
        if self._num_free or not (narrowest := self._next_in_turn()):
            return None
        group_name, widest = max(self._groups.items(), key=lambda item: len(item[1].running))
        if len(widest.running) < len(narrowest[1].running) + 2:
            return None
        self._stop(name := next(reversed(widest.running)), widest)
        widest.waiting.appendleft(name)
        self._with_waiting[group_name] = widest
        self.num_waiting += 1
        return name

    def start_next(self) -> tuple[str, int] | None:
        """Gives a free place to a waiting sequence, and returns its name and its priority."""
        if not (self._num_free and (chosen := self._next_in_turn())):
            return None
        group_name, group = chosen
        del self._with_waiting[group_name]
        group.running[name := group.waiting.popleft()] = None
        if adapter := self._adapter_of.get(name):
            self._running_adapters[adapter] += 1
        if group.waiting:
            self._with_waiting[group_name] = group
        self._num_free -= 1
        self.num_waiting -= 1
        group.priority = max(group.priority, self._latest_to_run) + 1
        return name, group.priority

    def has_run(self, priority: int) -> None:
        self._latest_to_run = max(self._latest_to_run, priority)

    def _stop(self, name: str, group: _Group) -> None:
        del group.running[name]
        self._num_free += 1
        if adapter := self._adapter_of.get(name):
            self._running_adapters -= Counter([adapter])

    def _next_in_turn(self) -> tuple[str, _Group] | None:
        """Returns the narrowest of the groups whose next sequence may start."""
        groups = list(self._with_waiting.items())
        if self._adapter_of:
            wanted = [self._adapter_of.get(group.waiting[0], "") for _, group in groups]
            allowed = self._adapters_that_may_start(wanted)
            groups = [each for each, its in zip(groups, wanted, strict=True) if its in allowed]
        return min(groups, key=lambda item: len(item[1].running), default=None)

    def _adapters_that_may_start(self, wanted: list[str]) -> set[str]:
        """`wanted` is in the order of the groups' turns, and "" is the base model."""
        running = self._running_adapters
        newcomer = next((each for each in wanted if each and each not in running), "")
        if newcomer and len(running) >= self._max_adapters:
            return {"", *running} - {min(running, key=running.__getitem__)}
        return {"", *running, newcomer}
