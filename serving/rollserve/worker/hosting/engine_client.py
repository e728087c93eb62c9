"""Stands in for `request.app.state.engine_client`, which in vLLM's own server is its `AsyncLLM`.

Its requests go through our engine, so they share the batch fairly with all others.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from rollserve.call_context import current_call
from rollserve.engine.types import NO_TOKEN, Score, TokenEvent
from rollserve.errors import RequestError
from rollserve.protocols.base import Reply
from rollserve.protocols.completions import CompletionHandler
from rollserve.protocols.fields import fields_of
from rollserve.protocols.respond import Responder
from rollserve.worker.hosting.threads import on_a_thread

_NOT_FOR_THE_ENGINE = ("output_kind", "output_text_buffer_length", "skip_clone", "detokenize")


class EngineClient:
    """The members of vLLM's `EngineClient` that handlers use."""

    errored = False  # a worker whose engine has died exits

    def __init__(self, responder: Responder | None, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._responder = responder
        self._aborted: dict[str, asyncio.Event] = {}  # of the running requests, by the user's ids

    async def check_health(self) -> None:
        pass

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    async def abort(self, request_id: str | Iterable[str]) -> None:
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if name in self._aborted:
                self._aborted[name].set()

    async def generate(
        self, prompt: Any, sampling_params: Any, request_id: str, *, lora_request: Any = None
    ) -> AsyncIterator[Any]:
        """Yields vLLM's `RequestOutput`s, of the kind that the parameters ask for.

        A request that would get a 400 as a completion raises ValueError.
        """
        if self._responder is None:
            raise ValueError("This model does not generate.")
        body = {"prompt": _prompt_of(prompt), **_fields_of(sampling_params)}
        body["max_tokens"] = body["max_tokens"] or self._responder.served.model_info.max_model_len
        adapter = lora_request.lora_name if lora_request else None
        handler = CompletionHandler(self._responder.served, "/v1/completions", adapter)
        kind = sampling_params.output_kind.name
        aborted = self._aborted[request_id] = asyncio.Event()
        try:
            async with aclosing(on_a_thread(partial(self._events, handler, body))) as events:
                async for event in events:
                    if aborted.is_set():
                        return
                    reply = handler.record(event)
                    is_finished = all(each.finish_reason for each in handler.replies)
                    if kind == "DELTA":
                        outputs = [_completion_output(reply, [event])]
                    elif kind == "CUMULATIVE" or is_finished:
                        outputs = [_completion_output(r, r.events) for r in handler.replies]
                    else:
                        continue
                    yield _request_output(request_id, reply, outputs, is_finished)
        except RequestError as error:
            raise ValueError(str(error)) from None
        finally:
            self._aborted.pop(request_id, None)

    def _events(self, handler: CompletionHandler, body: dict[str, Any]) -> Iterator[TokenEvent]:
        context = current_call.get()
        assert context
        assert self._responder
        handler.parse(body)
        requests = [replace(reply.request, caller=context.call_id) for reply in handler.replies]
        generation = self._responder.engine.submit(*requests, stream=True)
        with context.waiting(generation.cancel):
            yield from generation


def _prompt_of(prompt: Any) -> Any:
    """Returns the text or the tokens of any of vLLM's forms of a prompt."""
    if not isinstance(prompt, Mapping):
        return prompt
    if others := prompt.keys() - {"prompt", "prompt_token_ids", "type"}:
        raise ValueError(f"A prompt here is text or token ids, without {', '.join(others)}.")
    return prompt.get("prompt_token_ids") or prompt["prompt"]


def _fields_of(sampling_params: Any) -> dict[str, Any]:
    """Returns `SamplingParams` as a completion's fields, which have the same names."""
    defaults, known = type(sampling_params)(), fields_of("completions")
    fields = {
        name: msgspec.to_builtins(value)
        for name, value in msgspec.structs.asdict(sampling_params).items()
        if name in known or (name[0] != "_" and value != getattr(defaults, name))
    }
    structured = fields["structured_outputs"] or {}
    fields["structured_outputs"] = {k: v for k, v in structured.items() if k[0] != "_"} or None
    return {name: value for name, value in fields.items() if name not in _NOT_FOR_THE_ENGINE}


def _completion_output(reply: Reply, events: list[TokenEvent]) -> Any:
    from vllm import CompletionOutput

    events = [event for event in events if event.token_id != NO_TOKEN]
    scored = [(event.token_id, event.score) for event in events if event.score]
    last = reply.events[-1] if reply.finish_reason and reply.events else None
    return CompletionOutput(
        index=reply.index,
        text="".join(event.text for event in events),
        token_ids=[event.token_id for event in events],
        cumulative_logprob=reply.logprob if scored else None,
        logprobs=[_logprobs(reply, *pair) for pair in scored] or None,
        finish_reason=reply.openai_reason,
        stop_reason=(last.stop_string or None) if last else None,
    )


def _logprobs(reply: Reply, token_id: int, score: Score) -> dict[int, Any]:
    from vllm.logprobs import Logprob

    spell = reply.tokenizer.spell
    ranked = {i: Logprob(value, rank, spell(i)) for rank, (i, value) in enumerate(score.top, 1)}
    return {token_id: Logprob(score.logprob, None, spell(token_id))} | ranked


def _request_output(request_id: str, reply: Reply, outputs: list[Any], is_finished: bool) -> Any:
    from vllm import RequestOutput

    prompt_ids = list(reply.request.prompt)
    return RequestOutput(
        request_id,
        reply.prompt,
        prompt_ids,
        None,
        outputs,
        is_finished,
        num_cached_tokens=reply.num_cached,
    )
