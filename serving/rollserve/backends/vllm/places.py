"""Shares vLLM's batch among groups of sequences, since its own scheduler knows of no groups."""

from collections import deque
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
    """

    def __init__(self, num_places: int) -> None:
        self.num_waiting = 0
        self._num_free = num_places
        self._groups: dict[str, _Group] = {}
        self._with_waiting: dict[str, _Group] = {}  # in the order of their turns
        self._latest_to_run = 0

    def add(self, name: str, group_name: str) -> None:
        group = self._groups.setdefault(group_name, _Group())
        group.waiting.append(name)
        self._with_waiting[group_name] = group
        self.num_waiting += 1

    def remove(self, name: str, group_name: str) -> None:
        group = self._groups[group_name]
        if name in group.running:
            del group.running[name]
            self._num_free += 1
        else:
            group.waiting.remove(name)
            self.num_waiting -= 1
        if not group.waiting:
            self._with_waiting.pop(group_name, None)
            if not group.running:
                del self._groups[group_name]

    def make_room(self) -> str | None:
        """Sends back to wait, and returns, a sequence that must give up its place, if any must."""
        if self._num_free or not self._with_waiting:
            return None
        group_name, widest = max(self._groups.items(), key=lambda item: len(item[1].running))
        if len(widest.running) < len(self._narrowest()[1].running) + 2:
            return None
        name, _ = widest.running.popitem()
        widest.waiting.appendleft(name)
        self._with_waiting[group_name] = widest
        self._num_free += 1
        self.num_waiting += 1
        return name

    def start_next(self) -> tuple[str, int] | None:
        """Gives a free place to a waiting sequence, and returns its name and its priority."""
        if not (self._num_free and self._with_waiting):
            return None
        group_name, group = self._narrowest()
        del self._with_waiting[group_name]
        group.running[name := group.waiting.popleft()] = None
        if group.waiting:
            self._with_waiting[group_name] = group
        self._num_free -= 1
        self.num_waiting -= 1
        group.priority = max(group.priority, self._latest_to_run) + 1
        return name, group.priority

    def has_run(self, priority: int) -> None:
        self._latest_to_run = max(self._latest_to_run, priority)

    def _narrowest(self) -> tuple[str, _Group]:
        return min(self._with_waiting.items(), key=lambda item: len(item[1].running))
