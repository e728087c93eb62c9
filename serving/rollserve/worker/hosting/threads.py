"""Reads a reply on a thread of its own, for code that runs on the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, TypeVar

from rollserve.call_context import CallContext, current_async_call, current_call
from rollserve.worker.calls import start_thread

T = TypeVar("T")
_END = object()


async def on_a_thread(produce: Callable[[], Iterator[T]]) -> AsyncGenerator[T]:
    """Yields what `produce` yields. Closing this cancels any reply that it is waiting for.

    A pool's threads would let a few long replies keep all others from starting.
    """
    loop, items = asyncio.get_running_loop(), asyncio.Queue[Any]()
    call = current_async_call.get()
    assert call, "only a request can generate"
    context: CallContext = call.for_another_thread()
    context.is_built_in = True

    def run() -> None:
        current_call.set(context)
        last: Any = _END
        try:
            for item in produce():
                loop.call_soon_threadsafe(items.put_nowait, item)
        except Exception as error:
            last = error
        loop.call_soon_threadsafe(items.put_nowait, last)

    start_thread(run)
    try:
        while (item := await items.get()) is not _END:
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        context.cancel()
