"""The base of our engine and vLLM's: a thread that carries out commands."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from rollserve.engine.grammar_queue import GrammarQueue
from rollserve.engine.image_queue import EncodeImages, ImageQueue
from rollserve.engine.types import ErrorEvent, Event, Request
from rollserve.errors import GenerationError, RequestError, describe, is_out_of_memory

logger = logging.getLogger(__name__)

Command = Callable[[], None]


class ThreadedEngine(ABC):
    """An engine on its own thread. If a private method raises there, the worker exits."""

    def __init__(
        self,
        name: str,
        build_matcher: Callable[[str], Any],
        encode_images: EncodeImages,
        encoded_images: dict[str, Any],
        batch_size: int,
    ) -> None:
        """Starts the thread, so call it last."""
        self._images = ImageQueue(
            encode_images,
            lambda *done: self._commands.put(partial(self._receive_encoded, *done)),
            encoded_images,
            batch_size,
        )
        self._grammars = GrammarQueue(
            build_matcher, lambda *ready: self._commands.put(partial(self._admit_compiled, *ready))
        )
        self._step_began: float | None = None
        self._commands: SimpleQueue[Command | None] = SimpleQueue()  # None is to close
        self._outputs: SimpleQueue[list[Event] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def add(self, request: Request) -> None:
        self._commands.put(partial(self._receive, request))

    def cancel(self, request_id: str) -> None:
        self._commands.put(partial(self._finish, request_id))

    def events(self) -> list[Event] | None:
        return self._outputs.get()

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()
        self._grammars.close()

    @abstractmethod
    def _admit(self, request: Request, matcher: Any) -> None:
        """Takes a request in, with its compiled grammar if it has one. Raising fails it alone."""

    @abstractmethod
    def _drop(self, request_id: str) -> None: ...

    def _next_command(self) -> Command | None:
        """Waits for a command. A subclass does its own work here, while there is none."""
        return self._commands.get()

    def _require_room_to_resume(self, request: Request, max_model_len: int) -> None:
        """Raises after a restart with a smaller cache, for a reply that has outgrown that."""
        if request.generated and len(request.prompt) + len(request.generated) >= max_model_len:
            raise GenerationError(
                f"the worker died, and the next has memory for only {max_model_len} tokens, "
                "which this reply has passed. Ask for fewer",
                "worker_died",
            )

    def _receive_encoded(self, done: Request, outcome: Any) -> None:
        for request in self._images.finish(done, outcome):
            if isinstance(outcome, Exception):
                self._outputs.put([self._fail(request, outcome)])
            else:
                self._receive(request)

    def _receive(self, request: Request) -> None:
        if request.images and request.id not in self._images.encoded:
            self._images.add(request)
        elif request.grammar:
            self._grammars.add(request)
        else:
            self._try_to_admit(request, None)

    def _admit_compiled(self, request: Request, outcome: Any) -> None:
        if request.id not in self._grammars:  # it was cancelled meanwhile
            return
        if isinstance(outcome, Exception):
            self._outputs.put([self._fail(request, outcome)])
        else:
            self._try_to_admit(request, outcome)

    def _try_to_admit(self, request: Request, matcher: Any) -> None:
        try:
            self._admit(request, matcher)
        except Exception as error:
            self._outputs.put([self._fail(request, error)])

    def _fail(self, request: Request, error: Exception) -> ErrorEvent:
        if not (refused := isinstance(error, RequestError)):
            logger.error("Request %s failed", request.group, exc_info=error)
        self._finish(request.id)
        if is_out_of_memory(error):
            message = f"{describe(error)}. Send a shorter prompt, or ask for fewer tokens"
            return ErrorEvent(request.id, message, cause="out_of_memory")
        cause = error.cause if isinstance(error, RequestError | GenerationError) else "generation"
        return ErrorEvent(request.id, describe(error), refused, cause)

    def _finish(self, request_id: str) -> None:
        """Forgets a request, however it ended."""
        self._grammars.remove(request_id)
        self._drop(request_id)
        self._images.remove(request_id)

    def _run(self) -> None:
        while command := self._next_command():
            command()
        self._outputs.put(None)
