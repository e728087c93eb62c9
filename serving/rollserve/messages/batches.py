"""Several requests as one Input, and their replies as one Output, by DJL's `batch_7.` prefixes."""

from collections.abc import Sequence

from rollserve.messages.input import BATCHED, Input
from rollserve.messages.output import Output

_STATUS = "x-rollserve-status"  # DJL has one status for a whole batch, and we one for each reply


class MiscountError(Exception):
    """There is no telling whose answer is whose, so nobody may have any."""


def join_inputs(requests: Sequence[Input]) -> Input:
    batch = Input()
    batch.properties["batch_size"] = str(len(requests))
    for index, request in enumerate(requests):
        prefix = f"batch_{index:03}."
        batch.properties |= {prefix + name: value for name, value in request.properties.items()}
        for key, entry in zip(request.content.keys, request.content.values, strict=True):
            batch.content.add(prefix + (key or "data"), entry)
    return batch


def join_outputs(replies: Sequence[Output]) -> Output:
    batch = Output()
    for index, reply in enumerate(replies):
        batch.add(reply.read(), "data", index)
        for name, value in {**reply.properties, _STATUS: str(reply.code)}.items():
            batch.add_property(f"batch_{index}_{name}", value)
    return batch


def split_output(batch: Output, count: int) -> list[Output]:
    keys = [BATCHED.fullmatch(key or "") for key in batch.content.keys]
    indices = [int(key[1]) if key else -1 for key in keys]
    if batch.stream_content is not None or sorted(indices) != list(range(count)):
        raise MiscountError(
            f"a batch of {count} needs one entry for each request, added with its batch_index; "
            f"the handler gave {batch.content.keys[:8]}"
        )
    replies = []
    for index in range(count):
        reply = Output(batch.code).add(batch.content.values[indices.index(index)])
        reply.properties = headers_of(batch, index)
        replies.append(reply.set_code(int(reply.properties.pop(_STATUS, batch.code))))
    if batch.finalize_function:
        replies[-1].finalize(batch.execute_finalize)
    return replies


def headers_of(batch: Output, index: int) -> dict[str, str]:
    """Those for every request, and this one's own."""
    named = [(BATCHED.fullmatch(str(name)), name, v) for name, v in batch.properties.items()]
    own = {batched[2]: value for batched, _, value in named if batched and int(batched[1]) == index}
    return {name: value for batched, name, value in named if not batched} | own
