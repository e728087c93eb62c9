"""Turns a generation's events into a reply's chunks, and its failure into the API's error."""

from collections.abc import Callable, Iterator

from rollserve import framing
from rollserve.api_formats import RequestFailure, with_request_id
from rollserve.call_context import current_call
from rollserve.engine.client import Generation
from rollserve.errors import GenerationError, RequestError
from rollserve.messages.deferred import EarlyFailureError
from rollserve.protocols.base import ApiHandler


class ReplyWriter:
    """Writes one reply: by `all_chunks`, which waits, or as a PushSource, which does not."""

    def __init__(self, handler: ApiHandler, generation: Generation, call_id: str) -> None:
        self.is_finished = False
        self._handler = handler
        self._generation = generation
        self._call_id = call_id
        self._has_begun = False

    def subscribe(self, subscriber: Callable[[], None]) -> None:
        self._generation.subscribe(subscriber)

    def cancel(self) -> None:
        self._generation.cancel()

    def all_chunks(self) -> Iterator[bytes]:
        yield from self.ready_chunks()
        while not self.is_finished:
            self._generation.wait()
            yield from self.ready_chunks()

    def ready_chunks(self) -> Iterator[bytes]:
        handler, generation = self._handler, self._generation
        try:
            for event in generation.ready_events():
                reply = handler.record(event)
                if handler.streams:
                    for chunk in handler.write_event(reply, event):
                        self._has_begun = True
                        yield chunk
            if generation.is_finished:
                yield from handler.write_end()
                self.is_finished = True
        except (GenerationError, RequestError) as error:
            yield self._fail(error)

    def formatted_chunks(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Yields the chunks of a user's formatter, and reports a failure as our own would."""
        try:
            for chunk in chunks:
                self._has_begun = True
                yield chunk
        except (GenerationError, RequestError) as error:
            yield self._fail(error)

    def _fail(self, error: RequestFailure) -> bytes:
        """Returns a stream's last record, or raises EarlyFailureError if it has not begun."""
        handler = self._handler
        self.is_finished = True
        self.cancel()
        if not self._has_begun:
            raise early_failure(handler, error, self._call_id) from None
        if context := current_call.get():
            context.cause = error.cause
        record = with_request_id(handler.error(error)[2], self._call_id)
        content_type = handler.content_type if handler.streams else framing.JSON_LINES
        return framing.named_event(record, content_type)


def early_failure(handler: ApiHandler, error: RequestFailure, call_id: str) -> EarlyFailureError:
    """Returns the whole reply for a request that has failed before its first byte."""
    code, content_type, record = handler.error(error)
    if error.cause != "bad_request":
        record = with_request_id(record, call_id)
    return EarlyFailureError(code, framing.frame(record, content_type), content_type, error.cause)
