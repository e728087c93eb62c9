"""A handler in DJL's style: a module with `handle(inputs)`."""

import asyncio
import importlib
import inspect
import logging
import sys
import zlib
from collections.abc import Callable
from typing import Any, Literal

from rollserve import framing, worker_state
from rollserve.api_formats import stream_error
from rollserve.call_context import ResumeState, current_call, holding_handler_lock
from rollserve.config.entry_point import BUILT_IN
from rollserve.config.settings import Settings
from rollserve.errors import StartupError, describe, is_out_of_memory
from rollserve.messages import Input, Output, formatters, forms, records
from rollserve.messages.batches import headers_of, join_inputs, split_output
from rollserve.messages.input import BATCHED
from rollserve.worker.calls import WorkerCall, failure_of
from rollserve.worker.handler import Mode, StepOutput
from rollserve.worker.loading import Code

logger = logging.getLogger(__name__)

# The built-in handler as a user's may call it too, so that only one copy of the model is loaded.
_FALLBACK = "djl_python.huggingface"
_RESET = "reset_rollingbatch"

# Whether a handler is known to take steps, and whether it must drop its requests before the next.
Stepping = Literal["unknown", "on", "reset"]


class DjlHandler:
    knows_requests_by_id = False
    answers_ping = False

    def __init__(self, code: Code, settings: Settings, placement: dict[str, str]) -> None:
        """`placement` has the properties that every call carries."""
        self.mode: Mode = "serial"
        self.batch_size, self.batch_delay = (
            settings.batch_size or 1,
            settings.max_batch_delay / 1000,
        )
        self.loop = asyncio.new_event_loop()
        self._module = code.module
        self._settings = settings
        self._placement = placement
        self._first_try: Callable[[Input], Any] | None = None
        if code.kind == "first try":
            self._first_try, self._module = code.module.handle, importlib.import_module(_FALLBACK)
        self._handle: Callable[[Input], Any] = getattr(self._module, settings.handler)
        self.stepping: Stepping = "unknown"

    @property
    def is_ours(self) -> bool:
        """Whether a call runs none of the user's code."""
        return self._module.__name__ == BUILT_IN and not formatters.are_in_use()

    @property
    def ends_in_built_in(self) -> bool:
        """Whether the built-in handler answers whatever the user's code does not."""
        return self._module.__name__ == BUILT_IN or self._first_try is not None

    def warm_up(self, properties: dict[str, str]) -> None:
        """Makes the warm-up call, and learns from it which driver the handler needs."""
        inputs = self._input({"engine": "Python", **properties})
        result = (self._first_try or self._handle)(inputs)
        is_async = inspect.isawaitable(result) or inspect.isasyncgen(result)
        if (result := self._settled(result)) is None and self._first_try:
            result = self._handle(inputs)
        _require_success(result, "its warm-up call")
        settings = self._settings
        if is_async:
            self.mode = "async"
        elif (
            worker_state.built_in_batch == "rolling"
            or self._first_try
            or self._module.__name__ == BUILT_IN
        ):
            self.batch_size = 1  # our engine batches, so calls need not wait for each other
        elif settings.rolls_by_name and not worker_state.built_in_batch:
            self.mode, self.batch_delay = "steps", 0

    def register(self, adapter: dict[str, str]) -> None:
        if (function := self._function("register_adapter")) is None:
            raise StartupError(
                "The handler has no register_adapter(), and has not started the built-in one. "
                "Define it; or, if the handler finds its adapters by itself, "
                "set option.enable_lora=false."
            )
        result = self._settled(function(self._input(adapter, "register_adapter")))
        if isinstance(result, Output):
            _require_success(unwrapped(result), "register_adapter")

    def invoke(self, call: WorkerCall) -> Any:
        """Calls the user's function, and returns its result, which may have to be awaited."""
        if (name := call.message.function) is None:
            if self._first_try:
                return self._try_first(self._first_try, call)
            call.context.is_built_in = self._module.__name__ == BUILT_IN
            if self.is_ours:
                call.context.resume = ResumeState(call.message.resume_log, call.message.scheduled)
            return self._handle(self._request(call))
        if (function := self._function(name)) is None:
            raise StartupError(
                f"The handler has no {name}(), and has not started the built-in one."
            )
        return function(self._input(call.message.properties, name))

    def answer(self, calls: list[WorkerCall]) -> list[Output]:
        if len(calls) == 1:
            if inspect.isasyncgen(result := self.invoke(calls[0])):
                raise TypeError("to return an async generator, handle() must be an async def")
            output = as_output(self._settled(result))
            if calls[0].message.function or self._settings.profile == "async":
                output = unwrapped(output)
            if any(str(name).startswith("batch_") for name in output.properties):
                output.properties = headers_of(output, 0)
            return [output]
        output = as_output(self._handle(self._batch(list(map(self._request, calls)))))
        return split_output(_require_success(output, "a batch"), len(calls))

    def step(self, calls: list[WorkerCall]) -> list[StepOutput]:
        """Calls the handler for one step of all these requests.

        Many handlers that answer whole requests have `rolling_batch` set all the same. So until
        a reply has shown which kind this is, a request is passed alone.
        """
        slots = list(map(self._slot, calls))
        is_known = self.stepping != "unknown"
        batch = self._batch(slots) if is_known else slots[0]
        if self.stepping == "reset":
            batch.properties[_RESET] = "true"
        if is_known:
            self.stepping = "reset"  # unless we get to the end
        output = as_output(self._handle(batch))
        if not (is_known or _is_a_step(output)):
            if output.code < 300:  # an error would look the same from either kind
                logger.info("The handler answers whole requests, so it is called once for each")
                self.mode = "serial"
            output.properties = headers_of(output, 0)
            return [StepOutput(output, last=True)]
        self.stepping = "reset"
        self.batch_size = self._settings.max_rolling_batch_size
        outputs = split_output(_require_success(output, "a step"), len(calls))
        steps = [as_step(output, may_be_json=True) for output in outputs]
        if None in steps:
            raise TypeError(
                'each entry of a step must be binary_encode({"data": ..., "last": ...})'
            )
        self.stepping = "on"
        return list(filter(None, steps))

    def failure(self, call: WorkerCall, error: BaseException) -> Output:
        if call.message.function and isinstance(error, StartupError):
            return Output().error(describe(error), 507 if is_out_of_memory(error) else 424)
        return failure_of(call.message, error)

    def _try_first(self, own: Callable[[Input], Any], call: WorkerCall) -> Any:
        """Calls the user's `handle`, and the built-in one if that returns None.

        Both get the same Input, so the second sees any change that the first has made to it.
        """
        inputs = self._request(call)

        def fall_back() -> Any:
            with holding_handler_lock():
                if context := current_call.get():
                    context.is_built_in = True
                return self._handle(inputs)

        async def settle(pending: Any) -> Any:
            value = await pending if inspect.isawaitable(pending) else pending
            # On a thread, since parsing a long body would block the loop.
            return await asyncio.to_thread(fall_back) if value is None else value

        result = own(inputs)
        if self.mode == "async":
            return settle(result)
        if inspect.isawaitable(result):
            result = self._settled(result)
        return fall_back() if result is None else result

    def _function(self, name: str) -> Callable[[Input], Any] | None:
        """Returns the module's function of this name, or else the started built-in handler's."""
        built_in = sys.modules.get(BUILT_IN) if worker_state.built_in_batch else None
        return getattr(self._module, name, None) or getattr(built_in, name, None)

    def _settled(self, result: Any) -> Any:
        async def settle() -> Any:
            value = await result if inspect.isawaitable(result) else result
            return (
                [None, *[item async for item in value]][-1] if inspect.isasyncgen(value) else value
            )

        is_async = inspect.isawaitable(result) or inspect.isasyncgen(result)
        return self.loop.run_until_complete(settle()) if is_async else result

    def _input(self, properties: dict[str, str], function: str | None = None) -> Input:
        inputs = Input()
        inputs.function_name = function or self._settings.handler
        inputs.properties = {**properties, **self._placement}
        return inputs

    def _request(self, call: WorkerCall) -> Input:
        # A caller must not be able to pass one request off as a batch, or to reset others'.
        given = call.message.properties.items()
        inputs = self._input(
            {k: v for k, v in given if not k.lower().startswith(("batch_", _RESET))}
        )
        *query, (_, body) = call.message.content
        fields = forms.fields(body, inputs.get_property("Content-Type") or "")
        # `curl -d` calls any text a form, so that kind's body is kept beside its fields.
        is_multipart = fields and inputs._media_type.startswith("multipart/")
        if not (is_multipart or "data" in dict(fields) or ("data" in dict(query) and not body)):
            fields.append(("data", body))
            query = [(key, value) for key, value in query if key != "data"]
        for key, value in (*query, *fields):
            inputs.content.add(key, bytearray(value))
        return inputs

    def _slot(self, call: WorkerCall) -> Input:
        if call.is_new:
            slot = self._request(call)
            # From its id, so that every rank has the same.
            slot.content.add("seed", bytearray(b"%d" % zlib.crc32(call.message.id.encode())))
        else:
            slot, is_old = self._input({}), self._settings.profile == "0.23"
            slot.content.add("data", bytearray(b'{"inputs": [""]}' if is_old else b""))
        return slot

    def _batch(self, requests: list[Input]) -> Input:
        batch = join_inputs(requests)
        batch.function_name = self._settings.handler
        batch.properties |= self._placement
        return batch


def as_output(result: Any) -> Output:
    if result is None:
        return Output(204, "No content")
    if not isinstance(result, Output):
        raise TypeError(f"the handler must return an Output or None, not {type(result).__name__}")
    return result


def unwrapped(output: Output) -> Output:
    """Returns the reply that an Output stands for, if its body is one of DJL's records."""
    return step.output if (step := as_step(output)) else output


def _is_a_step(output: Output) -> bool:
    return as_step(output, may_be_json=True) is not None and bool(
        BATCHED.fullmatch(output.content.keys[0] or "")
    )


def as_step(output: Output, may_be_json: bool = False) -> StepOutput | None:
    """Reads an Output as one of DJL's step records, or returns None if it is not one."""
    is_whole = output.stream_content is None and not output._is_deferred
    if (record := records.read(output.read(), may_be_json) if is_whole else None) is None:
        return None
    chunk = Output(record.code)
    chunk.finalize_function, chunk.finalize_args = output.finalize_function, output.finalize_args
    chunk.properties = headers_of(output, 0)
    if record.error is None:
        return StepOutput(chunk.add(record.data), record.last)
    chunk.code, chunk._reason = max(record.code, 400), record.error
    body = framing.frame(stream_error("rolling", chunk.code, record.error), framing.JSON)
    return StepOutput(chunk.add(body).add_property("Content-Type", framing.JSON), last=True)


def _require_success(output: Any, what: str) -> Any:
    if isinstance(output, Output) and output.code >= 300:
        reason = output.read().decode(errors="replace") or output.message
        raise StartupError(f"The handler answered {what} with {output.code}: {reason}")
    return output
