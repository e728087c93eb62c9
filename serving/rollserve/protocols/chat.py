"""OpenAI's chat completions."""

from collections.abc import Iterable
from typing import Any, cast

from rollserve.engine.types import Grammar, TokenEvent
from rollserve.errors import RequestError
from rollserve.protocols.exchange import Reply, Served
from rollserve.protocols.markup import THOUGHT_TAGS, Piece, Reader
from rollserve.protocols.openai import OpenAiBody, OpenAiExchange
from rollserve.protocols.schema import NumTop, Positive
from rollserve.protocols.templates import Conversation, Rendered
from rollserve.protocols.tools import OffersTools, call_id


class ChatBody(OpenAiBody, OffersTools, Conversation):
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: NumTop = 0

    def render(self, served: Served) -> Rendered:
        return self.render_with(served, cast(list[dict[str, Any]], self.tools) or None)


class ChatExchange(OpenAiExchange):
    body: ChatBody
    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def parse(self, body: dict[str, Any]) -> None:
        self.open(parsed := ChatBody.parse(body))
        parsed.max_tokens = parsed.max_completion_tokens or parsed.max_tokens
        settings, rendered = self.served.settings, parsed.render(self.served)
        self._template = rendered.template
        use = self._use = parsed.tool_use(settings.tool_call_parser, rendered.template)
        if (grammar := parsed.constraint()) and use.grammar:
            raise RequestError(
                "Give a response_format, or a tool_choice that forces a call; not both"
            )
        tags = THOUGHT_TAGS.get(settings.reasoning_parser)
        thinking = tags is not None and rendered.text.rstrip().endswith(tags[0])
        if (grammar := grammar or use.grammar) and tags and thinking:
            grammar, thinking = self._after_thought(grammar, tags[1])
        self.expect_replies(
            [(rendered.text, rendered.encode(self.served))],
            max_new_tokens=parsed.max_tokens,
            grammar=grammar,
            logprobs=parsed.logprobs,
            top_logprobs=parsed.top_logprobs,
        )
        self._readers = [
            Reader(use.format, use.names, use.forced, tags, thinking) for _ in self.replies
        ]
        special = self.served.card.tokenizer.special_tokens
        self._markers = {special[m]: m for m in self._readers[0].markers if m in special}
        self._num_named = [0] * len(self.replies)

    def _after_thought(self, grammar: Grammar, closer: str) -> tuple[Grammar, bool]:
        """The template has begun a thought. It can stay free if one token ends it."""
        closing = self.served.card.tokenizer.encode(closer, len(closer), framed=False) or []
        return (grammar._replace(after=closing[0]), True) if len(closing) == 1 else (grammar, False)

    def choice(self, reply: Reply) -> dict[str, Any]:
        message = self._delta(reply, reply.events)
        for call in message.get("tool_calls", ()):
            del call["index"]
        nothing = None if "tool_calls" in message and self.dialect in ("openai", "tgi") else ""
        message = {"role": "assistant", "content": nothing} | message
        return {"message": message, **self._ending(reply, reply.events)}

    def openings(self) -> list[dict[str, Any]]:
        """OpenAI's client has to meet several choices in order, whichever has a token first."""
        delta = {"role": "assistant", "content": ""}
        opening = {"delta": delta, "logprobs": None, "finish_reason": None}
        return [{"index": r.index, **opening} for r in self.replies if len(self.replies) > 1]

    def choice_in_chunk(self, reply: Reply, event: TokenEvent) -> dict[str, Any]:
        role = {"role": "assistant"} if reply.has_just_begun and len(self.replies) == 1 else {}
        delta = self._delta(reply, [event]) or {"content": ""}
        return {"delta": role | delta, **self._ending(reply, [event])}

    def _finish_reason(self, reply: Reply) -> str | None:
        reason = reply.openai_reason
        if reason == "stop" and self._readers[reply.index].has_called and not self._use.forced:
            return "tool_calls"
        return reason if self.dialect in ("openai", "async", "tgi") else reply.finish_reason

    def _delta(self, reply: Reply, events: list[TokenEvent]) -> dict[str, Any]:
        text = "".join(self._markers.get(event.token_id, event.text) for event in events)
        delta: dict[str, Any] = {}
        for piece in self._readers[reply.index].feed(text, reply.finish_reason is not None):
            if piece.kind in ("name", "arguments"):
                self._add_to_calls(delta.setdefault("tool_calls", []), piece, reply)
            else:
                delta[piece.kind] = delta.get(piece.kind, "") + piece.text
        return delta

    def _add_to_calls(self, calls: list[dict[str, Any]], piece: Piece, reply: Reply) -> None:
        choice = reply.index
        if piece.kind == "name":
            call = {
                "index": self._num_named[choice],
                "id": call_id(self._template, reply.request.id, self._num_named[choice]),
                "type": "function",
            }
            calls.append(call | {"function": {"name": piece.text, "arguments": ""}})
            self._num_named[choice] += 1
        elif calls:
            calls[-1]["function"]["arguments"] += piece.text
        else:
            calls.append(
                {"index": self._num_named[choice] - 1, "function": {"arguments": piece.text}}
            )

    def _ending(self, reply: Reply, events: Iterable[TokenEvent]) -> dict[str, Any]:
        def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
            token, piece = reply.tokenizer.spell(token_id), reply.tokenizer.piece(token_id)
            return {"token": token, "logprob": logprob, "bytes": list(piece)}

        content = (
            entry(e.token_id, e.logprob) | {"top_logprobs": [entry(*top) for top in e.score.top]}
            for e in events
            if e.score
        )
        logprobs = {"content": list(content)} if self.body.logprobs else None
        return {"logprobs": logprobs, "finish_reason": self._finish_reason(reply)}


class OldTgiChatExchange(ChatExchange):
    """For the `text-generation` package, which cannot read OpenAI's streams."""

    says_done = False

    @staticmethod
    def sent(body: dict[str, Any]) -> bool:
        """It has no name in its headers, but it alone sends all of these, if only as null."""
        fields = {"repetition_penalty", "logit_bias", "top_logprobs", "n", "tool_choice"}
        return body.get("model") == "tgi" and body.keys() >= fields and not body["n"]

    def choice_in_chunk(self, reply: Reply, event: TokenEvent) -> dict[str, Any]:
        choice = super().choice_in_chunk(reply, event)
        delta = choice["delta"] = {"role": "assistant", "tool_calls": None} | choice["delta"]
        if calls := delta["tool_calls"]:  # it takes one, with every field
            function = {"name": None} | calls[0]["function"]
            delta["tool_calls"] = {"id": "", "type": "function"} | calls[0] | {"function": function}
        return choice
