"""The base of the Responses and Messages APIs, which are chats whose reply is a list of blocks."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from rollserve import framing
from rollserve.engine.types import TokenEvent
from rollserve.errors import RequestError
from rollserve.protocols.base import Reply
from rollserve.protocols.chat import ChatHandler
from rollserve.protocols.fields import Api, check_fields, fields_of
from rollserve.protocols.tools import call_digits

Record = dict[str, Any]


@dataclass
class Block:
    """A thought, a text or a tool call."""

    kind: Literal["reasoning", "content", "call"]
    index: int
    digits: str  # for its id
    name: str = ""  # of a call's tool
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def chat_fields(api: Api, body: dict[str, Any]) -> dict[str, Any]:
    """Checks the fields that are an API's own, and returns the rest, which are read as a chat's."""
    own = fields_of(api)
    check_fields(api, {name: value for name, value in body.items() if name in own})
    return {name: value for name, value in body.items() if name not in own}


class BlocksHandler(ChatHandler):
    """A subclass translates its body into a chat's, and gives the records of each change."""

    @abstractmethod
    def as_chat(self, body: dict[str, Any]) -> dict[str, Any]: ...

    @abstractmethod
    def whole(self) -> Record: ...

    @abstractmethod
    def on_start(self) -> Iterable[Record]: ...

    @abstractmethod
    def on_open(self, block: Block) -> Iterable[Record]: ...

    @abstractmethod
    def on_text(self, block: Block, text: str) -> Iterable[Record]: ...

    @abstractmethod
    def on_close(self, block: Block) -> Iterable[Record]: ...

    @abstractmethod
    def on_end(self) -> Iterable[Record]: ...

    @property
    def reply(self) -> Reply:
        return self.replies[0]

    @property
    def model_name(self) -> str:
        return self._envelope["model"]

    def parse(self, body: dict[str, Any]) -> None:
        super().parse(self.as_chat(body))
        if len(self.replies) > 1:
            raise RequestError("n and best_of should be 1, as this API has one reply")
        self.blocks: list[Block] = []
        self.num_reasoning_tokens = 0
        self.has_ended = False  # and so the last block is known
        self._num_parsed = 0  # events

    def write_event(self, reply: Reply, event: TokenEvent) -> Iterable[bytes]:
        opening = self.on_start() if reply.has_just_begun else ()
        return list(map(self.frame, [*opening, *self._changes([event], bool(reply.finish_reason))]))

    def write_end(self) -> Iterator[bytes]:
        if self.streams:
            self.has_ended = True
            closing = [record for block in self.blocks[-1:] for record in self.on_close(block)]
            yield from map(self.frame, [*closing, *self.on_end()])
            return
        for event in self.reply.events:  # one by one, to count those of the thought
            self._changes([event], is_last=event is self.reply.events[-1])
        self.has_ended = True
        yield framing.frame(self.whole(), framing.JSON)

    def frame(self, record: Record) -> bytes:
        return framing.named_event(record, self.content_type)

    def _changes(self, events: list[TokenEvent], is_last: bool) -> list[Record]:
        """Adds the events' text to the blocks, and returns a stream's records of that."""
        records: list[Record] = []
        self._num_parsed += len(events)
        for piece in self.pieces(self.reply, events, is_last):
            kind = piece.kind if piece.kind == "reasoning" or piece.kind == "content" else "call"
            if piece.kind == "name" or not self.blocks or self.blocks[-1].kind != kind:
                records += self.on_close(self.blocks[-1]) if self.blocks else ()
                index, name = len(self.blocks), piece.text if piece.kind == "name" else ""
                self.blocks.append(
                    Block(kind, index, call_digits(self.reply.request.id, index), name)
                )
                records += self.on_open(self.blocks[-1])
            if piece.kind != "name":
                self.blocks[-1].pieces.append(piece.text)
                records += self.on_text(self.blocks[-1], piece.text)
            if kind == "reasoning":
                self.num_reasoning_tokens = self._num_parsed
        return records
