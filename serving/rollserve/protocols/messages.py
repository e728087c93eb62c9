"""Anthropic's Messages API."""

import json
from collections.abc import Iterator
from typing import Any

from rollserve import framing
from rollserve.chat.arguments import to_json
from rollserve.errors import RequestError
from rollserve.protocols.base import ApiHandler
from rollserve.protocols.blocks import Block, BlocksHandler, Record, chat_fields
from rollserve.protocols.chat import ChatBody
from rollserve.protocols.messages_body import CountedBody, MessagesBody

_MAX_COUNTED = 1 << 18  # tokens, or the context if that is longer
# For each kind of block: the type of its deltas, and the field that has their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesHandler(BlocksHandler):
    def as_chat(self, body: dict[str, Any]) -> dict[str, Any]:
        return chat_fields("messages", body) | MessagesBody.parse(body).as_chat()

    def whole(self) -> Record:
        return self._message() | {"content": list(map(_written, self.blocks)), **self._ending()}

    def on_start(self) -> Iterator[Record]:
        yield {"type": "message_start", "message": self._message()}

    def on_open(self, block: Block) -> Iterator[Record]:
        empty = _written(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def on_text(self, block: Block, text: str) -> Iterator[Record]:
        yield _delta(block, *_DELTAS[block.kind], text)

    def on_close(self, block: Block) -> Iterator[Record]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", block.digits)
        yield {"type": "content_block_stop", "index": block.index}

    def on_end(self) -> Iterator[Record]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._message()["usage"]}
        yield {"type": "message_stop"}

    def _message(self) -> Record:
        """Returns the message with no content, and with its usage so far."""
        reply = self.reply
        return {
            "id": f"msg_{reply.request.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": len(reply.request.prompt) - reply.num_cached,
                "cache_read_input_tokens": reply.num_cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": len(reply.events),
            },
        }

    def _ending(self) -> Record:
        reply, reason = self.reply, "end_turn"
        stop_string = reply.events[-1].stop_string if reply.events else ""
        if reply.openai_reason != "stop":
            reason = "max_tokens"
        elif stop_string:
            reason = "stop_sequence"
        elif self.has_called(reply):
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": stop_string or None}


class CountTokensHandler(ApiHandler):
    """Counts a chat's tokens, even if they are too many to serve."""

    def parse(self, body: dict[str, Any]) -> None:
        chat = chat_fields("messages", body) | CountedBody.parse(body).as_chat()
        self._rendered = ChatBody.parse(chat).render(self.served)

    def write_end(self) -> Iterator[bytes]:
        model_info, rendered = self.served.model_info, self._rendered
        limit = max(_MAX_COUNTED, model_info.max_model_len)

        def encode(text: str) -> list[int]:
            if (token_ids := model_info.tokenizer.encode(text, limit, framed=False)) is None:
                raise RequestError(f"The messages should have at most {limit} tokens. Send fewer")
            return token_ids

        text = rendered.sanitized(encode(rendered.text))
        token_ids, _ = self.served.with_images(text, rendered.image_urls, encode)
        yield framing.frame({"input_tokens": len(token_ids)}, framing.JSON)


def _written(block: Block) -> Record:
    if block.kind == "reasoning":  # clients expect a signature, which nothing here checks
        return {"type": "thinking", "thinking": block.text, "signature": block.digits}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    call = {"id": f"toolu_{block.digits}", "name": block.name, "input": _input(block.text)}
    return {"type": "tool_use", **call}


def _input(arguments: str) -> Any:
    """Returns a call's arguments as an object. Any that are none are wrapped, and not lost."""
    try:
        parsed = json.loads(arguments or "{}")
        to_json(parsed)
    except (ValueError, RecursionError):
        parsed = None
    return parsed if isinstance(parsed, dict) else {"INVALID_JSON": arguments}


def _delta(block: Block, kind: str, field: str, text: str) -> Record:
    return {
        "type": "content_block_delta",
        "index": block.index,
        "delta": {"type": kind, field: text},
    }
