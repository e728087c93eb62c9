"""OpenAI's Responses API, which here keeps no state."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from rollserve.protocols.blocks import Block, BlocksHandler, Record, chat_fields
from rollserve.protocols.responses_body import ResponsesBody

# For each kind of block: the prefix of its id, and the name of its text in events.
_NAMES = {
    "reasoning": ("rs", "reasoning_text"),
    "content": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}


class ResponsesHandler(BlocksHandler):
    def as_chat(self, body: dict[str, Any]) -> dict[str, Any]:
        self._given = ResponsesBody.parse(body)
        self._numbers = count()
        return chat_fields("responses", body) | self._given.as_chat()

    def frame(self, record: Record) -> bytes:
        return super().frame(record | {"sequence_number": next(self._numbers)})

    def whole(self) -> Record:
        is_cut, usage = self.reply.openai_reason != "stop", self._usage()
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": list(map(self._finished_item, self.blocks)),
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {
                    "cached_tokens": self.reply.num_cached,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": self.num_reasoning_tokens},
                "total_tokens": usage["total_tokens"],
            },
        }

    def on_start(self) -> Iterator[Record]:
        for stage in ("created", "in_progress"):
            yield {"type": f"response.{stage}", "response": self._response("in_progress")}

    def on_open(self, block: Block) -> Iterator[Record]:
        item: Record = _item(block, "in_progress") | (
            {} if block.kind == "call" else {"content": []}
        )
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield _event("content_part.added", block, part=_part(block))

    def on_text(self, block: Block, text: str) -> Iterator[Record]:
        yield _event(f"{_NAMES[block.kind][1]}.delta", block, delta=text)

    def on_close(self, block: Block) -> Iterator[Record]:
        done = f"{_NAMES[block.kind][1]}.done"
        if block.kind == "call":
            yield _event(done, block, name=block.name, arguments=block.text)
        else:
            yield _event(done, block, text=block.text)
            yield _event("content_part.done", block, part=_part(block))
        item = self._finished_item(block)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def on_end(self) -> Iterator[Record]:
        response = self.whole()
        yield {"type": f"response.{response['status']}", "response": response}

    def _finished_item(self, block: Block) -> Record:
        is_last = self.has_ended and block is self.blocks[-1]
        is_whole = self.has_called(self.reply) if block.kind == "call" else True
        is_cut = is_last and not (is_whole and self.reply.openai_reason == "stop")
        return _item(block, "incomplete" if is_cut else "completed")

    def _response(self, status: str) -> Record:
        """Returns a response with no output yet, and the settings that it repeats."""
        given = self._given
        return {
            "id": f"resp_{self.reply.request.id}",
            "object": "response",
            "created_at": self.created,
            "status": status,
            "model": self.model_name,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "temperature": self.body.temperature,
            "top_p": self.body.top_p,
            "parallel_tool_calls": self.body.parallel_tool_calls,
            **given.model_dump(exclude={"input", "model", "stream", "tool_choice"}),
            "tool_choice": given.model_dump(include={"tool_choice"}, exclude_unset=True).get(
                "tool_choice", "auto"
            ),
        }


def _item_id(block: Block) -> str:
    return f"{_NAMES[block.kind][0]}_{block.digits}"


def _item(block: Block, status: str) -> Record:
    item = {"id": _item_id(block), "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.digits}", "name": block.name, "arguments": block.text}
        return {"type": "function_call", **item, **call}
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
    return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Record:
    part = {"type": _NAMES[block.kind][1], "text": block.text}
    return part | {"annotations": []} if block.kind == "content" else part


def _event(name: str, block: Block, /, **fields: Any) -> Record:
    place: Record = {"item_id": _item_id(block), "output_index": block.index}
    if block.kind != "call":
        place["content_index"] = 0
    if name.startswith("output_text"):
        fields["logprobs"] = []
    return {"type": f"response.{name}", **place, **fields}
