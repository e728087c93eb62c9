"""The log of a call's tokens, from which a new worker resumes the call if this one dies.

That worker parses the body again, and gives the writer the recorded events and then the engine's.
So a protocol needs no state of its own saved, and the front drops what it has already sent.
"""

import zlib
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import msgspec

from rollserve.call_context import ResumeState
from rollserve.engine.client import Reporter
from rollserve.engine.types import Event, Request, TokenEvent
from rollserve.errors import GenerationError
from rollserve.ipc.stats import CallProgress
from rollserve.protocols.base import ApiHandler

_TOKENS_TO_BE_PAST = 4  # an engine may die a few steps beyond the last that the front has heard of


class _Origin(NamedTuple):
    """A sequence's id, seed and start time, and a hash that checks the body's second parse."""

    sequence_id: str
    seed: int
    created: int
    fingerprint: int


# The log is an entry for each step, in JSON Lines, so that the front need only join them.
_encode = msgspec.json.Encoder().encode
_decode_lines = msgspec.json.Decoder(tuple[list[_Origin], list[TokenEvent]]).decode_lines


class ResumeLog:
    def __init__(self, call_id: str, resume: ResumeState | None) -> None:
        """`resume` is None for a call that may not be taken over. Its tokens are only counted."""
        log, scheduled = resume or ResumeState()
        self.call_id = call_id
        self._model = ""  # the fingerprint of its files
        self._is_kept = resume is not None
        # For each sequence that was running at a death: its tokens until it is past that place.
        self._owed = dict.fromkeys(scheduled, _TOKENS_TO_BE_PAST)
        self._origins: dict[str, _Origin] = {}
        self._events: defaultdict[str, list[tuple[int, TokenEvent]]] = defaultdict(list)
        order = count()
        for origins, events in _decode_lines(log):
            self._origins |= {origin.sequence_id: origin for origin in origins}
            for event in events:
                self._events[event.request_id].append((next(order), event))
                if event.finish_reason:
                    self._owed.pop(event.request_id, None)

    def resume(self, handler: ApiHandler, line: int) -> tuple[list[TokenEvent], list[Request]]:
        """Returns the events of earlier workers, in order, and the requests that are to go on."""
        past, requests = [], []
        self._model = handler.served.model_info.fingerprint
        for reply in handler.replies:
            # A user's handler may ask several times in one call, and then our own ids stay.
            name = f"{self.call_id}-{line}-{reply.index}" if self._is_kept else reply.request.id
            request = replace(reply.request, id=name, caller=self.call_id)
            if origin := self._origins.get(name):
                if origin.fingerprint != _fingerprint(request, self._model):
                    raise GenerationError(
                        "the worker died, and the model, the adapter or the prompt has changed "
                        "since the reply began. Try again",
                        "worker_died",
                    )
                handler.created = origin.created
                request = replace(request, sampling=replace(request.sampling, seed=origin.seed))
            reply.request, events = request, self._events.pop(name, [])
            past += events
            if not (events and events[-1][1].finish_reason):
                requests.append(replace(request, generated=[e.token_id for _, e in events]))
        return [event for _, event in sorted(past)], requests

    def reporter(self, requests: Sequence[Request], created: int) -> Reporter:
        """Returns the function that makes each step's entry in the log."""
        not_begun = {request.id: request for request in requests if not request.generated}
        call_id, is_kept, owed, model = self.call_id, self._is_kept, self._owed, self._model

        def report(events: list[Event]) -> CallProgress:
            tokens, origins, num_prompt_tokens = [], [], 0
            for event in events:
                if not isinstance(event, TokenEvent):
                    continue
                tokens.append(event)
                if request := not_begun.pop(event.request_id, None):
                    fingerprint = _fingerprint(request, model)
                    origins.append(_Origin(request.id, request.sampling.seed, created, fingerprint))
                    num_prompt_tokens += len(request.prompt)
                if event.request_id in owed:
                    owed[event.request_id] -= 1
                    if event.finish_reason or not owed[event.request_id]:
                        del owed[event.request_id]
            entry = _encode((origins, tokens)) + b"\n" if is_kept else b""
            return CallProgress(call_id, len(tokens), num_prompt_tokens, not owed, entry)

        return report


def _fingerprint(request: Request, model: str) -> int:
    adapter = request.adapter.digest if request.adapter else b""
    images = b"".join(digest for _, digest in request.image_digests)
    return zlib.crc32(array("q", request.prompt).tobytes() + images + adapter + model.encode())
