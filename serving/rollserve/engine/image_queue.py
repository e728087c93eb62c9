"""Encodes requests' images on a thread of its own, so that running streams go on meanwhile."""

import threading
from collections.abc import Callable
from typing import Any

from rollserve.engine.types import Request

_MAX_PROMPTS = 32  # whose encoded images are held at once

EncodeImages = Callable[[Request], Any]


class ImageQueue:
    """Takes one prompt at a time, and groups in turn. Only the engine's thread may call it."""

    def __init__(
        self,
        encode: EncodeImages,
        on_done: Callable[[Request, Any], None],
        encoded: dict[str, Any],
    ) -> None:
        """`on_done` gets a result or an exception, on any thread, and must lead to `finish`.

        `encoded` gets each request's result, by its id, until it is removed.
        """
        self.encoded = encoded
        self._encode = encode
        self._on_done = on_done
        self._waiting: dict[str, Request] = {}  # with those that are being encoded
        self._is_busy = False

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, request: Request) -> None:
        self._waiting[request.id] = request
        self._start_next()

    def remove(self, request_id: str) -> None:
        self._waiting.pop(request_id, None)
        self.encoded.pop(request_id, None)
        self._start_next()

    def finish(self, done: Request, outcome: Any) -> list[Request]:
        """Returns the requests that were waiting for this outcome: the sequences of one prompt."""
        served = [request for request in self._waiting.values() if request.images is done.images]
        for request in served:
            del self._waiting[request.id]
            self.encoded[request.id] = outcome
        for request in [each for each in self._waiting.values() if each.group == done.group]:
            self._waiting[request.id] = self._waiting.pop(request.id)  # behind the other groups
        self._is_busy = False
        self._start_next()
        return served

    def _start_next(self) -> None:
        if self._is_busy or not self._waiting:
            return
        if len(set(map(id, self.encoded.values()))) < _MAX_PROMPTS:
            self._is_busy, first = True, next(iter(self._waiting.values()))
            name = "rollserve-images"
            threading.Thread(target=self._work, args=[first], name=name, daemon=True).start()

    def _work(self, request: Request) -> None:
        try:
            outcome = self._encode(request)
        except Exception as error:
            outcome = error
        self._on_done(request, outcome)
