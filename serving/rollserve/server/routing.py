"""Chooses the replica for a request: the one that has its prefix cached, unless that is busy.

The front has no tokenizer, so it compares the bytes of prompts as they were sent.
"""

import zlib
from collections.abc import Sequence

import msgspec
from cachetools import LRUCache

from rollserve.ipc import wire
from rollserve.messages.input import ADAPTER
from rollserve.server.replica import BEST_FIRST, Replica

_MAX_BODY_BYTES = 4 << 20  # which takes a few milliseconds to scan
_MAX_PREFIXES = 1 << 16
_SHORTEST_PREFIX = 128  # bytes
_GROWTH = 1.25  # from one length that is compared to the next
_LEAST_SHARE = 0.25  # of a prompt. A shorter prefix would save less than a busier replica costs
# A replica is much busier with this many more calls than the idlest, and half as many again.
_SPARE_CALLS = 4


class _Body(msgspec.Struct):
    """The fields that decide which cached blocks a request can use, in the prompt's order."""

    model: msgspec.Raw = msgspec.Raw()
    adapters: msgspec.Raw = msgspec.Raw()
    cache_salt: msgspec.Raw = msgspec.Raw()
    user: msgspec.Raw = msgspec.Raw()
    safety_identifier: msgspec.Raw = msgspec.Raw()
    session_id: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()
    system: msgspec.Raw = msgspec.Raw()
    instructions: msgspec.Raw = msgspec.Raw()
    messages: msgspec.Raw = msgspec.Raw()
    input: msgspec.Raw = msgspec.Raw()
    inputs: msgspec.Raw = msgspec.Raw()
    prompt: msgspec.Raw = msgspec.Raw()


_decode = msgspec.json.Decoder(_Body).decode


def idlest(replicas: Sequence[Replica]) -> Replica:
    """Returns the one with the fewest calls, among the healthiest."""
    return min(replicas, key=lambda replica: (BEST_FIRST.index(replica.state), len(replica.queue)))


class PrefixRouter:
    """Remembers which workers were sent which prefixes lately."""

    def __init__(self) -> None:
        # By process id, since a replica's next worker begins with an empty cache.
        self._workers: LRUCache[tuple[int, int], frozenset[int]] = LRUCache(_MAX_PREFIXES)

    def choose(self, replicas: Sequence[Replica], call: wire.Call) -> Replica:
        chosen, prefixes = idlest(replicas), _prefixes(call)
        most = len(chosen.queue) + max(_SPARE_CALLS, len(chosen.queue) // 2)
        free = [r for r in replicas if r.state == "serving" and len(r.queue) < most]
        for prefix in reversed(prefixes):
            if prefix[0] < _LEAST_SHARE * prefixes[-1][0]:
                break
            workers = self._workers.get(prefix, frozenset())
            if holders := [r for r in free if r.worker and r.worker.pid in workers]:
                chosen = idlest(holders)
                break
        if chosen.worker:
            alive = {replica.worker.pid for replica in replicas if replica.worker}
            for prefix in prefixes:
                known = self._workers.get(prefix, frozenset())
                self._workers[prefix] = known & alive | {chosen.worker.pid}
        return chosen


def _prefixes(call: wire.Call) -> list[tuple[int, int]]:
    """Returns the length and checksum of ever longer prefixes of a call's prompt."""
    body = call.content[-1][1] if call.content else b""
    if not _SHORTEST_PREFIX <= len(body) <= _MAX_BODY_BYTES:
        return []
    try:
        text = b"".join(msgspec.structs.astuple(_decode(body)))
    except (msgspec.DecodeError, RecursionError):  # such as a bare prompt
        text = body
    prefixes, start, end = [], 0, _SHORTEST_PREFIX
    checksum = zlib.crc32(call.properties.get(ADAPTER, "").encode())
    while end <= len(text):
        checksum = zlib.crc32(text[start:end], checksum)
        prefixes.append((end, checksum))
        start, end = end, round(end * _GROWTH)
    return prefixes
