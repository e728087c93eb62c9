"""Encodes requests' images on a thread of its own, so that running streams go on meanwhile."""

import threading
from collections.abc import Callable
from typing import Any

from rollserve.engine.types import Request

EncodeImages = Callable[[Request], Any]


class ImageQueue:
    """Takes one prompt at a time, and groups in turn. Only the engine's thread may call it.

    To bound their memory, it holds the results for a batch of prompts, and for as many again from
    groups that have none, so that a wide group keeps no other out.
    """

    def __init__(
        self,
        encode: EncodeImages,
        on_done: Callable[[Request, Any], None],
        encoded: dict[str, Any],
        batch_size: int,
    ) -> None:
        """`on_done` gets a result or an exception, on any thread, and must lead to `finish`.

        `encoded` gets each request's result, by its id, until it is removed.
        """
        self.encoded = encoded
        self._encode = encode
        self._on_done = on_done
        self._waiting: dict[str, Request] = {}  # with those that are being encoded
        self._group_of: dict[str, str] = {}  # for those in `encoded`
        self._batch_size = batch_size
        self._is_busy = False

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        self._waiting[request.id] = request
        self._start_next()

    def remove(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)
        self.encoded.pop(request_id, None)
        self._group_of.pop(request_id, None)
        self._start_next()

    def finish(self, done: Request, outcome: Any) -> list[Request]:
        """Returns the requests that were waiting for this outcome: the sequences of one prompt."""
        served = [request for request in self._waiting.values() if request.images is done.images]
        for request in served:
            del self._waiting[request.id]
            self.encoded[request.id], self._group_of[request.id] = outcome, request.group
        for request in [each for each in self._waiting.values() if each.group == done.group]:
            self._waiting[request.id] = self._waiting.pop(request.id)  # behind the other groups
        self._is_busy = False
        self._start_next()
        return served

    def _start_next(self) -> None:
        if self._is_busy or not self._waiting:
            return
        num_held = len(set(map(id, self.encoded.values())))
        kept_out = set(self._group_of.values()) if num_held >= self._batch_size else ()
        first = next((each for each in self._waiting.values() if each.group not in kept_out), None)
        if first and num_held < 2 * self._batch_size:
            self._is_busy = True
            name = "rollserve-images"
            threading.Thread(target=self._work, args=[first], name=name, daemon=True).start()

    def _work(self, request: Request) -> None:
        try:
            outcome = self._encode(request)
        except Exception as error:
            outcome = error
        self._on_done(request, outcome)
